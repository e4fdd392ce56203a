"""The schema of `params.yaml`."""

import json
import re
from collections import Counter
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from trtforge.errors import nearest

MAX_CELLS = 1_000
MAX_BATCH = 65_536
MAX_SAMPLES = 1_000_000
MAX_STREAMS = 32

Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4", "auto"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
QUANTIZED = ("int8", "fp8", "int4")
Rewrite = Literal[
    "layernorm", "gelu", "tanh", "attention", "tokens", "patches", "stem", "channels", "shortcuts",
    "split", "projections",
]  # fmt: skip
Calibration = Literal["max", "entropy"]


def allows_tf32(precision: str) -> bool:
    """Only an fp32 engine multiplies in full. In others, the layers kept in fp32 use TF32."""
    return precision != "fp32"


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _known_precision(value: str) -> str:
    if value.lower() not in PRECISIONS:
        raise ValueError(f'"{value}" is not a precision. {nearest(value, PRECISIONS)}')
    return value


def _whole_number(value: Any) -> Any:
    # DVC puts the value into paths as it stands, so 8.0 and true are not 8 and 1.
    if isinstance(value, str) and value.isdecimal() and value == str(int(value)):
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise ValueError(f"{value!r} is not a whole number. Write a list such as [1, 8, 32]")
    return value


def _distinct(values: list[Any]) -> list[Any]:
    if repeated := [value for value, n in Counter(map(_lowered, values)).items() if n > 1]:
        raise ValueError(f"{repeated[0]} is listed twice. Remove one")
    return values


def _percent(value: float) -> float:
    if 0 < value <= 1:
        raise ValueError(f"it is in percent. For {value * 100:g}%, write {value * 100:g}")
    return value


def _model_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise ValueError(
            "a model's name becomes a folder and a DVC stage, so it has at most 64 "
            'letters, digits, "_" and "-". Rename it'
        )
    return name


AnyCase = BeforeValidator(_lowered)
Names = Annotated[list[str], BeforeValidator(_as_list)]
Numbers = Annotated[list[float], BeforeValidator(_as_list)]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """A block of parameters, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if data is None:  # A block whose lines are all commented out.
            return {}
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in known:
                raise UnknownKey(str(key), nearest(str(key), known))
        return {key: value for key, value in data.items() if value is not None}


class UnknownKey(ValueError):
    def __init__(self, key: str, advice: str) -> None:
        super().__init__(f"unknown key. {advice}")
        self.key = key


class Budget(Section):
    """How far an output may be from the reference. An unset limit is inherited."""

    relative_error: Positive | None = None
    worst_sample_error: Positive | None = None
    worst_channel_error: Positive | None = None
    worst_element_error: Positive | None = None
    min_cosine: Fraction | None = None
    min_agreement: Fraction | None = None
    max_top1_drop: NotNegative | None = None
    max_top5_drop: NotNegative | None = None
    max_metric_drop: NotNegative | None = None


class Range(Section):
    min: Count
    opt: Count
    max: Count

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.min <= self.opt <= self.max:
            raise ValueError("min, opt and max must not decrease")
        return self


def _as_range(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 3:
        return dict(zip(("min", "opt", "max"), value, strict=True))
    return dict.fromkeys(("min", "opt", "max"), value) if isinstance(value, int) else value


class ImagePreprocess(Section):
    """Resize, crop, then `(pixel * scale - mean) / std`."""

    resize: Annotated[Literal["crop", "stretch"], AnyCase] = "crop"
    crop_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic", "lanczos"], AnyCase] = (
        "bilinear"
    )
    channels: Annotated[Literal["rgb", "bgr"], AnyCase] = "rgb"
    scale: Positive = 1 / 255
    mean: Numbers = [0.0]
    std: Annotated[list[Positive], BeforeValidator(_as_list)] = [1.0]


class TorchInput(Section):
    shape: list[Count | str]
    dtype: Literal["float32", "int64", "int32", "uint8", "bool"] = "float32"


def _as_torch_input(value: Any) -> Any:
    return {"shape": value} if isinstance(value, list) else value


Task = Literal["classification", "embedding", "other"]
PrecisionKey = Annotated[Precision, AnyCase]


class Recipe(Section):
    """One way to make an engine: what `auto` searches for."""

    precision: Annotated[Literal["tf32", "fp16", "bf16", "int8", "fp8", "int4"], AnyCase] = "fp16"
    rewrites: list[Annotated[Rewrite, AnyCase]] = []
    calibration: Annotated[Calibration, AnyCase] | None = None
    keep_16bit: Names = []
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None

    def __str__(self) -> str:
        """As it is written in `params.yaml`."""
        given = self.model_dump(exclude_defaults=True)
        return json.dumps({"precision": self.precision} | given, ensure_ascii=False)


InputType = Literal["float16", "uint8"]


class Model(Section):
    source: str
    data: str
    revision: str | None = None
    checkpoint: str | None = None
    inputs: dict[str, Annotated[TorchInput, BeforeValidator(_as_torch_input)]] = {}
    shapes: dict[str, Annotated[Range, BeforeValidator(_as_range)]] = {}
    batch_axis: dict[str, Annotated[int, Field(ge=0)]] = {}
    plugins: Names = []
    onnxruntime_ops: Names = []

    calibration_data: str | None = None
    labels: str | None = None
    classes: str | list[str] | None = None
    preprocess: ImagePreprocess | None = None
    tokenizer: str | None = None
    depends_on: Names = []

    keep_fp32: Names = []
    keep_16bit: Names = []

    recipes: dict[Count, Recipe] = {}
    input_type: Annotated[InputType, AnyCase] | None = None
    task: Annotated[Task, AnyCase] | None = None
    metric: str | None = None
    accuracy: Budget = Budget()
    outputs: dict[str, Budget] = {}


class Export(Section):
    opset: Annotated[int, Field(ge=18, le=23)] = 20


class Dataset(Section):
    calibration_samples: Annotated[int, Field(gt=0, le=10_000)] = 64
    evaluation_samples: Annotated[int, Field(gt=0, le=MAX_SAMPLES)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0


class Lower(Section):
    calibration: Annotated[Calibration, AnyCase] = "max"
    repair: bool | None = None


class Auto(Section):
    seconds: Positive = 150
    precisions: Annotated[
        list[Annotated[Literal["fp16", "bf16", "int8", "fp8", "int4"], AnyCase]],
        Field(min_length=1),
        AfterValidator(_distinct),
    ] = ["fp16", "bf16", "fp8", "int8"]


RuntimeName = Literal["tensorrt", "tensorrt-rtx"]


class Build(Section):
    runtime: Annotated[Literal["auto"] | RuntimeName, AnyCase] = "auto"
    profile: Annotated[Literal["static", "dynamic"], AnyCase] = "static"
    optimization_level: Annotated[int, Field(ge=0, le=5)] = 3
    workspace_mib: Count | None = None


class Validate(Section):
    tolerances: dict[PrecisionKey, Budget] = {}
    always_emulate: bool = False


class Benchmark(Section):
    warmup_ms: NotNegative = 200
    duration_s: Annotated[float, Field(ge=0, le=600)] = 3
    iterations: Annotated[int, Field(ge=2, le=1_000_000)] = 10
    streams: Annotated[
        list[Annotated[int, Field(gt=0, le=MAX_STREAMS)]],
        Field(min_length=1),
        AfterValidator(_distinct),
    ] = [1]
    cold_l2: bool = False
    export_times: bool = False


class Report(Section):
    max_p99_ms: Positive | None = None
    beside: Names = []


class Gate(Section):
    require_engine: bool = False
    max_latency_ms: Positive | None = None
    max_engine_mib: Positive | None = None
    max_relative_error: Positive | None = None
    min_agreement: Fraction | None = None
    min_top1: Annotated[float, Field(ge=0, le=100), AfterValidator(_percent)] | None = None
    max_top1_drop: NotNegative | None = None


class Package(Section):
    allow_emulated: bool = False
    triton: bool = True


class Params(Section):
    models: Annotated[dict[Annotated[str, AfterValidator(_model_name)], Model], Field(min_length=1)]
    precisions: Annotated[
        list[Annotated[str, AfterValidator(_known_precision)]],
        Field(min_length=1),
        AfterValidator(_distinct),
    ]
    """As the user spelled them, because DVC names stages and folders so."""
    batch_sizes: Annotated[
        list[Annotated[int, Field(gt=0, le=MAX_BATCH), BeforeValidator(_whole_number)]],
        Field(min_length=1),
        AfterValidator(_distinct),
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
