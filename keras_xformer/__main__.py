"""`python -m keras_xformer`."""

from keras_xformer.cli import main

main()
