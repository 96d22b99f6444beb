"""Losses, metrics, schedules, batches and callbacks for `model.fit`."""

# Its public names can be imported from here too.
from keras_xformer import __getattr__  # type: ignore[attr-defined]  # noqa: F401
