"""What a model attends to in its input: as arrays, as a picture, and as a page."""

# Its public names can be imported from here too.
from keras_xformer import __getattr__  # type: ignore[attr-defined]  # noqa: F401
