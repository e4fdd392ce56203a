"""Errors carry their parts as data."""

import pickle

import pytest
from graphs import graph, ints, normal

from trtforge.compiler.graph.session import Session
from trtforge.core.errors import RunError


def test_the_parts_of_an_error_survive_a_prefix_and_a_pickle():
    model = graph("(float[n] x) => (float[2, 2] y) { y = Reshape(x, to) }", to=ints(2, 2))
    model.graph.node[0].name = name = 'odd" (name'
    with pytest.raises(RunError) as raised:
        Session(model)({"x": normal(3)})
    error = pickle.loads(pickle.dumps(raised.value.about("here")))
    assert (type(error), error.node) == (RunError, name)
    assert error.summary == "here: the model does not run on x [3]."
    assert str(error).splitlines()[:2] == [error.summary, error.cause]
