"""Recipes, and the parameters of the search for one."""

import json
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from trtforge.core.config.fields import AnyCase, Names, Positive, Section, as_list, distinct
from trtforge.core.errors import nearest
from trtforge.core.precisions import QUANTIZED, SIXTEEN_BIT

RECIPE_PRECISIONS = ("tf32", *SIXTEEN_BIT, *QUANTIZED)
Calibration = Literal["max", "entropy"]
InputType = Literal["float16", "uint8"]


def _one_of(*names: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f'"{name}" cannot be used here. {nearest(name, names)}')
        return name

    return AfterValidator(check)


class Recipe(Section):
    """One way to make an engine: what `auto` searches for."""

    precision: Annotated[str, _one_of(*RECIPE_PRECISIONS), AnyCase] = "fp16"
    rewrites: list[Annotated[str, AnyCase]] = []
    """The names of rewrites, which are checked where `params.yaml` is read."""
    skip: Annotated[list[Annotated[str, AnyCase]], BeforeValidator(as_list)] = []
    """Places where a rewrite is left out, such as `split 7x7`."""
    calibration: Annotated[Calibration, AnyCase] | None = None
    keep_16bit: Names = []
    keep_fp32: Names = []
    fp32_sums: bool = False
    """Whether fp16 matmuls add up in fp32."""
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None

    def __str__(self) -> str:
        """As it is written in `params.yaml`."""
        given = self.model_dump(exclude_defaults=True)
        return json.dumps({"precision": self.precision} | given, ensure_ascii=False)


class Auto(Section):
    """How long the search for a recipe may take, and which precisions it tries."""

    seconds: Positive = 150
    precisions: Annotated[
        list[Annotated[str, _one_of(*SIXTEEN_BIT, *QUANTIZED), AnyCase]],
        Field(min_length=1),
        AfterValidator(distinct),
    ] = ["fp16", "bf16", "fp8", "int8"]
