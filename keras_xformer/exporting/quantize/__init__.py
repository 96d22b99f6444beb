"""Giving a verified ONNX file weights of eight or four bits."""
