"""Export a .keras file as a SavedModel: python export/to_saved_model.py MODEL.keras FOLDER"""

import sys

from keras_xformer.cli import main

main(["export", "--format", "tf_saved_model", *sys.argv[1:]])
