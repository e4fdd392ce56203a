import independent
import numpy as np
import pytest
from graphs import graph
from PIL import Image
from planting import IMAGE_MISTAKES, assert_parts_at, plant
from task_projects import assert_ruined, fixtures

from trtforge.tasks import segmentation

example, project = fixtures("segmentation")


def test_the_score_is_that_of_transformers_and_scikit_learn(example):
    assert example.reported == example.independent(independent.segmentation)
    assert np.shape(example.answers()[0]) == (96, 128)


def test_a_mirrored_mask_fails(example):
    def mirrored(outputs, feed):
        outputs["logits"] = outputs["logits"][..., ::-1]

    accuracy = example.judged(mirrored)
    assert_ruined(accuracy, "miou")
    worst = accuracy.changed_answers[0]
    assert worst.difference and 0 < worst.counts["pixels"] <= worst.total


def test_a_graph_that_takes_channels_last_and_gives_class_numbers(project):
    text = """(float[batch, 128, 128, 3] image) => (int64[batch, 128, 128] mask) {
        scores = MatMul(image, mixing)  mask = ArgMax<axis=3, keepdims=0>(scores) }"""
    for file in (project.data / "images").iterdir():
        colours = np.asarray(Image.open(file)).argmax(2).astype(np.uint8)
        Image.fromarray(colours).save(project.data / "masks" / file.name)
    project.give(graph(text, mixing=np.eye(3, dtype="f")))
    project.model(source="data/net.onnx", task="segmentation", preprocess={"resize": "letterbox"})
    row = project.run()["fp16", 2]
    assert (row["status"], row["scores"]["miou"]["value"]) == ("passed", 1)

    def shifted(outputs, feed):
        outputs["mask"] = np.roll(outputs["mask"], 9, 1)

    assert_ruined(project.judged(shifted), "miou")


@pytest.mark.parametrize(("kind", "ignored"), [("L", 255), ("RGB", 255), ("I;16", 999)])
def test_masks_as_people_save_them(project, example, kind, ignored):
    for file in list((project.data / "masks").iterdir()):
        mask = np.asarray(Image.open(file), np.uint16)
        picture = Image.fromarray(np.where(mask == 255, ignored, mask)).convert(kind)
        picture.save(file.with_name(f"{file.stem}_mask.PNG"))
        file.unlink()
    keys = {} if ignored == 255 else {"postprocess": {"ignore_label": ignored}}
    assert project.scores(**keys) == pytest.approx(example.reported)


def test_rotated_tiffs_of_images_and_masks_give_the_same_score(project, example):
    for file in list(project.data.glob("[im]*s/*.png")):
        stored = Image.open(file).transpose(Image.Transpose.ROTATE_90)
        stored.save(file.with_suffix(".tif"), tiffinfo={274: 6})
        file.unlink()
    assert project.scores() == pytest.approx(example.reported)


def test_a_mask_of_fractions_is_refused(project):
    (project.data / "masks/003.png").unlink()
    Image.new("F", (128, 96), 0.9).save(project.data / "masks/003.tif")
    project.refuses("masks/003.tif holds fractions")


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (Image.new("L", (128, 96), 7), "holds the value 7, and the model has classes 0 to 2"),
        (Image.new("L", (64, 48)), "is 64 x 48, and its image is 128 x 96"),
        (Image.new("RGB", (128, 96), "teal"), "holds colours"),
    ],
)
def test_a_bad_mask_is_named(project, mask, message):
    mask.save(project.data / "masks/003.png")
    project.refuses(f"masks/003.png {message}")


@pytest.mark.parametrize(("step", "mistake"), IMAGE_MISTAKES)
def test_a_mistake_in_preparing_an_image_parts_it_from_its_library(project, step, mistake):
    assert_parts_at(plant(project, "image", **mistake), step)


def test_a_mask_that_is_shifted_parts_it_from_its_library(project, monkeypatch):
    right = segmentation._positions
    monkeypatch.setattr(segmentation, "_positions", lambda *given: right(*given) * 0.95)
    assert_parts_at(project, "resizing the mask")
