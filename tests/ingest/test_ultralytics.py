"""Ultralytics' models from `source` and `data` alone. Ultralytics itself is the oracle."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from planting import assert_parts_at, parity, plant
from task_projects import TaskProject
from tiny_objects import LICENSE, instances
from tiny_tasks import write_pictures

from trtforge import Predictor, TrtforgeError
from trtforge.ingest.sources import find_source, yolo
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.ingest.sources.yolo.user_copy import ENVIRONMENT
from trtforge.tasks.instances import masks, run_lengths

pytestmark = pytest.mark.slow
BUNDLE = "models/package/bundles/net_batch_2"
PARTS = {"instances": "mask", "poses": "keypoints", "rotated": "corners"}
NETWORK = """
nc: 3
kpt_shape: [2, 3]
end2end: {end2end}
backbone: [[-1, 1, Conv, [8, 5, 4]], [-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [24, 3, 2]]]
head: [[{inputs}, 1, {head}]]
"""
HEADS = {
    "detect": "Detect, [nc]", "segment": "Segment, [nc, 4, 8]", "pose": "Pose, [nc, kpt_shape]",
    "obb": "OBB, [nc, 1]", "classify": "Classify, [nc]",
}  # fmt: skip


@pytest.fixture(autouse=True, scope="module")
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        config = {"YOLO_CONFIG_DIR": str(tmp_path_factory.mktemp("config"))}
        for key, value in (ENVIRONMENT | config).items():
            patch.setenv(key, value)
        yield


@pytest.fixture(scope="module", params=PARTS)
def example(request, tmp_path_factory):
    project = TaskProject.example(request.param, tmp_path_factory.mktemp(request.param))
    project.part = PARTS[request.param]
    return project


def test_an_export_reaches_a_bundle_that_has_its_licence_and_its_answers(example):
    data, bundle = example.read("dataset/net/dataset.json"), example.folder / BUNDLE
    assert (data["evaluation_samples"], data["calibration_samples"]) == (12, 8)
    assert min(example.reported.values()) > 0.25
    compared = example.results()["models"]["net"]["parity"]
    assert compared["library"].startswith("ultralytics") and compared["answers"] > 12
    assert (bundle / "MODEL_LICENSE.txt").read_text().strip() == LICENSE
    assert json.loads((bundle / "bundle.json").read_text())["license"] == LICENSE
    with Predictor.load(bundle, device="cpu") as predictor:
        (answer,) = predictor([file := example.data / "images/val/000.png"])
    assert example.part in answer[0]
    drawn = example._validator().task.draw(Image.open(file), answer)
    assert drawn.tobytes() != Image.open(file).tobytes()


@pytest.mark.gpu
def test_it_passes_at_fp16_on_an_engine(example):
    row = example.rows()["fp16", 2]
    assert (row["status"], row["validated_on"]) == ("passed", "engine")


def in_the_corner(window, frame):
    return run_lengths.encode(window.pixels, (0, 0), frame.image)


def test_a_misread_part_differs_from_ultralytics(example, tmp_path, monkeypatch):
    project = example.copy(tmp_path)
    if example.part == "mask":
        monkeypatch.setattr(masks.Window, "run_lengths", in_the_corner)
    elif example.part == "keypoints":
        plant(project, "metadata", keypoint_logits=True)
    else:
        monkeypatch.setattr("trtforge.tasks.oriented.SIGNS", np.array([[1, 0], [0, 1]] * 2))
    assert_parts_at(project, f"the {example.part.removesuffix('s')}s")


def checkpoint(folder, task, end2end=False):
    """A seeded network of three convolutions, which is sure of a few objects in each picture."""
    import torch
    from ultralytics import YOLO

    inputs = -1 if task == "classify" else [1, 2]
    text = NETWORK.format(end2end=end2end, inputs=inputs, head=HEADS[task])
    (folder / "net.yaml").write_text(text)
    torch.manual_seed(0)
    network = YOLO(folder / "net.yaml", task).model.train()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    for name, weight in network.named_parameters():
        if "cv3" in name and name.endswith(".2.bias"):
            weight.data.fill_(-1.8)
        if "cv2" in name and name.endswith(".2.bias"):
            weight.data = -(torch.arange(len(weight)) % 16).float() / 2
    files = write_pictures(folder / "images", 9)
    pixels = np.stack([Image.open(file).resize((64, 64)) for file in files])
    network(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    saved = {"model": network.eval(), "train_args": {"imgsz": 64, "task": task}}
    torch.save(saved, folder / "best.pt")
    return folder / "best.pt"


def refuse_download(*arguments, **options):
    pytest.fail("Ultralytics tried to download a model.")


def compared(project, source, **keys):
    """Under a name that Ultralytics would change, and then try to download."""
    source = shutil.copy(source, project.folder / f"data/Ada's yolov5n{Path(source).suffix}")
    project.model(source=str(source), data="data/images", **keys).until("prepare")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("get_github_assets", "safe_download"):
            patch.setattr(f"ultralytics.utils.downloads.{name}", refuse_download)
        found = parity(project)
    assert (found.fault, found.unchecked, found.answers > 8) == (None, None, True), found.shown
    return ExportInfo.load(project.folder / "models/export/net")


def test_a_checkpoint_is_exported_in_a_copy_and_answers_as_it_does(project):
    file = checkpoint(project.folder / "data", "segment")
    info = compared(project, file)
    assert (info.task, info.license[:8]) == ("instance-segmentation", "AGPL-3.0")
    assert not [*project.folder.glob("data/*yolov5n.onnx")]
    with pytest.raises(TrtforgeError, match="multiple of the stride"):
        project.model(shapes={"height": 70}).until("export")


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("detect", {"dynamic": True, "nms": True, "batch": 2, "conf": 0.2, "iou": 0.45}),
        ("pose", {"nms": False}),
        ("obb", {"nms": True, "agnostic_nms": True}),
    ],
)
def test_each_form_of_export_answers_as_it_does(project, task, options):
    from ultralytics import YOLO

    file = checkpoint(project.folder / "data", task, end2end=not options["nms"])
    source = YOLO(file).export(format="onnx", simplify=False, **options)
    info = compared(project, source)
    assert info.postprocess["layout"] == ("yolov8" if options["nms"] else "rows")
    assert info.postprocess.get("max_iou") == (options.get("iou", 0.7) if options["nms"] else None)
    assert project.read("prepared/net/prepared.json")["interface"]["only_batch"] is None


def test_a_classifiers_folder_of_splits_is_scored_on_val(project):
    data = project.folder / "data"
    file = checkpoint(data, "classify")
    for split in ("train", "val"):
        for number in range(3):
            shutil.copytree(data / "images", data / f"set/{split}/{number}")
    project.model(source=str(file), data="data/set").until("prepare")
    assert (parity(project).fault, parity(project).answers > 8) == (None, True)
    read = project.read("dataset/net/dataset.json")
    assert (read["task"], read["evaluation_samples"]) == ("classification", 27)


def test_without_ultralytics_an_export_works_and_says_so(project, monkeypatch):
    file = checkpoint(project.folder / "data", "detect")
    monkeypatch.setattr(yolo, "find_spec", lambda name: None)
    with pytest.raises(TrtforgeError, match=r"pip install ultralytics.*yolo export"):
        project.model(source=str(file), data="data/images").stage("probe")
    project.model(**instances(project.folder / "data/own")).until("prepare")
    assert parity(project).unchecked == "Ultralytics is not installed."


def test_a_checkpoint_that_holds_code_is_not_run(project):
    import torch

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(project.folder / "ran"),)

    file = checkpoint(project.folder / "data", "detect")
    torch.save(torch.load(file, weights_only=False) | {"note": Code()}, file)
    with pytest.raises(TrtforgeError, match=r"cannot load .* safely"):
        project.model(source=str(file), data="data/images").until("export")
    assert not (project.folder / "ran").exists()


def test_a_task_that_the_file_contradicts_is_refused(project):
    project.model(**instances(project.folder / "data"), task="pose")
    with pytest.raises(TrtforgeError, match=r"gives masks.*\n.*task: instance-segmentation"):
        project.until("dataset")
    onnx.helper.set_model_props(model := onnx.load(project.folder / "data/best.onnx"), {})
    onnx.save(model, file := project.folder / "data/plain.onnx")
    assert find_source(str(file)).library is None
