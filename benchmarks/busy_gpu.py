"""Whether any run differs on a busy GPU, and what the safe launch costs.

    python benchmarks/busy_gpu.py FOLDER [build] [count] [cost]

`build` makes fp16 bundles with seeded weights, and needs no GPU. `count` runs each through
`Engine.run` and through `Predictor`, from three threads, all in processes of their own at once.
It compares every result with a quiet run's. The target is that none differs. One more process
launches without the safeguard, to show that a race would be seen. `cost` times each bundle's
engines alone, with and without the safeguard.
"""

import multiprocessing
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import trtforge
from trtforge.evaluate.benchmark.gpu import time_in_turns
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.checks.seeded import candidate_inputs, draw_feed
from trtforge.runtime.checks.self_check import whole_ports
from trtforge.runtime.gpu import cuda
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.tensorrt.runner import Runner

RUNS = {"resnet18": 100_000, "resnet18-one-stream": 100_000}
RUNS |= dict.fromkeys(("bert", "ssdlite", "llama"), 10_000)
THREADS, PLAIN_RUNS, IN_A_PROCESS = 3, 10_000, 25_000
PROMPTS = ["w40 w41 w42", "w50 w99 w200 w31", "w70 w80", "w123"]


def build(folder: Path) -> None:
    import detectors
    import torch
    import transformers
    from common import Project

    import racing  # isort: skip
    import tiny_generators  # isort: skip
    from looping import LoopProject  # isort: skip

    package = {"allow_emulated": True, "cpu": False, "triton": False}

    def keep(project: Project, name: str) -> None:
        (bundle,) = (project.folder / "models/package/bundles").iterdir()
        shutil.copytree(bundle, folder / name)

    project = racing.resnet18(folder / "projects/resnet18", package=package)
    keep(project.until("package", "validate"), "resnet18")
    keep(racing.rebuild_on_one_stream(project).until("package", "validate"), "resnet18-one-stream")

    project = Project(folder / "projects/ssdlite", batch_sizes=[1], package=package)
    detectors.write("ssdlite", 1, project.folder / "data", samples=12)
    keep(project.until("package"), "ssdlite")

    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    bert = transformers.BertConfig(vocab_size=1000, num_hidden_layers=6, num_labels=16, **sizes)
    project = Project(folder / "projects/bert", batch_sizes=[8], package=package)
    tokens = np.random.default_rng(0).integers(1000, size=(16, 128))
    torch.onnx.export(
        transformers.BertForSequenceClassification(bert).eval(),
        (torch.tensor(tokens[:8]),),
        project.folder / "data/net.onnx",
    )
    keep(project.give(input_ids=tokens).until("package"), "bert")

    sizes |= {"num_hidden_layers": 4, "head_dim": 64, "initializer_range": 0.02}
    model = tiny_generators.generator("llama", sizes)
    keep(
        LoopProject.made(model, folder / "projects/llama", {"output": 4}, package=package), "llama"
    )


def feeds_of(bundle: Path) -> list[dict]:
    """Two, so that a kernel which reads the last run's data shows."""
    manifest = Manifest.load(bundle)
    ports = {n: port for n, port in whole_ports(manifest).items() if n in manifest.interface.given}
    inputs = list(candidate_inputs(ports))[1]
    return [draw_feed(inputs, seed) for seed in range(2)]


def comparable(found: object) -> object:
    """The same with each array as its bytes."""
    if isinstance(found, dict | list):
        return list(map(comparable, found.values() if isinstance(found, dict) else found))
    return found.tobytes() if isinstance(found, np.ndarray) else found


def count(bundle: Path, way: str, runs: int, start) -> None:
    if way == "unsafe":
        cuda.use_full_dependencies = lambda graph: 0
    if way == "Predictor":
        run = trtforge.Predictor.load(bundle)
        rows = [list(next(iter(feed.values()))) for feed in feeds_of(bundle)]
        given = [PROMPTS[:2], PROMPTS[2:]] if bundle.name == "llama" else rows
    else:
        run, given = trtforge.Engine.load(bundle).run, feeds_of(bundle)

    def result(number: int) -> object:
        found = run(given[number % 2])
        return found if way == "Predictor" else comparable(found)

    expected = [result(0), result(1)]
    start.wait()
    started = time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        differing = sum(pool.map(lambda n: result(n) != expected[n % 2], range(runs)))
    seconds = time.monotonic() - started
    print(f"{bundle.name}, {way}: {differing} of {runs} differ, in {seconds:.0f} s", flush=True)
    sys.exit(int(differing > 0 and way != "unsafe"))


def count_all(folder: Path) -> int:
    jobs = [
        (folder / name, way, min(RUNS[name] // 2, IN_A_PROCESS))
        for name in RUNS
        for way in ("Engine.run", "Predictor")
        for _ in range(0, RUNS[name] // 2, IN_A_PROCESS)
    ]
    jobs.append((folder / "resnet18-one-stream", "unsafe", PLAIN_RUNS))
    start = multiprocessing.Barrier(len(jobs), timeout=120)
    processes = [multiprocessing.Process(target=count, args=(*job, start)) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return int(any(process.exitcode for process in processes))


def cost(folder: Path) -> None:
    safeguard = cuda.use_full_dependencies
    for name in RUNS:
        loaded = open_model(folder / name, Manifest.load(folder / name))
        loaded.run(feeds_of(folder / name)[0])
        call, runners = loaded.driver.last_calls()[-1], []
        for edit in (safeguard, lambda graph: 0):
            cuda.use_full_dependencies = edit
            runners.append(Runner(call.plan, call.profile))
            runners[-1].run(call.feed)
            runners[-1].launch(transfers=False)
        cuda.use_full_dependencies = safeguard
        safe, plain = map(statistics.median, time_in_turns(runners, 3))
        print(f"{name}: {safe:.4f} ms against {plain:.4f}, {safe / plain - 1:+.1%}", flush=True)


if __name__ == "__main__":
    home, failed = Path(sys.argv[1]).resolve(), 0
    if "build" in sys.argv[2:]:
        build(home)
    if "count" in sys.argv[2:]:
        failed = count_all(home)
    if "cost" in sys.argv[2:]:
        cost(home)
    sys.exit(failed)
