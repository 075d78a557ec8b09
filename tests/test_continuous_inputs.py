"""Large, rare and out-of-range values of continuous columns, and what an export discloses of them."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import make_learner, make_loaders
from safetensors import safe_open

import fasttab.all as ft
from fasttab.archs.registry import BUILT_IN


def make_trend_frame(row_count=400, low=0, high=10):
    x = np.random.default_rng(0).uniform(low, high, row_count)
    return pd.DataFrame({"x": x, "y": 2 * x})


@pytest.mark.parametrize("arch", list(BUILT_IN))
def test_prediction_is_linear_beyond_the_training_range(arch):
    learn = make_learner(make_loaders(make_trend_frame(200)), 12, 0.1 if arch == "realmlp" else 2e-2, arch=arch)
    steps = np.diff(learn.predict_df({"x": [13.0, 15.0, 17.0]}).y)
    assert steps[0] > 0 and steps[0] == pytest.approx(steps[1], rel=0.02, abs=1e-5)


@pytest.mark.parametrize("arch", ["tabm", "pack"])
def test_rank_based_models_follow_a_trend_and_a_plateau(arch):
    df = make_trend_frame().assign(y=lambda d: d.y.clip(lower=10))
    predictions = make_learner(make_loaders(df), 20, arch=arch).predict_df({"x": [-4.0, 14.0]}).y
    assert predictions.tolist() == pytest.approx([10, 28], abs=2.5)


def test_further_training_extends_the_range():
    learn = make_learner(make_loaders(make_trend_frame()), 3)
    learn.dls = learn.dls.with_rows(make_trend_frame(high=19).assign(y=lambda d: 20 - (d.y - 28).abs()))
    learn.fit_one_cycle(20, 2e-2)
    assert learn.predict_df({"x": [14.0, 18.0]}).y.tolist() == pytest.approx([20, 12], abs=2.5)


def test_outliers_stay_ordered_and_are_decoded():
    x = np.concatenate([np.linspace(0, 1, 500), [-999_999, -999, 1e4, 1e7]])
    to = ft.TabularPandas(pd.DataFrame({"x": x}), ft.Normalize, cont_names="x")
    encoded = to.xs.x.to_numpy()
    assert (np.diff(encoded[x.argsort()]) > 0).all() and encoded[:500].std() > 0.8
    assert to.decode().items.x.tolist() == pytest.approx(x, rel=1e-3, abs=1e-5)


def test_sentinel_does_not_compress_a_binary_column():
    x = np.array([0.0, 1.0] * 200 + [-999_999])
    encoded = ft.TabularPandas(pd.DataFrame({"x": x}), ft.Normalize, cont_names="x").xs.x
    assert encoded[1] - encoded[0] > 1


def test_batch_norm_model_learns_rare_large_amounts_after_reloading():
    rng = np.random.default_rng(0)
    amount = np.where(np.arange(1000) % 50 == 0, rng.uniform(1e5, 9e5, 1000), rng.uniform(1, 50, 1000))
    make_learner(make_loaders(pd.DataFrame({"amount": amount, "y": amount / 1e5}))).export("model.safetensors")
    learn = ft.load_learner("model.safetensors")
    learn.dls = learn.dls.with_rows(pd.DataFrame({"amount": amount, "y": amount / 1e5}), valid_pct=0)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(50, 2e-2)
    assert learn.predict_df({"amount": [20, 3e5, 7e5]}).y.tolist() == pytest.approx([0, 3, 7], abs=1)


def test_statistics_cover_periodically_interleaved_rows():
    x = np.tile([1.0, 1.0, 5000.0], 40_000) * np.random.default_rng(0).uniform(1, 2, 120_000)
    assert ft.TabularPandas(pd.DataFrame({"x": x}), ft.Normalize, cont_names="x").stds["x"] == pytest.approx(x.std())


@pytest.mark.parametrize("arch", ["pack", "tabm", "realmlp"])
def test_column_that_is_constant_in_the_sample_affects_predictions(arch, monkeypatch):
    monkeypatch.setattr(BUILT_IN[arch], "init_rows", 20)
    df = make_trend_frame(2000).assign(flag=lambda d: (d.index == 7) * 1.0)
    assert make_learner(make_loaders(df), arch=arch).predict_df({"x": [5, 5], "flag": [0, 1]}).y.nunique() == 2


def test_unscaled_columns_keep_their_precision():
    df = pd.DataFrame({"n": 2**40 + np.arange(50), "y": np.arange(50) / 2})
    to = ft.TabularPandas(df, ft.FillMissing, cont_names="n", y_names="y", splits=(range(40), range(40, 50)))
    assert to.valid.xs.n.tolist() == df.n[40:].tolist()


def test_proc_instances_get_statistics_without_changing_earlier_tables():
    normalize = ft.Normalize()
    first = ft.TabularPandas(pd.DataFrame({"x": [1.0, 3.0]}), [normalize], cont_names="x")
    assert normalize.means == {"x": 2}
    ft.TabularPandas(pd.DataFrame({"x": [5.0, 7.0]}), [normalize], cont_names="x")
    ft.TabularPandas(pd.DataFrame({"x": [8.0, 9.0]}), list(first.procs.fs), cont_names="x")
    assert normalize.means == {"x": 6} and first.means == {"x": 2}


@pytest.mark.parametrize(("arch", "num_emb"), [("pack", None), ("tabm", "ple"), ("realmlp", None), ("mlp", "ple")])
@pytest.mark.parametrize("repeat_count", [1, 15])
def test_export_contains_no_training_value(arch, num_emb, repeat_count):
    rng = np.random.default_rng(0)
    incomes = rng.uniform(1e5, 9e5, 41)
    df = pd.DataFrame({"income": incomes.repeat(repeat_count), "y": rng.normal(size=41).repeat(repeat_count)})
    learn = make_learner(make_loaders(df, valid_pct=0), arch=arch, num_emb=num_emb)
    learn.export("model.safetensors")
    mean, std = learn.encoder.scaling[0]
    with safe_open("model.safetensors", "np") as file:
        parameter_names = {f"0.{name}" for name, _ in learn.model.named_parameters()}
        names = [name for name in file.keys() if name not in parameter_names and re.search("embedding|bounds", name)]  # noqa: SIM118
        numbers = [file.get_tensor(name).ravel().astype(float) * std + mean for name in names]
        encoder = json.dumps(json.loads(file.metadata()["description"])["models"][0]["encoder"])
    numbers.append(np.array(re.findall(r"\d+\.\d+", encoder), float))
    assert np.abs(np.concatenate(numbers)[:, None] - incomes).min() > 0.1
