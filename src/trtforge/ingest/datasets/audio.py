"""A folder of audio clips, labelled by its subfolders or by a table."""

from pathlib import Path

from trtforge.core.config.data import AudioPreprocess
from trtforge.core.errors import TrtforgeError
from trtforge.core.inputs import files_under
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Sample
from trtforge.ingest.datasets.axes import length_axis, range_of
from trtforge.ingest.datasets.folder_labels import TABLES, folder_labels
from trtforge.ingest.datasets.labels import as_written, read_labels
from trtforge.ingest.datasets.reader import Context, Reader, Sizes
from trtforge.ingest.sources.exported import PROCESSOR
from trtforge.tasks.modalities import image_files
from trtforge.tasks.modalities.audio import SUFFIXES, AudioEncoder, AudioMetadata
from trtforge.tasks.readers.folders import files_in, printable


def holds_audio(folder: Path, context: Context) -> bool:
    """Whether a folder is to be read as audio. If it holds images too, the model decides."""
    if context.info.processor:
        return context.info.processor == "audio"
    suffixes = {file.suffix.lower() for file in files_under(folder)}
    takes_images = any(len(port.dims or ()) == 4 for port in context.inputs.values())
    return bool(suffixes & SUFFIXES) and not (takes_images and suffixes & {*image_files.SUFFIXES})


def read_folder(folder: Path, context: Context, labelled: bool) -> Reader:
    """Every clip under a folder, but for those that lack a label which the others have."""
    names = files_in(folder, SUFFIXES, "audio clips", context.note, TABLES)
    preprocessing = audio_preprocessing(context)
    encoder, first = (
        AudioEncoder(preprocessing, context.export / PROCESSOR),
        preprocessing.inputs[0],
    )
    labels = folder_labels(folder, names, context) if labelled else {}
    if labels and len(labels) < len(names):
        context.note(f"Skipped {len(names) - len(labels)} audio clips that have no label.")
        names = [name for name in names if name in labels]
    labelling, axis = read_labels(labels.values(), context), length_axis(context.inputs[first])

    def read(index: int, sizes: Sizes | None = None) -> Sample:
        file, name, label = folder / names[index], printable(names[index]), labels.get(names[index])

        def note(said: str) -> None:
            # At a size that is not its own, a clip is cut and padded on purpose.
            if sizes is None or not preprocessing.varies:
                context.tally(said, file)

        arrays = encoder.clip(file, note, (sizes or {}).get((first, axis))).arrays
        known = None if label is None else labelling.values.get(label)
        return Sample(arrays, name, known, id=name, written=as_written(label))

    return Reader(
        len(names),
        read,
        dict.fromkeys(context.inputs, 0),
        preprocessing,
        labelling.classes,
        labelling.notes,
        raw=lambda index: folder / names[index],
        read_own=read,
        has_own_sizes=True,
    )


def audio_preprocessing(context: Context) -> Preprocessing:
    """What the model's input, its source and the user say of its audio."""
    (name, port), *others = context.inputs.items()
    has_features, axis = AudioMetadata(**context.info.metadata).features, length_axis(port)
    rank = 3 if has_features else axis + 1
    if len(port.dims or ()) != rank or any("mask" not in other.lower() for other, _ in others):
        takes = ", ".join(f'"{name}" {port}' for name, port in context.inputs.items())
        raise TrtforgeError(
            f"the data is audio, but the model takes {takes}.",
            "Audio needs an input of [batch, samples] or [batch, 1, samples], and may have a mask. "
            "Compute any other features in a `module:function` loader.",
        )
    audio = context.settings.audio or context.info.audio
    if audio is None:
        context.guessed_normalisation = True
        context.note("No `audio` is given, so sounds were normalised, at 16,000 Hz.")
    return Preprocessing(
        kind="audio",
        inputs=list(context.inputs),
        sizes=[range_of(name, axis, context)],
        audio=audio or AudioPreprocess(),
        has_channel_axis=axis == 2,
        metadata=dict(context.info.metadata),
    )
