"""Where each stage reads and writes. `dvc.yaml` names the same paths."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trtforge.config import settings
from trtforge.errors import explained

PARAMS = Path("params.yaml")
LOCK = Path("dvc.lock")
MODELS = Path("models")
REPORTS = Path("reports")
STALE = REPORTS / "stale"
KEYS = MODELS / "keys"
SCRATCH = MODELS / ".scratch"
PACKAGE = MODELS / "package"
# results.json is last, because its presence says that the others are whole.
REPORT_FILES = (
    "report.html", "report.md", "results.csv", "metrics.json", "junit.xml", "results.json",
)  # fmt: skip

# Each stage's settings, and which parts of a cell they vary with.
STAGES: dict[str, tuple[type[BaseModel], tuple[str, ...]]] = {
    "export": (settings.ExportSettings, ("model",)),
    "check": (settings.Target, ("model",)),
    "dataset": (settings.DatasetSettings, ("model",)),
    "prepare": (settings.GraphSettings, ("model",)),
    "reference": (settings.GraphSettings, ("model",)),
    "baseline": (settings.BaselineSettings, ("model",)),
    "support": (settings.SupportSettings, ("precision",)),
    "lower": (settings.LowerSettings, ("model", "precision")),
    "build": (settings.BuildStageSettings, ("model", "precision")),
    "validate": (settings.ValidateSettings, ("model", "precision")),
    "benchmark": (settings.BenchmarkSettings, ()),
    "report": (settings.ReportSettings, ()),
    "gate": (settings.GateSettings, ()),
    "package": (settings.PackageSettings, ()),
}


@dataclass(frozen=True)
class Cell:
    """A model, a precision and a batch size, of which a stage has those that it needs."""

    model: str = ""
    precision: str = ""
    batch: int = 0

    def key(self, stage: str) -> Path:
        return KEYS / f"{'-'.join([stage, *(getattr(self, p) for p in STAGES[stage][1])])}.json"

    def settings(self, stage: str) -> Any:
        """Read from the stage's cache key, so that it cannot use what the key does not cover."""
        with explained(
            f"cannot read {self.key(stage)}.", "Run `dvc repro` in the project's folder."
        ):
            return STAGES[stage][0].model_validate(
                json.loads(self.key(stage).read_bytes())["settings"]
            )

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Path]:
        """An empty folder that takes the place of `folder` only once it is whole."""
        partial = scratch() / "out"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        yield partial
        if folder == REPORTS:
            shutil.rmtree(PACKAGE, ignore_errors=True)  # It was made from the last report.
            folder.mkdir(exist_ok=True)
            for name in REPORT_FILES:
                shutil.move(partial / name, folder / name)
                (STALE / name).unlink(missing_ok=True)
            partial.rmdir()
            with suppress(OSError):  # It is not there, or holds something of the user's.
                STALE.rmdir()
        else:
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(partial, folder)

    @property
    def export(self) -> Path:
        return MODELS / "export" / self.model

    @property
    def check(self) -> Path:
        return MODELS / "check" / self.model

    @property
    def dataset(self) -> Path:
        return MODELS / "dataset" / self.model

    @property
    def calibration(self) -> Path:
        return self.dataset / "calibration"

    @property
    def evaluation(self) -> Path:
        return self.dataset / "evaluation"

    @property
    def prepared(self) -> Path:
        return MODELS / "prepared" / self.model

    @property
    def reference(self) -> Path:
        return MODELS / "reference" / self.model

    @property
    def support(self) -> Path:
        return MODELS / "support" / self.precision

    @property
    def lowered(self) -> Path:
        return MODELS / "lowered" / self.model / self.precision

    @property
    def engine(self) -> Path:
        return MODELS / "engines" / self._path

    @property
    def validation(self) -> Path:
        return MODELS / "results/validation" / self._path

    @property
    def timing(self) -> Path:
        return MODELS / "results/timing" / self._path

    @property
    def baseline(self) -> Path:
        return MODELS / "results/baseline" / self.model / str(self.batch)

    @property
    def reports(self) -> Path:
        return REPORTS

    @property
    def history(self) -> Path:
        return REPORTS / "history.csv"

    @property
    def gate(self) -> Path:
        return MODELS / "gate"

    @property
    def package(self) -> Path:
        return PACKAGE

    @property
    def _path(self) -> Path:
        return Path(self.model, self.precision, str(self.batch))


def scratch() -> Path:
    """This process's own folder, on the same disk as the artifacts."""
    folder = SCRATCH.resolve() / str(os.getpid())
    folder.mkdir(parents=True, exist_ok=True)
    return folder
