"""A score for how well a passage suits a query, judged by the order that it gives a group."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError
from trtforge.core.stored import digest
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.data import TaskData
from trtforge.tasks.decisions import MOVED, Compared, Decisions
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.texts import TextEncoder, text_pair
from trtforge.tasks.task import (
    Answer,
    OutputOptions,
    Scale,
    Task,
    TaskMetadata,
    above_chance,
    sigmoid,
)

COLUMNS = {
    "text": ("text", "query", "question", "sentence1"),
    "text_pair": ("text_pair", "passage", "document", "sentence2"),
    "label": ("label", "relevance", "labels", "target", "score"),
    "group": ("group", "query_id", "qid"),
    "id": ("id",),
}
DEPTH = 10
SHOWN_CHARACTERS = 100


class RankingMetadata(TaskMetadata):
    """What the source of a ranker knows of it."""

    sigmoid: bool = False
    """Whether the model's library puts its score through a sigmoid."""


class Ranking(Task):
    """An answer is a float, which is higher for a better passage."""

    takes = "text"
    Options, Metadata = OutputOptions, RankingMetadata
    metadata: RankingMetadata
    head_metadata = {"sigmoid": True}
    extra, libraries = "text", ("tokenizers",)
    item_columns = {field: COLUMNS[field] for field in ("text", "text_pair")}
    lengths = Range(min=32, opt=128, max=512)
    scales = {"ndcg": Scale(0.01), "mrr": Scale(0.02)}
    decides, decides_classes = "the places in the order", False
    likely_settings = ("which text is the query", "that a higher label means more relevant")

    @cached_property
    def texts(self) -> TextEncoder:
        """The encoder."""
        return TextEncoder(self.preprocessing, self.folder)

    def encode(self, item: Any, note: Note) -> list[Window]:
        """A query and a passage."""
        query, passage = text_pair(item, COLUMNS["text"], COLUMNS["text_pair"])
        if passage is None:
            raise TrtforgeError("a ranker takes two texts.", "Give (query, passage).")
        tokens = self.texts.cut(query, passage, self.preprocessing.sizes[0].max, note)
        arrays = self.texts.arrays(tokens, self.preprocessing.padded_length(len(tokens.ids)))
        return [Window(arrays, passage[:SHOWN_CHARACTERS])]

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The score, as the model's library gives it."""
        logit = self._logit(outputs[0])
        return float(sigmoid(np.array(logit))) if self.metadata.sigmoid else logit

    def _logit(self, outputs: Arrays) -> float:
        """The model's own score. Of two classes, the second's lead over the first."""
        scores = self.output("score", outputs).ravel()
        return float(scores[-1] - scores[:-1].sum())

    def read(self, data: TaskData) -> Iterator[Item]:
        """A table with a row for each passage."""
        from trtforge.tasks.readers.tables import SUFFIXES, read_rows

        outputs = data.run(("query", "passage"))
        self.find("score", outputs, lambda a: is_float(a.dtype) and a.size <= 2, ["logit"])
        file, groups = data.file(*SUFFIXES), defaultdict[str, list[Any]](list)
        for line, row in read_rows(file, COLUMNS, data.unused):
            place = f"line {line} of {file}"
            has_texts = row["text"].strip() and row.get("text_pair", "").strip()
            if not has_texts or row.get("group") == "":
                raise TrtforgeError(
                    f"{place} lacks its `text`, its `text_pair` or its `group`.",
                    "Fill it in. If the model is no ranker, set `task: other`.",
                )
            label = _gain(row["label"], place) if data.labelled and "label" in row else None
            group = digest(row.get("group", row["text"].strip()))[:16]
            groups[group].append(label)
            value, name = (row["text"], row["text_pair"]), row["text"][:200]
            yield Item(value, name, place, label, row.get("id") or line, group)
        if groups and max(map(len, groups.values())) == 1:
            raise TrtforgeError(
                f"no query in {file} has more than one passage, so there is no order to judge.",
                "Give each several, under the same `text` or `group`. Or set `task: other`.",
            )
        idle = sum(len(g) == 1 or (None not in g and not any(g)) for g in groups.values())
        if idle == len(groups) > 0:
            raise TrtforgeError(f"no passage in {file} is relevant.", "Give labels above 0.")
        if idle:
            data.note(
                f"{idle:,} of the {len(groups):,} groups have one passage or no relevant one, and "
                "count in no score."
            )

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """Whether each of the reference's best passages stays ahead of those that it beats."""
        ours = np.array([self._logit(each.actual) for each in windows])
        theirs = np.array([self._logit(each.expected) for each in windows])
        best = np.argsort(-theirs, kind="stable")[: min(DEPTH, len(theirs) - 1), None]
        leads = np.where(ours >= ours[best], theirs[best] - theirs, 0).max(1)
        places = np.arange(len(best))
        # A passage that is alone shows no spread, so it must not shrink the typical one.
        scores = theirs if len(theirs) > 1 else theirs[:0]
        return Decisions(places, np.where(leads > 0, MOVED, places), leads, scores)

    def as_labels(self, answers: Callable[[], Iterable[Answer]]) -> Iterable[Any]:
        """Gains follow from the order of these, within each group."""
        return ({"score": answer} for answer in answers())

    def tally(self, answer: Answer, label: Any) -> Any:
        """Nothing can be said before the group is whole."""
        return answer, label

    def merge(self, tallies: Sequence[Any]) -> Any:
        """The group's NDCG, its reciprocal rank, whether it counts, and a random order's NDCG."""
        scores, labels = np.array([each[0] for each in tallies]), [each[1] for each in tallies]
        if isinstance(labels[0], dict):
            theirs = np.array([label["score"] for label in labels])
            above = len(theirs) - np.searchsorted(np.sort(theirs), theirs, "right")
            gains, relevant = np.maximum(0, min(DEPTH, len(theirs)) - above), above == 0
        else:
            gains, relevant = np.array(labels), np.array(labels) > 0
        if len(scores) < 2 or not relevant.any():
            return np.zeros(4)
        # A tie says nothing, so its passages count in their average order.
        best = scores[relevant].max()
        rank = 1 + np.sum(scores > best) + np.sum((scores == best) & ~relevant) / 2
        return np.array([ndcg(gains, scores), 1 / rank, 1, ndcg(gains, np.zeros(len(gains)))])

    def score(self, tallies: Any) -> dict[str, float]:
        """Means over the groups."""
        gain, mrr, count, _ = tallies.sum(0)
        return {"ndcg": gain / count, "mrr": mrr / count} if count else {}

    def skill(self, tallies: Any) -> float | None:
        """Against passages in a random order."""
        gain, _, count, lucky = tallies.sum(0)
        return above_chance(gain / count, lucky / count) if count else None

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> str:
        """The passages in their order."""
        order = np.argsort(np.negative(answers), kind="stable")[:DEPTH]
        return "\n".join(windows[at].about for at in order)


def _gain(written: str, place: str) -> float:
    words = {"true": "1", "yes": "1", "false": "0", "no": "0"}
    try:
        gain = float(words.get(written.lower(), written).replace(",", "."))
    except ValueError:
        gain = math.nan
    if not 0 <= gain < math.inf:
        raise TrtforgeError(
            f'{place} has the label "{written}".',
            "Give its relevance as a number, with 0 for none. Or set `labels: none`.",
        )
    return int(gain) if gain.is_integer() else gain


def ndcg(gains: Array, scores: Array) -> float:
    """Normalised discounted cumulative gain of the first `DEPTH` ranks. Ties share their gains."""
    discounts = 1 / np.log2(np.arange(len(gains)) + 2)
    discounts[DEPTH:] = 0
    _, tie, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    ranked = np.repeat(np.bincount(tie, gains) / sizes, sizes)
    return float(ranked @ discounts / (np.sort(gains)[::-1] @ discounts))
