"""A precision's default limits, with the user's budgets on top."""

from trtforge.core.config.fields import Fraction, NotNegative, Positive, Section
from trtforge.core.config.limits import HALF_WRONG, Limits
from trtforge.core.precisions import PRECISIONS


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


def limits_for(precision: str, *budgets: Budget, built: str | None = None) -> Limits:
    """A later budget overrides an earlier one.

    Where `auto` has `built` an engine of some precision, the stricter defaults of the two hold.
    """
    defaults = PRECISIONS[precision], PRECISIONS[built or precision]
    error = min(each.relative_error for each in defaults)
    agreement = max(each.min_agreement for each in defaults)
    given = {k: v for b in budgets for k, v in b.model_dump(exclude_none=True).items()}
    asked = list(given)
    error = given.setdefault("relative_error", error)
    ceiling = max(HALF_WRONG, error)
    derived = {
        "worst_sample_error": min(4 * error, ceiling),
        "worst_channel_error": min(10 * error, ceiling),
        "worst_element_error": min(10 * error, ceiling),
        "min_agreement": agreement,
    }
    return Limits(**(derived | given), asked=asked)
