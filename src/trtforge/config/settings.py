"""What each stage may know of the parameters. Its cache key holds exactly this."""

from pydantic import BaseModel

from trtforge.config.limits import Tolerance
from trtforge.config.params import (
    Benchmark,
    Dataset,
    Gate,
    ImagePreprocess,
    Range,
    RuntimeName,
    Task,
    TorchInput,
)


class Gpu(BaseModel):
    name: str
    compute_capability: str
    memory_mib: int
    driver: str


class Runtime(BaseModel):
    name: RuntimeName
    version: str

    def __str__(self) -> str:
        return f"{'TensorRT-RTX' if self.name == 'tensorrt-rtx' else 'TensorRT'} {self.version}"


class Machine(BaseModel):
    cpu: str
    runtime: Runtime
    gpu: Gpu | None
    """The GPU, if there is one and the runtime accepts it."""
    no_gpu_reason: str = ""
    gpu_refused: bool = False


class Target(BaseModel):
    """What an engine is built with, and for."""

    runtime: Runtime
    gpu: Gpu | None = None
    """None for an engine that the runtime finishes compiling on whichever GPU loads it."""
    plugins: list[str] = []


class ExportSettings(BaseModel):
    source: str
    revision: str | None = None
    checkpoint: str | None = None
    inputs: dict[str, TorchInput] = {}
    shapes: dict[str, Range] = {}
    opset: int = 20


class GraphSettings(BaseModel):
    onnxruntime_ops: list[str] = []


class DatasetSettings(GraphSettings):
    data: str
    calibration_data: str | None = None
    labels: str | None = None
    classes: str | list[str] | None = None
    preprocess: ImagePreprocess | None = None
    tokenizer: str | None = None
    shapes: dict[str, Range] = {}
    batch_axis: dict[str, int] = {}
    task: Task | None = None
    has_metric: bool = False
    sampling: Dataset = Dataset()


class SupportSettings(BaseModel):
    precision: str
    target: Target


class LowerSettings(GraphSettings):
    precision: str
    calibration: str = "max"
    keep_fp32: list[str] = []
    keep_16bit: list[str] = []


class BuildSettings(BaseModel):
    target: Target
    optimization_level: int = 3
    workspace_mib: int | None = None
    batch_range: tuple[int, int] | None = None
    """Set where one engine serves every batch size."""


class ValidateSettings(GraphSettings):
    tolerance: Tolerance
    metric: str | None = None
    always_emulate: bool = False
    gpu: Gpu | None = None


class BenchmarkSettings(BaseModel):
    method: Benchmark = Benchmark()
    gpu: Gpu | None = None


class BaselineSettings(GraphSettings):
    method: Benchmark = Benchmark()
    cpu: str


class ReportSettings(BaseModel):
    models: list[str]
    precisions: list[str]
    batch_sizes: list[int]
    machine: Machine
    method: Benchmark
    budgets: Gate
    versions: dict[str, str]
    inputs_digest: str
    """The checksum of every other stage's key, by which a stale report is known."""


class GateSettings(BaseModel):
    budgets: Gate
