"""Scores against their limits, and what they decide about an error in the outputs."""

from collections.abc import Mapping

from trtforge.config.limits import HALF_WRONG, Limits, ScoreLimits, Tolerance
from trtforge.items.task import Scale, Task
from trtforge.validate.answers import Scored
from trtforge.validate.findings import Accuracy, Score
from trtforge.validate.ties import WIDEST_TIE
from trtforge.validate.wording import beside

# A score can overrule an error of up to this many times its limit.
OVERRULED = 5
# Where the outputs are as close as a tie, a few changed answers are ties, and so is this share.
FEW_CHANGED, MOST_FROM_TIES = 2, 0.25
NO_LIMIT = 1e9
ROUNDING = 1e-9


def widened(limits: Limits) -> Limits:
    """The errors that no score can excuse. A limit that the user set stays as it is."""
    wide = dict.fromkeys(("worst_channel_error", "worst_element_error"), NO_LIMIT)
    for key in ("relative_error", "worst_sample_error"):
        wide[key] = max(getattr(limits, key), min(OVERRULED * getattr(limits, key), HALF_WRONG))
    return limits.model_copy(update={k: v for k, v in wide.items() if k not in limits.asked})


def metric_scale(tolerance: Tolerance) -> Scale:
    """A metric that has a ceiling and no floor is an error, of which less is better."""
    own = tolerance.scores.get("metric", ScoreLimits())
    is_error = own.at_most is not None and own.at_least is None
    return Scale(tolerance.default.max_metric_drop, is_error, is_fraction=False)


def judge_answers(
    task: Task, scored: Scored, labelled: bool, tolerance: Tolerance, accuracy: Accuracy
) -> list[str]:
    """What is wrong by the task's own limits. For a poor model, labels alone cannot show it."""
    accuracy.scores |= scored.scores
    accuracy.changed_answers, accuracy.changed_count = scored.changed, scored.changed_count
    limits, problems = tolerance.default, []
    is_close = not (accuracy.problems or accuracy.overruled)
    is_close &= (accuracy.relative_error or 0) <= WIDEST_TIE
    if (lost := scored.disagreement) is not None:
        accuracy.agreement, first = 1 - lost, next(iter(task.scales))
        is_own = "min_agreement" in limits.asked
        allowed = (1 - limits.min_agreement) * (1 if is_own else task.slack)
        if not is_own:  # The user allows this much of a loss, and so of a change.
            allowed = max(allowed, tolerance.scores.get(first, ScoreLimits()).max_loss or 0)
        is_close &= lost <= MOST_FROM_TIES or scored.changed_count <= FEW_CHANGED
        if lost > allowed + ROUNDING and (is_own or not is_close):
            shown, limit = beside(1 - lost, 1 - allowed, percent=True)
            problems.append(
                f"The answers agree with the reference's to {shown} by {task.agreement_by}, "
                f"and need {limit}."
            )
    for name, score in scored.scores.items() if labelled else ():
        most, is_set = task.scales[name].max_loss, tolerance.scores.get(name, ScoreLimits())
        if most is not None and is_set.max_loss is None:
            may_be_ties = is_close and bool(score.interval and score.interval[0] <= 0)
            found = too_much_loss(name, score, most, accuracy)
            problems += [] if may_be_ties else found
    return problems


def judge_limits(limits: Mapping[str, ScoreLimits], accuracy: Accuracy) -> list[str]:
    """What is wrong by the user's limits. A floor that the reference misses is no cell's fault."""
    problems = []
    for name, own in limits.items():
        if (score := accuracy.scores.get(name)) is None:
            continue
        if own.max_loss is not None:
            problems += too_much_loss(name, score, own.max_loss, accuracy)
        for key, sign in (("at_least", 1), ("at_most", -1)):
            if (bound := getattr(own, key)) is None:
                continue
            if sign * (bound - score.reference) > ROUNDING:
                shown, limit = beside(score.reference, bound)
                accuracy.model_faults.append(
                    f"The model is at fault, not its engine: the reference's {name} is {shown}, "
                    f"and scores.{name}.{key} is {limit}. Check the model, its data and its labels."
                )
            elif score.value is not None and sign * (bound - score.value) > ROUNDING:
                shown, limit = beside(score.value, bound)
                problems.append(
                    f"Its {name} is {shown}, and scores.{name}.{key} is {limit}. The reference's "
                    f"is {score.reference:.4g}."
                )
    return problems


def too_much_loss(name: str, score: Score, most: float, accuracy: Accuracy) -> list[str]:
    """A problem, if the measured loss is over its limit."""
    if score.interval and score.interval[0] <= most < score.interval[1]:
        accuracy.undecided.append(f"scores.{name}.max_loss")
    if score.loss is None:
        return [] if accuracy.broken else [f"{name} is no number for these outputs."]
    if score.loss <= most + ROUNDING:
        return []
    loss, limit = beside(score.loss, most)
    verb = "drops" if (score.value or 0) < score.reference else "rises"
    way = "drop" if verb == "drops" else "rise"
    return [f"{name} {verb} by {loss}, from {score.reference:.4g}, and may {way} by {limit}."]
