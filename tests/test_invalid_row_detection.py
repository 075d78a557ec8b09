"""Valid rows and labels are distinguished from totals, headers, sentinels and copies that resemble them."""

import io

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from fasttab.all import TabularDataLoaders
from fasttab.columns.csv_reader import read_csv

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"name": RNG.choice(["a", "b"], 60), "x": RNG.integers(1, 50, 60), "y": RNG.integers(4, 40, 60) / 4}
)


def encode_labels(y):
    df = pd.DataFrame({"x": np.arange(len(y)) % 7, "y": y})
    return TabularDataLoaders.from_df(df, y_names="y", valid_pct=0).train_ds.tensors()[2][:, 0].numpy()


def replace_row(index, **cells):
    return FRAME.assign(**{name: FRAME[name].mask(FRAME.index == index, cell) for name, cell in cells.items()})


def read_frame(df):
    return read_csv(io.StringIO(df.to_csv(index=False)), ["y"])


AMOUNTS = {
    "claims": np.r_[RNG.gamma(2, 500, 2000), 250_000, 1e6],
    "zero-inflated": np.r_[np.zeros(1900), RNG.uniform(100, 900, 100), 50_000],
    "prices": np.r_[RNG.choice([4.99, 9.99, 19.99, 29.99], 500), [999.99] * 20],
    "integer prices": np.r_[RNG.choice([9.0, 19, 29, 49, 99], 500), [999] * 50],
}


@pytest.mark.parametrize("name", AMOUNTS)
def test_large_amounts_are_retained(name):
    with pytest.warns(UserWarning, match="dominate the loss"):
        np.testing.assert_allclose(encode_labels(AMOUNTS[name]), AMOUNTS[name], rtol=1e-6)


@pytest.mark.parametrize(
    ("sentinel", "high"),
    [(-999, 900), (-9999, 1e6), (-32768, 200), (65535, 200), (1e20, 200), (float(np.float32(-999.9)), 200)],
)
def test_sentinel_is_a_missing_label(sentinel, high):
    y = np.r_[np.linspace(100, high, 300), [sentinel] * 20]
    with pytest.warns(UserWarning, match="treated as missing"):
        np.testing.assert_array_equal(np.isnan(encode_labels(y)), y == sentinel)


TABLES = {
    "company": replace_row(59, name="Total Energies", y=500),
    "film": replace_row(0, name="Mean Girls", y=130),
    "rating": replace_row(59, name="Average", x=900),
    "first name": replace_row(59, name="Max", x=49),
    "checkboxes": FRAME[["x", "y"]].assign(**{name: RNG.choice([name, None], 60) for name in ("wifi", "pool")}),
    "levels named as columns": pd.DataFrame({name: RNG.choice([name, "n"], 60) for name in "xy"}),
    "signs": pd.DataFrame({name: RNG.choice(["+", "-"], 60) for name in "xy"}),
    "doubling series": pd.DataFrame({"dose": 2 ** np.arange(14), "y": 3 * 2 ** np.arange(14)}),
}


@pytest.mark.parametrize("name", TABLES)
def test_valid_rows_are_retained(name):
    assert_frame_equal(read_frame(TABLES[name]), pd.read_csv(io.StringIO(TABLES[name].to_csv(index=False))))


def test_total_of_a_filtered_table_is_removed():
    assert_frame_equal(read_frame(replace_row(59, name="Total", y=5000)), read_frame(FRAME[:59]))


def test_na_among_upper_case_words_is_a_missing_label():
    with pytest.warns(UserWarning, match="'y' has 'NA'"):
        assert read_frame(FRAME.assign(y=["LOW", "HIGH", "NA"] * 20)).y.isna().sum() == 20


@pytest.mark.parametrize("sentinel", [-999, 999_999])
def test_sentinel_in_a_few_new_rows_is_a_missing_label(sentinel):
    dls = TabularDataLoaders.from_df(FRAME.assign(y=100 * FRAME.y), y_names="y")
    with pytest.warns(UserWarning, match="treated as missing"):
        y = dls.test_dl(FRAME[:3].assign(y=[200, sentinel, 300]), with_labels=True).dataset.tensors()[2]
    assert y.isnan()[:, 0].tolist() == [False, True, False]


@pytest.mark.parametrize("labels", [["Min", "Max"], ["Count"], ["Sum", "Median", "Mean"]], ids=str)
def test_statistics_below_the_table_are_removed(labels):
    footer = FRAME[["x", "y"]].agg([label.lower() for label in labels]).assign(name=labels)
    assert_frame_equal(read_frame(pd.concat([FRAME, footer])), read_frame(FRAME), check_dtype=False)


@pytest.mark.parametrize("header", ["name, x, y", "NAME,X,Y", "\ufeffname,x,y"])
def test_repeated_header_with_another_spelling_is_removed(header):
    text = FRAME.to_csv(index=False)
    df = read_csv(io.StringIO(text + text.replace("name,x,y", header)), ["y"])
    assert_frame_equal(df, read_frame(pd.concat([FRAME] * 2)))


@pytest.mark.parametrize(("row_count", "column_count", "copy_count"), [(300, 1, 3), (40, 2, 10)])
def test_copies_in_a_narrow_table_stay_in_one_set(row_count, column_count, copy_count):
    rng = np.random.default_rng(0)
    df = pd.DataFrame(rng.normal(size=(row_count, column_count))).assign(y=rng.random(row_count) < 0.5)
    dls = TabularDataLoaders.from_df(pd.concat([df] * copy_count), y_names="y")
    assert dls.valid.n and not set(dls.train.items.index) & set(dls.valid.items.index)


@pytest.mark.parametrize("link_name", ["b.parquet", "year=2024"])
def test_broken_link_in_a_parquet_directory_is_an_error(link_name, tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    (tmp_path / link_name).symlink_to(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=link_name):
        TabularDataLoaders.from_parquet(tmp_path, y_names="y")
