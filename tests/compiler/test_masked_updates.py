"""`y[mask] = ...`, as PyTorch exports it, becomes a Where if no row depends on the others."""

import numpy as np
import pytest
import torch
from graphs import graph, ints, normal

from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.split import known_refusals

MASKS = {
    "values": lambda x: x > 0,
    "rows": lambda x: x[..., 0] > 0,
    "samples": lambda x: x[:, 0, 0] > 0,
}
# Each is given the input, the mask, and a vector of weights.
VALUES = {
    "a number": lambda x, mask, weights: 0.5,
    "one weight": lambda x, mask, weights: weights[:1],
    "the largest": lambda x, mask, weights: x.max(),
    "a row": lambda x, mask, weights: weights,
    "their own": lambda x, mask, weights: torch.tanh(x[mask] + 1),
    "their own, weighed": lambda x, mask, weights: x[mask] * weights,
}


class Update(torch.nn.Module):
    def __init__(self, choose, make):
        super().__init__()
        self.choose, self.make = choose, make
        self.weights = torch.nn.Parameter(torch.tensor(normal(8)))

    def forward(self, x):
        y, mask = 2 * x, self.choose(x)
        y[mask] = self.make(x, mask, self.weights)
        return y


def refused_and_right(module):
    """The nodes that would go to the host. The graph must give PyTorch's results either way."""
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    given = (torch.tensor(normal(3, 5, 8)),)
    exported = torch.onnx.export(module.eval(), given, dynamic_shapes=sizes, verbose=False)
    model = normalized(exported.model_proto)[0]
    for x in (normal(4, 7, 8, seed=2), abs(normal(2, 3, 8))):
        expected = module(torch.tensor(x)).detach().numpy()
        (found,) = Session(model)({"x": x}).values()
        np.testing.assert_allclose(found, expected, atol=1e-6)
    return known_refusals(model)


@pytest.mark.parametrize(
    ("mask", "values"),
    [
        *(("values", name) for name in ("a number", "one weight", "the largest", "their own")),
        *(("rows", name) for name in VALUES),
        *(("samples", name) for name in ("a row", "their own")),
    ],
)
def test_it_stays_in_the_engine(mask, values):
    assert not refused_and_right(Update(MASKS[mask], VALUES[values]))


def test_rows_that_depend_on_each_other_go_to_the_host():
    assert refused_and_right(Update(MASKS["rows"], lambda x, mask, _: x[mask].cumsum(0)))


def test_a_number_as_an_older_exporter_writes_it():
    text = """(float[b, 16] x) => (float[b, 16] y) {
        high = Greater(x, zero)  found = NonZero(high)  at = Transpose(found)
        flat = Reshape(high, all)  ones = Cast<to=7>(flat)  count = ReduceSum(ones)
        spread = Expand(zero, count)  new = Reshape(spread, all)  y = ScatterND(x, at, new) }"""
    model, x = normalized(graph(text, zero=np.float32(0), all=ints(-1)))[0], normal(3, 16)
    assert not known_refusals(model)
    np.testing.assert_array_equal(Session(model)({"x": x})["y"], np.minimum(x, 0))
