"""The parameters of the report, the gate and the package."""

from typing import Annotated

from pydantic import AfterValidator, Field

from trtforge.core.config.fields import Fraction, Names, NotNegative, Positive, Section


def _percent(value: float) -> float:
    if 0 < value <= 1:
        raise ValueError(f"it is in percent. For {value * 100:g}%, write {value * 100:g}")
    return value


class Report(Section):
    """What the report recommends and shows."""

    max_p99_ms: Positive | None = None
    beside: Names = []


class Gate(Section):
    """The budgets that an engine must meet to be shipped."""

    require_engine: bool = False
    max_latency_ms: Positive | None = None
    max_engine_mib: Positive | None = None
    max_relative_error: Positive | None = None
    min_agreement: Fraction | None = None
    min_top1: Annotated[float, Field(ge=0, le=100), AfterValidator(_percent)] | None = None
    max_top1_drop: NotNegative | None = None


class Package(Section):
    """What goes into the bundles, and which engines may."""

    allow_emulated: bool = False
    triton: bool = True
    cpu: bool = True
