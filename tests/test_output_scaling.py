"""The scale, bounds and link of numeric outputs, for unusual labels and for losses in other units."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_learner, make_loaders, make_table
from safetensors import safe_open
from sklearn.metrics import r2_score
from torch import nn

import fasttab.all as ft
from fasttab.targets.outliers import find_outlier_values


def make_frame(compute_labels, row_count=500):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "y": compute_labels(x, rng)})


def fit_learner(df, arch, **options):
    learn = make_learner(make_loaders(df), arch=arch, **options)
    learn.fit_auto(12) if arch == "pack" else learn.fit_one_cycle(12, 2e-2)
    return learn


@pytest.mark.parametrize(
    ("compute_labels", "lower_limits", "upper_limits"),
    [
        (lambda x, _: x, (-15, -10), (10, 15)),
        (lambda x, _: 5 + x, (1e-3, 0.1), (15, 20)),
        (lambda x, _: x.clip(0, 1), (0, 0), (0.99, 1)),
    ],
    ids=["signed", "positive", "censored"],
)
def test_pack_bounds_depend_on_sign_and_censoring(compute_labels, lower_limits, upper_limits):
    df = make_frame(compute_labels)
    learn = make_learner(make_loaders(df), arch="pack")
    for bias, (low, high) in zip((-1e4, 1e4), (lower_limits, upper_limits)):
        learn.model.head.bias.data.fill_(bias)
        assert learn.predict_df(df[:5]).y.between(low, high).all()


@pytest.mark.parametrize(("arch", "factor"), [("pack", 100), ("pack", -1), ("mlp", 1e-4)])
def test_further_training_learns_labels_on_another_scale(arch, factor):
    df = make_frame(lambda x, _: 100 + 10 * x)
    learn = make_learner(make_loaders(df), arch=arch)
    learn.fit_auto(2)
    learn.export("old.safetensors")
    learn = ft.load_learner("old.safetensors")
    learn.dls = learn.dls.with_rows(df.assign(y=factor * df.y), seed=0)
    learn.fit_auto(12)
    learn.export("new.safetensors")
    assert r2_score(factor * df.y, ft.load_learner("new.safetensors").predict_df(df).y) > 0.9


def test_further_training_on_a_subpopulation_retains_predictions():
    df = make_table().assign(y=lambda d: d.y - 0.5 * d.x)
    learn = make_learner(make_loaders(df), 10)
    expected = learn.predict_df(df).y
    learn.dls = learn.dls.with_rows(df[df.g == "cow"], seed=0)
    learn.freeze()
    learn.fit(1, 1e-9)
    assert learn.model.unscale.scale.item() == pytest.approx(df.y[:320].std(ddof=0))
    assert np.corrcoef(learn.predict_df(df).y, expected)[0, 1] > 0.5


def compute_poisson_loss(log_rate, y):
    return (log_rate.exp() - y * log_rate).mean()


@pytest.mark.parametrize(
    ("arch", "level", "loss_func"),
    [
        ("pack", -1, nn.PoissonNLLLoss()),
        ("mlp", 6, compute_poisson_loss),
        ("mlp", 0, nn.PoissonNLLLoss(log_input=False)),
        ("mlp", 3, ft.BaseLoss(nn.PoissonNLLLoss, is_2d=False)),
        ("pack", 9, ft.msle),
    ],
)
def test_losses_of_rates_predict_in_original_units(arch, level, loss_func):
    df = make_frame(lambda x, rng: rng.poisson(np.exp(level + x)).astype(float))
    learn = fit_learner(df, arch, loss_func=loss_func)
    rows = {"x": np.array([-1.0, 0, 1])}
    pred = learn.predict_df(rows).y
    np.testing.assert_allclose(pred, np.exp(level + rows["x"]), rtol=0.25, atol=0.1)
    learn.save("weights", with_opt=False)
    restored = make_learner(make_loaders(df), arch=arch).load("weights", with_opt=False)
    np.testing.assert_allclose(restored.predict_df(rows).y, pred, rtol=1e-5)


def test_log_link_is_exported():
    onnxruntime = pytest.importorskip("onnxruntime")
    df = make_frame(lambda x, _: np.exp(x))
    learn = make_learner(make_loaders(df), 2, loss_func=nn.PoissonNLLLoss())
    learn.export("model.safetensors")
    served = onnxruntime.InferenceSession(learn.export_onnx("model.onnx")).run(["y"], {"x": df.x.to_numpy()})[0]
    for pred in served, ft.load_learner("model.safetensors").predict_df(df).y:
        np.testing.assert_allclose(pred, learn.predict_df(df).y, rtol=1e-3)


def test_msle_excludes_the_negative_part_of_a_range():
    df = make_frame(lambda x, _: 100 * np.exp(x))
    assert make_learner(make_loaders(df), 5, loss_func=ft.msle, target_range="auto").validate()[0] < 0.3


def test_pack_does_not_clip_logits():
    df = make_frame(lambda x, _: 1 / (1 + np.exp(-x)))
    pred = fit_learner(df, "pack", loss_func=nn.BCEWithLogitsLoss()).predict_df({"x": [-1.0, 1]}).y
    assert pred.tolist() == pytest.approx([-1, 1], abs=0.3)


@pytest.mark.parametrize("component_count", [1, 3])
def test_mixture_mean_of_zero_inflated_amounts_is_unbiased(component_count):
    df = make_frame(lambda x, rng: np.exp(x + 0.8 * rng.normal(size=len(x))) * (rng.random(len(x)) < 0.3), 2000)
    learn = make_learner(make_loaders(df, y_block=ft.MixtureBlock(component_count), bs=128), 15)
    pred = learn.predict_df(df, quantiles=[0.95])
    assert pred.y[:1600].sum() == pytest.approx(df.y[:1600].sum(), rel=0.12)
    assert (df.y > pred["y_q0.95"]).mean() == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize("value", [0.0, 2e-4, -3e9])
def test_constant_target_is_predicted_exactly(value):
    df = make_table().assign(y=value)
    np.testing.assert_allclose(make_learner(make_loaders(df), 1).predict_df(df).y, value, rtol=1e-6)


@pytest.mark.parametrize(("value", "indices"), [(-999, range(0, 400, 10)), (123456, [3]), (999999, [390])])
def test_invalid_labels_are_treated_as_missing(value, indices):
    df = make_table()
    invalid_mask = df.index.isin(indices)
    with pytest.warns(UserWarning, match=f"'y' has .{value}.* missing"):
        dls = make_loaders(df.assign(y=df.y.mask(invalid_mask, value)))
    expected = make_loaders(df.assign(y=df.y.mask(invalid_mask)))
    assert dls.targets == expected.targets
    assert make_learner(dls, 1).validate() == make_learner(expected, 1).validate()


def test_repeated_large_amount_is_retained_and_reported():
    df = make_table().assign(y=lambda d: d.y.mask(d.index % 50 == 0, 25_000))
    with pytest.warns(UserWarning, match="'y' has .25000.* dominate"):
        assert make_loaders(df).train_ds.tensors()[2].max() == 25_000


def test_long_tails_have_no_outliers():
    rng = np.random.default_rng(0)
    for row_count in [50, 500, 5000] * 20:
        amounts = rng.lognormal(0, 2, row_count)
        for y in amounts, amounts * (rng.random(row_count) < 0.05), rng.pareto(1.5, row_count), amounts.round():
            assert not len(find_outlier_values(y))


@pytest.mark.parametrize("options", [{"arch": "pack"}, {"loss_func": {"y": ft.msle}}])
def test_labels_of_zero_weight_rows_have_no_effect(options):
    df = make_table().assign(y=lambda d: d.y + 5, w=lambda d: 1.0 * (d.index % 4 > 0))
    corrupted = df.assign(y=df.y.where(df.w > 0, 1e25 * df.x), label=df.label.where(df.w > 0, "invalid"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        first, second = (
            make_learner(make_loaders(d, ["y", "label"], weight_name="w"), **options) for d in (df, corrupted)
        )
        first.fit_auto(2), second.fit_auto(2)
    assert first.validate() == second.validate() and first.predict_df(df).equals(second.predict_df(df))


@pytest.mark.parametrize("options", [{}, {"target_range": "auto"}])
def test_export_contains_no_label_or_unused_category(options):
    df = make_table(251).assign(y=np.random.default_rng(0).integers(30_000, 200_000, 251) * 1.0)
    df["label"] = pd.Categorical(df.label, ["low", "former_client", "high"])
    dls = make_loaders(df, ["y", "label"], y_block={"y": ft.MixtureBlock(1)}, valid_pct=0)
    make_learner(dls, arch="pack", **options).export("model.safetensors")
    with safe_open("model.safetensors", "pt") as file:
        assert "former_client" not in json.dumps(file.metadata())
    learn = ft.load_learner("model.safetensors")
    target = learn.targets[0]
    lo, hi = target.range or (0, 0)
    stored = [target.low, target.high, *target.centres, lo + (hi - lo) / 7, hi - (hi - lo) / 7]
    stored += torch.cat(list(learn.model.unscale.buffers())).tolist()
    assert np.abs(df.y.to_numpy()[:, None] - stored).min() > 0.5
    assert learn.predict_df(df).label.dtype == pd.CategoricalDtype(["low", "high"])


def test_labels_written_as_text():
    df = make_table(60).assign(y=[f"${1000 + i:,}" for i in range(59)] + ["?"], label=["0", "1", "?"] * 20)
    y = make_loaders(df, ["y", "label"], valid_pct=0).train_ds.tensors()[2]
    np.testing.assert_array_equal(y.T, [[*range(1000, 1059), np.nan], [0, 1, np.nan] * 20])
