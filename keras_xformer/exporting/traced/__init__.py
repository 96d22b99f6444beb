"""The exports that TensorFlow traces: SavedModels, LiteRT files, and ONNX files through tf2onnx."""
