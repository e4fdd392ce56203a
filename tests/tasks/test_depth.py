import independent
import numpy as np
import pytest
import transformers
from dense_models import Program, strided
from PIL import Image
from planting import assert_parts_at, parity, plant
from task_projects import TaskProject, assert_ruined, fixtures
from tiny_tasks import write_photos

from trtforge import Predictor, TrtforgeError
from trtforge.ingest.sources import hf_dense
from trtforge.ingest.sources.exported import ExportInfo

example, project = fixtures("depth")


@pytest.fixture
def own(tmp_path):
    """A project for an ONNX file, whose images need tiles, and the model's depths for those."""
    project = TaskProject(tmp_path, batch_sizes=[2]).give(strided(channels=1))
    files = write_photos(project.data / "images", [(120, 52)] * 8)
    project.model(data="data/images", task="depth", preprocess={"mean": 0})
    program = Program(project.model(shapes={"height": 52, "width": 120}))
    project.true = {file.stem: program(file) for file in files}
    (project.data / "depths").mkdir()
    return project.model(shapes={"height": 52, "width": 96}, labels="data/depths")


def save(project, change, suffix=".png"):
    for name, depths in project.true.items():
        file = project.data / f"depths/{name}_depth{suffix}"
        if suffix == ".npy":
            np.save(file, change(depths))
        else:
            Image.fromarray(change(depths).astype("f" if suffix == ".tif" else "u2")).save(file)
    return project


def test_the_scores_are_those_of_transformers_depths(example):
    folders = (example.data / name for name in ("model", "images", "depths"))
    assert example.reported == pytest.approx(independent.depth(*folders), abs=1e-3)
    found = example.results()["models"]["net"]["parity"]
    assert found["fault"] is None and found["answers"] >= 11


def test_the_bundle_answers_at_the_size_of_any_image(example, tmp_path):
    files = write_photos(tmp_path / "photos", [(333, 250), (31, 50), (500, 90), (300, 2)])
    with Predictor.load(example.folder / "models/package/bundles/net_batch_2", device="cpu") as own:
        found = own(files)
    assert [each.shape[::-1] for each in found] == [Image.open(file).size for file in files]
    for ours, theirs in zip(
        found, independent.depths(example.data / "model", files[:2]), strict=False
    ):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, theirs, atol=0.01 * theirs.max())


def test_a_mirrored_map_fails(example):
    def mirrored(outputs, feed):
        outputs["predicted_depth"] = outputs["predicted_depth"][..., ::-1]

    accuracy = example.judged(mirrored)
    assert_ruined(accuracy, "abs_rel")
    assert accuracy.changed_answers[0].counts["pixels"] > 0


def test_a_mistake_in_either_resize_parts_it_from_its_library(project):
    assert_parts_at(plant(project, "metadata", interpolation="bilinear"), "resizing the depth map")
    assert_parts_at(plant(project, "metadata", resizing={"near": [84, 84]}), "resize")


def test_an_engine_of_one_size_pads_and_still_answers_as_the_library(project):
    found = parity(project.model(shapes={"height": 112, "width": 112}).until("prepare", "dataset"))
    assert found.fault is None and found.answers >= 10


@pytest.mark.parametrize("keys", [{}, {"preprocess": {"resize": "stretch"}}])
def test_a_plain_image_is_not_taken_for_a_padded_one(project, keys):
    Image.new("RGB", (100, 75), "grey").save(project.data / "images/000.png")
    project.model(shapes={"height": 112, "width": 112}, labels="none", **keys)
    assert parity(project.until("prepare")).fault is None


@pytest.mark.parametrize("width", [112, [70, 112, 140]])
def test_one_size_at_which_the_model_drops_pixels_is_refused(project, width):
    project.model(shapes={"height": 100, "width": width})
    with pytest.raises(TrtforgeError, match=r"(?s)of 14, and 100 is not.*112 and a width of 112"):
        project.until("dataset")


def test_a_size_at_which_the_model_does_not_run_is_refused_with_the_nearest(project):
    with pytest.raises(TrtforgeError, match=r'"height" at 10\. Use 14\.\nIt runs at height: 16, '):
        project.model(shapes={"height": 10, "width": 112}).until("export")


def test_a_processor_is_imitated_or_refused():
    def sizing(processor):
        return hf_dense._imitation(processor, ExportInfo(task="depth"), "RGB", (384, 384))[1]

    assert sizing(transformers.DPTImageProcessor()) == {"stretches": True}
    assert sizing(transformers.GLPNImageProcessor()) == {"multiple": 32, "resizing": {}}
    with pytest.raises(TrtforgeError, match="cannot imitate how DepthProImageProcessor makes"):
        hf_dense._interpolation(transformers.DepthProImageProcessor())


@pytest.mark.parametrize(
    ("change", "suffix", "said"),
    [
        (lambda depths: depths * 1000, ".png", "them. The labels were divided by 1000"),
        (lambda depths: np.where(depths > 0.8, np.nan, depths)[..., None], ".npy", "gives them"),
        (lambda depths: depths * 30 + 5, ".tif", "shifted to fit its label"),
        (lambda depths: 7 / (depths + 1), ".npy", "gives inverse depth"),
    ],
)  # fmt: skip
def test_the_labels_show_what_kind_of_depth_the_model_gives(own, change, suffix, said):
    found = save(own, change, suffix).until("prepare").scores()
    assert found["abs_rel"] < 0.002 and found["delta1"] == 1
    assert said in own.notes


def test_metric_labels_in_an_odd_unit_need_their_scale(own):
    save(own, lambda depths: depths * 30_000).until("prepare", "export")
    own.refuses("labels hold 3e\\+04 times its values", postprocess={"depth_type": "metric"})
    scores = own.scores(postprocess={"depth_type": "metric", "depth_scale": 25_000})
    assert scores["abs_rel"] == pytest.approx(1 / 6, abs=1e-3)


def test_millimetres_beside_metres_are_refused(own):
    (save(own, lambda depths: depths * 1000).data / "depths/003_depth.png").unlink()
    np.save(own.data / "depths/003.npy", own.true["003"])
    own.refuses("their depths may be in two units")


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (Image.new("I;16", (60, 26), 9), "is 60 x 26, and its image is 120 x 52"),
        (Image.new("RGB", (120, 52), "teal"), "holds colours"),
        (Image.new("RGB", (120, 52), "teal").convert("P"), "holds colours"),
    ],
)
def test_a_bad_depth_map_is_named(own, label, message):
    label.save(save(own, lambda depths: depths * 1000).data / "depths/003_depth.png")
    own.refuses(f"003_depth.png {message}")
