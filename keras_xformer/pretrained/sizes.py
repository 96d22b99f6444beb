"""Comparing a config with the headers of its safetensors files, before anything is built."""

import math
import re
from collections.abc import Iterator

from keras_xformer.pretrained.families.family import LM_HEAD, Config, Family
from keras_xformer.pretrained.weights import Tensors, listed


def check_sizes(family: Family, config: Config, tensors: Tensors) -> None:
    """After this, the config calls for a network no larger than the files."""
    for setting, stack in family.depths.items():
        names = [x.partition("{i}")[2] for x in family.sizes if x.startswith(stack + ".{i}")]
        block = re.compile(rf"{re.escape(stack)}\.(\d+)({'|'.join(map(re.escape, names))})")
        count = len({found[1] for found in map(block.fullmatch, tensors) if found})
        if count != config[setting]:
            raise ValueError(
                f"Its config.json sets {setting} to {config[setting]:,}, but the number of such "
                f"blocks in {tensors.source} is {count:,}."
            )
    expected = dict(_expected(family, config, tensors))
    if missing := [name for name in expected if name not in tensors]:
        raise tensors.misfit(f"These weights are missing: {listed(missing)}.")
    for name, axes in expected.items():
        wanted, found = tuple(_size(config, axis) for axis in axes), tensors.shape(name)
        if found != wanted:
            wrong = [x for i, x in enumerate(axes) if found[i : i + 1] != wanted[i : i + 1]]
            settings = ", ".join(f"{axis} is {_size(config, axis):,}" for axis in wrong or axes)
            raise ValueError(
                f"Its config.json does not fit {tensors.file_of(name)}: {settings}, but the weight "
                f"{name} has the shape {found}, not {wanted}."
            )


def check_outputs(tensors: Tensors, module: str, count: int, described_in: str) -> None:
    """The same for a linear layer of a head, if the files have it."""
    if (name := f"{module}.weight") in tensors and tensors.shape(name)[:1] != (count,):
        raise ValueError(
            f"Its {described_in} does not fit {tensors.file_of(name)}: it gives {count:,} outputs, "
            f"but the weight {name} has the shape {tensors.shape(name)}."
        )


def _expected(
    family: Family, config: Config, tensors: Tensors
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The names of tensors, each with the settings that give its axes."""
    for name, axes in family.sizes.items():
        depth = (config[key] for key, stack in family.depths.items() if f"{stack}.{{i}}" in name)
        if all(_size(config, axis) for axis in axes):  # A table with no rows is left out.
            yield from ((name.format(i=i), axes) for i in range(next(depth, 1)))
    if family.shape != "encoder" and (LM_HEAD in tensors or not config["tie_word_embeddings"]):
        yield LM_HEAD, family.sizes[family.embedding_tensor]


def _size(config: Config, axis: str) -> int:
    terms = (term.split(" * ") for term in axis.split(" + "))
    return sum(
        math.prod(int(x) if x.isdecimal() else config[x] or 0 for x in term) for term in terms
    )
