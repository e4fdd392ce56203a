"""An fp32 graph to fp16 or bf16, in one pass over its nodes.

ONNX's schemas say which of a node's inputs may be 16-bit, and which outputs then follow them.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx import ModelProto, TensorProto, defs

from trtforge.compiler.graph.editor import Editor, edited
from trtforge.compiler.graph.multiply_adds import RECURRENT
from trtforge.compiler.graph.values import FLOAT, Node, Value, attribute, subgraphs
from trtforge.compiler.graph.walk import SHAPE_READERS

HALF_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
BF16_OPSET = 22  # The first in which convolutions and pools take it.
# ONNX allows these in 16 bits, and TensorRT does not.
NEVER = {"Celu", "MeanVarianceNormalization", "NonMaxSuppression", "Range", "STFT", "Upsample"}
ONLY_FP32 = {
    "fp16": NEVER,
    "bf16": {
        *NEVER,
        "ConvTranspose",
        "GlobalLpPool",
        "GRU",
        "HardSwish",
        "LpNormalization",
        "LpPool",
        "Mish",
    },
}
FP32_INPUTS = {"Resize": {1, 2}}
QUANTIZERS = {"DequantizeLinear", "QuantizeLinear"}


def to_half(model: ModelProto, precision: str, keep: Collection[str]) -> ModelProto:
    """Return a model in fp16 or bf16, but for the nodes in `keep` and its inputs and outputs.

    The body of an If, a Loop or a Scan is lowered likewise, unless that node is in `keep`.
    """
    kept = set(keep)

    def lower(op: Editor, graph: ir.Graph | None = None, scope: str = "") -> None:
        converter = _Converter(op, precision, scope)
        for node in op.nodes() if graph is None else list(graph):
            converter.convert(node, may_lower=node.name not in kept)
            for number, body in enumerate(subgraphs(node) if node.name not in kept else ()):
                lower(op, body, f"/in_{node.name}_{number}")

    return edited(model, lower, opset=BF16_OPSET if precision == "bf16" else 0)


class _Converter:
    """Lowers one graph or body. `scope` sets the names of its copies apart from another's."""

    def __init__(self, op: Editor, precision: str, scope: str) -> None:
        self.scope = scope
        self.op, self.precision, self.half = op, precision, HALF_TYPES[precision]
        self.copies: dict[tuple[Value, int], Value] = {}
        self.made_in_half: set[Value] = set()

    def convert(self, node: Node, may_lower: bool) -> None:
        op, first = self.op, next(iter(node.inputs), None)
        inputs, outputs = self._lowerable(node) if may_lower else ([], [])
        is_cast = node.op_type == "Cast"
        widens = is_cast and attribute(node, "to") == FLOAT
        for index, value in enumerate(node.inputs):
            if op.type_of(value) != FLOAT:
                continue
            # What only measures or converts a tensor takes it as it was made.
            as_made = (is_cast and not widens) or node.op_type in SHAPE_READERS
            in_half = value in self.made_in_half if as_made else index in inputs
            is_scale = node.op_type in QUANTIZERS and index == 1
            op.set_input(node, index, self._as(value, self.half if in_half else FLOAT, is_scale))
        if widens and op.type_of(first) == self.half:
            self.copies[node.outputs[0], self.half] = first
        elif widens and inputs:
            op.set_attribute(node, "to", self.half)
            outputs = [0]
        if node.op_type in RECURRENT and not inputs:
            # TensorRT-RTX fails to move a widening cast into a recurrent layer. Adding 0 stops it.
            zero = op.tensor(0.0, f"{node.name}/zero")
            op.set_input(node, 0, op.Add(node.inputs[0], zero, into=f"{node.name}/fenced"))
        for index in outputs:
            result: Value = node.outputs[index]
            if result.is_graph_output() or any(map(subgraphs, op.readers(result))):
                # It is read by name from outside, so that name must go on meaning fp32. Its readers
                # cast it again, since they may be in another part of the model.
                renamed = f"{result.name}/made_in_{self.precision}"
                op.follow(result, op.cast(result, FLOAT, result.name), renamed)
            else:
                self.made_in_half.add(result)
                self.copies[result, self.half] = result

    def _lowerable(self, node: Node) -> tuple[list[int], list[int]]:
        """Return which of a node's inputs go to 16 bits, and which of its outputs then do."""
        tensors = (each for each in (*node.inputs, *node.outputs) if each and each.name)
        untyped = not all(map(self.op.type_of, tensors))
        # TensorRT fills the steps past each row's length with fp32 zeros.
        has_lengths = node.op_type in RECURRENT and any(node.inputs[4:5])
        refused = has_lengths or node.op_type in ONLY_FP32[self.precision]
        if untyped or refused or node.domain or not defs.has(node.op_type) or subgraphs(node):
            return [], []
        schema = defs.get_schema(node.op_type, self.op.model.opset_imports[""])
        half = f"tensor({TensorProto.DataType.Name(self.half).lower()})"
        allowed = {c.type_param_str for c in schema.type_constraints if half in c.allowed_type_strs}
        inputs = {
            index: variable
            for index, variable in self._floats(node.inputs, schema.inputs).items()
            if variable in allowed and index not in FP32_INPUTS.get(node.op_type, ())
        }
        follows_scale = node.op_type == "DequantizeLinear" and not attribute(node, "output_dtype")
        return list(inputs), [
            index
            for index, variable in self._floats(node.outputs, schema.outputs).items()
            if variable in inputs.values() or (follows_scale and inputs)
        ]

    def _floats(self, values: Sequence[Value], formal: Sequence[Any]) -> dict[int, str]:
        """Return the schema's type variable for each fp32 tensor. The last may be variadic."""
        return {
            index: formal[min(index, len(formal) - 1)].type_str
            for index, value in enumerate(values)
            if self.op.type_of(value) == FLOAT
        }

    def _as(self, value: Value, kind: int, is_scale: bool) -> Value:
        """Return a tensor's copy in this type, which is made on first use."""
        if (value, kind) not in self.copies:
            if kind == FLOAT and value not in self.made_in_half:
                return value
            name = f"{value.name}/as_{'fp32' if kind == FLOAT else self.precision}{self.scope}"
            if value.is_initializer():
                # It is rounded as the model is written, so that only one is in memory twice.
                dtype = ir.DataType(kind)
                rounded = partial(self._rounded, value, dtype.numpy(), is_scale)
                copy = self.op.tensor(ir.LazyTensor(rounded, dtype, value.const_value.shape), name)
            else:
                copy = self.op.cast(value, kind, name)
            self.copies[value, kind] = copy
        return self.copies[value, kind]

    def _rounded(self, weight: Value, dtype: np.dtype, is_scale: bool) -> ir.TensorProtocol:
        with np.errstate(over="ignore"):
            values = np.asarray(self.op.weight(weight)).astype(dtype)
        if is_scale:  # One that rounds to zero would divide by it.
            values = np.asarray(np.maximum(values, ml_dtypes.finfo(dtype).smallest_subnormal))
        return ir.tensor(values)
