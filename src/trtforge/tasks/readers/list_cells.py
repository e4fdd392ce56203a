"""Cells that hold a list or a dict, as JSON, Python, pandas and NumPy write them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from trtforge.core.errors import TrtforgeError

STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
TOKEN = re.compile(
    rf"dtype=[^,)]*|shape=\([\d, ]*\)|[A-Za-z_][\w.]*\(?|{STRING}|{NUMBER}|\.\.\.|\S"
)
WRAPPER = re.compile(r"(array|tensor|list|np\.\w+)\(")
"""NumPy and PyTorch write a value inside a call, as in `array(['a'], dtype=object)`."""
ENDS = {"[": "]", "{": "}", "(": ")"}


def parse_cell(cell: str, where: str) -> list[Any] | dict[Any, Any] | None:
    """The list or dict that a cell holds, or None if it is plain text. A tuple becomes a list."""
    cell = cell.strip()
    if not cell or ENDS.get(cell[0]) != cell[-1]:
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    try:
        value = ast.literal_eval(_as_python(cell))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    if isinstance(value, tuple):  # Numbers in brackets, such as (1, 2), are ordinary prose.
        is_strings = value and all(isinstance(each, str) for each in value)
        return list(value) if is_strings else None
    if isinstance(value, list) and ... in value[1:-1]:
        raise TrtforgeError(
            f'{where} holds a list that NumPy shortened with "...", so entries are lost.',
            "Turn the arrays into lists before saving, or save the table as JSON Lines.",
        )
    return value if isinstance(value, list | dict) and value != [...] else None


def _as_python(cell: str) -> str:
    """Without NumPy's calls, and with the commas that it leaves out between a list's entries.

    Python would take `['a' 'b']` for the one string "ab".
    """
    pieces: list[str] = []
    brackets: list[str] = []
    follows_value = False
    for match in TOKEN.finditer(cell):
        if (token := match[0]) in ("'", '"'):
            raise ValueError("a string does not end")
        if token.startswith(("dtype=", "shape=")):
            if pieces[-1] == ",":
                pieces.pop()
            continue
        token = "(" if WRAPPER.fullmatch(token) else token
        starts_value = token not in (",", ":", *ENDS.values())
        if starts_value and follows_value:
            if brackets[-1:] != ["["] or not cell[match.start() - 1].isspace():
                raise ValueError("two values have no comma between them")
            pieces.append(",")
        pieces.append(token)
        if token in ENDS:
            brackets.append(token)
        elif token in ENDS.values() and brackets:
            brackets.pop()
        follows_value = token not in (",", ":", *ENDS)
    return " ".join(pieces)
