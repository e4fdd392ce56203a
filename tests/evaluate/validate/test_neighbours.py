import numpy as np
import pytest

from trtforge.evaluate.validate.neighbours import nearest_rows


@pytest.mark.parametrize("columns", [1, 2, 5])
@pytest.mark.parametrize("decimals", [0, 3])
def test_the_nearest_row_is_the_one_that_trying_all_finds(columns, decimals):
    random = np.random.default_rng(columns)
    side = 300 ** (1 / columns) * 2
    rows, queries = (random.uniform(0, side, (n, columns)).round(decimals) for n in (150, 200))
    gaps = np.abs(queries[:, None] - rows).max(2)
    nearest, is_near = nearest_rows(rows, queries), gaps.min(1) <= 1
    assert 0 < is_near.mean() < 1
    np.testing.assert_array_equal(nearest >= 0, is_near)
    np.testing.assert_array_equal(gaps[is_near, nearest[is_near]], gaps.min(1)[is_near])
