"""Work on many samples at once, for code that releases the GIL."""

import os
import resource
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

from trtforge.core import resources

T = TypeVar("T")
R = TypeVar("R")
NAME, MOST_THREADS = "trtforge-samples", 16
# Other stages run beside this one, and may do the same.
MEMORY_SHARE = 1 / 8


def map_on_cores(work: Callable[[T], R], things: Iterable[T]) -> Iterator[R]:
    """Do what `map` does, with as many calls at once as the cores and the memory allow.

    The first call runs alone. After that, each call is taken to need as much memory as the whole
    process has ever held, so the calls of a large model keep running one at a time.
    """
    things = iter(things)
    yield from map(work, islice(things, 1))
    if not (second := list(islice(things, 1))):
        return
    threads = min(MOST_THREADS, int(os.environ.get(resources.JOBS) or resources.all_cores()))
    running, budget = deque[Future[R]](), MEMORY_SHARE * resources.free_memory()
    with ThreadPoolExecutor(threads, NAME) as pool:
        for thing in chain(second, things):
            running.append(pool.submit(work, thing))
            while running and len(running) >= min(2 * threads, budget // _peak_bytes()):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _peak_bytes() -> int:
    return 1024 * max(1, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
