"""What each stage may know of the parameters. Its cache key holds exactly this."""

from typing import Self

from pydantic import BaseModel

from trtforge.config.limits import Tolerance
from trtforge.config.params import (
    Auto,
    Benchmark,
    Calibration,
    Dataset,
    Gate,
    ImagePreprocess,
    InputType,
    Package,
    Range,
    Recipe,
    Report,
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


class Goal(GraphSettings):
    """What a search has to meet."""

    tolerance: Tolerance
    metric: str | None = None


class LowerSettings(GraphSettings):
    precision: str
    calibration: Calibration = "max"
    repair: Goal | None = None
    keep_fp32: list[str] = []
    keep_16bit: list[str] = []


class BuildSettings(BaseModel):
    target: Target
    optimization_level: int = 3
    workspace_mib: int | None = None
    batch_range: tuple[int, int] | None = None
    """Set where one engine serves every batch size."""

    def following(self, recipe: Recipe) -> Self:
        own = recipe.model_dump(include={"optimization_level"}, exclude_none=True)
        return self.model_copy(update=own)


class SearchSettings(BaseModel):
    lower: LowerSettings
    goal: Goal
    auto: Auto = Auto()
    recipes: dict[int, Recipe] = {}
    input_type: InputType | None = None
    gpu: Gpu | None = None
    code: str = ""
    """The checksum of the search's code and libraries, and of the user's metric."""


class BuildStageSettings(BaseModel):
    engine: BuildSettings
    search: SearchSettings | None = None
    """For `auto`."""


class ValidateSettings(Goal):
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
    report: Report
    versions: dict[str, str]
    inputs_digest: str
    """The checksum of every other stage's key, by which a stale report is known."""


class GateSettings(BaseModel):
    budgets: Gate


class PackageSettings(BaseModel):
    package: Package
