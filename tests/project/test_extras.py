"""A missing library is named before any work starts, with an extra that really installs it."""

import tomllib

import pytest
from graphs import mlp, normal
from packaging.requirements import Requirement
from projects import ROOT

from trtforge import TrtforgeError, tasks
from trtforge.ingest.sources import SOURCES
from trtforge.project import extras
from trtforge.project.keys import LIBRARY
from trtforge.project.libraries import imported_libraries

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def installs(extra=None):
    """The libraries that pyproject.toml names for a plain install with this extra."""
    lines = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"].get(extra, [])]
    names = set()
    for each in map(Requirement, lines):
        names.update(*(map(installs, each.extras) if each.name == "trtforge" else [[each.name]]))
    return names


@pytest.fixture
def without(monkeypatch):
    def hide(*hidden):
        monkeypatch.setattr(
            extras, "versions", lambda names: dict.fromkeys({*names} - {*hidden}, 1)
        )

    return hide


def test_each_extra_installs_what_names_it():
    parts = [*map(SOURCES.load, SOURCES), *map(tasks.TASKS.load, tasks.TASKS)]
    for part in (*parts, extras.TOKENIZER, extras.SAMPLE_PHOTOS, extras.PARQUET):
        assert {*part.libraries} <= installs(part.extra) <= installs("all"), part
    for source in (SOURCES.load(name)("") for name in SOURCES):
        for task in map(tasks.task_class, source.tasks):
            assert {*task.libraries} <= installs(source.extra), (source, task)
    assert {*extras.SAMPLE_PHOTOS.libraries} <= installs("timm")  # The default project.


def test_every_library_that_the_source_imports_is_declared():
    imported = {name.lower() for name in imported_libraries(LIBRARY.rglob("*.py"))}
    own_copy = {name for name in imported if name.startswith("ultralytics")}  # It is the user's.
    assert imported - own_copy - installs("all") == {"protobuf", "pydantic-core"}  # Of two others.
    assert not any("ultralytics" in name for name in installs("all"))


@pytest.mark.parametrize(
    ("keys", "library", "extra"),
    [
        ({"source": "timm:resnet18"}, "timm", "timm"),
        ({"source": "own:make"}, "torch", "torch"),
        ({"source": "hf:org/name"}, "torchvision", "hf"),
        ({"source": "hf:org/name"}, "jiwer", "hf"),
        ({"task": "detection"}, "faster-coco-eval", "detection"),
        ({"task": "speech-recognition"}, "soxr", "audio"),
        ({"tokenizer": "hf:org/name"}, "transformers", "text"),
        ({"calibration_data": "sample:photos"}, "scikit-image", "photos"),
        ({"data": "data/rows.parquet"}, "pyarrow", "parquet"),
    ],
)
def test_the_probe_names_a_missing_library_and_its_extra(project, without, keys, library, extra):
    without(library)
    with pytest.raises(TrtforgeError, match=rf'needs "{library}"\.\n.*\'trtforge\[{extra}\]\'$'):
        project.give(mlp(), x=normal(8, 16)).model(**keys).stage("probe")
    assert [name for name, has in extras.installed_extras().items() if not has]


def test_a_named_task_spares_the_libraries_of_the_others(project, without):
    without("jiwer", "faster-coco-eval")
    (project.folder / "data/hub").mkdir()
    (project.folder / "data/hub/config.json").touch()
    project.give(x=normal(8, 16)).model(source="hf:data/hub", task="embedding").stage("probe")
