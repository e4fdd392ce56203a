"""The least work that shows that a runtime and a GPU go together."""

import tempfile
from pathlib import Path

import numpy as np

from trtforge.compiler.build.engine import build
from trtforge.compiler.build.support import SHAPES, tiny_graph
from trtforge.compiler.graph import files
from trtforge.core.records.hardware import BuildSettings, Target
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import HANG_S, Use, gpu_lock
from trtforge.runtime.tensorrt import library
from trtforge.runtime.tensorrt.plan import Plan
from trtforge.runtime.tensorrt.runner import Runner


def run_tiny_engine(target: Target) -> None:
    """Build and run one matmul, in fp16 as Turing needs. Call it in a process of its own."""
    library.check_driver(target.runtime, cuda.find_gpu())
    shape, settings = SHAPES["MatMul"][0], BuildSettings(target=target)
    with (
        tempfile.TemporaryDirectory() as scratch,
        gpu_lock(cuda.bus_id(), Use.RUN, seconds=HANG_S),
    ):
        file = files.save(tiny_graph("MatMul", "fp16"), Path(scratch))
        serialized = build(file, {"x": (shape, shape, shape)}, settings)
        Runner(Plan(serialized, target.runtime)).run({"x": np.ones(shape, np.float16)})
