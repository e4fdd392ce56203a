import threading

import pytest

from trtforge.engine import lock


@pytest.mark.parametrize(
    ("timing", "same_gpu", "waits"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_nothing_runs_on_a_gpu_beside_a_timing(monkeypatch, tmp_path, timing, same_gpu, waits):
    monkeypatch.setattr(lock, "FOLDER", tmp_path)
    entered = threading.Event()

    def second():
        with lock.gpu_lock("0:1" if same_gpu else "0:2", exclusive=False):
            entered.set()

    with lock.gpu_lock("0:1", exclusive=timing):
        threading.Thread(target=second).start()
        assert entered.wait(0.2 if waits else 30) != waits
    assert entered.wait(30)
