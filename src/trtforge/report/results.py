"""The format of `results.json`."""

from typing import ClassVar, Literal

from pydantic import BaseModel, Field

from trtforge.benchmark.statistics import Conditions, Latency, Layer, Throughput
from trtforge.config.data import Task
from trtforge.config.recipe import Recipe
from trtforge.config.timing import Benchmark
from trtforge.engine.settings import Machine
from trtforge.search.record import Trial
from trtforge.stored import Document
from trtforge.validate.findings import Accuracy


class Row(BaseModel):
    model: str
    precision: str
    batch: int
    status: Literal["passed", "failed", "unsupported"]
    reason: str | None = None
    validated_on: Literal["engine", "emulation"] | None = None
    gpu: str | None = None
    """The one that validated and timed the engine, as it named itself then."""
    fault: Literal["precision", "tensorrt"] | None = None
    refused: list[str] = []
    """For a cell that passed, each budget of the gate that it misses."""
    recommended: bool = False
    engine: str | None = None
    engine_sha256: str | None = None
    engine_bytes: int | None = None
    latency_ms: Latency | None = None
    end_to_end_ms: Latency | None = None
    samples_per_second: float | None = None
    streams: list[Throughput] = []
    """With more than one at once."""
    conditions: Conditions | None = None
    device_memory_bytes: int | None = None
    build_seconds: float | None = None
    load_seconds: float | None = None
    multiply_add_share: dict[str, float] = {}
    weight_share: dict[str, float] = {}
    accuracy: Accuracy | None = None
    emulation: Accuracy | None = None
    recipe: Recipe | None = None
    trials: list[Trial] = []
    layers: list[Layer] = Field(default=[], exclude=True)
    """For the page only."""
    notes: list[str] = []

    @property
    def verdict(self) -> str:
        """The status, unless the gate refuses an engine that passed."""
        return "refused" if self.refused and self.status == "passed" else self.status


class Baseline(BaseModel):
    """The fp32 graph in ONNX Runtime on the CPU."""

    model: str
    batch: int
    end_to_end_ms: Latency | None
    samples_per_second: float | None


class Serving(BaseModel):
    """The way to run one model that gives the most samples per second."""

    precision: str
    batch: int
    streams: int
    samples_per_second: float
    p99_ms: float


class ModelSummary(BaseModel):
    data: str
    task: Task | None
    labelled: bool
    evaluation_samples: int
    calibration_samples: int
    class_names: dict[int, str] = {}
    """Of the classes that the rows mention."""
    source_sha256: str = ""
    samples_sha256: str = ""
    serving: Serving | None = None
    notes: list[str] = []


class Results(Document):
    FILE: ClassVar[str] = "results.json"

    results: list[Row]
    baselines: list[Baseline] = []
    models: dict[str, ModelSummary] = {}
    machine: Machine
    method: Benchmark = Benchmark()
    max_p99_ms: float | None = None
    versions: dict[str, str] = {}
    notes: list[str] = []
    """About the project as a whole: the settings that had no effect."""
    inputs_digest: str = ""

    def groups(self) -> dict[tuple[str, int], list[Row]]:
        """The rows that compete: those of one model at one batch size."""
        grouped: dict[tuple[str, int], list[Row]] = {}
        for row in self.results:
            grouped.setdefault((row.model, row.batch), []).append(row)
        return grouped
