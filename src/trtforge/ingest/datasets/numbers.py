"""A table of numbers, with a row for each sample and a column for each feature."""

import math
import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from trtforge.compiler.graph import files
from trtforge.compiler.graph.discrete_outputs import COMPARISONS
from trtforge.compiler.graph.walk import Declared, nodes
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Sample
from trtforge.core.tensors import is_float
from trtforge.ingest.datasets.label_columns import LabelColumns
from trtforge.ingest.datasets.labels import as_written, read_labels
from trtforge.ingest.datasets.reader import Context, Reader, Sizes
from trtforge.tasks.readers.number_tables import column_names, read_numbers
from trtforge.tasks.readers.tables import plain_heading, read_headings

INDEX = re.compile(r"ids?|unnamed:_\d+|__index_level_\d+__")
"""The headings of columns that only number or name the rows, as pandas writes them too."""
NAN_TESTS = {*COMPARISONS, "Equal", "IsNaN", "Where"}
NO_FEATURES = {"text", "sentence", "file", "file_name", "filename"}
SURE_LABELS = ("label", "labels", "target", "targets")
"""Any other heading for labels, such as `y` or `class`, may also be a feature's."""


def holds_numbers(file: Path, context: Context) -> bool:
    """Whether a table is one of features, and not of texts or of files."""
    if context.settings.tokenizer or context.info.processor or file.suffix.lower() == ".txt":
        return False
    return NO_FEATURES.isdisjoint(map(plain_heading, read_headings(file)))


def read_table(file: Path, context: Context, labelled: bool) -> Reader:
    """The first table says which columns are features. A later one must have them, in any order."""
    own, names = LabelColumns(context, ["y"]), column_names(file)
    context.columns = columns = context.columns or _features(names, own, context, file)
    features = [name for each in columns.values() for name in each]
    taken = {*map(plain_heading, features)}
    further = {
        field: [heading for heading in headings if heading not in taken]
        for field, headings in {"id": ("id",), **(own.columns if labelled else {})}.items()
    }
    unused = partial(context.unused, source=file)
    table = read_numbers(file, features, further, unused, _may_take_missing(context))
    places = [f"{file}, line {line}," for line, _ in table.rows]
    found = [own.label(row, place) for (_, row), place in zip(table.rows, places, strict=True)]
    labels = own.of_rows(found, places)
    labelling = read_labels(labels, context)
    ends = list(accumulate(map(len, columns.values())))[:-1]

    def read(index: int, sizes: Sizes) -> Sample:
        (line, row), label = table.rows[index], labels[index] if labels else None
        parts = zip(columns, np.split(table.values[index], ends), strict=True)
        return Sample(
            {name: values.reshape(_shape(context.inputs[name])) for name, values in parts},
            f"line {line}",
            None if label is None else labelling.values.get(label),
            place=f"line {line} of {file}",
            id=row.get("id") or line,
            written=as_written(label),
        )

    record = Preprocessing(kind="arrays", inputs=list(context.inputs), columns=columns)
    axes: dict[str, int | None] = dict.fromkeys(context.inputs, 0)
    return Reader(len(table.rows), read, axes, record, labelling.classes, labelling.notes)


def _may_take_missing(context: Context) -> bool:
    """Whether the graph could tell NaN from a number. If so, running it shows whether it does."""
    model = files.load(context.export / files.MODEL, weights=False)
    takes_floats = any(is_float(port.dtype) for port in context.inputs.values())
    return takes_floats and any(n.op_type in NAN_TESTS or n.domain for n in nodes(model.graph))


def _shape(port: Declared) -> list[int]:
    """That of one sample. An open axis takes what is left."""
    dims = (None, None) if port.dims is None else port.dims
    return [1, *(dim if isinstance(dim, int) else -1 for dim in dims[1:])]


def _features(
    names: Sequence[str], own: LabelColumns, context: Context, file: Path
) -> dict[str, list[str]]:
    """The columns for each input: the one of its name, or else all but the label's and the id's."""
    by_heading = {plain_heading(name): name for name in names}
    shapes = {name: _shape(port) for name, port in context.inputs.items()}
    if all(plain_heading(name) in by_heading and math.prod(shapes[name]) == 1 for name in shapes):
        return {name: [by_heading[plain_heading(name)]] for name in shapes}
    (name, shape), *others = shapes.items()
    if others or shape.count(-1) > 1 or (-1 in shape and len(shape) > 2):
        takes = ", ".join(f'"{name}" {port}' for name, port in context.inputs.items())
        raise TrtforgeError(
            f"{file} is a table of numbers, but the model takes {takes}.",
            "A table needs one input of a fixed size, or a column named after each input. Give "
            "arrays in an .npz file. For a table of texts, set `tokenizer`.",
        )
    spare = [heading for heading in by_heading if not INDEX.fullmatch(heading)]
    labels, wanted = own.among(spare), math.prod(shape)
    if len(spare) == wanted and len(labels) == 1 and labels[0] not in SURE_LABELS:
        labels = []
    features = [by_heading[heading] for heading in spare if heading not in labels]
    if not features or wanted not in (len(features), -1):
        raise TrtforgeError(
            f'input "{name}" is {context.inputs[name]}, and {file} has {len(features)} columns of '
            f"features: {listed(features)}.",
            "Keep the model's features, in its order. Name the label's column `label` or `target`, "
            "and an identifier's `id`. For `task: regression`, `classes` may name the targets.",
        )
    context.note(f'The columns {listed(features, 6)} fill the input "{name}", in that order.')
    return {name: features}
