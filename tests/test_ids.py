"""Integer codes are recognised, and ids get cross-fitted statistics."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_learner, make_loaders
from pandas.testing import assert_frame_equal

import fasttab.all as ft


def make_visits(row_count=4000, seed=0):
    """`y` is the sum of an effect of `user` and one of each pair of `shop` and `item`. `age` is a quantity."""
    effect_rng, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    user, age = rng.integers(400, size=row_count), rng.integers(18, 90, row_count)
    shop = rng.integers(60, size=row_count)
    item = (shop + rng.integers(6, size=row_count) * 11) % 70
    y = effect_rng.normal(size=400)[user] + effect_rng.normal(size=(60, 70))[shop, item] + age / 30
    return pd.DataFrame(
        {"user": 7 * user + 1000, "shop": [f"s{i}" for i in shop], "item": [f"i{i}" for i in item], "age": age, "y": y}
    )


def get_ids(dls):
    return dls.encoder.find_proc(ft.EncodeIds)


def test_codes_and_pairs_are_found():
    learn = make_learner(make_loaders(make_visits()), 3, 1e-2)
    assert "user" in learn.dls.cat_names and "age" in learn.dls.cont_names
    assert {"shop", "item"} in map(set, get_ids(learn.dls).combinations)
    assert learn.validate()[1] < 0.75  # The pair effect alone has a deviation of 1
    assert set(learn.feature_importance().index) == {"user", "shop", "item", "age"}


@pytest.mark.parametrize("dtype", [int, str, object], ids=["int", "str", "object"])
@pytest.mark.parametrize("level_count", [30, 200])
def test_codes_are_found_in_any_dtype(level_count, dtype):
    rng = np.random.default_rng(0)
    codes, ages = rng.integers(level_count, size=(2, 2000))
    y = rng.normal(size=level_count)[codes] + 4 * (ages / level_count) ** 3 + rng.normal(size=2000)
    dls = make_loaders(pd.DataFrame({"shop": codes, "age": ages}).astype(dtype).assign(y=y))
    assert list(dls.cat_names) == ["shop"] and "age" in dls.cont_names


def test_a_recurring_quantity_with_a_trend_stays_continuous():
    rng = np.random.default_rng(0)
    balances = rng.integers(1500, size=6000)
    y = rng.normal(size=1500)[balances] + balances / 1200 + rng.normal(size=6000)
    assert "balance" in make_loaders(pd.DataFrame({"balance": balances, "y": y})).cont_names


def test_statistics_of_a_count_follow_its_rate():
    rng = np.random.default_rng(0)
    fleets = rng.integers(80, size=2400)
    rates, years = rng.uniform(2, 6, 80)[fleets], rng.uniform(1, 10, 80)[fleets]
    df = pd.DataFrame({"fleet_id": fleets, "years": years, "y": rng.poisson(rates * years)})
    dls = make_loaders(df, y_block=ft.CountBlock("years"), valid_pct=0)
    means = dls.train_ds.tensors()[1][:, dls.encoder.cont_names.index("fleet_id_mean0")]
    assert np.corrcoef(means, rates)[0, 1] > 0.95


def test_explicit_arguments_disable_ids():
    df = make_visits(2000)
    assert "user" in make_loaders(df, cat_names=["shop"], cont_names=["user", "age"]).cont_names
    assert list(make_loaders(df, procs=[ft.Categorify, ft.Normalize]).cont_names) == ["user", "age"]


@pytest.mark.parametrize("name", ["store_id", "storeId", "zip"])
def test_a_name_marks_a_code(name):
    df = make_visits(300)[["age", "y"]].assign(**{name: np.arange(300) % 7})
    assert list(make_loaders(df).cat_names) == [name]


@pytest.mark.parametrize("function", [np.sqrt, lambda x: np.sin(x / 9), lambda x: x > 80, lambda x: 0 * x])
def test_a_quantity_stays_continuous(function):
    rng = np.random.default_rng(0)
    x = rng.poisson(rng.uniform(0, 150, 5000))
    assert not make_loaders(pd.DataFrame({"x": x, "y": function(x) + 0.1 * rng.normal(size=5000)})).cat_names


TARGETS = {
    "regression": lambda y: (y, None),
    "mixture": lambda y: (y, ft.MixtureBlock(2)),
    "binary": lambda y: (y > y.median(), None),
    "many classes": lambda y: (pd.qcut(y, 12).astype(str), None),
    "labels": lambda y: ([["high"] * (v > 2) + ["low"] * (v < 1) for v in y], None),
    "missing labels": lambda y: (y.mask(y.index % 3 == 0), None),
}


@pytest.mark.parametrize("kind", TARGETS)
def test_a_row_never_sees_its_own_label(kind):
    df = make_visits().astype({"user": str}).assign(user=lambda d: "u" + d.user)
    changed = df.assign(y=df.y.mask(df.index == 1, 3.6 - df.y))
    tables = []
    for frame in df, changed:
        y, block = TARGETS[kind](frame.y)
        tables.append(make_loaders(frame.assign(y=y), y_block=block, valid_pct=0).train_ds)
    name = next(name for name in get_ids(tables[0]).sources if name.startswith("user_mean"))
    before, after = (table.decode().items[name] for table in tables)
    assert before.std() > 0.1
    if kind not in ("binary", "many classes", "labels"):  # Stratified folds depend on the labels
        assert abs(before[1] - after[1]) < 0.04 < (before - after)[df.user == df.user[1]].abs().max()


def test_random_labels_score_at_chance(monkeypatch):
    monkeypatch.setattr("fasttab.preprocessing.ids._MIN_Z_SCORE", -np.inf)  # Use every statistic
    df = make_visits(2000).astype({"user": str}).assign(y=np.random.default_rng(9).normal(size=2000))
    dls = make_loaders(df, cat_names=["user", "shop", "item"])
    assert len(get_ids(dls).combinations) == 6
    for table in dls.train_ds, dls.valid_ds, dls.with_rows(df, valid_pct=0).train_ds:
        assert table.items[list(get_ids(dls).sources)].corrwith(table.items.y).abs().max() < 0.15


def test_zero_weight_labels_are_ignored():
    df = make_visits(2000).assign(w=np.arange(2000) % 4 > 0).astype({"w": float})
    corrupted = df.assign(y=df.y.where(df.w > 0, -df.y))
    tables = [make_loaders(frame, weight_name="w").valid_ds.tensors()[1] for frame in (df, corrupted)]
    assert tables[0].shape[1] > 2 and tables[0].equal(tables[1])


def test_stored_and_onnx_models_match():
    onnxruntime = pytest.importorskip("onnxruntime")
    learn = make_learner(make_loaders(make_visits()), 1)
    rows = make_visits(50, seed=1).drop(columns="y")
    rows.loc[:2, ["user", "shop"]] = [[5, "s1"], [1007, "new"], [5, "new"]]
    expected = learn.predict_df(rows)
    learn.export("model.safetensors")
    assert_frame_equal(ft.load_learner("model.safetensors").predict_df(rows), expected, atol=1e-4)
    assert learn.predict_df(rows.iloc[7].to_dict()).y[0] == pytest.approx(expected.y[7], abs=1e-4)
    feed = {name: rows[name].to_numpy(float if name in ("user", "age") else object) for name in rows}
    actual = onnxruntime.InferenceSession(learn.export_onnx("model.onnx")).run(["y"], feed)[0]
    np.testing.assert_allclose(actual, expected.y, atol=1e-3)
