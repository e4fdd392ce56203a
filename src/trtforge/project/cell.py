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
from trtforge.project.declared import PIPELINE, engines, libraries, models
from trtforge.project.layout import PACKAGE, REPORT_FILES, REPORTS, STALE, scratch
from trtforge.project.stage import Part, Place, Stage

# The attributes of a cell that are folders.
FOLDERS: dict[str, Stage | Part] = {
    "export": models.EXPORT, "dataset": models.DATASET, "calibration": models.CALIBRATION,
    "evaluation": models.EVALUATION, "prepared": models.PREPARE, "reference": models.REFERENCE,
    "support": engines.SUPPORT, "lowered": engines.LOWER, "engine": engines.BUILD,
    "validation": engines.VALIDATE, "timing": engines.BENCHMARK, "baseline": engines.BASELINE,
    "parity": libraries.PARITY, "library": libraries.LIBRARY,
}  # fmt: skip


class Cell(Place):
    """One model at one precision and one batch size. A stage script's `main` is given one.

    A stage that does not run for each precision or batch size gets a cell without them. Paths start
    from the project's folder, which must be the working directory.

    The attributes `export`, `dataset`, `calibration`, `evaluation`, `prepared`, `reference`,
    `support`, `lowered`, `engine`, `validation`, `timing`, `baseline`, `parity` and `library`
    are the folders that the stages write for this cell.

    Args:
        model: The model's name in `params.yaml`.
        precision: The precision, spelled as in `params.yaml`.
        batch: The batch size.
    """

    def __getattr__(self, name: str) -> Path:
        if name not in FOLDERS:
            raise AttributeError(name)
        return FOLDERS[name].path(self)

    def run(self, stage: str) -> None:
        """Run one stage for this cell, and put its output in place.

        Args:
            stage: The stage's name in `dvc.yaml`, such as `"build"`.

        Raises:
            TrtforgeError: The stage failed, or one of its inputs changed while it ran.
        """
        declared = PIPELINE[stage]
        if self.is_idle(stage):
            with self.writing(declared.path(self)) as out:
                for folder in (out, *(out / name for name in _parts_of(declared))):
                    folder.mkdir(exist_ok=True)
                    (folder / "idle").write_text("This cell has no use for this stage.\n")
            return
        settings, work = self.settings(stage), self._work(stage)
        asked = inspect.signature(work).parameters
        arguments: dict[str, Any] = {a: getattr(self, a) for a in declared.over if a in asked}
        arguments |= {name: read.path(self) for name, read in declared.reads.items()}
        arguments |= declared.arguments(settings)
        arguments = {name: value for name, value in arguments.items() if name in asked}
        with self.writing(declared.path(self)) as out:
            work(settings, **arguments, out=out)

    def key(self, stage: str) -> Path:
        """Return the path of the file that holds the cache key of the stage with this name."""
        return PIPELINE[stage].key_file(self)

    def is_idle(self, stage: str) -> bool:
        """Return whether the named stage has nothing to do here, as `search` has not at fp16."""
        return "idle" in self._read_key(stage)

    def settings(self, stage: str) -> Any:
        """Read a stage's settings from its cache key, so that it cannot use any that the key lacks.

        Args:
            stage: The name of a stage that is not idle for this cell.

        Returns:
            The settings, as the type that the stage's function takes. A field named `fingerprint`
            gets a checksum under which the stage may keep work in the user's cache.

        Raises:
            TrtforgeError: The probe has not written the key, or another version of trtforge did.
        """
        from trtforge.project.shared_work import fingerprint

        key, kind = self._read_key(stage), self._settings_class(stage)
        own = {"fingerprint": fingerprint(key)} if "fingerprint" in kind.model_fields else {}
        with explained(
            f"{self.key(stage)} is from another version of trtforge.", "Run `dvc repro`."
        ):
            return kind.model_validate(key["settings"] | own)

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Path]:
        """Open a context in which to write an output that appears whole or not at all.

        Args:
            folder: The output's final place. Whatever is there is replaced.

        Yields:
            An empty folder, which is moved to `folder` if the context ends with no error.

        Raises:
            TrtforgeError: `folder` is a stage's output, and an input of the stage has changed.
        """
        partial = scratch() / "out"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        with self._guard(folder, partial):
            yield partial
        put_in_place(partial, folder)

    def blamed(self, error: TrtforgeError) -> TrtforgeError:
        """Return the error with the name of this cell's model in front, if the cell has one."""
        return error.about(f'model "{self.model}"') if self.model else error

    def _guard(self, folder: Path, out: Path) -> AbstractContextManager[None]:
        stage = next((name for name, each in PIPELINE.items() if each.path(self) == folder), None)
        if stage is None or self.is_idle(stage):
            return nullcontext()
        from trtforge.project.guard import guarded

        keeps_work = "fingerprint" in self._settings_class(stage).model_fields
        return guarded(self._read_key(stage), self.key(stage), out, keeps_work)

    def _read_key(self, stage: str) -> dict[str, Any]:
        way_out = "Run `dvc repro` in the project's folder."
        with explained(f"cannot read {self.key(stage)}.", way_out):
            return json.loads(self.key(stage).read_bytes())

    def _work(self, stage: str) -> Any:
        module = self._read_key(stage).get("module") or PIPELINE[stage].module
        return importlib.import_module(module).run

    def _settings_class(self, stage: str) -> Any:
        return next(iter(typing.get_type_hints(self._work(stage)).values()))


def _parts_of(stage: Stage) -> set[str]:
    """The folders inside its output that other stages depend on."""
    reads = (read for each in PIPELINE.values() for read in each.reads.values())
    return {read.name for read in reads if isinstance(read, Part) and read.stage is stage}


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
