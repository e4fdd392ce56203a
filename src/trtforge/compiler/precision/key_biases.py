"""Large biases on attention's keys, which cost 16 bits their digits and change no output.

A key's bias adds the same to every score of a query, and Softmax ignores that. So training lets it
drift. Once the scores are in the thousands, 16 bits round away the differences between them.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.batch_axes import alike
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import SHAPE_READERS, consumers
from trtforge.compiler.graph.widen import FLOAT, widened
from trtforge.core.tensors import Arrays

LARGE = 4.0
ON_KEYS = {"Div", "Identity", "Mul", "Reshape", "Transpose"}
ON_SCORES = {"Add", "Cast", "Div", "Identity", "Mul", "Reshape", "Where"}
# fp32 itself rounds such scores. A bias that does matter changes the outputs by far more.
SAME = 1e-3


def without_key_biases(
    model: ModelProto, feed: Arrays, libraries: Sequence[str] = ()
) -> tuple[ModelProto, list[str]]:
    """Make each Add of such a bias an Identity, provided that the outputs stay the same."""
    if not (keys := dict(_biased_keys(model))):
        return model, []
    plain = edit.copy(model)
    for node in (node for node in plain.graph.node if node.name in keys):
        node.op_type, node.input[:] = "Identity", [keys[node.name]]
    expected, actual = (Session(widened(each), libraries)(feed) for each in (model, plain))
    is_same = all(alike(actual[name], expected[name], SAME) for name in expected)
    return (plain, list(keys)) if is_same else (model, [])


def _biased_keys(model: ModelProto) -> Iterator[tuple[str, str]]:
    """Yield the name of each Add whose sum is only ever used as keys, and its other input."""
    graph, readers = model.graph, consumers(model.graph)
    vectors = {t.name: t for t in graph.initializer if t.data_type == FLOAT and len(t.dims) == 1}
    outputs = {output.name for output in graph.output}

    def reader_after(name: str, passing: set[str]) -> tuple[NodeProto | None, str]:
        while name not in outputs:
            own = [node for node in readers[name] if node.op_type not in SHAPE_READERS]
            if len(own) != 1:
                break
            if own[0].op_type not in passing:
                return own[0], name
            name = own[0].output[0]
        return None, name

    for node in (node for node in graph.node if node.op_type == "Add"):
        key, bias = sorted(node.input, key=vectors.__contains__)
        if bias not in vectors or np.abs(files.values(vectors[bias])).max(initial=0) < LARGE:
            continue
        product, name = reader_after(node.output[0], ON_KEYS)
        if product is None or [*product.input].count(name) != 1 or product.input[1:2] != [name]:
            continue
        last = reader_after(product.output[0], ON_SCORES)[0]
        is_spelled_out = product.op_type == "MatMul" and last and last.op_type == "Softmax"
        if is_spelled_out or (product.op_type == "Attention" and len(product.input) <= 4):
            yield node.name, key
