"""Small ONNX graphs with seeded weights, written in ONNX's own text form."""

import numpy as np
import onnx
from onnx import numpy_helper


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
