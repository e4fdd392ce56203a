"""The check that the reference itself does better than chance on the user's labels.

An engine that agrees with a misread model agrees with its wrong answers, and only labels show that.
"""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Sample, by_item
from trtforge.evaluate.validate.answers import finite_outputs
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.tasks import task_class
from trtforge.tasks.skill import is_near_chance, stacked
from trtforge.tasks.task import Task

INPUT_SETTINGS = {"image": "preprocess", "text": "tokenizer", "audio": "audio"}


def near_chance(info: ReferenceInfo, outputs: Iterable[Sample], folder: Path) -> str | None:
    """Why the gate must close, if it must. `folder` holds the data set's preprocessing."""
    if not (info.dataset.labelled and (info.dataset.scoring or info.scores)):
        return None
    preprocessing = info.dataset.scoring or Preprocessing.load(folder)
    if info.scores:
        preprocessing.outputs["scores"] = info.scores
    task, groups = task_class(preprocessing.task)(preprocessing, folder), []
    for _, items in groupby(by_item(outputs), lambda own: own[0].group or own[0].number):
        tallies = [
            task.tally_outputs(finite_outputs(own), [each.about for each in own], own[0].label)
            for own in items
        ]
        groups.append(task.merge(tallies))
    if not is_near_chance(task, stacked(groups)):
        return None
    return _message(task, task.score(stacked(groups)))


def _message(task: Task, scores: dict[str, float]) -> str:
    name = next(name for name in task.scales if name in scores)
    own = INPUT_SETTINGS.get(task.preprocessing.kind, "how the inputs are scaled")
    settings = [each if " " in each else f"`{each}`" for each in (own, *task.likely_settings)]
    bound = "at_least: 0"
    if task.scales[name].lower_is_better:
        bound = f"at_most: {2 * scores[name]:.2g}"
    return (
        f"The model is at fault, not its engine: the reference's {name} is {scores[name]:.3g} on "
        f"your labels, which is near chance. Check the labels, {', '.join(settings[:-1])} and "
        f"{settings[-1]}. If the model is meant to score so, set `labels: none`, or "
        f"`scores: {{{name}: {{{bound}}}}}`."
    )
