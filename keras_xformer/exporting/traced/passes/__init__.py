"""Small passes over the graph that tf2onnx gives. None changes what it computes."""

import onnx_ir as ir
from onnx_ir.passes import common

from keras_xformer.exporting.onnx_editing import merge_duplicates
from keras_xformer.exporting.opsets import GELU_OPSET
from keras_xformer.exporting.traced.passes import fusions, loops, repairs, shapes, token_matrices

# In this order: each finds its patterns in what the earlier ones leave.
SPEEDUPS = (
    loops.drop_unchanging_state,
    merge_duplicates,
    fusions.restore_where,
    fusions.fuse_norms,
    fusions.fuse_gelu,
    token_matrices.keep_rows,
    shapes.simplify_shapes,
    merge_duplicates,
    fusions.fuse_matmuls,
    loops.hoist_invariants,
)


def tidy(model: ir.Model, opset: int) -> None:
    """Apply all passes, to a model whose values carry the shapes that TensorFlow knew."""
    repairs.trim_identities(model)
    common.IdentityEliminationPass()(model)
    repairs.allow_empty_reshapes(model)
    repairs.shape_loop_counters(model)
    for speedup in SPEEDUPS:
        if speedup is not fusions.fuse_gelu or opset >= GELU_OPSET:
            speedup(model)
        common.RemoveUnusedNodesPass()(model)
    repairs.harden_guards(model)
    common.RemoveUnusedNodesPass()(model)
    repairs.forget_inner_shapes(model)
    common.OutputFixPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
