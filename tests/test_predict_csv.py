"""`predict_csv` gives the predictions of `predict_df`, however the file is written and wherever its chunks end."""

import csv
import gzip
import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastai.tabular.core import TabularProc
from helpers import make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from test_csv_files import CLEAN, FRAME, VARIANTS, load_text

import fasttab.all as ft
from fasttab.columns import csv_chunks
from fasttab.ensemble.averaging import Ensemble

pytestmark = pytest.mark.filterwarnings("ignore:Skipped the headers")


@pytest.fixture
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(csv_chunks, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(csv_chunks, "_MIN_CHUNK_ROWS", 400)


@pytest.fixture(scope="module")
def rent_learner():
    return make_learner(load_text(CLEAN), 1)


@pytest.fixture(scope="module")
def learn():
    return make_learner(make_loaders(y=["y", "label"]), 1)


def score_text(model, text, **options):
    Path("rows.csv").write_text(text, "utf-8", newline="")
    return pd.read_parquet(model.predict_csv("rows.csv", "out.parquet", **options))


def assert_same_predictions(actual, model, df):
    assert_frame_equal(actual, model.predict_df(df), check_dtype=False, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "units in cells"])
def test_variant_scores_as_the_clean_frame(rent_learner, name):
    assert_same_predictions(score_text(rent_learner, VARIANTS[name]), rent_learner, FRAME)


@pytest.mark.parametrize("name", ["German", "thousands points", "accounting", "units in cells"])
def test_model_of_a_formatted_file_scores_it_and_the_clean_file(rent_learner, name):
    model = make_learner(load_text(VARIANTS[name]), 1)
    for text in VARIANTS[name], CLEAN:
        assert_same_predictions(score_text(model, text), rent_learner, FRAME)


def test_encodings_archives_streams_and_lists_are_read(rent_learner):
    Path("a.csv.gz").write_bytes(gzip.compress(CLEAN.encode("utf-8-sig")))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.csv", CLEAN)
    sources = [(source, {}) for source in ("a.csv.gz", "a.zip", io.StringIO(CLEAN.replace("\n", "\r\n")))]
    sources += [(io.BytesIO(CLEAN.encode(encoding)), {"encoding": encoding}) for encoding in ("cp1252", "utf-16")]
    sources += [(io.StringIO(CLEAN.replace(',"St', ', "St').replace("\n", "\n#\n")), {"comment": "#"})]
    for source, options in sources:
        actual = pd.read_csv(rent_learner.predict_csv(source, "out.csv", **options))
        assert_same_predictions(actual, rent_learner, FRAME)
    assert len(pd.read_csv(rent_learner.predict_csv(["a.csv.gz", "a.zip"], "out.csv"))) == 2 * len(FRAME)
    with pytest.raises(ValueError, match="encoding='cp1252'"):
        rent_learner.predict_csv(io.BytesIO(CLEAN.encode("cp1252")), "out.csv")


@pytest.mark.parametrize("trailer", ["", "Source: a survey\n"], ids=["arrow", "pandas"])
def test_copied_columns_are_unchanged(learn, trailer, use_small_chunks):
    ids = ["007", str(2**70), "1.50", "NA", "", " a ", 'a "b", c\nd', "=1+2", "1e5", "TRUE"] * 120
    df = make_table(len(ids)).assign(id=ids, x=lambda d: d.x.map("{:.4f}".format))[["id", "g", "x", "z"]]
    Path("rows.csv").write_text(df.to_csv(index=False) + trailer)
    with learn.predict_csv("rows.csv", "out.csv", keep=["id", "x"]).open(newline="") as file:
        assert [row[:2] for row in csv.reader(file)] == [["id", "x"], *df[["id", "x"]].to_numpy().tolist()]
    assert Path("out.csv").read_text().splitlines()[1].startswith(f"007,{df.x[0]},")


def test_types_do_not_depend_on_the_chunk(use_small_chunks):
    row_count, rng = 2400, np.random.default_rng(0)
    is_late = np.arange(row_count) >= 1500
    df = pd.DataFrame(
        {
            "code": np.where(
                is_late, rng.choice(["1", "01", "A", "NA"], row_count), rng.choice(["1", "01"], row_count)
            ),
            "amount": np.where(is_late, rng.integers(1000, 9000, row_count), rng.integers(1000, size=row_count)) * 1.0,
            "sparse": np.where(is_late, rng.normal(size=row_count).round(), np.nan),
            "day": pd.to_datetime(np.where(is_late, "2024-03-25", "2024-02-01")),
            "y": rng.normal(size=row_count),
        }
    )
    df.loc[row_count - 1, "amount"] = 1234.5
    model = make_learner(make_loaders(df, cat_names="code", cont_names=["amount", "sparse", "day"]))
    amounts = df.amount.map(lambda x: f"{x:,g}".translate(str.maketrans(",.", ".,")))
    text = df.assign(amount=amounts).to_csv(
        index=False, sep=";", date_format="%d/%m/%Y", na_rep="NA", float_format="%d"
    )
    assert_same_predictions(score_text(model, text), model, df)
    assert_same_predictions(score_text(model, df.to_csv(index=False)), model, df)


def test_irregular_rows_in_later_chunks_lose_no_row(learn, use_small_chunks):
    df = make_table(1500)[["g", "x", "z"]]
    df.loc[[799, 800], "g"] = df.g[798]
    df.loc[1300, "z"] = df.loc[1400] = np.nan
    lines = df.to_csv(index=False).splitlines(True)
    lines[1301] = lines[1301].replace(",\n", "\n")
    for i in (800, 801):
        lines[i] = '""""' + lines[i][3:]
    with pytest.warns(UserWarning, match="ditto"), pytest.warns(UserWarning, match="Skipped .* row 1200 "):
        actual = score_text(learn, "".join([*lines[:1200], lines[0], *lines[1200:]]))
    assert_same_predictions(actual, learn, df)


@pytest.mark.parametrize("indices", [[3, 1200], [1300]], ids=["pair", "unterminated"])
def test_unescaped_quotes_lose_no_row(learn, indices):
    df = make_table(1400)[["g", "x", "z"]]
    notes = ["@big" if i == indices[0] else "12@" if i in indices else "a" for i in df.index]
    assert_same_predictions(score_text(learn, df.assign(note=notes).to_csv(index=False).replace("@", '"')), learn, df)


def test_last_row_without_features_is_scored(learn):
    actual = score_text(learn, "id,g,x,z\nA-1,ant,1,2\nA-2,bee,2,3\nA-3,,,\n,,,\n", keep="id")
    assert list(actual.id) == ["A-1", "A-2", "A-3"]
    assert list(score_text(learn, "id,g,x,z\n", keep="id")) == list(actual)


def test_first_row_with_words_among_numeric_levels_is_not_a_row_of_units():
    df = make_table(40).assign(a=["x", *"123" * 13], b=["y", *"456" * 13])
    model = make_learner(make_loaders(df, cat_names=["a", "b"], cont_names="x"))
    assert_same_predictions(score_text(model, df[["a", "b", "x"]].to_csv(index=False)), model, df)


def test_intervals_and_sets_are_written(use_small_chunks):
    df = make_table(900).assign(band=lambda d: pd.cut(d.x, 2), side=lambda d: d.g.astype("category"))
    model = make_learner(make_loaders(df, ["y", "label", "band", "side"]))
    model.fit_auto(1)
    text = df[["g", "x", "z"]].to_csv(index=False)
    actual, expected = score_text(model, text, coverage=0.3), model.predict_df(df, coverage=0.3)
    assert list(actual) == list(expected) == list(score_text(model, "g,x,z\n", coverage=0.3))
    np.testing.assert_allclose(actual.y_upper, expected.y_upper, atol=1e-4)
    for name in "label_set", "side_set":
        assert list(map(list, actual[name])) == list(expected[name])
    assert list(map(list, actual.band_set)) == [list(map(str, labels)) for labels in expected.band_set]


def test_error_names_the_row_and_preserves_the_destination(learn, use_small_chunks):
    df = make_table(1500).astype({"x": str})
    df.loc[[1233, 1400], "x"] = "oops", "later"
    df.to_csv("rows.csv", index=False)
    df.to_parquet("rows.parquet")
    Path("out.csv").write_text("previous")
    for predict, source in (learn.predict_csv, "rows.csv"), (learn.predict_parquet, "rows.parquet"):
        with pytest.raises(ValueError, match=f"row 1234 of {source}: Column 'x'.*'oops'"):
            predict(source, "out.csv")
    assert Path("out.csv").read_text() == "previous" and len(os.listdir()) == 3


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("g,x\nant,1\n", {}, "^The table has no column 'z'"),
        ("g,x,z\nant,1,2\n", {"keep": "id"}, "no column 'id'"),
        ("g,x,z,y\nant,1,2,3\n", {"keep": "y"}, "name of a prediction"),
        ("g,x,z\nant,1,2\n", {"quantiles": [0.5]}, "^quantiles="),
        ("g,x,z\nant,1,2\n", {"dtype": str}, "dtype="),
        ("g,x,z\n" + "ant,1,2\n" * 1200 + "ant,1,2,3\n", {}, "line 1202"),
        ('g,x,z\nant,1,2\nant,"1,250",2\n', {}, "row 2 .*ambiguous"),
        ("g;x;z\nant;1.250;2\n", {}, "'1.250'.*decimal="),
        ("", {}, "is empty"),
    ],
    ids=range(9),
)
def test_error_names_the_cause(learn, text, options, message):
    with pytest.raises(ValueError, match=message):
        score_text(learn, text, **options)


def test_warning_is_not_repeated_for_each_chunk(learn, use_small_chunks):
    with pytest.warns(UserWarning, match="far outside") as record:
        score_text(learn, make_table(1500).assign(x=lambda d: d.x * 1e3).to_csv(index=False))
    assert len(record) == 1


class ExtractDigit(TabularProc):
    order = -20

    def encodes(self, to):
        to.items["x"] = to.items["x"].str[1:].astype(float) + to.items["count"] % 2 + ~to.items["flag"]


def test_custom_proc_receives_the_types_of_pandas():
    df = make_table(60).assign(x=["#1", "#2"] * 30, count=np.arange(60), flag=[True, True, False] * 20)
    procs = [ExtractDigit, ft.Categorify, ft.Normalize]
    model = make_learner(make_loaders(df, procs=procs, cat_names="g", cont_names="x"))
    assert_same_predictions(score_text(model, df.to_csv(index=False)), model, df)


def test_ensemble_scores_text_and_zoned_times():
    times = pd.date_range("2024-10-20", periods=400, freq="h", tz="Europe/Vienna")
    df = make_table().assign(
        time=times, note=lambda d: [f"the {g} number {i}" if i % 9 else None for i, g in enumerate(d.g)]
    )
    model = Ensemble([make_learner(make_loaders(rows)) for rows in (df[df.g != "ant"], df[100:])])
    assert_same_predictions(score_text(model, df.to_csv(index=False, na_rep="NA")), model, df)
