"""Measuring every tensor of a graph takes no more memory than running it does."""

import resource

import numpy as np
import pytest
from graphs import graph

from trtforge.compiler.graph.observe import Observed
from trtforge.compiler.precision.ranges import peaks
from trtforge.core.isolation import isolated

LAYERS, VALUES = 60, 2**21


def tensors_held(probe):
    body = " ".join(f"x{n + 1} = Softsign(x{n})" for n in range(LAYERS))
    shape = f"float[batch, {VALUES}]"
    model = graph(f"({shape} x0) => ({shape} x{LAYERS}) {{ {body} }}")
    feed = {"x0": np.ones((1, VALUES), "f")}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found = peaks(model, [feed]) if probe == "peaks" else Observed(model, feed).shapes
    assert len(found) == LAYERS + 1
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / feed["x0"].nbytes


@pytest.mark.parametrize("probe", ["peaks", "shapes"])
def test_a_tensor_is_let_go_once_it_is_measured(probe):
    assert isolated("the probe", tensors_held, probe) < LAYERS / 2
