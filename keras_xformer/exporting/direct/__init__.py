"""Networks of the built-in layers, written straight as ONNX operators."""
