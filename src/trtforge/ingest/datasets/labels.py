"""Labels as people write them, to class numbers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trtforge.compiler.graph import files
from trtforge.core.errors import TrtforgeError, listed, nearest
from trtforge.core.inputs import existing_file
from trtforge.ingest.datasets.reader import Context
from trtforge.tasks import task_class
from trtforge.tasks.readers.list_cells import parse_cell
from trtforge.tasks.readers.name_lists import plain_name, read_lines

LABEL_HEADINGS = ("label", "labels", "class", "category", "target", "class_id", "class_name")


WHOLE = r"[+-]?\d+([.,]0*)?"
DECIMAL = r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?|nan|-?inf"


@dataclass
class Labelling:
    """The class number, or the value, that each written label stands for."""

    values: dict[str, Any]
    """For each label, what a sample carries. Labels that are left out are not used."""
    classes: list[list[str]]
    notes: list[str] = field(default_factory=list)


def read_classes(given: str | list[str]) -> list[list[str]]:
    """Class names as they are written, from a list or from a file with one a line."""
    if isinstance(given, str):
        given = read_lines(existing_file(given, "the list of classes"))
    return [[name] for name in given]


def settle_classes(context: Context) -> None:
    """Decide what the spaces and blank lines in a file of classes mean for this model."""
    if not (isinstance(file := context.settings.classes, str) and file):
        return

    task = task_class(context.task)

    def fits(names: list[str]) -> bool:
        outputs = files.load(context.export / files.MODEL, weights=False).graph.output
        sizes = {dim.dim_value for each in outputs for dim in each.type.tensor_type.shape.dim}
        return any(len(names) + extra in sizes for extra in task.values_beside_classes)

    lines = [names[0] for names in context.classes]
    context.classes = [[name] for name in task.listed_classes(lines, Path(file), fits)]
    if not context.classes:
        raise TrtforgeError(f"{file} names no class.", "Write one name on each line.")


def read_labels(labels: Iterable[str], context: Context) -> Labelling:
    """Class numbers where the labels are classes. Otherwise a metric gets them as written."""
    counts = Counter(labels)
    if context.parses_labels:
        context.written_labels += counts
        return Labelling({label: label for label in counts}, context.classes)
    known = {plain_name(name) for names in context.classes for name in names}
    lists = {
        label: value
        for label in counts
        if plain_name(label) not in known
        and isinstance(value := parse_cell(label, "a label"), list)
    }
    if lists and context.settings.has_metric and not context.has_class_labels:
        is_single = all(len(value) == 1 for value in lists.values())
        if context.task or not is_single:
            return Labelling({label: label for label in counts}, context.classes)
    for label, value in lists.items():
        if len(value) != 1:
            raise TrtforgeError(
                f"the label {label[:80]} is a list of {len(value)}, and a sample has one class.",
                "Give each sample one label, or list this one under `classes` if it is a name. "
                "Or set `task: multi-label-classification` or `task: regression`, or set "
                "`labels: none`.",
            )
    meant = {label: str(lists[label][0]).strip() if label in lists else label for label in counts}
    found = _read_single(Counter(meant[label] for label in counts.elements()), known, context)
    values = {label: found.values[one] for label, one in meant.items() if one in found.values}
    return replace(found, values=values)


def _read_single(counts: Counter[str], known: set[str], context: Context) -> Labelling:
    task, classes = context.task, context.classes
    if all(re.fullmatch(WHOLE, label) for label in counts):
        return number_labels(counts, classes)
    if all(plain_name(label) in known for label in counts):
        return number_labels(counts, classes)
    amounts = all(re.fullmatch(DECIMAL, label) for label in counts)
    if amounts and context.has_class_labels:
        example = next(label for label in counts if not re.fullmatch(WHOLE, label))
        raise TrtforgeError(
            f"the label {example} is neither a class number nor a class name.",
            "Correct the labels, or set `task: regression`.",
        )
    if amounts and context.settings.has_metric:
        return Labelling({label: float(label.replace(",", ".")) for label in counts}, classes)
    if amounts:
        unused = (
            "The labels are no classes, so only a `metric` could use them, or `task: regression`."
        )
        return Labelling({}, classes, [unused])
    # With no task to say so, only labels that recur are taken for classes.
    recur = 2 * len(counts) <= counts.total() and not classes
    if context.has_class_labels or not context.settings.has_metric or (task is None and recur):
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
        words = [label for label in distinct if not re.fullmatch(WHOLE, label)]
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
