"""Budgets that a cell has no figure for. Such a budget does not hold."""

from collections.abc import Iterator

from trtforge.core.config.limits import ERRORS
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.evaluate.validate.settings import AskedBudget

NEEDS = {
    "score": "a task that has this score, and data that the task can read and score",
    "min_agreement": "a classifier, or an integer or boolean output",
    "max_top1_drop": "a classifier with labels",
    "max_top5_drop": "a classifier with labels and more than five classes",
    "max_metric_drop": "a `metric`, and a place under `accuracy`",
    "min_cosine": "a float output",
    "worst_channel_error": "a float output of one shape",
}


def unmeasured(
    asked: list[AskedBudget],
    metric: str | None,
    accuracy: Accuracy,
    info: ReferenceInfo,
    whole: bool,
) -> Iterator[tuple[bool, str]]:
    """For each, whether it fails the cell, and why it was not measured.

    `whole` says that the outputs were compared batch by batch, because one cannot be split.
    """
    if accuracy.broken:  # It has failed already, and that is why figures are missing.
        return
    unsplit = "an output cannot be split by sample at this batch size. Use batch size 1."
    if whole and (metric or info.dataset.scoring or (info.scores and info.dataset.labelled)):
        what = "The task's score" if info.dataset.scoring else "Top-1 accuracy"
        yield True, f"{metric or what} could not be measured: {unsplit}"
    for budget in asked:
        if _has_figure(budget, accuracy, info):
            continue
        needs = NEEDS.get(budget.key, "a float output")
        by_sample = budget.key in ("min_agreement", "max_top1_drop", "max_top5_drop")
        why = unsplit if whole and by_sample and info.scores else f"it needs {needs}."
        if budget.shared:
            yield False, f"{budget.path} does not apply to this model: {why}"
        else:
            yield True, f"{budget.path} was not measured, so it does not hold: {why}"


def _has_figure(budget: AskedBudget, accuracy: Accuracy, info: ReferenceInfo) -> bool:
    if budget.key == "score":
        return budget.path.removeprefix("scores.") in accuracy.scores
    outputs = [each for name, each in accuracy.outputs.items() if budget.output in (None, name)]
    is_scores = budget.output in (None, info.scores)
    match budget.key:
        case "min_agreement":
            figures = [
                *(each.agreement for each in outputs),
                accuracy.agreement if is_scores else None,
            ]
            return any(figure is not None for figure in figures)
        case "max_top1_drop" | "max_top5_drop":
            return is_scores and (accuracy.top1 if "1" in budget.key else accuracy.top5) is not None
        case "max_metric_drop":
            return budget.output is None and accuracy.metric is not None
    # For a discrete output, these two say how wide a tie and a clear miss are.
    names = [budget.output] if budget.output else info.outputs
    has_scores = any(info.origins[name].tensors for name in names if name in info.origins)
    if has_scores and budget.key in (ERRORS[0], ERRORS[-1]):
        return True
    return any(getattr(each, budget.key) is not None for each in outputs)
