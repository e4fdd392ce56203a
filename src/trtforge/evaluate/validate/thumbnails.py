"""Small pictures of the samples whose prediction changed, as the model saw them."""

from collections.abc import Sequence
from pathlib import Path

from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.evaluate.validate.changes import jpeg
from trtforge.evaluate.validate.findings import ChangedSample
from trtforge.tasks.modalities.images import Pictures

SIDE = 72


def add_thumbnails(changed: Sequence[ChangedSample], samples: SampleSet, folder: Path) -> None:
    """`folder` holds the preprocessing. Only images get any."""
    how, wanted = Preprocessing.load(folder), {sample.index: sample for sample in changed}
    for sample in samples if how.kind == "image" else ():
        if sample.number in wanted:
            picture = Pictures(how, folder).seen(sample.arrays, None, SIDE)
            wanted[sample.number].thumbnail = jpeg(picture)
