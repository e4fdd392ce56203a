"""`trtforge predict`."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.cli.predict_items import read_items
from trtforge.cli.predict_pictures import frame_file, picture_files, write_picture
from trtforge.cli.predict_videos import frame_answers, is_video
from trtforge.compiler.build.machine import find_machine
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Arrays
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.project.cell import Cell
from trtforge.project.current import current_results, rows_of
from trtforge.report.package.cpu_graph import write_cpu_graph
from trtforge.report.results import Row
from trtforge.runtime.checks.integrity import read_record
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.engine import find_model, gpu_number, open_contexts
from trtforge.runtime.gpu import cuda
from trtforge.runtime.manifest import ENGINE, Manifest
from trtforge.serve import bundle
from trtforge.serve.flow import Flow
from trtforge.serve.model import Model
from trtforge.serve.predictor import Predictor, check_min_score
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.json_answers import to_json
from trtforge.tasks.other import Other

ON_CPU = "the CPU with ONNX Runtime in fp32, not the engine"
UNPROVED = ", so far validated only by emulation"


@dataclass
class Job:
    """The loaded model, the items to give it, and the words that say where it runs."""

    model: Model
    items: list[Item]
    ran_on: str


def predict(
    model: str,
    items: Sequence[str],
    top: int,
    as_json: bool,
    device: str | None = None,
    min_score: float | None = None,
    draw: Path | None = None,
) -> None:
    """Print the answers for some items. A bad one is named at the end, and costs no other.

    With `draw`, that folder gets a picture of each answer.
    """
    is_bundle = "/" in model or (Path(model) / Manifest.FILE).exists()
    job = _from_bundle(model, items, device) if is_bundle else _from_project(model, items, device)
    check_min_score(min_score, job.model.task)
    pictures = picture_files(draw.expanduser(), job.items, job.model.task) if draw else []
    if isinstance(task := job.model.task, Other):
        job.model.task = Outputs(task, top)
    with suppress(Exception):  # Loads the processor, which is not part of the time.
        job.model.encode(job.items[0].value, lambda _: None)
    key = None if isinstance(job.model.task, Outputs) else "answer"
    # Only text is kept of an answer, since a video may have any number of them.
    shown, errors, stopwatch = list[str](), list[str](), Stopwatch()
    with Predictor(Flow(job.model)) as predictor:
        for at, item, answer in stopwatch.timed(_answers(predictor, job, min_score)):
            is_frame = item is not job.items[at]
            prediction = {"input": item.name} | ({"frame": item.id} if is_frame else {})
            prediction |= _entry(answer, key)
            if "error" in prediction:
                errors.append(prediction["error"])
            elif pictures:
                file = frame_file(pictures[at], item.id, task) if is_frame else pictures[at]
                write_picture(file, task, item, prediction.get("answer"), _lines(prediction))
                prediction["picture"] = str(file)
            shown.append(to_json(prediction) if as_json else _as_text(prediction))
    if len(errors) < len(shown) and as_json:
        whole = {"schema": 1, "ran_on": job.ran_on, "total_ms": stopwatch.ms}
        print(json.dumps(whole | {"predictions": list(map(json.loads, shown))}))
    elif len(errors) < len(shown):
        print(*shown, sep="\n")
        print(f"{len(shown)} in {stopwatch.ms:.1f} ms, preprocessing included, on {job.ran_on}")
    if errors:
        raise TrtforgeError(*errors)


class Stopwatch:
    """Adds up the time that is spent waiting for answers."""

    ms = 0.0

    def timed(self, answers: Iterator[Any]) -> Iterator[Any]:
        """Yield the answers. The time between two of them is the caller's, and is not counted."""
        started = time.perf_counter()
        for answer in answers:
            self.ms += 1000 * (time.perf_counter() - started)
            yield answer
            started = time.perf_counter()


def _answers(
    predictor: Predictor, job: Job, min_score: float | None
) -> Iterator[tuple[int, Item, Any]]:
    """Each item or frame with its answer, after the place of its item among the job's."""
    takes_images, gpu = job.model.task.preprocessing.kind == "image", job.model.contexts.device
    videos = {at for at, item in enumerate(job.items) if takes_images and is_video(item)}
    others = [item.value for at, item in enumerate(job.items) if at not in videos]
    answers = iter(predictor(others, errors="return", min_score=min_score))
    for at, item in enumerate(job.items):
        if at in videos:
            found = frame_answers(predictor, item, "cpu" if gpu is None else gpu, min_score)
            yield from ((at, frame, answer) for frame, answer in found)
        else:
            yield at, item, next(answers)


def _as_text(prediction: dict[str, Any]) -> str:
    frame = f", frame {prediction['frame']}" if "frame" in prediction else ""
    drawn = [f"drawn in {prediction['picture']}"] if "picture" in prediction else []
    return "\n  ".join([prediction["input"] + frame, *_lines(prediction), *drawn])


class Outputs(Other):
    """A stand-in for a task that reads no particular output. Its answers are what is printed."""

    has_scored_entries = True  # The task that it stands for has had its say.

    def __init__(self, task: Other, top: int) -> None:
        super().__init__(task.preprocessing, task.folder)
        self._task, self._top = task, top

    def encode(self, item: Any, note: Note) -> list[Window]:
        """As the task that it stands for does."""
        return self._task.encode(item, note)

    def answers_from(
        self, outputs: Sequence[Sequence[Arrays]], abouts: Sequence[Any], min_score: float | None
    ) -> list[Any]:
        """Return the keys to add to each item's prediction."""
        return [self._task.printed(own[0], self._top, min_score) for own in outputs]


def _from_bundle(path: str, arguments: Sequence[str], device: str | None) -> Job:
    folder, manifest = find_model(path)
    preprocessing = bundle.read_preprocessing(folder, manifest.interface)
    if preprocessing.kind == "arrays" and not (folder / bundle.PREPROCESSING).exists():
        raise _takes_arrays(manifest.model)
    items = read_items(arguments, preprocessing, manifest.interface.given)
    model = bundle.open_bundle(folder, manifest, device or 0)
    if model.contexts.device is None:
        return Job(model, items, f"{ON_CPU}.")
    unproved = UNPROVED * (read_record(folder)["result"]["validated_on"] != "engine")
    return Job(
        model, items, f"{cuda.find_gpu(model.contexts.device).name} with {folder}{unproved}."
    )


def _from_project(name: str, arguments: Sequence[str], device: str | None) -> Job:
    results, cell = current_results(), Cell(name)
    rows = [row for row in rows_of(results, name) if row.recommended]
    if not rows:
        raise TrtforgeError(
            f'model "{name}" has no engine that passed.', "See reports/report.html."
        )
    if rows[0].modules:
        raise TrtforgeError(
            f'model "{name}" has `call`, so only your own code can run it.', "Use trtforge.apply."
        )
    if not (folder := cell.dataset / bundle.PREPROCESSING).exists():
        raise _takes_arrays(name)
    preprocessing = Preprocessing.load(folder)
    if scores := ReferenceInfo.load(cell.reference).scores:
        preprocessing.outputs["scores"] = scores
    interface = Manifest.load(Path(rows[0].engine or "").parent).interface
    items = read_items(arguments, preprocessing, interface.given)
    if not interface.separable:
        rows = [row for row in rows if row.batch == 1]
    if not rows:
        raise TrtforgeError(
            f'the outputs of "{name}" cannot be split by sample.', "Add 1 to `batch_sizes`."
        )
    row = min(rows, key=lambda row: (row.batch < len(items), abs(row.batch - len(items))))
    contexts, ran_on = _open(row, cell, device)
    task, takes_arrays = bundle.open_task(preprocessing, folder), preprocessing.kind == "arrays"
    return Job(Model(contexts, task, takes_arrays=takes_arrays), items, ran_on)


def _open(row: Row, cell: Cell, device: str | None) -> tuple[ContextPool, str]:
    """With no `device`, a machine that has no GPU uses its CPU, and says so."""
    manifest = Manifest.load(engine := Path(row.engine or "").parent)
    if manifest.sha256.get(ENGINE) != row.engine_sha256:
        raise TrtforgeError(
            f"{row.engine} is not the engine that the report is about.", "Run `dvc repro`."
        )
    lack = None if device else find_machine(manifest.settings.target.runtime.name).no_gpu_reason
    if not lack and (number := gpu_number(device or 0)) is not None:
        contexts, unproved = open_contexts(engine, manifest, number), row.validated_on != "engine"
        return contexts, f"{cuda.find_gpu(number).name} with {row.engine}{UNPROVED * unproved}."
    with tempfile.TemporaryDirectory() as scratch:  # The weights stay mapped after it is removed.
        write_cpu_graph(cell.prepared, cell.settings("prepare").onnxruntime_ops, Path(scratch))
        contexts = open_contexts(Path(scratch), manifest, "cpu")
    return contexts, f"{ON_CPU}: {lack}" if lack else f"{ON_CPU}."


def _takes_arrays(model: str) -> TrtforgeError:
    return TrtforgeError(
        f'the data of model "{model}" is arrays, and no task says how to read its answers.',
        "Run the engine from Python, with trtforge.Engine, or set `task`.",
    )


def _entry(answer: Any, key: str | None) -> dict[str, Any]:
    if isinstance(answer, TrtforgeError):
        return {"error": str(answer)}
    return {key: answer} if key else answer


def _lines(prediction: dict[str, Any]) -> list[str]:
    if "top" in prediction:
        return [f"{each['confidence']:7.2%}  {each['label']}" for each in prediction["top"]] or [
            "nothing found"
        ]
    if "outputs" in prediction:
        return [f"{name}: {_brief(values)}" for name, values in prediction["outputs"].items()]
    if "error" in prediction:
        return ["no answer"]
    answer = prediction["answer"]
    if isinstance(answer, np.ndarray):
        return [f"{answer.dtype} {list(answer.shape)}, from {answer.min():g} to {answer.max():g}"]
    if isinstance(answer, list) and answer and not isinstance(answer[0], dict):
        return _brief(answer).splitlines()
    entries = answer if isinstance(answer, list) else [answer]
    return [_in_words(entry) for entry in entries] or ["nothing found"]


def _in_words(entry: Any) -> str:
    if not isinstance(entry, dict):
        return _brief(entry)
    return "  ".join(f"{key}: {_in_one_line(each)}" for key, each in entry.items())


def _in_one_line(value: Any) -> str:
    """A mask's run lengths would fill the screen, so only `--json` has them."""
    if isinstance(value, dict) and "counts" in value:
        return f"{value['size']} in run lengths"
    return value if isinstance(value, str) else " ".join(_brief(value).split())


def _brief(values: Any) -> str:
    return np.array2string(np.array(values).squeeze(), precision=4, threshold=8)
