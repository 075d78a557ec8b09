"""`fit_ensemble`: held-out predictions, blend weights, failures, timeouts, workers and checkpoints."""

import time

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL, make_learner, make_loaders, make_table
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor

from fasttab.all import MixtureBlock, load_learner
from fasttab.workflows import fold_fits, portfolio

PACK = ("pack", SMALL["pack"])


@pytest.fixture
def small_portfolio(monkeypatch):
    monkeypatch.setattr(portfolio, "_PACK_CONFIGS", (SMALL["pack"], {**SMALL["pack"], "n_layers": 2}))


def make_linear_table(row_count=200):
    rng = np.random.default_rng(0)
    df = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"), index=rng.permutation(row_count) + 1000)
    return df.assign(y=2 * df.a - df.b + rng.normal(size=row_count))


class ScriptedRegressor(RegressorMixin, BaseEstimator):
    """Predicts the mean. Each fit advances a fake clock, and raises `error` once `fit_limit` fits have been made."""

    fit_count, fit_limit, clock_offset, error = 0, np.inf, 0.0, RuntimeError("no licence")

    def __init__(self, duration=0.0):
        self.duration = duration

    def fit(self, X, y):
        if ScriptedRegressor.fit_count >= self.fit_limit:
            raise self.error
        ScriptedRegressor.fit_count += 1
        ScriptedRegressor.clock_offset += self.duration
        self.mean_ = np.mean(y)
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


@pytest.fixture
def script(monkeypatch):
    for name in ("fit_count", "fit_limit", "clock_offset", "error"):
        monkeypatch.setattr(ScriptedRegressor, name, getattr(ScriptedRegressor, name))
    monkeypatch.setattr(fold_fits, "_WORKER_START_SECONDS", np.inf)
    return ScriptedRegressor


def test_oof_and_scores_match_scikit_learn():
    df = make_linear_table().assign(fold=np.arange(200) % 4)
    learn = make_learner(make_loaders(df))
    weights = [p.clone() for p in learn.model.parameters()]
    ensemble = learn.fit_ensemble(
        [LinearRegression(), DummyRegressor(strategy="constant", constant=50)], "fold", "rmse"
    )
    expected = cross_val_predict(LinearRegression(), df[list("abc")], df.y, cv=PredefinedSplit(df.fold))
    np.testing.assert_allclose(ensemble.oof.y, expected, atol=0.01)
    assert ensemble.oof.index.equals(df.index)
    errors = [root_mean_squared_error(df.y[df.fold == i], expected[df.fold == i]) for i in range(4)]
    np.testing.assert_allclose(ensemble.scores.rmse, errors, atol=0.01)
    assert ensemble.leaderboard.weight.to_dict() == {"LinearRegression": 1, "DummyRegressor": 0}
    assert [member.get_name() for member in ensemble.learners] == ["LinearRegression"] * 4
    assert all(map(torch.equal, weights, learn.model.parameters()))


def test_random_labels_give_chance_level_oof_and_scores(small_portfolio):
    rng = np.random.default_rng(0)
    df = pd.DataFrame(rng.normal(size=(600, 6))).add_prefix("x")
    df = df.assign(shop=rng.integers(150, size=600).astype(str), y=rng.integers(2, size=600))
    ensemble = make_learner(make_loaders(df)).fit_ensemble(cv=3, metric="auc")
    assert abs(roc_auc_score(df.y, ensemble.oof.y_proba_1) - 0.5) < 0.06
    assert abs(ensemble.scores.auc.mean() - 0.5) < 0.06
    assert roc_auc_score(df.y, ensemble.predict_df(df).y_proba_1) > 0.6


def test_default_ensemble_is_stored_and_exported(small_portfolio, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    df = make_table(300)
    ensemble = make_learner(make_loaders(df, ["y", "label"])).fit_ensemble(cv=2, metric={"y": "mae", "label": "f1"})
    assert len(ensemble.get_encoders()) == 1
    assert list(ensemble.leaderboard) == ["y_score", "y_weight", "label_score", "label_weight", "seconds", "status"]
    test = make_table(100, 1)
    expected = ensemble.predict_df(test)
    assert root_mean_squared_error(test.y, expected.y) < 0.4
    ensemble.export(tmp_path / "model.safetensors")
    loaded = load_learner(tmp_path / "model.safetensors")
    pd.testing.assert_frame_equal(loaded.predict_df(test), expected, atol=1e-4)
    pd.testing.assert_frame_equal(loaded.leaderboard, ensemble.leaderboard)
    session = onnxruntime.InferenceSession(ensemble.export_onnx(tmp_path / "model.onnx"))
    feed = {node.name: test[node.name].to_numpy() for node in session.get_inputs()}
    np.testing.assert_allclose(session.run(["y"], feed)[0], expected.y, atol=1e-3)
    assert ensemble.feature_importance().index[0] == "g"


def test_label_metric_moves_labels_but_not_probabilities():
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"x": rng.normal(size=4000)})
    df["y"] = (rng.random(4000) < 1 / (1 + np.exp(3 - df.x))).astype(int)
    learn = make_learner(make_loaders(df[:2000]))
    plain, tuned = (
        learn.fit_ensemble([LogisticRegression()], 3, metric).predict_df(df[2000:]) for metric in (None, "f1")
    )
    np.testing.assert_allclose(tuned.y_proba_1, plain.y_proba_1)
    assert f1_score(df.y[2000:], tuned.y) > f1_score(df.y[2000:], plain.y) + 0.1


def test_rmsle_applies_to_every_kind_of_member():
    df = make_linear_table().assign(y=lambda d: np.exp(5 + d.a))
    ensemble = make_learner(make_loaders(df)).fit_ensemble([PACK, "forest", LinearRegression()], 2, "rmsle")
    assert ensemble.leaderboard.score["LinearRegression"] < 0.05
    assert (ensemble.leaderboard.status == "finished").all()


def test_mixture_members_are_blended():
    df = make_linear_table()
    learn = make_learner(make_loaders(df, y_block=MixtureBlock(2)))
    ensemble = learn.fit_ensemble([PACK, ("mlp", SMALL["mlp"])], cv=2)
    assert root_mean_squared_error(df.y, ensemble.oof.y) < 1.5
    assert 0.6 < ensemble.predict_dist(df).std.mean() < 1.8


def test_constrained_target_uses_only_constrained_members():
    df = make_linear_table()
    ensemble = make_learner(make_loaders(df), monotone={"b": 1}).fit_ensemble([PACK, LinearRegression()], cv=2)
    assert ensemble.leaderboard.weight["LinearRegression"] == 0
    assert ensemble.predict_df(
        pd.DataFrame({"a": 0.0, "b": np.linspace(-3, 3, 20), "c": 0.0})
    ).y.is_monotonic_increasing


def test_time_order_refits_on_the_latest_rows():
    df = make_linear_table().assign(t=np.arange(200))
    df["y"] += 100 * (df.t >= 150)
    learn = make_learner(make_loaders(df, time_name="t", valid_pct=0.2, cont_names=list("abc")))
    ensemble = learn.fit_ensemble([DummyRegressor()], cv=3)
    assert ensemble.oof.y[:50].isna().all()
    assert len(ensemble.learners) == 1 and ensemble.predict_df(df[-1:]).y.item() > 20


def test_repeated_rows_raise_the_weight_of_a_member_that_remembers_them():
    df = make_linear_table(300)
    members = [LinearRegression(), KNeighborsRegressor(1)]
    tables = df, pd.concat([df, df[:120], df[:40]]), pd.concat([df] * 2)
    plain, repeated, doubled = (make_learner(make_loaders(t, valid_pct=0)).fit_ensemble(members, 4) for t in tables)
    weights = [ensemble.leaderboard.weight["KNeighborsRegressor"] for ensemble in (plain, repeated, doubled)]
    assert weights[1] > max(weights[0], weights[2]) + 0.1
    assert root_mean_squared_error(tables[1].y, repeated.oof.y) > 0.9


def test_failed_member_is_reported_and_left_out(script):
    script.fit_limit = 1
    learn = make_learner(make_loaders(make_linear_table()))
    with pytest.warns(UserWarning, match="'ScriptedRegressor' failed.*no licence"):
        ensemble = learn.fit_ensemble([script(), LinearRegression()], cv=3)
    assert ensemble.leaderboard.status.tolist() == ["RuntimeError: no licence", "finished"]
    assert len(ensemble.learners) == 3
    with pytest.raises(ValueError, match="No member could be fitted.*no licence"):
        learn.fit_ensemble([script()], cv=3)


def test_timeout_skips_members_that_cannot_finish(script, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: script.clock_offset)
    learn = make_learner(make_loaders(make_linear_table()))
    ensemble = learn.fit_ensemble([LinearRegression(), script(40), script(10)], cv=4, seconds=100)
    assert ensemble.leaderboard.status.tolist() == ["finished", "timeout", "finished"]
    assert script.clock_offset == 80
    ensemble = learn.fit_ensemble([script(40)], cv=4, seconds=100)
    assert script.clock_offset == 160 and ensemble.oof.y.notna().sum() == 100


def test_checkpoint_resumes_to_the_same_model(script, tmp_path):
    df = make_linear_table()
    learn = make_learner(make_loaders(df))
    arguments = {"members": [PACK, script(), "forest"], "cv": 2}
    expected = learn.fit_ensemble(**arguments)
    script.fit_count, script.fit_limit, script.error = 0, 1, KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        learn.fit_ensemble(**arguments, checkpoint=tmp_path / "progress")
    script.fit_limit = 2
    resumed = learn.fit_ensemble(**arguments, checkpoint=tmp_path / "progress")
    pd.testing.assert_frame_equal(resumed.predict_df(df), expected.predict_df(df), check_exact=True)
    with pytest.raises(ValueError, match="different data or settings: cv"):
        learn.fit_ensemble(**arguments | {"cv": 3}, checkpoint=tmp_path / "progress")


@pytest.mark.skipif(torch.cuda.is_available(), reason="A GPU uses no workers")
def test_workers_give_the_same_model(monkeypatch):
    df = make_linear_table()
    learn = make_learner(make_loaders(df))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(fold_fits, "_WORKER_START_SECONDS", np.inf)
    expected = learn.fit_ensemble([PACK, "forest"], cv=2).predict_df(df)
    monkeypatch.setattr(fold_fits, "_WORKER_START_SECONDS", 0)
    monkeypatch.setattr(fold_fits.FoldPlan, "create_loaders", None)  # Only in this process
    pd.testing.assert_frame_equal(learn.fit_ensemble([PACK, "forest"], cv=2).predict_df(df), expected, check_exact=True)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"members": "pack"}, "expected a list"),
        ({"members": []}, "expected a list"),
        ({"members": ["pakc"]}, "Unknown arch 'pakc'"),
        ({"members": [("pack", 3)]}, "members contains"),
        ({"members": [LogisticRegression()]}, "can predict none"),
        ({"metric": "rsme"}, "rsme"),
        ({"seconds": 0}, "seconds"),
    ],
    ids=["string", "empty", "name", "config", "classifier", "metric", "seconds"],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_learner().fit_ensemble(**arguments)
