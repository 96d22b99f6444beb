"""Tokenizers and text metrics. Imports no Keras."""
