"""A converted graph that differs from its source is refused, with the true cause."""

import numpy as np
import pytest
from graphs import graph, normal

from trtforge import TrtforgeError
from trtforge.compiler.graph.proof import prove
from trtforge.core.batching import Input

HEAD, SHAPE = "(float[b, 16] x, float[b, 16] mask) => (float[b, 16] y)", (1, 16)
PORT = Input(dtype="float32", batch_axis=0, min_shape=SHAPE, shape=SHAPE, max_shape=SHAPE)
WAVE = "{ phase = Mul(x, k)  y = Sin(phase) }"
MASKED = """{ a = Mul(x, k)  hidden = Sub(one, mask)  bias = Mul(hidden, lowest)
    b = Add(a, bias)  y = Softmax(b) }"""


@pytest.mark.parametrize(
    ("body", "factor", "cause"),
    [
        (WAVE, 1e7, 'magnifies rounding: output "y"'),
        (WAVE, 1, 'converting the graph for TensorRT changed output "y"'),
        (MASKED, 1, 'converting the graph for TensorRT changed output "y"'),
    ],
)
def test_an_unstable_model_is_told_from_a_wrong_conversion(body, factor, cause):
    fixed = {"one": np.float32(1), "lowest": np.float32(-1e30)}
    source, changed = (graph(HEAD + body, k=np.float32(factor * n), **fixed) for n in (1, 1.01))
    arguments = {"x": PORT, "mask": PORT}, [{"x": normal(*SHAPE), "mask": np.ones(SHAPE, "f")}]
    assert prove(source, source, *arguments, [1], []) == []
    with pytest.raises(TrtforgeError, match=cause):
        prove(source, changed, *arguments, [1], [])
