"""The kernels into which TensorRT-RTX fuses a model at fp16, and their traffic. It needs no GPU.

    python benchmarks/list_kernels.py FOLDER [--models NAME...] [--batch 32] [--rewrites NAME...]

With no `--rewrites`, each model of `speed_models.py` is counted plain and with all that apply. With
them, its kernels are listed in order; a name that holds Move, Tran or Repl is a copy. Traffic is
the activations that the kernels read and write. It shows what a rewrite saves, and is not a time.
"""

import argparse
import contextlib
import math
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import tensorrt_rtx as trt
from common import Project
from onnx import ModelProto
from speed_models import MODELS, WIDE, model_keys

from trtforge.compiler.build.network import parse
from trtforge.compiler.graph import files
from trtforge.compiler.precision.lower import open_lowering
from trtforge.core.config.recipe import Recipe
from trtforge.core.records.hardware import Target
from trtforge.evaluate.search.recipes import GraphFromRecipe
from trtforge.project import Cell
from trtforge.runtime.tensorrt import library

KERNEL = re.compile(
    r"^Name: (.*?), LayerType: (\w+), Inputs: (.*?)(?:Constants: .*?)?Outputs: (.*)", re.MULTILINE
)
TENSOR = re.compile(r"Dimensions: \[([-\d,]*)\],[^}]*?Datatype: (\w+)")
BYTES = {"Int64": 8, "Float": 4, "Int32": 4, "Half": 2, "BFloat16": 2}


class Kernel(NamedTuple):
    name: str
    kind: str
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]

    @property
    def megabytes(self) -> float:
        return 1e-6 * sum(
            math.prod(map(int, filter(None, sizes.split(",")))) * BYTES.get(dtype, 1)
            for sizes, dtype in self.inputs + self.outputs
        )


class Transcript(trt.ILogger):
    lines: list[str] = []

    def log(self, _: object, message: str) -> None:
        self.lines.append(message)


def kernels(model: ModelProto, dims: dict[str, Any]) -> list[Kernel]:
    target = Target(runtime=library.installed("tensorrt-rtx"))
    library.load(target.runtime.name).logger = transcript = Transcript()
    transcript.lines.clear()
    with tempfile.TemporaryDirectory() as scratch:
        builder, network, _parser = parse(files.save(model, Path(scratch)), target, dims)
        config = builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if builder.build_serialized_network(network, config) is None:
            raise SystemExit("\n".join(transcript.lines[-5:]))
    return [
        Kernel(name, kind, TENSOR.findall(inputs), TENSOR.findall(outputs))
        for name, kind, inputs, outputs in KERNEL.findall("\n".join(transcript.lines))
        if kind not in ("signal", "wait")
    ]


def recipes_of(folder: Path, name: str, batch: int) -> tuple[GraphFromRecipe, dict[str, Any]]:
    """What makes the model's graphs, and their inputs' sizes. It is exported once for a folder."""
    cell = Cell("net", "fp16", 1)
    few = {"calibration_samples": 4, "evaluation_samples": 6}
    project = Project(folder / name, batch_sizes=[1], dataset=few)
    project.model(**model_keys(name))
    if not (project.folder / cell.support).exists():
        project.until("prepare").until("support", "support")
    with contextlib.chdir(project.folder):
        folders = (each.resolve() for each in (cell.prepared, cell.calibration, cell.support))
        plain = open_lowering(cell.settings("lower"), *folders)
    feed = next(plain.feeds())
    return GraphFromRecipe(plain, {}, None, batch), {n: (batch, *feed[n].shape[1:]) for n in feed}


def total(found: list[Kernel]) -> str:
    return f"{len(found)} kernels, {sum(each.megabytes for each in found):.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=WIDE)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rewrites", nargs="*")
    given = parser.parse_args()
    for name in given.models:
        graphs, dims = recipes_of(given.folder.resolve(), name, given.batch)
        for rewrites in ([], graphs.applicable) if given.rewrites is None else [given.rewrites]:
            found = kernels(graphs.make(Recipe(rewrites=rewrites))[0].model, dims)
            for each in found if given.rewrites is not None else ():
                sizes = " ".join(f"[{sizes}] {dtype}" for sizes, dtype in each.outputs)
                print(f"{each.megabytes:7.1f} {each.kind:12} {each.name[-70:]} {sizes}")
            print(f"{name}, {' '.join(rewrites) or 'plain'}: {total(found)}", flush=True)


if __name__ == "__main__":
    main()
