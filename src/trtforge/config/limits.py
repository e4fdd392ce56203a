"""The limits that validation applies: defaults per precision, with the user's budgets on top."""

from pydantic import BaseModel, Field

from trtforge.config.params import Budget

# Relative error and top-1 agreement. The 16-bit errors are 13 to 20 units of rounding.
DEFAULTS = {
    "fp32": (1e-4, 0.999),
    "tf32": (1e-2, 0.99),
    "fp16": (1e-2, 0.99),
    "bf16": (5e-2, 0.97),
    "int8": (1e-1, 0.95),
    "fp8": (1e-1, 0.95),
    "int4": (1e-1, 0.95),
    "auto": (5e-2, 0.97),
}
# A sample, channel or element that is half wrong is wrong at any precision.
HALF_WRONG = 0.5
ERRORS = ("relative_error", "worst_sample_error", "worst_channel_error", "worst_element_error")


class Limits(BaseModel):
    relative_error: float
    worst_sample_error: float
    worst_channel_error: float
    worst_element_error: float
    min_agreement: float
    min_cosine: float | None = None
    max_top1_drop: float = 1.0
    max_top5_drop: float | None = None
    max_metric_drop: float = 0.01
    min_likely_agreement: float = Field(default=0, exclude=True)
    """For searches, whose few samples would often pass `min_agreement` by luck."""


def limits_for(precision: str, *budgets: Budget) -> Limits:
    """A later budget overrides an earlier one."""
    error, agreement = DEFAULTS[precision]
    given = {k: v for b in budgets for k, v in b.model_dump(exclude_none=True).items()}
    error = given.setdefault("relative_error", error)
    ceiling = max(HALF_WRONG, error)
    derived = {
        "worst_sample_error": min(4 * error, ceiling),
        "worst_channel_error": min(10 * error, ceiling),
        "worst_element_error": min(10 * error, ceiling),
        "min_agreement": agreement,
    }
    return Limits(**(derived | given))


class Tolerance(BaseModel):
    """The limits for one model at one precision."""

    default: Limits
    outputs: dict[str, Limits] = {}

    def of(self, output: str) -> Limits:
        return self.outputs.get(output, self.default)
