"""`num_layers`: keeping only the first blocks of a checkpoint, or of one of our models."""

import re
from collections.abc import Sequence
from typing import Any

import keras

from keras_xformer.layers.base import check_sizes
from keras_xformer.networks.shapes import Network
from keras_xformer.pretrained.families import read_config
from keras_xformer.pretrained.families.family import Family

_STACKS = ("encoder", "decoder")
# Settings of a vision backbone that name blocks. Without them, transformers takes the last.
_NAMING_BLOCKS = ("out_features", "out_indices", "stage_names")


def shortened_config(given: dict[str, Any], count: int) -> dict[str, Any]:
    """A checkpoint's `config.json`, with at most so many blocks in each stack."""
    family, config = read_config(given)
    depths = {key: config[key] for key in family.depths}
    check_depth(count, [*depths.values()])
    changes: dict[str, Any] = {key: min(depth, count) for key, depth in depths.items()}
    if "num_hidden_layers" in given:  # In any family, transformers reads it as the first depth.
        changes["num_hidden_layers"] = changes[next(iter(depths))]
    if config.get("layer_types"):
        changes["layer_types"] = config["layer_types"][:count]
    return {key: x for key, x in given.items() if key not in _NAMING_BLOCKS} | changes


def later_tensors(family: Family, count: int) -> str:
    """A pattern for the names of the tensors in the blocks after the first `count`."""
    stacks, kept = (
        "|".join(map(re.escape, family.depths.values())),
        "|".join(map(str, range(count))),
    )
    return rf"({stacks})\.(?!({kept})\.)\d+\..*"


def later_weights(network: keras.Layer, count: int) -> set[int]:
    """The `id` of each weight that only the blocks after the first `count` use."""
    stacks = [getattr(network, name) for name in _STACKS if hasattr(network, name)]
    if not (isinstance(network, Network) and stacks):
        raise ValueError(
            "`num_layers` is for a preset or a checkpoint. This model has a network of your own, "
            "in which only you can say which layers to leave out."
        )
    check_depth(count, [len(stack.blocks) for stack in stacks])
    later = {id(x) for stack in stacks for block in stack.blocks[count:] for x in block.weights}
    kept = (block for stack in stacks for block in stack.blocks[:count])
    return later - {id(weight) for block in kept for weight in block.weights}


def shorten(config: dict[str, Any], count: int) -> None:
    """Change the config of a `Network`. A preset's gives its depths, and any other its blocks."""
    for key in ("num_layers", "num_decoder_layers"):
        if config.get(key):
            config[key] = min(config[key], count)
    for name in config.keys() & _STACKS:
        del config[name]["config"]["blocks"][count:]


def check_depth(count: int, depths: Sequence[int]) -> None:
    """`count` may not exceed the deepest of these stacks."""
    check_sizes(num_layers=count)
    if count > max(depths):
        has = " + ".join(map(str, depths))
        raise ValueError(f"`num_layers` is {count}, but the number of its blocks is only {has}.")
