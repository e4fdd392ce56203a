"""Every rewrite on seeded random shapes, and on masks that its proof never saw."""

import numpy as np
import pytest
from graphs import graph, ints, normal
from rewriting import rewritten
from slow_layers import LAYERS

from trtforge.compiler.graph.session import Session
from trtforge.compiler.precision.hazards import never_lowered
from trtforge.compiler.rewrites.apply import in_order

SEEDS = range(12)
FILLS = (-np.inf, np.finfo("f").min, -1e4)


def applied(model, feed, names):
    changed = []
    for name in in_order(names):
        if new := rewritten(model, name, feed):
            model, changed = new, [*changed, name]
    return model, changed


def assert_same(model, new, feed, tolerance=1e-4):
    expected, actual = Session(model)(feed)["y"], Session(new)(feed)["y"]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, atol=tolerance, strict=True)


def transformer(random, fill, guard=0):
    """One block as older exporters spell it, of which one token or all are kept."""
    heads, size = int(random.integers(2, 5)), int(random.choice([4, 6, 8]))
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
@pytest.mark.parametrize("last", ["attention", "projections", "spelled"])
def test_a_transformer_block_under_any_mask(seed, last):
    random, fill = np.random.default_rng(seed), FILLS[seed % len(FILLS)]
    model, width, picks = transformer(random, fill)
    proof, *others = masked_feeds(random, width)
    names = ["layernorm", "gelu", *["attention"] * (last != "spelled"), *["tokens"] * picks]
    names += ["projections"] * (last != "attention")
    new, changed = applied(model, proof, names)
    assert changed == names
    for feed in others:
        # In a wholly hidden row, a sum with -10,000 keeps only three decimals of a score.
        assert_same(model, new, feed, 1e-2 if fill == -1e4 else 1e-4)
    is_guarded = any(node.op_type == "ReduceMax" for node in new.graph.node)
    assert is_guarded == (last == "projections" and fill == -np.inf)


@pytest.mark.parametrize("seed", SEEDS)
def test_rotary_and_grouped_heads_under_any_mask(seed):
    random, fill = np.random.default_rng(seed), FILLS[seed % len(FILLS)]
    (shared, group), half = random.integers(1, 4, 2), int(random.integers(1, 4))
    width = int(shared * group * 2 * half)
    heads = " ".join(
        f"{n}1 = MatMul(x, w{n}) {n}2 = Reshape({n}1, split) "
        f"{n}3 = Transpose<perm=[0, 2, 1, 3]>({n}2)"
        for n in "qkv"
    )
    turned = " ".join(
        f"{n}a, {n}b = Split<axis=3, num_outputs=2>({n}3) {n}n = Neg({n}b) "
        f"{n}r = Concat<axis=3>({n}n, {n}a) {n}c = Mul({n}3, cos) {n}s = Mul({n}r, sin) "
        f"{n}4 = Add({n}c, {n}s)"
        for n in "qk"
    )
    repeated = " ".join(
        f"{n}u = Unsqueeze({n}4, two) {n}e = Expand({n}u, copies) {n} = Reshape({n}e, all)"
        for n in "kv"
    )
    model = graph(
        f"""(float[batch, n, {width}] x, bool[batch, 1, n, n] seen) => (float[batch, h, n, d] y) {{
        angles = MatMul(x, speeds) each = Unsqueeze(angles, one) cos = Cos(each) sin = Sin(each)
        {heads} {turned} v4 = Identity(v3) all = Shape(q4) {repeated}
        keys = Transpose<perm=[0, 1, 3, 2]>(k) left = Mul(q4, scale) right = Mul(keys, scale)
        raw = MatMul(left, right) mask = Where(seen, zero, fill) masked = Add(raw, mask)
        p = Softmax<axis=-1>(masked) broken = IsNaN(p) weights = Where(broken, zero, p)
        y = MatMul(weights, v) }}""",
        wq=normal(width, width, seed=1, scale=0.2),
        wk=normal(width, width // group, seed=2, scale=0.2),
        wv=normal(width, width // group, seed=3, scale=0.2),
        speeds=normal(width, 2 * half),
        split=ints(0, 0, -1, 2 * half),
        copies=ints(1, 1, group, 1, 1),
        one=ints(1),
        two=ints(2),
        scale=np.float32(0.6),
        zero=np.float32(0),
        fill=np.float32(fill),
    )
    proof, *others = masked_feeds(random, width)
    new, changed = applied(model, proof, ["attention", "projections", "heads"])
    if shared * group == 1:  # TensorRT would not fuse the matmuls of one head.
        assert changed == ["attention"]
        return
    assert changed == ["attention", "heads"]
    for feed in others:
        assert_same(model, new, feed, 1e-2 if fill == -1e4 else 1e-4)
    made_by = {node.output[0]: node for node in new.graph.node}
    (softmax,) = (node for node in new.graph.node if node.op_type == "Softmax")
    scores = made_by[made_by[softmax.input[0]].input[0]]
    assert [made_by[name].op_type for name in scores.input] == ["Mul", "Transpose"]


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


def operators(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fused", [False, True])
def test_attention_in_shifted_windows(seed, fused):
    random = np.random.default_rng(seed)
    heads, size, side, across = (int(n) for n in random.integers(2, 5, 4))
    width, tokens, length, extra = heads * size, side**2, side * across, seed % 3 == 0
    masking = (
        "apart = Reshape(biased, by_window) hidden = Add(apart, mask) all = Reshape(hidden, flat)"
        if seed % 2
        else "all = Identity(biased)"
    )
    model = graph(
        f"""(float[batch, {length - extra}, {length}, {width}] x) => (float[w, {heads}, t, s] y) {{
            norm = LayerNormalization(x, gain, shift) padded = Pad(norm, pads)
            top = Slice(padded, zero, one, one) rest = Slice(padded, one, end, one)
            rolled = Concat<axis=1>(rest, top) cut = Reshape(rolled, grid)
            turned = Transpose<perm=[0, 1, 3, 2, 4, 5]>(cut) windows = Reshape(turned, rows)
            raw = MatMul(windows, w) qkv = Add(raw, b) three = Reshape(qkv, split)
            stack = Transpose<perm=[2, 0, 3, 1, 4]>(three)
            q = Gather(stack, i0) k = Gather(stack, i1) v = Gather(stack, i2)
            small = Mul(q, scale) kt = Transpose<perm=[0, 1, 3, 2]>(k) scores = MatMul(small, kt)
            bias = Transpose<perm=[2, 0, 1]>(table) biased = Add(scores, bias) {masking}
            p = Softmax<axis=-1>(all) y = MatMul(p, v) }}""",
        gain=normal(width),
        shift=normal(width, seed=1),
        w=normal(width, 3 * width, scale=0.2),
        b=normal(3 * width),
        table=normal(tokens, tokens, heads),
        mask=np.where(random.random((across**2, 1, tokens, tokens)) < 0.5, -100, 0).astype("f"),
        scale=np.float32(0.4),
        pads=ints(0, 0, 0, 0, 0, extra, 0, 0),
        grid=ints(-1, across, side, across, side, width),
        rows=ints(-1, tokens, width),
        split=ints(-1, tokens, 3, heads, size),
        by_window=ints(-1, across**2, heads, tokens, tokens),
        flat=ints(-1, heads, tokens, tokens),
        **{name: ints(n) for name, n in {"zero": 0, "one": 1, "end": 99}.items()},
        **{f"i{n}": np.int64(n) for n in range(3)},
    )
    shape, names = (length - extra, length, width), ["constants", "projections"]
    new, changed = applied(model, {"x": normal(2, *shape)}, names + ["attention"] * fused)
    assert set(names) <= set(changed)
    assert_same(model, new, {"x": normal(3, *shape, seed=1)})
    # Rows of zeros are not what a LayerNorm makes of them, so it cannot follow such padding.
    assert (operators(new).index("LayerNormalization") == 0) == extra


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_to_another_sequence_in_either_layout(seed):
    random = np.random.default_rng(seed)
    heads, size, width, other = (int(n) for n in random.integers(2, 7, 4))
    order, last = ("1, 2, 0, 3", "1, 2, 3, 0") if seed % 2 else ("0, 2, 1, 3", "0, 2, 3, 1")
    operands = " ".join(
        f"{n}0 = Transpose<perm=[{'1, 0' if seed % 2 else '0, 1'}, 2]>({x}) "
        f"{n}1 = MatMul({n}0, w{n}) {n}2 = Add({n}1, b{n}) {n}3 = Reshape({n}2, split) "
        f"{n} = Transpose<perm=[{last if n == 'k' else order}]>({n}3)"
        for n, x in zip("qkv", ("x", "memory", "memory"), strict=True)
    )
    model = graph(
        f"""(float[batch, n, {width}] x, float[batch, m, {other}] memory, bool[batch, 1, 1, m] seen)
            => (float[batch, {heads}, n, {size}] y) {{ {operands} scores = MatMul(q, k)
            masked = Where(seen, scores, fill) p = Softmax<axis=-1>(masked) y = MatMul(p, v) }}""",
        **{f"w{n}": normal(other, heads * size, seed=ord(n), scale=0.3) for n in "kv"},
        **{f"b{n}": normal(heads * size, seed=ord(n)) for n in "qkv"},
        wq=normal(width, heads * size, scale=0.3),
        split=ints(0, 0, heads, size),
        fill=np.finfo("f").min,
    )

    def feed(batch, n, m, share):
        seen = random.random((batch, 1, 1, m)) < share
        return {"x": normal(batch, n, width), "memory": normal(batch, m, other), "seen": seen}

    new, changed = applied(model, feed(3, 3, 3, 1), ["projections"])
    assert changed
    assert "Add" not in operators(new)
    for share in (0, 0.5):
        assert_same(model, new, feed(2, 5, 7, share))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("product", ["Conv", "ConvTranspose", "Gemm", "MatMul"])
def test_any_run_of_scales_and_shifts(seed, product):
    random = np.random.default_rng(seed)
    channels, filters, groups = *(2 * int(n) for n in random.integers(1, 4, 2)), 1 + seed % 2
    shape, weight, call = {
        "Conv": ((channels, 5, 4), (filters, channels // groups, 2, 3), f"<group={groups}>"),
        "ConvTranspose": ((channels, 5), (channels, filters, 2), "<strides=[2]>"),
        "Gemm": ((channels,), (channels, filters)[:: 3 - 2 * groups], f"<transB={groups - 1}>"),
        "MatMul": ((channels,) if seed % 2 else (3, channels), (channels, filters), ""),
    }[product]
    forms = [
        "Mul({}, a)",
        "Mul(number, {})",
        "Div({}, a)",
        "Add(b, {})",
        "Sub({}, b)",
        "Sub(b, {})",
    ]
    if product != "MatMul" or len(shape) == 1:
        forms.append("BatchNormalization<epsilon=0.1>({}, bias, bias, bias, variance)")
    chosen = [*random.choice(forms, random.integers(0, 4)), forms[0]]
    steps = " ".join(f"t{n + 1} = {form.format(f't{n}')}" for n, form in enumerate(chosen))
    operands = "x, w, bias" if seed % 3 and product != "MatMul" else "x, w"
    by_channel = (filters, *[1] * (len(weight) - 2))
    dims = ", ".join(map(str, shape))
    model = graph(
        f"""(float[batch, {dims}] x) => (float[batch, {", ".join("?" * len(shape))}] y)
            {{ t0 = {product}{call}({operands}) {steps} y = Tanh(t{len(chosen)}) }}""",
        w=normal(*weight, scale=0.3),
        a=random.uniform(0.5, 2, by_channel).astype("f"),
        b=normal(*by_channel),
        bias=normal(filters, seed=1),
        variance=random.uniform(0.5, 2, filters).astype("f"),
        number=np.float32(-0.7),
    )
    new, _ = applied(model, {"x": normal(2, *shape)}, ["scales"])
    assert operators(new) in ([product, "Tanh"], ["MatMul", "Add", "Tanh"])
    assert_same(model, new, {"x": normal(3, *shape, seed=1)})


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_in_its_faster_form(seed, name):
    model, proof, other = LAYERS[name](np.random.default_rng(seed))
    new, changed = applied(model, {"x": normal(2, *proof)}, [name])
    assert changed == [name]
    assert_same(model, new, {"x": normal(3, *other, seed=1)})
    assert "main_node" in {node.name for node in new.graph.node}
    assert rewritten(new, name, {"x": normal(2, *proof)}) is None or name == "diagonal"


@pytest.mark.parametrize("seed", SEEDS)
def test_tokens_that_are_a_view_of_an_image_keep_their_layer_norm(seed):
    random = np.random.default_rng(seed)
    width, wide = (8 * int(n) for n in random.integers(1, 5, 2))
    model = graph(
        f"""(float[batch, h, w, {width}] x) => (float[batch, n, {wide}] y) {{
            tokens = Reshape(x, flat)
            norm = LayerNormalization<epsilon=0.1>(tokens, gain{", shift" * (seed % 2)})
            raw = MatMul(norm, w1) y = Gelu<approximate="tanh">(raw) }}""",
        20,
        flat=ints(0, -1, width),
        gain=normal(width),
        shift=normal(width, seed=1),
        w1=normal(width, wide, scale=0.3),
    )
    proof, other = (normal(*random.integers(1, 6, 3), width, seed=n) for n in range(2))
    new, _ = applied(model, {"x": proof}, ["feedforward"])
    assert_same(model, new, {"x": other})
    operators = {node.op_type for node in new.graph.node}
    assert operators & {"Conv", "LayerNormalization", "ReduceMean"} == {
        "Conv",
        "LayerNormalization",
    }


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["pointwise", "rows"])
def test_layers_between_two_turns_at_any_size(seed, name):
    random = np.random.default_rng(seed)
    (channels, wide), rank = random.integers(2, 9, 2), 1 + (name == "rows") + seed % 2
    sides, dims = [*range(1, rank + 1)], f"batch, {channels}, {', '.join('hwd'[:rank])}"
    # With a response normalisation, as ConvNeXt V2 has.
    middle = """energy = ReduceL2(active, sides) usual = ReduceMean(energy, last)
        share = Div(energy, usual) more = Mul(active, share)"""
    model = graph(
        f"""(float[{dims}] x) => (float[{dims}] y) {{
            turned = Transpose<perm={[0, *(n + 1 for n in sides), 1]}>(x)
            norm = LayerNormalization<epsilon=0.01>(turned, gain{", shift" * (seed % 3 > 0)})
            raw = MatMul(norm, w1) biased = Add(b1, raw) active = Softplus(biased)
            {middle if seed % 4 < 2 else "more = Clip(active, , top)"}
            narrow = MatMul(more, w2) scaled = Mul(narrow, gain)
            back = Transpose<perm={[0, rank + 1, *sides]}>(scaled) y = Add(back, x) }}""",
        gain=normal(channels),
        shift=normal(channels, seed=1),
        w1=normal(channels, wide, scale=0.4),
        b1=normal(wide),
        w2=normal(wide, channels, scale=0.4),
        sides=ints(*sides),
        last=ints(-1),
        top=np.float32(1),
    )
    new, changed = applied(model, {"x": normal(2, channels, *[channels] * rank)}, [name])
    assert changed == [name]
    assert_same(model, new, {"x": normal(3, channels, *random.integers(1, 6, rank))})
    assert {"raw_node", "narrow_node", "norm_node"} <= {node.name for node in new.graph.node}
    if name == "pointwise":
        assert not {"Transpose", "MatMul"} & {*operators(new)}
        assert len(never_lowered(new)) == 7  # The statistics of the LayerNorm.
