"""Opening and running exported files. Imports no Keras."""
