"""Long tables on the command line, and factors written back as tables."""

import csv
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dtensor as dt
from dtensor.cli import inputs, main

pd = pytest.importorskip("pandas")
pytest.importorskip("sparse")
pytest.importorskip("xarray")

TABLE = "who,day,n\nNA,10,1.5\nZoë,9,2\nNA,9,4\n"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, encoding="utf-8", **options):
    Path("t.csv").write_bytes(text.encode(encoding))
    return inputs.of_fit(["t.csv"], {"modes": ["who", "day"], "value": "n"} | options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (TABLE, {}),
        ("\ufeff" + TABLE.replace("\n", "\r\n"), {}),
        (TABLE.replace(",", "\t"), {}),
        (TABLE.replace(",", " , "), {}),
        (TABLE.replace("\n", ",\n\n,,,\n"), {}),
        (TABLE.replace(",", ";").replace(".", ","), {"decimal": ","}),
        (TABLE.replace("NA", '"NA"'), {}),
        (TABLE.replace("who", "WHO").replace("ë", "e\u0308"), {}),
    ],
)
def test_the_usual_ways_to_save_a_table_read_alike(text, options):
    x = read(text, **options)
    assert (list(x.who.values), list(x.day.values)) == (["NA", "Zoë"], [9, 10])
    assert_array_equal(x.data.todense(), [[4, 1.5], [2, 0]])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["007", "12"], ["007", "12"]),
        (["12345678901234567890", "12345678901234567891"],) * 2,
        (["1/2/2024", "31/1/2024"], [np.datetime64("2024-01-31"), np.datetime64("2024-02-01")]),
        (["1 Feb 2024", "31 Jan 2024"], [np.datetime64("2024-01-31"), np.datetime64("2024-02-01")]),
        (["2024-02-01", "2024-01-31"], [np.datetime64("2024-01-31"), np.datetime64("2024-02-01")]),
        (["10.5", "9"], [9, 10.5]),
    ],
)
def test_labels_keep_their_meaning(labels, expected):
    assert list(read("who,day,n\na,{},1\na,{},2".format(*labels)).day.values) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Report\n" + TABLE, "first line must name"),
        (TABLE + "Total,,7.5\n", "Line 5 .* needs a label"),
        (TABLE + TABLE, "Line 5 .* header is repeated"),
        (TABLE + "Smith, J,3,1\n", "line 5"),
        (TABLE + "b,9.0,1\n", "Line 5 .* one spelling"),
        (TABLE + 'b,3,"1,200"\n', "Line 5 .*'1,200'"),
        (TABLE + "b,3,\n", "--absent missing"),
        (TABLE + "NA,9,1\n", "--duplicates sum"),
        ("who;day;n\na;1;1.200\nb;1;7\n", "Line 2 .*--decimal"),
        ("who,day,n,n\na,1,2,3\n", "several columns"),
        ("who,day,n\n", "no rows"),
        ("", "empty"),
    ],
)
def test_what_could_be_misread_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [(TABLE + "zoë.,9,1", "'Zoë' and 'zoë.'"), ("who,day,n\na,01/02/2024,1", "sorted as text")],
)
def test_doubtful_labels_get_a_warning(text, message):
    with pytest.warns(UserWarning, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_refused(encoding):
    with pytest.raises(ValueError, match="UTF-8"):
        read(TABLE, encoding)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_events_in_and_factors_out(kind):
    if kind == "parquet":
        pytest.importorskip("pyarrow")
    rng, people = np.random.default_rng(0), ["+1", "-x", "=cmd()", "@home", "plain, too"]
    columns = {"../from": people, "=to": ["a", "b"], "weights": [-1, 2, 10]}
    events = pd.DataFrame({name: rng.choice(labels, 200) for name, labels in columns.items()})
    getattr(events, f"to_{kind}")(f"events.{kind}", index=False)
    line = ["cp", f"events.{kind}", "--modes", ",".join(columns), "--rank=2", "-qo", "model"]
    assert main([*line, "--factors=tables"]) == 0
    assert main([*line, "--factors=tables", "--overwrite"]) == 0
    model = dt.load("model")
    counts = events.value_counts().sort_index().to_xarray().fillna(0)
    assert model.error == pytest.approx(model.score(counts.values))

    def table(name):
        with open(f"tables/{name}.csv", encoding="utf-8-sig", newline="") as file:
            return np.array(list(csv.reader(file)))

    senders = table("___from")
    assert list(senders[0]) == ["../from", "component_0", "component_1"]
    assert list(senders[1:, 0]) == ["'+1", "'-x", "'=cmd()", "'@home", "plain, too"]
    assert_allclose(senders[1:, 1:].astype(float), model.factors[0])
    assert table("_to")[0, 0] == "'=to"
    assert list(table("weights_")[1:, 0]) == ["-1", "2", "10"]
    assert_allclose(table("weights")[1].astype(float), model.weights)
