"""Numbers as the report shows them."""

import math


def significant(value: float) -> str:
    """Three significant digits, and every digit before the point."""
    places = 2 - math.floor(math.log10(abs(float(f"{value:.3g}")))) if value else 0
    return f"{value:,.{max(0, places)}f}"


def ms(value: float) -> str:
    """Milliseconds, to the microsecond where that is more than three digits."""
    return f"{value:.3f}" if 0.1 <= value < 10 else significant(value)


def ratio(value: float) -> str:
    """One speed or time over another."""
    return f"{value:,.2f}\u00d7" if value >= 0.1 else f"{value:.2g}\u00d7"


def error(value: float) -> str:
    """A relative error."""
    return f"{value:.2e}" if value else "0"


def shares(by_type: dict[str, float]) -> str:
    """A type that is present never shows as 0%, nor one that is not alone as 100%."""

    def percent(share: float) -> str:
        return "<1%" if share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"

    if len(by_type) == 1:
        return next(iter(by_type))
    return ", ".join(f"{percent(share)} {kind}" for kind, share in by_type.items())
