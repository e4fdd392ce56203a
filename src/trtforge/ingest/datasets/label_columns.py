"""The columns of a table that hold an item's label: one, or one for each class or target."""

import json
from collections.abc import Collection, Mapping, Sequence

from trtforge.core.errors import TrtforgeError, listed
from trtforge.ingest.datasets.labels import LABEL_HEADINGS
from trtforge.ingest.datasets.reader import Context
from trtforge.tasks import task_class
from trtforge.tasks.readers.tables import plain_heading


class LabelColumns:
    """Says which headings to look for, and gives a row's label as text."""

    def __init__(self, context: Context, further: Sequence[str] = ()) -> None:
        """`further` are headings that only this kind of data has for its labels."""
        task = task_class(context.task)
        names = [names[0] for names in context.classes] if task.parses_labels else []
        self._names = {f"label {number}": name for number, name in enumerate(names)}
        self.may_be_empty = task.empty_label_is_a_label
        self.columns: dict[str, Sequence[str]] = {
            "label": (*LABEL_HEADINGS, *task.label_headings, *further),
            **{field: (plain_heading(name),) for field, name in self._names.items()},
        }

    def among(self, headings: Collection[str]) -> list[str]:
        """Those of a table's plain headings that hold its labels."""
        each = [self.columns[field][0] for field in self._names]
        if each and all(heading in headings for heading in each):
            return each
        return [heading for heading in self.columns["label"] if heading in headings][:1]

    def label(self, row: Mapping[str, str], where: str) -> str | None:
        """None if the row has no such column. Several columns become a list."""
        lacking = [name for field, name in self._names.items() if field not in row]
        if self._names and not lacking:
            cells = [row[field] for field in self._names]
            if not all(cells):
                empty = [name for field, name in self._names.items() if not row[field]]
                raise TrtforgeError(
                    f"{where} has nothing under {listed(empty)}.",
                    "Fill it in, or set `labels: none`.",
                )
            return json.dumps(cells, ensure_ascii=False) if len(cells) > 1 else cells[0]
        if len(lacking) < len(self._names) and "label" not in row:
            raise TrtforgeError(
                f"{where} has a column for some of the classes, but none for {listed(lacking)}.",
                "Add those, or list the true ones in a column `label`, or set `labels: none`.",
            )
        return row.get("label")

    def of_rows(self, labels: Sequence[str | None], places: Sequence[str]) -> list[str]:
        """A label for every row, or none at all. A row that alone has none is an error."""
        if not any(labels):
            return []
        for label, place in zip(labels, places, strict=True):
            if label is None or not (label or self.may_be_empty):
                raise TrtforgeError(f"{place} has no label.", "Add one, or set `labels: none`.")
        return [label or "" for label in labels]
