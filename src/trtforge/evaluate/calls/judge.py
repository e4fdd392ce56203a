"""Running a whole program on its engines, and judging its results against the original's."""

import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import cloudpickle
import torch

from trtforge.core.config.limits import Tolerance
from trtforge.core.errors import ExhaustedError, TrtforgeError, explained, listed
from trtforge.core.records.call import CallProgram
from trtforge.core.samples import Spool
from trtforge.core.stored import sha256
from trtforge.core.usercode import load_function
from trtforge.evaluate.calls.results import Parts, compare_results, parts_of
from trtforge.evaluate.validate import rule
from trtforge.evaluate.validate.findings import Accuracy, Score
from trtforge.evaluate.validate.metric import metric_scale
from trtforge.ingest.calls.program import UserProgram
from trtforge.serve.calls.engines import TorchEngine
from trtforge.serve.calls.replacement import put_engines


class CallJudge:
    """Holds the original's results at one batch size, and compares other runs with them."""

    def __init__(
        self,
        user: UserProgram,
        program: CallProgram,
        batch: int,
        tolerance: Tolerance,
        metric: str | None,
        skipped: int,
    ) -> None:
        """The first `skipped` items run, since they may leave state, and count in no figure."""
        self._user, self._program, self._batch, self._skipped = user, program, batch, skipped
        self._tolerance, self._metric = tolerance, metric
        self._unused: set[str] = set()
        # By default PyTorch convolves in TF32 on a GPU, and the original would be the less exact.
        torch.backends.cudnn.allow_tf32 = False
        self._expected = self._run(user.fresh_model())
        distinct = {_checksum(parts) for parts in self._parts(self._expected)}
        if len(distinct) < 2:
            raise TrtforgeError(
                f"{user.settings.call} gives the same result for every item, so an engine that "
                "ignored its inputs would pass.",
                "Return what the program works out, and give items that differ.",
            )

    def judge(self, engines: Mapping[str, TorchEngine]) -> tuple[Accuracy, list[str]]:
        """Return the findings, and the engines that ran. A failure names the modules behind it."""
        accuracy = self._with(engines)
        used = [name for name in engines if name not in self._unused]
        if accuracy.problems:
            accuracy.problems.append(self._blame(engines))
        elif not used:
            accuracy.problems.append("At this batch size the call runs no engine.")
        return accuracy, used

    def _with(self, engines: Mapping[str, TorchEngine]) -> Accuracy:
        model = self._user.fresh_model()
        placed = put_engines(model, self._program, engines, fallback=False)
        try:
            actual = self._run(model)
        except ExhaustedError:
            raise
        except TrtforgeError as error:
            return Accuracy(problems=[f"On engines the call stops: {error.summary} {error.cause}"])
        sides = self._parts(actual), self._parts(self._expected)
        accuracy = compare_results(*sides, self._tolerance.default)
        if self._metric:
            self._add_metric(self._metric, accuracy, actual)
        self._unused = engines.keys() - {name for each in placed for name in each.runs}
        return accuracy

    def _blame(self, engines: Mapping[str, TorchEngine]) -> str:
        if self._with({}).problems:
            return (
                "The call does not repeat its own results in PyTorch, so no engine can be proven. "
                "Draw random numbers from the global generators, or from one that the call seeds."
            )
        by_module: dict[str, dict[str, TorchEngine]] = {}
        for name, owner in self._program.graph_owners.items():
            by_module.setdefault(owner.title, {})[name] = engines[name]
        way_out = "Use a wider precision, or name it under `keep_in_pytorch`."
        if len(by_module) == 1:
            return f"The cause is the module {listed(by_module)}. {way_out}"
        alone = {title: self._with(own) for title, own in by_module.items()}
        if guilty := [title for title, accuracy in alone.items() if accuracy.problems]:
            return (
                f"With no other engine, it still fails for the module {listed(guilty)}. {way_out}"
            )
        worst = max(alone, key=lambda title: _distance(alone[title]))
        return f'No engine fails it alone, and the module "{worst}" adds most error. {way_out}'

    def _run(self, model: Any) -> Spool:
        """Each result is stored as it comes, since the program may go on to change it."""
        results = islice(self._user.results(model, self._batch), self._skipped, None)
        with explained("cannot store the call's results.", "Return values that can be pickled."):
            return Spool(
                (parts_of(each), cloudpickle.dumps(each) if self._metric else b"")
                for each in results
            )

    @staticmethod
    def _parts(results: Spool) -> Iterator[Parts]:
        return (parts for parts, _ in results)

    def _add_metric(self, name: str, accuracy: Accuracy, actual: Spool) -> None:
        scale, own = metric_scale(self._tolerance), self._tolerance.scores.get("metric")
        if not math.isfinite(reference := self._metric_of(name, self._expected)):
            raise TrtforgeError(f"{name} gave {reference} for the original.", "Return a number.")
        score = Score(reference=reference, lower_is_better=scale.lower_is_better)
        is_broken = bool(accuracy.outputs) and accuracy.broken
        if not is_broken and math.isfinite(value := self._metric_of(name, actual)):
            score.value = value
            score.loss = (value - reference if scale.lower_is_better else reference - value) + 0.0
        accuracy.scores["metric"] = score
        accuracy.metric, accuracy.reference_metric = score.value, reference
        if own and own.max_loss is not None and score.value is not None:
            accuracy.overruled, accuracy.problems = accuracy.problems, []
        else:
            accuracy.problems += rule.loss_problems(name, score, scale.max_loss or 0, accuracy)
        accuracy.problems += rule.asked_problems(self._tolerance.scores, accuracy)

    def _metric_of(self, name: str, results: Iterable[tuple[Parts, bytes]]) -> float:
        items = islice(enumerate(self._user.items()), self._skipped, None)
        samples = (
            {"id": n, "item": item, "answer": pickle.loads(ours), "reference": pickle.loads(theirs)}
            for (n, item), (_, ours), (_, theirs) in zip(
                items, results, self._expected, strict=True
            )
        )
        with explained(f"{name} failed.", "It takes an iterator of samples, and returns a number."):
            return float(load_function(name)(samples))


def _checksum(parts: Parts) -> str:
    return sha256(b"".join(array.tobytes() for arrays in parts.values() for array in arrays))


def _distance(accuracy: Accuracy) -> tuple[float, float]:
    return 1 - (accuracy.agreement or 1), accuracy.relative_error or 0
