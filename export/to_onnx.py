"""Export a .keras file as ONNX: python export/to_onnx.py MODEL.keras OUTPUT.onnx"""

import sys

from keras_xformer.cli import main

main(["export", "--format", "onnx", *sys.argv[1:]])
