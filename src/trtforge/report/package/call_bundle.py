"""The bundle of a model with `call`: its program, and a bundle for each of its graphs."""

import shutil
from pathlib import Path

from trtforge.core.errors import TrtforgeError
from trtforge.core.records.call import MODULES, CallProgram
from trtforge.core.stored import sha256
from trtforge.evaluate.validate.verdict import Validation
from trtforge.report.package.bundle import Record, without_samples
from trtforge.report.results import Results, Row
from trtforge.runtime.checks import integrity
from trtforge.runtime.manifest import ENGINE, Manifest


def write_call_bundle(results: Results, row: Row, prepared: Path | None, out: Path) -> None:
    """The bundle of a row that passed. `prepared` holds the graphs for the CPU, if it gets them."""
    if row.status != "passed" or row.engine is None:
        raise TrtforgeError(f"{row.model} {row.precision} did not pass, so it is not packaged.")
    stale = TrtforgeError(f"{row.engine} is not the program that passed.", "Run `dvc repro`.")
    if sha256(file := Path(row.engine)) != row.engine_sha256:
        raise stale
    shutil.copytree(file.parent, out, copy_function=shutil.copyfile)

    def seal(own: Row, folder: Path) -> None:
        Record(
            result=without_samples(own),
            data=results.models[row.model],
            machine=results.machine,
            versions=results.versions,
        ).save(folder)
        integrity.write_checksums(folder)

    for name, checksum in CallProgram.load(out).engines.items():
        manifest = Manifest.load(folder := out / MODULES / name)
        if manifest.sha256.get(ENGINE) != checksum:
            raise stale
        manifest.read_engine(folder)
        found = Validation.load(folder)
        (folder / Validation.FILE).unlink()
        if prepared:
            graphs = prepared / MODULES / name
            shutil.copytree(graphs, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        verdict = {key: value for key, value in found if key in Row.model_fields}
        seal(Row(model=name, precision=manifest.precision, batch=1, **verdict), folder)
    seal(row, out)
