"""The baseline of the Singleshot benchmarks must be right for them to mean anything."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import low_rank, true_error

pytest.importorskip("numba")

from benchmarks.singleshot.online import blocks
from benchmarks.singleshot.tucker_ts import TuckerTS, tucker_ts


def test_online_sketches_are_the_whole_tensors():
    x, ts = low_rank((9, 8, 7), (2, 2, 2), 0.5), TuckerTS((2, 2, 2))
    for block, mode in blocks(x, (4, 5, 3), [(2, 4), (0, 5), (1, 3)]):
        ts.add(np.ascontiguousarray(block), mode)
    whole, sketches = np.zeros(ts.long), [np.zeros((n, ts.short)) for n in x.shape]
    for index in np.ndindex(x.shape):
        signs, short, long = (
            np.array([a[i] for a, i in zip(arrays, index)], int)
            for arrays in (ts.signs, ts.hashes, ts.long_hashes)
        )
        value = x[index] * signs.prod()
        whole[long.sum() % ts.long] += value
        for m in range(3):
            sketches[m][index[m], (short.sum() - short[m]) % ts.short] += value * signs[m]
    for actual, expected in zip([ts.whole, *ts.sketches], [whole, *sketches]):
        assert_allclose(actual, expected, atol=1e-10)


def test_recovers_a_planted_model():
    x = low_rank((40, 30, 20), (3, 3, 3), 0.05)
    assert true_error(x, tucker_ts(x, (3, 3, 3), 30)) < 0.055
