"""How engines are timed."""

from typing import Annotated

from pydantic import AfterValidator, Field

from trtforge.core.config.fields import NotNegative, Section, distinct

MAX_STREAMS = 32


class Benchmark(Section):
    """How long an engine is timed, and in which ways."""

    warmup_ms: NotNegative = 200
    duration_s: Annotated[float, Field(ge=0, le=600)] | None = None
    """None times until the median is known well enough."""
    iterations: Annotated[int, Field(ge=2, le=1_000_000)] = 10
    streams: Annotated[
        list[Annotated[int, Field(gt=0, le=MAX_STREAMS)]],
        Field(min_length=1),
        AfterValidator(distinct),
    ] = [1]
    cold_l2: bool = False
    export_times: bool = False
    items: bool = True
