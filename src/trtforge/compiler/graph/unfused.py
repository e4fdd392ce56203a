"""The tensors that are marked for TensorRT to write to memory, so that it fuses nothing there."""

from onnx import ModelProto

from trtforge.core.tensors import UNFUSED


def unfused_tensors(model: ModelProto) -> set[str]:
    """Return the names of the tensors that are marked."""
    return {name for node in model.graph.node for name in node.output if name.startswith(UNFUSED)}
