"""The format of `results.json`."""

import math
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

from trtforge.core.config.recipe import Recipe
from trtforge.core.config.timing import Benchmark
from trtforge.core.records.hardware import Machine
from trtforge.core.records.library import LibraryTiming, Parity
from trtforge.core.records.load_test import LoadTest
from trtforge.core.records.search import Trial
from trtforge.core.stored import Document
from trtforge.evaluate.benchmark.statistics import Conditions, ItemRate, Latency, Layer, Throughput
from trtforge.evaluate.validate.findings import Accuracy, GpuDecoding, Score
from trtforge.report.source import ModelSource
from trtforge.runtime.drivers import driver_class


class PartSummary(BaseModel):
    """One part of a split model, with its share of the work and its time."""

    runs_on: Literal["engine", "host"]
    multiply_adds: float
    """Its share of the model's."""
    because_of: list[str] = []
    ms: float | None = None
    """An engine's GPU time, or a host part's time on the host's clock."""


class Row(BaseModel):
    """The results of one cell."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    model: str
    precision: str
    batch: int
    status: Literal["passed", "failed", "unsupported"]
    reason: str | None = None
    validated_on: Literal["engine", "emulation"] | None = None
    gpu: str | None = None
    """The one that validated and timed the engine, as it named itself then."""
    fault: Literal["precision", "tensorrt"] | None = None
    load_test: LoadTest | None = None
    workaround: str | None = None
    """What was changed, where the engine was rebuilt around a fault of TensorRT's."""
    refused: list[str] = []
    """For a cell that passed, each budget of the gate that it misses."""
    recommended: bool = False
    engine: str | None = None
    engine_sha256: str | None = None
    engine_bytes: int | None = None
    latency_ms: Latency | None = None
    end_to_end_ms: Latency | None = None
    samples_per_second: float | None = None
    item_rate: ItemRate | None = None
    """From raw items to answers, by the way that a bundle of this engine takes."""
    gpu_decoding: GpuDecoding | None = None
    streams: list[Throughput] = []
    """With more than one at once."""
    conditions: Conditions | None = None
    device_memory_bytes: int | None = None
    build_seconds: float | None = None
    load_seconds: float | None = None
    multiply_add_share: dict[str, float] = {}
    weight_share: dict[str, float] = {}
    time_share: dict[str, float] = {}
    """That of each kind of kernel."""
    least_ms: dict[str, float] = {}
    """What the card's specification allows, by `arithmetic` and by `memory`."""
    accuracy: Accuracy | None = None
    emulation: Accuracy | None = None
    parts: list[PartSummary] = []
    """For a split model, whose `latency_ms` is then that of the whole, transfers included."""
    driver: str = "single"
    driver_figures: dict[str, int | float | None] | None = Field(default=None, alias="loop")
    """What the driver timed beside the whole, such as the first token of a model that generates."""
    recipe: Recipe | None = None
    trials: list[Trial] = []
    layers: list[Layer] = Field(default=[], exclude=True)
    """For the page only."""
    notes: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _name_the_driver(cls, stored: Any) -> Any:
        """Stored results may name none. Their `loop` and their `parts` show which it was."""
        if isinstance(stored, dict) and "driver" not in stored:
            name = "loop" if stored.get("loop") else "sequence" if stored.get("parts") else "single"
            return stored | {"driver": name}
        return stored

    @property
    def is_timed_whole(self) -> bool:
        """Whether `latency_ms` is the whole program's on the host's clock, and not GPU time."""
        return not driver_class(self.driver).exposes_engine

    @property
    def driver_columns(self) -> list[tuple[str, str, float | None]]:
        """The key, heading and value of each of the driver's own columns."""
        figures, columns = self.driver_figures or {}, driver_class(self.driver).columns
        return [(key, heading, figures.get(key)) for key, heading in columns.items()]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def headline(self) -> str:
        """The precision, and what the engine is where that name alone would mislead."""
        named = self.recipe.precision if self.recipe else self.precision
        remarks = [named] if self.recipe else []
        for what, shares in (
            ("multiply-adds", self.multiply_add_share),
            ("weights", self.weight_share),
        ):
            most = max(shares, key=shares.__getitem__, default=named)
            if most != named and (named, most) != ("tf32", "fp32"):
                place = "on the host" if most == "host" else f"in {most}"
                remarks.append(f"{math.floor(100 * shares[most])}% of {what} {place}")
        remarks += ["with a workaround"] * bool(self.workaround)
        remarks += ["with a part on the host"] * bool(self.parts)
        return f"{self.precision} ({', '.join(remarks)})" if remarks else self.precision

    @computed_field  # type: ignore[prop-decorator]
    @property
    def scores(self) -> dict[str, Score]:
        """The task's and the user's own, each with the reference's."""
        return self.accuracy.scores if self.accuracy else {}

    @property
    def engine_ms(self) -> float | None:
        """For a split model, the GPU time of its engines alone."""
        return sum(part.ms or 0 for part in self.parts if part.runs_on == "engine") or None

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
    """Where a model came from, and the data that it was judged on."""

    data: str
    task: str | None
    labelled: bool
    evaluation_samples: int
    calibration_samples: int
    held_out: int = 0
    """So many of the evaluation samples do not judge a precision that calibrates on them."""
    class_names: dict[int, str] = {}
    """Of the classes that the rows mention."""
    source: ModelSource | None = None
    source_sha256: str = ""
    """That of the exported graph and its weights."""
    samples_sha256: str = ""
    serving: Serving | None = None
    parity: Parity | None = None
    library: LibraryTiming | None = None
    notes: list[str] = []


class Results(Document):
    """Every cell's row, with the machine and the method that gave it."""

    FILE: ClassVar[str] = "results.json"

    results: list[Row]
    baselines: list[Baseline] = []
    models: dict[str, ModelSummary] = {}
    machine: Machine
    method: Benchmark = Benchmark(duration_s=3)
    """Stored results that name no method were timed for this long."""
    max_p99_ms: float | None = None
    versions: dict[str, str] = {}
    notes: list[str] = []
    """About the project as a whole: the settings that had no effect."""
    inputs_digest: str = ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def stopping_rule(self) -> Literal["adaptive", "duration"]:
        """Whether each timing ran until its median was known, or for `method.duration_s`."""
        return "adaptive" if self.method.duration_s is None else "duration"

    def groups(self) -> dict[tuple[str, int], list[Row]]:
        """The rows that compete: those of one model at one batch size."""
        grouped: dict[tuple[str, int], list[Row]] = {}
        for row in self.results:
            grouped.setdefault((row.model, row.batch), []).append(row)
        return grouped
