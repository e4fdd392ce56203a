"""One engine with all that a serving machine needs to know of it."""

import json
import re
import shutil
from pathlib import Path
from typing import ClassVar

from trtforge.core.errors import TrtforgeError
from trtforge.core.records.dataset import PREPROCESSING, DatasetInfo
from trtforge.core.records.hardware import Machine
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.stored import Document
from trtforge.report.results import ModelSummary, Results, Row
from trtforge.runtime.backends.onnxruntime import CPU
from trtforge.runtime.checks import integrity
from trtforge.runtime.checks.self_check import SelfCheck
from trtforge.runtime.manifest import ENGINE, Manifest
from trtforge.serve.bundle import LABELS

LICENSE = "MODEL_LICENSE.txt"
SAFE_LAUNCH = Path(__file__).parent / "templates/safe_launch.h"


class Record(Document):
    """How the engine was validated, and on what."""

    FILE: ClassVar[str] = integrity.RECORD

    result: Row
    data: ModelSummary
    machine: Machine
    versions: dict[str, str]
    license: str | None = None
    """The model's own, where its source states one."""


def write_bundle(
    results: Results, row: Row, dataset: Path, validation: Path, cpu: Path | None, out: Path
) -> None:
    """The bundle of a row that passed. It holds no sample and no label, class names aside.

    `validation` is the folder of the row's verdict, and `cpu` is from `write_cpu_graph`.
    """
    if row.status != "passed" or row.engine is None:
        raise TrtforgeError(f"{row.model} {row.precision} did not pass, so it is not packaged.")
    folder = Path(row.engine).parent
    manifest = Manifest.load(folder)
    if manifest.sha256.get(ENGINE) != row.engine_sha256:
        raise TrtforgeError(f"{row.engine} is not the engine that passed.", "Run `dvc repro`.")
    out.mkdir(parents=True)
    for name in (*manifest.sha256, Manifest.FILE):
        shutil.copyfile(folder / name, out / name)
    manifest.read_engine(out)
    shutil.copyfile(SAFE_LAUNCH, out / SAFE_LAUNCH.name)
    if (validation / SelfCheck.FILE).exists():
        shutil.copyfile(validation / SelfCheck.FILE, out / SelfCheck.FILE)
    if (dataset / PREPROCESSING).exists():
        shutil.copytree(dataset / PREPROCESSING, out / PREPROCESSING, copy_function=shutil.copyfile)
        if any(port.pixels for port in manifest.interface.inputs.values()):
            _stop_at_pixels(out / PREPROCESSING)
    if cpu:
        shutil.copytree(cpu, out / CPU, copy_function=shutil.copyfile)
    if classes := DatasetInfo.load(dataset).classes:
        lines = (re.sub(r"\r\n?|\n", " ", name) + "\n" for name in classes)
        (out / LABELS).write_text("".join(lines), "utf-8")
    data = results.models[row.model].model_copy(update={"class_names": {}})
    about_files = {*(info := DatasetInfo.load(dataset)).notes} - {*info.caveats}
    data.notes = [note for note in data.notes if note not in about_files]
    if info.license:
        (out / LICENSE).write_text(f"{info.license}\n", "utf-8")
    Record(
        result=without_samples(row),
        data=data,
        machine=results.machine,
        versions=results.versions,
        license=info.license,
    ).save(out)
    integrity.write_checksums(out)


def without_samples(row: Row) -> Row:
    """Return a copy of a row that neither holds nor names a sample."""
    row = row.model_copy(deep=True)
    for accuracy in filter(None, (row.accuracy, row.emulation)):
        accuracy.changed, accuracy.changed_answers = [], []
        accuracy.problems, accuracy.overruled = [], []
        for output in accuracy.outputs.values():
            output.worst_sample = output.worst_sample_name = None
    for trial in row.trials:
        trial.reason = "" if trial.fate == "inaccurate" else trial.reason
    return row


def _stop_at_pixels(folder: Path) -> None:
    """The engine scales and normalises, so its caller must not."""
    preprocessing = Preprocessing.load(folder)
    if preprocessing.image:
        preprocessing.image.scale, preprocessing.image.mean, preprocessing.image.std = 1, [0], [1]
        preprocessing.save(folder)
    if (file := folder / "preprocessor_config.json").exists():
        config = json.loads(file.read_bytes()) | {"do_rescale": False, "do_normalize": False}
        if "include_top" in config:  # A second normalisation, which some processors have.
            config["include_top"] = False
        file.write_text(json.dumps(config, indent=1) + "\n")
