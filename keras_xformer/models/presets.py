"""The sizes of the networks that tasks make for themselves."""

from collections.abc import Mapping
from typing import Any, TypedDict

from keras_xformer.layers.base import check_sizes

_BASE = {"num_layers": 6, "width": 512, "num_heads": 8, "intermediate_dim": 2048, "dropout": 0.1}
_TINY = {"num_layers": 4, "width": 128, "num_heads": 4, "intermediate_dim": 256, "dropout": 0.1}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {**_TINY, "normalize_first": True},
    "base": _BASE,
    "big": {**_BASE, "width": 1024, "num_heads": 16, "intermediate_dim": 4096, "dropout": 0.3},
}

SIZES = tuple(_BASE)

MAX_LAYERS, MAX_STACK_WEIGHTS = 1000, 20 * 10**9


class TaskArguments(TypedDict, total=False):
    """What every task's constructor takes.

    Attributes:
        network: Your own Keras model, in which id 0 pads, in place of a preset.
        num_layers: Overrides the preset's, like the next four.
        width: The size of each token's vector.
        num_heads: The number of attention heads.
        intermediate_dim: The inner width of the feed-forward networks.
        dropout: The share of activations dropped in training.
        max_length: The most tokens that the network reads at once. By default the task's own, or
            as many as your network's `PositionalEncoding` allows.
        dtype: As for any Keras model, like the next two.
        name: Its name.
        trainable: Whether `fit` changes it.
    """

    network: Any
    num_layers: int | None
    width: int | None
    num_heads: int | None
    intermediate_dim: int | None
    dropout: float | None
    max_length: int | None
    dtype: Any
    name: str
    trainable: bool


def preset_settings(
    preset: str, tiny: Mapping[str, Any], sizes: Mapping[str, Any]
) -> dict[str, Any]:
    """A preset's settings, with `sizes`. `tiny` holds the task's changes to the preset so named."""
    if preset not in PRESETS:
        raise ValueError(f"`preset` must be one of {', '.join(PRESETS)}, not {preset!r}.")
    settings = {**PRESETS[preset], **(tiny if preset == "tiny" else {}), **sizes}
    layers, width, inner = (settings[x] for x in ("num_layers", "width", "intermediate_dim"))
    check_sizes(num_layers=layers, width=width, intermediate_dim=inner)
    if layers > MAX_LAYERS or layers * width * (4 * width + 2 * inner) > MAX_STACK_WEIGHTS:
        raise ValueError(
            f"A stack may have {MAX_LAYERS:,} layers and {MAX_STACK_WEIGHTS:,} weights. Lower "
            "`num_layers`, `width` or `intermediate_dim`."
        )
    return settings
