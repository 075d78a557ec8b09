"""`fit_auto`, Muon, weight averaging, and pack-specific behaviour."""

import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from helpers import CROSS_DEVICE_TOLERANCE, make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

from fasttab.all import (
    AverageWeights,
    EarlyStoppingCallback,
    Factors,
    L1LossFlat,
    MixtureBlock,
    Muon,
    Recipe,
    SaveModelCallback,
    load_learner,
)
from fasttab.archs.registry import BUILT_IN
from fasttab.ensemble.selection import RetrainMembers

TARGET_NAMES = ["y", "label"]
TEST_DF = make_table(seed=1)
pytestmark = pytest.mark.filterwarnings("error:You are shadowing")


def compute_rmse(learn, df=TEST_DF):
    return np.sqrt(((learn.predict_df(df).y - df.y) ** 2).mean())


def get_valid_losses(learn):
    return [row[1] for row in learn.recorder.values]


def make_noise_frame(n=200):
    return make_table(n).assign(y=np.random.default_rng(5).normal(size=n))


class RecordSteps(Callback):
    """Records `get_value(learn)` at every training step."""

    order = 70
    run_valid = False

    def __init__(self, get_value):
        self.get_value = get_value
        self.step_values = []

    def before_step(self):
        self.step_values.append(self.get_value(self.learn))


@pytest.mark.parametrize("arch", list(BUILT_IN))
def test_every_recipe_reduces_loss_without_side_effects(arch):
    dls = make_loaders(y=TARGET_NAMES)
    learn = make_learner(dls, arch=arch)
    loader = dls.train
    before = learn.validate()[0]
    epoch_count = 12 if arch == "realmlp" else 3  # It takes one step per epoch here, the first at a rate of 0
    learn.fit_auto(epoch_count, refit=False)
    assert learn.validate()[0] < before and len(learn.recorder.values) == epoch_count
    assert learn.dls is dls and dls.train is loader and loader.bs == 32
    assert not list(Path().iterdir())


def test_restores_weights_of_best_epoch():
    learn = make_learner(make_loaders(make_noise_frame()), layers=None, config={"layers": [200, 200]})
    learn.fit_auto(40)
    losses = get_valid_losses(learn)
    assert losses[-1] > min(losses) and len(losses) == 40
    assert learn.validate()[0] == pytest.approx(min(losses))


def test_monitor_selects_epoch_by_error_rate():
    df = make_table(600).assign(label=lambda d: np.where(d.x + np.random.default_rng(1).normal(size=600) > 0, "a", "b"))
    learn = make_learner(make_loaders(df, "label"))
    learn.fit_auto(recipe=Recipe(0.1, 12, 32, monitor="error"))
    assert learn.validate()[1] == max(row[2] for row in learn.recorder.values)


def test_applies_recipe_and_restores_hyperparameters():
    learn = make_learner(make_loaders(y="label"), config={"ps": 0.4})
    dropout = next(m for m in learn.model.modules() if isinstance(m, torch.nn.Dropout) and m.p)
    head = [p.detach().clone() for p in learn.model.head.parameters()]
    callback = RecordSteps(
        lambda learn: (
            float(dropout.p),
            learn.opt.param_groups[0]["wd"],
            learn.loss_func.parts[0].label_smoothing,
            float(torch.cat([p.grad.flatten() for p in learn.model.parameters()]).norm()),
        )
    )
    recipe = Recipe(0.01, 2, 150, 0.2, drop_last=True, clip=1e-3, label_smoothing=0.1)
    schedules = {"dropout_schedule": lambda t: 1 - t, "wd_schedule": lambda t: t}
    learn.fit_auto(recipe=replace(recipe, factors=lambda n, p: Factors("head" not in n), **schedules), cbs=callback)
    assert_close(
        callback.step_values, [(0.4 * (1 - t), 0.2 * t, 0.1, 1e-3) for t in (0, 0.25, 0.5, 0.75)], atol=1e-5, rtol=0
    )
    assert dropout.p == 0.4 and learn.loss_func.parts[0].label_smoothing == 0
    assert_close(list(learn.model.head.parameters()), head)


def test_repeated_fits_use_same_holdout_set():
    learn = make_learner(make_loaders(valid_pct=0))
    runs = []
    for _ in range(2):
        callback = RecordSteps(lambda learn: learn.y[:, 0])
        learn.fit_auto(2, cbs=callback)
        runs.append(set(torch.cat(callback.step_values).tolist()))
    assert runs[0] == runs[1] and len(runs[0]) == 320 and not learn.dls.valid.n


@pytest.mark.parametrize("arch", ["mlp", "pack"])
def test_timeout_shortens_learning_rate_schedule(arch, monkeypatch):
    learn = make_learner(arch=arch)
    callback = RecordSteps(lambda learn: None)
    monkeypatch.setattr(time, "perf_counter", lambda: len(callback.step_values))  # A step takes a second
    learn.fit_auto(1000, seconds=75, refit=False, cbs=callback)
    lrs = learn.recorder.lrs
    assert len(lrs) == 75 and lrs[-1] < max(lrs) / 20 and compute_rmse(learn) < 3


@pytest.mark.parametrize(
    "arguments", [{"epochs": 0}, {"epochs": 1.5}, {"seconds": -1}, {"recipe": "x"}, {"refit": True}]
)
def test_rejects_invalid_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        make_learner().fit_auto(**arguments)


def test_muon_and_weight_averaging_support_fastai_fit_methods():
    learn = make_learner(config={"layers": [32, 32]}, opt_func=Muon, cbs=AverageWeights(0.9))
    before = learn.validate()[0]
    learn.lr_find(show_plot=False)
    assert learn.validate()[0] == pytest.approx(before) and len(learn.opt.matrices) == 1
    learn.fit_one_cycle(10, 3e-2, cbs=SaveModelCallback())
    assert learn.validate()[0] == pytest.approx(min(get_valid_losses(learn))) and compute_rmse(learn) < 0.6
    learn.export("model.pkl")
    assert_frame_equal(
        load_learner("model.pkl").predict_df(TEST_DF), learn.predict_df(TEST_DF), **CROSS_DEVICE_TOLERANCE
    )


def test_recipe_does_not_duplicate_weight_averaging_subclass():
    class CustomAveraging(AverageWeights):
        pass

    callback = RecordSteps(lambda learn: len(learn.find_callbacks(AverageWeights)))
    make_learner(cbs=CustomAveraging(0.9)).fit_auto(recipe=Recipe(0.01, 1, 160, average=0.9), cbs=callback)
    assert callback.step_values == [1, 1]


def test_pack_supports_export_and_training_after_selection():
    learn = make_learner(make_loaders(y=TARGET_NAMES), arch="pack", cbs=EarlyStoppingCallback(patience=20))
    learn.fit_auto(10)
    expected = learn.predict_df(TEST_DF)
    assert compute_rmse(learn) < 0.6 and len(learn.recorder.values) == 10
    learn.export("model.pkl")
    learn.save("weights", with_opt=False)
    restored = make_learner(make_loaders(y=TARGET_NAMES), arch="pack", seed=7).load("weights", with_opt=False)
    loaded = load_learner("model.pkl")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fit_auto ended")
        learn.lr_find(num_it=30, show_plot=False)
    for other in learn, restored, loaded:
        assert_frame_equal(other.predict_df(TEST_DF), expected)
    restored.fit_one_cycle(1, 1e-3)
    restored.fit_auto(5)
    assert compute_rmse(restored) < 0.6


def test_pack_selects_best_epochs_and_replaces_diverged_member():
    learn = make_learner(
        make_loaders(make_noise_frame().assign(y=lambda d: d.x * np.where(d.index < 160, 1, -1))), arch="pack"
    )
    learn.fit_auto(6, refit=False)
    assert learn.validate()[0] <= 1.02 * get_valid_losses(learn)[0] < get_valid_losses(learn)[-1]
    learn = make_learner(arch="pack")
    learn.model.head.bias.data[1] = 1000
    learn.fit_auto(8, refit=False)
    assert learn.model.head.bias.abs().max() < 10 and compute_rmse(learn) < 0.8


def test_pack_stops_early_when_overfitting():
    def count_epochs(df, epochs=None):
        learn = make_learner(make_loaders(df), arch="pack")
        learn.fit_auto(epochs, recipe=replace(learn.model.backbone.recipe(160), epochs=16, patience=3))
        return len(learn.recorder.values)

    shifted_df = make_noise_frame().assign(y=lambda d: d.x * np.where(d.index < 160, 1, -1))
    assert count_epochs(shifted_df) == 4 and count_epochs(shifted_df, 64) == 13 and count_epochs(make_table(200)) == 16


def test_tune_scores_selected_members_and_refits_only_improving_trials():
    best = make_learner(make_loaders(make_noise_frame()), arch="pack").tune(2, epochs=4)
    assert best.validate()[0] == pytest.approx(best.study.best_value, rel=1e-4)

    refits = []

    class CountRefits(Callback):
        def before_fit(self):
            refits.extend(self.learn.find_callbacks(RetrainMembers))

    learn = make_learner(make_loaders(make_table(200), valid_pct=0), arch="pack", cbs=CountRefits())
    trials = learn.tune(8, space={"width": [4, 16]}, epochs=4).study.trials
    running_minima = {min(t.value for t in trials[: i + 1] if t.state.name == "COMPLETE") for i in range(8)}
    assert len(refits) == len(running_minima) < 8


@pytest.mark.parametrize("refit", [None, True])
def test_only_refit_trains_on_validation_rows_and_scores_stay_held_out(refit):
    df = make_table().assign(y=lambda d: d.y + 6 * (d.index >= 320) * (d.z > 0), z=lambda d: d.z * (d.index >= 320))
    learn = make_learner(make_loaders(df.assign(z=df.z + make_table(seed=2).z / 20)), arch="pack")
    learn.fit_auto(12, refit=refit)
    assert (compute_rmse(learn, df[320:]) < 2.5) == bool(refit)
    assert learn.validate()[1] > 2.5


def test_pack_handles_row_weights_and_missing_labels():
    df = make_table(600)
    corrupted_mask = df.index % 3 == 0
    missing_mask = df.index % 7 == 0
    df = df.assign(
        y=(df.y + 20 * corrupted_mask).mask(missing_mask),
        label=df.label.mask(df.index % 5 == 0),
        w=1.0 * ~corrupted_mask,
    )
    learn = make_learner(make_loaders(df, TARGET_NAMES, weight_name="w"), arch="pack")
    learn.fit_auto(15)
    assert compute_rmse(learn) < 1 and (learn.predict_df(TEST_DF).label == TEST_DF.label).mean() > 0.9


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({"y_block": MixtureBlock(2)}, {"target_range": "auto"}),
        ({"y": TARGET_NAMES}, {"loss_weights": "learned", "num_emb": "ple", "emb_szs": {"g": 3}}),
        ({"valid_pct": 0}, {"loss_func": L1LossFlat()}),
        ({}, {"head": [8], "config": {"k": 1}}),
        ({"wgts": np.arange(320.0)}, {}),
    ],
)
def test_pack_supports_learner_options(data, options):
    learn = make_learner(make_loaders(**data), arch="pack", **options)
    learn.fit_auto(10)
    assert compute_rmse(learn) < 1.2


@pytest.mark.parametrize(("kind", "ablation_config"), [("codes", {"landmarks": 0}), ("ratio", {"whiten": False})])
def test_frequent_value_encoding_and_whitening_reduce_pack_error(kind, ablation_config):
    rng = np.random.default_rng(0)
    size = rng.normal(size=1500)
    effect = rng.normal(size=1500)
    code = rng.integers(100, size=1500)
    df = pd.DataFrame({"a": np.exp(size), "b": np.exp(size + 0.06 * effect), "code": 1e4 + code * 7.0})
    df["y"] = effect if kind == "ratio" else effect[code]
    errors = []
    for config in {}, ablation_config:
        learn = make_learner(
            make_loaders(df[:1200], cont_names=["a", "b", "code"]), arch="pack", config={"k": 3, "width": 16, **config}
        )
        learn.fit_auto(8)
        errors.append(compute_rmse(learn, df[1200:]))
    assert errors[0] < 0.75 * errors[1]


def test_whitening_does_not_increase_forecast_error():
    when = pd.date_range("2020", "2024", periods=1600)
    season = np.sin(when.day_of_year / 58)
    level = np.minimum(np.arange(1600) / 300, 3.5)
    df = pd.DataFrame({"when": when, "y": season + level + np.random.default_rng(0).normal(0, 0.1, 1600)})
    errors = []
    for whiten in True, False:
        learn = make_learner(
            make_loaders(df[:1200], valid_pct=0.2, seed=0), arch="pack", config={"k": 6, "whiten": whiten}
        )
        learn.fit_auto(8)
        errors.append(compute_rmse(learn, df[1200:]))
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize(
    ("weighting", "expected"), [("none", 0.1), ("column", 0.25), ("sampling", 0.25), ("loss", 0.5)]
)
def test_pack_initial_biases_match_weighted_class_frequencies(weighting, expected):
    df = make_table(1000).assign(label=lambda d: np.where(d.index % 10, "a", "b"))
    weights = np.where(df.label == "b", 3e-3, 1e-3)
    dls = (
        make_loaders(df.assign(w=weights), "label", weight_name="w")
        if weighting == "column"
        else make_loaders(df, "label")
    )
    if weighting == "sampling":
        dls.train = dls.train.new(wgts=weights[:800])
    learn = make_learner(dls, arch="pack", config={"k": 8})
    if weighting == "loss":
        learn.loss_func = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 9]))
    for _ in range(2):
        learn.fit_auto(1, recipe=replace(learn.model.backbone.recipe(800), lr=1e-9))
        assert learn.predict_df(TEST_DF).label_proba_b.mean() == pytest.approx(expected, abs=0.03)


def test_pack_initial_biases_exclude_zero_weight_rows():
    df = make_table(1000).assign(label=lambda d: np.where(d.index % 10, "a", "b"), w=1.0)
    df.loc[df.index % 10 >= 4, "w"] = 0.0
    learn = make_learner(make_loaders(df, TARGET_NAMES, weight_name="w"), arch="pack", config={"k": 8})
    learn.fit_auto(1, recipe=replace(learn.model.backbone.recipe(800), lr=1e-9))
    assert learn.predict_df(TEST_DF).label_proba_b.mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("first_code", [0, 1_700_000_000])
def test_pack_checkpoint_predictions_are_independent_of_split(first_code):
    rng = np.random.default_rng(0)
    codes = rng.integers(60, size=1500)
    x = rng.uniform(size=1500).round(1)
    df = pd.DataFrame({"code": codes + float(first_code), "x": x, "y": rng.normal(size=60)[codes] + x})
    first, second, third = (
        make_learner(make_loaders(df, cont_names=["code", "x"], valid_pct=0.2, seed=seed), arch="pack", config={"k": 4})
        for seed in range(3)
    )
    first.fit_auto(10)
    assert first.model.backbone.embedding.landmarks.radii.any() and first.encoder.scaling != second.encoder.scaling
    first.save("m")
    second.load("m").save("m")
    third.load("m").export("m.safetensors")
    for learn in second, third, load_learner("m.safetensors"):
        np.testing.assert_allclose(learn.predict_df(df).y, first.predict_df(df).y, atol=1e-3)


def test_interrupted_fit_restores_loaders_callbacks_and_hooks():
    class Interrupt(Callback):
        def after_pred(self):
            if not self.training:
                raise KeyboardInterrupt

    learn = make_learner(arch="pack")
    dls = learn.dls
    cbs = list(learn.cbs)
    with pytest.raises(KeyboardInterrupt):
        learn.fit_auto(2, cbs=Interrupt())
    assert learn.dls is dls and list(learn.cbs) == cbs and not learn.model.unscale._forward_hooks


def test_fit_does_not_update_frozen_members():
    learn = make_learner(arch="pack")
    learn.freeze()
    before = {name: t.clone() for name, t in learn.model.backbone.state_dict().items()}
    learn.fit_auto(3)
    assert_close(dict(learn.model.backbone.state_dict()), before)


def test_checkpoint_without_gains_requires_non_residual_config():
    legacy_config = {"residual": False, "bends": False}
    source = make_learner(epochs=1, arch="pack", config=legacy_config)
    learn = make_learner(arch="pack", config=legacy_config)
    source.model.backbone.layers.gains.fill_(1)
    weights = {name: t for name, t in source.model.state_dict().items() if not name.endswith("gains")}
    learn.model.load_state_dict(weights)
    assert learn.validate() == source.validate()
    with pytest.raises(RuntimeError, match="gains"):
        make_learner(arch="pack", config={"bends": False}).model.load_state_dict(weights)
