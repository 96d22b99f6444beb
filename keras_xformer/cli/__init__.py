"""The `keras-xformer` command. Keras is imported where it is needed, so that `--help` is quick."""

from keras_xformer.cli.app import main

__all__ = ["main"]
