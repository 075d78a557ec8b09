"""Metrics when the training rows and the validation rows contain different classes."""

import numpy as np
import pytest
import sklearn.metrics as skm
from helpers import make_learner, make_loaders, make_table

import fasttab.all as ft


@pytest.mark.parametrize(("names", "options"), [(["label"], {}), (["y", "label"], {}), (["label"], {"n_out": 1})])
def test_class_absent_from_training_counts_as_an_error(names, options):
    df = make_table()
    df.loc[370:389, "label"] = "new"
    df.loc[390:, "label"] = None
    with pytest.warns(UserWarning, match="'new'.*errors"):
        learn = make_learner(make_loaders(df, names), 8, metrics={"label": skm.accuracy_score}, **options)
        scores = learn.validate(), learn.validate(dl=learn.dls.test_dl(df[320:]))
    expected = (learn.predict_df(df[320:390]).label == df.label[320:390]).mean()
    for loss, accuracy in scores:
        assert np.isfinite(loss) and accuracy == pytest.approx(expected) and accuracy > 0.6


def test_metrics_accept_a_class_absent_from_validation():
    df = make_table()
    df.loc[:2, "label"] = "absent"
    metrics = [ft.RocAuc(), ft.RocAuc(multi_class="ovo"), skm.log_loss, skm.average_precision_score]
    learn = make_learner(make_loaders(df, "label"), 1, 1e-3, metrics=metrics)
    pred, y = learn.predict_df(df[320:]), df.label[320:]
    pairs = [(y == name, pred[f"label_proba_{name}"]) for name in ("high", "low")]
    auc, precision = (np.mean([f(*pair) for pair in pairs]) for f in (skm.roc_auc_score, skm.average_precision_score))
    loss, *scores = learn.validate()
    assert scores == pytest.approx([auc, auc, loss, precision], rel=1e-4)


@pytest.mark.parametrize("loss_func", [None, ft.CrossEntropyLossFlat()])
def test_target_with_one_class_trains(loss_func):
    df = make_table().assign(label=lambda d: np.where(d.index < 380, "no", "yes"))
    with pytest.warns(UserWarning, match="'yes'"):
        learn = make_learner(make_loaders(df, "label"), 1, loss_func=loss_func)
    assert learn.validate()[1] == 0.75 and set(learn.predict_df(df).label) == {"no"}
