"""Turning a caller's inputs into tensors: tokenizers, and the checks of texts. Imports no Keras."""
