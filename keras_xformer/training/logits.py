"""Keras's cross-entropies expect probabilities by default, and say nothing if given logits."""

from typing import Any

import keras


def loss_on_logits(loss: Any) -> Any:
    """The loss, made to read logits if it is a Keras cross-entropy given by name or function."""
    return _on_logits(loss, keras.losses)


def metric_on_logits(metric: Any) -> Any:
    """The same for a metric."""
    return _on_logits(metric, keras.metrics)


def _on_logits(given: Any, module: Any) -> Any:
    if isinstance(given, keras.Loss | keras.Metric):
        if given.get_config().get("from_logits") is False:
            raise ValueError(f"The model returns logits: give `{given.name}` `from_logits=True`.")
        return given
    is_stock = isinstance(given, str) or getattr(given, "__module__", "").startswith("keras.")
    name = getattr(given, "__name__", str(given)).replace("_", "").lower()
    for kind in ("SparseCategoricalCrossentropy", "CategoricalCrossentropy", "BinaryCrossentropy"):
        if is_stock and name == kind.lower():
            return getattr(module, kind)(from_logits=True)
    return given
