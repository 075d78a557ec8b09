"""Every form of `cv=`."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_learner, make_loaders, make_table
from sklearn.metrics import f1_score
from sklearn.model_selection import PredefinedSplit

from fasttab.workflows.folds import FoldPlan

FOLD_INDICES = np.random.default_rng(0).integers(-1, 3, 120)


def make_fold_table():
    return make_table(120).assign(fold=FOLD_INDICES).set_axis(np.arange(120)[::-1] * 3)


@pytest.mark.parametrize("form", ["column", "array", "list", "floats", "shuffled_series", "splitter", "pairs"])
def test_fold_forms_match_predefined_split(form):
    df, splitter = make_fold_table(), PredefinedSplit(FOLD_INDICES)
    cv = {
        "column": "fold",
        "array": FOLD_INDICES,
        "list": FOLD_INDICES.tolist(),
        "floats": df.fold.astype(float),
        "shuffled_series": df.fold.sample(frac=1, random_state=0),
        "splitter": splitter,
        "pairs": splitter.split(),
    }[form]
    plan = FoldPlan(make_learner(make_loaders(df, valid_pct=0.3)), cv)
    actual = [(fold.train_indices.tolist(), fold.test_indices.tolist()) for fold in plan.folds]
    assert actual == [(train.tolist(), test.tolist()) for train, test in splitter.split()]


@pytest.mark.parametrize("names", [[0, 1, 2, 3], ["a", "b", "c", "d"]], ids=["integers", "strings"])
def test_fold_column_is_not_a_feature(names):
    df = make_fold_table().assign(fold=np.array(names)[FOLD_INDICES])
    learn = make_learner(make_loaders(df))
    result = learn.cross_validate("fold", lambda member: member.fit(1))
    assert len(result.scores) == 4 and "fold" in learn.encoder.inputs
    pd.testing.assert_frame_equal(result.predict_df(df.drop(columns="fold")), result.predict_df(df))
    assert result.metadata["scores"]["rmse"] == pytest.approx(np.sqrt(np.mean((result.oof.y - df.y) ** 2)), rel=1e-4)


def test_cross_validate_keeps_metric_of_fit_function():
    df = make_table(120).assign(label=lambda d: np.where(d.x + d.z > 1, "yes", "no")).drop(columns="z")
    learn = make_learner(make_loaders(df, "label"))
    result = learn.cross_validate(np.arange(120) % 2, lambda member: member.fit_auto(3, metric="f1"))
    expected = [f1_score(df.label[i::2], result.oof.label[i::2], pos_label="yes") for i in range(2)]
    assert result.scores.f1.tolist() == pytest.approx(expected)
    assert "f1" in result.metadata["scores"] and "threshold" in result.metadata["decisions"][0]


INVALID_FOLDS = {
    "unknown_column": ("kfold", "cv is 'kfold', which is not a column"),
    "target": ("y", "cv is 'y', which is a target"),
    "continuous_column": ("x", "cv column 'x' has 120 distinct values"),
    "one": (1, "cv is 1; it must be from 2 to 120"),
    "too_many": (500, "cv is 500; it must be from 2 to 120"),
    "fraction": (0.2, "cv is 0.2; expected a fold count"),
    "none": (None, "cv is None; expected a fold count"),
    "empty": ([], r"cv is \[\]; expected a fold count"),
    "short": ([0, 1] * 10, "cv has 20 values for 120 rows"),
    "long": ([0, 1] * 70, "cv has 140 values for 120 rows"),
    "constant": (np.zeros(120), "cv has 1 distinct values"),
    "missing": ([0, 1, None] * 40, "cv has no fold for 40 rows"),
    "one_pair": (([0, 1, 2], [3, 4, 5]), "expected a fold count"),
    "empty_test_rows": ([(range(120), [])], "Fold 0 of cv has 120 training rows and 0 test rows"),
}


@pytest.mark.parametrize("name", INVALID_FOLDS)
def test_invalid_folds_raise_clear_error(name):
    cv, message = INVALID_FOLDS[name]
    with pytest.raises(ValueError, match=message):
        make_learner(make_loaders(make_fold_table())).cross_validate(cv)


def test_fold_column_cannot_divide_a_group():
    with pytest.raises(ValueError, match="cv column 'fold' divides a group"):
        make_learner(make_loaders(make_fold_table())).cross_validate("fold", groups="g")


def test_repeat_fraction_ignores_copies_that_were_made():
    df = make_table(200)

    def estimate_fraction(*parts):
        return make_loaders(pd.concat(parts), "label", valid_pct=0.01).train.row_splitter.estimate_repeat_fraction()

    assert estimate_fraction(df, df[:50], df[:10]) == pytest.approx(110 / 260, abs=0.07)
    assert estimate_fraction(df, df[:50]) == 0
    assert estimate_fraction(df) == estimate_fraction(df, df) == estimate_fraction(df, df[df.label == "low"][:30]) == 0
