"""The scorers that trtforge has of its own, against the libraries that define those scores."""

from itertools import product

import numpy as np
import pytest
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.metrics import ndcg_score

from trtforge.tasks.ranking import DEPTH, ndcg
from trtforge.tasks.tags import tagged_entities


def test_entities_are_seqevals_for_every_short_sequence_of_tags():
    tags = ["O", *(f"{position}-{kind}" for position in "BIES" for kind in ("PER", "WORK-OF-ART"))]
    for sequence in map(list, product(tags, repeat=4)):
        assert tagged_entities(sequence) == get_entities(sequence), sequence


@pytest.mark.parametrize("count", [2, 3, DEPTH, DEPTH + 1, 40])
def test_ndcg_is_scikit_learns_with_and_without_ties(count):
    random = np.random.default_rng(count)
    for distinct, step in product((1, 3, 1000), (1, 0.25)):
        gains = np.append(random.integers(4, size=count - 1), 1) * step
        scores = random.integers(distinct, size=count).astype(float)
        assert ndcg(gains, scores) == pytest.approx(ndcg_score([gains], [scores], k=DEPTH), 1e-12)
