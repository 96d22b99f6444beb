"""Writing a model as an ONNX file or a SavedModel, verified before it is moved into place."""

from keras_xformer.exporting.pipeline import export
from keras_xformer.exporting.program import ExportError

__all__ = ["ExportError", "export"]
