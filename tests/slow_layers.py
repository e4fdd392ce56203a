"""For each rewrite of one layer, a random graph that it changes, and two shapes of a sample."""

import numpy as np
from graphs import graph, normal


def layer(random, call, shape, weight, filters, after="y = Neg(main)", dims=None):
    declared, unknown = ", ".join(map(str, dims or shape)), ", ".join("?" * len(shape))
    operands = "x, w, b" if random.random() < 0.6 else "x, w"
    text = f"""(float[batch, {declared}] x) => (float[batch, {unknown}] y) {{
        main = {call}({operands}) {after} }}"""
    return graph(text, w=normal(*weight, scale=np.prod(weight[1:]) ** -0.5), b=normal(filters))


def taps(random):
    groups, channels, filters = (int(n) for n in random.integers(1, 4, 3))
    size, stride = int(random.integers(34, 300)), int(random.choice([1, 1, 2, 3, 40]))
    call = f"Conv<group={groups}, strides=[{stride}], pads={random.integers(0, 70, 2).tolist()}>"
    proof, other = ((groups * channels, size + int(n)) for n in random.integers(0, 200, 2))
    weight = groups * filters, channels, size
    return layer(random, call, proof, weight, weight[0], dims=(proof[0], "n")), proof, other


def diagonal(random):
    width, groups = [(4, 16), (8, 4), (24, 9), (40, 4), (6, 14)][random.integers(5)]
    shape, filters = (width * groups, 6, 5), groups * int(random.integers(1, 6))
    call = f"Conv<group={groups}, strides={random.integers(1, 3, 2).tolist()}, pads=[1, 0, 1, 1]>"
    return layer(random, call, shape, (filters, width, 3, 3), filters), shape, shape


def subpixel(random):
    side, channels, filters = (int(n) for n in random.integers(2, 5, 3))
    proof, other = ((channels, *map(int, sides)) for sides in random.integers(1, 9, (2, 2)))
    call, weight = f"ConvTranspose<strides=[{side}, {side}]>", (channels, filters, side, side)
    return layer(random, call, proof, weight, filters, dims=(channels, "h", "w")), proof, other


def pairs(random):
    channels, filters = (int(n) for n in random.choice([16, 24, 32], 2))
    kernel, pads = random.integers(2, 6, 2), random.integers(0, 3, 4)
    shape = channels, 7, int(2 * random.integers(3, 7) + kernel[1] - 1 - pads[1] - pads[3])
    call, after = f"Conv<pads={pads.tolist()}>", f"y = {random.choice(['Relu', 'Tanh'])}(main)"
    return layer(random, call, shape, (filters, channels, *kernel), filters, after), shape, shape


def channels(random):
    shape, filters = (int(random.choice([5, 8])), 6, 7), int(random.choice([17, 30, 67]))
    return layer(random, "Conv", shape, (filters, shape[0], 3, 2), filters), shape, shape


def vectors(random):
    wide, narrow = (int(n) for n in random.integers(2, 20, 2))
    proof, other = ((wide, *map(int, sides)) for sides in random.integers(1, 9, (2, 2)))
    text = f"""(float[batch, {wide}, h, w] x) => (float[batch, {wide}, h, w] y) {{
        mean = GlobalAveragePool(x) main = Conv(mean, w1{", b" * (random.random() < 0.6)})
        s = Sigmoid(main) silu = Mul(main, s) back = Conv(silu, w2) gate = HardSigmoid(back)
        y = Mul(x, gate) }}"""
    weights = {"w1": normal(narrow, wide, 1, 1), "w2": normal(wide, narrow, 1, 1, scale=0.3)}
    return graph(text, b=normal(narrow), **weights), proof, other


def feedforward(random):
    (width, wide), rank = (8 * int(n) for n in random.integers(1, 5, 2)), int(random.integers(3))
    proof, other = ((*map(int, sides), width) for sides in random.integers(1, 9, (2, rank)))
    dims = ", ".join(["batch", *"nm"[:rank], str(width)])
    text = f"""(float[{dims}] x) => (float[{dims}] y) {{
        norm = LayerNormalization<axis={random.choice([-1, rank + 1])}, epsilon=0.1>(x, gain)
        main = MatMul(norm, w1) biased = Add({random.choice(["main, b", "b, main"])})
        active = Gelu<approximate="tanh">(biased)
        narrow = MatMul(active, w2) y = Add(narrow, {random.choice(["x", "norm"])}) }}"""
    weights = {"w1": normal(width, wide, scale=0.3), "w2": normal(wide, width, scale=0.3)}
    return graph(text, 20, gain=normal(width), b=normal(wide), **weights), proof, other


LAYERS = {
    make.__name__: make
    for make in (taps, diagonal, subpixel, pairs, channels, vectors, feedforward)
}
