"""The recommended engines to bundles, and to a Triton model repository."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from trtforge.core.config.fields import Settings
from trtforge.core.config.release import Package
from trtforge.core.errors import TrtforgeError, UnsupportedError
from trtforge.core.logs import log
from trtforge.core.stored import sha256
from trtforge.report.package import triton
from trtforge.report.package.bundle import write_bundle
from trtforge.report.package.call_bundle import write_call_bundle
from trtforge.report.package.cpu_graph import write_cpu_graph
from trtforge.report.results import Results
from trtforge.serve.bundle import has_preprocessing

EMULATED = (
    "only emulation has checked it. Run on a GPU, or set package.allow_emulated in params.yaml."
)


class PackageSettings(Settings):
    """The `package` block of `params.yaml`."""

    package: Package


class CellFolders(Protocol):
    """The folders in which earlier stages left a cell's results."""

    @property
    def validation(self) -> Path:
        """The folder with the cell's verdict and its self-check."""

    @property
    def dataset(self) -> Path:
        """The folder with the model's preprocessing and class names."""

    @property
    def prepared(self) -> Path:
        """The folder with the graph that the model's engines were made from."""

    def settings(self, stage: str) -> Any:
        """Return the settings of one of the cell's stages."""


def run(
    settings: PackageSettings,
    folders: Callable[..., CellFolders],
    *,
    results: Path,
    gate: Path,
    out: Path,
) -> None:
    """Write a bundle for each recommended engine that may ship."""
    report = Results.load(results)
    if (gate / "passed").read_text().strip() != sha256(results / Results.FILE):
        raise TrtforgeError("the gate has not passed this report.", "Run `dvc repro`.")
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        lines = _write(settings, report, folders, Path(scratch), out)
    (out / "contents.txt").write_text("\n".join(lines) + "\n", "utf-8")
    log.info("\n".join(lines))


def _write(
    settings: PackageSettings,
    report: Results,
    folders: Callable[..., CellFolders],
    scratch: Path,
    out: Path,
) -> list[str]:
    @functools.cache
    def cpu_graph(model: str) -> Path:
        libraries = folders(model).settings("prepare").onnxruntime_ops
        return write_cpu_graph(folders(model).prepared, libraries, scratch / model)

    lines, served = [], set()
    spelled = {name.lower(): name for name in folders().settings("report").precisions}
    for row in (row for row in report.results if row.recommended):
        name = f"{row.model}_batch_{row.batch}"
        if row.validated_on != "engine" and not settings.package.allow_emulated:
            lines.append(f"{name} is not packaged: {EMULATED}")
            continue
        bundle = out / "bundles" / name
        cell = folders(row.model, spelled[row.precision], row.batch)
        lines.append(f"bundles/{name}: {row.headline}, validated on {row.validated_on}.")
        if row.modules:  # It needs the user's own code, so Triton gets no model of it.
            write_call_bundle(report, row, cell.prepared if settings.package.cpu else None, bundle)
            continue
        cpu = cpu_graph(row.model) if settings.package.cpu else None
        write_bundle(report, row, cell.dataset, cell.validation, cpu, bundle)
        if settings.package.triton and row.engine not in served:
            served.add(row.engine)
            lines += _write_for_triton(bundle, out / "triton")
    return lines


def _write_for_triton(bundle: Path, repository: Path) -> Iterator[str]:
    """Gives the reason for each model that cannot be written."""
    try:
        triton.write_model(bundle, repository / bundle.name)
    except UnsupportedError as error:
        yield f"{bundle.name} has no Triton model: {error}"
    try:
        if has_preprocessing(bundle):
            triton.write_items_model(bundle, repository / f"{bundle.name}_items")
    except UnsupportedError as error:
        yield f"{bundle.name} has no Triton model for items: {error}"
