"""The call itself. It makes `out` a project that has no git or DVC, and runs that."""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError
from trtforge.core.isolation import CALLER
from trtforge.core.logs import LEVEL, log
from trtforge.project.api.folder import sole_use, write_project
from trtforge.project.api.kept import keep_result
from trtforge.project.layout import PACKAGE, PARAMS, REPORTS
from trtforge.project.params.load import load_params
from trtforge.report.gate import failures
from trtforge.report.results import Results


@dataclass(frozen=True)
class Result:
    """What one call of `optimize` found. Later calls do not change it."""

    folder: Path
    """Its own, inside `out`. Paths inside `rows` start from here."""
    rows: list[dict[str, Any]]
    """As in `results.json`."""
    problems: list[str]
    """Why the gate is closed. Empty if every batch size has an engine to ship."""

    @property
    def report(self) -> Path:
        """The page to open in a browser."""
        return self._existing(REPORTS / "report.html")

    def bundle(self, batch: int) -> Path:
        """The engine to ship at a batch size, as a folder that `trtforge.Engine.load` takes."""
        if self.problems:
            raise TrtforgeError("the gate is closed.", *self.problems)
        if batch not in (sizes := sorted({row["batch"] for row in self.rows})):
            raise TrtforgeError(
                f"no engine was built for batch size {batch}.", f"There are {sizes}."
            )
        folder = self.folder / PACKAGE / "bundles" / f"{self.rows[0]['model']}_batch_{batch}"
        if not folder.is_dir():
            raise TrtforgeError(self._existing(PACKAGE / "contents.txt").read_text("utf-8").strip())
        return folder

    def _existing(self, path: Path) -> Path:
        if not (self.folder / path).exists():
            raise TrtforgeError(
                f"this result's files have been deleted from {self.folder}.", "Call optimize again."
            )
        return self.folder / path


def optimize(
    model: Any,
    data: Any,
    *,
    precisions: Sequence[str] = ("fp32", "fp16"),
    batch_sizes: Sequence[int] = (1,),
    out: str | os.PathLike[str] = "build",
    jobs: int | None = None,
    quiet: bool = False,
    **params: Any,
) -> Result:
    """Build, validate and time a model's engines. A second call with the same `out` reuses work.

    `model` is a `source` as in `params.yaml`, or a PyTorch module. `data` is a `data` value, or
    arrays, or an iterable of samples or batches. `params` are any other keys of a model or of the
    project, such as `shapes` or `gate`. A cell that fails is a row of the result, not an error.
    """
    folder = Path(out).expanduser().resolve()
    lists = {"precisions": precisions, "batch_sizes": batch_sizes}
    with sole_use(folder):
        write_project(folder, model, data, params | lists)
        return _result(folder, *_run(folder, jobs, quiet))


def _result(folder: Path, code: int, error: str) -> Result:
    # A run that stopped early has moved the last report away, and only a closed gate leaves one.
    file = folder / REPORTS / Results.FILE
    gate = load_params(folder / PARAMS).gate
    problems = failures(Results.load(file), gate) if file.exists() else []
    if code and not (problems and error.startswith("the gate is closed")):
        raise TrtforgeError(error or f"the pipeline was ended from outside (status {code}).")
    if problems:
        log.warning("\n".join(["the gate is closed.", *problems]))
    return Result(keep_result(folder), json.loads(file.read_bytes())["results"], problems)


def _run(folder: Path, jobs: int | None, quiet: bool) -> tuple[int, str]:
    """In a new interpreter, which neither imports the caller's script nor needs its event loop."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "trtforge",
        "run",
        *(["--jobs", str(jobs)] if jobs else []),
    ]
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
    environment = os.environ | {"PYTHONPATH": path, LEVEL: "WARNING" if quiet else "INFO"}
    environment[CALLER] = str(os.getpid())
    error: list[str] = []
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                if error or line.startswith("error: "):
                    error.append(line)
                else:
                    _show(line.rstrip("\n"))
        except BaseException:
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
    return process.returncode, "".join(error).removeprefix("error: ").strip()


def _show(line: str) -> None:
    """Through the caller's logging if it is set up, since minutes of silence look like a hang."""
    is_warning = line.startswith("warning: ")
    if log.hasHandlers():
        log.log(logging.WARNING if is_warning else logging.INFO, line.removeprefix("warning: "))
    else:
        print(line, file=sys.stderr, flush=True)
