"""The default project from nothing to its bundles, and its GPU times against 3 s of timing.

    python benchmarks/default_run.py FOLDER [run] [retime]

`run` is `trtforge init` and `trtforge run` with empty caches, and stamps each line with its time.
The weights must be downloaded already. `retime` times each engine as a run does, and then for 3 s.
Load noise is the spread of three loads of the engine.

The targets, on a GPU and 16 cores: under 60 s, and each time within load noise of that from 3 s.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from trtforge.core.config.timing import Benchmark
from trtforge.core.isolation import isolated

LONG, OTHER_LOAD = Benchmark(duration_s=3), Benchmark(warmup_ms=20, duration_s=0.2)


def run(folder: Path) -> None:
    environment = {"HF_HOME": str(Path.home() / ".cache/huggingface"), **os.environ}
    environment |= {"XDG_CACHE_HOME": f"{folder}.cache", "CUDA_CACHE_PATH": f"{folder}.cuda"}
    command, started = [sys.executable, "-m", "trtforge"], time.monotonic()
    if not folder.exists():
        subprocess.run([*command, "init", folder], env=environment, check=True)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, "run"], cwd=folder, env=environment, **streams) as process:
        for line in process.stdout:
            print(f"{time.monotonic() - started:5.1f} {line}", end="", flush=True)
    print(f"It ended with status {process.returncode} after {time.monotonic() - started:.1f} s.")


def medians(engine: Path, samples: Path) -> list[float]:
    """By the stopping rule, from 3 s, and of two further loads."""
    from trtforge.core.batching import join
    from trtforge.core.samples import SampleSet
    from trtforge.evaluate.benchmark.gpu import time_on_gpu
    from trtforge.runtime.backends.tensorrt import open_model
    from trtforge.runtime.gpu import cuda
    from trtforge.runtime.gpu.lock import Use, gpu_lock
    from trtforge.runtime.manifest import Manifest

    manifest = Manifest.load(engine)
    interface, rows = manifest.interface, SampleSet(samples).first(manifest.batch_range[1])
    first, *others = loads = [open_model(engine, manifest) for _ in range(3)]
    for loaded in loads:
        loaded.run(interface.typed(join(interface.inputs, rows)))
    timings = [(first, Benchmark()), (first, LONG), *((each, OTHER_LOAD) for each in others)]
    with gpu_lock(cuda.bus_id(), Use.COMPARE):
        return [statistics.median(time_on_gpu(each.runners, how).gpu_ms) for each, how in timings]


def retime(folder: Path) -> None:
    (samples,) = folder.glob("models/dataset/*/evaluation")
    for engine in sorted(folder.glob("models/engines/*/*/*")):
        short, long, *others = isolated("TensorRT", medians, engine, samples)
        noise = (max(long, *others) - min(long, *others)) / long
        print(
            f"{engine.parent.name} at batch {engine.name}: {short:.4f} ms, and {long:.4f} from 3 s."
            f" They differ by {short / long - 1:+.2%}, and loads by {noise:.2%}.",
            flush=True,
        )


if __name__ == "__main__":
    for step in sys.argv[2:] or ("run", "retime"):
        {"run": run, "retime": retime}[step](Path(sys.argv[1]).resolve())
