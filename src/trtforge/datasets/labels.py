"""Labels as people write them, to class numbers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from trtforge.datasets.tables import open_text
from trtforge.errors import TrtforgeError, listed, nearest
from trtforge.inputs import existing_file

LABEL_HEADINGS = ("label", "labels", "class", "category", "target", "class_id", "class_name")


@dataclass
class Labelling:
    numbers: dict[str, int]
    classes: list[list[str]]
    notes: list[str] = field(default_factory=list)


def read_classes(given: str | list[str]) -> list[list[str]]:
    """Class names in the order of the model's output, from a list or a file with one a line."""
    if isinstance(given, str):
        with open_text(existing_file(given, "the list of classes")) as stream:
            given = [line.strip() for line in stream if line.strip()]
    return [[name] for name in given]


def number_labels(labels: Iterable[str], classes: list[list[str]]) -> Labelling:
    """By the model's class names, as numbers, or else in sorted order as training tools do."""
    distinct = sorted(set(labels))
    owners = defaultdict(set)
    for number, names in enumerate(classes):
        for name in names:
            owners[_plain(name)].add(number)
    unknown = [label for label in distinct if _plain(label) not in owners]
    if not unknown:
        if shared := [label for label in distinct if len(owners[_plain(label)]) > 1]:
            raise TrtforgeError(
                f"more than one of the model's classes is called {listed(shared)}.",
                "Label by class number, or list the names under `classes`.",
            )
        return Labelling({label: min(owners[_plain(label)]) for label in distinct}, classes)
    numeric = [label for label in distinct if re.fullmatch(r"[+-]?\d+([.,]0*)?", label)]
    if numeric == distinct:
        return Labelling({label: int(re.split("[.,]", label)[0]) for label in distinct}, classes)
    if numeric:
        words = [label for label in distinct if label not in numeric]
        raise TrtforgeError(
            f"the labels mix class numbers with names: {listed(words)}.", "Use one or the other."
        )
    if classes and (unknown != distinct or len(distinct) != len(classes)):
        raise TrtforgeError(
            f"the model has no class called {listed(unknown)}. "
            f"{nearest(_plain(unknown[0]), owners)}",
            "List your names under `classes`, in the order of the model's output, or set "
            "`labels: none`.",
        )
    if len({_plain(label) for label in distinct}) < len(distinct):
        raise TrtforgeError(
            f"some labels differ only in case, spacing or a full stop: {listed(distinct)}.",
            "Spell each one way.",
        )
    return Labelling(
        {label: number for number, label in enumerate(distinct)},
        classes or [[label] for label in distinct],
        [f"Classes are numbered in the sorted order of their names: {listed(distinct, 4)}."],
    )


def _plain(name: str) -> str:
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return " ".join(words).removesuffix(".")
