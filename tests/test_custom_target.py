"""A new kind of target is one class."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import CROSS_DEVICE_TOLERANCE, make_learner, make_loaders
from pandas.testing import assert_frame_equal

import fasttab.all as ft
from fasttab.targets.base import Target
from fasttab.targets.regression import NumericTarget


class GammaTarget(NumericTarget):
    """A positive amount with a gamma likelihood and a log link."""

    kind = "gamma"

    def apply_link(self, pred):
        return pred.log()

    def apply_inverse_link(self, out):
        return out.exp()

    @staticmethod
    def compute_row_losses(out, y, **_):
        return out + y * (-out).exp()


def make_cost_frame(row_count=800):
    """`cost` is gamma-distributed with the mean `exp(2 + x)`, and a tenth of it is missing."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, row_count)
    cost = np.where(rng.random(row_count) < 0.1, np.nan, rng.gamma(8, np.exp(2 + x) / 8))
    return pd.DataFrame({"x": x, "cost": cost, "sign": np.where(x > 0, "positive", "negative")})


def fit_cost_learner(epochs, **kwargs):
    return make_learner(
        make_loaders(make_cost_frame(), ["cost", "sign"], y_block={"cost": GammaTarget}), epochs, **kwargs
    )


@pytest.mark.parametrize("arch", ["mlp", "tabm"])
def test_training_recovers_the_mean_and_scores_it_in_original_units(arch):
    df = make_cost_frame()
    learn = fit_cost_learner(8, arch=arch)
    pred = learn.predict_df(df)
    assert list(pred) == ["cost", "sign", "sign_proba_negative", "sign_proba_positive"]
    assert (pred.cost / np.exp(2 + df.x) - 1).abs().mean() < 0.15
    expected_rmse = (pred.cost - df.cost)[640:].pow(2).mean() ** 0.5
    assert learn.metrics[0].name == "cost_rmse" and learn.metrics[0].is_lower_better(learn)
    assert learn.validate()[1] == pytest.approx(expected_rmse, rel=1e-4)


@pytest.mark.parametrize("suffix", ["pkl", "safetensors"])
def test_export_restores_the_custom_class(suffix, monkeypatch):
    df = make_cost_frame()
    learn = fit_cost_learner(1)
    learn.export(f"model.{suffix}")
    loaded = ft.load_learner(f"model.{suffix}")
    assert type(loaded.targets[0]) is GammaTarget
    assert_frame_equal(loaded.predict_df(df), learn.predict_df(df), **CROSS_DEVICE_TOLERANCE)
    monkeypatch.delitem(Target.registry, "gamma")
    with pytest.raises(ValueError, match="kind='gamma'"):
        ft.load_learner(f"model.{suffix}")


def test_onnx_graph_applies_the_inverse_link():
    df = make_cost_frame()
    learn = fit_cost_learner(1)
    (cost,) = onnxruntime.InferenceSession(learn.export_onnx()).run(["cost"], {"x": df.x.to_numpy()})
    np.testing.assert_allclose(cost, learn.predict_df(df).cost, rtol=1e-4)


def test_a_subclass_without_a_unique_kind_is_rejected():
    class UnregisteredTarget(GammaTarget):
        pass

    with pytest.raises(ValueError, match="UnregisteredTarget, which must set a unique `kind`"):
        make_loaders(make_cost_frame(), "cost", y_block=UnregisteredTarget)


def test_a_range_is_rejected_unless_the_class_supports_it():
    with pytest.raises(ValueError, match="'cost', which is a gamma target"):
        fit_cost_learner(0, target_range={"cost": (0, 100)})
