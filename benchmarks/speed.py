"""`auto` against the by-hand fp16 engine and torch.compile, in turns on one GPU.

    python benchmarks/speed.py FOLDER [--models resnet50 vit bert] [--jobs 1]

By hand is ModelOpt's AutoCast at its defaults on the opset 20 export, in one static engine per
batch size. Weights and data are seeded random ones. The targets are a geometric mean of 1.15
against by hand, no cell slower, and a search under 180 s for ResNet-50. With no GPU, the engines
are built and nothing is timed. Jobs take turns on the GPU, which leaves each search less time.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from common import Project
from graph_replay import replay_ms

from trtforge.batching import join
from trtforge.benchmark.gpu import ROUNDS, TURN, time_on_gpu
from trtforge.engine import cuda
from trtforge.engine.build import build_safely
from trtforge.engine.engine import open_runner
from trtforge.engine.lock import gpu_lock
from trtforge.engine.manifest import Manifest
from trtforge.engine.plan import Plan
from trtforge.engine.runner import Runner
from trtforge.graph import files
from trtforge.precision import modelopt
from trtforge.project import Cell
from trtforge.samples import SampleSet
from trtforge.tensors import Arrays

BATCHES, SAMPLES = [1, 32], 64
IMAGES = {"x": ["batch", 3, 224, 224]}
MODELS = {
    "resnet50": (IMAGES, "images"),
    "vit": (IMAGES, "images"),
    "bert": ({"input_ids": {"shape": ["batch", 128], "dtype": "int64"}}, "tokens"),
}


def seeded(make: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Biases and gains get noise: the exporter drops those of a new model, which do nothing."""
    torch.manual_seed(0)
    model = make(*args, **options).eval()
    for vector in (weight for weight in model.parameters() if weight.ndim == 1):
        vector.data += 0.02 * torch.randn_like(vector)
    return model


def resnet50() -> Any:
    return seeded(timm.create_model, "resnet50", zero_init_last=False)


def vit() -> Any:
    return seeded(timm.create_model, "vit_base_patch16_224")


def bert() -> Any:
    return seeded(transformers.BertModel, transformers.BertConfig(), add_pooling_layer=False)


def images() -> Iterator[Any]:
    yield torch.randn(SAMPLES, 3, 224, 224, generator=torch.manual_seed(0))


def tokens() -> Iterator[Any]:
    yield torch.randint(30_000, (SAMPLES, 128), generator=torch.manual_seed(0))


def build_by_hand(manifest: Manifest, engine: Path) -> None:
    export = (Cell("net").export / files.MODEL).resolve()
    with modelopt.sandbox("AutoCast failed."):
        from modelopt.onnx.autocast import convert_to_mixed_precision

        converted = convert_to_mixed_precision(str(export), "fp16", keep_io_types=True)
    graph = files.save(converted, Path("by hand"))
    settings = Cell("net", "auto").settings("build").engine
    build_safely(graph, manifest.shapes, settings, True, engine)


def compiled(name: str, feed: Arrays) -> Callable[[], float]:
    """Compiled for this one shape, and replayed as a CUDA graph."""
    torch.compiler.reset()
    model = torch.compile(globals()[name]().cuda().half(), dynamic=False)
    x = torch.from_numpy(next(iter(feed.values()))).cuda()
    graph = torch.cuda.CUDAGraph()

    def run() -> Any:
        return model(x.half() if x.is_floating_point() else x)

    with torch.no_grad():
        for _ in range(3):
            run()
        with torch.cuda.graph(graph):
            run()
    return lambda alive=run: replay_ms(graph)


def in_turns(name: str, cell: Cell, by_hand: Path) -> list[float]:
    manifest = Manifest.load(cell.engine)
    samples = SampleSet(cell.evaluation).first(cell.batch)
    feed = join(manifest.interface.inputs, samples, cell.batch)
    with gpu_lock(cuda.bus_id(), exclusive=False):
        theirs = Runner(Plan(by_hand.read_bytes(), manifest.settings.target.runtime))
        runners, torch_ms = [open_runner(cell.engine, manifest), theirs], compiled(name, feed)
        for runner in runners:
            runner.run(feed)
    with gpu_lock(cuda.bus_id(), exclusive=True):
        rounds = [
            [*(statistics.median(time_on_gpu([r], TURN).gpu_ms) for r in runners), torch_ms()]
            for _ in range(ROUNDS)
        ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure(folder: Path, name: str, batch: int) -> float | None:
    """How many times the by-hand engine's speed ours has. None where there is no GPU."""
    inputs, data = MODELS[name]
    project = Project(folder, precisions=["auto"], batch_sizes=[batch], benchmark={})
    project.model(source=f"speed:{name}", data=f"speed:{data}", inputs=inputs)
    row, cell, engine = (
        project.run()["auto", batch],
        Cell("net", "auto", batch),
        Path("by hand.engine"),
    )
    seconds = sum(trial["seconds"] for trial in row["trials"])
    print(f"{name} {batch}: {row['status']}, {seconds:.0f} s of trials, {row['recipe']}")
    if row["status"] != "passed":
        raise SystemExit(f"Only an accurate engine counts: {row['reason']}")
    with contextlib.chdir(folder):
        build_by_hand(Manifest.load(cell.engine), engine)
        if row["validated_on"] != "engine":
            return None
        ours, by_hand, torch_ms = in_turns(name, cell, engine)
    print(
        f"{name} {batch}: {ours:.3f} ms; by hand {by_hand:.3f} ms, {by_hand / ours:.2f} times; "
        f"torch.compile {torch_ms:.3f} ms, {torch_ms / ours:.2f} times"
    )
    return by_hand / ours


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    with ProcessPoolExecutor(given.jobs, max_tasks_per_child=1) as pool:
        cells = [
            pool.submit(measure, given.folder.resolve() / f"{name}-{batch}", name, batch)
            for batch, name in itertools.product(BATCHES, given.models)
        ]
    if not all(ratios := [cell.result() for cell in cells]):
        raise SystemExit("The engines are built, and there is no GPU to time them.")
    print(f"Against by hand: {statistics.geometric_mean(ratios):.2f} times in geometric mean.")
    return int(statistics.geometric_mean(ratios) < 1.15 or min(ratios) < 0.99)


if __name__ == "__main__":
    sys.exit(main())
