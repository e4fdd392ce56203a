"""The rewrites for convolutional models, on seeded random shapes and at another batch size."""

import numpy as np
import onnx
import pytest
from graphs import graph, ints, normal
from rewriting import rewritten

from trtforge.compiler.graph.session import Session

SEEDS = range(8)
LARGE_BATCH = 2**20
SILU, RELU = "{y}s = Sigmoid({y}0) {y} = Mul({y}0, {y}s)", "{y} = Relu({y}0)"


class Net:
    """A graph's text and weights, written a layer at a time."""

    def __init__(self, **inputs):
        self.inputs, self.text, self.weights = inputs, "", {}

    def add(self, text, **weights):
        self.text += f" {text}"
        self.weights |= weights

    def conv(self, y, x, channels, filters, kernel=1, stride=1, then="", pad=None, bias=True):
        tall, wide = np.broadcast_to(kernel, 2).tolist()
        pads = [tall // 2, wide // 2] * 2 if pad is None else [int(pad)] * 4
        seed, scale = len(self.weights), (channels * tall * wide) ** -0.5
        self.add(
            f"{y}{'0' * bool(then)} = Conv<pads={pads}, strides={[int(stride)] * 2}>"
            f"({x}, {y}w{f', {y}b' * bool(bias)}) {then.format(y=y)}",
            **{f"{y}w": normal(filters, channels, tall, wide, seed=seed, scale=scale)},
            **{f"{y}b": normal(filters, seed=seed)},
        )

    def linear(self, y, x, before, after):
        seed = len(self.weights)
        weights = {f"{y}w": normal(before, after, seed=seed, scale=before**-0.5)}
        self.add(f"{y}m = MatMul({x}, {y}w) {y} = Add({y}m, {y}b)", **weights)
        self.weights[f"{y}b"] = normal(after, seed=seed)

    def after(self, name, outputs="y", growth=LARGE_BATCH):
        """The operators that a rewrite leaves, or None if it finds nothing to do."""
        ports = (f"float[batch, {', '.join(map(str, s))}] {n}" for n, s in self.inputs.items())
        results = ", ".join(f"float[batch, ?, ?, ?] {each}" for each in outputs.split())
        model = graph(f"({', '.join(ports)}) => ({results}) {{ {self.text} }}", **self.weights)

        def feed(batch):
            return {n: normal(batch, *shape, seed=batch) for n, shape in self.inputs.items()}

        if (new := rewritten(model, name, feed(2), growth=growth)) is None:
            return None
        for batch in (1, 3):
            actual = Session(new)(feed(batch))
            for key, expected in Session(model)(feed(batch)).items():
                np.testing.assert_allclose(actual[key], expected, atol=1e-4, strict=True)
        self.nodes = {node.name: node for node in new.graph.node}
        self.sizes = {each.name: list(each.dims) for each in new.graph.initializer}
        return [node.op_type for node in new.graph.node]

    def weight_of(self, node):
        return self.sizes[self.nodes[f"{node}_node"].input[1]]


def test_a_dense_block_extends_one_concatenation():
    net = Net(x=(4, 5, 6))
    net.conv("a", "x", 4, 2, 3, then=RELU)
    net.add("xa = Concat<axis=1>(x, a)")
    net.conv("b", "xa", 6, 2, 3, then=RELU)
    net.add("xab = Concat<axis=1>(x, a, b)")
    net.conv("c", "xab", 8, 2, 3)
    net.add("all = Concat<axis=1>(x, a, b, c) other = Concat<axis=1>(a, x, b, c)")
    net.add("y = Add(all, other)")
    assert net.after("nested")
    assert [list(net.nodes[f"{n}_node"].input) for n in ("xab", "all", "other")] == [
        ["xa", "b"],
        ["xab", "c"],
        ["a", "x", "b", "c"],
    ]


@pytest.mark.parametrize(
    ("second", "merged"),
    [({}, True), ({"bias": False}, True), ({"then": ""}, False), ({"kernel": 3}, False)],
)
def test_only_like_siblings_are_merged(second, merged):
    net = Net(x=(4, 5, 6))
    net.conv("a", "x", 4, 8, then=RELU)
    net.conv("deep", "a", 8, 16, 3)
    net.conv("b", "x", 4, 16, **{"then": RELU, **second})
    net.add("y = Mul(deep, b)")
    operators = net.after("siblings")
    assert operators == (["Conv", "Relu", "Slice", "Conv", "Slice", "Mul"] if merged else None)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["levels", "pyramid"])
def test_joined_levels_of_any_size(name, seed):
    random = np.random.default_rng(seed)
    fine, coarse, wide = np.sort(random.choice(range(3, 12), 3, replace=False)).tolist()
    mode, by_sizes = random.choice(["nearest", "linear", "cubic"]), seed % 2
    net = Net(x=(fine, 9, 12), small=(coarse, 3, 4))
    net.conv("a", "x", fine, wide, bias=seed % 3)
    net.conv("b", "small", coarse, wide, bias=seed % 4)
    net.add("lead = Shape<end=2>(b) sizes = Concat<axis=0>(lead, sides)", sides=ints(9, 12))
    net.add(f'up = Resize<mode="{mode}">(b, , {", sizes" if by_sizes else "scales"})')
    net.add("both = Concat<axis=1>(a, up)", scales=np.array([1, 1, 3, 3], "f"))
    net.conv("y", "both", 2 * wide, 2)
    operators = net.after(name)
    if name == "levels":
        assert net.weight_of("y") == [2, fine + coarse, 1, 1]
    else:
        assert operators[-3:] == ["Resize", "Conv", "Add"]


@pytest.mark.parametrize(
    ("settings", "factor", "applies"),
    [
        ('coordinate_transformation_mode="asymmetric", nearest_mode="floor"', 2, True),
        ('mode="nearest"', 2, True),
        ('mode="nearest"', 3, False),
        ('mode="linear"', 2, False),
        ('coordinate_transformation_mode="asymmetric", nearest_mode="ceil"', 2, False),
    ],
)
def test_only_repeated_pixels_are_convolved_before_they_are_doubled(settings, factor, applies):
    net = Net(x=(3, 4, 5))
    net.add(f"up = Resize<{settings}>(x, , by)", by=np.array([1, 1, factor, factor], "f"))
    net.conv("y", "up", 3, 2, 3)
    assert net.after("upsample") == (["Conv", "DepthToSpace", "Slice"] if applies else None)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_thin_stem_makes_the_blocks_that_the_next_layer_reads(seed):
    random = np.random.default_rng(seed)
    first, second = (2 * random.integers(1, 3, 2) + 1).tolist()
    net = Net(x=(3, *(4 * random.integers(2, 5, 2))))
    net.conv("a", "x", 3, 8, first, 1 + seed % 2, [SILU, RELU, ""][seed % 3], bias=seed % 4)
    net.conv("y", "a", 8, 5, second, 2)
    assert net.after("blocks")
    assert net.weight_of("y")[1] == 4 * 8


@pytest.mark.parametrize(("kernel", "pad", "side"), [(3, 1, 8), (5, 2, 12), (3, 0, 10), (2, 0, 9)])
def test_a_few_filters_make_sixteen_pixels_at_once(kernel, pad, side):
    net = Net(x=(32, side, side + 4))
    net.conv("y", "x", 32, 3, kernel, pad=pad)
    assert net.after("shuffle") == ["Conv", "DepthToSpace"]
    assert net.after("shuffle", growth=1) is None


@pytest.mark.parametrize("seed", SEEDS)
def test_a_thin_bottleneck_stays_packed_through_its_shortcut(seed):
    random = np.random.default_rng(seed)
    outer, inner = [(16, 8), (32, 16), (32, 32), (24, 8)][seed % 4]
    net = Net(x=(outer, 3, 4 * int(random.integers(1, 4))))
    net.conv("a", "x", outer, inner, 2 * random.integers(1, 4, 2) + 1, then=SILU, bias=seed % 3)
    net.conv("b", "a", inner, outer, (1, 3), then=SILU)
    net.add("sum = Add(b, x) y = Mul(sum, gains)", gains=normal(outer, 1, 1))
    assert net.after("packs")[3:-4] == ["Conv", "Sigmoid", "Mul"] * 2 + [
        *("Transpose", "Reshape", "Transpose", "Add")
    ]
    assert net.after("packs", "a y").count("Conv") == 2
    assert net.after("packs", growth=1) is None


@pytest.mark.parametrize("bias", [False, True])
def test_the_mean_over_a_softmaxs_bins_is_a_sum(bias):
    net = Net(x=(16, 4, 5))
    net.add("p = Softmax<axis=1>(x)")
    net.conv("y", "p", 16, 1, bias=bias)
    assert net.after("expectation") == ["Softmax", "Mul", "ReduceSum", *["Add"] * bias]


def tokens_of(net, x, width, flat):
    """Adds `tokens`, and returns the text that makes an image `{y}` of `{x}` again."""
    net.weights |= {"flat": ints(0, 0, -1), "sides": ints(0, width, *net.inputs["x"][1:])}
    if flat:
        net.add(f"long = Reshape({x}, flat) tokens = Transpose<perm=[0, 2, 1]>(long)")
        return "{y}t = Transpose<perm=[0, 2, 1]>({x}) {y} = Reshape({y}t, sides)"
    net.add(f"last = Transpose<perm=[0, 2, 3, 1]>({x}) tokens = Reshape(last, rows)")
    net.weights |= {"rows": ints(0, -1, width), "grid": ints(0, *net.inputs["x"][1:], width)}
    return "{y}t = Reshape({x}, grid) {y} = Transpose<perm=[0, 3, 1, 2]>({y}t)"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("attends", [False, True])
def test_layers_between_two_images(seed, attends):
    random = np.random.default_rng(seed)
    heads, size, height, side = random.integers(2, 5, 4).tolist()
    net, width = Net(x=(3, height, side)), heads * size
    net.conv("image", "x", 3, width, 1 + 2 * (seed // 2 % 2))
    back = tokens_of(net, "image", width, seed % 2)
    net.add("norm = LayerNormalization<axis=2>(tokens, g, g)", g=normal(width))
    if attends:
        for n, order in zip("qkv", ("1, 3", "3, 1", "1, 3"), strict=True):
            net.linear(f"{n}1", "norm", width, width)
            net.add(f"{n}2 = Reshape({n}1, cut) {n} = Transpose<perm=[0, 2, {order}]>({n}2)")
        net.add("s = MatMul(q, k) p = Softmax(s) o = MatMul(p, v)", cut=ints(0, 0, heads, size))
        net.add("ot = Transpose<perm=[0, 2, 1, 3]>(o) mixed = Reshape(ot, flat)")
    net.linear("wide", "mixed" if attends else "norm", width, 2 * width)
    net.add("a, b = Split<axis=2, num_outputs=2>(wide) t = Tanh(b) gated = Mul(a, t)")
    net.linear("skip", "norm", width, width)
    net.add("sum = Add(gated, skip) " + back.format(x="sum", y="again") + " y = Neg(again)")
    if attends:
        assert net.after("pixels") is None
        assert net.after("sequence").count("Conv") == seed // 2 % 2
    else:
        assert net.after("sequence") is None
        assert not {"MatMul", "Transpose", "Reshape"} & {*net.after("pixels")}


@pytest.mark.parametrize(("key", "value"), [(4, 8), (8, 4), (4, 4)])
def test_attention_with_the_channels_first_and_heads_of_two_sizes(key, value):
    net = Net(q=(2, key, 6), k=(2, key, 6), v=(2, value, 6))
    net.add(
        """qt = Transpose<perm=[0, 1, 3, 2]>(q) s = MatMul(qt, k) p = Softmax(s)
        pt = Transpose<perm=[0, 1, 3, 2]>(p) y = MatMul(v, pt)"""
    )
    assert "Attention" in net.after("attention")


def test_a_head_size_of_minus_one_is_spelled_out_for_tensorrt():
    model = graph(
        """(float[batch, n, 8] x, float[batch, 2, 5, 4] v) => (float[batch, 2, n, 4] y) {
        lead = Shape<end=2>(x) sizes = Concat<axis=0>(lead, two, rest) cut = Reshape(x, sizes)
        q = Transpose<perm=[0, 2, 1, 3]>(cut) k = Transpose<perm=[0, 1, 3, 2]>(v)
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }""",
        two=ints(2),
        rest=ints(-1),
    )
    new = rewritten(model, "attention", {"x": normal(2, 3, 8), "v": normal(2, 2, 5, 4)})
    inferred = onnx.shape_inference.infer_shapes(new).graph
    (query,) = (node.input[0] for node in inferred.node if node.op_type == "Attention")
    (info,) = (each for each in inferred.value_info if each.name == query)
    assert info.type.tensor_type.shape.dim[3].dim_value == 4


@pytest.mark.parametrize(("growth", "applies"), [(1, True), (LARGE_BATCH, False)])
def test_patches_of_many_channels_are_cut_out_only_where_they_are_few(growth, applies):
    net = Net(x=(16, 8, 8))
    net.conv("y", "x", 16, 4, 4, 4, pad=0)
    assert bool(net.after("patches", growth=growth)) == applies
