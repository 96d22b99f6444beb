"""The versions of ONNX's operator set that exports use."""

import onnx_ir as ir

OPSET, GELU_OPSET, BLOCKS_OPSET = 18, 20, 21
ONNXRUNTIME = "com.microsoft"  # The domain of its own operators.
_IR_VERSIONS = {OPSET: 8, GELU_OPSET: 9, BLOCKS_OPSET: 10}


def use_opset(model: ir.Model, opset: int) -> None:
    """Raise the model's opset to at least this one, and its file format with it."""
    model.opset_imports[""] = max(model.opset_imports.get("", 0), opset)
    model.ir_version = max(model.ir_version, _IR_VERSIONS[opset])
