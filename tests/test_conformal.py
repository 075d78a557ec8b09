"""`predict_df(coverage=)` covers new rows at the requested rate, from rows that the model was not trained on."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_learner, make_loaders

import fasttab.all as ft
from fasttab.data.batch_loader import Batch
from fasttab.inference.conformal import calibrate_target, predict_region
from fasttab.targets.classification import ClassTarget
from fasttab.targets.regression import RegressionTarget

COVERAGES = 0.5, 0.8, 0.9, 0.99


def make_frame(row_count, seed=0):
    """`y` has right-skewed noise, five times as large where `g` is `noisy`; `label` bins `x` plus noise."""
    rng = np.random.default_rng(seed)
    df = pd.DataFrame({"g": rng.choice(["quiet", "noisy"], row_count), "x": rng.normal(size=row_count)})
    noise = np.where(df.g == "noisy", 1, 0.2) * rng.exponential(size=row_count)
    classes = np.digitize(df.x + 0.3 * rng.normal(size=row_count), [-0.5, 0.5])
    return df.assign(y=df.x + noise, label=np.array(["low", "middle", "high"])[classes])


TEST_DF = make_frame(4000, seed=1)


def compute_hits(model, coverage, df=TEST_DF, name="y"):
    pred = model.predict_df(df, coverage=coverage)
    if f"{name}_set" in pred:
        return pd.Series([label in labels for label, labels in zip(df[name], pred[f"{name}_set"])], df.index)
    return df[name].between(pred[f"{name}_lower"], pred[f"{name}_upper"])


def fit_learner(y="y", df=None, epochs=3, y_block=None, procs=None, weight_name=None, **options):
    df = make_frame(4000) if df is None else df
    arguments = {"y_block": y_block, "weight_name": weight_name} | ({"procs": procs} if procs else {})
    return make_learner(make_loaders(df, y, valid_idx=range(len(df) // 2), bs=128, **arguments), epochs, **options)


@pytest.fixture(scope="module")
def learn():
    return fit_learner(["y", "label"], epochs=8)


@pytest.mark.parametrize("coverage", COVERAGES)
def test_intervals_and_sets_have_the_requested_coverage(learn, coverage):
    for name in "y", "label":
        tolerance = 3.5 * (coverage * (1 - coverage) * (1 / 2000 + 1 / 4000)) ** 0.5
        assert compute_hits(learn, coverage, name=name).mean() == pytest.approx(coverage, abs=tolerance)


def test_intervals_are_adaptive_asymmetric_and_nested(learn):
    assert compute_hits(learn, 0.8).groupby(TEST_DF.g).mean().tolist() == pytest.approx([0.8, 0.8], abs=0.06)
    narrow, wide = (learn.predict_df(TEST_DF, coverage=coverage) for coverage in (0.5, 0.99))
    assert list(wide)[:5] == ["y", "y_lower", "y_upper", "label", "label_set"]
    assert (np.diff([wide.y_lower, narrow.y_lower, narrow.y, narrow.y_upper, wide.y_upper], axis=0) >= 0).all()
    assert (wide.y_upper - wide.y).mean() > 1.3 * (wide.y - wide.y_lower).mean()
    pd.testing.assert_frame_equal(wide[list(plain := learn.predict_df(TEST_DF))], plain)
    pd.testing.assert_frame_equal(learn.predict_df(TEST_DF.iloc[0], coverage=0.99), wide[:1], atol=1e-4)
    assert list(learn.predict_df(TEST_DF[:0], coverage=0.9)) == list(wide)


@pytest.mark.parametrize("row_count", [9, 100])
def test_small_calibration_sets_are_unbiased(row_count):
    rng, rates = np.random.default_rng(0), []
    for _ in range(100):
        x, y = torch.tensor(rng.normal(size=(2, row_count + 200, 30)), dtype=torch.float32)
        features, pred, target = Batch((x[:, :0].int(), x)), x[:, :1], RegressionTarget("y", low=-9.0)
        y = pred + y[:, :1].exp()
        state = calibrate_target(target, pred[200:], y[200:], None, features.take(slice(200, None)), range(30))
        lower, upper = predict_region(target, pred, features, state, 0.8).values()
        rates.append(((lower <= y.numpy()[:, 0]) & (y.numpy()[:, 0] <= upper))[:200].mean())
    assert np.mean(rates) == pytest.approx(0.8, abs=0.03 if row_count < 30 else 0.015)


def test_class_sets_match_the_textbook_procedure():
    torch.manual_seed(0)
    pred = (2 * torch.randn(500, 4)).softmax(1)
    y, target = torch.multinomial(pred, 1), ClassTarget("y", tuple("abcd"))
    threshold = pred.gather(1, y)[:299, 0].sort(descending=True).values[round(300 * 0.9) - 1]
    expected = [[label for label, p in zip("abcd", row) if p >= threshold] for row in pred[299:]]
    state = calibrate_target(target, pred[:299], y[:299])
    assert predict_region(target, pred[299:], None, state, 0.9)["set"].tolist() == expected


def test_a_set_contains_every_label_of_a_list():
    def add_tags(df):
        return df.assign(tags=[["large"] * (y > 0.5) + [label] for y, label in zip(df.y, df.label)])

    sets = fit_learner("tags", add_tags(make_frame(4000))).predict_df(TEST_DF, coverage=0.8).tags_set
    assert np.mean(list(map(set.issubset, map(set, add_tags(TEST_DF).tags), sets))) == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("suffix", ["pkl", "safetensors"])
def test_an_export_stores_the_calibration(learn, suffix, tmp_path):
    learn.export(path := tmp_path / f"model.{suffix}")
    expected, loaded = learn.predict_df(TEST_DF, coverage=0.9), ft.load_learner(path)
    pd.testing.assert_frame_equal(loaded.predict_df(TEST_DF, coverage=0.9), expected, atol=1e-4)
    assert len(json.dumps(loaded.metadata["conformal"])) < 30_000
    shifted = TEST_DF.assign(y=TEST_DF.y + 1)
    assert compute_hits(loaded, 0.9, shifted).mean() < 0.7
    loaded.calibrate_intervals(shifted[:2000])
    assert compute_hits(loaded, 0.9, shifted[2000:]).mean() == pytest.approx(0.9, abs=0.035)


def make_noise(row_count, seed):
    """A table that a network can only memorise, so that its training residuals are far too small."""
    return (
        pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 41)))
        .rename(columns=str)
        .rename(columns={"0": "y"})
    )


def test_a_refit_keeps_the_earlier_calibration_and_further_training_discards_it():
    learn = make_learner(make_loaders(make_noise(800, 0), valid_pct=0.4, seed=0), arch="pack")
    learn.fit_auto(3, refit=True)
    assert compute_hits(learn, 0.8, make_noise(2000, 1)).mean() == pytest.approx(0.8, abs=0.07)
    with pytest.warns(UserWarning, match="training on these validation rows"):
        learn.fit(1)
    with pytest.raises(ValueError, match="calibrate_intervals"):
        learn.predict_df(make_noise(5, 1), coverage=0.8)


def test_an_overfitted_model_is_calibrated_on_held_out_rows():
    df, test_df = make_noise(600, 0), make_noise(2000, 1)
    learn = fit_learner(df=df, epochs=30, config={"layers": [128]})
    assert compute_hits(learn, 0.8, df[300:]).mean() > 0.99
    ensemble = learn.cross_validate(3, lambda fold: fold.fit(10, 2e-2))
    assert 0.73 < compute_hits(learn, 0.8, test_df).mean() < 0.87 and compute_hits(ensemble, 0.8, test_df).mean() > 0.75
    with pytest.warns(UserWarning, match="50% of the rows of df are training rows"):
        learn.calibrate_intervals(df)


def test_a_checkpoint_restores_the_calibration_of_its_weights():
    learn = fit_learner(epochs=1)
    expected = learn.predict_df(TEST_DF, coverage=0.9)
    learn.save("first")
    learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    pd.testing.assert_frame_equal(learn.predict_df(TEST_DF, coverage=0.9), expected)
    learn.fit(1, 0.1)
    assert compute_hits(learn, 0.9).mean() == pytest.approx(0.9, abs=0.03)
    pd.testing.assert_frame_equal(learn.load("first").predict_df(TEST_DF, coverage=0.9), expected)


def test_calibration_follows_row_weights_and_skips_missing_labels():
    df = make_frame(4000).assign(weight=np.tile([0, 1, 2, 3], 1000))
    df["y"] = (df.y + 20 * (df.weight == 0)).where(df.index % 5 > 0)
    assert compute_hits(fit_learner(df=df, weight_name="weight"), 0.8).mean() == pytest.approx(0.8, abs=0.04)


def test_a_mixtures_quantiles_are_calibrated_at_every_level():
    learn, levels = fit_learner(y_block=ft.MixtureBlock(1)), [0.005, 0.1, 0.25, 0.5, 0.75, 0.995]
    quantiles = learn.predict_df(TEST_DF, quantiles=levels).filter(like="_q")
    rates, levels = quantiles.ge(TEST_DF.y, axis=0).mean().to_numpy(), np.array(levels)
    assert (np.abs(rates - levels) < 3.5 * (levels * (1 - levels) * (1 / 2000 + 1 / 4000)) ** 0.5).all()
    np.testing.assert_allclose(learn.predict_dist(TEST_DF).quantile(levels), quantiles)
    assert (learn.predict_dist(TEST_DF).quantile([1e-9, 1e-4, 0.5, 1 - 1e-4, 1 - 1e-9]).diff() >= 0).all()
    assert compute_hits(learn, 0.5).mean() == pytest.approx(0.5, abs=0.05)


class NegateLogarithm(ft.TabularProc):
    def encodes(self, to):
        if "y" in to.items:
            to["y"] = -np.log1p(to["y"])

    def decodes(self, to):
        to["y"] = np.expm1(-to["y"])


KINDS = {
    "regression": {},
    "log1p": {"target_transform": "log1p"},
    "count": {"y_block": ft.CountBlock()},
    "tweedie": {"y_block": ft.TweedieBlock()},
    "ordinal": {"y_block": ft.OrdinalBlock()},
    "custom proc": {"procs": [NegateLogarithm]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_target_kind_is_covered_in_original_units(kind):
    df, test_df = (df.assign(y=np.exp(df.y.clip(upper=3)).round()) for df in (make_frame(4000), TEST_DF))
    learn = fit_learner(df=df, **KINDS[kind])
    assert compute_hits(learn, 0.8, test_df).mean() == pytest.approx(0.8, abs=0.04)
    pred = learn.predict_df(test_df, coverage=0.99)
    assert "y_set" in pred or (pred.y_lower >= pred.y.clip(upper=0) - 1e-6).all()


def test_a_censored_duration_has_no_interval():
    df = make_frame(400).assign(y=lambda df: df.y.abs(), event=np.arange(400) % 2)
    block = {"y": ft.SurvivalBlock("event")}
    pred = fit_learner(["y", "label"], df, 1, block).predict_df(df, coverage=0.9)
    assert "label_set" in pred and "y_lower" not in pred
    with pytest.raises(ValueError, match="does not support the survival target 'y'"):
        fit_learner("y", df, 1, block).predict_df(df, coverage=0.9)


def test_invalid_requests_are_rejected():
    learn = make_learner()
    with pytest.raises(ValueError, match="calibrate_intervals"):
        learn.predict_df(TEST_DF.assign(z=0), coverage=0.9)
    learn.fit(1)
    for coverage in 0, 1, 90, "0.9", np.nan, True:
        with pytest.raises(ValueError, match="strictly between 0 and 1"):
            learn.predict_df(TEST_DF.assign(z=0), coverage=coverage)
    with pytest.raises(ValueError, match="at least 99 calibration rows, but 'y' was calibrated on 80"):
        learn.predict_df({"g": "ant", "x": 0, "z": 0}, coverage=0.99)
    with pytest.raises(ValueError, match="df has no label for 'y'"):
        learn.calibrate_intervals([{"g": "ant", "x": 0, "z": 0}])
