"""Forests as tensors: they match scikit-learn's, and export like networks."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from helpers import CROSS_DEVICE_TOLERANCE, make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression
from test_workflows import run_onnx

import fasttab.all as ft
from fasttab.ensemble.averaging import Ensemble
from fasttab.ensemble.estimator_member import fit_estimator
from fasttab.ensemble.forest_member import fit_forest
from fasttab.serialization.containers import make_header, read_header, read_safetensors
from fasttab.targets.counts import CountBlock
from fasttab.targets.survival import SurvivalBlock


def test_forest_matches_scikit_learn_with_weights_and_missing_labels():
    df = make_table().drop(columns="g").assign(y=lambda d: (d.x * d.z).mask(d.index % 5 == 0), w=lambda d: d.index % 3)
    member = fit_forest(make_loaders(df, weight_name="w", valid_pct=0), seed=3, tree_count=8)
    mask, x = df.y.notna() & (df.w > 0), member.encode(df).tensors()[1].numpy()
    reference = ExtraTreesRegressor(8, max_features=0.6, min_samples_leaf=2, max_depth=24, random_state=3)
    expected = reference.fit(x[mask], df.y[mask].astype("float32"), df.w[mask]).predict(x)
    np.testing.assert_allclose(member.predict_df(df).y, expected, atol=df.y.std() / 100)


def test_ensemble_with_forests_exports_to_every_format():
    df = make_table(600).assign(spread=lambda d: d.y, flag=lambda d: d.x > 0, z=lambda d: d.z.mask(d.z > 2))
    df["tags"] = [["up"] * (x > 0) + ["any"] for x in df.x]
    blocks = {"spread": ft.MixtureBlock(2), "flag": ft.MultiCategoryBlock}
    blocks["label"] = ft.CategoryBlock(["low", "absent", "high"], sort=False)
    names = ["y", "spread", "label", "flag", "tags"]
    loaders = [make_loaders(part, names, y_block=blocks) for part in (df[:250], df[250:500])]
    members = [fit_forest(loaders[0], tree_count=8), make_learner(loaders[1])]
    ensemble, test = Ensemble(members, [1, 1e-3]), df[500:].reset_index(drop=True)
    assert members[0].supported_targets == [True, False, True, True, True]
    predictions = ensemble.predict_df(test)
    assert (predictions.y - test.y).abs().mean() < 0.3 and predictions.label_proba_absent.between(1e-5, 1e-3).all()
    assert min((predictions[n] == test[n]).mean() for n in ("label", "flag")) > 0.9
    assert ((predictions.tags_proba_up > 0.5) == test.flag).mean() > 0.9
    for name in "model.safetensors", "model.pkl":
        ensemble.export(name)
        assert_frame_equal(ft.load_learner(name).predict_df(test), predictions, **CROSS_DEVICE_TOLERANCE)
    assert b"sklearn" not in ensemble.path.joinpath("model.pkl").read_bytes()
    path = ensemble.export_onnx()
    for rows in test, test[:1]:
        expected = ensemble.predict_df(rows).drop(columns="tags")
        assert_frame_equal(run_onnx(path, rows), expected, check_dtype=False, atol=1e-4)


@pytest.mark.parametrize("column", ["g", "x"])
def test_forest_with_one_kind_of_column_exports(column):
    df = make_table(100)[[column, "y"]]
    member = fit_forest(make_loaders(df), tree_count=2)
    member.export("model.safetensors")
    assert_frame_equal(ft.load_learner("model.safetensors").predict_df(df), member.predict_df(df))
    assert_frame_equal(run_onnx(member.export_onnx(), df), member.predict_df(df), check_dtype=False, atol=1e-4)


def test_forest_stores_no_exact_label_or_feature():
    df = pd.concat([make_table(50)] * 4, ignore_index=True)  # Each leaf has the copies of one row
    member = fit_forest(make_loaders(df, valid_pct=0), tree_count=4)
    (forest,) = member.models
    leaf_values = forest.scaling[0] + forest.scaling[1] * forest.leaf_steps
    assert not torch.isin(leaf_values, torch.tensor(df.y.to_numpy()).float()).any()
    assert not torch.isin(forest.thresholds, member.encode(df).tensors()[1]).any()


@pytest.mark.parametrize("name", ["0.right_children", "0.feature_indices", "0.roots", "0.leaf_steps", "levels"])
def test_invalid_forest_is_rejected_when_loading(name):
    fit_forest(make_loaders(), tree_count=2).export("model.safetensors")
    header, tensors = read_safetensors("model.safetensors")
    description = read_header(header, tensors)
    tensor = tensors[f"0.{name}"]
    tensors[f"0.{name}"] = tensor[1:].clone() if name == "0.leaf_steps" else tensor + 10**6
    safetensors.torch.save_file(tensors, "model.safetensors", make_header(description, tensors))
    with pytest.raises(ValueError, match="damaged"):
        ft.load_learner("model.safetensors")


def test_forest_follows_a_trend_beyond_its_training_rows():
    noise = np.random.default_rng(0).normal(size=420)
    df = pd.DataFrame({"day": pd.date_range("2023", periods=420), "y": 100 + np.arange(420) + noise})
    member = fit_forest(ft.TabularDataLoaders.from_df(df[:400], y_names="y", time_name="day", valid_pct=0))
    assert member.predict_df(df[-1:]).y.item() > df.y[:400].max() + 5


def test_members_train_on_the_scale_of_the_target_transform():
    df = make_table().drop(columns="z").assign(y=lambda d: np.expm1(4 + d.x))
    dls = make_loaders(df)
    targets = dls.encoder.targets.apply_transforms("log1p")
    members = [fit_estimator(LinearRegression(), dls, targets), fit_forest(dls, targets)]
    linear, forest = (np.log1p(member.predict_df(df).y) for member in members)
    np.testing.assert_allclose(linear, 4 + df.x, atol=1e-3)
    Ensemble(members, [1, 3]).export("model.pkl")
    np.testing.assert_allclose(np.log1p(ft.load_learner("model.pkl").predict_df(df).y), (linear + 3 * forest) / 4, 1e-4)


def test_members_predict_counts_in_proportion_to_the_exposure():
    rng = np.random.default_rng(0)
    df = make_table()[["g"]].assign(years=rng.uniform(0.1, 5, 400), w=rng.integers(1, 3, 400))
    df["y"] = rng.poisson(df.years * df.g.map({"ant": 0, "bee": 1, "cow": 4}).astype(float))
    df = df.assign(grade=pd.Categorical(df.g, ordered=True), time=df.years, event=df.w - 1)
    blocks = {"y": CountBlock("years"), "time": SurvivalBlock("event")}
    dls = make_loaders(df, ["y", "grade", "time"], y_block=blocks, cont_names=[], cat_names="g", weight_name="w")
    totals = df[["y", "years"]].mul(df.w, axis=0).groupby(df.g).transform("sum")
    forest = fit_forest(dls, tree_count=2)
    assert forest.supported_targets == [True, True, False]
    for member in forest, fit_estimator(LinearRegression(), dls):
        means = member.infer(member.encode(df).tensors())[:, 0].numpy()
        np.testing.assert_allclose(means / df.years, totals.y / totals.years, atol=0.02)
        assert means.min() > 0
    ensemble = Ensemble([forest, make_learner(dls)], [1, 1e-3])
    predictions = ensemble.predict_df(df)
    assert (predictions.grade == df.grade).all()
    expected = predictions.drop(columns="grade")
    assert_frame_equal(run_onnx(ensemble.export_onnx(), df)[list(expected)], expected, check_dtype=False, atol=1e-4)
    assert np.isfinite(ensemble.feature_importance(df)).all(axis=None) and len(ensemble.plot_predictions(rows=df)) == 2
    other_dls = make_loaders(
        df.assign(time=2 * df.time), ["y", "grade", "time"], y_block=blocks, cont_names=[], cat_names="g"
    )
    with pytest.raises(ValueError, match="same targets"):
        Ensemble([forest, make_learner(other_dls)])
