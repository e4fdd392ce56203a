"""The recommended engines to bundles, and to a Triton model repository."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from trtforge.config.fields import Settings
from trtforge.config.release import Package
from trtforge.errors import TrtforgeError, UnsupportedError
from trtforge.logs import log
from trtforge.package import triton
from trtforge.package.bundle import write_bundle
from trtforge.report.results import Results
from trtforge.stored import sha256

EMULATED = (
    "only emulation has checked it. Run on a GPU, or set package.allow_emulated in params.yaml."
)


class PackageSettings(Settings):
    package: Package


class ModelFolders(Protocol):
    @property
    def dataset(self) -> Path:
        """The one with the model's preprocessing and class names."""


def run(
    settings: PackageSettings,
    folders: Callable[[str], ModelFolders],
    *,
    results: Path,
    gate: Path,
    out: Path,
) -> None:
    """Write a bundle for each recommended engine that may ship."""
    report, lines, served = Results.load(results), [], set()
    if (gate / "passed").read_text().strip() != sha256(results / Results.FILE):
        raise TrtforgeError("the gate has not passed this report.", "Run `dvc repro`.")
    for row in (row for row in report.results if row.recommended):
        name = f"{row.model}_batch_{row.batch}"
        if row.validated_on != "engine" and not settings.package.allow_emulated:
            lines.append(f"{name} is not packaged: {EMULATED}")
            continue
        bundle = out / "bundles" / name
        write_bundle(report, row, folders(row.model).dataset, bundle)
        lines.append(f"bundles/{name}: {row.headline}, validated on {row.validated_on}.")
        if settings.package.triton and row.engine not in served:
            served.add(row.engine)
            try:
                triton.write_model(bundle, out / "triton" / name)
            except UnsupportedError as error:
                lines.append(f"{name} has no Triton model: {error}")
    (out / "contents.txt").write_text("\n".join(lines) + "\n", "utf-8")
    log.info("\n".join(lines))
