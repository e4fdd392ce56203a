"""`trtforge.Predictor`, lanes and `device=` on real engines."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from graphs import normal
from PIL import Image
from served import BUNDLE, TASKS, bucketed, like, packaged, photo, scored

from trtforge import Engine, Predictor, TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.runtime.checks import integrity
from trtforge.runtime.gpu import cuda, nvjpeg
from trtforge.runtime.gpu.resize import DeviceImage, Resizer, load_kernels
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.tensorrt.runner import Buffer
from trtforge.serve.gpu_images import style_of
from trtforge.serve.jpeg_files import plain_jpeg
from trtforge.tasks.modalities.images import ImageEncoder

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return packaged(tmp_path_factory, "classification")


def jpeg(picture, orientation=1, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture.save(file := io.BytesIO(), "JPEG", quality=92, exif=exif, **options)
    return file.getvalue()


def chances(answers):
    return np.array([[s for _, s in sorted((e["label"], e["score"]) for e in a)] for a in answers])


@pytest.mark.parametrize("task", TASKS)
def test_each_task_gives_the_answers_that_validation_scored(tmp_path_factory, task):
    project = packaged(tmp_path_factory, task)
    with Engine.load(project / BUNDLE) as engine:
        items, expected = scored(project, engine.run)
    with Predictor.load(project / BUNDLE, gpu_decoding=False) as predictor:
        assert predictor(items) == like(expected)
        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(lambda item: predictor([item])[0], items * 4)) == like(
                expected * 4
            )
    (row,) = json.loads((project / "reports/results.json").read_text())["results"]
    assert row["item_rate"]["items_per_second"] > 0
    assert row["item_rate"]["alone"].keys() == {"preprocessing", "engine", "postprocessing"}
    assert "The bottleneck is the " in (project / "reports/report.md").read_text()
    if task in ("classification", "detection", "segmentation"):
        assert row["gpu_decoding"]["samples"] == 24
        assert row["gpu_decoding"]["scores"].keys() == row["scores"].keys()
        assert (row["item_rate"]["decoded_on"] == "gpu") == row["gpu_decoding"]["passed"]


def test_each_bucket_keeps_its_lane_and_gives_the_answers_that_validation_scored(tmp_path):
    (row,) = bucketed(tmp_path).rows().values()
    assert row["item_rate"]["without_buckets"] > 0
    with Engine.load(tmp_path / BUNDLE) as engine:
        items, expected = scored(tmp_path, engine.run)
    with Predictor.load(tmp_path / BUNDLE) as predictor:
        assert [predictor([item])[0] for item in items * 2] == like(expected * 2)
        contexts = predictor._flow.model.contexts._idle
        assert len({context.inputs["input_ids"].shape for context in contexts}) == len(contexts) > 1
        assert all(context.launcher.uses_graph for context in contexts)


def test_the_gpu_resizes_as_pillow_does(classifier):
    preprocessing = Preprocessing.load(classifier / BUNDLE / "preprocessing")
    port = Manifest.load(classifier / BUNDLE).interface.inputs["image"]
    cuda.activate()
    pixels, stream = (
        np.random.default_rng(0).integers(256, size=(90, 141, 3), dtype="u1"),
        cuda.Stream(),
    )
    source, target = cuda.DeviceMemory(pixels.nbytes), Buffer(np.dtype("f"))
    target.reshape((2, 3, 32, 32))
    stream.copy(source.address, pixels.ctypes.data, pixels.nbytes)
    window = ImageEncoder(preprocessing, None).window(Image.fromarray(pixels), lambda _: None)
    picture = DeviceImage(
        source.address, (141, 90), 1, window.about.size, window.about.corner, range(2)
    )
    resizer = Resizer(load_kernels(0), style_of(preprocessing, port), stream)
    resizer.fill([picture], target)
    stream.copy(target.host.address, target.device.address, target.size)
    stream.wait()
    found = target.host.bytes.view("f").reshape(target.shape)
    assert np.array_equal(found, window.arrays["image"].repeat(2, 0))


@pytest.mark.parametrize("hardware", [True, False])
def test_files_that_the_gpu_decodes_give_pillows_answers(classifier, monkeypatch, hardware):
    if not hardware:
        monkeypatch.setattr(nvjpeg.JpegDecoder, "backends", (nvjpeg.BACKEND_DEFAULT,))
    monkeypatch.setattr("trtforge.serve.gpu_images.AT_ONCE_BYTES", 100_000)
    files = [jpeg(photo(n), n) for n in range(1, 9)] + [jpeg(photo(9).convert("L"))]
    files += [jpeg(photo(10 + n, (333, 201)), subsampling=n) for n in range(3)]
    files += [jpeg(photo(13), progressive=True), jpeg(photo(14).convert("CMYK"))]
    # The second gets past the look at its header, so that the decoder has to refuse it.
    broken = [files[0][:-300], files[0][:40]]
    monkeypatch.setattr(
        "trtforge.serve.gpu_images.plain_jpeg",
        lambda item: nvjpeg.Jpeg(item, 64, 64, 1) if item is broken[1] else plain_jpeg(item),
    )
    with Predictor.load(classifier / BUNDLE, gpu_decoding=False) as predictor:
        expected = chances(predictor(files))
    with Predictor.load(classifier / BUNDLE) as predictor:
        assert predictor._flow.model.images
        found = predictor([*files[:2], *broken, *files[2:]], errors="return")
        alone = chances([predictor([file])[0] for file in files])
    assert ["cannot read the image" in str(found.pop(2)) for _ in broken] == [True, True]
    np.testing.assert_allclose(chances(found), alone, atol=1e-4)
    np.testing.assert_allclose(alone, expected, atol=0.02)


def test_decoding_that_lost_accuracy_is_not_shipped(classifier, tmp_path, monkeypatch):
    from trtforge.evaluate.validate.gpu_decoding import judge
    from trtforge.project import Cell
    from trtforge.project.steps.validate import open_validator

    monkeypatch.chdir(classifier)
    cell = Cell("net", "fp16", 4)
    folders = cell.dataset, cell.prepared, cell.reference
    validator = open_validator(cell.settings("validate"), 4, *folders)
    right = SampleSet(cell.reference / "evaluation")
    wrong = (each.holding({"logits": -each.arrays["logits"]}) for each in right)
    assert judge(validator, right, tmp_path).passed
    verdict = judge(validator, SampleSet(tmp_path / "wrong").write(wrong), tmp_path)
    assert (verdict.passed, "The top class" in verdict.reason) == (False, True)

    bundle = shutil.copytree(classifier / BUNDLE, tmp_path / "bundle")
    record = json.loads((bundle / integrity.RECORD).read_text())
    record["result"]["gpu_decoding"] = verdict.model_dump()
    (bundle / integrity.RECORD).write_text(json.dumps(record))
    (bundle / integrity.CHECKSUMS).unlink()
    integrity.write_checksums(bundle)
    with Predictor.load(bundle) as predictor:
        assert not predictor._flow.model.images.decodes_jpeg


def test_many_batches_at_once_give_what_each_gives_alone(classifier):
    images = normal(1001, 3, 32, 32)
    with Engine.load(classifier / BUNDLE) as engine, ThreadPoolExecutor(4) as pool:
        alone = np.concatenate([engine.run(images[n : n + 4])["logits"] for n in range(0, 1001, 4)])
        for found in pool.map(engine.run, [images] * 8):
            assert np.array_equal(found["logits"], alone)
        assert len(engine._contexts._idle) > 1


@pytest.mark.parametrize("own", [False, True])
def test_a_thread_keeps_the_context_that_it_had(classifier, own):
    def work():
        if own:
            cuda.check(driver.cuCtxCreate(None, 0, cuda.check(driver.cuDeviceGet(0))))
        seen = [int(cuda.check(driver.cuCtxGetCurrent()))]
        with Engine.load(classifier / BUNDLE, device="cuda:0") as engine:
            seen.append(int(cuda.check(driver.cuCtxGetCurrent())))
            for rows in (4, 4, 4, 40):
                assert engine.run(normal(rows, 3, 32, 32))["logits"].shape == (rows, 6)
                seen.append(int(cuda.check(driver.cuCtxGetCurrent())))
        with Predictor.load(classifier / BUNDLE, device=0) as predictor:
            assert len(predictor([jpeg(photo(0))])) == 1
        return {*seen, int(cuda.check(driver.cuCtxGetCurrent()))}

    cuda.find_gpu()
    with ThreadPoolExecutor(1) as pool:
        assert [bool(context) for context in pool.submit(work).result()] == [own]


def test_each_gpu_can_be_named_and_no_other(classifier):
    cuda.find_gpu()
    count, images = cuda.check(driver.cuDeviceGetCount()), normal(9, 3, 32, 32)
    expected = Engine.load(classifier / BUNDLE, device="cpu").run(images)["logits"]
    for number in (n for n in range(count) if cuda.find_gpu(n) == cuda.find_gpu()):
        found = Engine.load(classifier / BUNDLE, device=number).run(images)["logits"]
        np.testing.assert_allclose(found, expected, atol=0.05)
    with pytest.raises(TrtforgeError, match=f"there is no GPU {count}"):
        Engine.load(classifier / BUNDLE, device=count)
