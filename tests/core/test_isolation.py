import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from trtforge.core.errors import ExhaustedError
from trtforge.core.isolation import CrashError, HangError, isolated


def is_marked():
    return hasattr(sys, "marked")


def end_with(number):
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def test_a_process_with_threads_is_never_forked(monkeypatch):
    monkeypatch.setattr(sys, "marked", True, raising=False)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(isolated, "it", is_marked).result() is False


@pytest.mark.parametrize(
    ("number", "kind", "message"),
    [(signal.SIGSEGV, CrashError, "SIGSEGV"), (signal.SIGKILL, ExhaustedError, "memory")],
)
def test_a_crash_is_told_from_a_kill(number, kind, message):
    with pytest.raises(kind, match=message):
        isolated("it", end_with, number)


def test_the_time_limit():
    with pytest.raises(HangError, match=r"did not finish in 0\.2 s"):
        isolated("it", time.sleep, 60, seconds=0.2)


def test_a_fork_does_not_collect_its_parents_garbage(tmp_path):
    class Cycle:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    gc.disable()
    try:
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        isolated("A collection", gc.collect)
        assert list(tmp_path.iterdir()) == []
    finally:
        gc.enable()


EARLIER_HOOK = """
import gc, os
parent, kept = os.getpid(), []
os.register_at_fork(after_in_child=lambda: kept.extend([] for _ in range(50_000)))
from trtforge.core.isolation import isolated

class Garbage:
    def __del__(self):
        if os.getpid() != parent:
            os._exit(3)

def collects():
    gc.collect()
    return gc.isenabled()

isolated("a first call", int)
gc.collect()
gc.set_threshold(20_000)
garbage = Garbage()
garbage.cycle = garbage
del garbage
assert isolated("a call", collects) and gc.isenabled()
"""


def test_a_fork_collects_none_of_its_parents_garbage_even_in_another_librarys_hook():
    done = subprocess.run([sys.executable, "-c", EARLIER_HOOK], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
