"""What `speed.py` times `auto` against. Call each function in a model's project.

These need NVIDIA ModelOpt: `pip install --group rivals`.
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

import speed_models
import torch

from trtforge.compiler.build.engine import build_safely
from trtforge.compiler.graph import files
from trtforge.compiler.precision.lower import open_lowering
from trtforge.core.config.recipe import Recipe
from trtforge.core.isolation import isolated
from trtforge.core.records.graph import PreparedInfo
from trtforge.core.tensors import Arrays
from trtforge.project import Cell
from trtforge.project.steps.search import open_recipes
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import Use, gpu_lock
from trtforge.runtime.tensorrt.plan import Plan
from trtforge.runtime.tensorrt.profiles import shapes_for
from trtforge.runtime.tensorrt.runner import Runner

BY_HAND, FIRST, TORCH = "by hand", "first release", "torch.compile"
# The models that the first release was tuned on. Each of its winners had all of these that applied.
FIRST_MODELS = ["resnet50", "vit", "bert"]
FIRST_REWRITES = [
    "layernorm", "gelu", "tanh", "attention", "tokens", "patches", "stem", "channels", "shortcuts",
    "split", "projections",
]  # fmt: skip


def build_by_hand(cells: list[Cell]) -> None:
    """ModelOpt's AutoCast at its defaults, on the opset 20 export."""
    export = (cells[0].export / files.MODEL).resolve()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # It writes files there.
        from modelopt.onnx.autocast import convert_to_mixed_precision

        converted = convert_to_mixed_precision(str(export), "fp16", keep_io_types=True)
    for cell in cells:
        _build(BY_HAND, converted, cell)


def build_first(cells: list[Cell]) -> None:
    """The first release's winning recipe."""
    cell = cells[0]
    settings = cell.settings("search")
    plain = open_lowering(settings.lower, cell.prepared, cell.calibration, cell.support)
    for cell in cells:
        graphs = open_recipes(settings, plain, cell.support, cell.batch)
        _build(FIRST, graphs.make(Recipe(rewrites=FIRST_REWRITES))[0].model, cell)


def engine_file(rival: str, cell: Cell) -> Path:
    return Path(f"{rival} {cell.batch}.engine")


def _build(rival: str, model: Any, cell: Cell) -> None:
    shapes = shapes_for(PreparedInfo.load(cell.prepared).interface, cell.batch, cell.batch)
    with tempfile.TemporaryDirectory() as scratch:
        graph = files.save(model, Path(scratch))
        build_safely(graph, shapes, cell.settings("build").engine, True, engine_file(rival, cell))
    if cell.settings("search").gpu:
        isolated("TensorRT", _compile_kernels, rival, cell)


def _compile_kernels(rival: str, cell: Cell) -> None:
    open_engine(rival, cell).plan.keep_kernels()


def open_engine(rival: str, cell: Cell) -> Runner:
    file, runtime = engine_file(rival, cell), cell.settings("build").engine.target.runtime
    with gpu_lock(cuda.bus_id(), Use.LOAD):
        return Runner(Plan(file.read_bytes(), runtime, cache_name=str(file.resolve())))


class Compiled:
    """A model in fp16, compiled for one shape. It is launched as a CUDA graph, as an engine is."""

    def __init__(self, name: str, feed: Arrays) -> None:
        module = getattr(speed_models, name)().half()
        with gpu_lock(cuda.bus_id(), Use.LOAD):
            module, self._inputs = module.cuda(), [torch.tensor(x).cuda() for x in feed.values()]
            self.stream, self._graph = cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.set_stream(stream := torch.cuda.ExternalStream(self.stream.address))
        with torch.no_grad(), ExitStack() as held:
            self._model = torch.compile(module, dynamic=False, backend=_inductor_then_lock(held))
            for _ in range(3):
                self._run()
            with torch.cuda.graph(self._graph, stream=stream):
                self._run()

    def _run(self) -> None:
        self._model(*(x.half() if x.is_floating_point() else x for x in self._inputs))

    def launch(self, transfers: bool) -> None:
        self._graph.replay()

    def kernels(self) -> dict[str, float]:
        """The ms that each kernel takes in one run, over all its calls."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._graph.replay()
            torch.cuda.synchronize()
        times = Counter[str]()
        for event in profile.events():
            times[event.name] += event.device_time / 1000
        return dict(times.most_common())


def _inductor_then_lock(held: ExitStack) -> Callable[..., Any]:
    """The default backend. It compiles on the CPU, and tunes its kernels on their first run."""
    from torch._inductor.compile_fx import compile_fx

    def backend(graph: Any, inputs: Any) -> Any:
        held.close()
        compiled = compile_fx(graph, inputs)
        held.enter_context(gpu_lock(cuda.bus_id(), Use.RUN))
        return compiled

    return backend
