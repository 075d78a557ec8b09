"""A large embedding table is updated only at a batch's rows, and learns as it does under dense updates."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_learner, make_loaders
from torch.testing import assert_close

import fasttab.all as ft

LEVEL_COUNT = 600


@pytest.fixture(autouse=True)
def treat_small_tables_as_large(monkeypatch):
    monkeypatch.setattr("fasttab.training.row_updates._MIN_TABLE_SIZE", 0)


class ReadGradient(ft.Callback):
    def before_step(self):
        assert all(p.grad is not None for p in self.learn.model.parameters())


def make_customer_learner(**options):
    rng = np.random.default_rng(0)
    codes = rng.permutation(8 * LEVEL_COUNT) % LEVEL_COUNT
    df = pd.DataFrame({"customer": codes, "x": rng.normal(size=len(codes))})
    df["y"] = rng.normal(size=LEVEL_COUNT)[codes] + df.x + 0.3 * rng.normal(size=len(df))
    return make_learner(make_loaders(df, cat_names=["customer"], device="cpu"), **options)


def get_table(learn):
    return max(learn.model.parameters(), key=torch.numel)


@pytest.mark.parametrize("arch", ["mlp", "pack"])
def test_row_updates_reach_the_error_of_dense_updates(arch):
    sparse, dense = make_customer_learner(arch=arch), make_customer_learner(arch=arch, cbs=ReadGradient())
    for learn in sparse, dense:
        learn.fit_one_cycle(4, 2e-2)
    assert "grad_avg" in dense.opt.state[get_table(dense)] and "grad_avg" not in sparse.opt.state[get_table(sparse)]
    assert sparse.validate()[1] < min(1.1 * dense.validate()[1], 0.7)  # 1.04 without the customer


def test_unread_rows_decay_as_under_dense_updates():
    learners = make_customer_learner(), make_customer_learner(cbs=ReadGradient())
    for learn in learners:
        get_table(learn).data[:10] = 1  # In the unknown level's row
        learn.fit_one_cycle(1, 1e-2, wd=1.0)
    actual, expected = (get_table(learn).data[:10] for learn in learners)
    assert expected.max() < 0.6
    assert_close(actual, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("options", [{"opt_func": ft.SGD}, {"cbs": ft.GradientClip()}], ids=["SGD", "GradientClip"])
def test_other_optimizers_and_callbacks_get_the_dense_gradient(options):
    learn = make_customer_learner(**options)
    initial = get_table(learn).detach().clone()
    learn.fit(1, 1e-2, wd=0.0)
    assert "row_steps" not in learn.opt.state[get_table(learn)]
    assert (get_table(learn) != initial).float().mean() > 0.9


def test_frozen_table_is_unchanged():
    learn = make_customer_learner()
    initial = get_table(learn).requires_grad_(False).clone()
    learn.fit(1, 1e-2)
    assert torch.equal(get_table(learn), initial)


def test_checkpoint_resumes_row_updates():
    learn, resumed = make_customer_learner(epochs=1), make_customer_learner()
    learn.save("checkpoint")
    resumed.load("checkpoint")
    for model in learn, resumed:
        model.seed = None
        torch.manual_seed(1)
        model.fit(1, 1e-2)
    assert_close(get_table(resumed), get_table(learn))
