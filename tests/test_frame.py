import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dtensor.io import as_array, from_frame

pd = pytest.importorskip("pandas")
pytest.importorskip("sparse")
pytest.importorskip("xarray")

MODES = ["user", "item", "day"]


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": rng.choice(["u", "é", "a"], 60),
            "item": rng.choice([40, -1, 7, 1000], 60),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(5, size=60), "D"),
            "rating": rng.integers(3, size=60),
        }
    )


@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize("how", ["sum", "mean", "count"])
def test_matches_groupby(table, how, absent):
    before = table.copy()
    options = {} if how == "count" else {"value": "rating", "duplicates": how}
    x = from_frame(table, MODES, absent=absent, **options)
    expected = table.groupby(MODES).rating.agg(how).to_xarray()
    assert_allclose(as_array(x).todense(), expected.fillna(0) if absent == "zero" else expected)
    assert x.dims == expected.dims
    for mode in MODES:
        assert_array_equal(x[mode], expected[mode])
    assert table.equals(before)


def test_index_levels_categories_and_gaps():
    size = pd.Categorical(["L", "S", "S"], categories=["S", "M", "L"])
    df = pd.DataFrame({"size": size, "shop": [1, 1, 2], "v": pd.array([0, 5, None], "Int64")})
    x = from_frame(df.set_index("shop"), ["size", "shop"], "v", absent="missing")
    assert list(x["size"].values) == ["S", "M", "L"]
    assert_array_equal(x.data.todense(), [[5, np.nan], [np.nan, np.nan], [0, np.nan]])
    with pytest.raises(ValueError, match="'v' is NaN in 1 row"):
        from_frame(df, ["size", "shop"], "v")


def test_bad_tables_are_refused(table):
    with pytest.raises(ValueError, match=r"rows have user=.*duplicates='sum'"):
        from_frame(table, MODES, "rating")
    with pytest.raises(ValueError, match="no column 'usr'"):
        from_frame(table, ["usr", "item"])
    with pytest.raises(ValueError, match="different columns"):
        from_frame(table, ["user", "user"])
    with pytest.raises(TypeError, match="real numbers"):
        from_frame(table, ["item", "day"], "user")
    with pytest.raises(ValueError, match="no rows"):
        from_frame(table[:0], MODES)
    table.loc[4, "user"] = None
    with pytest.raises(ValueError, match=r"'user' has no label in 1 row.*index 4"):
        from_frame(table, MODES)
