"""Transformers for Keras: from a text file to one verified ONNX file or SavedModel.

`__init__.pyi` lists the public names. They load on first use, so importing the package imports
neither Keras nor TensorFlow.
"""

import logging
import sys

import lazy_loader

from keras_xformer._forking import watch_forks
from keras_xformer._progress import paused
from keras_xformer._registration import register_with_keras
from keras_xformer._terminal import escaped

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr:  # Looked up each time, because notebooks and tests replace it.
            with paused():
                sys.stderr.write(f"{escaped(self.format(record))}\n")


_log = logging.getLogger(__name__)
_log.setLevel(_log.level or logging.INFO)
if not _log.handlers:  # Unless the program has set it up, notices go to standard error alone.
    _log.addHandler(_Notices())
    _log.propagate = False

register_with_keras()
watch_forks()
