"""Removing the arithmetic on shapes that every reshape and lookup brings with it.

Each size is followed through the graph as a product of unknowns. Sizes that are equal are then
computed once, those that are known become constants, and reshapes that do nothing go.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.onnx_editing import (
    Inserter,
    attribute,
    constant,
    graphs,
    inputs,
    match,
    replace,
)

_KEEP_SHAPE = """
    Cast Erf Gelu Identity LayerNormalization LogSoftmax Neg Not Reciprocal Relu Sigmoid Softmax
    Sqrt Tanh
""".split()
_BROADCAST = "Add And Div Equal Greater GreaterOrEqual Less Max Min Mul Or Pow Sub Where".split()
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)

# `ops.take` counts negative indices from the end, which Gather does by itself.
_WRAPPED = ("Where", ("Less", ("Cast", "index"), 0), ("Add", "index", "size"), "index")
_RANGE = ("Range", "_", "_", "_")

# In a matrix's `meta`: a tensor of three sizes, whose first two multiply to its rows.
RESHAPES_TO = "reshapes_to"


class Size(NamedTuple):
    """`factor` times unknowns, which are numbered and in order."""

    factor: int
    unknowns: tuple[int, ...] = ()


_ONE, _REST = Size(1), Size(-1)


def _product(sizes: Iterable[Size]) -> Size:
    factors, unknowns = zip(_ONE, *sizes, strict=True)
    return Size(math.prod(factors), tuple(sorted(x for some in unknowns for x in some)))


class Sizes:
    """What is known of shapes, and of the small integer tensors that hold sizes."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self.shapes: dict[ir.Value, list[Size] | None] = {}
        self.contents: dict[ir.Value, list[Size] | None] = {}

    def _unknown(self, *key: Any) -> Size:
        return Size(1, (self._numbers.setdefault(key, len(self._numbers)),))

    def shape(self, value: ir.Value) -> list[Size] | None:
        if value not in self.shapes:
            self._settle(value, None)
        return self.shapes[value]

    def content(self, value: ir.Value) -> list[Size] | None:
        array = constant(value)
        if array is not None and array.dtype.kind == "i" and array.ndim <= 1:
            return [Size(int(x)) for x in array.ravel()]
        if (
            self.contents.get(value) is None
            and value.dtype in _INTEGERS
            and self.shape(value) == []
        ):
            return [self._unknown(value)]
        return self.contents.get(value)

    def learn(self, node: ir.Node) -> None:
        shapes = [self.shape(value) for value in inputs(node)]
        known = [shape for shape in shapes if shape is not None]
        derived = self._derive_shape(node, known) if len(known) == len(shapes) else None
        if node.op_type == "Reshape":
            derived = self._reshaped(shapes[0], self.content(inputs(node)[1]))
        if (target := node.outputs[0].meta.get(RESHAPES_TO)) and (whole := self.content(target)):
            derived = None if _REST in whole else [_product(whole[:2]), whole[2]]
        self._settle(node.outputs[0], derived)
        self.contents[node.outputs[0]] = self._derive_content(node)

    def _settle(self, value: ir.Value, derived: list[Any] | None) -> None:
        """Sizes that TensorFlow knew go first, and what is left is an unknown of its own."""
        array = constant(value)
        static: Any = value.shape if array is None else array.shape
        if static is None and derived is None:
            self.shapes[value] = None
            return
        static = [None] * len(derived or ()) if static is None else list(static)
        pairs = enumerate(zip(static, derived or [None] * len(static), strict=True))
        self.shapes[value] = [
            Size(size) if isinstance(size, int) else guess or self._unknown(value, axis)
            for axis, (size, guess) in pairs
        ]

    def _derive_shape(self, node: ir.Node, shapes: list[list[Size]]) -> list[Any] | None:
        kind, output = node.op_type, node.outputs[0]
        last = constant(node.inputs[-1]) if node.inputs else None
        if kind in _KEEP_SHAPE:
            return shapes[0]
        if kind in _BROADCAST:
            return _broadcast(shapes)
        if kind == "Transpose":
            return [shapes[0][i] for i in attribute(output, "perm", range(len(shapes[0]))[::-1])]
        if kind == "MatMul" and min(map(len, shapes)) > 1:
            return [*_broadcast([x[:-2] for x in shapes]), shapes[0][-2], shapes[1][-1]]
        if kind in ("Gather", "Concat", "Split"):
            first, axis = shapes[0], attribute(output, "axis", 0) % len(shapes[0])
            middle: list[Any] = shapes[1] if kind == "Gather" else [None]
            if kind == "Concat":
                # The last input is the new token, whose sizes all layers share.
                first, middle = shapes[-1], [self._unknown(*(shape[axis] for shape in shapes))]
            return [*first[:axis], *middle, *first[axis + 1 :]]
        if len(shapes) == 2 and last is not None and last.size == 1:
            first, axis = shapes[0], int(last.item())
            if kind == "Unsqueeze":
                axis %= len(first) + 1
                return [*first[:axis], _ONE, *first[axis:]]
            if kind == "Squeeze" or (kind == "ReduceMean" and attribute(output, "keepdims", 1)):
                axis %= len(first)
                kept = [] if kind == "Squeeze" else [_ONE]
                return [*first[:axis], *kept, *first[axis + 1 :]]
        return None

    def _reshaped(self, old: list[Size] | None, new: list[Size] | None) -> list[Any] | None:
        if new is None or _REST not in new:
            return new
        rest, given = None, _product(size for size in new if size != _REST)
        if old is not None and given.factor:
            total = _product(old)
            left = Counter(total.unknowns) - Counter(given.unknowns)
            divides = Counter(given.unknowns) <= Counter(total.unknowns)
            if divides and total.factor % given.factor == 0:
                rest = Size(total.factor // given.factor, tuple(sorted(left.elements())))
        return [rest if size == _REST else size for size in new]

    def _derive_content(self, node: ir.Node) -> list[Size] | None:
        kind, output = node.op_type, node.outputs[0]
        if kind == "Shape" and not node.attributes:
            return self.shape(inputs(node)[0])
        shape = self.shape(output)
        if kind not in ("Cast", "Squeeze", "Unsqueeze", "Concat", "Slice") or len(shape or ()) > 1:
            return None
        given = [self.content(value) for value in inputs(node)]
        parts = [part for part in given if part is not None]
        if len(parts) < len(given) or (kind == "Cast" and attribute(output, "to") not in _INTEGERS):
            return None
        if kind == "Slice":
            start, stop, _, step = [*(x[0] for x in parts[1:]), Size(0), _ONE][:4]
            plain = not (start.unknowns or stop.unknowns) and (len(parts) < 5 or step == _ONE)
            return parts[0][start.factor : stop.factor] if plain else None
        return [size for part in parts for size in part] if kind == "Concat" else parts[0]


def _broadcast(shapes: list[list[Size]]) -> list[Size | None]:
    rank = max(map(len, shapes))
    columns = zip(*([_ONE] * (rank - len(shape)) + shape for shape in shapes), strict=True)
    choices = [set(column) - {_ONE} or {_ONE} for column in columns]
    return [choice.pop() if len(choice) == 1 else None for choice in choices]


def simplify_shapes(model: ir.Model) -> None:
    """The pass. It needs each Reshape to have `allowzero`."""
    sizes = Sizes()
    for graph in graphs(model):
        computed: dict[Any, ir.Value] = {}
        for node in list(graph):
            sizes.learn(node)
            output, simpler = node.outputs[0], None
            if node.op_type in ("Reshape", "Transpose"):
                simpler = _simpler_reshape(node, sizes)
            elif node.op_type == "Gather":
                _unwrap_indices(node, sizes)
            elif (content := sizes.contents[output]) is not None and output.dtype in _INTEGERS:
                shape = sizes.shape(output)
                if shape is not None and not any(size.unknowns for size in content):
                    array = np.array([size.factor for size in content], output.dtype.numpy())
                    simpler = Inserter(node).constant(array if shape else array[0])
                elif shape is not None:
                    simpler = computed.setdefault((*content, len(shape), output.dtype), output)
            if simpler is not None and simpler is not output:
                sizes.shapes.setdefault(simpler, sizes.shape(output))
                replace(output, simpler)


def _simpler_reshape(node: ir.Node, sizes: Sizes) -> ir.Value | None:
    source, output = inputs(node)[0], node.outputs[0]
    old, new = sizes.shape(source), sizes.shape(output)
    if new is None:
        return None
    if node.op_type == "Transpose":  # It is a reshape if it moves only axes of size 1.
        order = attribute(output, "perm", range(len(new))[::-1])
        moved = [axis for axis, size in zip(order, new, strict=True) if size != _ONE]
        if moved != sorted(moved):
            return None
    while old != new and (found := match(("Reshape", "source", "_"), source)):
        source = found["source"]
        old = sizes.shape(source)
    if old == new:
        return source
    target = [-1 if size.unknowns else size.factor for size in new]
    if target.count(-1) <= 1 and 0 not in target:
        return Inserter(node)("Reshape", source, np.array(target, np.int64), allowzero=1)
    return None


def _unwrap_indices(node: ir.Node, sizes: Sizes) -> None:
    found, shape = match(_WRAPPED, node.inputs[1]), sizes.shape(inputs(node)[0])
    axis = attribute(node.outputs[0], "axis", 0)
    # onnxruntime turns the lookup of a plain range into a slice, which may pass a table's end.
    if found and any(match(x, found["index"]) for x in (_RANGE, ("Add", _RANGE, 0))):
        return
    if found and shape and sizes.content(found["size"]) == [shape[axis]]:
        node.replace_input_with(1, found["index"])
