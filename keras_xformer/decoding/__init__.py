"""The search that Python, the SavedModel and the ONNX file all run."""
