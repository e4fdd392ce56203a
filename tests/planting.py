"""Mistakes to plant in trtforge's own processing, which the stage `parity` must find."""

import numpy as np

from trtforge.core.records.library import Parity
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.tasks.modalities.texts import TextEncoder

IMAGE_MISTAKES = [
    ("resize", {"interpolation": "nearest"}),
    ("normalisation", {"mean": [0.47, 0.47, 0.47]}),
    ("normalisation", {"std": [0.26]}),
    ("the order of the colours", {"channels": "bgr"}),
]


def parity(project):
    project.stage("parity", "net")
    return Parity.load(project.folder / "models/results/parity/net")


def assert_parts_at(project, step):
    found = parity(project)
    assert f"part at this step: {step}." in (found.fault or ""), (found.fault, found.shown)
    assert len(found.shown) == 3


def plant(project, part, **changes):
    """Change one part of the stored preprocessing, such as `image` or `postprocess`."""
    folder = project.folder / "models/dataset/net/items/preprocessing"
    preprocessing = Preprocessing.load(folder)
    old = getattr(preprocessing, part)
    new = old | changes if isinstance(old, dict) else old.model_copy(update=changes)
    preprocessing.model_copy(update={part: new}).save(folder)
    return project


def unmask_padding(monkeypatch):
    arrays = TextEncoder.arrays

    def wrong(self, tokens, length):
        found = arrays(self, tokens, length)
        return found | {"attention_mask": np.ones_like(found["attention_mask"])}

    monkeypatch.setattr(TextEncoder, "arrays", wrong)


def squash(scores, axis=-1):
    """A sigmoid, to put where a softmax belongs."""
    return 1 / (1 + np.exp(-scores))
