"""What the installed TensorRT can build, found with tiny builds and not from a version table."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import ModelProto, TensorProto, helper

from trtforge.compiler.build.engine import build_safely
from trtforge.compiler.graph import files
from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.precision.quantizers import store_lone_weights
from trtforge.core import cache
from trtforge.core.errors import UnsupportedError
from trtforge.core.records.hardware import BuildSettings, Target
from trtforge.core.records.lowered import Support
from trtforge.core.stored import sha256

EIGHT_BIT = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}
COMPUTE = {"fp32": TensorProto.FLOAT, "tf32": TensorProto.FLOAT, "bf16": TensorProto.BFLOAT16}
SHAPES = {"Conv": ((2, 32, 8, 8), (32, 32, 3, 3)), "MatMul": ((32, 64), (64, 64))}


def probe_support(precision: str, target: Target) -> Support:
    """Build one tiny Conv and one MatMul, to see how far each takes the precision."""

    def level(operator: str) -> str:
        if precision == "int4":
            builds = operator == "MatMul" and _builds(
                tiny_graph(operator, precision), operator, target
            )
            return "weights" if builds else "none"
        if _builds(tiny_graph(operator, precision), operator, target):
            return "full"
        if precision in EIGHT_BIT and target.runtime.has_8_bit_weights:
            builds = _builds(tiny_graph(operator, precision, False), operator, target)
            return "weights" if builds else "none"
        return "none"

    return Support(operators={operator: level(operator) for operator in SHAPES})


def tiny_graph(operator: str, precision: str, activations: bool = True) -> ModelProto:
    """Return one Conv or MatMul at a precision, from `x` to `y`."""
    kind = COMPUTE.get(precision, TensorProto.FLOAT16)
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    data_shape, weight_shape = SHAPES[operator]
    weights = np.random.default_rng(0).normal(size=weight_shape).astype(dtype)
    op = Editor.blank("probe", 22)
    x = op.add_input("x", kind, data_shape)
    if precision == "int4":
        packed, scale = weights.astype(ml_dtypes.int4), np.ones_like(weights[:1])
        w = op.DequantizeLinear(packed, scale, axis=0, block_size=len(weights))
    else:
        w = op.tensor(weights)
    if precision in EIGHT_BIT:
        factors = op.tensor(np.array(0.05, dtype)), op.tensor(np.zeros((), EIGHT_BIT[precision]))
        x = op.DequantizeLinear(op.QuantizeLinear(x, *factors), *factors) if activations else x
        w = op.DequantizeLinear(op.QuantizeLinear(w, *factors), *factors)
    op.add_output(op.make(operator, x, w, into="y"), kind)
    model = op.finish()
    store_lone_weights(model)
    return model


def _builds(model: ModelProto, operator: str, target: Target) -> bool:
    """A success is remembered for other projects. A failure may have been a passing one."""
    shape, key = SHAPES[operator][0], [sha256(model.SerializeToString()), target.model_dump()]
    if cache.read("builds", key):
        return True
    with tempfile.TemporaryDirectory() as scratch:
        file, out = files.save(model, Path(scratch)), Path(scratch) / "engine"
        try:
            build_safely(
                file, {"x": (shape, shape, shape)}, BuildSettings(target=target), True, out
            )
        except UnsupportedError:
            return False
    cache.write("builds", key, b"yes")
    return True
