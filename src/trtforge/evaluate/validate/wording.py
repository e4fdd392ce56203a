"""Figures as text that does not contradict what is said about them."""


def beside(value: float, limit: float, percent: bool = False) -> tuple[str, str]:
    """A figure and its limit, with three significant digits or as many as tell them apart."""
    factor, unit = (100, "%") if percent else (1, "")
    for digits in range(3, 18):
        shown, bound = (float(f"{factor * number:.{digits}g}") for number in (value, limit))
        if value == limit or shown != bound:
            break
    return f"{shown:.15g}{unit}", f"{factor * limit:.{max(digits, 12)}g}{unit}"


def percent(share: float) -> str:
    """To a tenth, and further where that would show a share as all or nothing."""
    for places in range(1, 10):
        if share in (0, 1) or 0 < round(100 * share, places) < 100:
            break
    return f"{100 * share:.{places}f}%"
