import threading

import pytest

from trtforge.core import resources, threads
from trtforge.core.threads import map_on_cores


@pytest.fixture(autouse=True)
def plenty(monkeypatch):
    monkeypatch.setenv(resources.JOBS, "3")
    monkeypatch.setattr(resources, "free_memory", lambda: 2**50)


def test_calls_run_together_and_give_their_results_and_errors_in_order():
    together = threading.Barrier(3, timeout=30)

    def work(number):
        if 1 <= number <= 3:
            together.wait()
        return 12 // (4 - number)

    results = map_on_cores(work, range(9))
    assert [next(results) for _ in range(4)] == [3, 4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert not [each for each in threading.enumerate() if each.name.startswith(threads.NAME)]


def test_with_little_memory_a_call_starts_only_when_the_last_has_ended(monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda: 2**20)
    taken = []
    for number in map_on_cores(abs, (taken.append(n) or n for n in range(5))):
        assert taken[-1] == number


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_limits_count(monkeypatch, tmp_path, files, cores):
    monkeypatch.undo()
    (tmp_path / "cpu").mkdir()
    for name, text in (files | {"memory.max": "4096", "memory.high": "max"}).items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "CGROUP", tmp_path)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda pid: range(8))
    assert (resources.all_cores(), resources.free_memory()) == (cores, 4096)
