"""`Cell`: what a stage script is given."""

import importlib
import inspect
import json
import shutil
import typing
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError, explained
from trtforge.project.declared import PIPELINE, engines, models, release
from trtforge.project.layout import HISTORY, PACKAGE, REPORT_FILES, REPORTS, STALE, scratch
from trtforge.project.stage import Part, Place, Stage

# The names by which the first release's scripts ask for folders.
FOLDERS: dict[str, Stage | Part] = {
    "export": models.EXPORT, "check": models.CHECK, "dataset": models.DATASET,
    "calibration": models.CALIBRATION, "evaluation": models.EVALUATION,
    "prepared": models.PREPARE, "reference": models.REFERENCE, "support": engines.SUPPORT,
    "lowered": engines.LOWER, "engine": engines.BUILD, "validation": engines.VALIDATE,
    "timing": engines.BENCHMARK, "baseline": engines.BASELINE, "reports": release.REPORT,
    "gate": release.GATE, "package": release.BUNDLE,
}  # fmt: skip


class Cell(Place):
    """A model, a precision and a batch size, of which a stage has those that it needs."""

    history = HISTORY

    def __getattr__(self, name: str) -> Path:
        if name not in FOLDERS:
            raise AttributeError(name)
        return FOLDERS[name].path(self)

    def run(self, stage: str) -> None:
        """Do one stage for this cell: call its function, and put its output in place."""
        declared = PIPELINE[stage]
        if self.is_idle(stage):
            with self.writing(declared.path(self)) as out:
                (out / "idle").write_text("This cell has no use for this stage.\n")
            return
        settings, work = self.settings(stage), importlib.import_module(declared.module).run
        asked = inspect.signature(work).parameters
        arguments: dict[str, Any] = {a: getattr(self, a) for a in declared.over if a in asked}
        arguments |= {name: read.path(self) for name, read in declared.reads.items()}
        arguments |= declared.arguments(settings)
        with self.writing(declared.path(self)) as out:
            work(settings, **arguments, out=out)

    def key(self, stage: str) -> Path:
        """The file that holds a stage's cache key."""
        return PIPELINE[stage].key_file(self)

    def is_idle(self, stage: str) -> bool:
        """Whether this cell has no use for the stage, as fp16 has none for a search."""
        return "idle" in self._read_key(stage)

    def settings(self, stage: str) -> Any:
        """Read from the stage's cache key, so that it cannot use what the key does not cover.

        A field named `fingerprint` gets a checksum under which the stage may keep work.
        """
        from trtforge.project.shared_work import fingerprint

        key, kind = self._read_key(stage), _settings_class(stage)
        own = {"fingerprint": fingerprint(key)} if "fingerprint" in kind.model_fields else {}
        with explained(
            f"{self.key(stage)} is from another version of trtforge.", "Run `dvc repro`."
        ):
            return kind.model_validate(key["settings"] | own)

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Path]:
        """An empty folder that takes the place of `folder` only once it is whole.

        A stage's output is refused if one of the stage's inputs changes meanwhile.
        """
        partial = scratch() / "out"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        with self._guard(folder, partial):
            yield partial
        put_in_place(partial, folder)

    def blamed(self, error: TrtforgeError) -> TrtforgeError:
        """The error, saying which model it is about."""
        return error.about(f'model "{self.model}"') if self.model else error

    def _guard(self, folder: Path, out: Path) -> AbstractContextManager[None]:
        stage = next((name for name, each in PIPELINE.items() if each.path(self) == folder), None)
        if stage is None or self.is_idle(stage):
            return nullcontext()
        from trtforge.project.guard import guarded

        keeps_work = "fingerprint" in _settings_class(stage).model_fields
        return guarded(self._read_key(stage), self.key(stage), out, keeps_work)

    def _read_key(self, stage: str) -> dict[str, Any]:
        way_out = "Run `dvc repro` in the project's folder."
        with explained(f"cannot read {self.key(stage)}.", way_out):
            return json.loads(self.key(stage).read_bytes())


def _settings_class(stage: str) -> Any:
    work = importlib.import_module(PIPELINE[stage].module).run
    return next(iter(typing.get_type_hints(work).values()))


def put_in_place(whole: Path, folder: Path) -> None:
    """Make a finished folder a stage's output."""
    if folder != REPORTS:
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(whole, folder)
        return
    shutil.rmtree(PACKAGE, ignore_errors=True)  # It was made from the last report.
    folder.mkdir(exist_ok=True)
    for name in REPORT_FILES:
        shutil.move(whole / name, folder / name)
        (STALE / name).unlink(missing_ok=True)
    whole.rmdir()
    with suppress(OSError):  # It is not there, or holds something of the user's.
        STALE.rmdir()
