import independent
import numpy as np
import pytest
from dense_models import IMAGE, Program, strided
from graphs import graph
from PIL import Image
from planting import assert_parts_at, plant
from task_projects import TaskProject, assert_ruined, fixtures
from tiny_tasks import write_photos

from trtforge import Predictor
from trtforge.cli.predict import predict

example, project = fixtures("upscaler")
SMALL = {"height": [16, 32, 96], "width": [16, 32, 96]}
COPY = f"({IMAGE}) => (float[batch, 3, h, w] y) {{ scaled = Mul(x, gain) y = Add(scaled, shift) }}"


@pytest.fixture
def own(tmp_path):
    """A project for an ONNX file, with images of two sizes, of which one needs tiles."""
    project = TaskProject(tmp_path, batch_sizes=[2])
    write_photos(project.data / "images", [(37, 30), (120, 50)] * 4)
    return project.model(data="data/images", task="image-to-image", shapes=SMALL)


def copier(gain=1, shift=0):
    return graph(COPY, gain=np.float32(gain), shift=np.float32(shift))


def test_the_scores_are_those_of_transformers_and_scikit_image(example):
    folders = (example.data / name for name in ("model", "images", "targets"))
    assert example.reported == pytest.approx(independent.upscaler(*folders), abs=1e-3)
    found = example.results()["models"]["net"]["parity"]
    assert found["fault"] is None and found["answers"] >= 8


def test_the_bundle_upscales_all_of_any_image(example, tmp_path):
    files = write_photos(tmp_path / "photos", [(97, 61), (64, 64), (300, 130), (1, 1)])
    bundle = example.folder / "models/package/bundles/net_batch_2"
    with Predictor.load(bundle, device="cpu") as predictor:
        found = predictor(files)
    assert (found[3].shape, found[3].dtype) == ((2, 2, 3), np.uint8)
    for ours, theirs in zip(
        found, independent.upscaled(example.data / "model", files[:3]), strict=False
    ):
        np.testing.assert_allclose(ours, theirs, atol=1)
    predict(str(bundle), [str(files[0])], 1, False, "cpu", draw=tmp_path / "large")
    np.testing.assert_array_equal(Image.open(tmp_path / "large/000.png"), found[0])


def test_swapped_colours_fail(example):
    def swapped(outputs, feed):
        outputs["reconstruction"] = outputs["reconstruction"][:, ::-1]

    accuracy = example.judged(swapped)
    assert_ruined(accuracy, "psnr")
    assert accuracy.changed_answers[0].counts["pixels"] > 0


def test_a_wrong_range_or_padding_parts_it_from_its_library(project):
    assert_parts_at(
        plant(project, "postprocess", output_range=[0, 1.01]), "making pixels of the output"
    )
    assert_parts_at(plant(project, "image", channels="bgr"), "the order of the colours")


@pytest.mark.parametrize("image", [IMAGE, "float[1, 3, 96, 96] x"])
def test_tiles_give_what_the_whole_image_gives(own, image):
    own.give(strided(upscale=2, image=image)).model(shapes={} if "96" in image else SMALL)
    (file,) = write_photos(own.data / "large", [(264, 152)])
    program, pixels = Program(own), np.asarray(Image.open(file), "f").transpose(2, 0, 1)[None] / 255
    whole = Program(own.give(strided(upscale=2)).model(shapes={}))
    assert (len(program.task.encode(file, print)), len(whole.task.encode(file, print))) == (8, 1)
    wanted = (whole.session({"x": pixels})["y"][0].transpose(1, 2, 0) * 255).clip(0, 255)
    np.testing.assert_allclose(whole(file), wanted, atol=0.501)
    np.testing.assert_allclose(program(file), wanted, atol=0.501)


def test_a_file_needs_no_shapes_and_its_multiple_is_found(own):
    program = Program(own.give(strided()).model(shapes={}))
    assert program.task.metadata.multiple == 4
    (window,) = program.task.encode(Image.new("RGB", (37, 30)), print)
    assert window.arrays["x"].shape == (1, 3, 32, 40)
    own.refuses("multiples of 4.*\n?.*Use 16, 32 and 52", shapes={"height": [15, 33, 51]})


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (copier(), {"preprocess": {"mean": [0.4, 0.5, 0.6], "std": 0.5, "channels": "bgr"}}),
        (copier(), {"preprocess": {"scale": 1}}),
        (copier(2, -1), {"postprocess": {"output_range": [-1, 1]}}),
    ],
)
def test_a_model_that_copies_its_input_gives_the_image(own, model, keys):
    file = own.data / "images/001.png"
    np.testing.assert_array_equal(Program(own.give(model).model(**keys))(file), Image.open(file))


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (copier(2, -1), {}, r"output_range: \[-1, 1\]"),
        (copier(255), {}, r"output_range: \[0, 255\]"),
        (copier(1 / 255), {"preprocess": {"scale": 1}}, r"output_range: \[0, 1\]"),
        (copier(), {"preprocess": {"resize": "crop"}}, "`preprocess` crops"),
        (strided(upscale=2), {"task": None}, "every input would be cropped to 32 x 32"),
        (strided(upscale=2), {"task": "other"}, "every input would be cropped to 32 x 32"),
    ],
)
def test_what_would_spoil_the_image_is_refused(own, model, keys, message):
    own.give(model).model(**keys).until("check").refuses(message)


def test_of_two_outputs_that_could_be_the_image_the_user_names_one(own):
    text = f"""({IMAGE}) => (float[batch, 3, h, w] a, float[batch, 3, h, w] b) {{
        a = Neg(x) b = Abs(x) }}"""
    own.give(graph(text)).until("check").refuses("{output: a}` or `postprocess: {output: b}")
    program, file = Program(own.model(postprocess={"output": "b"})), own.data / "images/000.png"
    np.testing.assert_array_equal(program(file), Image.open(file))


def test_targets_as_data_sets_keep_them(project, example):
    """Inputs are named like 001x2.png, and a target's sides need not be multiples of the factor."""
    for file in list((project.data / "images").iterdir()):
        file.rename(file.with_stem(f"{file.stem}x2"))
        target = Image.open(project.data / "targets" / file.name)
        target.crop((0, 0, target.width + 1, target.height)).convert("RGBA").save(target.filename)
    assert project.scores() == pytest.approx(example.reported)
    assert "Targets were cut" in project.notes
    Image.new("RGB", (40, 32)).save(project.data / "targets/003.png")
    project.refuses("003.png is 40 x 32, and the model's answer for 003x2.png is 80 x 64")
