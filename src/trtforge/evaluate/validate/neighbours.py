"""Nearest neighbours among the rows of two tables."""

import numpy as np

from trtforge.core.tensors import Array


def nearest_rows(rows: Array, queries: Array) -> Array:
    """For each query, the index of the nearest row that is within 1 in every column, or -1.

    The rows are sorted, and each query looks outwards from its own place in that order. It stops
    where the first column of the order shows that no further row can be nearer.
    """
    both = np.concatenate([rows, queries])
    if not both.size:
        return np.zeros(len(queries), int)
    columns = np.argsort(np.ptp(rows, axis=0))
    order, widest = np.lexsort(both.T[columns]), columns[-1]
    is_row = order < len(rows)
    ranked, before = order[is_row], np.empty(len(both), int)
    before[order] = np.cumsum(is_row) - 1
    nearest, gaps = np.full(len(queries), -1), np.full(len(queries), np.nextafter(1, 2))
    walks = [(np.arange(len(queries)), before[len(rows) :] + (step > 0), step) for step in (-1, 1)]
    while walks:
        asking, places, step = walks.pop(0)
        inside = (places >= 0) & (places < len(rows))
        asking, places = asking[inside], places[inside]
        apart = np.abs(rows[ranked[places]] - queries[asking])
        better = apart.max(1) < gaps[asking]
        nearest[asking[better]], gaps[asking[better]] = ranked[places[better]], apart[better].max(1)
        if (goes_on := apart[:, widest] < gaps[asking]).any():
            walks.append((asking[goes_on], places[goes_on] + step, step))
    return nearest
