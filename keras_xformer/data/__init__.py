"""Reading, batching and writing files. Imports no Keras."""
