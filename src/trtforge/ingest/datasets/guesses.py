"""Trying a guessed normalisation against the other usual ones, where labels can tell them apart."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from trtforge.core.config.data import IMAGENET, ImagePreprocess
from trtforge.core.errors import RunError, TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Sample, by_item
from trtforge.ingest.datasets.reader import Context, Reader
from trtforge.ingest.sources.exported import PROCESSOR
from trtforge.tasks import task_class
from trtforge.tasks.skill import CLEAR_GAIN, is_clearly_better, stacked
from trtforge.tasks.task import Task

TRIED, TRIED_FIRST = 64, 16
PLAIN: dict[str, Any] = {"channels": "rgb", "scale": 1 / 255, "mean": [0.0], "std": [1.0]}
ANY_IMAGE = [PLAIN, PLAIN | {"mean": [0.5], "std": [0.5]}, PLAIN | {"scale": 1.0}]
CAFFE = {"channels": "bgr", "scale": 1.0, "mean": [103.939, 116.779, 123.68]}
MNIST = {"mean": [0.1307], "std": [0.3081]}
USUAL = {
    3: [*ANY_IMAGE, PLAIN | {"mean": IMAGENET.mean, "std": IMAGENET.std}, PLAIN | CAFFE],
    1: [*ANY_IMAGE, PLAIN | MNIST],
}
"""By the number of channels."""


def check_guess(context: Context, reader: Reader, samples: Iterable[Sample]) -> None:
    """Refuse the guess if another usual normalisation scores clearly better on the labels."""
    own, raw = reader.preprocessing, reader.raw
    if not (context.guessed_normalisation and own and raw and task_class(own.task).scales):
        return
    labels = [(windows[0].number, windows[0].label) for windows in by_item(samples)]
    order = np.random.default_rng(0).permutation(len(labels))
    items = [(raw(labels[at][0]), labels[at][1]) for at in islice(order, TRIED)]
    task, guessed = _tallies(context, own, items)
    if (skill := task.skill(guessed)) is None or skill > 1 - CLEAR_GAIN:
        return
    better = []
    for other in _others(own):
        with suppress(RunError):  # A model may well fail on values that it was not made for.
            first = task.skill(_tallies(context, other, items[:TRIED_FIRST])[1])
            if (first or 0) < (task.skill(guessed[:TRIED_FIRST]) or 0) - CLEAR_GAIN:
                continue
            if is_clearly_better(task, tallies := _tallies(context, other, items)[1], guessed):
                better.append((task.skill(tallies) or 0, other, tallies))
    if better:
        _, other, tallies = max(better, key=lambda each: each[0])
        name, score = next(iter(task.score(guessed).items()))
        key = "preprocess" if own.image else "audio"
        raise TrtforgeError(
            f"no `{key}` is given, and the usual guess does not suit this model. On {len(items)} "
            f"of your items its {name} is {score:.3g} with {_as_setting(own)}, and "
            f"{task.score(tallies)[name]:.3g} with {_as_setting(other)}.",
            "Set the one that the model was trained with.",
        )


def _others(own: Preprocessing) -> Iterator[Preprocessing]:
    if own.audio:
        audio = own.audio.model_copy(update={"normalize": not own.audio.normalize})
        yield own.model_copy(update={"audio": audio})
    if own.image:
        for keys in USUAL[own.channels]:
            if keys != own.image.model_dump(include={*keys}):
                yield own.model_copy(update={"image": own.image.model_copy(update=keys)})


def _tallies(
    context: Context, preprocessing: Preprocessing, items: Sequence[tuple[Any, Any]]
) -> tuple[Task, Any]:
    task, found = task_class(preprocessing.task)(preprocessing, context.export / PROCESSOR), []
    for item, label in items:
        windows = task.encode(item, lambda _: None)
        outputs = [
            {name: np.nan_to_num(array) for name, array in context.run(window.arrays).items()}
            for window in windows
        ]
        with np.errstate(all="ignore"):
            found.append(task.tally_outputs(outputs, [window.about for window in windows], label))
    return task, stacked(found)


def _as_setting(preprocessing: Preprocessing) -> str:
    """As it is written in `params.yaml`, without the keys that have their defaults."""
    if preprocessing.image:
        usual = ImagePreprocess().model_dump(exclude={"mean", "std"})
        own = preprocessing.image.model_dump()
        key, keys = "preprocess", {n: v for n, v in own.items() if v != usual.get(n)}
    else:
        key, keys = "audio", preprocessing.audio.model_dump() if preprocessing.audio else {}
    return f"`{key}: {json.dumps(keys)}`".replace('"', "")
