"""`monotone=` holds for any weights and any input, in every way that a model predicts."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL, make_learner, make_loaders, make_table

import fasttab.all as ft

MONOTONE = {"x": 1, "count": -1}
KINDS = {  # The options of the loaders and of the learner, and the quantity that is constrained
    "mixture": ({"y_block": ft.MixtureBlock(2)}, {}, lambda pred: pred.y),
    "log1p": ({}, {"target_transform": "log1p"}, lambda pred: pred.y),
    "count": ({"y_block": ft.CountBlock()}, {}, lambda pred: pred.y),
    "tweedie": ({"y_block": ft.TweedieBlock()}, {}, lambda pred: pred.y),
    "ordinal": ({"y_block": ft.OrdinalBlock()}, {}, lambda pred: pred.iloc[:, 3:].sum(axis=1)),
    "survival": ({"y_block": ft.SurvivalBlock("event")}, {}, lambda pred: pred.y),
}


def make_frame(row_count=400, seed=0):
    """A table that contradicts `MONOTONE`, with missing values, outliers and integers whose single values matter."""
    rng = np.random.default_rng(seed)
    df = make_table(row_count, seed).assign(count=rng.integers(100, size=row_count))
    df["y"] += np.sin(3 * df.x) * 3 - 2 * df.x + df["count"] / 20 + 4 * (df["count"] % 7 == 0)
    df["label"] = np.where(df.y > df.y.median(), "high", "low")
    df.loc[:9, "x"] = [np.nan] * 8 + [-9999, 1e6]
    return df


def make_sweep(df, column, seed=0, row_count=12):
    """Random rows, some far outside the training range, each repeated for ascending values of `column`."""
    rng = np.random.default_rng(seed)
    rows = df[["g", "x", "z", "count"]].sample(row_count, random_state=seed).astype({"count": float})
    rows[["x", "z", "count"]] *= rng.choice([1, 1, 1, -5, 1e9, np.nan], (row_count, 3))
    rows["g"] = rows.g.where(rng.random(row_count) < 0.8, "unseen")
    extremes = np.outer([-1, 1], 10.0 ** np.array([-30, 1, 2, 3, 6, 20, 300])).ravel()
    values = np.sort([*extremes, *df[column].dropna().sample(40, random_state=seed), *rng.normal(0, 3, 20), 0, 0])
    return rows.iloc[np.arange(row_count).repeat(len(values))].assign(**{column: np.tile(values, row_count)})


def compute_steps(predict, df, column, seed=0):
    """The changes of `predict` along the sweeps of `column`, relative to each sweep's magnitude."""
    values = np.asarray(predict(make_sweep(df, column, seed)), float).reshape(12, -1)
    assert np.isfinite(values).all()
    return np.diff(values) / np.abs(values).max(1, keepdims=True).clip(1)


def assert_monotone(predict, df, seed=0, monotone=MONOTONE):
    for column, sign in monotone.items():
        steps = sign * compute_steps(predict, df, column, seed)
        assert steps.min() > -2e-6 and steps.max() > 0  # Equal rows of a batch can differ by float32 rounding


def randomize_weights(learn, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in learn.model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter.device)


pytestmark = pytest.mark.filterwarnings("ignore:.*(training range|training rows)")


@pytest.mark.parametrize("arch", SMALL)
def test_constraints_hold_for_random_weights(arch):
    df = make_frame()
    for seed, (y, column) in enumerate([("y", "y"), ("label", "label_proba_low")]):
        learn = make_learner(make_loaders(df, y), arch=arch, monotone=MONOTONE, seed=seed)
        randomize_weights(learn, seed)
        assert_monotone(lambda rows: learn.predict_df(rows)[column], df, seed)  # noqa: B023


def test_statistics_of_a_constrained_column_are_hidden():
    df = make_frame(2000)
    dls = make_loaders(df, bs=256)
    assert "count_mean0" in dls.encoder.cont_names
    unconstrained, constrained = (make_learner(dls, 2, monotone=monotone) for monotone in (None, MONOTONE))
    assert compute_steps(lambda rows: unconstrained.predict_df(rows).y, df, "count").max() > 0.01
    assert_monotone(lambda rows: constrained.predict_df(rows).y, df)


def test_constraints_hold_after_export_and_in_an_ensemble():
    df = make_frame()
    learn = make_learner(make_loaders(df), arch="pack", monotone=MONOTONE, target_range="auto")
    ensemble = learn.cross_validate(2, lambda fold: fold.fit_auto(2, refit=True))
    for suffix in "pkl", "safetensors":
        ensemble.export(f"model.{suffix}")
        loaded = ft.load_learner(f"model.{suffix}")
        pd.testing.assert_frame_equal(loaded.predict_df(df), ensemble.predict_df(df), atol=1e-4)
    assert_monotone(lambda rows: loaded.predict_df(rows).y, df)


def test_constraints_hold_in_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    df = make_frame()
    learn = make_learner(make_loaders(df), 1, monotone=MONOTONE)
    session = onnxruntime.InferenceSession(learn.export_onnx())

    def predict(rows):
        inputs = {name: rows[name].to_numpy(object if name == "g" else float) for name in learn.encoder.inputs}
        return session.run(["y"], inputs)[0]

    np.testing.assert_allclose(predict(df), learn.predict_df(df).y, atol=1e-3)
    assert_monotone(predict, df)


@pytest.mark.parametrize("kind", KINDS)
def test_constraints_hold_for_each_target_kind(kind):
    loader_options, learner_options, predict = KINDS[kind]
    df = make_frame()
    df["y"] = (df.y - df.y.min()).floordiv(4)
    df = df.assign(y=df.y + 1, event=df.index % 3 > 0) if kind == "survival" else df
    learn = make_learner(make_loaders(df, **loader_options), 1, arch="pack", monotone=MONOTONE, **learner_options)
    randomize_weights(learn, 0)
    assert_monotone(lambda rows: predict(learn.predict_df(rows)), df)


def test_a_target_without_a_constraint_uses_the_column_freely():
    df = make_table(1500)
    df = df.assign(y=df.x + df.x * df.z.abs(), wave=np.abs(df.x))
    learn = make_learner(make_loaders(df, ["y", "wave", "g"], bs=64), 8, monotone={"y": {"x": 1}})
    pred = learn.predict_df(df)
    assert (pred.wave - df.wave).std() < 0.2 * df.wave.std() and (pred.y - df.y).std() < 0.2 * df.y.std()
    assert learn.predict_df({"x": np.linspace(-9, 9, 50), "z": np.ones(50)}).y.is_monotonic_increasing


def test_constrained_columns_interact_when_no_other_column_exists():
    df = pd.DataFrame(np.random.default_rng(0).random((1500, 2)), columns=["a", "b"])
    df["y"] = df.a * df.b
    learn = make_learner(make_loaders(df, bs=64), 8, monotone={"a": 1, "b": 1})
    assert (learn.predict_df(df).y - df.y).std() < 0.04  # The best additive model leaves 1/12


@pytest.mark.parametrize(
    ("y", "monotone", "message"),
    [
        ("y", {"g": 1}, "'g', which is a categorical column"),
        ("y", {"w": 1}, r"'w', which is not among the numeric feature columns \['x', 'z'\]"),
        ("y", {"y": 1}, "'y', which is not among"),
        ("y", {"x": 2}, "gives 2 for 'x'"),
        ("y", {"other": {"x": 1}}, "'other', which is not a target"),
        ("y", {"y": {"x": 1}, "z": 1}, "expected {column: 1 or -1}"),
        ("y", ["x"], "expected {column: 1 or -1}"),
        ("g", {"x": 1}, "monotone.*'g'"),
    ],
    ids=["category", "unknown column", "target as column", "sign", "unknown target", "mixed", "list", "multiclass"],
)
def test_invalid_constraints_are_rejected(y, monotone, message):
    with pytest.raises(ValueError, match=message):
        make_learner(make_loaders(y=y), monotone=monotone)


def test_a_custom_proc_is_rejected():
    class NegateColumn(ft.TabularProc):
        def encodes(self, to):
            to["x"] = -to["x"]

    with pytest.raises(ValueError, match="cannot be guaranteed through NegateColumn"):
        make_learner(make_loaders(procs=[NegateColumn]), monotone={"x": 1})
