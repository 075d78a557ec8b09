"""scikit-learn estimators as members of an `Ensemble`."""

import os

import numpy as np
import pandas as pd
import pytest
from helpers import make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OutputCodeClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR, LinearSVC

import fasttab.all as ft
from fasttab.ensemble.averaging import Ensemble
from fasttab.ensemble.estimator_member import fit_estimator

BOOSTERS = {  # The module, the prefix of its classes, options, and a function that counts a fitted model's iterations
    "lightgbm": ("LGBM", {"n_jobs": 1}, lambda model: model.booster_.num_trees()),
    "xgboost": ("XGB", {"n_jobs": 1}, lambda model: model.get_booster().num_boosted_rounds()),
    "catboost": ("CatBoost", {"thread_count": 1, "depth": 3}, lambda model: model.tree_count_),
}


def make_boosters(library, iteration_count):
    if library == "sklearn":
        classes = HistGradientBoostingRegressor, HistGradientBoostingClassifier
        return [cls(max_iter=iteration_count, learning_rate=0.3) for cls in classes]
    prefix, options, _ = BOOSTERS[library]
    classes = [getattr(pytest.importorskip(library), prefix + suffix) for suffix in ("Regressor", "Classifier")]
    return [cls(n_estimators=iteration_count, learning_rate=0.3, **options) for cls in classes]


def make_irregular_table(n, seed):
    """Reserved characters in names, 300 ids, and a missing value that matters. `label` has three classes."""
    df = make_table(n, seed).assign(user=np.random.default_rng(seed).integers(300, size=n).astype(str))
    df["y"] += 6 * (is_missing := df.index % 5 == 0)
    df["label"] = pd.cut(df.y, [-np.inf, 3, 8, np.inf], labels=["low", "mid", "high"]).astype(str)
    df["z"] = df.z.mask(is_missing)
    return df.rename(columns={"g": 'g: {"a"}', "x": "x [m]", "z": "x <m]"})


def get_estimator(member):
    return next(columns for columns in member.models if columns)[0].estimator


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("library", ["sklearn", *BOOSTERS])
def test_boosted_trees_use_categories_and_missing_values(library, capfd):
    df, test = make_irregular_table(1500, 0), make_irregular_table(200, 1)
    df = df.assign(y=df.y.mask(df.index % 11 == 0), label=df.label.mask(df.index % 7 == 0), w=1.0 + df.index % 2)
    dls = make_loaders(df, ["y", "label"], cat_names=['g: {"a"}', "user"], weight_name="w", valid_pct=0)
    estimators = make_boosters(library, 30)
    parameters = [estimator.get_params() for estimator in estimators]
    ensemble = Ensemble([fit_estimator(estimator, dls) for estimator in estimators])
    assert capfd.readouterr() == ("", "") and not os.listdir()
    assert repr([estimator.get_params() for estimator in estimators]) == repr(parameters)
    test.loc[0, "user"] = "unseen"
    frame = ensemble.learners[0].layout.build_frame(ensemble.learners[0].encode(test).tensors())
    assert frame.dtypes.eq("category").sum() == 2 and frame.isna().sum().sum() == 40
    predictions = ensemble.predict_df(test)
    assert (predictions.y - test.y).abs().mean() < 0.5 and (predictions.label == test.label).mean() > 0.9
    assert_frame_equal(ensemble.predict_df(test[3:4]), predictions[3:4])
    assert_frame_equal(ensemble.predict_df(test[:0]), predictions[:0])
    ensemble.export("model.pkl")
    assert_frame_equal(ft.load_learner("model.pkl").predict_df(test), predictions)


@pytest.mark.parametrize("library", BOOSTERS)
@pytest.mark.parametrize("valid_pct", [0, 0.2])
def test_boosted_trees_stop_early_on_noise(library, valid_pct):
    dls = make_loaders(make_table().assign(y=np.random.default_rng(5).normal(size=400)), valid_pct=valid_pct, seed=0)
    assert BOOSTERS[library][2](get_estimator(fit_estimator(make_boosters(library, 2000)[0], dls))) < 200


def test_catboost_with_list_parameters_and_linear_xgboost_are_fitted():
    catboost, xgboost = map(pytest.importorskip, ("catboost", "xgboost"))
    for estimator in (
        catboost.CatBoostClassifier(20, thread_count=1, cat_features=["g"], class_weights=[1, 2]),
        xgboost.XGBClassifier(booster="gblinear", n_jobs=1),
    ):
        labels = fit_estimator(estimator, make_loaders(y="label")).predict_df(make_table()).label
        assert (labels == make_table().label).mean() > 0.9


def test_estimators_that_cannot_stop_early_train_on_all_rows():
    forest = pytest.importorskip("xgboost").XGBRFRegressor(n_estimators=5, n_jobs=1)
    assert fit_estimator(forest, make_loaders()).predict_df(make_table()).y.corr(make_table().y) > 0.95
    assert get_estimator(fit_estimator(KNeighborsRegressor(), make_loaders())).n_samples_fit_ == 400


def test_linear_member_matches_scikit_learn_with_weights_and_missing_labels():
    df = make_table().drop(columns="label").assign(y=lambda d: (d.y + d.z**2).mask(d.index % 6 == 0))
    df["w"] = np.random.default_rng(0).integers(4, size=400)
    x, labelled = pd.get_dummies(df[["g", "x", "z"]], drop_first=True), df.y.notna()
    expected = LinearRegression().fit(x[labelled], df.y[labelled], df.w[labelled]).predict(x)
    for estimator in LinearRegression(), make_pipeline(StandardScaler(), LinearRegression()):
        member = fit_estimator(estimator, make_loaders(df, weight_name="w"))
        np.testing.assert_allclose(member.predict_df(df).y, expected, atol=1e-3)


def test_estimator_without_sample_weight_respects_weights():
    df = pd.DataFrame({"x": np.arange(100.0), "y": [0.0, 1.0] * 50, "w": [1.0, 4.0] * 50})
    for options in {"weight_name": "w"}, {"wgts": df.w, "cont_names": "x"}:
        member = fit_estimator(KNeighborsRegressor(100), make_loaders(df, valid_pct=0, **options))
        assert member.predict_df(df).y[0] == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        RandomForestClassifier(20),
        KNeighborsClassifier(),
        LinearSVC(),
        RidgeClassifier(),
        OutputCodeClassifier(LogisticRegression(), code_size=6),
        GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression()), {"logisticregression__C": [1, 10]}, cv=2),
        make_pipeline(
            make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["my g"]), ("passthrough", ["x"])),
            LogisticRegression(),
        ),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_classifier_handles_absent_and_rare_classes(estimator):
    df = make_table().rename(columns={"g": "my g"}).assign(z=lambda d: d.z.mask(d.z > 1), w=lambda d: 1.0 + d.index % 2)
    df.loc[1, "label"] = "rare"
    block = ft.CategoryBlock(["absent", "high", "rare", "low"], sort=False)
    predictions = fit_estimator(estimator, make_loaders(df, "label", y_block=block, weight_name="w")).predict_df(df)
    probabilities = predictions.filter(like="proba")
    assert (predictions.label == df.label).mean() > 0.9 and probabilities.label_proba_absent.between(1e-9, 1e-5).all()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)


def test_each_target_uses_the_members_that_support_it():
    df = make_table().assign(spread=lambda d: d.y, flag=lambda d: d.x > 0, constant=3.0)
    df["tags"] = [["up"] * (z > 0) + ["any"] for z in df.z]
    blocks = {"spread": ft.MixtureBlock(2), "flag": ft.MultiCategoryBlock}
    learn = make_learner(make_loaders(df, ["y", "spread", "flag", "tags", "constant"], y_block=blocks))
    members = [learn, fit_estimator(SVR(), learn.dls), fit_estimator(LogisticRegression(), learn.dls)]
    ensemble = Ensemble(members, [1e-6, 1, 1])
    np.testing.assert_allclose(ensemble.weights, [[0, 1, 0, 0, 0], [1, 0, 0, 0, 1], [0, 0, 1, 1, 0]], atol=1e-5)
    predictions = ensemble.predict_df(df)
    assert (predictions.y - df.y).abs().mean() < 0.3 and np.allclose(predictions.constant, 3)
    assert (predictions.flag == df.flag).mean() > 0.95 and (predictions.tags.map(set) == df.tags.map(set)).mean() > 0.95
    np.testing.assert_allclose(predictions.spread, learn.predict_df(df).spread, atol=1e-5)
    with pytest.raises(ValueError, match=r"No member that can predict \['spread'\]"):
        Ensemble(members[1:])
    with pytest.raises(ValueError, match="predicts only some"):
        members[1].predict_df(df)
    with pytest.raises(ValueError, match="cannot store the member SVR. Export to .pkl"):
        ensemble.export("model.safetensors")


@pytest.mark.parametrize(
    ("estimator", "message"),
    [(LogisticRegression(), "can predict none"), (StandardScaler(), "can predict none"), (SVR, "not an instance")],
    ids=["classifier", "transformer", "class"],
)
def test_unsuitable_estimator_is_rejected(estimator, message):
    with pytest.raises(ValueError, match=message):
        fit_estimator(estimator, make_loaders())


@pytest.mark.parametrize("estimator", [RandomForestClassifier(3), make_pipeline(RandomForestClassifier(3))], ids=str)
def test_seed_makes_a_fit_reproducible(estimator):
    first, second, other = (
        fit_estimator(estimator, make_loaders(y="label"), seed=seed).predict_df(make_table(seed=1))
        for seed in (1, 1, 2)
    )
    assert first.equals(second) and not first.equals(other)
