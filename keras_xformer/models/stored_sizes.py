"""Comparing the config in a task's `.keras` file with its weights, before anything is built."""

import io
import json
import os
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

import h5py

_CONFIG, _WEIGHTS = "config.json", "model.weights.h5"
MISFIT = f"Its {_CONFIG} does not fit its {_WEIGHTS}"

_SIZES = ("vocabulary_size", "width", "intermediate_dim", "input_dim", "output_dim", "num_buckets")
_BLOCK = re.compile(r"(layers/[^/]+|network)/(?P<stack>encoder|decoder)/blocks/(?P<block>[^/]+)/")


def check_stored_sizes(path: str | os.PathLike[str]) -> None:
    """Only built-in parts are compared. Keras finds any other misfit once it has built them."""
    with zipfile.ZipFile(path) as archive:
        task = json.loads(archive.read(_CONFIG))
        if not (_is_built_in(task) and _WEIGHTS in archive.namelist()):
            return
        with _opened(archive, _WEIGHTS) as file, h5py.File(file) as weights:
            shapes = _shapes(weights)
    network = task["config"].get("network")
    if not _is_built_in(network):
        return
    _check_depth(network["config"], shapes)
    axes = {size for shape in shapes.values() for size in shape}
    if task["config"].get("quantization"):  # int4 packs two numbers into a byte.
        axes |= {2 * size - odd for size in axes for odd in (0, 1)}
    for name, size in _sizes(network):
        if size not in axes:
            raise ValueError(f"{MISFIT}: {name} is {size!r}, and no weight has that size.")


def _check_depth(network: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> None:
    stacks = defaultdict(set)
    for found in filter(None, map(_BLOCK.match, shapes)):
        stacks[found["stack"]].add(found["block"])
    for stack, blocks in stacks.items():
        if "num_layers" in network:
            is_apart = stack == "decoder" and network.get("num_decoder_layers")
            name = "num_decoder_layers" if is_apart else "num_layers"
            if network[name] != len(blocks):
                raise ValueError(
                    f"{MISFIT}: {name} is {network[name]!r}, but the number of blocks in the "
                    f"{stack} is {len(blocks)}."
                )
        elif _is_built_in(network.get(stack)):
            count = len(network[stack]["config"]["blocks"])
            if count < len(blocks):  # It may be more: a block that is listed twice is stored once.
                raise ValueError(
                    f"{MISFIT}: it lists {count} of the {stack}'s {len(blocks)} blocks."
                )


def _sizes(part: Any) -> Iterator[tuple[str, Any]]:
    """The settings that are an axis of some weight, here and in the layers inside."""
    if isinstance(part, list):
        for item in part:
            yield from _sizes(item)
    elif _is_built_in(part):
        config = dict(part["config"])
        if config.get("feed_forward"):
            config.pop("intermediate_dim", None)
        names = [*_SIZES, "max_length"] if config.get("kind") == "learned" else _SIZES
        yield from ((name, config[name]) for name in names if config.get(name) is not None)
        if config.get("head_dim") and not config.get("attention"):
            yield "num_heads * head_dim", int(config["num_heads"]) * int(config["head_dim"])
        yield from _sizes(list(config.values()))


def _is_built_in(part: Any) -> bool:
    if not (isinstance(part, dict) and isinstance(part.get("config"), dict)):  # Or a function.
        return False
    is_embedding = part.get("class_name") in ("Embedding", "ReversibleEmbedding")
    is_ours = str(part.get("registered_name")).startswith("keras_xformer>")
    return is_ours or (is_embedding and part.get("module") == "keras.layers")


def _shapes(weights: h5py.File) -> dict[str, tuple[int, ...]]:
    shapes = {}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            shapes[name] = item.shape

    weights.visititems(note)
    return shapes


def _opened(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """A member to seek in. For each seek backwards, zipfile's own would read it from its start."""
    member = archive.getinfo(name)
    if member.compress_type != zipfile.ZIP_STORED:
        return io.BytesIO(archive.read(member))
    return _StoredMember(str(archive.filename), member)


class _StoredMember(io.FileIO):
    def __init__(self, path: str, member: zipfile.ZipInfo) -> None:
        super().__init__(path)
        super().seek(member.header_offset)
        lengths = struct.unpack("<26xHH", self.read(30))  # Of its name and its extra field.
        self._start = super().seek(sum(lengths), os.SEEK_CUR)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return super().seek(offset + self._start * (whence == os.SEEK_SET), whence) - self._start

    def tell(self) -> int:
        return super().tell() - self._start
