"""An `Ensemble` has a learner's prediction, explanation, plot and export methods."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CROSS_DEVICE_TOLERANCE, SMALL, make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from safetensors import safe_open
from sklearn import metrics as skm
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from test_workflows import run_onnx

import fasttab.all as ft
from fasttab.ensemble.averaging import Ensemble, Fold
from fasttab.ensemble.estimator_member import fit_estimator
from fasttab.preprocessing.encoder import Encoder

TARGET_NAMES = ["y", "label", "spread"]
WEIGHTS = np.array([[3, 1, 1], [0, 2, 1], [1, 1, 0], [0, 0, 0], [1, 0, 2]])


def make_frame(seed=0):
    """Only the first half has the level `dog` and a missing `z`, so the halves have different encoders."""
    df = make_table(240, seed).assign(spread=lambda d: 2 * d.y)
    df.loc[:5, "g"], df.loc[5:15, "z"] = "dog", np.nan
    return df


@pytest.fixture(scope="module")
def members():
    df = make_frame()
    loaders = [
        make_loaders(part, TARGET_NAMES, y_block={"spread": ft.MixtureBlock(2)}) for part in (df[:120], df[120:])
    ]
    return [make_learner(loaders[i % 2], 8, arch=a, seed=i) for i, a in enumerate(["mlp", "gandalf"] * 2 + ["pack"])]


@pytest.fixture
def ensemble(members):
    return Ensemble(members, WEIGHTS)


def test_prediction_is_the_weighted_mean_for_each_target(members, ensemble):
    df = make_frame(1)
    predictions, fractions = [member.predict_df(df) for member in members], WEIGHTS / WEIGHTS.sum(0)
    actual = ensemble.predict_df(df)
    for column, weights in zip(["y", "label_proba_low", "spread"], fractions.T):
        np.testing.assert_allclose(actual[column], weights @ [p[column] for p in predictions], atol=1e-4)
    distributions = [member.predict_dist(df) for member in members]
    second_moment = fractions[:, 2] @ [(d.std.square() + d.mean.square()).numpy() for d in distributions]
    np.testing.assert_allclose(ensemble.predict_dist(df).std ** 2, second_moment - actual.spread**2, atol=1e-2)
    row, _, outputs = ensemble.predict(df.iloc[7])
    assert row.items.label[0] == actual.label[7] and outputs[0].item() == pytest.approx(actual.y[7], abs=1e-4)
    outputs, y = ensemble.get_preds(dl=ensemble.dls.test_dl(df))
    np.testing.assert_allclose(torch.stack([outputs[:, 0], y[:, 0]]), [actual.y, df.y], atol=1e-4)


def test_nested_ensemble_is_flattened(members, ensemble):
    df = make_frame(1)
    expected = 0.75 * ensemble.predict_df(df).y + 0.25 * members[3].predict_df(df).y
    np.testing.assert_allclose(Ensemble([ensemble, members[3]], [3, 1]).predict_df(df).y, expected, atol=1e-4)


def test_rows_are_encoded_once_per_encoder_and_unweighted_members_are_dropped(members, ensemble, monkeypatch):
    encoders, transform = [], Encoder.transform
    monkeypatch.setattr(Encoder, "transform", lambda self, *args: (encoders.append(self), transform(self, *args)))
    ensemble.predict_df(make_frame())
    assert len(encoders) == 2 and ensemble.learners == members[:3] + members[4:]


@pytest.mark.parametrize("suffix", ["pkl", "safetensors"])
def test_export_stores_weights_metadata_and_each_encoder_once(members, ensemble, suffix):
    ensemble.metadata["note"] = {"values": [1, 2.5, float("inf")], "name": "é"}
    ensemble.scores = pd.DataFrame({"rmse": [0.5, np.nan]}, pd.Index(["y", ("a", 1)], name="target"))
    ensemble.leaderboard = pd.DataFrame({"weight": [0.25, 0.75], "error": [None, "failed"]}, ["mlp", "pack"])
    ensemble.oof, ensemble.folds = make_frame(), [Fold(members, make_frame())]
    ensemble.export(f"model.{suffix}")
    for loaded in ft.load_learner(f"model.{suffix}"), pickle.loads(pickle.dumps(ensemble.stored())):
        assert loaded.metadata["note"] == ensemble.metadata["note"] and loaded.oof is None and not loaded.folds
        assert (len(loaded.learners), len(loaded.get_encoders())) == (4, 2)
        assert_frame_equal(loaded.scores, ensemble.scores)
        assert_frame_equal(loaded.leaderboard, ensemble.leaderboard)
        predictions = (model.predict_df(make_frame(1), [0.9]) for model in (loaded, ensemble))
        assert_frame_equal(*predictions, **CROSS_DEVICE_TOLERANCE)
    if suffix == "safetensors":
        with safe_open("model.safetensors", "pt") as file:
            assert [m["encoder"] for m in json.loads(file.metadata()["description"])["models"][2:]] == [0, 0]


def test_single_member_and_learner_keep_their_type_and_metadata():
    learn = make_learner()
    for model in learn, Ensemble([learn]):
        model.metadata["name"] = type(model).__name__
        model.export("model.safetensors")
        loaded = ft.load_learner("model.safetensors")
        assert type(loaded) is type(model) and loaded.metadata == model.metadata
    loaded.metadata["function"] = make_frame
    with pytest.raises(ValueError, match="cannot store make_frame in metadata"):
        loaded.export("model.safetensors")


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, 2], "shape"), ([1, -1, 1, 1, 1], "at least 0"), ([np.nan] * 5, "finite"), ([[1, 0, 1]] * 5, r"\['label'\]")],
    ids=["shape", "negative", "nan", "zero"],
)
def test_invalid_weights_are_rejected(members, weights, message):
    with pytest.raises(ValueError, match=message):
        Ensemble(members, weights)


def test_members_with_different_class_orders_are_rejected():
    blocks = [ft.CategoryBlock(vocab, sort=False) for vocab in (["high", "low"], ["low", "high"])]
    with pytest.raises(ValueError, match="same targets and classes"):
        Ensemble([make_learner(make_loaders(y="label", y_block=block)) for block in blocks])


def test_attributions_are_the_weighted_mean_of_the_members(members, ensemble):
    df = make_frame(1)
    actual, *parts = (model.explain(df[:9], background=df[9:], n_samples=6) for model in (ensemble, *members))
    for output, weights in zip(["y", "label_proba_low", "spread"], (WEIGHTS / WEIGHTS.sum(0)).T):
        assert_frame_equal(actual[output], sum(w * part[output] for w, part in zip(weights, parts)), atol=1e-4)


def test_importance_matches_column_permutation_with_members_of_different_columns():
    df, valid = make_table(), make_table(4000, seed=3)
    ensemble = Ensemble([fit_estimator(LinearRegression(), make_loaders(df[[name, "y"]])) for name in ("x", "g")])
    importance = ensemble.feature_importance(valid).y * ensemble.targets[0].std ** 2
    for name in "x", "g":
        frames = valid.assign(**{name: valid[name][::-1].to_numpy()}), valid
        errors = [skm.mean_squared_error(valid.y, ensemble.predict_df(rows).y) for rows in frames]
        assert importance[name] == pytest.approx(errors[0] - errors[1], rel=0.1, abs=0.1)
    attributions = ensemble.explain(valid[:5], background=df, n_samples=2)
    np.testing.assert_allclose(
        attributions.sum(axis=1) + attributions.attrs["baseline"], ensemble.predict_df(valid[:5]).y, atol=1e-4
    )
    with pytest.raises(ValueError, match="no embeddings"):
        ensemble.embed(df)
    with pytest.raises(ValueError, match="cannot convert the member LinearRegression"):
        ensemble.export_onnx()


def test_default_rows_are_out_of_fold():
    rng = np.random.default_rng(0)
    df = make_table().assign(y=rng.normal(size=400), label=rng.choice(["high", "low"], 400))
    folds, estimators = [], (DecisionTreeRegressor(), DecisionTreeClassifier())  # They memorise their training rows
    for training_rows, test_rows in (df[:200], df[200:]), (df[200:], df[:200]):
        dls = make_loaders(training_rows, ["y", "label"], valid_pct=0)
        folds.append(Fold([fit_estimator(estimator, dls) for estimator in estimators], test_rows))
    ensemble = Ensemble([member for fold in folds for member in fold.members])
    for method in ensemble.plot_confusion, ensemble.plot_predictions, ensemble.feature_importance:
        with pytest.raises(ValueError, match="Pass rows="):
            method()
    ensemble.folds = folds
    oof = pd.concat([Ensemble(fold.members).predict_df(fold.rows) for fold in folds]).sort_index()
    assert (ensemble.plot_confusion().images[0].get_array() == skm.confusion_matrix(df.label, oof.label)).all()
    assert ensemble.plot_predictions()[1].get_title() == f"RMSE {skm.root_mean_squared_error(df.y, oof.y):.4g}"
    assert ensemble.feature_importance().y.abs().max() < 0.25 < ensemble.feature_importance(df).y.x


def test_plots_and_embeddings_use_every_member(members, ensemble):
    df = make_frame()
    ensemble.folds = [Fold(members[::2], df[120:]), Fold(members, df[:120])]
    names = "importance", "predictions", "confusion", "calibration", "intervals"
    assert all(ax.has_data() for name in names for ax in np.ravel(getattr(ensemble, f"plot_{name}")()))
    assert len(ensemble.plot_target_losses().lines) == 4 * 3
    line = ensemble.plot_dependence("x", n_values=3)[0].lines[0]
    expected = [ensemble.predict_df(df.assign(x=x)).y.mean() for x in line.get_xdata()]
    np.testing.assert_allclose(line.get_ydata(), expected, atol=1e-4)
    np.testing.assert_allclose(ensemble.embed(df), np.hstack([m.embed(df) for m in ensemble.learners]), atol=1e-5)
    first, second = (member.embeddings("g") for member in members[:2])
    assert Ensemble(members[:2]).embeddings("g").loc["dog"].tolist() == [*first.loc["dog"], *second.loc["#na#"]]
    importance = Ensemble(members[1::2], [3, 1]).feature_importance(df, "model")
    first, second = (member.feature_importance(df, "model") for member in members[1::2])
    assert_frame_equal(importance, 0.75 * first + 0.25 * second, check_like=True)


def test_ensemble_has_the_prediction_methods_of_a_learner():
    prefixes = "predict", "plot", "export", "explain", "embed", "feature_"
    names = {name for name in dir(ft.TabularLearner) if name.startswith(prefixes)}
    assert names - set(dir(Ensemble)) == {"predict_table"}  # Its argument is the table of one encoder


def test_onnx_graph_matches_predict_df_for_every_architecture(members):
    archs = [arch for arch in SMALL if arch not in {member.get_name() for member in members}]
    learners = [*members, *(make_learner(members[i % 2].dls, arch=arch) for i, arch in enumerate(archs))]
    ensemble = Ensemble(learners, np.vstack([WEIGHTS, np.ones((len(archs), 3))]))
    df = make_frame(1).assign(g=lambda d: d.g.mask(d.index % 9 == 0, "new"))
    df.loc[20:22, "x"] = [np.nan, 1e30, -7]
    path = ensemble.export_onnx()
    for rows in df, df[:1]:
        assert_frame_equal(run_onnx(path, rows), ensemble.predict_df(rows), check_dtype=False, atol=1e-4)
