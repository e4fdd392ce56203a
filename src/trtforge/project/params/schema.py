"""The schema of `params.yaml`. No stage imports it: each gets its own settings from its key."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    create_model,
    model_validator,
)

from trtforge import tasks
from trtforge.core.config.budgets import Budget
from trtforge.core.config.data import (
    AudioPreprocess,
    Dataset,
    ImagePreprocess,
    Range,
    TorchInput,
)
from trtforge.core.config.fields import (
    AnyCase,
    Count,
    Fraction,
    Names,
    NotNegative,
    Positive,
    Section,
    distinct,
)
from trtforge.core.config.limits import ScoreLimits
from trtforge.core.config.recipe import Auto, Calibration, InputType, Recipe
from trtforge.core.config.release import Gate, Package, Report
from trtforge.core.config.timing import Benchmark
from trtforge.core.errors import nearest
from trtforge.core.precisions import PRECISIONS
from trtforge.core.records.hardware import RuntimeName

MAX_CELLS = 1_000
MOST_BUCKETS = 8
MAX_BATCH = 65_536


# Which task a model has may show only once it is exported, so every task's options are known here.
Postprocess: Any = create_model(
    "Postprocess",
    __base__=Section,
    **{  # type: ignore[call-overload]
        key: (field.annotation, field)
        for name in tasks.TASKS
        for key, field in tasks.task_class(name).Options.model_fields.items()
    },
)


def _known_precision(value: str) -> str:
    if value.lower() not in PRECISIONS:
        raise ValueError(f'"{value}" is not a precision. {nearest(value, PRECISIONS)}')
    return value


def _known_task(value: str) -> str:
    if (name := value.replace("_", "-")) not in tasks.TASKS:
        close = [known for known in tasks.TASKS if known in name]
        meant = tasks.OTHER_NAMES.get(name) or max(close, key=len, default=name)
        advice = nearest(meant, tasks.TASKS)
        raise ValueError(f'"{value}" is not a task. {advice}')
    return name


def _known_rewrite(name: str) -> str:
    from trtforge.compiler.rewrites import all_rewrites  # It loads ONNX, which takes time.

    if name not in all_rewrites():
        raise ValueError(f'"{name}" is not a rewrite. {nearest(name, all_rewrites())}')
    return name


def _whole_number(value: Any) -> Any:
    # DVC puts the value into paths as it stands, so 8.0 and true are not 8 and 1.
    if isinstance(value, str) and value.isdecimal() and value == str(int(value)):
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise ValueError(f"{value!r} is not a whole number. Write a list such as [1, 8, 32]")
    return value


def _model_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise ValueError(
            "a model's name becomes a folder and a DVC stage, so it has at most 64 "
            'letters, digits, "_" and "-". Rename it'
        )
    return name


def _as_range(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 3:
        return dict(zip(("min", "opt", "max"), value, strict=True))
    return dict.fromkeys(("min", "opt", "max"), value) if isinstance(value, int) else value


def _as_torch_input(value: Any) -> Any:
    return {"shape": value} if isinstance(value, list) else value


PrecisionKey = Annotated[str, AfterValidator(_known_precision), AnyCase]


class PinnedRecipe(Recipe):
    """A recipe that the user gives, whose rewrites must exist."""

    rewrites: list[Annotated[str, AfterValidator(_known_rewrite), AnyCase]] = []


class Model(Section):
    """One model's block under `models`."""

    source: str
    data: str
    call: str | None = None
    keep_in_pytorch: Names = []
    revision: str | None = None
    checkpoint: str | None = None
    inputs: dict[str, Annotated[TorchInput, BeforeValidator(_as_torch_input)]] = {}
    shapes: dict[str, Annotated[Range, BeforeValidator(_as_range)]] = {}
    buckets: Annotated[int, Field(ge=2, le=MOST_BUCKETS)] | None = None
    batch_axis: dict[str, Annotated[int, Field(ge=0)] | Literal["none"]] = {}
    plugins: Names = []
    onnxruntime_ops: Names = []
    max_host_share: Fraction = 0.05

    calibration_data: str | None = None
    labels: str | None = None
    classes: str | list[str] | None = None
    preprocess: ImagePreprocess | None = None
    audio: AudioPreprocess | None = None
    postprocess: Postprocess = Postprocess()
    tokenizer: str | None = None
    depends_on: Names = []

    keep_fp32: Names = []
    keep_16bit: Names = []

    recipes: dict[Count, PinnedRecipe] = {}
    input_type: Annotated[InputType, AnyCase] | None = None
    task: Annotated[str, AfterValidator(_known_task), AnyCase] | None = None
    parity: bool = True
    metric: str | None = None
    scores: dict[Annotated[str, AnyCase], ScoreLimits] = {}
    accuracy: Budget = Budget()
    outputs: dict[str, Budget] = {}


class Export(Section):
    """The `export` block, for models that are exported from a framework."""

    opset: Annotated[int, Field(ge=18, le=23)] = 20


class Lower(Section):
    """The `lower` block, which says how a graph gets to a lower precision."""

    calibration: Annotated[Calibration, AnyCase] = "max"
    repair: bool | None = None
    repair_seconds: Positive = 300


class Build(Section):
    """The `build` block, which says how TensorRT builds each engine."""

    runtime: Annotated[Literal["auto"] | RuntimeName, AnyCase] = "auto"
    profile: Annotated[Literal["static", "dynamic"], AnyCase] = "static"
    optimization_level: Annotated[int, Field(ge=0, le=5)] = 3
    workspace_mib: Count | None = None
    timeout_s: Positive = 3600


class Validate(Section):
    """The `validate` block, which says how engines are compared with the reference."""

    tolerances: dict[PrecisionKey, Budget] = {}
    always_emulate: bool = False
    runs_under_load: Count = 3000
    workaround_seconds: NotNegative = 600


class Params(Section):
    """The whole of `params.yaml`."""

    models: Annotated[dict[Annotated[str, AfterValidator(_model_name)], Model], Field(min_length=1)]
    precisions: Annotated[
        list[Annotated[str, AfterValidator(_known_precision)]],
        Field(min_length=1),
        AfterValidator(distinct),
    ]
    """As the user spelled them, because DVC names stages and folders so."""
    batch_sizes: Annotated[
        list[Annotated[int, Field(gt=0, le=MAX_BATCH), BeforeValidator(_whole_number)]],
        Field(min_length=1),
        AfterValidator(distinct),
    ]
    export: Export = Export()
    dataset: Dataset = Dataset()
    lower: Lower = Lower()
    auto: Auto = Auto()
    build: Build = Build()
    validation: Validate = Field(default=Validate(), alias="validate")
    benchmark: Benchmark = Benchmark()
    report: Report = Report()
    gate: Gate = Gate()
    package: Package = Package()

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        cells = len(self.models) * len(self.precisions) * len(self.batch_sizes)
        if cells > MAX_CELLS:
            raise ValueError(
                f"models x precisions x batch_sizes makes {cells:,} cells, and the limit is "
                f"{MAX_CELLS:,}. Shorten a list, or split the project"
            )
        return self
