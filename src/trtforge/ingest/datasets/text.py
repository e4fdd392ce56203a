"""Text in a CSV, JSON Lines or plain text file."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.records.preprocessing import Preprocessing, TextRules
from trtforge.core.samples import Sample
from trtforge.ingest.datasets.axes import range_of, size_of
from trtforge.ingest.datasets.label_columns import LabelColumns
from trtforge.ingest.datasets.labels import LABEL_HEADINGS, as_written, read_labels
from trtforge.ingest.datasets.reader import Context, Reader, Sizes, spooled
from trtforge.ingest.sources.exported import PROCESSOR
from trtforge.ingest.sources.hf_tokenizers import rules_for_graph
from trtforge.tasks.modalities.texts import PAIR_HEADINGS, TEXT_HEADINGS, TextEncoder
from trtforge.tasks.readers.tables import Columns, Row, Unused, read_lines, read_rows

COLUMNS = {
    "text": TEXT_HEADINGS,
    "text_pair": PAIR_HEADINGS,
    "label": (*LABEL_HEADINGS, "sentiment"),
    "id": ("id",),
}


def text_rows(
    file: Path, unused: Unused = lambda *_: None, columns: Columns = COLUMNS
) -> Iterator[Row]:
    """A .txt file has one text on each line, which is all of the line but its ending."""
    if file.suffix.lower() != ".txt":
        for line, row in read_rows(file, columns, unused):
            if not row["text"].strip():
                raise TrtforgeError(
                    f"{file}, line {line}, has no text.", "Fill it in or remove it."
                )
            yield line, row
        return
    yield from read_lines(file)


def read_text(file: Path, context: Context, labelled: bool) -> Reader:
    """Texts through the model's tokenizer."""
    preprocessing, folder = text_preprocessing(context)
    encoder, (name, port) = TextEncoder(preprocessing, folder), next(iter(context.inputs.items()))
    own = LabelColumns(context, COLUMNS["label"])
    unused = partial(context.unused, source=file)
    rows = spooled(text_rows(file, unused, COLUMNS | own.columns), file)
    labels = []
    if labelled:
        places = [f"{file}, line {line}," for line, _ in rows]
        found = [own.label(row, place) for (_, row), place in zip(rows, places, strict=True)]
        labels = own.of_rows(found, places)
    elif any(row.get("label") for _, row in rows):
        context.note(f"The labels in {file} were not used.")
    labelling = read_labels(labels, context)

    def read(index: int, sizes: Sizes | None = None) -> Sample:
        line, row = rows[index]
        most = preprocessing.sizes[0].max if sizes is None else size_of(name, 1, port, sizes)
        text, pair = row["text"], row.get("text_pair") or None
        label = labels[index] if labels else ""
        is_calibration = has_own_lengths(context, preprocessing) and sizes is not None
        only = " That is for calibration only." if is_calibration else ""
        tokens = encoder.cut(text, pair, most, lambda said: context.tally(said + only, index))
        return Sample(
            encoder.arrays(
                tokens, preprocessing.padded_length(len(tokens.ids)) if sizes is None else most
            ),
            text[:200],
            labelling.values.get(label),
            place=f"line {line} of {file}",
            id=row.get("id") or line,
            written=as_written(label),
        )

    def raw(index: int) -> str | list[str]:
        row = rows[index][1]
        return [row["text"], row["text_pair"]] if row.get("text_pair") else row["text"]

    axes: dict[str, int | None] = dict.fromkeys(context.inputs, 0)
    return Reader(
        len(rows), read, axes, preprocessing, labelling.classes, labelling.notes, raw, read
    )


def has_own_lengths(context: Context, preprocessing: Preprocessing | None) -> bool:
    """Whether each text is validated at the length at which it is served, and not at `opt`."""
    is_default = bool(context.info.text) and not context.settings.shapes
    return bool(preprocessing and (preprocessing.buckets or (is_default and preprocessing.varies)))


def text_preprocessing(context: Context) -> tuple[Preprocessing, Path]:
    """The lengths that the model takes, and the folder of its tokenizer."""
    (folder, rules), (name, port) = _tokenizer(context), next(iter(context.inputs.items()))
    if len(port.dims or ()) != 2:
        raise TrtforgeError(
            f'the data is text, but input "{name}" is {port}, not [batch, sequence].'
        )
    sizes = [range_of(name, 1, context)]
    return Preprocessing(kind="text", inputs=list(context.inputs), sizes=sizes, text=rules), folder


def _tokenizer(context: Context) -> tuple[Path, TextRules | None]:
    if named := context.settings.tokenizer:
        with explained(f'cannot load the tokenizer "{named}".', "Give a hub name or a folder."):
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(
                named.removeprefix("hf:"), trust_remote_code=False
            )
            tokenizer.save_pretrained(context.scratch / PROCESSOR)
        rules = context.info.text or rules_for_graph(tokenizer, list(context.inputs), context.run)
        return context.scratch / PROCESSOR, rules
    if context.info.processor != "text":
        raise TrtforgeError(
            "the data is text, and the model has no tokenizer.",
            "Name one, such as `tokenizer: hf:google-bert/bert-base-uncased`. For labelled "
            "images, set `data` to their folder and `labels` to this file.",
        )
    return context.export / PROCESSOR, context.info.text
