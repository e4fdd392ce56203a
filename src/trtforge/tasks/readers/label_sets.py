"""Labels that name any number of classes, as people write them."""

import re
from collections.abc import Collection, Mapping, Sequence

from trtforge.core.errors import TrtforgeError, listed, nearest
from trtforge.tasks.item import Note
from trtforge.tasks.readers.list_cells import parse_cell
from trtforge.tasks.readers.name_lists import plain_name
from trtforge.tasks.readers.numbers import entries_in, number_in

WAY_OUT = (
    "List the model's classes under `classes`, in the order of its output, or set `labels: none`."
)


def read_label_sets(
    written: Collection[str], classes: Sequence[str], count: int, note: Note
) -> tuple[dict[str, list[int]], list[str]]:
    """The class numbers of each label, and the names of the model's `count` classes.

    A label holds names, or class numbers, or a 0 or 1 for every class.
    """
    known = {plain_name(name): number for number, name in enumerate(classes)}
    entries = {label: _entries(label, known) for label in written}
    flags = {label: [number_in(each, True) for each in own] for label, own in entries.items()}
    if all(len(own) == count and {*own} <= {0, 1} for own in flags.values()):
        present = {label: [n for n, on in enumerate(own) if on] for label, own in flags.items()}
        return present, list(classes)
    names = sorted({each for own in entries.values() for each in own})
    if count == 1 and len(names) == 2 and all(len(own) == 1 for own in entries.values()):
        true = _true_one(names, known, note)
        return {label: [0] * (own == [true]) for label, own in entries.items()}, [*classes] or [
            true
        ]
    numbers, classes = _numbering(names, known, classes, count, note)
    for label, own in entries.items():
        if len(own) > len({*own}) and all(flag in (0, 1) for flag in flags[label]):
            raise TrtforgeError(
                f"the label {label[:80]} has {len(own)} flags, and the model has {count} classes.",
                "Give every label a 0 or 1 for each class, or list the classes that are true.",
            )
    found = {label: sorted({numbers[each] for each in own}) for label, own in entries.items()}
    return found, list(classes)


def _entries(label: str, known: Collection[str]) -> list[str]:
    """A class's own name may hold a separator or a space, and is then not split."""
    if plain_name(label) in known:
        return [label]
    if (entries := entries_in(label)) is not None:
        return [each for entry in entries for each in _entries(entry, known)] if known else entries
    if isinstance(parse_cell(label, "a label"), dict):
        raise TrtforgeError(f"the label {label[:80]} is a dict.", "List the classes that are true.")
    for separator in ";|,":
        if separator in label:
            return [part.strip() for part in label.split(separator) if part.strip()]
    words = label.split()
    are_classes = all(plain_name(word) in known or number_in(word) is not None for word in words)
    return words if are_classes else [label]


def _true_one(names: Sequence[str], known: Collection[str], note: Note) -> str:
    """Of two labels for a model with one score, the one that a high score means."""
    if own := [name for name in names if plain_name(name) in known]:
        return own[0]
    note(f'The model has one score, which was taken to mean "{names[1]}", and not "{names[0]}".')
    return names[1]


def _numbering(
    names: Sequence[str], known: Mapping[str, int], classes: Sequence[str], count: int, note: Note
) -> tuple[dict[str, int], Sequence[str]]:
    """By the model's class names, as numbers, or else in sorted order as training tools do."""
    unknown = [name for name in names if plain_name(name) not in known]
    if not unknown:
        return {name: known[plain_name(name)] for name in names}, classes
    if all(re.fullmatch(r"[+-]?\d+(\.0*)?", name) for name in names):
        numbers = {name: int(name.split(".")[0]) for name in names}
        if wrong := [name for name in names if not 0 <= numbers[name] < count]:
            raise TrtforgeError(
                f"a label holds the class {wrong[0]}, and the model has classes 0 to {count - 1}.",
                "Correct the labels, or set `labels: none`.",
            )
        return numbers, classes
    if len(unknown) == len(names) == len({plain_name(name) for name in names}) == count:
        note(f"Classes are numbered in the sorted order of their names: {listed(names, 4)}.")
        return {name: number for number, name in enumerate(names)}, classes or names
    if classes:
        advice = nearest(plain_name(unknown[0]), known)
        raise TrtforgeError(f"the model has no class called {listed(unknown)}. {advice}", WAY_OUT)
    raise TrtforgeError(
        f"the labels name {len(names)} classes, {listed(names)}, and the model has {count} scores.",
        WAY_OUT,
    )
