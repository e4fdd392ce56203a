"""A YOLO data set's `data.yaml`, as its tools write it."""

import contextlib
from pathlib import Path

import pytest

from trtforge import TrtforgeError
from trtforge.tasks.readers.yolo_dataset import YoloDataset, class_names, label_file

VAL = [Path(f"set/valid/images/{name}") for name in ("a.jpg", "more/b.1.PNG")]
TRAIN = [Path(f"set/train/images/{number}.jpg") for number in range(9)]


@pytest.fixture
def dataset(tmp_path):
    def written(text):
        Path("set/data.yaml").write_text(text)
        return YoloDataset("set/data.yaml")

    with contextlib.chdir(tmp_path):
        for file in (*VAL, *TRAIN, *map(label_file, VAL)):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        Path("set/val.txt").write_text("./valid/images/a.jpg\r\n\r\nvalid/images/more/b.1.PNG")
        yield written


@pytest.mark.parametrize(
    "text",
    [
        "val: valid/images",
        "val: ../valid/images",
        "validation: valid\\images",
        "path: set\nval: [valid/images, valid/images/more]",
        "path: .\nval: val.txt",
        "path: /content/drive/set\nval: valid/images\ndownload: raise SystemExit",
    ],
)
def test_each_way_to_name_a_split_gives_its_images(dataset, text):
    assert dataset(text).evaluation == VAL


def test_the_last_images_in_a_path_becomes_labels():
    assert label_file(Path("images/x/images/v/a.1.jpg")) == Path("images/x/labels/v/a.1.txt")


def test_only_what_calibrates_is_read_of_train(dataset):
    found = dataset("train: [train/images, valid/images]\nval: valid/images")
    chosen = found.calibration(4, 0)
    assert len(chosen) == 4 and {*chosen} < {*TRAIN} and chosen != found.calibration(4, 1)
    folders = [Path("set/valid/images"), Path("set/valid/labels")]
    assert found.files(4, 0) == [found.file, *folders, *chosen]
    assert dataset("train: elsewhere\nval: valid/images").calibration(4, 0) == []


def test_names_stay_as_they_are_written(dataset):
    found = dataset("val: x\nnc: 3\nnames: {0: no, 2: 007, 1: 1e3}")
    assert class_names(found.keys, found.file) == {0: "no", 1: "1e3", 2: "007"}
    with pytest.raises(TrtforgeError, match="`nc` is 3, and there are 1 names"):
        class_names(found.keys | {"names": ["cat"]}, found.file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: train/images", "has no `val`"),
        ("- a list", "holds no keys"),
        ("val: gone\ndownload: https://example.com/a.zip", "not at .*set/gone.*\n.*never runs"),
        ("val: valid/labels", "holds no images"),
        ("val: data.yaml", "line 1: there is no image"),
    ],
)
def test_a_file_that_names_no_images_is_refused(dataset, text, message):
    with pytest.raises(TrtforgeError, match=message):
        _ = dataset(text).evaluation
