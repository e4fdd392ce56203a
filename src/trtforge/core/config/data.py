"""The parameters that describe a model's inputs and its data."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trtforge.core.config.fields import (
    AnyCase,
    Count,
    Numbers,
    Positive,
    Section,
    as_list,
)

MAX_SAMPLES = 1_000_000
LEAST_EVALUATED = 6  # What the smallest data set leaves.


class Range(Section):
    """The least, the usual and the largest size of an axis."""

    min: Annotated[int, Field(ge=0)]
    opt: Count
    max: Count

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.min <= self.opt <= self.max:
            raise ValueError("min, opt and max must not decrease")
        return self

    @classmethod
    def only(cls, size: int) -> "Range":
        """The range of one size."""
        return cls.model_construct(min=size, opt=size, max=size)

    def within(self, limit: int) -> Self:
        """With no size past a limit."""
        return self.model_copy(update={key: min(size, limit) for key, size in self})


class ImagePreprocess(Section):
    """Resize, crop, then `(pixel * scale - mean) / std`."""

    resize: Annotated[Literal["crop", "stretch", "letterbox"], AnyCase] | None = None
    """None is the task's own way, which for most is `crop`."""
    crop_fraction: Annotated[float, Field(gt=0, le=2)] = 1.0
    fill: Annotated[list[Annotated[int, Field(ge=0, le=255)]], BeforeValidator(as_list)] = [114]
    """The colour of what the image leaves uncovered, as a grey level or as red, green and blue."""
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic", "lanczos"], AnyCase] = (
        "bilinear"
    )
    antialias: bool = True
    """True is Pillow's and torchvision's way of shrinking an image, and false is OpenCV's."""
    channels: Annotated[Literal["rgb", "bgr"], AnyCase] = "rgb"
    scale: Positive = 1 / 255
    mean: Numbers = [0.0]
    std: Annotated[list[Positive], BeforeValidator(as_list)] = [1.0]

    @model_validator(mode="after")
    def _has_a_filter(self) -> Self:
        if not self.antialias and self.interpolation != "bilinear":
            raise ValueError("`antialias: false` goes only with `interpolation: bilinear`")
        return self


IMAGENET = ImagePreprocess(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])


class AudioPreprocess(Section):
    """How audio becomes a model's input."""

    sample_rate: Count = 16_000
    normalize: bool = True
    """Each window to a mean of 0 and a variance of 1."""


class TorchInput(Section):
    """The shape and type of one argument of a PyTorch module."""

    shape: list[Count | str]
    dtype: Literal["float32", "int64", "int32", "uint8", "bool"] = "float32"


def _enough(count: int) -> int:
    if count < LEAST_EVALUATED:
        raise ValueError(
            f"{count} is too few to show that an engine is right. Give at least {LEAST_EVALUATED}"
        )
    return count


class Dataset(Section):
    """How the data is divided into samples to evaluate and to calibrate on."""

    calibration_samples: Annotated[int, Field(ge=0, le=10_000)] = 64
    evaluation_samples: Annotated[int, Field(le=MAX_SAMPLES), AfterValidator(_enough)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0
