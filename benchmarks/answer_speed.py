"""From raw items to answers at fp16, beside each model's own library. Timing needs a GPU.

    python benchmarks/answer_speed.py build FOLDER PHOTOS NAME[=SOURCE]...
    python benchmarks/answer_speed.py time FOLDER PHOTOS [NAME...]

A source is an Ultralytics checkpoint or export, and a name alone is one of `seeded_tasks.py`.
PHOTOS holds COCO's JPEG files, in each of which a detector should find 5 to 40 objects.

The targets: at batch 8 a detector has 60% of the slower of its decoder and its engine, and 8 times
its library's speed, and keeps half of its rate with `min_score` at 0.001. One call a file at batch
1 has 4 times the library's speed. Masks, pose, rotated boxes, segmentation and depth have 5 times.
No task is slower than its library, nor at batch 8 than at batch 1. An export with NMS takes at most
twice its engine's time. Memory is flat over 100,000 frames.
"""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import chdir
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from common import Project
from PIL import Image

from trtforge import Predictor
from trtforge.core.batching import chunks
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.evaluate.benchmark.items import items_per_second, rate_alone
from trtforge.ingest.datasets.raw import read_raw
from trtforge.ingest.libraries.library import Request
from trtforge.ingest.sources import find_source
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.project import Cell
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.nvjpeg import JpegDecoder
from trtforge.runtime.manifest import Manifest
from trtforge.serve.bundle import PREPROCESSING, open_task
from trtforge.serve.flow import Flow
from trtforge.serve.jpeg_files import plain_jpeg
from trtforge.serve.model import Model

BATCH, SECONDS, ROUNDS, LOW_SCORE = 8, 1.5, 3, 0.001
SOURCE = "source.txt"
Predict = Callable[[Sequence[Any], int], object]
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", ULTRALYTICS_SAFE_LOAD="1")


def build(folder: Path, photos: Path, source: str | None) -> None:
    """The engines, which need no GPU. Nothing is validated."""
    keys = {"source": source, "data": str(photos)}
    if source is None:
        from seeded_tasks import MAKERS

        keys = MAKERS[folder.name](folder / "seeded", photos)
    samples = {"evaluation_samples": 8 if keys["data"] == str(photos) else 256}
    project = Project(folder, batch_sizes=[1, BATCH], dataset=samples | {"calibration_samples": 2})
    project.model(**keys).until("prepare").until("build", first="support")
    (folder / SOURCE).write_text(keys["source"])


def open_predictor(folder: Path, batch: int) -> Predictor:
    """As `Predictor.load` opens a bundle whose GPU decoding passed."""
    with chdir(folder):
        cell = Cell("net", "fp16", batch)
        engine, processor = cell.engine.resolve(), cell.dataset.resolve() / PREPROCESSING
    manifest = Manifest.load(engine)
    contexts = ContextPool(open_model(engine, manifest), manifest.batch_range)
    model = Model(contexts, open_task(Preprocessing.load(processor), processor))
    model.use_gpu(decode=True)
    return Predictor(Flow(model))


def ultralytics(source: str) -> Predict:
    """Its `predict` in PyTorch. The results stay on the GPU, which is to its advantage."""
    from ultralytics import YOLO

    model = YOLO(source)

    def predict(files: Sequence[Path], batch: int) -> None:
        given = files[0] if len(files) == 1 else files[0].parent
        deque(model.predict(given, batch=batch, quantize=16, verbose=False, stream=True), 0)

    return predict


def transformers(folder: Path, source: str, model: Model) -> Predict:
    """As the stage `library` runs it: a batch at a time, from raw items to answers."""
    import torch

    info = ExportInfo.load(folder / "models/export/net")
    library = find_source(source).open_library(
        Request(ExportSettings(source=source), info, (), "cuda")
    )
    if model.task.preprocessing.kind == "text":
        library.longest = model.task.preprocessing.sizes[0].max

    @torch.no_grad()
    def predict(items: Sequence[Any], batch: int) -> None:
        deque(map(library.run, chunks(items, batch)), 0)
        torch.cuda.synchronize()

    return predict


def latencies_ms(call: Callable[[Any], object], files: Iterable[Any]) -> dict[str, float]:
    times = []
    for file in files:
        started = time.perf_counter()
        call(file)
        times.append(1000 * (time.perf_counter() - started))
    return {"mean": np.mean(times), "p50": np.median(times), "p99": np.quantile(times, 0.99)}


class Case:
    """One model, loaded and warm, with its library."""

    def __init__(self, folder: Path, photos: Path) -> None:
        sizes = sorted(int(each.name) for each in (folder / "models/engines/net/fp16").iterdir())
        self.predictors = {size: open_predictor(folder, size) for size in sizes}
        self.model = self.predictors[BATCH]._open().model
        self.task = self.model.task.preprocessing.task
        self.files = sorted(photos.glob("*.jpg"))
        if self.model.task.preprocessing.kind != "image" or folder.name in ("upscaler", "lines"):
            self.files = list(read_raw(folder / "models/dataset/net/items").values())
        source, self.library = (folder / SOURCE).read_text(), None
        if source.startswith("hf:"):
            self.library = transformers(folder, source, self.model)
        elif source.endswith(".pt"):
            self.library = ultralytics(source)
        # Only the first few items are seen, so that the figures of a first pass include new sizes.
        for predictor in self.predictors.values():
            items_per_second(predictor, self.files[:BATCH], SECONDS / 3, 8 * BATCH)
        if self.library:
            self.library(self.files[:BATCH], BATCH)

    def first_pass(self) -> dict[str, float]:
        """Items a second, where a size that is new may need its kernels chosen or compiled."""
        runs = {f"batch {size}": each for size, each in self.predictors.items()}
        if self.library:
            runs["library"] = lambda items: self.library(items, BATCH)
        count = len(self.files)
        return {
            n: 1000 * count / latencies_ms(run, [self.files])["mean"] for n, run in runs.items()
        }

    def figures(self, rounds: int = ROUNDS) -> dict[str, Any]:
        """Rates are in items a second."""
        files, found = self.files, dict[str, Any](task=self.task)
        for size, each in self.predictors.items():
            rates = [items_per_second(each, files, SECONDS) for _ in range(rounds)]
            found[f"batch {size}"] = np.median(rates)
        if self.library:
            # On this thread, since cuDNN keeps its plans for each thread apart.
            passes = latencies_ms(lambda _: self.library(files, BATCH), range(min(2, rounds)))
            found["library"] = 1000 * len(files) / passes["mean"]
            found["times the library"] = found[f"batch {BATCH}"] / found["library"]
        if self.model.images:
            found["engine"] = self.engine_alone()
            found["share of the engine"] = found[f"batch {BATCH}"] / found["engine"]
        if self.model.postprocessing and self.model.task.has_scored_entries:
            counts = list(map(len, self.predictors[BATCH](files)))
            found["objects"] = np.quantile(counts, [0.1, 0.5, 0.9])
        return found

    def detector_figures(self) -> dict[str, Any]:
        """The decoder alone, a low threshold, and one call for each file."""
        files, predictor = self.files, self.predictors[BATCH]
        started, many = time.perf_counter(), files * (4000 // len(files))
        objects = sum(map(len, predictor.stream(many, min_score=LOW_SCORE)))
        found = {
            f"from {LOW_SCORE}": len(many) / (time.perf_counter() - started),
            f"objects from {LOW_SCORE}": objects / len(many),
            "decoder": self.decoder_alone(),
            "one call, ms": latencies_ms(lambda file: self.predictors[1]([file]), files * 5),
        }
        if self.library:
            for _ in range(2):  # The first round meets each of its input sizes.
                found["the library's, ms"] = latencies_ms(lambda f: self.library([f], 1), files)
        return found

    def engine_alone(self, launches: int = 100) -> float:
        (window,) = self.model.encode(self.files[0], print)
        with self.model.contexts.runner(
            shapes := self.model.images.shapes(window, BATCH)
        ) as runner:
            runner.bind(shapes)
            for _ in range(2):
                started = time.perf_counter()
                for _ in range(launches):
                    runner.launch(transfers=False)
                runner.stream.wait()
        return launches * BATCH / (time.perf_counter() - started)

    def decoder_alone(self) -> float:
        """From files in memory, on the better of two numbers of threads."""
        cuda.activate()
        batches = list(chunks(filter(None, map(plain_jpeg, self.files * BATCH)), BATCH))
        decoders = [JpegDecoder(cuda.Stream()) for _ in range(6)]

        def decode(batch: list) -> None:
            cuda.activate()
            (decoder := decoders.pop()).decode(batch)
            decoders.append(decoder)

        return BATCH * max(rate_alone(decode, batches, n, SECONDS / 3) for n in (6, 3, 6))

    def memory(self, count: int = 100_000) -> dict[str, Any]:
        """MiB on the host and on the GPU, after each fifth of a stream of files and GPU tensors."""
        import torch

        tensors = [torch.tensor(np.array(Image.open(f).convert("RGB"))).cuda() for f in self.files]
        items, used = islice(cycle(self.files + tensors), count), []
        for number, _ in enumerate(self.predictors[BATCH].stream(items), 1):
            if number % (count // 5) == 0:
                taken = cuda.find_gpu().memory_mib - (cuda.free_bytes() >> 20)
                used.append((psutil.Process().memory_info().rss >> 20, taken))
        return {"MiB": used}


def show(name: str, figures: dict[str, Any]) -> None:
    text = json.dumps(figures, default=np.ndarray.tolist)
    print(name, json.loads(text, parse_float=lambda number: round(float(number), 2)), flush=True)


def main(verb: str, folder: Path, photos: Path, names: Sequence[str]) -> None:
    if verb == "build":
        for name, _, source in (each.partition("=") for each in names):
            build(folder / name, photos, source or None)
        return
    for name in names or sorted(each.parent.name for each in folder.glob(f"*/{SOURCE}")):
        case = Case(folder / name, photos)
        show(f"{name}, first pass", case.first_pass())
        show(name, case.figures())
        if case.task == "detection" and (folder / name / SOURCE).read_text().endswith(".pt"):
            show(name, case.detector_figures() | case.memory())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve(), Path(sys.argv[3]).resolve(), sys.argv[4:])
