"""The four layers, and the sublayers that a block can be given."""

# Its public names can be imported from here too.
from keras_xformer import __getattr__  # type: ignore[attr-defined]  # noqa: F401
