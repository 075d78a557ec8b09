"""Metric names, `metric=` and decision rules, compared with scikit-learn."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics as skm
import torch
from fastai.metrics import CohenKappa, F1Score, FBeta, RocAuc, accuracy, mae, msle
from helpers import make_learner, make_loaders

from fasttab.all import (
    Callback,
    CategoryBlock,
    CombinedLoss,
    FastTabClassifier,
    MixtureBlock,
    OrdinalBlock,
    SurvivalBlock,
    TweedieBlock,
    load_learner,
)
from fasttab.targets.base import Targets
from fasttab.targets.classification import ClassTarget
from fasttab.targets.regression import RegressionTarget
from fasttab.training import row_errors
from fasttab.training.criterion import SelectionCriterion, TargetCriterion

BINARY, GRADES = ClassTarget("y", ("no", "yes")), ClassTarget("y", (1, 2, 3, 4))
PRICE = RegressionTarget("y", high=500.0)
compute_kappa = partial(skm.cohen_kappa_score, weights="quadratic")


def make_noisy_table(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    df = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    score = df.a + rng.normal(size=row_count)
    grade = np.digitize(score, [-2, -0.5, 1.5]) + 1
    tags = [["red"] * (s > 1.5) + ["blue"] * (b > 1) for s, b in zip(score, df.b + rng.normal(size=row_count))]
    return df.assign(churn=np.where(score > 1.7, "yes", "no"), grade=grade, price=np.exp(3 + score), tags=tags)


TRAIN, TEST = make_noisy_table(), make_noisy_table(3000, 1)


def make_target_learner(y_names, y_block=None, df=TRAIN, **kwargs):
    names = y_names if isinstance(y_names, list) else [y_names]
    return make_learner(make_loaders(df[["a", "b", *names]], y_names, y_block=y_block, bs=128), **kwargs)


def test_metric_names_match_scikit_learn():
    names = {
        "churn": ["auc", "log_loss", "f1", "mcc", "balanced_accuracy", "average_precision", "neg_brier_score"],
        "grade": ["auc", "accuracy", "f1", "qwk", "map@2", "f1_weighted"],
        "price": ["rmse", "mae", "rmsle", "mape", "r2", "neg_median_absolute_error"],
    }
    learn = make_target_learner(list(names), {"grade": CategoryBlock()}, metrics=names, epochs=2)
    df = TRAIN.iloc[480:]
    pred = learn.predict_df(df)
    is_churn, p, grade_p = df.churn == "yes", pred.churn_proba_yes, pred.filter(like="grade_proba").to_numpy()
    ranks = (grade_p > grade_p[np.arange(len(df)), df.grade - 1][:, None]).sum(1) + 1
    expected = [
        *(skm.roc_auc_score(is_churn, p), skm.log_loss(is_churn, p), skm.f1_score(is_churn, p > 0.5)),
        *(skm.matthews_corrcoef(is_churn, p > 0.5), skm.balanced_accuracy_score(is_churn, p > 0.5)),
        *(skm.average_precision_score(is_churn, p), -skm.brier_score_loss(is_churn, p)),
        *(skm.roc_auc_score(df.grade, grade_p, multi_class="ovr"), skm.accuracy_score(df.grade, pred.grade)),
        *(skm.f1_score(df.grade, pred.grade, average="macro"), compute_kappa(df.grade, pred.grade)),
        *(np.mean((ranks <= 2) / ranks), skm.f1_score(df.grade, pred.grade, average="weighted")),
        *(skm.root_mean_squared_error(df.price, pred.price), skm.mean_absolute_error(df.price, pred.price)),
        skm.root_mean_squared_log_error(df.price, pred.price.clip(0)),
        *(skm.mean_absolute_percentage_error(df.price, pred.price), skm.r2_score(df.price, pred.price)),
        -skm.median_absolute_error(df.price, pred.price),
    ]
    assert list(learn.validate()[1:]) == pytest.approx(expected, rel=1e-4)
    assert [metric.is_lower_better(learn) for metric in learn.metrics[:3]] == [False, True, False]
    learn.export()
    assert [metric.name for metric in load_learner("export.pkl").metrics[:2]] == ["churn_auc", "churn_log_loss"]


IDENTIFIED_METRICS = {
    "auc": ("auc", BINARY, row_errors.compute_ranking_errors, False),
    "fastai_auc": (RocAuc(), BINARY, row_errors.compute_ranking_errors, False),
    "multiclass_auc": ("auc", GRADES, row_errors.compute_default_losses, False),
    "neg_log_loss": ("neg_log_loss", GRADES, row_errors.compute_default_losses, False),
    "map": ("map@3", GRADES, row_errors.compute_default_losses, False),
    "average_precision": ("average_precision", BINARY, None, False),
    "top_k": (skm.top_k_accuracy_score, GRADES, None, False),
    "fastai_accuracy": (accuracy, GRADES, row_errors.compute_brier_scores, False),
    "fastai_f2": (FBeta(2), BINARY, row_errors.compute_brier_scores, False),
    "fastai_kappa": (CohenKappa(weights="quadratic"), GRADES, row_errors.compute_squared_errors, False),
    "numeric_kappa": (compute_kappa, PRICE, row_errors.compute_squared_errors, False),
    "r2": ("r2", PRICE, row_errors.compute_squared_errors, False),
    "fastai_mae": (mae, PRICE, row_errors.compute_absolute_errors, True),
    "fastai_msle": (msle, PRICE, row_errors.compute_squared_log_errors, True),
    "neg_mape": ("neg_mean_absolute_percentage_error", PRICE, row_errors.compute_relative_errors, False),
    "function": (lambda pred, y: (pred - y).abs().pow(3).mean(), PRICE, None, True),
}


@pytest.mark.parametrize("name", IDENTIFIED_METRICS)
def test_metric_is_identified_by_its_values(name):
    metric, target, expected_errors, is_lower_better = IDENTIFIED_METRICS[name]
    criterion = TargetCriterion(metric, target)
    assert (criterion.row_errors, criterion.is_lower_better) == (expected_errors, is_lower_better)


@pytest.mark.parametrize(
    "metric", ["auc", "average_precision", skm.average_precision_score], ids=["auc", "ap", "function"]
)
def test_error_uses_weights_and_skips_missing_labels(metric):
    p, y, weight = torch.rand(2, 300), torch.randint(2, (300, 1)), torch.rand(300) * (torch.arange(300) > 9)
    y[-20:] = -100
    errors = TargetCriterion(metric, BINARY).compute_error(torch.stack([1 - p, p], -1), y, weight)
    score = skm.roc_auc_score if metric == "auc" else skm.average_precision_score
    expected = [(metric == "auc") - score(y[:-20], scores[:-20], sample_weight=weight[:-20]) for scores in p]
    assert errors.tolist() == pytest.approx(expected, abs=1e-3)


def test_threshold_from_few_rows_beats_empirical_threshold():
    p = (1.5 * torch.randn(20_000) - 2).sigmoid()
    pred, y = torch.stack([1 - p, p], 1), torch.bernoulli(p).long()
    criterion, gains = TargetCriterion("f1", BINARY), []
    for rows in torch.arange(1200).split(100):
        precisions, recalls, thresholds = skm.precision_recall_curve(y[rows], p[rows])
        empirical = thresholds[(precisions * recalls / (precisions + recalls + 1e-9))[:-1].argmax()]
        fitted = criterion.fit_rule(pred[rows], y[rows, None])["threshold"]
        gains.append(skm.f1_score(y, p > fitted) - skm.f1_score(y, p > empirical))
    assert np.mean(gains) > 0.01


def test_threshold_corrects_miscalibrated_probabilities():
    logits = 1.5 * torch.randn(1500) - 2
    p, y = (logits + 2).sigmoid(), torch.bernoulli(logits.sigmoid()).long()
    rule = TargetCriterion("accuracy", BINARY).fit_rule(torch.stack([1 - p, p], 1), y[:, None])
    assert rule["threshold"] == pytest.approx(1 / (1 + np.exp(-2)), abs=0.05)


def test_cross_fitted_label_does_not_depend_on_its_own_row():
    pred, y = torch.randn(40, 2).softmax(1), torch.randint(2, (40, 1))
    criterion = TargetCriterion("mcc", BINARY)
    is_first_fold = torch.randperm(40, generator=torch.Generator().manual_seed(0)) % 4 == 0
    first, second = (criterion.cross_fit_labels(pred, y.masked_fill(is_first_fold[:, None], code)) for code in (0, 1))
    assert first[is_first_fold].equal(second[is_first_fold]) and not first.equal(second)


@pytest.mark.parametrize("arch", ["mlp", "pack"])
def test_threshold_applies_to_every_prediction_path(arch):
    learn = make_target_learner("churn", arch=arch, metrics=[FBeta(2), accuracy, "auc"])
    learn.fit_auto(8, metric=skm.make_scorer(skm.fbeta_score, beta=2, pos_label="yes"))
    pred, is_churn = learn.predict_df(TEST), TEST.churn == "yes"
    p, labels = pred.churn_proba_yes, pred.churn == "yes"
    assert skm.fbeta_score(is_churn, labels, beta=2) > skm.fbeta_score(is_churn, p > 0.5, beta=2) + 0.1
    assert p.mean() == pytest.approx(is_churn.mean(), abs=0.04)
    assert labels.equals(p > learn.metadata["decisions"][0]["threshold"])
    dl = learn.dls.test_dl(TEST)
    assert learn.get_preds(dl=dl, with_decoded=True)[2].tolist() == labels.tolist()
    expected = skm.fbeta_score(is_churn, labels, beta=2), (is_churn == labels).mean(), skm.roc_auc_score(is_churn, p)
    assert tuple(learn.validate(dl=dl)[1:]) == pytest.approx(expected, rel=1e-4)
    assert learn.predict(TEST[labels & (p < 0.5)].iloc[0])[1] == 1
    assert learn.plot_confusion(rows=TEST).images[0].get_array()[:, 1].sum() == labels.sum()
    learn.export("model.safetensors")
    learn.save("weights")
    for restored in (load_learner("model.safetensors"), make_target_learner("churn", arch=arch).load("weights")):
        assert restored.predict_df(TEST).churn.equals(pred.churn)
    learn.fit_auto(1)
    assert "decisions" not in learn.metadata


def test_onnx_applies_each_kind_of_rule():
    onnxruntime = pytest.importorskip("onnxruntime")
    df = TRAIN.assign(kind=TRAIN.grade.astype(str), rank=TRAIN.grade.astype(str))
    metrics = {"churn": "f1", "grade": "qwk", "kind": "balanced_accuracy", "rank": "qwk"}
    learn = make_target_learner(list(metrics), df=df)
    learn.fit_auto(3, metric=metrics)
    assert [next(iter(rule)) for rule in learn.metadata["decisions"]] == ["threshold", "cuts", "offsets", "cuts"]
    session = onnxruntime.InferenceSession(learn.export_onnx())
    outputs = session.run(list(metrics), {name: TEST[name].to_numpy()[:200] for name in "ab"})
    assert [values.tolist() for values in outputs] == learn.predict_df(TEST[:200])[list(metrics)].T.to_numpy().tolist()


@pytest.mark.parametrize("block", [None, CategoryBlock(), MixtureBlock()], ids=["numeric", "classes", "mixture"])
def test_cut_points_increase_kappa(block):
    learn = make_target_learner("grade", block, metrics="qwk")
    learn.fit_auto(10, metric="qwk")
    labels = learn.predict_df(TEST).grade
    assert set(labels) == {1, 2, 3, 4}
    assert learn.validate(dl=learn.dls.test_dl(TEST))[1] == pytest.approx(compute_kappa(TEST.grade, labels))
    del learn.metadata["decisions"]
    assert compute_kappa(TEST.grade, labels) > learn.validate(dl=learn.dls.test_dl(TEST))[1] + 0.015


def test_label_lists_share_a_threshold():
    learn = make_target_learner("tags", metrics="f1")
    learn.fit_auto(10, metric="f1")
    score = learn.validate(dl=learn.dls.test_dl(TEST))[1]
    pred = learn.predict_df(TEST)
    actual, predicted = ([[label in tags for label in ("red", "blue")] for tags in df.tags] for df in (TEST, pred))
    assert score == pytest.approx(skm.f1_score(actual, predicted, average="macro"))
    assert score > skm.f1_score(actual, pred[["tags_proba_red", "tags_proba_blue"]] > 0.5, average="macro")


@pytest.mark.parametrize("arch", ["mlp", "pack"])
@pytest.mark.parametrize("name", ["rmsle", "mae", "mape"])
def test_numeric_metric_changes_training_objective(name, arch):
    scores = []
    for metric in (None, name):
        learn = make_target_learner("price", arch=arch, metrics=name)
        learn.fit_auto(12, metric=metric)
        scores.append(learn.validate(dl=learn.dls.test_dl(TEST))[1])
    assert scores[1] < 0.95 * scores[0] and not learn.loss_func.custom_losses


def test_custom_metric_selects_epoch():
    def compute_cubic_error(pred, y):
        return (pred - 2 * y).abs().pow(3).mean()

    learn = make_target_learner("price", metrics=compute_cubic_error)
    learn.fit_auto(10, metric=compute_cubic_error)
    history = np.array(learn.recorder.values)
    assert learn.validate()[1] == pytest.approx(history[:, 2].min())
    assert learn.metadata["scores"]["compute_cubic_error"] == pytest.approx(history[:, 2].min())


def test_tune_ranks_trials_by_metric():
    pytest.importorskip("optuna")
    best = make_target_learner("churn", metrics="auc").tune(2, epochs=2, metric="auc")
    assert best.study.best_value == pytest.approx(1 - best.validate()[1], abs=1e-5)


def test_classifier_applies_threshold_of_scorer():
    scorer = skm.make_scorer(skm.fbeta_score, beta=2, pos_label="yes")
    model = FastTabClassifier("mlp", {"layers": [16]}, 8, random_state=0, metric=scorer).fit(TRAIN[["a"]], TRAIN.churn)
    model = pickle.loads(pickle.dumps(model))
    assert (model.predict(TEST[["a"]]) == "yes").mean() > 2 * (model.predict_proba(TEST[["a"]])[:, 1] > 0.5).mean()


def test_scores_are_omitted_after_training_on_their_rows():
    learn = make_target_learner("churn", arch="pack")
    learn.fit_auto(2, refit=True)
    assert learn.metadata["scores"]["accuracy"] == pytest.approx(learn.validate()[1])
    with pytest.warns(UserWarning, match="training scores"):
        learn.fit_auto(2)
    assert "scores" not in learn.metadata


INVALID_METRICS = {
    "unknown": ("churn", "AUC", "'AUC' is unknown. Did you mean 'auc'"),
    "placeholder": ("churn", "map@K", "with a number for K"),
    "classes_for_number": ("price", "auc", "does not apply to 'price'"),
    "numbers_for_class": ("churn", "rmse", "does not apply to 'churn'"),
    "continuous_kappa": ("price", "qwk", "requires classes, or at most 100 grades"),
    "fastai_f1": ("price", F1Score(), "'f1_score' failed on the regression target 'price'"),
    "list": ("churn", ["f1", "auc"], "expected one name or metric"),
    "unknown_target": ("churn", {"price": "f1"}, "metric names 'price', which is not a target"),
    "constant": ("churn", lambda pred, y: 1.0, "1.0 for good predictions and 1.0 for bad ones"),
    "negative_label": ("change", "rmsle", "requires labels of at least 0"),
    "zero_label": ("change", "mape", "divides by each label"),
}


@pytest.mark.parametrize("name", INVALID_METRICS)
def test_invalid_metric_raises_before_training(name):
    class RejectTraining(Callback):
        def before_fit(self):
            pytest.fail("Training started.")

    y_name, metric, message = INVALID_METRICS[name]
    learn = make_target_learner(y_name, df=TRAIN.assign(change=TRAIN.grade - 2.0))
    with pytest.raises(ValueError, match=message):
        learn.fit_auto(metric=metric, cbs=RejectTraining())


def test_errors_of_several_targets_are_independent_of_units():
    def compute_errors(unit):
        targets = Targets((RegressionTarget("price", high=unit), BINARY))
        generator = torch.Generator().manual_seed(0)
        out, y = torch.rand(50, 3, generator=generator), torch.rand(50, 2, generator=generator).round()
        out[:, 0], y[:, 0] = out[:, 0] * unit, y[:, 0] * unit
        criterion = SelectionCriterion({"price": "mae", "y": "auc"}, targets)
        return criterion.bind_labels(CombinedLoss(targets=targets), y, None)(out)

    torch.testing.assert_close(compute_errors(1.0), compute_errors(1e6))


@pytest.mark.parametrize("name", ["deviance", "qwk", "concordance"])
def test_default_metric_of_target_kind_selects_model(name):
    y_name, block = {
        "deviance": ("price", TweedieBlock()),
        "qwk": ("grade", OrdinalBlock()),
        "concordance": ("price", SurvivalBlock("event")),
    }[name]
    df = TRAIN[["a", y_name]].assign(event=(TRAIN.b > -1).astype(int))
    learn = make_learner(make_loaders(df, y_name, y_block=block, bs=128), arch="pack")
    learn.fit_auto(2, metric=name)
    loss, score = learn.validate()
    assert learn.metadata["scores"]["loss"] == pytest.approx(loss, rel=1e-3)
    assert learn.metadata["scores"][name] == pytest.approx(score, abs=0.1 if name == "qwk" else 1e-4)
    assert ("decisions" in learn.metadata) == (name == "qwk")
