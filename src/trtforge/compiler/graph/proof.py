"""Proving that a converted graph computes what its source does."""

import time
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto

from trtforge.compiler.graph.batch_axes import alike
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.widen import HALVES, float_types, widened
from trtforge.core.batching import Input, chunks, join
from trtforge.core.errors import GraphError, TrtforgeError
from trtforge.core.tensors import Array, Arrays, is_float, relative_error

PROOF_SAMPLES = 8
# After this long, one feed of each size will do. Validation compares with the source on them all.
PROOF_SECONDS = 10
# ONNX Runtime rounds a 16-bit source in some places, and its widened copy in none.
SAME_AS_HALF = 2e-2
SAME_AS_FULL = 1e-4
UNSTABLE = 1e-2


def prove(
    source: ModelProto,
    model: ModelProto,
    inputs: Mapping[str, Input],
    samples: Sequence[Arrays],
    sizes: Sequence[int],
    libraries: Sequence[str],
) -> list[str]:
    """Raise unless `model` gives the outputs of `source` at these batch sizes. Returns notes."""
    batch, deadline = sizes[0], time.monotonic() + PROOF_SECONDS
    try:
        before = Session(source, libraries)
        first = before(join(inputs, samples[:batch], batch))
    except GraphError:
        Session(widened(model), libraries)(join(inputs, samples[:batch], batch))
        return ["ONNX Runtime runs only the converted graph, so that is the reference."]
    after = Session(widened(model), libraries)
    tolerance = SAME_AS_HALF if float_types(source).intersection(HALVES) else SAME_AS_FULL
    feeds = (
        join(inputs, chunk, size)
        for size in sizes
        for number, chunk in enumerate(chunks(samples[: max(PROOF_SAMPLES, batch)], size))
        if not number or time.monotonic() < deadline
    )
    for number, feed in enumerate(feeds):
        expected, actual = before(feed) if number else first, after(feed)
        for name in expected:
            if not alike(actual[name], expected[name], tolerance):
                _refuse_if_unstable(name, before(_nudged(feed))[name], expected[name])
                raise TrtforgeError(
                    f'converting the graph for TensorRT changed output "{name}" (relative error '
                    f"{relative_error(actual[name], expected[name]):.2g}).",
                    "Export the model in float32 at opset 19 or later, with a dynamic batch axis.",
                )
    return []


def _nudged(feed: Arrays) -> Arrays:
    """Each fp32 value moves to the next. Whole numbers stay, since they may be a mask's."""
    floats = {name: array for name, array in feed.items() if array.dtype == np.float32}
    return dict(feed) | {
        name: np.where(array == np.round(array), array, np.nextafter(array, 0))
        for name, array in floats.items()
    }


def _refuse_if_unstable(name: str, nudged: Array, expected: Array) -> None:
    is_comparable = is_float(expected.dtype) and nudged.shape == expected.shape
    if is_comparable and (error := relative_error(nudged, expected)) > UNSTABLE:
        raise TrtforgeError(
            f'the model magnifies rounding: output "{name}" moves by a relative error of '
            f"{error:.2g} when only the last bit of the inputs changes. No engine can match that.",
            "Export the part before the unstable step, such as the phase of a silent signal, "
            "and run the rest in ONNX Runtime.",
        )
