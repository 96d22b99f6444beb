"""Text methods, and the engines that run exported files. Imports no Keras."""
