import pickle

import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from dtensor.io import as_array
from dtensor.io.fast_zarr import accelerated

pytest.importorskip("zarrs")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["f4", ">f8", "u1", "f2", "?"])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"shards": (8, 10, 6)},
        {"compressors": None, "filters": zarr.codecs.TransposeCodec(order=(2, 0, 1))},
        {"zarr_format": 2},
        {"zarr_format": 2, "order": "F"},
        {"zarr_format": 2, "fill_value": None},
        {"zarr_format": 2, "compressors": numcodecs.Blosc()},
        {"zarr_format": 2, "compressors": numcodecs.LZMA()},
    ],
)
def test_values_are_those_that_zarr_reads(tmp_path, dtype, layout):
    array = zarr.create_array(tmp_path, shape=(13, 12, 7), chunks=(4, 5, 3), dtype=dtype, **layout)
    array[:8] = np.random.default_rng(0).integers(0, 200, (8, 12, 7))  # the rest is never written
    stored = as_array(array)
    for key in np.s_[:8], np.s_[3:7, 1:11, 2:3], np.s_[:8:3, 4], np.s_[5:]:
        if array.fill_value is not None or key != np.s_[5:]:
            assert_array_equal(stored[key], array[key])
    assert b"zarrs" not in pickle.dumps(stored).replace(bytes(tmp_path), b"")


def test_it_is_used_without_changing_zarrs_configuration(tmp_path):
    array = zarr.create_array(tmp_path, data=np.ones((4, 4)))
    assert accelerated(array) is not array
    assert "zarrs" not in zarr.config.get("codec_pipeline.path")
