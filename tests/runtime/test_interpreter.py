"""Our kernels give ONNX Runtime's outputs for a part with NMS, or leave the batch to it."""

import numpy as np
import pytest
from cuda_on_host import on_host_and_gpu
from graphs import graph, ints, normal

from trtforge.compiler.graph.editor import edited
from trtforge.compiler.graph.instructions import round_once, translate
from trtforge.compiler.graph.session import Session
from trtforge.core.errors import UnsupportedError
from trtforge.runtime.gpu import cuda, interpreter, kernels
from trtforge.runtime.gpu.interpreter import Interpreter, KernelProgram

F = np.float32
NUMBERS = {
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "last": ints(-1),
    "end": ints(2**63 - 1),
}


@pytest.fixture(autouse=True)
def few_blocks(request, monkeypatch):
    """The host runs a block's threads one by one."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(interpreter, "BLOCKS_IN_A_LEVEL", 5)
    monkeypatch.setattr(interpreter, "FIRST_CELLS", (2**15, 2**10))


def opened(model):
    stored = translate(model).model_dump_json()
    return Interpreter(KernelProgram.model_validate_json(stored), cuda.Stream(), 0)


def check(model, feeds):
    ours, theirs = opened(model), Session(edited(model, round_once, infer=True))
    for feed in feeds:
        found, expected = ours.run(feed), theirs(feed)
        assert found is not None
        for name, array in expected.items():
            np.testing.assert_array_equal(found[name], array, name, strict=True)


def boxes_and_scores(seed, images, classes, count):
    """On a coarse grid, so that scores tie and overlaps equal the threshold."""
    random = np.random.default_rng(seed)
    corners = random.integers(0, 12 + count // 30, (images, count, 2))
    boxes = np.concatenate([corners, corners + random.integers(-2, 9, corners.shape)], 2)
    return {"boxes": F(boxes), "scores": F(random.integers(-9, 32, (images, classes, count)) / 32)}


def test_the_kernels_compile_for_a_gpu():
    source = kernels.read_source("outputs", *interpreter.SOURCES)
    assert kernels.compile_for(source, "8.6").startswith(b"\x7fELF")


@on_host_and_gpu
@pytest.mark.parametrize(
    ("centres", "limits"), [(0, "most, iou, least"), (1, "most, iou"), (0, "end, iou"), (0, "two")]
)
def test_suppression_keeps_the_same_boxes(device, centres, limits):
    model = graph(
        f"""(float[b, n, 4] boxes, float[b, c, n] scores) => (int64[k, 3] kept) {{
            kept = NonMaxSuppression<center_point_box={centres}>(boxes, scores, {limits}) }}""",
        most=ints(300), iou=F([0.25]), least=F([0.5]), **NUMBERS,
    )  # fmt: skip
    sizes = [(2, 3, 40), (1, 1, 2500), (1, 2, 0), (3, 1, 1)]
    feeds = [boxes_and_scores(seed, *each) for seed, each in enumerate(sizes)]
    check(model, [*feeds, feeds[0] | {"scores": feeds[0]["scores"] * 0}])


@on_host_and_gpu
def test_a_selection_of_each_class_with_a_branch_as_torchvision_writes_it(device):
    def selection(n):
        return f"""class{n} = Constant<value=int64 {{{n}}}>()  s{n} = Gather(image, class{n})
            high{n} = Greater(s{n}, least)  nz{n} = NonZero(high{n})  at{n} = Transpose(nz{n})
            left{n} = GatherND(s{n}, at{n})  own{n} = Compress<axis=0>(all, high{n})
            size{n} = Shape(left{n})  k{n} = Min(size{n}, most)
            best{n}, order{n} = TopK(left{n}, k{n})  box{n} = Gather(own{n}, order{n})
            label{n} = ConstantOfShape<value=int64[1] {{{n}}}>(k{n})"""

    model = graph(
        f"""(float[1, n, 4] boxes, float[1, 2, n] scores)
            => (float[k, 4] found, float[k] chances, int64[k] labels) {{
            image = Squeeze(scores, zero)  all = Squeeze(boxes, zero)
            {selection(0)}  {selection(1)}
            box = Concat<axis=0>(box0, box1)  best = Concat<axis=0>(best0, best1)
            label = Concat<axis=0>(label0, label1)  count = Size(box)  some = Cast<to=9>(count)
            kept = If(some)<else_branch=none() => (int64[0] empty) {{ empty = Identity(nothing) }},
                then_branch=any() => (int64[?] chosen) {{
                    top = ReduceMax<keepdims=0>(box)  real = Cast<to=1>(label)
                    shift = Mul(real, top)  column = Unsqueeze(shift, one)  apart = Add(box, column)
                    rivals = Unsqueeze(apart, zero)  row = Unsqueeze(best, leading)
                    rows = NonMaxSuppression(rivals, row, end, iou)
                    third = Slice(rows, two, end, one)  chosen = Squeeze(third, one) }}>
            found = Gather(box, kept)  logits = Gather(best, kept)  chances = Sigmoid(logits)
            labels = Gather(label, kept) }}""",
        most=ints(1100), iou=F([0.5]), least=F(0.4), nothing=ints(), leading=ints(0, 1), **NUMBERS,
    )  # fmt: skip
    few, many = boxes_and_scores(0, 1, 2, 30), boxes_and_scores(1, 1, 2, 5000)
    check(model, [few, few | {"scores": few["scores"] * 0}, many])


OPERATORS = """
    r = Reshape(x, columns)  a = Transpose<perm=[1, 0, 2]>(x)  b = Flatten<axis=2>(x)
    c = Slice(x, last, before, two, back)  d, e = Split<axis=2, num_outputs=2>(x)
    f = Pad(x, pads, half)  g = Tile(x, times)  h = Softmax<axis=1>(x)  i = ReduceSum(x, one)
    j = ReduceMin(x)  k = CumSum(x, unit)  l = Exp(x)  m = Clip(x, "", half)  n = Round(x)
    o = Pow(x, half2)  p = Mod<fmod=1>(x, half)  less = LessOrEqual(i, x)  q = Where(less, x, half)
    best = ArgMax<axis=2>(x)  s = GatherElements<axis=2>(x, best)  t = Div(l, o1)  o1 = Add(l, half)
    u = ScatterElements<axis=2>(x, best, j1)  j1 = Neg(s)  v, low = TopK<axis=1, largest=0>(n, two)
    whole = Cast<to=6>(x)  rest = Mod(whole, three)  part = Div(rest, minus)  w = Cast<to=1>(part)
    y = GatherND<batch_dims=1>(x, best)  z = ScatterND(r, twice, pair)  pair = Slice(r, zero, two)
    image = Unsqueeze(x, zero)  aa = Cast<to=1>(low)
    ab = RoiAlign<output_height=2, output_width=3, spatial_scale=0.7>(image, rois, first)
    ac = RoiAlign<sampling_ratio=2, coordinate_transformation_mode="output_half_pixel">(
        image, rois, first)"""


@on_host_and_gpu
def test_each_operator_gives_the_same_bits(device):
    import onnx_ir as ir

    names = [*"abcdefghijklmnopqstuvwyz", "aa", "ab", "ac"]
    model = graph(
        f"(float[b, 5, 5] x) => ({', '.join(f'float[] {n}' for n in names)}) {{ {OPERATORS} }}",
        columns=ints(0, -1), before=ints(-(2**63)), back=ints(-2), pads=ints(0, 1, 2, 1, 0, -1),
        times=ints(2, 1, 3), half=F(0.5), half2=F(2), unit=np.int64(1), three=np.int32(3),
        minus=np.int32(-2), twice=ints(1, 1)[:, None], first=ints(0, 0, 0),
        rois=F([[0, 0, 4, 4], [-3, 1.5, 9, 2], [2, 2, 2, 2]]), **NUMBERS,
    )  # fmt: skip
    (unsorted := ir.from_proto(model)).graph.sort()
    check(ir.to_proto(unsorted), [{"x": normal(n, 5, 5, seed=n, scale=3)} for n in (2, 45)])


@on_host_and_gpu
def test_what_is_in_doubt_is_left_to_onnx_runtime(device):
    text = """(float[n] x, int64[k] at) => (float[?] y, int64[k] square) {
        picked = Gather(x, at)  y, order = TopK(picked, one)  square = Mul(at, at) }"""
    ours, x = opened(graph(text, **NUMBERS)), F([1, np.nan, *range(70_000)])
    for at in (ints(1, 0), ints(80_000), ints(2**40), ints(60_000), ints()):
        assert ours.run({"x": x, "at": at}) is None
    assert ours.run({"x": x, "at": ints(0, -1)})["y"] == [69_999]


@pytest.mark.parametrize(
    ("nodes", "lacking"),
    [("y = Erf(x)", "Erf"), ("b = Cast<to=2>(x)  y = Cast<to=1>(b)", "uint8"),
     ("y, at = TopK<sorted=0>(x, one)", "TopK with sorted 0")],
)  # fmt: skip
def test_what_the_kernels_lack_is_named(nodes, lacking):
    with pytest.raises(UnsupportedError, match=lacking):
        translate(graph(f"(float[n] x) => (float[k] y) {{ {nodes} }}", **NUMBERS))
