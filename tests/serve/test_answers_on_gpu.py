"""From an image in any form to its answer, with resizing and postprocessing on the GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from graphs import normal
from PIL import Image
from served import BUNDLE, like, packaged, photo

from trtforge import Predictor, TrtforgeError
from trtforge.evaluate.validate.gpu_decoding import check_gpu_decoding
from trtforge.project import Cell
from trtforge.project.steps.validate import open_validator
from trtforge.runtime.engine import find_model
from trtforge.runtime.gpu import cuda
from trtforge.serve.bundle import open_bundle
from trtforge.serve.flow import Flow

pytestmark = pytest.mark.gpu
PHOTOS = [np.array(photo(number)) for number in range(11)]


@pytest.fixture(scope="module", params=["detection", "detection with NMS", "segmentation"])
def packed(request, tmp_path_factory):
    return packaged(tmp_path_factory, request.param)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return packaged(tmp_path_factory, "detection")


def by_the_cpus_code(project, items, **options):
    """The engine's answers, with no kernel of ours before or after it."""
    model = open_bundle(*find_model(project / BUNDLE), 0)
    model.images = model.postprocessing = None
    with Predictor(Flow(model)) as predictor:
        return predictor(items, **options)


def test_images_on_the_host_get_the_answers_of_the_cpus_code(packed, tmp_path, monkeypatch):
    monkeypatch.setattr("trtforge.serve.gpu_images.AT_ONCE_BYTES", 100_000)
    photo(20).convert("L").save(grey := tmp_path / "grey.png")
    items = [*PHOTOS, PHOTOS[0][::2, ::-1], photo(21), grey, Image.new("RGB", (900, 2), "red")]
    expected = by_the_cpus_code(packed, items)
    with Predictor.load(packed / BUNDLE) as predictor:
        model = predictor._flow.model
        monkeypatch.setattr(model, "answers", None)
        assert [bool(model.encode(item, print)[0].arrays) for item in items[-2:]] == [False, True]
        assert predictor(items) == like(expected)
        assert [predictor([item])[0] for item in items] == like(expected)
        assert list(predictor.stream(iter(items * 9))) == like(expected * 9)
        *_, bad = predictor([PHOTOS[0], PHOTOS[0].astype("f")], errors="return")
        assert "Give uint8 RGB pixels" in str(bad)
        used = [runner for runner in model.contexts._idle if runner.is_bound]
        assert all(0 < len(runner.launcher._graphs) < 9 for runner in used)


def test_suppression_in_a_graph_stays_on_the_gpu_and_gives_the_hosts_outputs(tmp_path_factory):
    project = packaged(tmp_path_factory, "detection with NMS")
    model = open_bundle(*find_model(project / BUNDLE), 0)
    program, images = model.contexts.program, {"image": normal(4, 3, 32, 32)}
    part, kernels = program.graphs[1], program.graphs[1].kernels
    part.kernels = None
    expected, answers = program.run(images), by_the_cpus_code(project, PHOTOS)
    part.kernels, on_host, part.run = kernels, part.run, None
    np.testing.assert_equal(program.run(images), expected)
    np.testing.assert_equal(model.contexts.run(images), {"rows": expected["rows"]})
    with Predictor(Flow(model)) as predictor:
        assert predictor(PHOTOS) == like(answers)
        part.run, images["image"][0] = on_host, np.nan  # The kernels leave this to the host.
        np.testing.assert_equal(model.contexts.run(images)["rows"][1:], expected["rows"][1:])


def test_callers_who_share_a_batch_each_get_their_own_min_score(detector):
    levels = (0.001, 0.55, None, 0.99)
    expected = [by_the_cpus_code(detector, PHOTOS, min_score=level) for level in levels]
    assert expected[0] != expected[1] != expected[3], expected[0]
    calls = [(level, at) for at in range(len(PHOTOS)) for level in range(len(levels))] * 8
    with Predictor.load(detector / BUNDLE) as predictor, ThreadPoolExecutor(16) as pool:
        found = pool.map(lambda c: predictor([PHOTOS[c[1]]], min_score=levels[c[0]])[0], calls)
        assert list(found) == like([expected[level][at] for level, at in calls])


@pytest.mark.parametrize("where", [0, "cpu"])
def test_a_tensor_on_the_gpu_is_an_item(detector, where):
    import torch

    first = torch.from_numpy(PHOTOS[0]).cuda()
    planar = first.permute(2, 0, 1).contiguous()
    tensors = [first, planar.permute(1, 2, 0), first[3:, 5::2], first[..., 0], first[..., :1]]

    def camera():
        """It fills one tensor again and again, late and on a stream of its own."""
        frame = torch.zeros_like(first)
        with torch.cuda.stream(torch.cuda.Stream()):
            for number in range(40):
                torch.cuda._sleep(10**6)
                yield frame.copy_(first.roll(number, 1))

    with Predictor.load(detector / BUNDLE, device=where) as predictor:
        assert predictor(tensors) == like(predictor([each.cpu().numpy() for each in tensors]))
        expected = predictor([np.roll(PHOTOS[0], number, 1) for number in range(40)])
        assert list(predictor.stream(camera())) == like(expected)
        for error in predictor([planar, first.float(), first[:0]], errors="return"):
            assert isinstance(error, TrtforgeError)
            assert "Give uint8 RGB pixels" in str(error)


def test_validation_judges_the_kernels_and_a_fault_in_them_is_not_shipped(packed, monkeypatch):
    monkeypatch.chdir(packed)
    monkeypatch.setattr("trtforge.evaluate.validate.gpu_decoding.isolated", lambda _, f, *a: f(*a))
    cell = Cell("net", "fp16", 4)
    validator = open_validator(
        cell.settings("validate"), 4, cell.dataset, cell.prepared, cell.reference
    )
    validator.interface = find_model(cell.engine)[1].interface
    verdict = check_gpu_decoding(validator, cell.engine)
    assert (verdict.kernels_passed, verdict.samples) == (True, 24), verdict.reason

    from trtforge.tasks.gpu.base import GpuPostprocessor

    collect = GpuPostprocessor.collect
    monkeypatch.setattr(GpuPostprocessor, "collect", lambda self: collect(self)[::-1])
    verdict = check_gpu_decoding(validator, cell.engine)
    assert (verdict.passed, verdict.kernels_passed) == (False, False)
    assert "postprocessing does not give" in verdict.reason
    record = {"result": {"gpu_decoding": verdict.model_dump()}, "data": {"task": None}}
    monkeypatch.setattr("trtforge.serve.bundle.read_record", lambda _: record)
    model = open_bundle(*find_model(packed / BUNDLE), 0)
    assert (model.images, model.postprocessing) == (None, None)


@pytest.mark.alone
def test_memory_is_flat_over_many_frames(detector):
    import torch

    items, used = (
        [PHOTOS[0], torch.from_numpy(PHOTOS[1]).cuda(), detector / "data/photos/00.jpg"],
        [],
    )
    with Predictor.load(detector / BUNDLE) as predictor:
        for _ in range(3):
            assert sum(1 for _ in predictor.stream(iter(items * 2000))) == 6000
            gc.collect()
            used.append((psutil.Process().memory_info().rss, -cuda.free_bytes()))
    assert (np.subtract(used[2], used[1]) < 2**26).all()
