"""A library's answers, each of which can say where a bundle's answer parts from it.

Both sides run in fp32 on the same inputs, so the limits leave room only for the order of sums.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trtforge.core.tensors import Array, relative_error
from trtforge.tasks.tags import tag_parts

RELATIVE, ABSOLUTE = 5e-3, 5e-4
VECTOR_ERROR = 2e-3
BOX_PIXELS, BOX_SHARE = 0.25, 1e-3
MASK_SHARE = 2e-3
TIE = 1e-3
"""A choice whose logit leads by less than this may fall either way."""
SHOWN = 5
MARK = re.compile(r"<[^<>]*>|\[[^][]*\]")

ClassName = Callable[[int], str]


class Difference(NamedTuple):
    """The step at which two results part, with each of them as text."""

    step: str
    ours: str
    theirs: str
    is_of_shape: bool = False
    """Whether two inputs differ in shape, so that their values were not compared."""


class Expected:
    """A library's answer to one item."""

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """Compare a bundle's answer, in its plain form, with this one."""
        raise NotImplementedError


def close(ours: Any, theirs: Any) -> Any:
    """Whether scores are the same but for rounding, element by element."""
    return np.isclose(ours, theirs, RELATIVE, ABSOLUTE)


def shown(values: Any) -> str:
    """The first few of some numbers."""
    flat = np.ravel(values)
    return f"[{', '.join(f'{value:.4g}' for value in flat[:SHOWN])}{', ...' * (flat.size > SHOWN)}]"


@dataclass
class Scores(Expected):
    """A score for each class or target, after the library's activation."""

    values: Array

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """The bundle gives the best classes by name, or else the numbers alone."""
        if not (isinstance(ours, list) and ours and isinstance(ours[0], Mapping)):
            is_same = np.size(ours) == self.values.size and close(ours, self.values).all()
            return None if is_same else Difference("activation", shown(ours), shown(self.values))
        names = np.array([class_name(number) for number in range(self.values.size)])
        best = np.argsort(-self.values, kind="stable")[: len(ours)]
        scores = [each["score"] for each in ours]
        has_scores = len(best) == len(ours) and close(scores, self.values[best]).all()
        if has_scores and all(
            close(each["score"], self.values[names == each["label"]]).any() for each in ours
        ):
            return None
        return Difference(
            "the order of the classes" if has_scores else "activation",
            _named((each["label"], each["score"]) for each in ours),
            _named(zip(names[best], self.values[best], strict=True)),
        )


@dataclass
class Vector(Expected):
    """An embedding."""

    values: Array

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """Its length counts as well as its direction."""
        mine, theirs = np.asarray(ours, np.float32), self.values.ravel()
        if mine.shape != theirs.shape:
            return Difference("the vector's size", f"{mine.size} values", f"{theirs.size} values")
        if relative_error(mine, theirs) <= VECTOR_ERROR:
            return None
        units = (each / (np.linalg.norm(each) or 1) for each in (mine, theirs))
        step = "the vector's length" if relative_error(*units) <= VECTOR_ERROR else "pooling"
        return Difference(step, shown(mine), shown(theirs))


@dataclass
class Boxes(Expected):
    """Every box that the library keeps at any score, within an image of this width and height."""

    corners: Array
    scores: Array
    classes: Array
    size: tuple[int, int]
    min_score: float
    """The bundle gives the boxes from this score."""

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """No box may be invented, and none lost unless it is on the edge of being kept."""
        corners = self.corners.clip(0, np.tile(self.size, 2))
        names = np.array([class_name(int(number)) for number in self.classes], str)
        reach, found = BOX_PIXELS + BOX_SHARE * max(self.size), np.zeros(len(names), bool)
        edge = max(self.min_score, self.scores.min(initial=1))

        def described(at: Any) -> str:
            return f"{names[at]} {self.scores[at]:.4g} at {shown(corners[at])}"

        for each in ours:
            gaps = np.abs(corners - each["box"]).max(1, initial=0)
            has_score = close(each["score"], self.scores) & (names == each["label"])
            found |= (matches := has_score & (gaps <= reach))
            if matches.any() or (close(each["score"], edge) and found.any()):
                continue
            mine = f"{each['label']} {each['score']:.4g} at {shown(each['box'])}"
            if not gaps.size:
                return Difference("the choice of boxes", mine, "no box")
            if (gaps <= reach).any() or not has_score.any():
                return Difference("activation", mine, described(gaps.argmin()))
            return Difference(
                "box units", mine, described(np.where(has_score, gaps, np.inf).argmin())
            )
        lost = ~found & (self.scores > edge) & ~close(self.scores, edge)
        if lost.any():
            return Difference("the choice of boxes", "no such box", described(lost.argmax()))
        return None


@dataclass
class Mask(Expected):
    """The class of each pixel."""

    classes: Array

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """A few pixels may lie on the edge between two classes."""
        mine, step = np.asarray(ours), "resizing the mask"
        if mine.shape != self.classes.shape:
            return Difference(step, f"shape {mine.shape}", f"shape {self.classes.shape}")
        differing = np.argwhere(mine != self.classes)
        if len(differing) <= MASK_SHARE * mine.size:
            return None
        row, column = differing[0]
        return Difference(
            step,
            f"{len(differing) / mine.size:.1%} of the pixels differ, such as x {column}, y {row}: "
            + class_name(int(mine[row, column])),
            class_name(int(self.classes[row, column])),
        )


class Word(NamedTuple):
    """The characters of a word, and the probability of each tag for its first token."""

    start: int
    end: int
    probabilities: Array


@dataclass
class Tags(Expected):
    """A tag for each word of a text."""

    words: Sequence[Word]
    tags: Sequence[str]

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """Each word must lie in an entity of its tag's kind, whose score is its words' mean."""
        for word in self.words:
            around = next((e for e in ours if e["start"] <= word.start < e["end"]), None)
            likeliest = np.flatnonzero(close(word.probabilities, word.probabilities.max())).tolist()
            if not any(_fits(self.tags[number], word, around) for number in likeliest):
                theirs = f"{self.tags[likeliest[0]]} at character {word.start}"
                return Difference("grouping words into entities", str(around or "none"), theirs)
        for entity in ours:
            inside = [w for w in self.words if entity["start"] <= w.start < entity["end"]]
            score = np.mean([word.probabilities.max() for word in inside]) if inside else 0
            if not close(entity["score"], score):
                return Difference("activation", str(entity), f"a score of {score:.4g}")
        return None


@dataclass
class Spans(Expected):
    """The likeliest answers in a context, each as its last character, its text and its score."""

    best: Sequence[tuple[int, str, float]]
    no_answer: float

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """The bundle may abstain only where no answer is likelier than any span."""
        top = self.best[0][2]
        allowed = [span for span in self.best if span[2] >= top * (1 - RELATIVE)]
        allowed += [(0, "", self.no_answer)] if self.no_answer >= top * (1 - RELATIVE) else []
        same = [
            s for end, text, s in allowed if (end, text) == (ours["end"], ours["answer"].strip())
        ]
        if any(np.isclose(ours["score"], score, 2 * RELATIVE, 0) for score in same):
            return None
        return Difference(
            "activation" if same else "choosing the span",
            _named([(repr(ours["answer"]), ours["score"])]),
            _named([(repr(self.best[0][1]), top)]),
        )


@dataclass
class Text(Expected):
    """A transcript, or a generated text."""

    text: str
    before_tie: str | None = None
    """Where some choice was a tie: the text before it, which is all that must be the same."""
    is_speech: bool = False
    """In a transcript, neither the amount of white space nor marks such as <unk> count."""

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """White space at the two ends does not count."""
        mine = self._bare(ours["text"])
        if mine == self._bare(self.text):
            return None
        # The token after a tie can change the spacing or the bytes of the word before it.
        if self.before_tie is not None and mine.startswith(
            self._bare(self.before_tie).rpartition(" ")[0]
        ):
            return None
        return Difference("decoding the text", repr(ours["text"]), repr(self.text))

    def _bare(self, text: str) -> str:
        return " ".join(MARK.sub("", text).split()) if self.is_speech else text.strip()


def _named(pairs: Any) -> str:
    return ", ".join(f"{name} {score:.4g}" for name, score in list(pairs)[:SHOWN])


def _fits(tag: str, word: Word, entity: Mapping[str, Any] | None) -> bool:
    mark, kind = tag_parts(tag)
    if entity is None:
        return not kind
    return kind == entity["label"] and (mark in "IE" or entity["start"] == word.start)
