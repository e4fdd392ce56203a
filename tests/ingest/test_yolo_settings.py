"""The other ways in which people name an Ultralytics model's data and its task."""

import numpy as np
import pytest
from task_projects import TaskProject
from tiny_objects import Read, instances

VAL, LABELS = "data/images/val", "data/labels/val"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    project = TaskProject(tmp_path_factory.mktemp("yolo"), batch_sizes=[2])
    return project.model(**instances(project.data)).until("check")


@pytest.fixture
def project(exported, tmp_path):
    return exported.copy(tmp_path)


@pytest.mark.parametrize(
    ("keys", "labelled", "note"),
    [
        ({"data": VAL, "labels": LABELS}, True, ""),
        ({"data": VAL}, False, f"The labels in {LABELS} were not used."),
        ({"data": "data"}, True, "For only its `val`, set `data: data/data.yaml`."),
    ],
)
def test_a_folder_of_the_data_set_may_stand_for_its_data_yaml(project, keys, labelled, note):
    project.model(**keys).until("dataset", "dataset")
    assert project.read("dataset/net/dataset.json")["labelled"] == labelled
    assert note in project.notes and ("were not used" in project.notes) != labelled


def test_a_data_yaml_under_labels_is_sent_to_data(project):
    project.refuses("Give it as `data`", data=VAL, labels="data/data.yaml")


@pytest.mark.parametrize("task", ["segmentation", "image-to-image"])
def test_prototypes_are_not_served_as_classes_or_as_an_image(project, task):
    project.refuses("set `task: instance-segmentation`", task=task)


def test_a_folder_of_labels_asks_for_a_task_that_reads_one(project):
    project.refuses("set `task` to image-to-image", task="classification", data=VAL, labels=LABELS)


def test_a_box_past_the_edge_is_served_cut_and_scored_whole_as_val_does(project, tmp_path):
    assert project.read("export/net/export.json")["metadata"]["scores_uncut_boxes"]
    head = np.zeros((6, 16))
    head[:, 0] = 8, 32, 32, 16, 0.9, 1  # A quarter of it lies to the left of the image.
    polygon = "0 0 0.375 0.375 0.375 0.375 0.625 0 0.625"
    outputs = {"out": head, "protos": np.ones((1, 16, 16))}
    read = Read("instance-segmentation", tmp_path, outputs, polygon, layout="yolov8")
    served = read.answer
    assert read.scores["map"] == pytest.approx(1)
    read.task.metadata.scores_uncut_boxes = True
    assert read.scores["map"] == pytest.approx(0.6)  # An IoU of 0.75 meets six of ten thresholds.
    assert read.answer == served and served[0]["box"] == [0, 48, 48, 80]
    found = read.task.decode([read.outputs], [read.about])
    assert read.task.label_fields(found.scored[0], found)["mask"] == served[0]["mask"]
