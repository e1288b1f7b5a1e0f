"""The compiled loops against NumPy, at awkward sizes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from simeon.arrays.kernels.base import UnsoundRowsError
from simeon.arrays.kernels.cpu import CpuRows
from simeon.arrays.kernels.networks import selection_network


def rows_of(matrix, cuts=()):
    """Return a matrix's rows as models, cut into tensors at these columns."""
    return CpuRows([np.split(row, cuts) for row in matrix], matrix.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "d"), [(1, 1), (3, 17), (7, 2049), (21, 140_001), (130, 999)])
def test_passes_match_numpy(n, d, dtype, random):
    matrix = random.normal(size=(n, d)).astype(dtype)
    cuts = np.sort(random.integers(0, d + 1, 9))
    rows = rows_of(matrix, cuts)
    index = np.arange(n)
    out = np.empty(d, dtype)
    centred = matrix.astype(float) - matrix[-1]
    weights = random.dirichlet(np.ones(n))
    assert_allclose(rows.gram(index, n - 1), centred @ centred.T, atol=1e-6 * d)
    rows.weighted_sum(index, 0, weights, np.split(out, cuts))
    assert_allclose(out, weights @ matrix, atol=1e-5)
    rows.order_statistic(index, rows.zero, None, 2 - n % 2, False, np.split(out, cuts))
    assert_allclose(out, np.median(matrix, axis=0), atol=1e-6)
    mixing = random.dirichlet(np.ones(n), 5)
    rows.order_statistic(index, 0, mixing, 3, False, np.split(out, cuts))
    assert_allclose(out, np.sort(mixing @ matrix, axis=0)[1:4].mean(0), atol=1e-5)


@pytest.mark.parametrize("count", [*range(1, 40), 100, 333])
def test_networks_put_the_middle_in_place(count, random):
    for keep in {count, 2 - count % 2}:
        values = random.normal(size=(count, 200))
        expected = np.sort(values, axis=0)
        for low, high in selection_network(count, keep):
            values[[low, high]] = np.sort(values[[low, high]], axis=0)
        middle = slice((count - keep) // 2, (count + keep) // 2)
        assert_array_equal(values[middle], expected[middle])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_precision_value_converts_as_numpy_does(dtype):
    with np.errstate(invalid="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        exact = every.astype(np.float32)
        sound = abs(exact) < 1e15

    def convert(values, to):
        rows = CpuRows([[values]], np.dtype(np.float32))
        out = np.empty(len(values), to)
        rows.weighted_sum(np.array([0]), 0, np.ones(1), [out])
        return out

    assert_array_equal(convert(every[sound], np.float32), exact[sound])
    ordered = np.sort(exact[sound])
    ties = (ordered[1:] + ordered[:-1]) / 2
    between = np.concatenate([ordered, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_array_equal(convert(between, dtype), between.astype(dtype))
    with pytest.raises(UnsoundRowsError):
        convert(every[~sound][:1], np.float32)
