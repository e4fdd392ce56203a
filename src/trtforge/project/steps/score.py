"""Stop, before any engine is built, if a `metric` fails or `scores` names no score."""

from pathlib import Path

from trtforge.core.config.fields import Settings
from trtforge.core.config.limits import ScoreLimits
from trtforge.core.errors import TrtforgeError, nearest
from trtforge.core.logs import log
from trtforge.core.records.dataset import PREPROCESSING
from trtforge.core.samples import SampleSet
from trtforge.evaluate.validate.metric import Metric
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.tasks import task_class


class ScoreSettings(Settings):
    """The user's metric, and the limits on scores."""

    metric: str | None = None
    scores: dict[str, ScoreLimits] = {}


def run(settings: ScoreSettings, *, dataset: Path, reference: Path, out: Path) -> None:
    """Write the metric's value for the reference."""
    data = ReferenceInfo.load(reference).dataset
    kind, said = task_class(data.task), "The scores are known."
    known = [*kind.scales, *["metric"] * bool(settings.metric)]
    for name, limits in settings.scores.items():
        if name not in known:
            advice = "Set `metric`." if name == "metric" or not known else nearest(name, known)
            raise TrtforgeError(f'scores: the task {data.task or "other"} has no "{name}".', advice)
        for key, value in limits.model_dump(exclude_none=True).items():
            if value > 1 and name in kind.scales and kind.scales[name].is_fraction:
                raise TrtforgeError(
                    f"scores.{name}.{key} is {value:g}, and {name} is a fraction.",
                    f"For {value:g}%, write {value / 100:g}.",
                )
    if settings.metric:
        task = kind(data.scoring, dataset / PREPROCESSING) if data.scoring else None
        metric = Metric(settings.metric, SampleSet(dataset / data.sets[0]), task)
        value = metric.of_reference(SampleSet(reference / data.sets[0]))
        log.info(said := f"{settings.metric} gives {value:.4g} for the reference.")
    (out / "score.txt").write_text(f"{said}\n")
