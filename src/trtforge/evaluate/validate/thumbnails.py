"""Small images of the samples whose prediction changed, as the model saw them."""

from collections.abc import Sequence
from pathlib import Path

from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.evaluate.validate.changes import jpeg
from trtforge.evaluate.validate.findings import ChangedSample
from trtforge.tasks.modalities.images import ImageEncoder

SIDE = 224  # The page shows them smaller, until one is clicked.


def add_thumbnails(changed: Sequence[ChangedSample], samples: SampleSet, folder: Path) -> None:
    """`folder` holds the preprocessing. Only images get any."""
    preprocessing, wanted = Preprocessing.load(folder), {sample.index: sample for sample in changed}
    for sample in samples if preprocessing.kind == "image" else ():
        if sample.number in wanted:
            image = ImageEncoder(preprocessing, folder).seen(sample.arrays, None, SIDE)
            wanted[sample.number].thumbnail = jpeg(image)
