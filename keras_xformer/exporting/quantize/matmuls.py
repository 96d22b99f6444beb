"""A graph's matmuls with large weights, and samples of what they are given."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.onnx_editing import Inserter, attribute, inputs, is_weight, nodes
from keras_xformer.exporting.quantize.rounding import Array

_MIN_SIZE = 4096  # Smaller matrices gain nothing.
_ROWS_OF_SOURCE = 256  # For a probe, where a step of a `Scan` encodes one long source.


class MatMul(NamedTuple):
    """A `MatMul`, a `Gemm` or a `FusedMatMul`."""

    node: ir.Node
    weight: ir.Value
    transposed: bool

    @property
    def matrix(self) -> Array:
        """`(inputs, outputs)`."""
        assert self.weight.const_value is not None
        array = self.weight.const_value.numpy()
        return array.T if self.transposed else array

    @property
    def num_inputs(self) -> int:
        """The rows of `matrix`."""
        assert self.weight.const_value is not None
        return int(self.weight.const_value.shape.numpy()[self.transposed])

    @property
    def is_unsigned(self) -> bool:
        """Whether its inputs are never negative, so that they can use all 256 levels."""
        source = inputs(self.node)[0].producer()
        return source is not None and source.op_type == "Relu"


def matmuls_of(model: ir.Model) -> list[MatMul]:
    """Those with a large weight, unless it is multiplied both ways round."""
    found = [
        MatMul(node, weight, bool(attribute(node.outputs[0], "transB")))
        for node in nodes(model, "MatMul", "Gemm", "FusedMatMul")
        if _is_large(weight := inputs(node)[1]) and {*node.attributes} <= {"transB"}
    ]
    ways = {(x.weight, x.transposed) for x in found}
    return [x for x in found if (x.weight, not x.transposed) not in ways]


def lookups_of(model: ir.Model) -> list[ir.Node]:
    """The lookups of rows in a large table."""
    found = nodes(model, "Gather")
    return [x for x in found if _is_large(inputs(x)[0]) and not attribute(x.outputs[0], "axis")]


def _is_large(value: ir.Value) -> bool:
    return is_weight(value, 2) and getattr(value.const_value, "size", 0) >= _MIN_SIZE


def add_probes(model: ir.Model, rows_per_step: int) -> dict[str, MatMul]:
    """Make the model also output some rows of the inputs of its matmuls, by these names."""
    probes: dict[str, MatMul] = {}
    loops = {
        node.attributes["body"].as_graph(): node
        for node in model.graph
        if node.op_type in ("Loop", "Scan")
    }
    for matmul in matmuls_of(model):
        add, graph = Inserter(matmul.node, "probe"), matmul.node.graph
        if graph is not model.graph and graph not in loops:
            continue
        rows = add("Reshape", inputs(matmul.node)[0], np.array([-1, matmul.num_inputs]))
        if graph in loops:  # Each step must give the same shape.
            size = rows_per_step if loops[graph].op_type == "Loop" else _ROWS_OF_SOURCE
            count = add("Mul", add("Shape", rows, end=1), np.arange(size))
            rows = add("Gather", rows, add("Div", count, np.int64(size)))
            rows.dtype, rows.shape = ir.DataType.FLOAT, ir.Shape([size, matmul.num_inputs])
            graph.outputs.append(rows)
            loops[graph].resize_outputs(len(loops[graph].outputs) + 1)
            rows = loops[graph].outputs[-1]
        rows.name, rows.dtype = f"probe:{len(probes)}", ir.DataType.FLOAT
        probes[rows.name] = matmul
        model.graph.outputs.append(rows)
    return probes
