"""A small graph and its data for each fault of TensorRT-RTX that lowering avoids."""

import numpy as np
from graphs import graph, ints, normal

from trtforge.compiler.graph.normalize import tidied


def mix_ffn(tail="y = Transpose<perm=[0, 2, 1]>(biased)", rank=3, tokens=1024, keys=64, bias=0):
    """The end of SegFormer's attention, and the start of the feed-forward layer after it."""
    text = f"""(float[batch, 2, {tokens}, {keys}] weights, float[batch, 2, {keys}, 32] v,
        float[batch, {tokens}, 64] x) => (float[{", ".join("?" * rank)}] y) {{
        heads = MatMul(weights, v)
        turned = Transpose<perm=[0, 2, 1, 3]>(heads) merged = Reshape(turned, join)
        projected = MatMul(merged, wo) shifted = Add(projected, bo) sum = Add(shifted, x)
        normed = LayerNormalization(sum, gain, bo) wide = MatMul(normed, w) biased = Add(wide, b)
        {tail} }}"""
    weights = {"wo": normal(64, 64, scale=0.1), "w": normal(64, 256, scale=0.1)}
    weights |= {"b": normal(256, scale=bias), "bo": normal(64, scale=bias)}
    shapes = {"join": ints(-1, tokens, 64), "image": ints(-1, 32, tokens // 32, 256)}
    arrays = {"weights": normal(12, 2, tokens, keys, scale=0.1), "v": normal(12, 2, keys, 32)}
    model = graph(text, 20, gain=np.ones(64, "f"), **weights, **shapes)
    return model, arrays | {"x": normal(12, tokens, 64)}


def tiled_mask(counts="repeats = Identity(thrice)"):
    """Attention whose mask is repeated along the queries."""
    text = f"""(float[batch, 2, 24, 64] q, float[batch, 2, 64, 64] k, float[batch, 1, 8, 64] seen)
        => (float[batch, 2, 24, 64] y) {{
        turned = Transpose<perm=[0, 1, 3, 2]>(k) raw = MatMul(q, turned) scores = Mul(raw, scale)
        {counts} mask = Tile(seen, repeats) masked = Add(scores, mask)
        weights = Softmax(masked) y = MatMul(weights, k) }}"""
    model = graph(text, thrice=ints(1, 1, 3, 1), scale=np.float32(0.125))
    seen = (normal(12, 1, 8, 64) > 0) * np.float32(-100)
    return model, {"q": normal(12, 2, 24, 64), "k": normal(12, 2, 64, 64), "seen": seen}


def broadcast_convolution(operator="Mul"):
    """A convolution of one filter, and a constant image of two channels."""
    text = f"""(float[batch, 3, 32, 32] x) => (float[batch, 2, 32, 32] y) {{
        lit = Conv(x, w0) pure = Relu(lit) any = Conv(pure, w) y = {operator}(any, places) }}"""
    weights = {"w0": normal(3, 3, 1, 1), "w": np.ones((1, 3, 1, 1), "f")}
    return graph(text, places=normal(1, 2, 32, 32), **weights), {"x": normal(12, 3, 32, 32)}


LINEAR = {
    "split": "raw = MatMul(x, w) sum = Add(raw, b) a, g = Split<axis=-1, num_outputs=2>(sum)",
    "slices": """raw = MatMul(x, w) sum = Add(raw, b)
        a = Slice(sum, start, middle, last) g = Slice(sum, middle, end, last)""",
    "two": "a = MatMul(x, wa) raw = MatMul(x, wg) sum = Add(bg, raw) g = Identity(sum)",
    "a bias that is subtracted": """a = MatMul(x, wa) raw = MatMul(x, wg) sum = Sub(raw, bg)
        g = Identity(sum)""",
    "gemm": """rows = Flatten<axis=2>(x) sum = Gemm(rows, w, b)
        a, g = Split<axis=-1, num_outputs=2>(sum)""",
}
ACTIVATIONS = {
    "gelu": "h = Gelu(g)",
    "gelu by tanh": 'h = Gelu<approximate="tanh">(g)',
    "gelu in erf": "d = Div(g, root) e = Erf(d) p = Add(e, one) t = Mul(g, p) h = Mul(t, half)",
    "gelu in tanh": """cube = Pow(g, three) c = Mul(cube, cubic) s = Add(g, c) d = Mul(s, slope)
        e = Tanh(d) p = Add(e, one) t = Mul(g, half) h = Mul(t, p)""",
    "relu": "h = Relu(g)",
    "silu": "s = Sigmoid(g) h = Mul(g, s)",
}


def gated(linear="split", activation="gelu", product="Mul(a, h)"):
    """A feed-forward layer whose activation is multiplied by something, as in Stable Diffusion."""
    text = f"""(float[batch, 256, 128] x) => (float[batch, 256, 128] y) {{
        {LINEAR[linear]} {ACTIVATIONS[activation]} both = {product}
        back = Reshape(both, tokens) y = MatMul(back, down) }}"""
    weights = {"w": normal(128, 1024, scale=0.1), "b": normal(1024, scale=0.5)}
    weights |= {"wa": weights["w"][:, :512], "wg": weights["w"][:, 512:], "bg": weights["b"][512:]}
    weights |= {"down": normal(512, 128, scale=0.05), "tokens": ints(-1, 256, 512)}
    weights |= {"spread": 1 + abs(normal(512))}
    weights |= {"start": ints(0), "middle": ints(512), "end": ints(1024), "last": ints(-1)}
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "three": 3, "cubic": 0.044715}
    numbers |= {"slope": (2 / np.pi) ** 0.5}
    weights |= {name: np.float32(number) for name, number in numbers.items()}
    return tidied(graph(text, 20, **weights)), {"x": normal(12, 256, 128)}


def oblong(kernel=(1, 7), tail="s = Sigmoid(c) h = Mul(c, s) joined = Add(a, h)"):
    """A depthwise convolution with an activation and a shortcut, on inputs of any width."""
    sides, pads = ["4"] * (len(kernel) - 1), [size // 2 for size in kernel] * 2
    shape, ones = ", ".join(["batch", "8", *sides, "width"]), (1,) * len(kernel)
    text = f"""(float[{shape}] x) => (float[{shape}] y) {{
        a = Conv(x, up) c = Conv<group=32, pads={pads}>(a, w, b) {tail} y = Conv(joined, down) }}"""
    weights = {"up": normal(32, 8, *ones, scale=0.3), "down": normal(8, 32, *ones, scale=0.2)}
    model = graph(text, w=normal(32, 1, *kernel, scale=0.3), b=normal(32), **weights)
    return model, {"x": normal(12, 8, *map(int, sides), 64)}


GATES = {
    **{f"gate of {name}": gated(name) for name in LINEAR},
    **{f"gate by {name}": gated("two", name) for name in ACTIVATIONS if name != "silu"},
    "squared relu": gated("two", "relu", "Mul(h, h)"),
    "relu times its input": gated("two", "relu", "Mul(h, g)"),
    "relu of unit length": gated("two", "relu", "LpNormalization(h)"),
    "relu over weights": gated("two", "relu", "Div(h, spread)"),
    "gelu with a gain": gated("two", "gelu", "Mul(h, bg)"),
}
FAULTS = {
    **{name: (case, "sum_node") for name, case in GATES.items()},
    "mix-ffn": (mix_ffn(), "wide_node"),
    "mix-ffn to an image": (
        mix_ffn("map = Reshape(biased, image) y = Transpose<perm=[0, 3, 1, 2]>(map)", 4),
        "wide_node",
    ),
    "mix-ffn with an activation": (
        mix_ffn("active = Gelu(biased) y = Transpose<perm=[0, 2, 1]>(active)"),
        "wide_node",
    ),
    "tiled mask": (tiled_mask(), "mask_node"),
    "mask tiled by shapes": (
        tiled_mask("a = Shape(seen) b = Div(a, a) repeats = Mul(b, thrice)"),
        "mask_node",
    ),
    "broadcast product": (broadcast_convolution(), "y_node"),
    "broadcast sum": (broadcast_convolution("Add"), "y_node"),
}
