"""The data of a two-tower model: a folder of images, with a table of their texts."""

import functools
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from trtforge.core.errors import TrtforgeError
from trtforge.core.inputs import existing_file
from trtforge.core.samples import Sample
from trtforge.ingest.datasets.axes import size_of
from trtforge.ingest.datasets.folder_labels import FILE_HEADINGS, TABLES
from trtforge.ingest.datasets.images import guess_preprocess, image_preprocessing
from trtforge.ingest.datasets.kinds import kind_of
from trtforge.ingest.datasets.reader import Context, Reader, Sizes
from trtforge.ingest.datasets.text import text_preprocessing
from trtforge.ingest.sources.exported import PROCESSOR
from trtforge.tasks import task_class
from trtforge.tasks.item import Captioned
from trtforge.tasks.modalities.image_files import SUFFIXES, open_image
from trtforge.tasks.modalities.images import ImageEncoder
from trtforge.tasks.modalities.texts import TextEncoder
from trtforge.tasks.readers.folders import Finder, check_count, files_in, printable
from trtforge.tasks.readers.tables import read_rows

COLUMNS = {"file": FILE_HEADINGS, "text": ("text", "caption", "sentence", "description")}
WAY_OUT = "Give a folder of images, with a metadata.csv of the columns file_name and text in it."


class CaptionReader(Reader):
    """A sample is an image with one of its texts. No split parts the samples of one image."""

    def __init__(self, data: str, context: Context, table: str | None) -> None:
        """`table` names the file of texts, if it is not the one inside the folder."""
        self._context, self._folder = context, Path(data).expanduser()
        self._rows, groups = _captions(self._folder, table, context), defaultdict(list)
        for number, (name, _) in enumerate(self._rows):
            groups[name].append(number)
        for_images = _for_tower(context, "image")
        self.preprocessing = image_preprocessing(for_images)
        guess_preprocess(self.preprocessing, for_images, resize="crop")
        self.preprocessing.paired, tokenizer = text_preprocessing(_for_tower(context, "text"))
        self._images = ImageEncoder(self.preprocessing, context.export / PROCESSOR)
        self._texts = TextEncoder(self.preprocessing.paired, tokenizer)
        self._groups, self.count = list(groups.values()), len(groups)
        self.raw = lambda at: Captioned(self._folder / self._rows[at][0], self._rows[at][1])
        self.batch_axes, self.has_own_sizes = dict.fromkeys(context.inputs, 0), True
        self.classes, self.notes = [], []

    def samples(self, index: int, sizes: Sizes, at: str | None) -> list[Sample]:
        """Those of one image. With no `at`, each text has the length at which it is served."""
        context, texts, found = self._context, self._texts, []
        name = self._rows[self._groups[index][0]][0]
        tally = functools.partial(context.tally, sample=self._folder / name)
        pixels = self._images.window(open_image(self._folder / name, tally), tally).arrays
        record, title = texts.preprocessing, printable(name)
        ids = record.inputs[0]
        most = size_of(ids, 1, context.inputs[ids], sizes) if at else record.sizes[0].max
        for number in self._groups[index]:
            # At a length that is not its own, a text is cut on purpose.
            tally = functools.partial(context.tally, sample=(self._folder, number))
            note = tally if most == record.sizes[0].max else lambda _: None
            tokens = texts.cut(self._rows[number][1], None, most, note)
            arrays = texts.arrays(tokens, most if at else record.padded_length(len(tokens.ids)))
            found.append(Sample(pixels | arrays, title, number=number, id=title))
        return found

    def items(self, index: int) -> int:
        """How many texts an image has."""
        return len(self._groups[index])


def check_tower_settings(context: Context) -> None:
    """Refuse the settings that a two-tower model has no use for."""
    settings = context.settings
    if not task_class(context.task).is_vector:
        raise TrtforgeError(
            f"the task is {context.task}, and a two-tower model gives embeddings.", "Remove `task`."
        )
    if settings.buckets:
        raise TrtforgeError("a two-tower model takes no `buckets`.", "Remove `buckets`.")
    for data in filter(None, (settings.data, settings.calibration_data)):
        if kind_of(data, any_file=True) != "images":
            raise TrtforgeError(
                f"a two-tower model needs images and texts, and {data} is no folder.", WAY_OUT
            )


def _for_tower(context: Context, tower: str) -> Context:
    """The context of a model that is this tower alone."""
    inputs = {name: context.inputs[name] for name in context.info.driver.options[tower]}
    info = context.info.model_copy(update={"processor": tower})
    return replace(context, inputs=inputs, info=info)


def _captions(folder: Path, named: str | None, context: Context) -> list[tuple[str, str]]:
    """Each row's image, as its path from the folder, and its text."""
    names = files_in(folder, SUFFIXES, "images", context.note, TABLES)
    table, finder, rows = _table(folder, named, context), Finder(folder, names), []
    for line, row in read_rows(table, COLUMNS, functools.partial(context.unused, source=table)):
        where, file = f"{table}, line {line}", row["file"]
        if not row.get("text", "").strip():
            raise TrtforgeError(
                f'{where}: "{file}" has no text.', "Give one, in a column named text or caption."
            )
        if (name := finder.find(file, where)) is None:
            raise TrtforgeError(
                f'{where}: {folder} has no image named "{file}".',
                "Give the path from that folder, or remove the line.",
            )
        rows.append((name, row["text"]))
        check_count(len(rows), table)
    if len({text for _, text in rows}) < 2:
        raise TrtforgeError(
            f"{table} has fewer than two different texts, which would prove nothing of that tower.",
            "Give each image a text of its own.",
        )
    if lacking := len({*names} - {name for name, _ in rows}):
        context.note(f"Skipped {lacking} images that have no text in {table}.")
    return rows


def _table(folder: Path, named: str | None, context: Context) -> Path:
    if named:
        return existing_file(named, "the table of texts")
    inside = {file.name.lower(): file for file in folder.iterdir()}
    # Unlike a classifier's, this data is likelier to have its texts in a metadata file.
    tables = [inside[name] for name in (*TABLES[1:], TABLES[0]) if name in inside]
    if not tables:
        raise TrtforgeError(
            f"a two-tower model needs images and texts, and {folder} has no texts.", WAY_OUT
        )
    context.unused("files", [each.name for each in tables[1:]], folder)
    return tables[0]
