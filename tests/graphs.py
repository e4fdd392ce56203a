"""Small ONNX graphs with seeded weights, written in ONNX's own text form."""

import numpy as np
import onnx
from onnx import numpy_helper

from trtforge.compiler.graph.prepare import prepare
from trtforge.core.batching import Input


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype("f")


def graph(text, opset=19, **weights):
    """Each node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> net {text}')
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model


def ints(*values):
    return np.array(values, np.int64)


def mlp(seed=0, batch="batch", dtype="float"):
    kind = {"float": "f4", "float16": "f2", "double": "f8"}[dtype]
    return graph(
        f"""({dtype}[{batch}, 16] x) => ({dtype}[{batch}, 16] y) {{
            hidden = MatMul(x, w1)
            active = Relu(hidden)
            product = MatMul(active, w2)
            y = Add(product, bias)
        }}""",
        w1=normal(16, 32, seed=seed, scale=0.25).astype(kind),
        w2=normal(32, 16, seed=seed, scale=0.2).astype(kind),
        bias=normal(16, seed=seed, scale=0.1).astype(kind),
    )


def convnet(shape="batch, 3, 8, 8", classes=4):
    return graph(
        f"""(float[{shape}] image) => (float[batch, {classes}] logits) {{
            first = Conv<pads=[1, 1, 1, 1]>(image, w1)
            active = Relu(first)
            second = Conv(active, w2)
            pooled = GlobalMaxPool(second)
            flat = Flatten(pooled)
            logits = MatMul(flat, w3)
        }}""",
        w1=normal(32, 3, 3, 3, scale=0.2),
        w2=normal(32, 32, 3, 3, scale=0.06),
        w3=normal(32, classes, scale=0.2),
    )


def detector(seed=0, batch="batch"):
    """Twelve cells, each with a box near its own anchor and two class scores."""
    corners = np.arange(12, dtype="f")[:, None] * 9 + np.float32([0, 0, 20, 20])
    return graph(
        f"""(float[{batch}, 12, 8] x) => (float[n, 4] boxes, float[n] scores, int64[n] labels) {{
            raw = MatMul(x, w1)
            shifts = Tanh(raw)
            placed = Add(shifts, corners)
            logits = MatMul(x, w2)
            chances = Sigmoid(logits)
            by_class = Transpose<perm=[0, 2, 1]>(chances)
            kept = NonMaxSuppression(placed, by_class, most, overlap, least)
            where = Gather<axis=1>(kept, image_and_box)
            boxes = GatherND(placed, where)
            scores = GatherND(by_class, kept)
            labels = Gather<axis=1>(kept, one)
        }}""",
        w1=normal(8, 4, seed=seed, scale=0.5),
        w2=normal(8, 2, seed=seed, scale=0.4),
        corners=corners,
        most=ints(5),
        overlap=np.float32([0.17]),
        least=np.float32([0.8]),
        image_and_box=ints(0, 2),
        one=np.int64(1),
    )


def two_stage():
    """The rows that score highly, if any do, go through a second and larger layer."""
    return graph(
        """(float[batch, 12, 8] x) => (float[n, 8] y) {
            features = MatMul(x, w1)
            best = ReduceMax<keepdims=0>(features, last)
            high = Greater(best, least)
            found = NonZero(high)
            at = Transpose(found)
            rows = GatherND(features, at)
            wide = MatMul(rows, w2)
            active = Relu(wide)
            y = MatMul(active, w3)
        }""",
        w1=normal(8, 16, scale=0.35),
        w2=normal(16, 64, scale=0.25),
        w3=normal(64, 8, scale=0.12),
        last=ints(-1),
        least=np.float32(1.5),
    )


def samples_for(model, count, **sizes):
    """Seeded float samples. An open axis has the size given for its name, or else 1."""
    shapes = {
        value.name: [
            d.dim_value or sizes.get(d.dim_param, 1) for d in value.type.tensor_type.shape.dim
        ]
        for value in model.graph.input
    }
    return [
        {name: normal(*shape, seed=10 * seed + n) for n, (name, shape) in enumerate(shapes.items())}
        for seed in range(count)
    ]


def prepared(model, samples, longest=None):
    """The graph that engines are made from. An input's first axis of size 1 is its batch axis.

    With `longest`, the second axis of each input may grow to that size.
    """
    inputs = {
        name: Input(
            dtype=array.dtype.name,
            batch_axis=array.shape.index(1) if 1 in array.shape else None,
            min_shape=array.shape,
            shape=array.shape,
            max_shape=(1, longest, *array.shape[2:]) if longest else array.shape,
        )
        for name, array in samples[0].items()
    }
    return prepare(model, inputs, samples)
