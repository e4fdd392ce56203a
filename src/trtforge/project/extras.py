"""The optional libraries that a project needs, and the extras of trtforge that install them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trtforge import tasks
from trtforge.core.errors import TrtforgeError, listed
from trtforge.ingest.datasets.kinds import PHOTOS, PHOTOS_LIBRARY
from trtforge.ingest.sources import SOURCES, find_source
from trtforge.project.params.schema import Model, Params
from trtforge.project.versions import versions


class Requirement(NamedTuple):
    """The libraries that one setting needs, by the names that pip knows, and their extra."""

    setting: str
    libraries: Sequence[str]
    extra: str | None

    @property
    def missing(self) -> list[str]:
        """The libraries that are not installed."""
        return [name for name in self.libraries if not versions([name])]


TOKENIZER = Requirement("`tokenizer`", ("huggingface-hub", "tokenizers", "transformers"), "text")
SAMPLE_PHOTOS = Requirement(PHOTOS, (PHOTOS_LIBRARY,), "photos")
PARQUET = Requirement("a Parquet file", ("pyarrow",), "parquet")


def check_installed(params: Params) -> None:
    """Name every library that the models need and this Python lacks, with one command for all."""
    lines, wanted = [], []
    for name, model in params.models.items():
        for each in (each for each in _requirements(model) if each.missing):
            lines.append(f"models.{name}: {each.setting} needs {listed(each.missing)}.")
            wanted += [f"'trtforge[{each.extra}]'"] if each.extra else each.missing
    if lines:
        command = f"Run: pip install {' '.join(dict.fromkeys(wanted))}"
        raise TrtforgeError("some libraries are not installed.", *lines, command)


def installed_extras() -> dict[str, bool]:
    """Whether each extra has all of its libraries here."""
    parts: list[Any] = [*map(SOURCES.load, SOURCES), *map(tasks.TASKS.load, tasks.TASKS)]
    known = [Requirement("", part.libraries, part.extra) for part in parts]
    known += [TOKENIZER, SAMPLE_PHOTOS, PARQUET]
    lacking = {each.extra for each in known if each.missing}
    return {each.extra: each.extra not in lacking for each in known if each.extra}


def _requirements(model: Model) -> Iterator[Requirement]:
    source = find_source(model.source)
    libraries = [*source.libraries]
    if model.task:
        task = tasks.task_class(model.task)
        yield Requirement(f"the task {model.task}", task.libraries, task.extra)
    else:
        # Only the export tells the task, so the source's extra installs what any of them needs.
        libraries += [each for name in source.tasks for each in tasks.task_class(name).libraries]
    yield Requirement(f"the source {model.source}", sorted({*libraries}), source.extra)
    if model.tokenizer:
        yield TOKENIZER
    if PHOTOS in (model.data, model.calibration_data):
        yield SAMPLE_PHOTOS
    files = filter(None, (model.data, model.calibration_data, model.labels))
    if any(name.lower().endswith(".parquet") for name in files):
        yield PARQUET
