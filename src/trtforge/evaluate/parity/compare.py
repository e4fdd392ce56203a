"""Whether trtforge's fp32 program gives the answers of the model's own library.

An item is followed step by step: first to the model's inputs, and then to its answer.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trtforge.core.errors import ExhaustedError, TrtforgeError, explained
from trtforge.core.records.library import Parity
from trtforge.core.tensors import Arrays
from trtforge.evaluate.parity import inputs
from trtforge.evaluate.parity.items import Trial
from trtforge.ingest.libraries.answers import Difference, Expected
from trtforge.ingest.libraries.library import Library
from trtforge.serve.model import Model
from trtforge.tasks.item import Window
from trtforge.tasks.modalities.images import ImageEncoder

USUAL_LIMIT = 512
"""A model that takes longer texts is built for so many tokens, unless `shapes` says otherwise."""
ACCEPT = "To ship it as it is, set `parity: false` for this model."
WAYS_OUT = {
    "truncation": "Set the length that you want as `shapes: {sequence: ...}`.",
    "resize": "Set `preprocess` or `shapes` to what the model was trained with.",
    "padding": "Let `shapes` take each item at its own length.",
}
ASKED = {
    "preprocess": "`preprocess` replaces the library's own, so only later steps were compared.",
    "shapes": "`shapes` sets the size of the inputs, so the library was held to that too.",
    "task": "`task` is not the model's own, so only the inputs were compared.",
}


class SkippedError(Exception):
    """An item cannot be compared, for the reason that is its message."""


@dataclass
class Comparison:
    """One model in trtforge and in its library. `asked` names the keys that the user has set."""

    model: Model
    library: Library
    asked: Collection[str] = ()

    def run(self, trials: Sequence[Trial]) -> Parity:
        """Compare the items in order, up to the first that differs."""
        library, skipped = self.library, Counter[str]()
        parity = Parity(library=library.name, notes=[*filter(None, [library.remark])])
        parity.notes += [said for key, said in ASKED.items() if key in self.asked]
        most_answers = 0 if "task" in self.asked else library.affordable_answers()
        for trial in trials:
            with_answer = parity.answers < most_answers
            try:
                difference = self._follow(trial, with_answer)
            except SkippedError as reason:
                skipped[str(reason)] += not trial.is_made_up
                continue
            parity.items += 1
            parity.answers += with_answer
            if difference:
                parity.fault = (
                    f"The bundle would not answer as {library.name} does. For {trial.name} they "
                    f"part at this step: {difference.step}. "
                    + " ".join(filter(None, [WAYS_OUT.get(difference.step), ACCEPT]))
                )
                parity.shown = [
                    f"Item: {trial.shown}",
                    f"trtforge: {difference.ours}",
                    f"{library.package}: {difference.theirs}",
                ]
                break
        reasons = [f"Not compared: {n} that {why}." for why, n in skipped.items() if n]
        parity.notes += reasons
        if not parity.items:
            parity.unchecked = " ".join(["No item could be compared.", *reasons])
        return parity

    def _follow(self, trial: Trial, with_answer: bool) -> Difference | None:
        library, preprocessing = self.library, self.model.task.preprocessing
        if preprocessing.kind == "text":
            most = preprocessing.sizes[0].max
            own = library.request.info.size_limits.get("sequence", most)
            is_held = "shapes" in self.asked or (trial.is_made_up and most == USUAL_LIMIT < own)
            library.longest = most if is_held else None
        item = library.adapt(trial.value)
        window = self._window(item)
        with explained(f"{library.name} fails on {trial.name}.", ACCEPT):
            if difference := self._input_difference(window.arrays, library.inputs(item)):
                return difference
            if not with_answer:
                return None
            if preprocessing.kind == "image":  # Rounding in a resize must not move an answer.
                expected = library.answer_from(item, *window.arrays.values())
            else:
                expected = library.answer(item)
        difference = self._answer_difference(window, expected)
        if difference and self._is_right_unpadded(window, expected):
            return difference._replace(step="padding")
        return difference

    def _window(self, item: Any) -> Window:
        try:
            window, *others = self.model.encode(item, lambda _: None)
        except ExhaustedError:
            raise
        except TrtforgeError:
            raise SkippedError("the bundle refuses") from None
        if others:
            raise SkippedError(
                "the bundle runs in several windows, where the library cuts or fails"
            )
        return window

    def _input_difference(self, ours: Arrays, theirs: Arrays) -> Difference | None:
        preprocessing = self.model.task.preprocessing
        if preprocessing.kind == "text":
            return inputs.text_difference(ours, theirs, preprocessing.sizes[0].max)
        if preprocessing.kind == "audio":
            found = inputs.audio_difference(ours, theirs, preprocessing)
            length = ours[preprocessing.inputs[0]].shape[1]
            is_least = length == preprocessing.sizes[0].min
            if found and found.is_of_shape and ("shapes" in self.asked or is_least):
                raise SkippedError("had to be padded or cut to fit the model's lengths")
            return found
        if "preprocess" in self.asked:
            return None
        found = inputs.image_difference(ours, theirs, self._grey_level)
        return None if found and found.is_of_shape and "shapes" in self.asked else found

    def _answer_difference(self, window: Window, expected: Expected) -> Difference | None:
        (outputs,) = self.model.run([window])
        assert outputs is not None
        (answer,) = self.model.answers([([outputs], [window.about])])
        return expected.difference(answer, self.model.task.class_name)

    def _is_right_unpadded(self, window: Window, expected: Expected) -> bool:
        mask = window.arrays.get(self.model.task.preprocessing.mask)
        if mask is None or mask.all():
            return False
        arrays = {name: array[:, mask[0] > 0] for name, array in window.arrays.items()}
        with suppress(TrtforgeError, IndexError):  # The graph or `about` may fix the length.
            return self._answer_difference(Window(arrays, window.about), expected) is None
        return False

    @cached_property
    def _grey_level(self) -> float:
        task = self.model.task
        shape = self.model.ports[task.preprocessing.inputs[0]].shape
        return float(
            np.abs(ImageEncoder(task.preprocessing, task.folder).pixels(shape).gain).mean()
        )
