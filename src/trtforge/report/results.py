"""The format of `results.json`."""

import math
from datetime import datetime
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

from trtforge.core.config.recipe import Recipe
from trtforge.core.config.timing import Benchmark
from trtforge.core.records.hardware import Machine
from trtforge.core.records.library import LibrarySpeed, LibraryTiming, Parity
from trtforge.core.records.load_test import LoadTest
from trtforge.core.records.search import Trial
from trtforge.core.stored import Document
from trtforge.evaluate.benchmark.statistics import Conditions, ItemRate, Latency, Layer, Throughput
from trtforge.evaluate.calls.records import ModuleResult
from trtforge.evaluate.validate.findings import Accuracy, GpuDecoding, Score
from trtforge.report.source import ModelSource
from trtforge.runtime.drivers import driver_class


class PartSummary(BaseModel):
    """One part of a split model, with its share of the work and its time."""

    runs_on: Literal["engine", "host"]
    multiply_adds: float
    """Its share of the model's."""
    because_of: list[str] = []
    has_kernels: bool = False
    """Whether trtforge's own kernels run a host part on the GPU."""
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
    repaired: list[str] = []
    """The layers that were kept in fp32, where a 16-bit cell passed only so."""
    fp32_sums: bool = False
    """Whether repair made its matmuls add up in fp32."""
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
    modules: list[ModuleResult] = []
    """For a model with `call`, whose `latency_ms` is then that of the whole call."""
    driver: str = "single"
    driver_figures: dict[str, int | float | None] | None = Field(default=None, alias="loop")
    """What the driver timed beside the whole, such as the first token of a model that generates."""
    recipe: Recipe | None = None
    trials: list[Trial] = []
    layers: list[Layer] = Field(default=[], exclude=True)
    """For the page only."""
    notes: list[str] = []

    @property
    def is_repaired(self) -> bool:
        """Whether the cell passed only with something kept in fp32."""
        return bool(self.repaired) or self.fp32_sums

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
        return bool(self.modules) or not driver_class(self.driver).exposes_engine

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
        recipe = self.recipe or Recipe()
        count = len(self.repaired) + len(recipe.keep_fp32)
        kept = ["sums"] if (self if self.is_repaired else recipe).fp32_sums else []
        kept += [f"{count} layer{'s' if count > 1 else ''}"] if count else []
        if kept:
            remarks.append(f"repaired with {' and '.join(kept)} in fp32")
        remarks += ["with a workaround"] * bool(self.workaround)
        if self.parts:
            is_kernels = {p.has_kernels for p in self.parts if p.runs_on == "host"} == {True}
            remarks.append(f"with a part {'in GPU kernels' if is_kernels else 'on the host'}")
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
    """The way to run one model that gives the most items a second, or else the most samples."""

    precision: str
    batch: int
    streams: int
    samples_per_second: float
    p99_ms: float
    items_per_second: float | None = None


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

    @property
    def library_name(self) -> str:
        """The model's own library, with its version where that is known."""
        names = (record.library for record in (self.library, self.parity) if record)
        return next(filter(None, names), "the model's own library")


class Results(Document):
    """Every cell's row, with the machine and the method that gave it."""

    FILE: ClassVar[str] = "results.json"

    results: list[Row]
    baselines: list[Baseline] = []
    models: dict[str, ModelSummary] = {}
    machine: Machine
    method: Benchmark = Benchmark(duration_s=3)
    """Stored results that name no method were timed for this long."""
    timed_at: datetime | None = None
    """When the latest timing was made. It is an input's, so the same inputs give the same file."""
    allow_emulated: bool = False
    max_p99_ms: float | None = None
    versions: dict[str, str] = {}
    notes: list[str] = []
    """About the project as a whole: the settings that had no effect."""
    inputs_digest: str = ""

    @model_validator(mode="after")
    def _mark_agreement(self) -> Self:
        """Stored results may not say which of their scores only measure agreement."""
        for row in self.results:
            if row.accuracy and row.model in self.models and not self.models[row.model].labelled:
                row.accuracy.mark_unlabelled()
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def gate(self) -> Literal["passed", "closed"]:
        """It passes if every model has an engine to ship at every batch size."""
        ready = (any(row.recommended for row in rows) for rows in self.groups().values())
        return "passed" if all(ready) else "closed"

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

    def is_packaged(self, row: Row) -> bool:
        """Whether the package stage makes a bundle of a row."""
        is_proven = row.validated_on == "engine" or self.allow_emulated
        return row.recommended and is_proven and self.gate == "passed"

    def library_speed(self, row: Row) -> LibrarySpeed | None:
        """The speed of the model's own library at a row's batch size."""
        library = self.models[row.model].library if row.model in self.models else None
        return next((s for s in library.speeds if s.batch == row.batch), None) if library else None

    def speedup(self, row: Row) -> float | None:
        """A row's items a second over those of the model's own library."""
        theirs = self.library_speed(row)
        if row.item_rate and theirs and theirs.items_per_second:
            return row.item_rate.items_per_second / theirs.items_per_second
        return None

    def without_samples(self) -> Self:
        """A copy that may name the user's samples and holds none, for files that git tracks."""
        copy = self.model_copy(deep=True)
        for row in copy.results:
            for accuracy in filter(None, (row.accuracy, row.emulation)):
                accuracy.forget_samples()
        for summary in copy.models.values():
            if summary.parity:
                summary.parity.shown = []
        return copy
