"""The call itself. It makes `out` a project that has no git or DVC, and runs that."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtforge.core.errors import GateClosedError, TrtforgeError
from trtforge.core.logs import log
from trtforge.project.api.child import run_pipeline
from trtforge.project.api.folder import sole_use, write_project
from trtforge.project.api.kept import keep_result
from trtforge.project.layout import PACKAGE, REPORTS
from trtforge.report.results import Results


@dataclass(frozen=True)
class Result:
    """What one call of `optimize` found. Later calls do not change it.

    Attributes:
        folder: This result's own folder inside `out`, with its report, engines and bundles.
        rows: One dict for each precision and batch size, as in `results.json`. The paths in a row
            start from `folder`.
        problems: The reasons why the gate is closed. The list is empty if every batch size has an
            engine to ship.
    """

    folder: Path
    rows: list[dict[str, Any]]
    problems: list[str]

    @property
    def report(self) -> Path:
        """The path of the report's page, to open in a browser."""
        return self._existing(REPORTS / "report.html")

    def bundle(self, batch: int) -> Path:
        """Return the bundle of the recommended engine for a batch size.

        Args:
            batch: One of the call's `batch_sizes`.

        Returns:
            A folder that `trtforge.Engine.load` and `trtforge.Predictor.load` take. For a model
            with `call`, `trtforge.apply` takes it.

        Raises:
            TrtforgeError: The gate is closed, there is no such batch size, the engine was not
                packaged, or this result's files have been deleted.
        """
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
    """Build, validate and time a model's engines, at each precision and batch size.

    Args:
        model: A `source` as in `params.yaml`, such as the path of an ONNX file, or a
            `torch.nn.Module`. With `call`, it may be any object that holds modules.
        data: A `data` value as in `params.yaml`; an array or a dict of arrays, alone or paired with
            labels; or an iterable of samples or batches. With `call`, an iterable of any items.
        precisions: The precisions to build, such as `"fp16"`, `"int8"` or `"auto"`.
        batch_sizes: The batch sizes to build.
        out: The folder to work in. A later call with the same folder reuses this call's work.
        jobs: How many cores to use. The default is all of them.
        quiet: Whether to show only warnings. Progress goes to the `trtforge` logger, or to standard
            error if logging is not set up.
        **params: Any other keys of a model or of the project in `params.yaml`, such as `shapes` or
            `gate`. `metric` and `call` may be functions.

    Returns:
        A `Result`, with the rows, the report and the bundles. An engine that fails validation is a
        row of the result, and not an error.

    Raises:
        TrtforgeError: An argument is not valid, another call is using `out`, or the pipeline
            stopped before its report, as when the data does not fit the model.
    """
    if jobs is not None and not (isinstance(jobs, int) and jobs >= 0):
        raise TrtforgeError(f"`jobs` is {jobs!r}.", "Give a number of cores, or None for all.")
    folder, problems = Path(out).expanduser().resolve(), []
    lists = {"precisions": precisions, "batch_sizes": batch_sizes}
    with sole_use(folder):
        write_project(folder, model, data, params | lists)
        try:
            run_pipeline(folder, jobs, quiet)
        except GateClosedError as closed:
            log.warning(str(closed))
            problems = closed.problems
        rows = json.loads((folder / REPORTS / Results.FILE).read_bytes())["results"]
        return Result(keep_result(folder), rows, problems)
