"""`trtforge predict`."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.batching import join, split
from trtforge.datasets import kinds
from trtforge.datasets.description import PREPROCESSING
from trtforge.datasets.text import text_rows
from trtforge.engine.engine import open_model
from trtforge.engine.machine import find_machine
from trtforge.engine.manifest import ENGINE, Manifest
from trtforge.errors import TrtforgeError
from trtforge.graph import files
from trtforge.graph.session import Session
from trtforge.graph.widen import widened
from trtforge.inputs import existing, existing_file, files_under
from trtforge.items.image_files import SUFFIXES
from trtforge.items.preprocessing import Preprocessing
from trtforge.project.cell import Cell
from trtforge.project.current import current_results, rows_of
from trtforge.report.results import Row
from trtforge.samples import Sample, batches
from trtforge.tasks.other import Other
from trtforge.tensors import Arrays, portable
from trtforge.validate.records import ReferenceInfo


def predict(model: str, items: Sequence[str], top: int, as_json: bool) -> None:
    """Print a model's answers for some images or texts."""
    results, cell = current_results(), Cell(model)
    rows = [row for row in rows_of(results, model) if row.recommended]
    if not rows:
        raise TrtforgeError(
            f'model "{model}" has no engine that passed.', "See reports/report.html."
        )
    if not (cell.dataset / PREPROCESSING).exists():
        raise TrtforgeError(
            f'the data of model "{model}" is arrays, so trtforge does not know how to prepare a '
            "file.",
            "Run the engine from Python, with trtforge.Engine.",
        )
    how = Preprocessing.load(cell.dataset / PREPROCESSING)
    sources = list(_images(items) if how.kind == "image" else _texts(items))
    if not sources:
        raise TrtforgeError(f"there is no {how.kind} in {', '.join(items)}.")
    if not Manifest.load(Path(rows[0].engine or "").parent).interface.separable:
        rows = [row for row in rows if row.batch == 1]
    if not rows:
        raise TrtforgeError(
            f'the outputs of "{model}" cannot be split by sample.', "Add 1 to `batch_sizes`."
        )
    row = min(rows, key=lambda row: (row.batch < len(sources), abs(row.batch - len(sources))))
    manifest = Manifest.load(Path(row.engine or "").parent)
    run, ran_on = _open(row, manifest, cell)
    info, interface = ReferenceInfo.load(cell.reference), manifest.interface
    encode = _encoder(Other(how, cell.dataset / PREPROCESSING))
    encode(sources[0])  # Loads the processor, which is not part of the time.
    started, predictions, random = time.perf_counter(), [], np.random.default_rng(0)
    for chunk in batches(map(encode, sources), row.batch):
        feed = join(interface.given, [sample.arrays for sample in chunk], row.batch)
        found = run(interface.with_noise(feed, random))
        outputs = {name: found[name] for name in interface.outputs}
        for sample, own in zip(chunk, split(interface.outputs, outputs, row.batch), strict=False):
            predictions.append({"input": sample.name, **_read(own, info, top)})
    total_ms = (time.perf_counter() - started) * 1000
    if as_json:
        print(
            json.dumps(
                {"schema": 1, "ran_on": ran_on, "total_ms": total_ms, "predictions": predictions}
            )
        )
        return
    for prediction in predictions:
        print(prediction["input"])
        for entry in prediction.get("top", ()):
            print(f"  {entry['confidence']:7.2%}  {entry['label']}")
        for name, values in prediction.get("outputs", {}).items():
            print(
                f"  {name}: {np.array2string(np.array(values).squeeze(), precision=4, threshold=8)}"
            )
    print(f"{len(predictions)} in {total_ms:.1f} ms, preprocessing included, on {ran_on}")


def _open(row: Row, manifest: Manifest, cell: Cell) -> tuple[Callable[[Arrays], Arrays], str]:
    if manifest.sha256.get(ENGINE) != row.engine_sha256:
        raise TrtforgeError(
            f"{row.engine} is not the engine that the report is about.", "Run `dvc repro`."
        )
    machine = find_machine(manifest.settings.target.runtime.name)
    if machine.gpu:
        unproved = "" if row.validated_on == "engine" else ", so far validated only by emulation"
        loaded = open_model(Path(row.engine or "").parent, manifest)
        where = f"{machine.gpu.name} with {row.engine}{unproved}."
        return lambda feed: loaded.run(manifest.interface.typed(feed)), where
    model = widened(files.load(cell.prepared / files.MODEL))
    session = Session(model, cell.settings("prepare").onnxruntime_ops)
    return session, f"the CPU with ONNX Runtime in fp32, not the engine: {machine.no_gpu_reason}"


def _images(items: Sequence[str]) -> Iterator[Path]:
    for path in (existing(item, "the image") for item in items):
        yield from (f for f in files_under(path) if f == path or f.suffix.lower() in SUFFIXES)


def _texts(items: Sequence[str]) -> Iterator[dict[str, str]]:
    """An item is a file of texts if it is named like one, and otherwise a text."""
    for item in items:
        if kinds.SUFFIXES.get(Path(item).suffix.lower()) == "text":
            yield from (row for _, row in text_rows(existing_file(item, "the texts")))
        else:
            yield {"text": item}


def _encoder(task: Other) -> Callable[[Any], Sample]:
    def encode(source: Any) -> Sample:
        name = str(source) if isinstance(source, Path) else source["text"]
        return Sample(task.encode(source, lambda _: None)[0].arrays, name)

    return encode


def _read(outputs: Arrays, info: ReferenceInfo, top: int) -> dict[str, Any]:
    if info.scores is None:
        return {"outputs": {name: portable(array).tolist() for name, array in outputs.items()}}
    scores = outputs[info.scores].astype(np.float64).ravel()
    if not (scores.min() >= 0 and abs(scores.sum() - 1) < 1e-2):
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    names = info.dataset.classes or [f"class {number}" for number in range(scores.size)]
    best = np.argsort(-scores, kind="stable")[:top].tolist()
    return {"top": [{"class": n, "label": names[n], "confidence": float(scores[n])} for n in best]}
