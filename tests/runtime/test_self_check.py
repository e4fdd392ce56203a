"""The self-check in a bundle, with emulation and ONNX Runtime standing where the GPU would."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import tiny_generators as tiny
from conftest import no_gpu_reason
from graphs import convnet, detector, graph, ints, mlp, normal, two_stage
from looping import LoopProject
from projects import Project, command

from trtforge.evaluate.validate.emulation import Emulation
from trtforge.project import Cell
from trtforge.project.steps.validate import open_validator
from trtforge.runtime.backends.onnxruntime import open_on_cpu
from trtforge.runtime.checks.first_load import CannotCheckError, WrongOutputsError, check_outputs
from trtforge.runtime.checks.seeded import SeededInput
from trtforge.runtime.checks.self_check import SelfCheck
from trtforge.runtime.manifest import Manifest

MIXED_SCALES = graph(
    """(float[batch, 16] x) => (float[batch, 8, 16] y) {
        raw = MatMul(x, w) rows = Reshape(raw, shape) soft = Sigmoid(rows) y = Mul(soft, gain) }""",
    w=normal(16, 128, scale=0.25),
    shape=ints(0, 8, 16),
    gain=np.float32([640] * 4 + [0.01] * 4)[:, None],
)
TOP_ROWS = graph(
    """(float[batch, 200, 8] x) => (float[batch, 50] y) {
        scores = MatMul(x, w) flat = Flatten(scores) best, at = TopK(flat, k)
        other = MatMul(x, v) values = Flatten(other) y = GatherElements<axis=1>(values, at) }""",
    w=normal(8, 1),
    v=normal(8, 1, seed=1),
    k=ints(50),
)
TOKENS = graph(
    """(int64[batch, 6] ids, int64[batch, 6] mask) => (float[batch, 6, 16] y) {
        rows = Gather(table, ids) kept = Cast<to=1>(mask) each = Unsqueeze(kept, last)
        masked = Mul(rows, each) y = MatMul(masked, w) }""",
    table=normal(20, 16),
    w=normal(16, 16, scale=0.25),
    last=ints(-1),
)
IDS = np.random.default_rng(0).integers(0, 20, (24, 6))
MODELS = {
    "convnet": (convnet(), {"image": normal(24, 3, 8, 8)}),
    "mixed scales": (MIXED_SCALES, {"x": normal(24, 16)}),
    "top rows": (TOP_ROWS, {"x": normal(24, 200, 8)}),
    "few tokens": (TOKENS, {"ids": IDS, "mask": IDS * 0 + 1}),
    "detector": (detector(), {"x": normal(24, 12, 8)}),
    "two stages": (two_stage(), {"x": normal(24, 12, 8)}),
}
FAULTS = {
    "scaled": lambda array: array * 1.5,
    "not finite": lambda array: np.where(array == array.max(), np.nan, array),
    "cut short": lambda array: array[..., :-1] * 0,
    "rows mixed": lambda array: np.roll(array, 1, 0),
}


class Packaged:
    def __init__(self, project, batch):
        self.bundle = project.folder / f"models/package/bundles/net_batch_{batch}"
        self.manifest, cell = Manifest.load(self.bundle), Cell("net", "fp16", batch)
        with contextlib.chdir(project.folder):
            settings = cell.settings("validate")
            validator = open_validator(settings, batch, cell.dataset, cell.prepared, cell.reference)
        folders = project.folder / cell.lowered, project.folder / cell.engine
        self.part = Emulation(validator, *folders, settings).part

    def check(self, fault=None, part=None, bundle=None):
        def spoiled(number):
            infer = (part or self.part)(number)
            return lambda feed: {n: fault(a) if fault else a for n, a in infer(feed).items()}

        return check_outputs(bundle or self.bundle, self.manifest, spoiled, "this GPU")

    def as_an_earlier_release_made_it(self, folder):
        return shutil.copytree(self.bundle, folder, ignore=lambda *_: [SelfCheck.FILE])


def packaged(folder, model, arrays):
    loose = {"relative_error": 0.5} if model is TOP_ROWS else {}  # Near ties change its order.
    project = Project(folder, package={"allow_emulated": True})
    project.model(accuracy=loose | dict.fromkeys(loose and ["worst_element_error"], 9))
    return Packaged(project.give(model, **arrays).until("package"), 4)


@pytest.fixture(scope="module", params=MODELS)
def made(request, tmp_path_factory):
    return packaged(tmp_path_factory.mktemp("self_check"), *MODELS[request.param])


def test_every_engine_has_a_case_that_a_sound_one_passes(made):
    engines = [part for part in made.manifest.interface.parts if part.runs_on == "engine"]
    assert len(made.check()) == max(1, len(engines))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_engine_is_refused(made, fault):
    with pytest.raises(WrongOutputsError, match=r"wrong outputs on this GPU.\nOutput"):
        made.check(FAULTS[fault])


def test_a_fault_in_small_values_shows_beside_large_ones(tmp_path):
    made = packaged(tmp_path, *MODELS["mixed scales"])
    with pytest.raises(WrongOutputsError):
        made.check(lambda y: np.concatenate([y[:, :4], y[:, 4:, ::-1]], 1))


def test_another_order_after_a_choice_is_no_fault(tmp_path):
    assert packaged(tmp_path, *MODELS["top rows"]).check(lambda y: y[:, ::-1])


def test_it_holds_nothing_of_the_data(tmp_path):
    one, other = (packaged(tmp_path / str(s), mlp(), {"x": normal(24, 16, seed=s)}) for s in (1, 2))
    assert SelfCheck.load(one.bundle) == SelfCheck.load(other.bundle)


def test_seeded_inputs_are_the_same_in_every_release():
    floats = SeededInput(dtype="float32", shape=(3,), low=0, high=1).draw((0, 1))
    integers = SeededInput(dtype="int64", shape=(2, 2), low=1, high=99).draw((2, 0))
    assert floats.tolist() == pytest.approx([0.8897, 0.5571, 0.8009], abs=1e-4)
    assert integers.tolist() == [[26, 30], [81, 10]]


def test_a_bundle_with_no_self_check_is_checked_against_its_cpu_graph(made, tmp_path):
    old = made.as_an_earlier_release_made_it(tmp_path / "old")
    assert made.check(bundle=old)
    with pytest.raises(WrongOutputsError):
        made.check(lambda array: array * 3, bundle=old)
    shutil.rmtree(old / "cpu")
    with pytest.raises(CannotCheckError, match="holds no graph for the CPU"):
        made.check(bundle=old)


@pytest.mark.parametrize("kind", ["gpt2", "whisper"])
def test_a_model_that_generates_is_checked_by_its_logits(kind, tmp_path):
    made = Packaged(LoopProject.made(tiny.generator(kind), tmp_path / kind, {"output": 8}), 2)
    in_fp32 = open_on_cpu(made.bundle, made.manifest).run
    for bundle in (made.bundle, made.as_an_earlier_release_made_it(tmp_path / "old")):
        assert [list(case.outputs) for case in made.check(bundle=bundle)] == [["logits"]]
        assert made.check(part=lambda _: in_fp32, bundle=bundle)
        with pytest.raises(WrongOutputsError):
            made.check(lambda array: array[..., ::-1], bundle=bundle)


def test_verify_names_what_it_needs(tmp_path):
    made = packaged(tmp_path, mlp(), {"x": normal(24, 16)})
    engine = json.loads((made.bundle / "bundle.json").read_text())["result"]["engine"]
    for words, said in (
        ([tmp_path / engine], "not a bundle"),
        ([made.bundle, "--device", "cpu"], "need a GPU"),
        ([made.bundle], "needs an NVIDIA GPU" if no_gpu_reason() else "None of"),
    ):
        done = command("trtforge", "verify", *words)
        assert (said in done.stdout, done.returncode) == (True, int(said != "None of")), done.stdout
