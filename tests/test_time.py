"""`time_name` and `group_name` govern every split, and forecasts use only earlier rows."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_learner
from pandas.testing import assert_frame_equal

import fasttab.all as ft
from fasttab.columns.lazy_table import LazyColumnTable
from fasttab.preprocessing.forecasts import EncodeTime


def make_sales(shop_count=8, month_count=120):
    """Each shop has its own level and trend, and all share a season. The rows are shuffled."""
    rng = np.random.default_rng(0)
    months, shops = (a.ravel() for a in np.indices((month_count, shop_count)))
    levels, slopes = rng.normal(100, 30, shop_count), rng.uniform(-0.5, 1, shop_count)
    y = levels[shops] + slopes[shops] * months + 5 * np.sin(months * np.pi / 6) + rng.normal(size=len(months))
    dates = pd.date_range("2010", periods=month_count, freq="MS")[months]
    df = pd.DataFrame({"date": dates, "shop": [f"s{i}" for i in shops], "x": rng.normal(size=len(y)), "y": y})
    return df.assign(y=df.y + 2 * df.x).sample(frac=1, random_state=0)


def create_loaders(df, **options):
    return ft.TabularDataLoaders.from_df(df, **{"y_names": "y", "time_name": "date", **options})


def split_future(df):
    return df[df.date < "2019"], df[df.date >= "2019"]


def compute_rmse(learn, df):
    return ((learn.predict_df(df).y - df.y) ** 2).mean() ** 0.5


def compute_forecasts(past, future):
    """The smoothing forecast of `y`, without a network."""
    proc = create_loaders(past, valid_pct=0).encoder.find_proc(EncodeTime)
    return proc.compute_features(LazyColumnTable(future))[:, 0] / proc.label_projection.item() + proc.label_means.item()


def get_rows(dl):
    return dl.in_memory().unprocessed()[0]


@pytest.mark.parametrize("arch", ["mlp", "pack"])
def test_forecast_continues_each_series(arch):
    past, future = split_future(make_sales())
    learn = make_learner(create_loaders(past), arch=arch)
    learn.fit_auto(20)
    last_values = past.sort_values("date").groupby("shop").y.last()
    assert compute_rmse(learn, future) < (future.y - future.shop.map(last_values)).std() / 2
    assert (learn.predict_df(future.assign(x=future.x + 1)).y - learn.predict_df(future).y).mean() > 1
    assert compute_rmse(learn, past[past.date > "2012"]) < 2
    learn.export("model.safetensors")
    loaded = ft.load_learner("model.safetensors")
    assert_frame_equal(loaded.predict_df(future), learn.predict_df(future), atol=1e-3)
    assert loaded.predict_df(future.iloc[0].to_dict()).y[0] == pytest.approx(
        learn.predict_df(future).y.iloc[0], abs=1e-3
    )
    assert np.isfinite(loaded.predict_df(future.assign(shop="new")).y).all()
    assert set(learn.feature_importance().index) == {"date", "shop", "x"}


@pytest.mark.parametrize("arch", ["mlp", "pack"])
def test_refit_uses_the_latest_rows_but_scores_stay_held_out(arch):
    df = make_sales()
    past, future = split_future(df.assign(y=df.y + 40 * (df.date >= "2017-06")))  # Only validation rows have the step
    dls = create_loaders(past)
    learn, held_out = make_learner(dls, arch=arch), make_learner(dls, arch=arch)
    learn.fit_auto(8)
    held_out.fit_auto(8, refit=False)
    assert compute_rmse(learn, future) < 12 and compute_rmse(held_out, future) > 30
    assert learn.validate()[1] == learn.validate(dl=dls.valid)[1] == pytest.approx(held_out.validate()[1], rel=1e-3)
    assert learn.plot_predictions()[1].get_title() == held_out.plot_predictions()[1].get_title()
    for loaders in dls, learn.dls:
        predictions = learn.get_preds(dl=loaders.test_dl(future))[0][:, 0]
        np.testing.assert_allclose(predictions, learn.predict_df(future).y, rtol=1e-4)
    with pytest.warns(UserWarning, match="training scores"):
        learn.fit(1)


def test_features_depend_only_on_earlier_labels():
    df = make_sales()
    is_late = df.date >= "2016"
    swapped = df.y.copy()
    last_rows = df.index[df.date == df.date.max()]
    swapped[last_rows] = swapped[last_rows[::-1]].to_numpy()  # Leaves the labels' mean and deviation unchanged
    before, after = (create_loaders(frame, valid_pct=0).train_ds.tensors()[1] for frame in (df, df.assign(y=swapped)))
    assert before[is_late.tolist()].std(0).min() > 0
    np.testing.assert_allclose(before, after, atol=1e-4)


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d,
        lambda d: d.dt.strftime("%d %b %Y"),
        lambda d: d.dt.year * 12 + d.dt.month,
        lambda d: d.dt.strftime("%Y-%m"),
        lambda d: d.dt.to_period("M"),
    ],
)
def test_validation_rows_are_the_latest(convert):
    df = make_sales(7, 43).assign(time=lambda d: convert(d.date))
    dls = create_loaders(df.drop(columns="date"), time_name="time")
    for loaders in dls, dls.with_rows(df):
        train, valid = (df.date[get_rows(dl).index] for dl in loaders)
        assert train.max() < valid.min() and 0.2 <= len(valid) / len(df) < 0.25


def test_folds_and_holdouts_train_on_the_past():
    df, bounds = make_sales(3, 60), []

    class RecordBounds(ft.Callback):
        def before_fit(self):
            if self.dls.valid.n:
                bounds.append([get_rows(dl).date.agg(name) for dl in self.dls for name in ("min", "max")])

    learn = make_learner(create_loaders(df, valid_pct=0))
    learn.fit_auto(1, cbs=RecordBounds())
    cv = learn.cross_validate(3, lambda fold: fold.fit_auto(1, cbs=RecordBounds()))
    assert len(bounds) == 4 and all(train_end < valid_start for _, train_end, valid_start, _ in bounds)
    assert [valid_end.strftime("%Y-%m") for *_, valid_end in bounds] == ["2014-12", "2011-03", "2012-06", "2013-09"]
    assert cv.oof.y.notna().equals(df.date > "2011-03-01")


def test_noisy_series_share_a_trend_and_a_season():
    rng = np.random.default_rng(0)
    months, shops = (a.ravel() for a in np.indices((72, 40)))
    expected = shops + 0.1 * months + np.sin(months * np.pi / 6)
    df = pd.DataFrame({"date": pd.date_range("2014", periods=72, freq="MS")[months], "shop": shops.astype(str)})
    df["y"] = (expected + 2 * rng.normal(size=len(df))) * (shops > 0)  # Shop 0 is closed
    past, future = split_future(df[months >= shops % 20])
    errors = compute_forecasts(past, future) - (expected * (shops > 0))[future.index]
    assert np.sqrt(np.mean(errors**2)) < 0.8 and np.abs(errors[future.shop == "0"]).max() < 0.05
    unknown = compute_forecasts(past, future.assign(shop="99"))
    assert np.corrcoef(unknown, (expected - shops)[future.index])[0, 1] > 0.8


def test_two_years_give_a_monthly_season():
    past, future = split_future(make_sales().query("date >= '2017'").assign(y=lambda d: d.y - 2 * d.x))
    assert np.sqrt(np.mean((compute_forecasts(past, future) - future.y) ** 2)) < 3  # The season's deviation is 3.5


@pytest.mark.parametrize("dtype", [str, object, float], ids=["str", "object", "float"])
def test_a_shop_number_identifies_a_series(dtype):
    df = make_sales(25, 24).assign(shop=lambda d: d.shop.str[1:].astype(int))
    df = df.assign(y=df.y + 200 * df.shop, shop=df.shop.astype(dtype).mask(df.index == 3))
    assert list(create_loaders(df).encoder.find_proc(EncodeTime).levels) == ["shop"]


def test_a_placeholder_date_leaves_the_weekday_season():
    dates = pd.date_range("2018-09", periods=150)
    df = pd.DataFrame({"date": dates, "y": 10 * (dates.dayofweek > 4) + np.random.default_rng(0).normal(size=150)})
    past, future = split_future(df.assign(date=df.date.mask(df.index == 0, pd.Timestamp("1900"))))
    assert np.sqrt(np.mean((compute_forecasts(past, future) - future.y) ** 2)) < 1.5


def test_class_target_gets_its_recent_rate():
    rng = np.random.default_rng(0)
    days, shops = (a.ravel() for a in np.indices((300, 10)))
    rates = 0.5 + 0.45 * np.sign(np.sin(days / 60 + 2 * shops))
    df = pd.DataFrame({"day": days, "shop": shops, "y": np.where(rng.random(3000) < rates, "yes", "no")})
    learn = make_learner(create_loaders(df[days < 290], time_name="day"))
    learn.fit_auto(6)
    assert (learn.predict_df(df[days >= 290]).y == df.y[days >= 290]).mean() > 0.75


def test_groups_stay_together_and_are_no_feature():
    df, seen = make_sales(20, 10).drop(columns="date"), []
    dls = ft.TabularDataLoaders.from_df(df, y_names="y", group_name="shop")
    assert dls.encoder.inputs == ["x"]

    def record_shops(learn):
        seen.append([set(get_rows(dl).shop) for dl in learn.dls])

    class RecordShops(ft.Callback):
        def before_fit(self):
            record_shops(self.learn)

    learn = make_learner(dls)
    record_shops(learn)
    record_shops(make_learner(dls.with_rows(df)))
    make_learner(dls.with_rows(df, valid_pct=0)).fit_auto(1, cbs=RecordShops())
    learn.cross_validate(2, record_shops)
    assert all(train and valid and not train & valid for train, valid in seen)
    assert not set.union(*seen[-1]) & set.union(*seen[-2])
    assert "shop" in ft.TabularDataLoaders.from_df(df, y_names="y", cat_names="shop", group_name="shop").cat_names


@pytest.mark.parametrize("sample_size", [None, 500])
def test_a_stream_follows_both_names(sample_size):
    df = make_sales(30, 60).reset_index(drop=True).assign(y=lambda d: d.index + 0.5)
    df.to_parquet("sales.parquet", row_group_size=300)

    def read_sets(**options):
        dls = ft.TabularDataLoaders.from_parquet("sales.parquet", y_names="y", sample_size=sample_size, **options)
        return [df.iloc[np.concatenate([batch[2].cpu()[:, 0] for batch in dl]).astype(int)] for dl in dls]

    train, valid = read_sets(time_name="date")
    assert train.date.max() < valid.date.min() and 0.15 < len(valid) / len(df) < 0.3
    train, valid = read_sets(group_name="shop")
    assert len(valid) and not set(train.shop) & set(valid.shop) and len(train) + len(valid) == len(df)
    df[df.date.dt.year * 12 + df.date.dt.month < 2012 * 12 + df.shop.str[1:].astype(int)].to_parquet("sales.parquet")
    train, valid = read_sets(time_name="date", group_name="shop")
    assert set(valid.shop) == {f"s{i}" for i in range(24, 30)} and not set(train.shop) & set(valid.shop)


def test_errors_name_the_column():
    df = make_sales(2, 30)
    with pytest.raises(ValueError, match="'date' is missing in 2 rows"):
        create_loaders(df.assign(date=df.date.mask(df.date == df.date.min())))
    with pytest.raises(ValueError, match="daet"):
        create_loaders(df, time_name="daet")
    with pytest.raises(ValueError, match="'shop'"):
        create_loaders(df, time_name="shop")
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match="'date'"):
        make_learner(create_loaders(df)).export_onnx()


def test_constant_target_beside_a_forecast():
    past, future = split_future(make_sales(3).assign(constant=7.0))
    learn = make_learner(create_loaders(past, y_names=["y", "constant"], y_block=ft.RegressionBlock()), 3)
    assert compute_rmse(learn, future) < 6 and learn.predict_df(future).constant.to_numpy() == pytest.approx(7)


def test_forecast_is_the_offset_within_a_target_range():
    past, future = split_future(make_sales())
    learn = make_learner(create_loaders(past), target_range=(-100, 400))
    learn.fit_auto(2)
    assert compute_rmse(learn, future) < 4


def test_checkpoint_of_a_refit_reports_its_validation_rows(recwarn):
    learn = make_learner(create_loaders(df := make_sales(3)))
    learn.fit_auto(1)
    learn.lr_find(num_it=30, show_plot=False, suggest_funcs=None)
    assert not [w for w in recwarn if "training scores" in str(w.message)]
    learn.save("refitted")
    with pytest.warns(UserWarning, match="are validation rows"):
        make_learner(create_loaders(df)).load("refitted")
