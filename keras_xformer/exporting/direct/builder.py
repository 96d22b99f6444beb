"""Writing ONNX operators as Python expressions: `g.Softmax(g.MatMul(q, k) + bias)`."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.opsets import OPSET, use_opset

FLOAT, INT = ir.DataType.FLOAT, ir.DataType.INT64
END = 2**62  # As the end of a slice.

Shared = TypeVar("Shared")

_COUNTER = itertools.count()


class Symbol:
    """A value of the graph. Its arithmetic adds operators where its builder is writing."""

    def __init__(self, builder: "Builder", value: ir.Value) -> None:
        self._builder, self.value = builder, value

    def __add__(self, other: Any) -> "Symbol":
        return self._builder.call("Add", self, other)

    def __sub__(self, other: Any) -> "Symbol":
        return self._builder.call("Sub", self, other)

    def __mul__(self, other: Any) -> "Symbol":
        return self._builder.call("Mul", self, other)

    def __truediv__(self, other: Any) -> "Symbol":
        return self._builder.call("Div", self, other)

    __floordiv__ = __truediv__  # For integers that are not negative.

    def __lt__(self, other: Any) -> "Symbol":
        return self._builder.call("Less", self, other)

    def __gt__(self, other: Any) -> "Symbol":
        return self._builder.call("Greater", self, other)

    def __and__(self, other: Any) -> "Symbol":
        return self._builder.call("And", self, other)


class Builder:
    """Adds operators to a model. A Python number or list becomes an int64 or float32 constant.

    Sizes and counts are vectors of one number, which is what slices and shapes take.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._places: list[tuple[ir.Graph, ir.Node | None, dict[Any, Any]]] = [
            (model.graph, None, {})
        ]
        self._weights: dict[Hashable, Symbol] = {}

    @classmethod
    def for_new_model(cls, name: str, opset: int = OPSET) -> "Builder":
        """One that appends to the empty graph of a new `model`."""
        model = ir.Model(ir.Graph([], [], nodes=[], name=name), ir_version=0)
        use_opset(model, opset)
        return cls(model)

    def input(
        self, name: str, dtype: ir.DataType, shape: Sequence[int | str], default: Any = None
    ) -> Symbol:
        """A new input of the model. One that has a default may be left out."""
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self.model.graph.inputs.append(value)
        if default is not None:
            value.const_value = ir.tensor(np.asarray(default, dtype.numpy()), name=name)
            self.model.graph.register_initializer(value)
        return Symbol(self, value)

    def output(
        self, name: str, x: Symbol, shape: Sequence[int | str], dtype: ir.DataType = FLOAT
    ) -> None:
        """Make an operator's result an output of the model."""
        x.value.name, x.value.dtype, x.value.shape = name, dtype, ir.Shape(shape)
        self.model.graph.outputs.append(x.value)

    @contextlib.contextmanager
    def before(self, node: ir.Node) -> Iterator[None]:
        """Write in front of this node."""
        assert node.graph is not None
        self._places.append((node.graph, node, {}))
        yield
        self._places.pop()

    def __getattr__(self, op_type: str) -> Callable[..., Symbol]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *given, **attributes: self.call(op_type, *given, **attributes)

    def call(self, op_type: str, *given: Any, **attributes: Any) -> Symbol:
        """An operator that has one output."""
        return self.several(op_type, 1, *given, **attributes)[0]

    def several(
        self, op_type: str, count: int, *given: Any, domain: str = "", **attributes: Any
    ) -> list[Symbol]:
        """An operator that has `count` outputs. `domain` is for one that is not standard."""
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        values = [None if x is None else self.symbol(x).value for x in given]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=count)
        for output in node.outputs:
            output.name = _new_name(op_type.lower())
        graph, successor, _ = self._places[-1]
        if successor is None:
            graph.append(node)
        else:
            graph.insert_before(successor, node)
        return [Symbol(self, output) for output in node.outputs]

    def symbol(self, x: Any) -> Symbol:
        """Of a value that the graph has, or of a new constant."""
        if isinstance(x, Symbol | ir.Value):
            return x if isinstance(x, Symbol) else Symbol(self, x)
        array = np.asarray(x, np.float32 if np.asarray(x).dtype == np.float64 else None)
        key = (array.dtype.str, array.shape, array.tobytes())
        return self.once(key, lambda: self.Constant(value=ir.tensor(array)))

    def once(self, key: Hashable, make: Callable[[], Shared]) -> Shared:
        """What `make` writes, which all layers at this place share."""
        known = self._places[-1][2]
        if key not in known:
            known[key] = make()
        shared: Shared = known[key]
        return shared

    def weight(
        self, name: str, shape: Sequence[int], read: Callable[[], Any], dtype: Any = FLOAT
    ) -> Symbol:
        """An initializer, whose values are read only as the file is written."""
        if name not in self._weights:
            tensor = ir.LazyTensor(lambda: ir.tensor(read()), dtype, ir.Shape(shape), name=name)
            value = ir.Value(
                name=name, const_value=tensor, shape=tensor.shape, type=ir.TensorType(dtype)
            )
            self.model.graph.register_initializer(value)
            self._weights[name] = Symbol(self, value)
        return self._weights[name]

    def size(self, x: Symbol, axis: int) -> Symbol:
        """The size of an axis."""
        return self.Shape(x, start=axis, end=axis + 1)

    def sizes(self, *parts: Any) -> Symbol:
        """A shape, from sizes and Python integers."""
        key = tuple(x.value if isinstance(x, Symbol) else x for x in parts)
        given = [x if isinstance(x, Symbol) else [x] for x in parts]
        if not any(isinstance(x, Symbol) for x in parts):
            return self.symbol(list(parts))
        return self.once(("sizes", key), lambda: self.Concat(*given, axis=0))

    def reshape(self, x: Symbol, *parts: Any) -> Symbol:
        """A size of 0 means empty."""
        return self.Reshape(x, self.sizes(*parts), allowzero=1)

    def count_to(self, size: Symbol) -> Symbol:
        """0, 1, 2, ..."""
        return self.Range(0, self.Squeeze(size), 1)

    def integers(self, x: Any) -> Symbol:
        """As int64."""
        return self.Cast(x, to=INT)

    def split(self, x: Symbol, sizes: Any, axis: int, count: int | None = None) -> list[Symbol]:
        """`count` is needed if the sizes are a value of the graph."""
        return self.several("Split", count or len(sizes), x, sizes, axis=axis)

    def choose(
        self,
        condition: Symbol,
        then: Callable[[], Sequence[Symbol]],
        otherwise: Callable[[], Sequence[Symbol]],
    ) -> list[Symbol]:
        """The values of one branch, float32 unless they have a type. The other is not computed."""
        first, second = self._subgraph(then), self._subgraph(otherwise)
        branches: dict[str, Any] = {"then_branch": first, "else_branch": second}
        return self.several("If", len(first.outputs), condition, **branches)

    def each(self, write: Callable[..., Symbol], *given: Symbol, ranks: Sequence[int]) -> Symbol:
        """`write` of each row of these float32 values in turn, stacked. No row is copied.

        `ranks` are those of the rows. The result for a row has the rank of the first.
        """
        rows = [typed(FLOAT, rank) for rank in ranks]
        body = self._subgraph(lambda: [write(*map(self.symbol, rows))], rows)
        body.outputs[0].shape = ir.Shape([None] * ranks[0])
        return self.Scan(*given, body=body, num_scan_inputs=len(given))

    def _subgraph(
        self, write: Callable[[], Sequence[Symbol]], inputs: Sequence[ir.Value] = ()
    ) -> ir.Graph:
        graph = ir.Graph(inputs, [], nodes=[], name=_new_name("graph"))
        self._places.append((graph, None, {}))
        for result in write():
            is_own = result.value.graph is graph and not result.value.is_graph_output()
            value = (result if is_own else self.Identity(result)).value
            value.dtype = value.dtype or FLOAT
            graph.outputs.append(value)
        self._places.pop()
        return graph


class LoopState:
    """More state for a loop that is already there."""

    def __init__(self, builder: Builder, loop: ir.Node, first: Symbol, rank: int) -> None:
        self._body: ir.Graph = loop.attributes["body"].as_graph()
        self._body.inputs.append(typed(FLOAT, rank))
        loop.resize_inputs(len(loop.inputs) + 1)
        loop.replace_input_with(len(loop.inputs) - 1, first.value)
        loop.resize_outputs(len(loop.outputs) + 1)
        loop.outputs[-1].name = _new_name("state")
        self.current = Symbol(builder, self._body.inputs[-1])
        self._place = len(self._body.outputs)
        self._body.outputs.append(self.current.value)

    def update(self, following: Symbol) -> Symbol:
        """Give it its value for the next step, which is also returned."""
        following.value.dtype = FLOAT
        self._body.outputs[self._place] = following.value
        return following


def typed(dtype: ir.DataType, rank: int) -> ir.Value:
    """An input of a subgraph."""
    return ir.Value(
        name=_new_name("input"), type=ir.TensorType(dtype), shape=ir.Shape([None] * rank)
    )


def _new_name(kind: str) -> str:
    return f"{kind}:direct{next(_COUNTER)}"
