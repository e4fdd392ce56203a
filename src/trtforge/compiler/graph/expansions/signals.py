"""Resizing and Fourier transforms, in the forms that TensorRT builds."""

from typing import Any

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import expands
from trtforge.compiler.graph.multiply_adds import RECURRENT
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.values import FLOAT, Value, fixed_shape, padded, sizes
from trtforge.core.tensors import Array

MOST_IN_A_MATRIX = 4096
IMAGE_RANK = 4
CONTROL_FLOW = {*RECURRENT, "If", "Loop", "Scan"}


def _along(op: Editor, x: Value, matrix: Array, axis: int, rank: int) -> Value:
    """Multiply by a matrix, over one axis."""
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    return op.Transpose(op.MatMul(op.Transpose(x, perm=order), matrix), perm=order)


@expands("Resize")
def resize_by_matrices(op: Editor, x: Value, *rest: Value) -> Value:
    """Write a Resize as a matmul for each axis, whose weights are a resized identity matrix."""
    mode = op.attribute("coordinate_transformation_mode")
    is_lacked = op.attribute("antialias") or mode == "half_pixel_symmetric"
    old, new = sizes(x), sizes(op.node.outputs[0])
    is_stretch = op.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (is_lacked and is_stretch and old and new) or mode == "tf_crop_and_resize":
        return None
    _, scales, target = padded(rest, 3)
    factors, axes = op.constant(scales), op.attribute("axes", range(len(old)))
    if target is None and factors is None:
        return None
    result, made = x, padded(op.node.outputs, 1)[0]
    for number, axis in enumerate(axes):
        factor = None if target else factors[number]  # type: ignore[index]
        if factor == 1 or (target and x.shape[axis] == made.shape[axis]):
            continue
        before, after = old[axis], new[axis]
        if not (before and after) or before > MOST_IN_A_MATRIX:
            return None
        result = _along(op, result, _resized_identity(op, before, after, factor), axis, len(old))
    return result


def _resized_identity(op: Editor, before: int, after: int, factor: Any) -> Array:
    alone = Editor.blank("resize", 19)
    target = (None, [before, after]) if factor is None else ([1.0, factor],)
    alone.add_output(alone.Resize(np.eye(before), None, *target, **op.attributes("axes")), FLOAT)
    (matrix,) = Session(alone.finish())({}).values()
    return matrix


@expands("Resize")
def resize_as_an_image(op: Editor, x: Value, *rest: Value) -> Value:
    """Give a Resize four axes. After control flow, TensorRT-RTX needs them at dynamic sizes."""
    axes, lists = op.attribute("axes"), (fixed_shape(each) for each in rest[1:])
    rank = len(sizes(x) or ()) or (not axes and sum(each[0] for each in lists if each))
    if not 0 < rank < IMAGE_RANK or fixed_shape(x) or not _follows(x, CONTROL_FLOW):
        return None
    added = list(range(IMAGE_RANK - rank))
    moved = [axis % rank + len(added) for axis in axes or range(rank)]
    image = op.Resize(op.Unsqueeze(x, added), *rest, axes=moved, **op.attributes("axes"))
    return op.Squeeze(image, added)


def _follows(x: Value, operators: set[str]) -> bool:
    seen, pending = set(), [x]
    while pending:
        if (value := pending.pop()) and (node := value.producer()) is not None and node not in seen:
            if node.op_type in operators:
                return True
            seen.add(node)
            pending += node.inputs
    return False


@expands("STFT")
def signal_of_three_axes(op: Editor, x: Value, *rest: Value) -> Value:
    """Give a signal the last axis that PyTorch leaves out, without which type inference stops."""
    if len(sizes(x) or ()) != 2:
        return None
    return op.STFT(op.Unsqueeze(x, [2]), *rest, **op.attributes())


@expands("DFT")
def fourier_by_matrices(op: Editor, x: Value, length: Value = None, axis: Value = None) -> Value:
    """Write a DFT as matmuls with the cosines and the sines, taken from NumPy's own transform."""
    shape, is_old = sizes(x), op.model.opset_imports[""] < 20
    at = op.constant(axis or (op.attribute("axis", 1) if is_old else -2))
    count = op.constant(length)
    if shape is None or at is None or (length and count is None) or shape[-1] is None:
        return None
    size, n = shape[at.item()], None if count is None else count.item()
    if not size or size > MOST_IN_A_MATRIX:
        return None
    inverse, half = op.attribute("inverse", 0), op.attribute("onesided", 0)
    transform: Any = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][half]
    if half and not inverse and shape[-1] == 2:
        return None
    images = [transform(unit * np.eye(size), n) for unit in (1, 1j)[: shape[-1]]]
    sides = [op.Slice(x, [part], [part + 1], [-1]) for part in range(shape[-1])]
    parts = [
        op.plus(
            *(
                _along(op, side, part(image), at.item(), len(shape))
                for side, image in zip(sides, images, strict=True)
            )
        )
        for part in ((np.real,) if inverse and half else (np.real, np.imag))
    ]
    return op.Concat(*parts, axis=-1)
