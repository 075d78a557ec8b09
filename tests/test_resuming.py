"""`fit_auto(checkpoint=)` ends on the model of an uninterrupted fit."""

import multiprocessing
import os
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL, make_learner, make_loaders, make_table

from fasttab.all import SGD, Callback, L1LossFlat, MixtureBlock, SaveModelCallback, TabularDataLoaders, rmse
from fasttab.workflows import resuming

pytestmark = pytest.mark.usefixtures("disable_fast_gpu")
DF = make_table(120)


@pytest.fixture(autouse=True)
def save_every_epoch(monkeypatch):
    monkeypatch.setattr(resuming, "_MAX_TIME_FRACTION", np.inf)


class CountEpochs(Callback):
    """Counts the training epochs of a fit and its refit, and raises `error` in the epoch at `stop_index`."""

    def __init__(self, stop_index=None, error=KeyboardInterrupt):
        self.stop_index, self.error, self.epoch_count = stop_index, error, 0

    def after_step(self):
        if not self.iter:
            self.epoch_count += 1
            if self.epoch_count - 1 == self.stop_index:
                raise self.error("Stopped.")


def fit_and_count(learn, stop_index=None, error=KeyboardInterrupt, epochs=4, **arguments):
    with learn.added_cbs(counter := CountEpochs(stop_index, error)):
        learn.fit_auto(epochs, **arguments)
    return counter.epoch_count


def assert_same_model(actual, expected):
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0, equal_nan=True)
    assert actual.metadata == expected.metadata
    assert actual.recorder.values == expected.recorder.values


def check_resumed_fit(create_learner, stop_index=2, **arguments):
    expected, resumed = create_learner(), create_learner()
    epoch_count = fit_and_count(expected, **arguments)
    stop_index %= epoch_count
    with pytest.raises(KeyboardInterrupt):
        fit_and_count(create_learner(), stop_index, checkpoint="fit.pt", **arguments)
    assert fit_and_count(resumed, checkpoint="fit.pt", **arguments) == epoch_count - stop_index
    assert_same_model(resumed, expected)
    return resumed, expected


@pytest.mark.parametrize("arch", SMALL)
def test_every_architecture_resumes(arch):
    check_resumed_fit(lambda: make_learner(make_loaders(DF), arch=arch), 1, epochs=2)


@pytest.mark.parametrize("stop_index", [0, 2, 4, -1])
def test_pack_resumes_in_fit_and_refit(stop_index):
    def create_learner():
        return make_learner(make_loaders(DF, ["y", "label"], valid_pct=0), arch="pack")

    metric = {"y": "mae", "label": "f1"}
    _, expected = check_resumed_fit(create_learner, stop_index, metric=metric)
    assert fit_and_count(finished := create_learner(), checkpoint="fit.pt", metric=metric) == 0
    assert_same_model(finished, expected)


def test_temporal_refit_resumes():
    df = DF.assign(day=pd.date_range("2020-01-01", periods=len(DF)))
    resumed, expected = check_resumed_fit(lambda: make_learner(make_loaders(df, time_name="day", valid_pct=0.2)), -1)
    pd.testing.assert_frame_equal(resumed.predict_df(df), expected.predict_df(df))
    assert resumed.validate() == expected.validate()


OPTIONS = {
    "sgd": lambda: {"opt_func": SGD},
    "torch_adamw": lambda: {"opt_func": torch.optim.AdamW},
    "save_model": lambda: {"cbs": SaveModelCallback(comp=np.greater)},
    "mixture": lambda: {"dls": make_loaders(DF, y_block=MixtureBlock(2))},
    "trained": lambda: {"epochs": 1},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_learner_options_resume(name):
    check_resumed_fit(lambda: make_learner(**{"dls": make_loaders(DF)} | OPTIONS[name]()))


def test_same_learner_resumes_after_error():
    expected, learn = (make_learner(make_loaders(DF.assign(y=DF.y + 5), valid_pct=0), arch="pack") for _ in range(2))
    fit_and_count(expected, metric="rmsle")
    for stop_index in (2, 3):
        with pytest.raises(MemoryError):
            fit_and_count(learn, stop_index, MemoryError, checkpoint="fit.pt", metric="rmsle")
    fit_and_count(learn, checkpoint="fit.pt", metric="rmsle")
    assert_same_model(learn, expected)
    learn.fit(1)
    with pytest.raises(ValueError, match="started from other weights"):
        fit_and_count(learn, checkpoint="fit.pt", metric="rmsle")


@pytest.mark.skipif(not hasattr(os, "fork") or torch.cuda.is_available(), reason="CUDA does not support fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_unseeded_fit_resumes_after_sigkill():
    def create_learner():
        return make_learner(make_loaders(DF, valid_pct=0), arch="pack", seed=None)

    def fit_until_killed():
        torch.manual_seed(1)
        fit_and_count(create_learner(), 2, lambda _: os.kill(os.getpid(), signal.SIGKILL), checkpoint="fit.pt")

    with torch.autograd.set_multithreading_enabled(False):
        (process := multiprocessing.get_context("fork").Process(target=fit_until_killed)).start()
        process.join()
    assert process.exitcode == -signal.SIGKILL
    torch.manual_seed(1)
    epoch_count = fit_and_count(expected := create_learner())
    assert fit_and_count(resumed := create_learner(), checkpoint="fit.pt") == epoch_count - 2
    assert_same_model(resumed, expected)


def test_other_data_or_settings_are_refused():
    make_learner(make_loaders(DF)).fit_auto(1, checkpoint="fit.pt", metric=rmse)
    contents = Path("fit.pt").read_bytes()
    recipe = make_learner().model.backbone.recipe(96)
    changes = {
        "rows": ({"dls": make_loaders(DF.assign(y=DF.y.mask(DF.index == 119, 0)))}, {}),
        "architecture": ({"config": {"layers": [8]}}, {}),
        "seed": ({"seed": 1}, {}),
        "wd": ({"wd": 0.5}, {}),
        "loss_func": ({"loss_func": L1LossFlat()}, {}),
        "epochs": ({}, {"epochs": 2}),
        "metric": ({}, {"metric": "r2"}),
        "recipe": ({}, {"recipe": replace(recipe, lr=1.0)}),
    }
    for name, (options, arguments) in changes.items():
        with pytest.raises(
            ValueError, match=f"'fit.pt' was written by a fit with different data or settings: {name}\\."
        ):
            learn = make_learner(**{"dls": make_loaders(DF)} | options)
            learn.fit_auto(**{"epochs": 1, "checkpoint": "fit.pt", "metric": rmse} | arguments)
    assert Path("fit.pt").read_bytes() == contents


def test_damaged_or_unrelated_file_is_not_overwritten():
    learn = make_learner(make_loaders(DF))
    learn.fit_auto(1, checkpoint="fit.pt")
    contents, weights = (
        Path("fit.pt").read_bytes(),
        next(learn.model.head.parameters()).detach().cpu().numpy().tobytes(),
    )
    for invalid in (contents[:-100], contents.replace(weights, weights[::-1]), b"a,b\n", learn.save("w").read_bytes()):
        Path("fit.pt").write_bytes(invalid)
        with pytest.raises(ValueError, match="is damaged, or is not a file that checkpoint= wrote"):
            learn.fit_auto(1, checkpoint="fit.pt")
        assert Path("fit.pt").read_bytes() == invalid


def test_streaming_fit_resumes():
    DF.drop(columns="label").to_parquet("rows.parquet")
    check_resumed_fit(lambda: make_learner(TabularDataLoaders.from_parquet("rows.parquet", y_names="y", bs=32)))
