"""`fit_auto` under interrupts, timeouts, nested predictions, custom losses and the learner's optimiser settings."""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_learner, make_loaders, make_table
from torch.testing import assert_close

import fasttab.all as ft
from fasttab.ensemble import selection


class RaiseAt(ft.Callback):
    """Raises `KeyboardInterrupt` at the event `event_name`, once `epoch_count` epochs have been validated."""

    def __init__(self, event_name, epoch_count, order):
        self.event_name, self.epoch_count, self.order = event_name, epoch_count, order

    def __call__(self, event_name):
        if event_name == self.event_name and len(self.learn.recorder.values) >= self.epoch_count:
            self.event_name = None
            raise KeyboardInterrupt


def make_overfitting_learner(arch):
    """The validation labels have the opposite trend, so the first epoch is the best."""
    df = make_table(200).assign(y=lambda d: d.x * np.where(d.index < 160, 1, -1))
    return make_learner(make_loaders(df), arch=arch)


@pytest.mark.parametrize("arch", ["mlp", "pack"])
@pytest.mark.parametrize(("event_name", "order"), [("after_step", 70), ("after_validate", 57), ("after_fit", 0)])
def test_interrupt_leaves_the_best_weights(arch, event_name, order):
    learn = make_overfitting_learner(arch)
    with pytest.raises(KeyboardInterrupt):
        learn.fit_auto(recipe=ft.Recipe(0.01, 4, 32), cbs=RaiseAt(event_name, 3, order))
    losses = [row[1] for row in learn.recorder.values]
    assert learn.validate()[0] <= 1.02 * min(losses) < losses[-1]


@pytest.mark.parametrize("arch", ["mlp", "pack"])
@pytest.mark.parametrize("event_name", ["before_fit", "after_step", "before_validate"])
def test_interrupt_in_the_first_epoch_leaves_the_original_weights(arch, event_name):
    learn = make_learner(make_loaders(y=["y", "label"], valid_pct=0), arch=arch)
    expected = {name: t.clone() for name, t in learn.model.state_dict().items()}
    with pytest.raises(KeyboardInterrupt):
        learn.fit_auto(2, cbs=RaiseAt(event_name, 0, 100))
    assert_close(dict(learn.model.state_dict()), expected, rtol=0, atol=0)


def test_timeout_ends_member_selection(monkeypatch):
    calls = []
    map_chunks = selection._map_chunks
    monkeypatch.setattr(selection, "_map_chunks", lambda *args: calls.append(1) or map_chunks(*args))
    monkeypatch.setattr(time, "perf_counter", lambda: len(calls))  # Scoring all candidates takes a second
    make_learner(arch="pack", config={"k": 16}).fit_auto(2, seconds=8)
    assert 6 < len(calls) <= 10


def test_selection_score_with_many_classes_equals_the_validation_loss():
    df = make_table().assign(label=lambda d: (2 * d.y).round().clip(0, 20).astype(str).mask(d.index % 9 == 0))
    scores = []

    class RecordScore(ft.Callback):
        order = 100

        def after_fit(self):
            scores.append(self.learn.select_members.score)

    learn = make_learner(make_loaders(df, "label", y_block=ft.CategoryBlock()), arch="pack")
    learn.fit_auto(3, cbs=RecordScore())
    labelled_fraction = df.label[320:].notna().mean()
    assert scores == pytest.approx([learn.validate()[0] * labelled_fraction], rel=1e-4)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda pred, y: (pred - y).abs().mean(),
        lambda pred, y: ft.mse(pred, y),
        lambda pred, y: (pred - y)[y > -100].abs().mean(),
        lambda pred, y: (pred - y).square().mean().sqrt(),
    ],
    ids=["vectorizable", "fastai", "data_dependent", "inseparable"],
)
def test_function_loss_is_not_called_for_every_row(compute_loss):
    calls = []
    dls = make_loaders(make_table(2000), valid_idx=range(400, 2000))
    learn = make_learner(dls, arch="pack", loss_func=lambda *args: calls.append(1) or compute_loss(*args))
    initial_loss = learn.validate()[0]
    learn.fit_auto(3)
    assert len(calls) < 500 and learn.validate()[0] < initial_loss / 2


def test_row_weights_with_an_inseparable_loss_warn():
    dls = make_loaders(make_table().assign(w=np.arange(400) + 1), weight_name="w")
    with pytest.warns(UserWarning, match="not a mean over rows"):
        make_learner(dls, loss_func=lambda pred, y: (pred - y).square().mean().sqrt()).validate()


def test_string_loss_is_rejected():
    with pytest.raises(ValueError, match="'mae', but must be a callable"):
        make_learner(loss_func="mae")


@pytest.mark.parametrize("arch", ["mlp", "pack"])
def test_nested_predictions_do_not_affect_selection(arch):
    df = make_table()
    first, second = (make_learner(arch=arch) for _ in range(2))
    dl = second.dls.test_dl(df[:30].assign(y=-df.y))

    class PredictAfterEpoch(ft.Callback):
        order = 100

        def after_epoch(self):
            if not hasattr(self.learn, "gather_preds"):
                self.learn.get_preds(dl=dl, inner=True)

    first.fit_auto(3)
    second.fit_auto(3, cbs=[ft.FetchPredsCallback(dl=dl), PredictAfterEpoch()])
    pd.testing.assert_frame_equal(first.predict_df(df), second.predict_df(df))


@pytest.mark.parametrize("opt_func", [None, ft.SGD, partial(torch.optim.SGD, momentum=0.5)])
def test_learner_settings_override_the_recipe(opt_func):
    settings = {"lr": slice(1e-12, 1e-2), "wd": 0.0} | ({"opt_func": opt_func} if opt_func else {})
    learn = make_learner(arch="pack", **settings)
    embedding, _, head = learn.model.get_parameter_groups()
    initial = [p.detach().clone() for p in (embedding[0], head[0])]
    optimizers = []
    learn.fit_auto(1, cbs=ft.Callback(before_step=lambda cb: optimizers.append(cb.learn.opt)))
    assert_close(embedding[0], initial[0])
    assert (head[0] - initial[1]).abs().max() > 1e-4 and isinstance(optimizers[0], ft.Muon) == (opt_func is None)


@pytest.mark.parametrize("arch", ["mlp", "pack"])
def test_checkpoints_contain_loadable_optimizer_state(arch):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*optimizer")
        make_learner(arch=arch).fit_auto(2, cbs=ft.SaveModelCallback(fname="best", with_opt=True))
        learn = make_learner(arch=arch).load("best")
    assert learn.opt.state[next(learn.model.head.parameters())]["sqr_avg"].any()
    initial_loss = learn.validate()[0]
    learn.fit(1, 1e-3)
    assert learn.validate()[0] < 1.1 * initial_loss


def test_holdout_labels_do_not_affect_initialization():
    rng = np.random.default_rng(0)
    codes = rng.integers(60, size=900)
    df = pd.DataFrame({"code": codes * 1.0, "x": rng.normal(size=900), "y": rng.normal(size=60)[codes]})

    def fit_learner(df):
        learn = make_learner(make_loaders(df, cont_names=["code", "x"], valid_pct=0), arch="pack")
        indices = []
        callback = ft.Callback(before_fit=lambda cb: indices.extend(cb.dls.valid_ds.items.index))
        learn.fit_auto(1, refit=False, cbs=callback)
        return learn.model, indices

    first, indices = fit_learner(df)
    second, _ = fit_learner(df.assign(y=df.y.mask(df.index.isin(indices), 5 + df.x)))
    assert first.backbone.embedding.landmarks.radii.any()
    assert_close(*(model.backbone.embedding.landmarks.state_dict() for model in (first, second)))
    assert_close(*([model.unscale.shift, model.unscale.scale] for model in (first, second)))
