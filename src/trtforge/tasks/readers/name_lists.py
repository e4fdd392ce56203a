"""Files with a class name or a token on each line, where a line's position is its number."""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

from trtforge.core.errors import TrtforgeError
from trtforge.core.inputs import open_text

SPACES = " \t"
"""Other white space, such as a no-break space or a form feed, can be a name of its own."""
Fits = Callable[[list[str]], bool]
"""Says whether the model could have these classes. One that has no name is an empty string."""


def read_lines(file: Path) -> list[str]:
    """Each line as it is written. Only a line feed or a carriage return ends one."""
    with open_text(file) as stream:
        return [line.rstrip("\r\n") for line in stream]


def names_of(lines: list[str], file: Path, fits: Fits) -> list[str]:
    """Class names, in order. A class that has an empty line is named by its number."""
    names = _numbered([line.strip(SPACES) for line in lines], file, fits)
    return [name or lines[number] or str(number) for number, name in enumerate(names)]


def tokens_of(lines: list[str], file: Path, fits: Fits) -> list[str]:
    """A speech model's tokens, in order. A space is a token, and may start one."""
    filled = [line.rstrip(SPACES) for line in lines if line.strip(SPACES)]
    # Kaldi and k2 write each token's number after it.
    numbered = [re.fullmatch(rf"(.*)[ \t]{number}", line) for number, line in enumerate(filled)]
    if filled[1:] and all(numbered):
        return [match[1].rstrip(SPACES) or " " for match in numbered if match]
    # Once the space has a token, a line of spaces is only an empty line.
    has_space = any(line in ("|", "<space>") or line.startswith("▁") for line in filled)
    tokens = []
    for line in lines:
        is_space = set(line) == {" "} and not has_space
        has_space |= is_space
        tokens.append(" " if is_space else line.rstrip(SPACES))
    # An empty line may be the blank, or a space that an editor removed, so it is never a token.
    return _numbered(tokens, file, fits, may_be_unnamed=False)


def characters_of(lines: list[str], file: Path, fits: Fits) -> list[str]:
    """A text recogniser's characters, in order. A file of one line is those of that line."""
    if len(filled := [line for line in lines if line.strip(SPACES)]) == 1:
        return list(filled[0])
    characters = [line if line == " " else line.strip(SPACES) for line in lines]
    for number, character in enumerate(characters, 1):
        if character != " " and any(space in character for space in SPACES):
            raise TrtforgeError(
                f"{file}, line {number}, has several words.", "Write one character on each line."
            )
    return _numbered(characters, file, fits, may_be_unnamed=False)


def _numbered(lines: list[str], file: Path, fits: Fits, may_be_unnamed: bool = True) -> list[str]:
    """An empty line between names may or may not count. The model's size must say which."""
    last = max((number for number, line in enumerate(lines, 1) if line), default=0)
    lines, names = lines[:last], list(filter(None, lines))
    if len(names) == len(lines) or (fits(names) and not fits(lines)):
        return names
    if may_be_unnamed and fits(lines) and not fits(names):
        return lines
    raise TrtforgeError(
        f"{file}, line {lines.index('') + 1}, is blank. It may stand for a class, which would "
        "change the number of every later one.",
        "Remove the line, or write that class's name on it."
        + ("" if may_be_unnamed else " The space is <space>, and CTC's blank is <blank>."),
    )


def plain_name(name: str) -> str:
    """A class name without its case, spacing and full stop."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return " ".join(words).removesuffix(".")
