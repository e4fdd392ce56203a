"""Whether a model does better on the user's labels than chance, or than another setting does."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trtforge.tasks.task import Task

NO_SKILL = 0.05
# Up to here, luck on a few items may explain a model's skill, and so it must be significant.
LITTLE_SKILL = 0.3
GOOD_SKILL, CLEAR_GAIN = 0.5, 0.1
RESAMPLES, UNLIKELY = 200, 0.025


def stacked(tallies: Sequence[Any]) -> Any:
    """Tallies as `Task.score` takes them."""
    return np.array(tallies, None if isinstance(tallies[0], np.ndarray) else object)


def is_near_chance(task: Task, tallies: Any) -> bool:
    """Whether the answers are little better than guesses."""
    if (skill := task.skill(tallies)) is None or skill >= LITTLE_SKILL:
        return False
    if skill < NO_SKILL or tallies.dtype == object:  # Those are slow to sum, and luck scores 0.
        return skill < NO_SKILL
    drawn = [task.skill(tallies[picks]) for picks in _resamples(len(tallies))]
    return bool(np.quantile([skill if each is None else each for each in drawn], UNLIKELY) < 0)


def is_clearly_better(task: Task, other: Any, own: Any) -> bool:
    """Whether other answers to the same items are good, and beat these by more than luck could."""

    def gain(picks: Any) -> float:
        skills = task.skill(other[picks]), task.skill(own[picks])
        return 0 if skills[0] is None or skills[1] is None else skills[0] - skills[1]

    if (task.skill(other) or 0) < GOOD_SKILL or gain(slice(None)) < CLEAR_GAIN:
        return False
    return bool(np.quantile(list(map(gain, _resamples(len(own)))), 2 * UNLIKELY) > 0)


def _resamples(count: int) -> Iterator[Any]:
    random = np.random.default_rng(0)
    return (random.integers(count, size=count) for _ in range(RESAMPLES))
