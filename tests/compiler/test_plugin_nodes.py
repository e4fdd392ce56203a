"""Deformable convolutions, Einsum in capitals, and NMS plugin nodes, against plain NumPy."""

import itertools

import numpy as np
import pytest
from graphs import graph, ints, mlp, normal, prepared, samples_for

from trtforge.compiler.graph.blockers import Named, blockers
from trtforge.compiler.graph.conversions import declare_domains, restore_halves
from trtforge.compiler.graph.editor import edit_in_place
from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.widen import widened
from trtforge.core.tensors import relative_error


def expanded(model):
    declare_domains(model)
    plain = normalized(model)[0]
    assert not list(blockers(plain, Named()))
    assert not any(node.domain or node.op_type == "DeformConv" for node in plain.graph.node)
    return Session(plain)


def deformed(x, weight, offsets, bias, mask, strides, pads, dilations, group, offset_group):
    """Each sample is a sum over all cells, weighted by a tent around its position."""
    kernel, area, rank = weight.shape[2:], offsets.shape[2:], x.ndim - 2
    shifts = offsets.reshape(len(x), offset_group, -1, rank, *area)
    gains = mask.reshape(len(x), offset_group, -1, *area)
    y, cells = np.zeros((len(x), len(weight), *area)), np.indices(x.shape[2:])
    taps, filters = list(enumerate(np.ndindex(*kernel))), len(weight) // group
    for n, channel, (k, tap), at in itertools.product(
        range(len(x)), range(x.shape[1]), taps, np.ndindex(*area)
    ):
        g, (own, within) = channel * offset_group // x.shape[1], divmod(channel, weight.shape[1])
        position = np.multiply(at, strides) - pads[:rank] + np.multiply(tap, dilations)
        position = position + shifts[n, g, k, :, *at]
        tent = np.maximum(0, 1 - abs(cells - position.reshape(-1, *[1] * rank))).prod(0)
        outs = slice(own * filters, (own + 1) * filters)
        sample = (tent * x[n, channel]).sum() * gains[n, g, k, *at]
        y[n, outs, *at] += sample * weight[outs, within, *tap]
    return y + bias.reshape(-1, *[1] * rank)


PLAIN = {"strides": [1, 1], "pads": [0] * 4, "dilations": [1, 1], "group": 1, "offset_group": 1}
EVERY = {"strides": [2, 1], "pads": [1, 2] * 2, "dilations": [1, 2], "group": 2, "offset_group": 4}
IN_MMCV = "stride=[2, 1], dilation=[1, 2], groups=2, deform_groups=4"
DEFORMABLE = {
    "plain": (PLAIN, "DeformConv(x, w, offsets)"),
    "every attribute": (
        EVERY | {"pads": [1, 0, 2, 1]},
        "DeformConv<{}>(x, w, offsets, bias, mask)",
    ),
    "a mask and no bias": (EVERY, 'DeformConv<{}>(x, w, offsets, "", mask)'),
    "a signal": (
        EVERY | {"strides": [2], "pads": [1, 0], "dilations": [2]},
        "DeformConv<{}>(x, w, offsets, bias, mask)",
    ),
    "a volume": (
        PLAIN | {"strides": [2, 2, 2], "pads": [0] * 6, "dilations": [1] * 3},
        "DeformConv<{}>(x, w, offsets, bias, mask)",
    ),
    "mmcv": (
        EVERY,
        f"mmcv.MMCVModulatedDeformConv2d<{IN_MMCV}, padding=[1, 2]>(x, offsets, mask, w, bias)",
    ),
    "mmdeploy": (
        EVERY,
        f"mmdeploy.MMCVDeformConv2d<{IN_MMCV}, padding=[1, 1, 2, 2]>(x, offsets, w)",
    ),
}


@pytest.mark.parametrize("case", DEFORMABLE)
@pytest.mark.parametrize("weight_is_input", [False, True])
def test_a_deformable_convolution_is_written_out(case, weight_is_input):
    attributes, node = DEFORMABLE[case]
    rank, groups = len(attributes["strides"]), attributes["offset_group"]
    size, kernel = np.array([5, 6, 3][:rank]), np.array([3, 2, 2][:rank])
    room = size + np.reshape(attributes["pads"], (2, -1)).sum(0)
    area = (room - (kernel - 1) * attributes["dilations"] - 1) // attributes["strides"] + 1
    weight, taps = normal(6, 4 // attributes["group"], *kernel), groups * kernel.prod()
    feed = {
        "x": normal(2, 4, *size),
        "offsets": normal(2, taps * rank, *area, scale=2),
        "mask": normal(2, taps, *area) if "mask" in node else np.ones((2, taps, *area), "f"),
    }
    bias, dims = normal(6) * ("bias" in node), f"float[{', '.join('?' * (rank + 2))}]"
    ports = [f"{dims} {name}" for name in feed] + [f"float{[*weight.shape]} w"] * weight_is_input
    node = node.format(", ".join(f"{name}={value}" for name, value in attributes.items()))
    weights = {"bias": bias} if weight_is_input else {"bias": bias, "w": weight}
    model = graph(f"({', '.join(ports)}) => ({dims} y) {{ y = {node} }}", **weights)
    expected = deformed(feed["x"], weight, feed["offsets"], bias, feed["mask"], **attributes)
    assert relative_error(expanded(model)(feed | {"w": weight})["y"], expected) < 1e-5


@pytest.mark.parametrize(
    "equation", ["BTD,NDH->BTNH", "btD, nDT -> btnT", "...D,NDH->...NH", "baD,cDA", "B...,N...H"]
)
def test_an_einsum_in_capitals_gets_small_letters(equation):
    p, q = normal(2, 3, 4), normal(5, 3, 4, 6) if equation == "B...,N...H" else normal(5, 4, 6)
    text = f"""(float{[*p.shape]} p, float{[*q.shape]} q) => (float[?, ?, ?, ?] y) {{
        y = Einsum<equation="{equation}">(p, q) }}"""
    model = graph(text)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model = normalized(model)[0]
    assert model.graph.node[0].attribute[0].s.islower()
    assert relative_error(Session(model)({"p": p, "q": q})["y"], np.einsum(equation, p, q)) < 1e-6


def detections(boxes, scores, most, least, background=-1, agnostic=False, candidates=99, extra=0):
    """Greedy suppression of one image, as rows of a box, its score, its class and its index."""

    def overlap(a, b):
        common = np.maximum(0, np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]) + extra).prod()
        return common / (sum((box[2:4] - box[:2] + extra).prod() for box in (a, b)) - common)

    boxes, rows = np.broadcast_to(boxes.reshape(len(boxes), -1, 4), (*scores.shape, 4)), []
    for index, label in sorted(np.ndindex(*scores.shape), key=lambda at: -scores[at]):
        score, box = scores[index, label], boxes[index, label]
        is_candidate = score > least and (scores[:, label] > score).sum() < candidates
        rivals = [row for row in rows if agnostic or row[5] == label]
        if is_candidate and label != background and all(overlap(box, r) <= 0.3 for r in rivals):
            rows.append(np.array([*box, score, label, index]))
    return np.reshape(rows[:most], (-1, 7))


def candidates(box_classes):
    """Three images of 20 boxes and 3 classes, with many, few and no high scores."""
    random = np.random.default_rng(0)
    corner, size = random.uniform(-1, 6, (3, 20, *box_classes, 2)), random.uniform(2, 5, 2)
    scores = random.random((3, 20, 3)) * np.reshape([1, 0.53, 0.1], (3, 1, 1))
    return np.concatenate([corner, corner + size], -1).astype("f"), scores.astype("f")


def with_plugin(node, outputs, boxes, opset=13, **weights):
    names = ", ".join(port.split()[-1] for port in outputs)
    text = f"""(float{["b", *boxes.shape[1:]]} boxes, float[b, 20, 3] scores)
        => ({", ".join(outputs)}) {{ {names} = {node} }}"""
    return expanded(graph(text.replace("'", ""), opset, **weights))


def assert_padded(actual, rows, fill):
    np.testing.assert_allclose(actual[: len(rows)], rows, atol=1e-5)
    assert len(actual) == 12 and (actual[len(rows) :] == fill).all()


FOUR = ["int32[b, 1] n", "float[b, 12, 4] b", "float[b, 12] s", "int32[b, 12] c"]


@pytest.mark.parametrize("box_classes", [(), (1,), (3,)])
@pytest.mark.parametrize("agnostic", [0, 1])
@pytest.mark.parametrize(
    ("background", "coding"), [(-1, "corners"), (0, "centres"), (1, "anchors")]
)
def test_efficient_nms_is_written_out(box_classes, agnostic, background, coding):
    boxes, scores = candidates(box_classes)
    centres, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    given = {"corners": boxes, "centres": np.concatenate([centres, sizes], -1)}
    given["anchors"] = np.concatenate([(centres - 1) / 2, np.log(sizes / 2)], -1)
    anchors, has_logits = np.tile(np.float32([1, 1, 2, 2]), (1, 20, 1)), coding == "anchors"
    node = f"""{"TRT." * agnostic}EfficientNMS_TRT<score_threshold=0.5, iou_threshold=0.3,
        max_output_boxes=12, background_class={background}, class_agnostic={agnostic},
        box_coding={int(coding != "corners")}, score_activation={int(has_logits)},
        plugin_version="1">(boxes, scores{", anchors" * has_logits})"""
    run = with_plugin(node, FOUR, boxes, anchors=anchors)
    feed = {
        "boxes": given[coding],
        "scores": np.log(scores / (1 - scores)) if has_logits else scores,
    }
    found = run(feed)
    for image in range(3):
        rows = detections(boxes[image], scores[image], 12, 0.5, background, agnostic)
        assert found["n"][image].tolist() == [len(rows)]
        for name, column in {"b": slice(4), "s": 4, "c": 5}.items():
            assert_padded(found[name][image], rows[:, column], 0)
    assert found["n"][0] > found["n"][1] > found["n"][2] == 0
    assert run({name: array[2:] for name, array in feed.items()})["n"].tolist() == [[0]]


@pytest.mark.parametrize("box_classes", [1, 3])
@pytest.mark.parametrize("is_normalized", [0, 1])
def test_batched_nms_is_written_out(box_classes, is_normalized):
    boxes, scores = candidates([box_classes])
    node = f"""BatchedNMSDynamic_TRT<shareLocation={int(box_classes == 1)}, backgroundLabelId=2,
        numClasses=3, topK=6, keepTopK=12, scoreThreshold=0.5, iouThreshold=0.3,
        isNormalized={is_normalized}, clipBoxes={is_normalized}>(boxes, scores)"""
    outputs = [*FOUR[:3], "float[b, 12] c"]
    found = with_plugin(node, outputs, boxes, 11)({"boxes": boxes, "scores": scores})
    for image in range(3):
        rows = detections(boxes[image], scores[image], 12, 0.5, 2, False, 6, 1 - is_normalized)
        assert_padded(found["b"][image], rows[:, :4].clip(*[(-9, 99), (0, 1)][is_normalized]), 0)
        assert_padded(found["c"][image], rows[:, 5], -1)


@pytest.mark.parametrize("box_classes", [1, 3])
def test_mmdeploys_nms_is_written_out(box_classes):
    boxes, scores = candidates([box_classes])
    node = """mmdeploy.TRTBatchedNMS<num_classes=3, background_label_id=-1, iou_threshold=0.3,
        score_threshold=0.5, topk=5000, keep_topk=12, is_normalized=0, clip_boxes=0,
        return_index=1>(boxes, scores)"""
    outputs = ["float[b, 12, 5] dets", "int32[b, 12] labels", "int64[b, 12] at"]
    found = with_plugin(node, outputs, boxes, 11)({"boxes": boxes, "scores": scores})
    for image in range(3):
        rows = detections(boxes[image], scores[image], 12, 0.5)
        assert_padded(found["dets"][image], rows[:, :5], 0)
        assert_padded(found["labels"][image], rows[:, 5], -1)
        assert_padded(found["at"][image], rows[:, 6] + 20 * rows[:, 5] * (box_classes > 1), -1)


def test_mmdeploys_gather_takes_each_images_own_rows():
    text = """(float[b, 5, 4] x, int32[b, 2] at) => (float[b, 2, 4] y) {
        y = mmdeploy.GatherTopk(x, at) }"""
    x, at = normal(2, 5, 4), np.int32([[4, 0], [1, 1]])
    found = expanded(graph(text, 11))({"x": x, "at": at})["y"]
    np.testing.assert_array_equal(found, np.take_along_axis(x, at[..., None], 1))


def plugin_detector(batch=1):
    text = f"""(float[{batch}, 20, 8] x) => ({", ".join(FOUR).replace("[b,", f"[{batch},")}) {{
        raw = MatMul(x, w)  shifts = Reshape(raw, to)  boxes = Add(shifts, corners)
        logits = MatMul(x, v)  scores = Sigmoid(logits)
        n, b, s, c = TRT.EfficientNMS_TRT<score_threshold=0.8, iou_threshold=0.3,
            max_output_boxes=12, background_class=-1>(boxes, scores) }}"""
    corners = np.arange(20, dtype="f")[:, None] * 7 + np.float32([0, 0, 20, 20])
    weights = {"w": normal(8, 4, scale=0.3), "v": normal(8, 3, scale=0.4)}
    return graph(text, 12, **weights, corners=corners, to=ints(1 if batch == 1 else -1, 20, 4))


@pytest.mark.parametrize("batch", [1, "b"])
def test_padded_detections_split_by_sample(batch):
    model = plugin_detector(batch)
    declare_domains(model)
    interface = prepared(model, samples_for(model, 8)).interface
    assert interface.only_batch is None
    assert {port.batch_axis for port in interface.outputs.values()} == {0}


def test_a_16_bit_output_can_be_widened_and_restored_again_for_the_host():
    source = normalized(mlp(dtype="float16"))[0]
    edit_in_place(wide := widened(source), restore_halves(source))
    feed = {"x": normal(2, 16)}
    np.testing.assert_array_equal(Session(wide)(feed)["y"], Session(source)(feed)["y"])


def test_another_plugin_node_is_refused_as_a_plugin():
    model = graph("(float[b, 4] x) => (float[b, 4] y) { y = mmdeploy.TRTBatchedRotatedNMS(x) }")
    declare_domains(model)
    (line,) = blockers(normalized(model)[0], Named())
    assert "It is a TensorRT plugin" in line and '"y_node"' in line
