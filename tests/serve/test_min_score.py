"""The score from which a bundle serves, and a call's own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from served import BUNDLE, like, packaged

from trtforge import Predictor, TrtforgeError
from trtforge.cli.predict import predict

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = packaged(tmp_path_factory, "detection")
    return folder / BUNDLE, sorted((folder / "data/photos").iterdir())


def from_score(answers, least):
    return like([[box for box in own if box["score"] >= least] for own in answers])


def test_boxes_are_served_from_a_quarter_unless_a_call_says_otherwise(detector, capsys):
    bundle, files = detector
    with Predictor.load(bundle, device="cpu") as predictor:
        every = predictor(files, min_score=0)
        assert predictor(files) == from_score(every, 0.25) != every
        assert list(predictor.stream(iter(files), min_score=0.8)) == from_score(every, 0.8)
        for wrong in (25, -1, "0.5", float("nan"), True):
            with pytest.raises(TrtforgeError, match="a number from 0 to 1"):
                predictor.stream(files, min_score=wrong)
    capsys.readouterr()
    predict(str(bundle), [str(files[0])], 5, True, "cpu", 0.8)
    (printed,) = json.loads(capsys.readouterr().out)["predictions"]
    assert [printed["answer"]] == from_score(every[:1], 0.8)


def test_callers_that_share_batches_keep_their_own(detector):
    bundle, files = detector
    scores = [0.1, 0.5, 0.7, 0.9] * 6
    with Predictor.load(bundle, device="cpu", max_wait_ms=20) as predictor:
        every = predictor(files, min_score=0)
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(lambda file, least: predictor([file], min_score=least), files, scores)
            for own, whole, least in zip(found, every, scores, strict=True):
                assert own == from_score([whole], least)
