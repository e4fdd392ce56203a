"""Whether the GPU's resizing and postprocessing give what the CPU's do, on the user's images.

The scores are computed by the CPU's. So if the two agree, the scores hold for what is served.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core.batching import chunks
from trtforge.core.errors import TrtforgeError
from trtforge.core.threads import map_on_cores
from trtforge.serve.model import Answered, Model
from trtforge.tasks.item import Window

MOST_IMAGES = 32
LOW_SCORE, WITH_LOW_SCORE = 0.001, 4
"""The first few images of a detector are also compared with nearly all of their boxes."""
MEAN_LEVELS = 0.5
"""Pillow may round its two passes in another order. That moves a pixel by a level, now and then."""


def check_kernels(model: Model, files: Iterable[Path]) -> bool | None:
    """True if they agree, and None if the model uses no kernel of ours. Otherwise it raises."""
    if not (model.images or model.postprocessing):
        return None
    first = list(islice(files, MOST_IMAGES))
    encoded = zip(first, map_on_cores(lambda file: model.encode(file, _quiet), first), strict=True)
    whole = ((file, windows[0]) for file, windows in encoded if len(windows) == 1)
    checked = 0
    for _, alike in groupby(whole, lambda pair: model.kind(pair[1])):
        for batch in chunks(alike, model.batch):
            names, windows = zip(*batch, strict=True)
            if not windows[0].arrays:
                _check_inputs(model, names, windows)
            _check_answers(model, windows, None)
            if model.task.has_scored_entries and checked < WITH_LOW_SCORE:
                _check_answers(model, windows[:WITH_LOW_SCORE], LOW_SCORE)
            checked += len(batch)
    return True


def _quiet(_: str) -> None:
    """The data set's stage has said what was cut or changed."""


def _check_inputs(model: Model, files: Sequence[Path], windows: Sequence[Window]) -> None:
    assert model.images
    found: Any = model.images.prepare(windows, model.size_for(len(windows)), fetch=True)
    expected = list(map_on_cores(lambda file: model.encode(file, _quiet, on_cpu=True), files))
    for (on_cpu, *others), window, ours in zip(expected, windows, found, strict=False):
        (theirs,) = next(iter(on_cpu.arrays.values())).astype(np.float32)
        is_placed = not others and on_cpu.about in (None, window.about)
        if not (is_placed and ours.shape == theirs.shape) or (
            abs(ours.astype(np.float32) - theirs).mean() > MEAN_LEVELS * model.images.level
        ):
            raise TrtforgeError("The GPU's resizing does not give the input that the CPU's does.")


def _check_answers(model: Model, windows: Sequence[Window], min_score: float | None) -> None:
    if not model.postprocessing:
        return
    served = model.run_items(windows, [min_score] * len(windows))
    for window, found, outputs in zip(windows, served, model.run(windows), strict=True):
        if isinstance(found, Answered):
            (expected,) = model.answers([([outputs], [window.about])], min_score)
            if not model.postprocessing.kind.agree(found.plain(), expected):
                raise TrtforgeError("The GPU's postprocessing does not give the CPU's answers.")
