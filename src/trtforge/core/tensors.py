"""Tensor element types, their sizes, and conversions between them that lose nothing."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trtforge.core.errors import TrtforgeError, listed

Array = NDArray[Any]
Arrays = dict[str, Array]
Shape = tuple[int, ...]

UNFUSED = "unfused/"
"""Begins the name of an engine's output that is there only to stop a fusion."""

# An offset counts towards the size of values for no more than this many times their spread.
OFFSET_SPREADS = 4
SPREAD_VALUES = 8  # Fewer may lie close together by chance.
CONSTANT = 2e-7  # A spread below this share of the size is fp32's own rounding.
FINEST_SHARE = 0.01  # Two fp32 runs of one graph agree no closer than a limit times this.
STRIP = 32  # So many columns of a transposed matrix stay in the cache while they are copied.

# Every type that a TensorRT tensor can have: TensorRT's name, NumPy's type, bits per element.
_TYPES: list[tuple[str, Any, int]] = [
    ("FLOAT", np.float32, 32),
    ("HALF", np.float16, 16),
    ("BF16", ml_dtypes.bfloat16, 16),
    ("FP8", ml_dtypes.float8_e4m3fn, 8),
    ("E8M0", ml_dtypes.float8_e8m0fnu, 8),
    ("FP4", ml_dtypes.float4_e2m1fn, 4),
    ("INT64", np.int64, 64),
    ("INT32", np.int32, 32),
    ("INT8", np.int8, 8),
    ("INT4", ml_dtypes.int4, 4),
    ("UINT8", np.uint8, 8),
    ("BOOL", np.bool_, 8),
]
_BY_TENSORRT_NAME = {name: np.dtype(kind) for name, kind, _ in _TYPES}
_BITS = {np.dtype(kind): bits for _, kind, bits in _TYPES}


def from_tensorrt(name: str) -> np.dtype:
    """NumPy's type for one of TensorRT's."""
    if name not in _BY_TENSORRT_NAME:
        raise TrtforgeError(
            f'the TensorRT type "{name}" is unknown to this version of trtforge.',
            f"It knows {listed(_BY_TENSORRT_NAME)}. Cast the tensor to one of them in the graph.",
        )
    return _BY_TENSORRT_NAME[name]


def exists_in_tensorrt(dtype: np.dtype) -> bool:
    """Whether an engine's tensor can have this type."""
    return dtype in _BITS


def byte_size(dtype: np.dtype, shape: Sequence[int]) -> int:
    """Bytes on the device, where two 4-bit elements share one."""
    if not exists_in_tensorrt(dtype):
        raise TrtforgeError(f"TensorRT has no {dtype} type.", "Cast the tensor in the graph.")
    return (math.prod(shape) * _BITS[dtype] + 7) // 8


@functools.cache
def is_float(dtype: np.dtype | str) -> bool:
    """Whether a type is a float of any width, bf16 and fp8 included."""
    return "float" in np.dtype(dtype).name


def cast_exactly(array: Array, dtype: np.dtype, name: str, sample: str = "") -> Array:
    """The array in `dtype`, or an error if that would change any value."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "OSUMmc":
        raise TrtforgeError(f'"{name}" holds {array.dtype} values.', f"Give it {dtype} numbers.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        # The round trip alone would miss a wrap between signed and unsigned types.
        same = (cast.astype(array.dtype) == array) & ((cast < 0) == (array < 0))
        same |= (cast != cast) & (array != array)
    if not same.all():
        raise TrtforgeError(
            f'"{name}" is {array.dtype} and must be {dtype}, which cannot hold its value '
            f"{array[~same].flat[0]}{sample and f' in {sample}'}.",
            f"Correct the data, or convert it with .astype('{dtype}') if the loss is acceptable.",
        )
    return cast


def write_device_bytes(array: Array, dtype: np.dtype, name: str, memory: Array) -> None:
    """Lay an array out in `memory` (bytes) as the device reads it: C order, 4-bit types packed."""
    array = cast_exactly(array, dtype, name)
    target = memory[: byte_size(dtype, array.shape)]
    if _BITS[dtype] == 4:
        nibbles = np.zeros(2 * target.size, np.uint8)
        nibbles[: array.size] = array.ravel().view(np.uint8) & 0x0F
        target[:] = nibbles[0::2] | nibbles[1::2] << 4
    else:
        np.copyto(target.view(dtype).reshape(array.shape), array)


def read_device_bytes(memory: Array, dtype: np.dtype, shape: Shape) -> Array:
    """The reverse of `write_device_bytes`. The result is a copy."""
    source = memory[: byte_size(dtype, shape)]
    if _BITS[dtype] == 4:
        source = np.stack([source & 0x0F, source >> 4], axis=1).ravel()[: math.prod(shape)]
    return source.view(dtype).reshape(shape).copy()


def contiguous(matrix: Array) -> Array:
    """A matrix in C order. NumPy copies a large transposed one far slower in one piece."""
    if matrix.flags.c_contiguous:
        return matrix
    copy = np.empty(matrix.shape, matrix.dtype)
    for start in range(0, matrix.shape[1], STRIP):
        copy[:, start : start + STRIP] = matrix[:, start : start + STRIP]
    return copy


def portable(array: Array) -> Array:
    """The same values in a type that `.npy` files and ONNX Runtime both take."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if is_float(array.dtype) else np.int8)


def relative_error(actual: Array, expected: Array) -> float:
    """The norm of the difference over the size of `expected`; infinite if they cannot compare."""
    if actual.shape != expected.shape:
        return math.inf
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
    if not differs.any():
        return 0.0
    real = want[~is_fill(want)]
    size = norm(real)
    if real.size >= SPREAD_VALUES and (spread := norm(real - real.mean())) > CONSTANT * size:
        size = max(without_offset(size, spread), FINEST_SHARE * size)
    with np.errstate(all="ignore"):
        error = np.float64(norm(got[differs] - want[differs])) / size
    return float(error) if np.isfinite(error) else math.inf


def norm(values: Array) -> float:
    """The L2 norm. Not from BLAS, whose last digits depend on how many threads it has."""
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.sum(np.square(values))))


def without_offset(size: Any, spread: Any) -> Any:
    """The size to judge an error against. Values of 2,000 ± 1 must be right to a share of the 1."""
    return np.minimum(size, OFFSET_SPREADS * spread)


def class_scores(outputs: Arrays, classes: int) -> str | None:
    """Which of a sample's outputs holds a score for each class."""
    vectors = [n for n, a in outputs.items() if is_float(a.dtype) and np.squeeze(a).ndim == 1]
    named = [n for n in vectors if any(word in n.lower() for word in ("logit", "prob", "score"))]
    sized = [name for name in vectors if outputs[name].size == classes]
    return next(iter(sized or named or vectors), None)


def is_fill(values: Array) -> Array:
    """Where a float tensor holds a mask's filler, whose size would drown every real value."""
    return ~(np.abs(values) < 1e30) | (values == -1e9)
