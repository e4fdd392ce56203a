"""Labels as people write them, to class numbers."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trtforge.datasets.reader import Context
from trtforge.datasets.tables import open_text
from trtforge.errors import TrtforgeError, listed, nearest
from trtforge.inputs import existing_file

LABEL_HEADINGS = ("label", "labels", "class", "category", "target", "class_id", "class_name")


WHOLE = r"[+-]?\d+([.,]0*)?"
DECIMAL = r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?|nan|-?inf"


@dataclass
class Labelling:
    values: dict[str, Any]
    """For each label, what a sample carries. Labels that are left out are not used."""
    classes: list[list[str]]
    notes: list[str] = field(default_factory=list)


def read_classes(given: str | list[str]) -> list[list[str]]:
    """Class names in the order of the model's output, from a list or a file with one a line."""
    if isinstance(given, str):
        with open_text(existing_file(given, "the list of classes")) as stream:
            given = [line.strip() for line in stream if line.strip()]
    return [[name] for name in given]


def read_labels(labels: Iterable[str], context: Context) -> Labelling:
    """Class numbers where the labels are classes. Otherwise a metric gets them as written."""
    counts, task, classes = Counter(labels), context.task, context.classes
    if all(re.fullmatch(WHOLE, label) for label in counts):
        return number_labels(counts, classes)
    known = {plain_name(name) for names in classes for name in names}
    if all(plain_name(label) in known for label in counts):
        return number_labels(counts, classes)
    amounts = all(re.fullmatch(DECIMAL, label) for label in counts)
    if amounts and task == "classification":
        example = next(label for label in counts if not re.fullmatch(WHOLE, label))
        raise TrtforgeError(
            f"the label {example} is neither a class number nor a class name.",
            "Correct the labels, or set `task: other` and score them with a `metric`.",
        )
    if amounts and context.settings.has_metric:
        return Labelling({label: float(label.replace(",", ".")) for label in counts}, classes)
    if amounts:
        return Labelling(
            {}, classes, ["The labels are no classes, so only a `metric` could use them."]
        )
    # With no task to say so, only labels that recur are taken for classes.
    recur = 2 * len(counts) <= counts.total() and not classes
    if task == "classification" or not context.settings.has_metric or (task is None and recur):
        return number_labels(counts, classes)
    return Labelling({label: label for label in counts}, classes)


def as_written(label: Any) -> Any:
    """A label that is a number, as that number."""
    if isinstance(label, str) and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", label):
        return float(label) if "." in label else int(label)
    return label or None


def number_labels(labels: Iterable[str], classes: list[list[str]]) -> Labelling:
    """By the model's class names, as numbers, or else in sorted order as training tools do."""
    distinct = sorted(set(labels))
    owners = defaultdict(set)
    for number, names in enumerate(classes):
        for name in names:
            owners[plain_name(name)].add(number)
    unknown = [label for label in distinct if plain_name(label) not in owners]
    if not unknown:
        if shared := [label for label in distinct if len(owners[plain_name(label)]) > 1]:
            raise TrtforgeError(
                f"more than one of the model's classes is called {listed(shared)}.",
                "Label by class number, or list the names under `classes`.",
            )
        return Labelling({label: min(owners[plain_name(label)]) for label in distinct}, classes)
    numeric = [label for label in distinct if re.fullmatch(WHOLE, label)]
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
            f"{nearest(plain_name(unknown[0]), owners)}",
            "List your names under `classes`, in the order of the model's output, or set "
            "`labels: none`.",
        )
    if len({plain_name(label) for label in distinct}) < len(distinct):
        raise TrtforgeError(
            f"some labels differ only in case, spacing or a full stop: {listed(distinct)}.",
            "Spell each one way.",
        )
    return Labelling(
        {label: number for number, label in enumerate(distinct)},
        classes or [[label] for label in distinct],
        [f"Classes are numbered in the sorted order of their names: {listed(distinct, 4)}."],
    )


def plain_name(name: str) -> str:
    """A class name without its case, spacing and full stop."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return " ".join(words).removesuffix(".")
