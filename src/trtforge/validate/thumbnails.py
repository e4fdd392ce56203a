"""Small pictures of the samples whose prediction changed, as the model saw them."""

from collections.abc import Sequence
from pathlib import Path

from trtforge.items.pictures import Pictures
from trtforge.items.preprocessing import Preprocessing
from trtforge.samples import SampleSet
from trtforge.validate.changes import jpeg
from trtforge.validate.findings import ChangedSample

SIDE = 72


def add_thumbnails(changed: Sequence[ChangedSample], samples: SampleSet, folder: Path) -> None:
    """`folder` holds the preprocessing. Only images get any."""
    how, wanted = Preprocessing.load(folder), {sample.index: sample for sample in changed}
    for sample in samples if how.kind == "image" else ():
        if sample.number in wanted:
            picture = Pictures(how, folder).seen(sample.arrays, None, SIDE)
            wanted[sample.number].thumbnail = jpeg(picture)
