"""An fp32 graph to fp16 or bf16, in one pass over its nodes.

ONNX's schemas say which of a node's inputs may be 16-bit, and which outputs then follow them.
"""

from collections.abc import Collection, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.multiply_adds import RECURRENT
from trtforge.compiler.graph.normalize import with_opset
from trtforge.compiler.graph.walk import (
    SHAPE_READERS,
    attribute,
    is_standard,
    opset,
    reads,
    subgraphs,
)
from trtforge.compiler.graph.widen import FLOAT, cast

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
    """fp16 or bf16 in every node but those named. The inputs and outputs keep their types."""
    bare, large = files.skeleton(model)
    if precision == "bf16" and opset(bare) < BF16_OPSET:
        bare = with_opset(bare, BF16_OPSET)
    converter, kept = _Converter(bare, large, precision), set(keep)
    for node in bare.graph.node:
        converter.add(node, may_lower=node.name not in kept)
    edit.set_nodes(bare.graph, converter.nodes)
    edit.prune(bare.graph)
    return files.with_weights(bare, large)


class _Converter:
    def __init__(self, bare: ModelProto, large: dict[str, TensorProto], precision: str) -> None:
        self.graph, self.opset, self.precision = bare.graph, opset(bare), precision
        self.half = HALF_TYPES[precision]
        self.types = edit.element_types(bare)
        self.weights = {t.name: large.get(t.name, t) for t in bare.graph.initializer}
        self.nodes: list[NodeProto] = []
        self.copies: dict[tuple[str, int], str] = {}
        self.made_in_half: set[str] = set()
        # These are read by name from outside, so the name must go on meaning the fp32 tensor.
        self.named = {output.name for output in bare.graph.output}
        self.named.update(n for node in bare.graph.node if subgraphs(node) for n in reads(node))

    def add(self, node: NodeProto, may_lower: bool) -> None:
        inputs, outputs = self._lowerable(node) if may_lower else ([], [])
        is_cast, first = node.op_type == "Cast", next(iter(node.input), "")
        widens = is_cast and attribute(node, "to") == FLOAT
        for index, name in enumerate(node.input):
            if self.types.get(name) != FLOAT:
                continue
            # What only measures or converts a tensor takes it as it was made.
            as_made = (is_cast and not widens) or node.op_type in SHAPE_READERS
            in_half = name in self.made_in_half if as_made else index in inputs
            is_scale = node.op_type in QUANTIZERS and index == 1
            node.input[index] = self._as(name, self.half if in_half else FLOAT, is_scale)
        if widens and self.types.get(first) == self.half:
            self.copies[node.output[0], self.half] = first
        elif widens and inputs:
            next(item for item in node.attribute if item.name == "to").i = self.half
            outputs = [0]
        if node.op_type in RECURRENT and not inputs:
            self._fence(node)
        self.nodes.append(node)
        for index in outputs:
            if (name := node.output[index]) in self.named:
                # Its readers cast it again, since they may be in another part of the model.
                node.output[index] = f"{name}/made_in_{self.precision}"
                self.nodes.append(cast(node.output[index], name, FLOAT))
            else:
                self.made_in_half.add(name)
                self.copies[name, self.half] = name

    def _fence(self, node: NodeProto) -> None:
        """TensorRT-RTX fails to move a widening cast into a recurrent layer. Adding 0 stops it."""
        zero, fenced = f"{node.name}/zero", f"{node.name}/fenced"
        self.graph.initializer.append(numpy_helper.from_array(np.zeros((), np.float32), zero))
        self.nodes.append(helper.make_node("Add", [node.input[0], zero], [fenced], fenced))
        node.input[0] = fenced

    def _lowerable(self, node: NodeProto) -> tuple[list[int], list[int]]:
        """Which of a node's inputs go to 16 bits, and which of its outputs then do."""
        untyped = any(name and not self.types.get(name) for name in (*node.input, *node.output))
        # TensorRT fills the steps past each row's length with fp32 zeros.
        has_lengths = node.op_type in RECURRENT and any(node.input[4:5])
        refused = has_lengths or node.op_type in ONLY_FP32[self.precision]
        if untyped or refused or not is_standard(node) or subgraphs(node):
            return [], []
        schema = defs.get_schema(node.op_type, self.opset)
        half = f"tensor({TensorProto.DataType.Name(self.half).lower()})"
        allowed = {c.type_param_str for c in schema.type_constraints if half in c.allowed_type_strs}
        inputs = {
            index: variable
            for index, variable in self._floats(node.input, schema.inputs).items()
            if variable in allowed and index not in FP32_INPUTS.get(node.op_type, ())
        }
        follows_scale = node.op_type == "DequantizeLinear" and not attribute(node, "output_dtype")
        return list(inputs), [
            index
            for index, variable in self._floats(node.output, schema.outputs).items()
            if variable in inputs.values() or (follows_scale and inputs)
        ]

    def _floats(self, names: Sequence[str], formal: Sequence[Any]) -> dict[int, str]:
        """The schema's type variable for each fp32 tensor. Its last entry may be variadic."""
        return {
            index: formal[min(index, len(formal) - 1)].type_str
            for index, name in enumerate(names)
            if self.types.get(name) == FLOAT
        }

    def _as(self, name: str, kind: int, is_scale: bool) -> str:
        """The name of a tensor's copy in this type, made on first use."""
        if (name, kind) in self.copies:
            return self.copies[name, kind]
        if kind == FLOAT and name not in self.made_in_half:
            return name
        copy = self.copies[name, kind] = f"{name}/as_{'fp32' if kind == FLOAT else self.precision}"
        if name in self.weights:
            dtype = helper.tensor_dtype_to_np_dtype(kind)
            with np.errstate(over="ignore"):
                values = files.values(self.weights[name]).astype(dtype)
            if is_scale:  # One that rounds to zero would divide by it.
                values = np.asarray(np.maximum(values, ml_dtypes.finfo(dtype).smallest_subnormal))
            self.graph.initializer.add().CopyFrom(numpy_helper.from_array(values, copy))
        else:
            self.nodes.append(cast(name, copy, kind))
        return copy
