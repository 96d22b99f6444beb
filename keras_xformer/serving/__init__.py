"""The HTTP server of `keras-xformer serve`. It knows no task by name, and imports no Keras."""
