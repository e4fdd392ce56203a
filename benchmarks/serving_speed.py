"""What a caller gets from ResNet-18 at fp16, against the targets. It needs a GPU.

    python benchmarks/serving_speed.py FOLDER IMAGES [PART...]

IMAGES holds a JPEG file for each of ImageNet's 1,000 classes, in class order. The parts are
`build`, which makes the project in FOLDER, `arrays`, `files`, `threads`, `memory` and `pytorch`.

The targets: from host arrays, `Engine.run` has 50% of its rate from GPU tensors, and 80% with
uint8. From files, `Predictor` has 1.5 times PyTorch's rate, and 80% of the slower of its decoder
and its engine, with top-1 within 0.3 points of the reference. 32 threads get 4 times the rate of
one. Memory stays flat.
"""

import itertools
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from common import new_dvc_project

from trtforge import Engine, Predictor, TrtforgeError
from trtforge.core.batching import chunks
from trtforge.evaluate.benchmark.items import rate_alone
from trtforge.project import Cell
from trtforge.report.package.bundle import write_bundle
from trtforge.report.results import Results
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.nvjpeg import JpegDecoder
from trtforge.serve.jpeg_files import plain_jpeg

MODEL, BATCH, SAMPLES = "resnet18.a1_in1k", 32, 2048
PASSES = 5


def rate(count: int, call: Callable[[], object], rounds: int = 5) -> float:
    """Things a second: the median of some calls, after one to warm up."""
    seconds = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return count / statistics.median(seconds[1:])


def build(folder: Path, files: list[Path], **keys: object) -> None:
    project = new_dvc_project(folder, precisions=["fp16", "auto"], batch_sizes=[BATCH])
    rows = "".join(f"{file.name},{number}\n" for number, file in enumerate(files))
    (folder / "data/labels.csv").write_text(f"file,label\n{rows}")
    project.model(source=f"timm:{MODEL}", data=str(files[0].parent), labels="data/labels.csv")
    project.model(classes=[file.stem for file in files])
    project.model(input_type="uint8", recipes={BATCH: {}}, **keys)
    project.configure(benchmark={"duration_s": 1}, dataset={"evaluation_samples": len(files)})
    print(project.command("trtforge", "run").stdout[-4000:])


def bundle(folder: Path) -> Path:
    """That of fp16 with float inputs, whichever engine is recommended."""
    results, out = Results.load(folder / "reports"), folder / "fp16 bundle"
    row = next(r for r in results.results if (r.precision, r.batch) == ("fp16", BATCH))
    row.engine = str(folder / str(row.engine))
    shutil.rmtree(out, ignore_errors=True)
    cell = Cell("net", "fp16", BATCH)
    write_bundle(results, row, folder / cell.dataset, folder / cell.validation, None, out)
    return out


def arrays(folder: Path, files: list[Path]) -> None:
    import torch

    pixels = np.random.default_rng(0).integers(256, size=(SAMPLES, 3, 224, 224), dtype=np.uint8)
    for precision, host in (("fp16", pixels.astype(np.float32)), ("auto", pixels)):
        with Engine.load(folder / f"models/engines/net/{precision}/{BATCH}") as engine:
            ours, most = (
                rate(SAMPLES, lambda given=given: engine.run(given))
                for given in (host, torch.from_numpy(host).cuda())
            )
        print(f"Engine.run, {host.dtype}: {ours:,.0f}/s, {ours / most:.0%} of {most:,.0f}/s.")


def files_to_labels(folder: Path, files: list[Path]) -> None:
    jpegs = list(chunks(filter(None, map(plain_jpeg, files)), BATCH))
    cuda.activate()
    decoders = [JpegDecoder(cuda.Stream()) for _ in range(6)]

    def decode(batch: list) -> None:
        cuda.activate()
        (decoder := decoders.pop()).decode(batch)
        decoders.append(decoder)

    each = sum(map(len, jpegs)) / len(jpegs)
    alone = {n: each * rate_alone(decode, jpegs, n, 1) for n in (6, 1, 3, 6)}
    print(f"The decoder alone, on {sum(map(len, jpegs))} files in memory, by threads: {alone}")
    row = Results.load(folder / "reports").groups()["net", BATCH][0]
    print(f"The engine alone: {row.samples_per_second:,.0f}/s.")
    print(f"The reference's top-1: {row.scores['top1'].reference:.1%}.")
    for on_gpu in (True, False):
        with Predictor.load(path := bundle(folder), gpu_decoding=on_gpu) as predictor:
            labels = [answer[0]["label"] for answer in predictor(files)]
            once = rate(len(files), lambda: predictor(files), PASSES if on_gpu else 1)
            long = rate(PASSES * len(files), lambda: predictor(files * PASSES), 2) if on_gpu else 0
        names = (path / "labels.txt").read_text("utf-8").splitlines()
        top1 = np.mean([label == name for label, name in zip(labels, names, strict=True)])
        print(f"Predictor, {on_gpu=}: {once:,.0f}/s; {long:,.0f}/s in {PASSES} passes; {top1:.1%}.")


def threads(folder: Path, files: list[Path]) -> None:
    with Predictor.load(bundle(folder)) as predictor:
        expected, wrong = dict(zip(files, predictor(files), strict=True)), []

        def send(file: Path) -> None:
            wrong.extend([file] * (predictor([file]) != [expected[file]]))

        one, many = (rate_alone(send, files, count, 2) for count in (1, 32))
    print(
        f"One thread: {one:,.0f}/s. 32: {many:,.0f}/s, {many / one:.1f} times; {len(wrong)} wrong."
    )


def memory(folder: Path, files: list[Path], count: int = 100_000) -> None:
    whole = files[0].read_bytes()
    items = [
        *files,
        b"",
        b"no image",
        whole[: len(whole) // 2],
        whole.replace(b"\xff\xdb", b"\xff\xe5"),
    ]
    with Predictor.load(bundle(folder)) as predictor:
        errors, source = 0, itertools.islice(itertools.cycle(items), count)
        for number, answer in enumerate(predictor.stream(source, errors="return"), 1):
            errors += isinstance(answer, TrtforgeError)
            if number % (count // 10) == 0:
                host, free = psutil.Process().memory_info().rss >> 20, cuda.free_bytes() >> 20
                print(f"{number:,} items, {errors} bad: host {host} MiB, GPU {free} MiB free.")


class Photos:
    def __init__(self, files: list[Path]) -> None:
        from torchvision.transforms import v2

        resize = v2.Resize(235, v2.InterpolationMode.BICUBIC)
        self.files, self.steps = files, v2.Compose([resize, v2.CenterCrop(224), v2.PILToTensor()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> object:
        from PIL import Image

        return self.steps(Image.open(self.files[index]).convert("RGB"))


def tuned_pytorch(files: list[Path], **options: object) -> Callable[[], list[int]]:
    """Its workers stay, send uint8, and go through all the passes without a break."""
    import timm
    import torch

    net = timm.create_model(MODEL, **options).cuda().half().eval()
    net = net.to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(net.pretrained_cfg[k]).cuda().view(3, 1, 1) for k in ("mean", "std"))
    classify = torch.compile(
        lambda x: net(((x / 255 - mean) / std).half()).argmax(1), dynamic=False
    )
    loader = torch.utils.data.DataLoader(
        Photos(files * PASSES), BATCH, num_workers=16, pin_memory=True, persistent_workers=True
    )
    batch = torch.zeros((BATCH, 3, 224, 224), dtype=torch.uint8, device="cuda")

    @torch.inference_mode()
    def run() -> list[int]:
        found = []
        for pixels in loader:
            batch[: len(pixels)].copy_(pixels, non_blocking=True)
            found.append(classify(batch)[: len(pixels)])
        return torch.cat(found).tolist()

    return run


def pytorch(folder: Path, files: list[Path], run: Callable[[], list[int]] | None = None) -> None:
    run = run or tuned_pytorch(files, pretrained=True)
    top1 = np.mean(run()[: len(files)] == np.arange(len(files)))
    print(f"PyTorch: {rate(PASSES * len(files), run, 2):,.0f}/s in {PASSES} passes; {top1:.1%}.")


PARTS = {
    "build": build, "arrays": arrays, "files": files_to_labels, "threads": threads,
    "memory": memory, "pytorch": pytorch,
}  # fmt: skip

if __name__ == "__main__":
    photos = sorted(Path(sys.argv[2]).resolve().glob("*.JPEG"))
    for part in sys.argv[3:] or PARTS:
        PARTS[part](Path(sys.argv[1]).resolve(), photos)
