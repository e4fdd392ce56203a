import itertools
import threading

import pytest

from trtforge.runtime.gpu import lock
from trtforge.runtime.gpu.lock import Use

TOGETHER = [{Use.LOAD}, {Use.RUN}, {Use.LOAD, Use.RUN}, {Use.LOAD, Use.COMPARE}]


@pytest.fixture
def waits(monkeypatch, tmp_path):
    monkeypatch.setattr(lock, "FOLDER", tmp_path)

    def check(first, second, gpu, expected):
        entered = threading.Event()

        def enter():
            with lock.gpu_lock(gpu, second):
                entered.set()

        with lock.gpu_lock("0:1", first):
            threading.Thread(target=enter).start()
            waited = not entered.wait(0.05 if expected else 30)
        assert entered.wait(30)
        return waited

    return check


@pytest.mark.parametrize(("first", "second"), list(itertools.product(Use, repeat=2)))
def test_nothing_runs_on_a_gpu_beside_a_timing(waits, first, second):
    expected = {first, second} not in TOGETHER
    assert waits(first, second, "0:1", expected) == expected


def test_another_gpu_is_free(waits):
    assert not waits(Use.TIME, Use.TIME, "0:2", expected=False)


def test_a_load_can_go_on_to_run_while_a_timing_waits(waits):
    timed = threading.Event()

    def time():
        with lock.gpu_lock("0:1", Use.TIME):
            timed.set()

    with lock.gpu_lock("0:1", Use.LOAD):
        threading.Thread(target=time).start()
        assert not timed.wait(0.05)
        with lock.gpu_lock("0:1", Use.RUN):
            pass
        assert not timed.wait(0.05)
    assert timed.wait(30)
