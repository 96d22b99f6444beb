"""Finding patterns in a graph, and replacing them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Found = dict[str, ir.Value]

_COMMUTATIVE = frozenset({"Add", "Mul", "Max"})
_COUNTER = itertools.count()


def graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph, and the bodies of its loops and branches."""
    return [model.graph, *model.graph.subgraphs()]


def nodes(model: ir.Model, *op_types: str) -> list[ir.Node]:
    """All nodes of these types, at any depth."""
    return [node for node in model.graph.all_nodes() if node.op_type in op_types]


def inputs(node: ir.Node) -> list[ir.Value]:
    """Those that are given."""
    return [value for value in node.inputs if value is not None]


def is_fixed(node: ir.Node) -> bool:
    """Whether a node must be neither moved nor merged: it is random, or holds a graph."""
    return node.op_type.startswith(("Random", "Multinomial", "If", "Loop", "Scan"))


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    """What a Constant node holds. Weights and the defaults of inputs do not count."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None or tensor.size > 64 else tensor.numpy()


def is_weight(value: ir.Value, rank: int) -> bool:
    """Whether `value` is a float32 initializer with so many axes."""
    tensor = value.const_value if value.is_initializer() and not value.is_graph_input() else None
    return tensor is not None and len(tensor.shape) == rank and tensor.dtype == ir.DataType.FLOAT


def match(pattern: Any, value: ir.Value | None) -> Found | None:
    """The values that the pattern's names stand for, if `value` is computed that way.

    A pattern is a name, a number, or an operator's type with a pattern for each input. `"_"`
    stands for anything, and `"name=Type"` in place of a type also names that node's output.
    """
    return next(_matches(pattern, value, {}), None)


def _matches(pattern: Any, value: ir.Value | None, found: Found) -> Iterator[Found]:
    if value is None:
        return
    if isinstance(pattern, str):
        if pattern == "_" or found.get(pattern, value) is value:
            yield found | {pattern: value}
    elif isinstance(pattern, int | float):
        array = constant(value)
        if array is not None and array.size == 1 and np.isclose(array.item(), pattern, 1e-6, 0):
            yield found
    else:
        name, _, op_type = pattern[0].rpartition("=")
        node = value.producer()
        if node is None or node.op_type != op_type or len(node.inputs) != len(pattern) - 1:
            return
        for order in (1, -1) if op_type in _COMMUTATIVE else (1,):
            results = list(_matches(name or "_", value, found))
            for part, given in zip(pattern[1:], node.inputs[::order], strict=True):
                results = [more for x in results for more in _matches(part, given, x)]
            yield from results


def attribute(value: ir.Value, name: str, default: Any = None) -> Any:
    """An attribute of the node that computes `value`."""
    node = value.producer()
    assert node is not None
    return node.attributes[name].value if name in node.attributes else default


class Inserter:
    """Adds nodes in front of one. `add("Mul", x, np.float32(2))` returns the new output.

    Their names hold `stage`, because a saved graph may be changed again by another process.
    """

    def __init__(self, node: ir.Node, stage: str = "new") -> None:
        self._node, self._stage = node, stage

    def __call__(self, op_type: str, *given: Any, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self.constant(x) for x in given]
        node = ir.node(op_type, values, attributes)
        node.outputs[0].name = f"{op_type.lower()}:{self._stage}{next(_COUNTER)}"
        assert self._node.graph is not None
        self._node.graph.insert_before(self._node, node)
        return node.outputs[0]

    def constant(self, array: Any) -> ir.Value:
        """A new Constant node's output."""
        return self("Constant", value=ir.tensor(np.asarray(array)))


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make all that reads `old` read `new`. An output of a graph keeps its name."""
    node = old.producer()
    if old.is_graph_output() and node is not None:
        copy = Inserter(node)("Identity", new)
        copy.type, copy.shape = old.type, old.shape
        old.name, copy.name = copy.name, old.name
        new = copy
    elif new.shape is None:
        new.type, new.shape = new.type or old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def merge_duplicates(model: ir.Model) -> None:
    """Compute only once what several nodes of a graph compute alike."""

    def identity(value: ir.Value | None) -> Any:
        array = constant(value)
        return value if array is None else (array.dtype.str, array.shape, array.tobytes())

    for graph in graphs(model):
        seen: dict[Any, ir.Node] = {}
        for node in graph:
            if is_fixed(node) or node.op_type in ("Constant", "Identity"):
                continue
            settings = [
                (name, x.value.tobytes() if x.type == ir.AttributeType.TENSOR else repr(x.value))
                for name, x in sorted(node.attributes.items())
            ]
            key = (node.op_type, len(node.outputs), *settings, *map(identity, node.inputs))
            first = seen.setdefault(key, node)
            for old, new in zip(node.outputs, first.outputs, strict=True):
                if old is not new:
                    replace(old, new)
