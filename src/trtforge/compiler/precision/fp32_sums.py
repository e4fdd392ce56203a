"""Matmuls that multiply in fp16 and add up in fp32, which repair asks for."""

from onnx import ModelProto

from trtforge.compiler.graph.editor import Editor, edited
from trtforge.compiler.graph.values import FLOAT
from trtforge.compiler.precision.half_sums import HALF, MATMULS, long_sums, widenable


def with_fp32_sums(model: ModelProto) -> ModelProto:
    """Return a lowered graph whose matmuls still multiply in fp16, and add up in fp32.

    TensorRT takes casts of both operands and of the result to mean that, so the cast of a weight
    must not be folded. It has no such form of a convolution.
    """
    names = widenable(model, long_sums(model))

    def widen(op: Editor) -> None:
        for node in (node for node in op.nodes(*MATMULS, nested=True) if node.name in names):
            op.visit(node)
            total = op.like(node, *(op.Cast(each, to=FLOAT) for each in node.inputs[:2]))
            op.replace(node, op.plus(op.Cast(total, to=HALF), *node.inputs[2:]))

    return edited(model, widen)
