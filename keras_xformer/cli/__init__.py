"""The `keras-xformer` command. Each command imports what it needs, so that `--help` is quick."""

from keras_xformer.cli.app import main

__all__ = ["main"]
