"""Models that TensorRT cannot run whole: what runs where, and what validation lets through."""

import contextlib

import numpy as np
import pytest
from graphs import detector, graph, ints, mlp, normal, two_stage
from projects import Project

from trtforge import TrtforgeError
from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import Session
from trtforge.evaluate.validate.emulation import EmulatedBackend
from trtforge.project import Cell
from trtforge.project.steps.validate import open_validator
from trtforge.runtime.manifest import Manifest

F, W, X, CELLS = np.float32, normal(16, 16, scale=0.25), normal(24, 16), normal(40, 12, 8)
HEAD = "(float[batch, 16] x) => (float[batch, 16] y)"
STEPPED = graph(
    HEAD + """{
    h = Loop(n, "", x)<body=each(int64 i, bool c, float[?, 16] v) => (bool d, float[?, 16] u) {
        d = Less(i, n)  at = Unsqueeze(i, zero)  end = Add(at, one)
        part = Slice(x, zero, end, one)  mean = ReduceMean(part, one)
        turned = MatMul(v, w)  u = Add(turned, mean) }>
    y = MatMul(h, w) }""",
    n=np.int64(3),
    w=W,
    zero=ints(0),
    one=ints(1),
)  # fmt: skip
SPLIT = {
    "a loop whose shapes change": (STEPPED, X, "host engine"),
    "suppression at the end": (detector(), CELLS, "engine host"),
    "a fixed batch of four": (detector(batch=4), CELLS, "engine host"),
    "a second engine on what was selected": (two_stage(), CELLS, "engine host engine"),
    "an unknown operator in the middle": (
        graph(
            HEAD + """{ h = MatMul(x, w)  m = Reshape(h, s)  d = Det(m)  t = Tanh(d)
            u = Unsqueeze(t, one)  z = Add(h, u)  y = MatMul(z, w) }""",
            w=W / 2,
            s=ints(-1, 4, 4),
            one=ints(1),
        ),
        X,
        "engine host engine",
    ),
    "a type that TensorRT lacks, at the start": (
        graph("(int16[b, 16] x) => (float[b, 16] y) { f = Cast<to=1>(x)  y = MatMul(f, w) }", w=W),
        (X * 100).astype("i2"),
        "host engine",
    ),
    "a length that the data sets": (
        graph(
            """(float[batch, 16] x) => (float[n] y) {
            h = MatMul(x, w)  a = Abs(h)  top = ReduceMax<keepdims=0>(a)
            end = Mul(top, ten)  y = Range(zero, end, unit) }""",
            w=W,
            ten=F(10),
            zero=F(0),
            unit=F(1),
        ),
        X,
        "engine host",
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", SPLIT)
def test_a_model_is_split_and_passes(project, case):
    model, x, places = SPLIT[case]
    project.configure(package={"allow_emulated": True}).give(model, x=x).until("package")
    row = project.rows()["fp16", 4]
    assert row["status"] == "passed", row["reason"]
    assert [part["runs_on"] for part in row["parts"]] == places.split()
    has_nms = any(node.op_type == "NonMaxSuppression" for node in model.graph.node)
    place = "in GPU kernels" if has_nms else "on the host"
    assert row["headline"].startswith("fp16 (") and place in row["headline"]
    assert "The model runs in parts" in (project.folder / "reports/report.md").read_text()
    bundle = project.folder / "models/package/bundles/net_batch_4"
    assert list(bundle.glob("part_*.onnx"))


@pytest.mark.parametrize("precision", ["fp32", "int8", "auto"])
def test_a_split_model_at_other_precisions_and_over_a_range_of_batches(project, precision):
    project.configure(precisions=[precision], batch_sizes=[1, 3], build={"profile": "dynamic"})
    project.configure(auto={"seconds": 1})
    rows = project.give(two_stage(), x=CELLS).run().values()
    assert [row["status"] for row in rows] == ["passed"] * 2, [row["reason"] for row in rows]


def test_much_work_on_the_host_needs_asking_for(project):
    """A DeformConv is written out only where the size of its kernel is known."""
    text = """(float[b, 4, 6, 6] x, float[4, 4, high, wide] w2) => (float[b, 4, 6, 6] y) {
        offsets = Conv(x, w1)  y = DeformConv(x, w2, offsets) }"""
    model = graph(text, w1=normal(2, 4, 1, 1, scale=0.1))
    project.model(batch_axis={"w2": "none"})
    project.give(model, x=normal(24, 4, 6, 6), w2=normal(4, 4, 1, 1))
    with pytest.raises(
        TrtforgeError, match=r'(?s)"y_node" .DeformConv.*66\.7%.*max_host_share: 0\.67'
    ):
        project.run()
    row = project.model(max_host_share=0.67).run()["fp16", 4]
    assert row["status"] == "passed", row["reason"]
    assert "66% of multiply-adds on the host" in row["headline"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("detector"))
    project.give(detector(), x=CELLS).until("build")
    with contextlib.chdir(project.folder):
        cell = Cell("net", "fp16", 4)
        folders = [path.resolve() for path in (cell.dataset, cell.prepared, cell.reference)]
        lowered, manifest = files.load(cell.lowered / files.MODEL), Manifest.load(cell.engine)
        program = EmulatedBackend(cell.engine.resolve(), manifest, lowered).program()
        return open_validator(cell.settings("validate"), 4, *folders), program


def in_outputs(**changes):
    return lambda run: (
        lambda feed: (found := run(feed)) | {n: f(found[n]) for n, f in changes.items()}
    )


def drop(array):
    return array[1:]


def shift(boxes):
    return boxes + F([1, 0, 1, 0]) * (np.arange(len(boxes)) == 2)[:, None]


@pytest.mark.parametrize(
    ("plant", "output"),
    [
        (in_outputs(boxes=drop, scores=drop, labels=drop), "boxes"),
        (in_outputs(boxes=shift), "boxes"),
        (in_outputs(labels=lambda labels: 1 - labels), "labels"),
    ],
    ids=["a dropped box", "a shifted box", "swapped classes"],
)
def test_a_fault_in_the_detections_fails(built, plant, output):
    validator, program = built
    assert validator.judge(program.run).problems == []
    assert any(f'"{output}"' in text for text in validator.judge(plant(program.run)).problems)


@pytest.mark.parametrize(("error", "fails"), [(0.06, True), (0.003, False)])
def test_an_object_may_be_lost_only_by_a_close_call(built, monkeypatch, error, fails):
    """The engine gives each batch's weakest detection a little less than the threshold."""
    validator, program = built
    engine, lost = program.graphs[0].run, []

    def faulty(feed, poison):
        found = engine(feed, poison)
        scores = next(array for array in found.values() if array.shape[-1] != 4)
        near = (scores > 0.8 + error * 0.75 * fails) & (scores < 0.8 + error)
        scores[near] = 0.7999
        lost.append(near.sum())
        return found

    monkeypatch.setattr(program.graphs[0], "run", faulty)
    accuracy = validator.measure(program.run)
    assert sum(lost) > 0
    assert accuracy.outputs["boxes"].strict_agreement < 1
    assert any("no close call" in text for text in accuracy.problems) == fails
    assert bool(accuracy.problems) == fails


@pytest.mark.parametrize("seed", range(1, 11))
def test_a_clean_detector_passes_whatever_its_seed(project, seed):
    row = project.give(detector(seed), x=normal(80, 12, 8, seed=seed)).run()["fp16", 4]
    assert row["status"] == "passed", row["reason"]


def test_sizes_that_the_second_engine_was_not_built_for_run_on_the_host(project, caplog):
    project.configure(batch_sizes=[1]).give(two_stage(), x=CELLS * 0.6).until("build")
    folder = project.folder / "models/engines/net/fp16/1"
    lowered = files.load(project.folder / "models/lowered/net/fp16" / files.MODEL)
    program = EmulatedBackend(folder, Manifest.load(folder), lowered).program()
    assert program.run({"x": CELLS[:1] * 0})["y"].shape == (0, 8)
    assert "run that part on the CPU" not in caplog.text
    expected = Session(two_stage())({"x": CELLS[:1] * 50})["y"]
    np.testing.assert_allclose(program.run({"x": CELLS[:1] * 50})["y"], expected, atol=0.2)
    assert "run that part on the CPU" in caplog.text


@pytest.mark.parametrize(
    "draw",
    ["RandomNormalLike<mean=2.0, scale=0.5>(h)", "RandomUniformLike<low=1.0, high=3.0>(h)"],
)
def test_a_random_operator_becomes_an_input_of_the_same_distribution(project, draw):
    model = graph(HEAD + f"{{ h = MatMul(x, w)  noise = {draw}  y = Add(h, noise) }}", w=W)
    row = project.give(model, x=X).run()["fp16", 4]
    assert row["status"] == "passed", row["reason"]
    interface = Manifest.load((project.folder / row["engine"]).parent).interface
    assert (list(interface.given), interface.draws_noise) == (["x"], True)
    feed = interface.with_noise({"x": np.zeros((500, 16), "f")}, np.random.default_rng(0))
    y = Session(files.load(project.folder / "models/prepared/net" / files.MODEL))(feed)["y"]
    assert (y.mean(), y.std()) == pytest.approx((2, 0.5 if "Normal" in draw else 0.577), abs=0.02)


def test_everything_that_stops_a_model_is_said_at_once(project):
    model = graph(HEAD + "{ d = Dropout(x, r, t)  y = mine.Twice(d) }", r=F(0.5), t=True)
    model.opset_import.add(domain="mine", version=1)
    project.give(model, x=X).model(shapes={"steps": 4}, keep_fp32=["y_nod"], outputs={"z": {}})
    with pytest.raises(TrtforgeError, match="5 things must change") as raised:
        project.until("check")
    for said in ("Dropout", "onnxruntime_ops", 'axis "steps"', 'mean "y_node"', 'no output "z"'):
        assert said in str(raised.value)


def test_a_model_that_is_one_engine_says_what_it_holds(project):
    row = project.give(mlp(), x=X).model(keep_fp32=["hidden_node"]).run()["fp16", 4]
    assert row["headline"] == "fp16 (50% of multiply-adds in fp32, 50% of weights in fp32)"


def test_layers_to_keep_are_not_looked_for_where_no_precision_uses_them(project):
    project.configure(precisions=["fp32"]).model(keep_fp32=["gone"], keep_16bit=["gone"])
    assert project.give(mlp(), x=X).run()["fp32", 4]["status"] == "passed"
    assert len(project.results()["notes"]) == 2


def test_matmuls_in_a_loop_on_the_host_count_in_the_row_and_not_in_the_parts(project):
    row = project.give(STEPPED, x=X).run()["fp16", 4]
    assert row["multiply_add_share"] == {"host": 0.75, "fp16": 0.25}
    notes = project.read("prepared/net/prepared.json")["notes"]
    assert notes[-1] == 'Those shares leave out the host\'s matmuls inside "h_node".'
