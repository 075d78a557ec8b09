"""Parquet sources lose no file, partition value or timestamp, and predictions are written in the requested format."""

import datetime as dt
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal

from fasttab.all import TabularDataLoaders, load_learner
from fasttab.data.parquet import ParquetRows


def write_columns(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def read_columns(source, requested_names=()):
    return pa.concat_tables(ParquetRows(source, requested_names).iter_chunks()).to_pydict()


def test_directory_gives_each_parquet_file_once():
    names = ["rows/a.parquet.gzip", "rows/b/000000_0", "rows/c.snappy", "rows/d.PARQUET", "elsewhere/e.parquet"]
    for i, name in enumerate([*names, "rows/_temporary/f.parquet", "rows/.g.parquet"]):
        write_columns(name, x=[i])
    for name in ("LICENSE", "a.parquet.crc"):
        Path("rows", name).write_text("text")
    for link, target in {"linked": "elsewhere", "latest": "rows/b", "b/cycle": "rows"}.items():
        Path("rows", link).symlink_to(Path(target).resolve())
    for source in ("rows", Path("rows").resolve().as_uri()):
        assert read_columns(source) == {"x": [0, 1, 2, 3, 4]}


def test_delta_table_is_rejected():
    write_columns("rows/a.parquet", x=[1])
    Path("rows/_delta_log").mkdir()
    with pytest.raises(ValueError, match="deleted rows"):
        ParquetRows("rows")


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["01234", "90210"], ["01234", "90210"]),
        (["3000000000", "__HIVE_DEFAULT_PARTITION__"], [3_000_000_000, None]),
        (["1", "a%2Fb%20c"], ["1", "a/b c"]),
    ],
)
def test_partition_values_are_exact(directories, expected):
    paths = [Path(f"run=1/_key={name}/rows.parquet") for name in directories]
    for path in paths:
        write_columns(path, x=[0])
    for source in ("run=1", paths, [path.parent for path in paths]):
        assert read_columns(source) == {"_key": expected, "x": [0, 0]}


def test_one_partition_supplies_its_value_for_validation_and_prediction():
    df = make_table(90).drop(columns="label")
    df.to_parquet("rows", partition_cols=["g"])
    dls = TabularDataLoaders.from_parquet(["rows/g=ant", "rows/g=bee"], valid="rows/g=cow", y_names="y")
    learn = make_learner(dls)
    predictions = pd.read_parquet(learn.predict_parquet("rows/g=bee", "out.parquet"))
    assert list(dls.cat_names) == ["g"]
    assert_frame_equal(predictions, learn.predict_df(df[df.g == "bee"]).reset_index(drop=True))


def test_partitions_that_are_also_stored_in_the_files():
    pl.from_pandas(make_table(90)).write_parquet("rows", partition_by="g")
    assert read_columns("rows")["g"] == sorted(make_table(90).g)


def test_pandas_index_is_read_only_if_it_is_named():
    make_table(90).drop(columns="label").set_index("z").to_parquet("rows.parquet")
    dls = TabularDataLoaders.from_parquet("rows.parquet", y_names="y")
    assert list(dls.cont_names) == ["x"]
    assert "z" in pd.read_parquet(make_learner(dls).predict_parquet("rows.parquet", "out.parquet", keep="z"))
    assert list(TabularDataLoaders.from_parquet("rows.parquet", y_names="y", cont_names="z").cont_names) == ["z"]


def test_int96_timestamp_keeps_the_year_9999():
    times = [dt.datetime(2020, 1, 1), dt.datetime(9999, 12, 31)]
    pq.write_table(pa.table({"t": times}), "rows.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_columns("rows.parquet") == {"t": times}


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="pyarrow cannot write string views")
def test_string_views_can_be_sampled():
    df = make_table(300)
    write_columns("rows.parquet", g=pa.array(df.g.tolist(), pa.string_view()), y=df.y)
    assert len(TabularDataLoaders.from_parquet("rows.parquet", y_names="y", sample_size=50).classes["g"]) == 4


def test_column_type_represents_the_values_of_every_file():
    levels = [f"level{i}" for i in range(300)]
    write_columns("rows/0.parquet", t=[dt.date(2020, 1, 1)], c=pd.Categorical(["a"]), n=pa.array([-1], pa.int8()))
    write_columns(
        "rows/1.parquet", t=[dt.datetime(2020, 1, 2, 13)] * 300, c=pd.Categorical(levels), n=[2**60 + 1] * 300
    )
    columns = read_columns("rows")
    assert (columns["t"][1].hour, columns["c"], columns["n"][:2]) == (13, ["a", *levels], [-1, 2**60 + 1])
    write_columns("rows/2.parquet", t=[None], c=["b"], n=[0.5])
    with pytest.raises(ValueError, match="'n' has type int64 in .*1.parquet"):
        read_columns("rows")


def test_file_modified_between_passes_is_rejected():
    write_columns("rows.parquet", x=[1, 2])
    rows = ParquetRows("rows.parquet")
    write_columns("rows.parquet", x=[1, 2, 3])
    with pytest.raises(ValueError, match="rows.parquet was modified"):
        list(rows.iter_chunks())


def test_word_outside_the_sample_is_a_missing_value():
    df = make_table(3000).drop(columns="label").assign(x=lambda d: d.x.map("${:.2f}".format).mask(d.index == 77, "tbd"))
    df.to_parquet("rows.parquet")
    dls = TabularDataLoaders.from_parquet("rows.parquet", y_names="y", valid_pct=0, sample_size=100)
    assert list(dls.cat_names) == ["g", "x_na"]


@pytest.mark.parametrize("name", ["out.csv", "out.TSV", "out.csv.gz"])
def test_text_destination_round_trips(name):
    ids = ["007", 'a "b", c\td\ne', "-1+2", "Köln"] * 10
    df = make_table(40).assign(tags=lambda d: [["up", "é"] * (x > 0) for x in d.x], band=lambda d: pd.cut(d.x, 2))
    learn = make_learner(make_loaders(df, ["y", "label", "tags", "band"]))
    df.drop(columns="band").assign(id=ids).to_parquet("rows.parquet")
    learn.predict_parquet("rows.parquet", name, keep="id")
    actual = pd.read_csv(name, sep="\t" if "TSV" in name else ",", converters={"id": str, "tags": json.loads})
    expected = learn.predict_df(df).astype({"band": str})
    assert list(actual.pop("id")) == ids
    assert_frame_equal(actual, expected, check_dtype=False, atol=1e-5)


def test_loaded_ensemble_writes_to_a_uri_and_rejects_other_formats():
    df = make_table(60)
    df.to_parquet("rows.parquet")
    make_learner(make_loaders(df)).cross_validate(2, fit=lambda fold: fold.fit(1)).export("folds.safetensors")
    ensemble = load_learner("folds.safetensors")
    ensemble.predict_parquet("rows.parquet", Path("out.parquet").resolve().as_uri())
    np.testing.assert_allclose(pd.read_parquet("out.parquet").y, ensemble.predict_df(df).y)
    with pytest.raises(ValueError, match="out.xlsx.*suffix"):
        ensemble.predict_parquet("rows.parquet", "out.xlsx")
