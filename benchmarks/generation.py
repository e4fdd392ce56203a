"""A bundle that generates, against transformers: its texts, and the speed of its whole loop.

    python benchmarks/generation.py make PROJECT
    python benchmarks/generation.py texts|size|kernels PROJECT
    python benchmarks/generation.py speed PROJECT [STEPS [BATCH]]

`make` writes a project with a seeded decoder of Qwen2.5-0.5B's sizes. For the others
PROJECT has run, and has one model. `texts` compares each of its fp32 engines with greedy `generate`
on every item. `speed` times each other engine that was built beside `generate`, compiled in fp16
with a static cache and random weights. Both get the same batch on the host, and give as many
tokens there. Compiling takes minutes, and may start before the project has finished. `size`
weighs each bundle, and `kernels` times each kernel of a step at fp16 and batch 1.
"""

import json
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from common import new_dvc_project
from ruamel.yaml import YAML
from tokenizers.pre_tokenizers import ByteLevel
from torch.profiler import ProfilerActivity, profile

from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet, batches
from trtforge.ingest.datasets.raw import read_raw
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.drivers.loop.record import FORCED, IDS, MASK
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import Use, gpu_lock
from trtforge.runtime.manifest import Manifest
from trtforge.tasks import task_class

import tiny_generators as tiny  # isort: skip - `common` puts it on the path
from looping import greedy_texts  # isort: skip

RUNS = 7
QWEN = {
    "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "head_dim": 64,
    "num_attention_heads": 14, "num_key_value_heads": 2, "vocab_size": 151_936,
    "tie_word_embeddings": True, "initializer_range": 0.02,
}  # fmt: skip


def make(folder: str) -> None:
    """Its cache has the default 512 positions. Seeded weights never end an answer."""
    project = new_dvc_project(Path(folder).resolve(), batch_sizes=[1], benchmark={})
    saved = project.folder / "data/model"
    tiny.generator("qwen2", QWEN, eos_token_id=1).bfloat16().save_pretrained(saved)
    letters = {letter: number for number, letter in enumerate(sorted(ByteLevel.alphabet()))}
    transformers.Qwen2Tokenizer(vocab=letters, merges=[]).save_pretrained(saved)
    tiny.write_table(project.folder / "data/texts.csv", text=tiny.prompts())
    project.configure(dataset={"calibration_samples": 0})
    shapes = {"prompt": 448, "output": 64}
    project.model(source="hf:data/model", data="data/texts.csv", shapes=shapes)


class Built:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).resolve()
        self.params = YAML(typ="safe").load(self.folder / "params.yaml")
        ((self.name, model),) = self.params["models"].items()
        source = model["source"].removeprefix("hf:")
        self.source = str(self.folder / source) if (self.folder / source).exists() else source
        self.dataset = self.folder / "models/dataset" / self.name
        wait_for(self.folder / "models/prepared" / self.name / "prepared.json")
        self.samples = SampleSet(self.dataset / "evaluation")

    def engine(self, precision: str, batch: int) -> Path:
        return self.folder / "models/engines" / self.name / precision / str(batch)


def wait_for(file: Path) -> None:
    while not file.exists():
        time.sleep(1)


def texts(built: Built) -> None:
    preprocessing = Preprocessing.load(built.dataset / "preprocessing")
    task = task_class(preprocessing.task)(preprocessing, built.dataset / "preprocessing")
    items = read_raw(built.dataset / "items")
    prepared = built.folder / "models/prepared" / built.name / "prepared.json"
    most = json.loads(prepared.read_text())["interface"]["loop"]["output"]
    expected = dict(zip(items, greedy_texts(built.source, items.values(), most), strict=True))
    for batch in built.params["batch_sizes"]:
        wait_for((folder := built.engine("fp32", batch)) / Manifest.FILE)
        loaded, same = open_model(folder, Manifest.load(folder)), 0
        for chunk in batches(built.samples, batch):
            rows = [each.arrays for each in (chunk * batch)[:batch]]
            feed = {n: np.concatenate([row[n] for row in rows]) for n in rows[0] if n != FORCED}
            for sample, tokens in zip(chunk, loaded.run(feed)["tokens"], strict=False):
                text = task.decode([{"tokens": tokens[None]}], [sample.about]).text
                same += text == expected[sample.number]
        print(f"{built.name} fp32, batch {batch}: {same} of {len(items)} texts are equal.")


def median_ms(call) -> float:
    times = []
    for _ in range(RUNS + 1):
        started = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times[1:])


def compiled(built: Built, batch: int, steps: int):
    """Without the padding that every row has, which only a static engine needs."""
    config = transformers.AutoConfig.from_pretrained(built.source)
    kind = getattr(transformers, config.architectures[0])
    model = kind(config).half().cuda().eval()
    model.generation_config = transformers.GenerationConfig.from_pretrained(built.source)
    feed = first_batch(built.samples, batch)
    used = feed[MASK].any(0) if IDS in feed else slice(None)
    given = {name: array[:, used] for name, array in feed.items() if name != FORCED}
    options = {"do_sample": False, "num_beams": 1, "cache_implementation": "static"}
    # Whisper's three opening tokens are steps of ours, and a prompt of theirs.
    count = steps - 3 * (config.model_type == "whisper")
    options |= {"min_new_tokens": count, "max_new_tokens": count}

    def run() -> None:
        tensors = {name: torch.from_numpy(array).cuda() for name, array in given.items()}
        tensors = {n: t.half() if t.is_floating_point() else t for n, t in tensors.items()}
        model.generate(**tensors, **options).cpu()

    for _ in range(3):
        run()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"], "generate did not compile."
    weights = 2 * sum(each.numel() for each in model.get_decoder().parameters())
    return run, weights


def bandwidth() -> float:
    """Bytes a millisecond, read and written by a copy on the device."""
    source = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 20 * 2**30 / median_ms(lambda: [*(target.copy_(source) for _ in range(10)), sync()])


def first_batch(samples: SampleSet, batch: int) -> dict:
    rows = samples.batch(batch)
    return {name: np.concatenate([row.arrays[name] for row in rows]) for name in rows[0].arrays}


def sync() -> None:
    torch.cuda.synchronize()


def loaded(built: Built, batch: int, feed: dict) -> list:
    """Each engine that is timed, with its kernels compiled."""
    wait_for(built.folder / "reports/results.json")
    found = []
    for precision in (each for each in built.params["precisions"] if each != "fp32"):
        folder = built.engine(precision, batch)
        if (folder / "model.engine").exists():
            model = open_model(folder, manifest := Manifest.load(folder))
            model.run(feed)
            found.append((precision, manifest, model.driver.generator))
    return found


def speed(built: Built, steps: int = 64, only: int = 0) -> None:
    for batch in [only] if only else built.params["batch_sizes"]:
        theirs, weights = compiled(built, batch, steps)
        feed = first_batch(built.samples, batch)
        del feed[FORCED]
        for precision, manifest, generator in loaded(built, batch, feed):

            def ours(count: int = steps, generator=generator, feed=feed) -> None:
                list(generator.tokens(feed, count))

            with gpu_lock(cuda.bus_id(), Use.TIME, seconds=120):
                first, whole, other = median_ms(lambda: ours(1)), median_ms(ours), median_ms(theirs)
                encoded = (
                    2
                    * batch
                    * sum(map(math.prod, manifest.interface.driver.options["encoded"].values()))
                )
                least = (weights + encoded) / bandwidth()
            token = (whole - first) / (steps - 1)
            print(
                f"{built.name} {precision}, batch {batch}, {steps} steps: {whole:.1f} ms against "
                f"{other:.1f}, {other / whole:.2f} times the speed; "
                f"{1000 * batch * steps / whole:.0f} tokens a second; first token {first:.2f} ms, "
                f"then {token:.3f} ms, {least / token:.1%} of what memory allows in fp16; "
                f"{manifest.engine_bytes / 2**20:.0f} MiB.",
                flush=True,
            )


def size(built: Built) -> None:
    config = transformers.AutoConfig.from_pretrained(built.source)
    with torch.device("meta"):
        weights = 2 * getattr(transformers, config.architectures[0])(config).num_parameters()
    for bundle in (built.folder / "models/package/bundles").iterdir():
        files = {*bundle.rglob("*")} - {*bundle.glob("cpu/**/*")}
        total = sum(file.stat().st_size for file in files if file.is_file())
        print(
            f"{bundle.name}, less its CPU graph: {total / 2**20:.0f} MiB, {total / weights:.3f} "
            f"times its {weights / 2**20:.0f} MiB of fp16 weights."
        )


def kernels(built: Built) -> None:
    model = open_model(folder := built.engine("fp16", 1), Manifest.load(folder))
    model.run(first_batch(built.samples, 1))
    print_kernels(model.driver.timed_launches()[0])


def print_kernels(step) -> None:
    """Each one's median in microseconds, in the order in which they run."""
    with gpu_lock(cuda.bus_id(), Use.TIME), profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(RUNS):
            step.launch()
        step.stream.wait()
    events = (event for event in trace.events() if event.device_type.name == "CUDA")
    ordered = sorted(events, key=lambda event: event.time_range.start)
    count = len(ordered) // RUNS
    for at, event in enumerate(ordered[:count]):
        times = (each.time_range.elapsed_us() for each in ordered[at::count])
        print(f"{statistics.median(times):7.1f} {event.name.partition('_0x')[0][:90]}")


if __name__ == "__main__":
    what, folder, *numbers = sys.argv[1:]
    if what == "make":
        make(folder)
    else:
        commands = {"texts": texts, "speed": speed, "size": size, "kernels": kernels}
        commands[what](Built(folder), *map(int, numbers))
