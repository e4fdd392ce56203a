"""Figures as text that does not contradict what is said about them."""

ONLY_AGREEMENT = "The data has no labels, so that measures only agreement with the reference."


def beside(value: float, limit: float, percent: bool = False) -> tuple[str, str]:
    """A figure and its limit, with three significant digits or as many as tell them apart.

    A limit that someone typed is shown whole, and one that was computed is rounded too.
    """
    factor, unit = (100, "%") if percent else (1, "")
    for digits in range(3, 18):
        shown, bound = (float(f"{factor * number:.{digits}g}") for number in (value, limit))
        if value == limit or shown != bound:
            break
    written = f"{factor * limit:.{max(digits, 12)}g}"
    is_computed = float(written) != float(f"{factor * limit:.9g}")
    if is_computed and bound != factor:  # A limit just under 1 is never shown as 1.
        written = f"{bound:.15g}"
    return f"{shown:.15g}{unit}", f"{written}{unit}"


def disagreement(name: str, loss: float, most: float, lower_is_better: bool) -> str:
    """Say that a score against the reference's own answers is past its limit."""
    if lower_is_better:
        shown, limit = beside(loss, most)
        return f"The answers differ from the reference's by {shown} in {name}, and may by {limit}."
    shown, limit = beside(1 - loss, 1 - most, percent=True)
    return f"The answers agree with the reference's to {shown} by {name}, and need {limit}."


def percent(share: float) -> str:
    """To a tenth, and further where that would show a share as all or nothing."""
    for places in range(1, 10):
        if share in (0, 1) or 0 < round(100 * share, places) < 100:
            break
    return f"{100 * share:.{places}f}%"
