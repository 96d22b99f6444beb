"""Stacks of blocks, and the encoder, decoder and encoder-decoder that are made of them."""
