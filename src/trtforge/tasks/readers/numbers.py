"""Numbers as people and spreadsheets write them in cells."""

import math
import re
from collections.abc import Collection, Iterable

from trtforge.core.errors import TrtforgeError
from trtforge.tasks.readers.list_cells import NUMBER, parse_cell

TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
WITH_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Whether some cell's comma can only be a decimal one, and no cell has a decimal point."""
    found = False
    for cell in cells:
        if "." in cell and re.fullmatch(NUMBER, cell):
            return False
        found |= bool(WITH_COMMA.fullmatch(cell)) and not GROUPED.fullmatch(cell)
    return found


def number_in(cell: str, decimal_commas: bool = False) -> float | None:
    """None unless the cell is one finite number, or a word such as `true`."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    text = text.replace(",", ".") if decimal_commas else text
    if not re.fullmatch(NUMBER, text):
        return TRUTHS.get(text.lower())
    return float(text) if math.isfinite(float(text)) else None


def entries_in(label: str) -> list[str] | None:
    """The entries of a label that is written as a list, each as text."""
    value = parse_cell(label, "a label")
    return [str(each).strip() for each in value] if isinstance(value, list) else None


def numbers_in(labels: Collection[str]) -> dict[str, list[float]]:
    """The numbers of each label, which is one number or a list of them."""
    cells = {
        label: entries_in(label) or re.split(r"\s*[;|]\s*|,?\s+", label.strip()) for label in labels
    }
    commas = has_decimal_commas(cell for own in cells.values() for cell in own)
    found: dict[str, list[float]] = {}
    for label, own in cells.items():
        for cell in own:
            if (number := number_in(cell, commas)) is None:
                raise TrtforgeError(
                    f'the label "{label[:80]}" is not a number, or a list of numbers.',
                    "Write numbers such as 1234.5, with no unit and no thousands separator. Or "
                    "set `labels: none`.",
                )
            found.setdefault(label, []).append(number)
    return found
