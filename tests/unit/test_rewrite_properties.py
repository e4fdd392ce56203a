"""Every rewrite on seeded random shapes, and on masks that its proof never saw."""

import numpy as np
import pytest
from graphs import graph, ints, normal

from trtforge.graph.session import Session
from trtforge.rewrites.apply import REWRITES, rewritten

SEEDS = range(12)
FILLS = (-np.inf, np.finfo("f").min, -1e4)


def applied(model, feed, names):
    changed = []
    for name in (name for name in REWRITES if name in names):
        if new := rewritten(model, name, feed):
            model, changed = new, [*changed, name]
    return model, changed


def assert_same(model, new, feed, tolerance=1e-4):
    expected, actual = Session(model)(feed)["y"], Session(new)(feed)["y"]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, atol=tolerance, strict=True)


def transformer(random, fill, guard=0):
    """One block as older exporters spell it, of which one token or all are kept."""
    heads, size = int(random.integers(1, 4)), int(random.choice([4, 6, 8]))
    width, picks = heads * size, random.random() < 0.5
    operands = " ".join(
        f"{n}1 = MatMul(norm, w{n}) {n}2 = Add({n}1, b{n}) {n}3 = Reshape({n}2, split) "
        f"{n} = Transpose<perm=[0, 2, {'3, 1' if n == 'k' else '1, 3'}]>({n}3)"
        for n in "qkv"
    )
    text = f"""(float[batch, n, {width}] x, bool[batch, 1, n, n] seen)
        => (float[batch, {"" if picks else "n,"} {width}] y) {{
        mean = ReduceMean(x, last) centred = Sub(x, mean) square = Mul(centred, centred)
        variance = ReduceMean(square, last) safe = Add(variance, epsilon) root = Sqrt(safe)
        unit = Div(centred, root) gained = Mul(unit, gain) norm = Add(gained, shift) {operands}
        raw = MatMul(q, k) scaled = Mul(raw, scale) mask = Where(seen, zero, fill)
        masked = Add(scaled, mask) p = Softmax<axis=-1>(masked) broken = IsNaN(p)
        weights = Where(broken, guard, p) mixed = MatMul(weights, v)
        tokens = Transpose<perm=[0, 2, 1, 3]>(mixed) joined = Reshape(tokens, flat)
        sum = Add(joined, x) wide = MatMul(sum, w) inner = Div(wide, sqrt2) erf = Erf(inner)
        more = Add(erf, one) both = Mul(wide, more) out = Mul(both, half)
        y = {"Gather<axis=1>(out, index)" if picks else "Neg(out)"} }}"""
    numbers = {"epsilon": 1e-3, "scale": size**-0.5, "zero": 0, "fill": fill, "guard": guard}
    numbers |= {"sqrt2": 2**0.5, "one": 1, "half": 0.5}
    vectors, matrices = ("gain", "shift", "bq", "bk", "bv"), ("wq", "wk", "wv", "w")
    model = graph(
        text,
        **{name: np.float32(value) for name, value in numbers.items()},
        **{name: normal(width, seed=n) for n, name in enumerate(vectors)},
        **{name: normal(width, width, seed=n, scale=0.2) for n, name in enumerate(matrices)},
        last=ints(-1),
        split=ints(0, 0, heads, size),
        flat=ints(0, 0, width),
        index=np.int64(random.choice([0, -1])),
    )
    return model, width, picks


def masked_feeds(random, width):
    """First with nothing hidden. Then causal with padding on the left, random, and all hidden."""
    batch, length = int(random.integers(1, 4)), int(random.integers(2, 10))
    shape = batch, 1, length, length
    padding = np.arange(length) >= random.integers(1, length, (batch, 1, 1, 1))
    yield {"x": normal(2, 5, width), "seen": np.ones((2, 1, 5, 5), bool)}
    for seen in (np.tri(length, dtype=bool) & padding, random.random(shape) < 0.4, np.zeros(shape)):
        yield {"x": normal(batch, length, width), "seen": seen.astype(bool)}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("last", ["attention", "projections"])
def test_a_transformer_block_under_any_mask(seed, last):
    random, fill = np.random.default_rng(seed), FILLS[seed % len(FILLS)]
    model, width, picks = transformer(random, fill)
    proof, *others = masked_feeds(random, width)
    names = ["layernorm", "gelu", "attention", *["tokens"] * picks, last]
    new, changed = applied(model, proof, names)
    assert changed == list(dict.fromkeys(names))
    for feed in others:
        # In a wholly hidden row, a sum with -10,000 keeps only three decimals of a score.
        assert_same(model, new, feed, 1e-2 if fill == -1e4 else 1e-4)
    is_guarded = any(node.op_type == "ReduceMax" for node in new.graph.node)
    assert is_guarded == (last == "projections" and fill == -np.inf)


def test_a_row_that_is_filled_with_other_than_zero_is_not_fused():
    model, width, _ = transformer(random := np.random.default_rng(0), -np.inf, guard=0.5)
    assert rewritten(model, "attention", next(masked_feeds(random, width))) is None


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["patches", "stem", "channels", "split"])
def test_a_convolution_of_any_shape(seed, name):
    random = np.random.default_rng(seed)
    kernel, strides = random.integers(2, 6, 2), random.integers(1, 4, 2)
    pads, sides = random.integers(0, 2, 4), 2 * random.integers(4, 9, 2)
    channels = int(random.choice([384, 512] if name == "split" else range(1, 8)))
    if name == "patches":
        kernel, strides, pads, sides = kernel + 1, kernel + 1, pads * 0, sides * (kernel + 1)
    elif name == "stem":
        kernel, strides = kernel + 1, np.array([2, 2])
    operands = "x, w, b" if seed % 2 else "x, w"
    model = graph(
        f"""(float[batch, {channels}, {sides[0]}, {sides[1]}] x) => (float[batch, 5, h, w] y) {{
            y = Conv<strides={strides.tolist()}, pads={pads.tolist()}>({operands}) }}""",
        w=normal(5, channels, *kernel, scale=(channels * kernel.prod()) ** -0.5),
        b=normal(5),
    )
    new, changed = applied(model, {"x": normal(2, channels, *sides)}, [name])
    assert changed == [name]
    assert_same(model, new, {"x": normal(3, channels, *sides, seed=1)})


@pytest.mark.parametrize("seed", SEEDS)
def test_shortcuts_of_any_shape(seed):
    random = np.random.default_rng(seed)
    (channels, inner), sides = random.integers(1, 9, 2), random.integers(3, 12, 2)
    strides = random.integers(1, 4, 2).tolist()
    model = graph(
        f"""(float[batch, {channels}, {sides[0]}, {sides[1]}] x) => (float[batch, 4, h, w] y) {{
            deep = Conv<strides={strides}, pads=[1, 1, 1, 1]>(x, w0) a = Conv(deep, w1, b)
            short = Conv<strides={strides}>(x, w2) y = Add(short, a) }}""",
        w0=normal(inner, channels, 3, 3, scale=0.2),
        w1=normal(4, inner, 1, 1),
        w2=normal(4, channels, 1, 1, seed=1),
        b=normal(4),
    )
    new, changed = applied(model, {"x": normal(2, channels, *sides)}, ["shortcuts"])
    assert changed == ["shortcuts"]
    assert_same(model, new, {"x": normal(3, channels, *sides, seed=1)})
