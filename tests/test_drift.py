"""The schema and the drift report describe the training rows, and contain none of their values."""

import re
from pathlib import Path

import fastai.tabular.all as stock
import numpy as np
import pandas as pd
import pytest
from helpers import make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal

import fasttab
import fasttab.all as ft
from fasttab.ensemble.averaging import Ensemble

FEATURES = ["age", "income", "region", "shop", "day", "review"]


def make_customers(row_count, seed):
    rng = np.random.default_rng(seed)
    words = np.array("the a delivery was late early very good poor price item box never again fine".split())
    columns = {
        "age": rng.integers(18, 65, row_count),
        "income": np.where(rng.random(row_count) < 0.1, np.nan, rng.lognormal(10, 1, row_count)),
        "region": rng.choice(["north", "south", "east", "west"], row_count, p=[0.5, 0.3, 0.15, 0.05]),
        "shop": [f"s{i}" for i in rng.zipf(1.2, row_count)],
        "day": pd.Timestamp("2023") + pd.to_timedelta(rng.integers(0, 365, row_count), "D"),
        "review": [" ".join(rng.choice(words, rng.integers(5, 12))) for _ in range(row_count)],
    }
    return pd.DataFrame({**columns, "y": rng.normal(size=row_count)})


TRAIN, TEST = make_customers(2000, 0), make_customers(2000, 1)


@pytest.fixture(scope="module")
def learn():
    return make_learner(make_loaders(TRAIN, valid_pct=0))


def list_drifted(model, rows):
    return sorted(model.check_drift(rows).query("drifted").index)


def test_schema_matches_pandas(learn):
    schema = learn.get_schema().loc[FEATURES]
    assert list(schema.type) == ["number", "number", "category", "category", "date", "text"]
    assert list(schema.category_count.dropna()) == list(TRAIN[["region", "shop"]].nunique())
    np.testing.assert_allclose(schema.missing_fraction, TRAIN[FEATURES].isna().mean())
    for name in "age", "income", "day":
        low, high = TRAIN[name].min(), TRAIN[name].max()
        margin = (high - low) / 10
        assert low - margin <= schema["min"][name] <= low and high <= schema["max"][name] <= high + margin


@pytest.mark.parametrize("row_count", [1, 5, 30, 2000])
def test_rows_of_the_same_distribution_do_not_drift(learn, row_count):
    batches = [df[i : i + row_count] for df in (TRAIN, TEST) for i in range(0, min(10 * row_count, 2000), row_count)]
    assert [name for rows in batches for name in list_drifted(learn, rows)] == []


CHANGES = {
    "units": ({"income": TEST.income / 1000}, ["income"]),
    "swapped numbers": ({"age": TEST.income, "income": TEST.age}, ["age", "income"]),
    "swapped types": ({"age": TEST.region, "day": TEST.age, "region": TEST.day}, ["age", "day", "region"]),
    "recoded": ({"region": TEST.region.str[0], "shop": "x" + TEST.shop}, ["region", "shop"]),
    "permuted": ({"region": TEST.region.replace({"north": "west", "west": "north"})}, ["region"]),
    "missing": ({"age": TEST.age.mask(TEST.index % 2 == 0), "review": ""}, ["age", "review"]),
    "language": ({"review": TEST.review.str[::-1]}, ["review"]),
    "dates": ({"day": TEST.day + pd.Timedelta(days=900)}, ["day"]),
    "other dtypes": (
        {"age": TEST.age.astype(str), "day": TEST.day.astype(str), "income": TEST.income.astype("f4")},
        [],
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_exactly_the_changed_columns_drift(learn, name):
    columns, expected = CHANGES[name]
    assert list_drifted(learn, TEST.assign(**columns)) == list_drifted(learn, TEST.assign(**columns)[:60]) == expected


def test_report_matches_the_definitions(learn):
    rows = TEST.assign(age=TEST.age + 10, region=TEST.region.replace({"north": "south", "south": "north"}))
    report = learn.check_drift(rows)
    assert list(report) == ["missing_fraction", "unseen_fraction", "out_of_range_fraction", "psi", "drifted"]
    assert report.missing_fraction["income"] == rows.income.isna().mean()
    assert report.unseen_fraction["shop"] == (~rows.shop.isin(TRAIN.shop)).mean()
    assert report.out_of_range_fraction["age"] == (rows.age > 64).mean()
    p, q = (df.region.value_counts(normalize=True) for df in (TRAIN, rows))
    assert report.psi["region"] == pytest.approx(((q - p) * np.log(q / p)).sum() - 3 * 2 / 2000, abs=1e-3)


def test_changed_unit_of_a_sparse_column_drifts():
    train, test = (df[["income", "y"]].assign(income=df.income.where(df.age < 21, 0)) for df in (TRAIN, TEST))
    model = make_learner(make_loaders(train))
    assert list_drifted(model, test) == [] and list_drifted(model, test / 3) == ["income"]


def test_later_times_and_new_groups_are_expected():
    options = {"cat_names": "region", "cont_names": ["age", "day"], "valid_pct": 0}
    model = make_learner(make_loaders(TRAIN, time_name="day", **options))
    assert list_drifted(model, TEST.assign(day=pd.Timestamp("2024-02-01"))) == []
    assert list_drifted(model, TEST.assign(day=pd.Timestamp("1970"))) == ["day"]
    assert (
        list_drifted(make_learner(make_loaders(TRAIN, group_name="region", **options)), TEST.assign(region="x")) == []
    )


class StripPrefix(stock.TabularProc):
    order = 0

    def encodes(self, to):
        to.items["shop"] = to.items["shop"].str[1:]


def create_loaders(source):
    names = {"cat_names": ["region", "shop"], "cont_names": ["age", "income"], "y_names": "y"}
    if source == "csv":
        TRAIN.to_csv("rows.csv", index=False, sep=";", decimal=",")
        return ft.TabularDataLoaders.from_csv("rows.csv", **names)
    if source == "parquet":
        TRAIN.to_parquet("rows.parquet")
        return ft.TabularDataLoaders.from_parquet("rows.parquet", sample_size=400, **names)
    procs = [stock.Categorify, stock.FillMissing, stock.Normalize] + [StripPrefix] * source.endswith("custom")
    module = stock if source.startswith("fastai") else ft
    return module.TabularPandas(TRAIN.copy(), procs, **names).dataloaders()


@pytest.mark.parametrize("source", ["csv", "parquet", "table", "fastai", "fastai custom"])
def test_every_kind_of_loaders_has_a_reference(source):
    model = make_learner(create_loaders(source))
    schema = model.get_schema()
    assert sorted(schema.index) == ["age", "income", "region", "shop"]
    assert list(schema.loc["age", ["min", "max"]]) == [18, 64] and 0.05 < schema.missing_fraction["income"] < 0.15
    assert list_drifted(model, TEST) == [] and list_drifted(model, TEST.assign(age=TEST.age * 12)) == ["age"]


@pytest.mark.parametrize("name", ["model.safetensors", "model.pkl"])
def test_stored_reference_is_equal_and_has_no_training_value(learn, name):
    learn.export(name)
    loaded = ft.load_learner(name)
    assert_frame_equal(loaded.get_schema(), learn.get_schema())
    assert_frame_equal(loaded.check_drift(TEST), learn.check_drift(TEST))
    assert repr(loaded) == repr(learn)
    numbers = np.array(re.findall(r"\d+\.\d+", str(loaded.encoder.profiles)), float)
    assert len(numbers) > 30 and not np.isin(numbers, TRAIN.income).any()


def test_ensemble_covers_the_rows_and_columns_of_all_members():
    young, old = TRAIN[TRAIN.age < 40], TRAIN[TRAIN.age >= 40]
    subsets = young[["age", "shop", "y"]], old[["age", "shop", "region", "y"]]
    model = Ensemble([make_learner(make_loaders(df, cat_names=list(df)[1:-1], valid_pct=0)) for df in subsets])
    schema, report = model.get_schema(), model.check_drift(TRAIN)
    assert list(schema.loc["age", ["min", "max"]]) == [18, 64] and schema.category_count["shop"] == TRAIN.shop.nunique()
    assert len(report) == 3 and not report[["unseen_fraction", "out_of_range_fraction"]].any(axis=None)
    assert "2 x mlp" in repr(model)


def test_older_format_reports_that_it_has_no_reference():
    model = ft.load_learner(Path(__file__).parent / "stored" / "v4" / "mlp.safetensors")
    assert "not recorded" in repr(model)
    for call in model.get_schema, lambda: model.check_drift(TEST):
        with pytest.raises(ValueError, match="older format"):
            call()


def test_invalid_rows_are_rejected(learn):
    for rows, message in (TEST[:0], "empty"), (TEST.drop(columns="age"), "no column 'age'"):
        with pytest.raises(ValueError, match=message):
            learn.check_drift(rows)


def test_description_and_plot_show_names_as_text():
    df = make_table().rename(columns={"x": "<i>$x^$"})
    model = make_learner(make_loaders(df))
    model.metadata["scores"] = {"rmse": 4907.2}
    parameter_count = f"{sum(p.numel() for p in model.model.parameters()):,}"
    for text in repr(model), model._repr_html_():
        assert all(part in text for part in ("mlp", "y (", parameter_count, "rmse 4,907", fasttab.__version__))
    assert "&lt;i&gt;" in text and "<i>" not in text
    ax = model.plot_drift(df.assign(z=df.z + 2))
    ax.figure.canvas.draw()
    assert ax.get_yticklabels()[-1].get_text() == "z"
