"""Writing an ONNX model to disk, with one weight in memory at a time."""

import hashlib
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from keras_xformer.runtime.onnx_data import STAMP

# A protocol buffer holds under 2 GiB. With more weights than this, they go in a second file.
MAX_EMBEDDED_BYTES = 2**31 - 2**26
# A runtime holds embedded weights twice as it opens the file, and maps those of a data file.
SMALL_MODEL_BYTES = 50_000_000

_SMALL_BYTES = 1024  # Such a tensor stays in the graph.
# Runtimes map a large tensor into memory if it begins at a page. A smaller one is packed closer.
_LARGE_BYTES, _PAGE_BYTES, _LINE_BYTES = 2**20, 2**16, 64


def save_onnx(model: ir.Model, path: Path, embedded: bool = True) -> None:
    """Write one file or, if the weights are too large or not to be `embedded`, two."""
    for name in [x for x in model.graph.initializers if x.startswith(STAMP)]:
        del model.graph.initializers[name]  # That of the file which the model was read from.
    fix_names(model)
    large: dict[str, Any] = {
        name: value.const_value
        for name, value in model.graph.initializers.items()
        if value.const_value is not None and value.const_value.nbytes > _SMALL_BYTES
    }
    values = [model.graph.initializers.pop(name) for name in large]
    proto = ir.to_proto(model)
    for value in values:
        model.graph.register_initializer(value)
    heads = [
        onnx.TensorProto(name=k, data_type=x.dtype, dims=x.shape.numpy()) for k, x in large.items()
    ]
    if embedded and sum(x.nbytes for x in large.values()) <= MAX_EMBEDDED_BYTES:
        _write_whole(proto, heads, large, path)
        return
    data, digest = Path(f"{path}.data"), hashlib.sha256()
    with data.open("wb") as file:
        file.seek(_PAGE_BYTES)  # The first page is the stamp's.
        offsets: dict[int, int] = {}  # Initializers that share a tensor share its bytes.
        for head in heads:
            if id(tensor := large[head.name]) not in offsets:
                content = tensor.tobytes()
                alignment = _PAGE_BYTES if len(content) > _LARGE_BYTES else _LINE_BYTES
                offsets[id(tensor)] = offset = file.seek(-file.tell() % alignment, 1)
                file.write(content)
                digest.update(f"{offset} {len(content)}".encode())
                digest.update(content)
            _refer(head, data, offsets[id(tensor)], tensor.nbytes)
        name = STAMP + digest.hexdigest()
        file.seek(0)
        file.write(name.encode())
    stamp = onnx.TensorProto(name=name, data_type=onnx.TensorProto.UINT8, dims=[len(name)])
    _refer(stamp, data, 0, len(name))
    proto.graph.initializer.extend([*heads, stamp])
    path.write_bytes(proto.SerializeToString())


def fix_names(model: ir.Model) -> None:
    """Make them unique. An optional output that is left out keeps its empty name."""
    left_out = [x for node in model.graph.all_nodes() for x in node.outputs if x.name == ""]
    common.NameFixPass()(model)
    for value in left_out:
        value.name = ""


def save_step_file(model: ir.Model, path: Path) -> None:
    """Write one file if it is small, and else two, so that it opens in the least memory."""
    weights = {
        x: x.const_value for x in model.graph.initializers.values() if x.const_value is not None
    }
    if sum(tensor.nbytes for tensor in weights.values()) <= SMALL_MODEL_BYTES:
        save_onnx(model, path)
        return
    # A runtime reads all of a matmul's weight to repack it, and then lets go of it unless another
    # operator uses it too. So the lookups in a tied table get a second name for the same bytes.
    for table, tensor in weights.items():
        lookups = [x for x, index in table.uses() if x.op_type.startswith("Gather") and index == 0]
        if 0 < len(lookups) < len(table.uses()) and tensor.nbytes > _SMALL_BYTES:
            rows = ir.Value(name=f"{table.name}/rows", const_value=tensor)
            model.graph.register_initializer(rows)
            for node in lookups:
                node.replace_input_with(0, rows)
    save_onnx(model, path, embedded=False)


def _refer(head: Any, data: Path, offset: int, length: int) -> None:
    head.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": data.name, "offset": offset, "length": length}.items():
        head.external_data.add(key=key, value=str(value))


def _write_whole(proto: Any, heads: list[Any], tensors: dict[str, Any], path: Path) -> None:
    """The weights' fields are framed here, so that only one is in memory at a time.

    `onnx_ir.save` would hold them all twice more: in its message, and in that message's bytes.
    """
    graph, openings = proto.graph.SerializeToString(), []
    proto.ClearField("graph")
    for head in heads:
        size = tensors[head.name].nbytes
        opening = head.SerializeToString() + _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, size)
        openings.append(
            _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(opening) + size) + opening
        )
    size = len(graph) + sum(map(len, openings)) + sum(x.nbytes for x in tensors.values())
    with path.open("wb") as file:
        file.write(
            proto.SerializeToString() + _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, size) + graph
        )
        for opening, tensor in zip(openings, tensors.values(), strict=True):
            file.write(opening)
            file.write(tensor.tobytes())


def _field(number: int, size: int) -> bytes:
    """What goes before so many bytes of a message's field: its tag, and the size as a varint."""
    framed = [number << 3 | 2]
    while size >= 128:
        framed.append(size & 127 | 128)
        size >>= 7
    return bytes([*framed, size])
