"""The four layers, and the sublayers that a block can be given."""
