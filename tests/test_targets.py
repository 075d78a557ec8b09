"""Several targets of mixed kinds: losses, metrics, masks, weights and mixtures."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics as skm
import torch
import torch.nn.functional as F
import torchmetrics as tm
from helpers import CROSS_DEVICE_TOLERANCE, make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from torch import nn
from torch.testing import assert_close

import fasttab.all as ft

MIXED_TARGETS = ["y", "label"]
BLOCKS = {
    "big": ft.MultiCategoryBlock(encoded=True, vocab=["big"]),
    "tags": ft.MultiCategoryBlock,
    "noisy": ft.MixtureBlock(2),
}
ALL_TARGETS = ["y", "label", "big", "kind", "tags", "noisy", "twice"]


def make_all_kinds_frame():
    df = make_table()
    tags = [["up"] * (x > 0) + ["cow"] * (g == "cow") for g, x in zip(df.g, df.x)]
    return df.assign(big=(df.x > 0) * 1, kind=df.g.str.upper(), tags=tags, noisy=100 + 10 * df.x, twice=2 * df.x)


def add_missing_labels(df, names, fraction=0.3):
    rng = np.random.default_rng(1)
    return df.assign(**{name: df[name].mask(rng.random(len(df)) < fraction) for name in names})


def get_final_metrics(learn):
    return dict(zip(learn.recorder.metric_names[1:], learn.recorder.values[-1]))


@pytest.mark.parametrize("suffix", ["pkl", "safetensors"])
def test_all_target_kinds_train_predict_and_export_together(suffix):
    df = make_all_kinds_frame()
    learn = make_learner(
        make_loaders(add_missing_labels(df, ALL_TARGETS), ALL_TARGETS, y_block=BLOCKS),
        30,
        target_range={"twice": (-9, 9)},
    )
    pred = learn.predict_df(df, quantiles=[0.05])
    assert list(pred) == [
        *("y", "label", "label_proba_high", "label_proba_low", "big", "big_proba_0", "big_proba_1"),
        *("kind", "kind_proba_ANT", "kind_proba_BEE", "kind_proba_COW", "tags", "tags_proba_cow", "tags_proba_up"),
        *("noisy", "noisy_q0.05", "twice"),
    ]
    assert all(skm.r2_score(df[name], pred[name]) > 0.9 for name in ("y", "noisy", "twice"))
    assert all((pred[name] == df[name]).mean() > 0.9 for name in ("label", "big", "kind"))
    assert (pred.tags.map(set) == df.tags.map(set)).mean() > 0.9
    activated, y, decoded, losses = learn.get_preds(with_decoded=True, with_loss=True)
    assert activated.shape == (80, 16) and y.shape == decoded.shape == (80, 8) and losses.shape == (80,)
    assert losses.isfinite().all() and np.isfinite(learn.recorder.values[-1]).all()
    assert (
        learn.predict(df.iloc[0])[0].items.loc[0, ["kind", "tags"]].tolist() == pred.loc[0, ["kind", "tags"]].tolist()
    )
    learn.dls.show_batch()
    learn.show_results()
    results = learn.dls.valid.show_results(learn.dls.valid.one_batch(), decoded, show=False)
    assert results.kind_pred.tolist() == pred.kind[320:329].tolist()
    learn.export(f"model.{suffix}")
    assert_frame_equal(
        ft.load_learner(f"model.{suffix}").predict_df(df, quantiles=[0.05]), pred, **CROSS_DEVICE_TOLERANCE
    )


def test_the_default_loss_equals_its_definition():
    df = add_missing_labels(make_all_kinds_frame(), ALL_TARGETS).assign(w=np.arange(400) % 4)
    learn = make_learner(
        make_loaders(df, ALL_TARGETS, y_block=BLOCKS, weight_name="w", val_bs=7), 1, loss_weights={"kind": 3}
    )
    valid = df[320:]
    pred = learn.predict_df(valid)
    mixture = learn.predict_dist(valid)
    distributions = torch.distributions
    density = distributions.MixtureSameFamily(
        distributions.Categorical(mixture.weights), distributions.Normal(mixture.means, mixture.stds)
    )

    def compute_nll(name, label):
        return -np.log([pred.loc[i, f"{name}_proba_{label(v)}"] if v == v else np.nan for i, v in valid[name].items()])

    def compute_std(name):
        train = df[:320].dropna(subset=name)
        return np.cov(train[name], aweights=train.w, ddof=0) ** 0.5

    row_losses = {
        **{name: ((pred[name] - valid[name]) / compute_std(name)) ** 2 for name in ("y", "twice")},
        "label": compute_nll("label", str),
        "kind": 3 * compute_nll("kind", str),
        "big": compute_nll("big", int),
        "noisy": -density.log_prob(torch.tensor(valid.noisy.fillna(0).to_numpy())).numpy()
        - np.log(compute_std("noisy")),
        "tags": -np.mean(
            [
                np.log(abs(1 - valid.tags.map(lambda t, k=k: k in t, "ignore").astype(float) - pred[f"tags_proba_{k}"]))
                for k in ("cow", "up")
            ],
            0,
        ),
    }
    label_mask = valid.notna()
    expected = sum(
        np.average(np.asarray(v)[label_mask[name]], weights=valid.w[label_mask[name]]) for name, v in row_losses.items()
    )
    assert learn.validate()[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("block", [ft.RegressionBlock(), ft.MixtureBlock(2)], ids=["regression", "mixture"])
def test_training_is_invariant_to_the_target_unit(block):
    df = make_table()
    first, second = (
        make_learner(make_loaders(d, MIXED_TARGETS, y_block={"y": block}), 2).predict_df(df)
        for d in (df, df.assign(y=df.y * 1024 + 4096))
    )
    assert_frame_equal(second.assign(y=(second.y - 4096) / 1024), first, atol=1e-3)


@pytest.mark.parametrize(
    "loss_func", [None, {"y": ft.MSELossFlat(), "label": ft.FocalLossFlat()}], ids=["default", "custom"]
)
@pytest.mark.parametrize("loss_weights", [None, "learned"])
def test_training_tolerates_batches_without_labels_for_a_target(loss_func, loss_weights):
    df = make_table()
    partly_labelled = df.assign(y=df.y.mask(df.index < 160), label=df.label.mask((df.index >= 128) & (df.index < 320)))
    learn = make_learner(
        make_loaders(partly_labelled, MIXED_TARGETS, shuffle=False), 15, loss_func=loss_func, loss_weights=loss_weights
    )
    assert get_final_metrics(learn)["y_rmse"] < 1.5 and get_final_metrics(learn)["label_accuracy"] > 0.85


def test_metrics_equal_scikit_learns():
    df = add_missing_labels(make_all_kinds_frame()[["g", "x", "z", "y", "label", "kind"]], ["y", "label", "kind"])
    metrics = {
        "y": [ft.rmse, ft.mae, ft.R2Score(), tm.MeanSquaredError(squared=False), tm.functional.r2_score, skm.max_error],
        "label": [
            ft.accuracy,
            ft.RocAuc(),
            ft.RocAucBinary(),
            ft.F1Score(),
            ft.BrierScore(),
            tm.AUROC("binary"),
            partial(tm.functional.recall, task="binary", threshold=0.47),
            skm.average_precision_score,
            skm.log_loss,
        ],
        "kind": [
            ft.error_rate,
            ft.RocAuc(),
            partial(ft.top_k_accuracy, k=2),
            tm.F1Score("multiclass", num_classes=3, average="macro"),
            skm.balanced_accuracy_score,
            "loss",
        ],
    }
    learn = make_learner(
        make_loaders(df, list(metrics), val_bs=9),
        1,
        1e-3,
        metrics=[metrics, ft.mean_metric(ft.accuracy, targets=["label", "kind"])],
    )
    valid = df[320:]
    pred = learn.predict_df(valid)
    y, label, kind = ((valid[n].dropna(), pred[n][valid[n].notna()]) for n in metrics)
    low = label[0] == "low", pred.label_proba_low[label[0].index]
    probs = kind[0], pred.filter(like="kind_proba").loc[kind[0].index]
    expected = [
        *(f(*y) for f in (skm.root_mean_squared_error, skm.mean_absolute_error, skm.r2_score)),
        *(f(*y) for f in (skm.root_mean_squared_error, skm.r2_score, skm.max_error)),
        *(
            skm.accuracy_score(*label),
            skm.roc_auc_score(*low),
            skm.roc_auc_score(*low),
            skm.f1_score(*label, pos_label="low"),
        ),
        *(skm.brier_score_loss(*low), skm.roc_auc_score(*low), skm.recall_score(low[0], low[1] > 0.47)),
        *(skm.average_precision_score(*low), skm.log_loss(*low)),
        *(
            1 - skm.accuracy_score(*kind),
            skm.roc_auc_score(*probs, multi_class="ovr"),
            skm.top_k_accuracy_score(*probs, k=2),
        ),
        *(skm.f1_score(*kind, average="macro"), skm.balanced_accuracy_score(*kind), skm.log_loss(*probs)),
        (skm.accuracy_score(*label) + skm.accuracy_score(*kind)) / 2,
    ]
    assert list(learn.recorder.values[-1][2:]) == pytest.approx(expected, rel=1e-4)
    assert {"y_rmse", "label_accuracy", "kind_loss", "mean_accuracy"} <= set(learn.recorder.metric_names)
    lower = {m.name for m in learn.metrics if m.is_lower_better(learn)}
    assert lower == {"y_rmse", "y_mae", "y_MeanSquaredError", "y_max_error", "label_brier_score_loss", "label_log_loss",
                     "kind_error_rate", "kind_loss"}  # fmt: skip


@pytest.mark.parametrize("metric", [ft.rmse, ft.mae, ft.mse])
def test_a_metric_of_all_outputs_uses_every_label(metric):
    df = add_missing_labels(make_table().assign(y2=lambda d: d.x), ["y", "y2"])
    learn = make_learner(make_loaders(df, ["y", "y2"]), 1, metrics=metric)
    errors = torch.tensor((learn.predict_df(df[320:]) - df[320:][["y", "y2"]]).stack().dropna().to_numpy())
    expected = {ft.rmse: errors.square().mean().sqrt(), ft.mae: errors.abs().mean(), ft.mse: errors.square().mean()}
    assert learn.recorder.values[-1][-1] == pytest.approx(expected[metric].item(), rel=1e-4)


def test_metric_direction_is_independent_of_the_target_name():
    learn = make_learner(make_loaders(make_table().rename(columns={"label": "loss"}), ["y", "loss"]))
    learn.fit(3, 1e-3, cbs=ft.SaveModelCallback("loss_accuracy"))
    assert learn.validate()[-1] == max(row[-1] for row in learn.recorder.values)


@pytest.mark.parametrize("loss_func", [None, nn.MSELoss(), lambda pred, y: (pred - y).square().mean()], ids=range(3))
def test_row_weights_give_the_weighted_mean(loss_func):
    df = pd.DataFrame(
        {
            "x": np.tile([0.0, 0, 1, 1], 100),
            "y": np.tile([0.0, 10], 200) + np.tile([0, 0, 1, 1], 100),
            "w": [3, 1] * 200,
        }
    )
    learn = make_learner(make_loaders(df, weight_name="w", bs=64), 20, loss_func=loss_func)
    assert learn.dls.x_names == ["x"] and len(learn.dls.one_batch()) == 3
    assert learn.predict_df({"x": [0, 1]}).y.tolist() == pytest.approx([2.5, 3.5], abs=0.4)


def test_class_weighted_loss_matches_torch():
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 9.0]))
    learn = make_learner(make_loaders(y=MIXED_TARGETS), loss_func={"label": loss})
    x_cat, x_cont, y = learn.dls.one_batch()
    pred = learn.model(x_cat, x_cont)
    assert_close(learn.loss_func.by_target(pred, y)["label"].cpu(), loss(pred[:, 1:].cpu(), y[:, 1].long().cpu()))


@pytest.mark.parametrize("suffix", ["pkl", "safetensors"])
def test_losses_and_learned_weights_are_stored(suffix):
    df = make_table().assign(noise=np.random.default_rng(2).normal(size=400))
    losses = {
        "y": nn.HuberLoss(delta=0.3),
        "label": ft.CrossEntropyLossFlat(weight=torch.tensor([1.0, 2.0]), label_smoothing=0.1),
    }
    learn = make_learner(make_loaders(df, [*MIXED_TARGETS, "noise"]), loss_func=losses, loss_weights="learned")
    learn.lr_find(show_plot=False)
    assert learn.loss_func.weights == {"y": 0.5, "label": 1, "noise": 0.5}
    learn.fit(10, 3e-2)
    assert learn.loss_func.weights["y"] > 2 * learn.loss_func.weights["noise"]
    learn.export(f"model.{suffix}")
    loaded = ft.load_learner(f"model.{suffix}")
    assert loaded.loss_func.weights == learn.loss_func.weights
    assert list(loaded.validate(dl=loaded.dls.test_dl(df[320:]))) == pytest.approx(list(learn.validate()), rel=1e-5)


def test_safetensors_export_warns_about_an_unserializable_loss():
    def compute_pinball_loss(pred, y):
        return torch.maximum(0.9 * (y - pred), 0.1 * (pred - y)).mean()

    df = make_table()
    learn = make_learner(make_loaders(y=MIXED_TARGETS), 1, loss_func={"y": compute_pinball_loss})
    with pytest.warns(UserWarning, match="pinball"):
        learn.export("model.safetensors")
    loaded = ft.load_learner("model.safetensors")
    assert_frame_equal(loaded.predict_df(df), learn.predict_df(df), **CROSS_DEVICE_TOLERANCE)
    loaded.dls = loaded.dls.with_rows(df, range(320, 400))
    with pytest.raises(ValueError, match="pinball"):
        loaded.fit(1)
    loaded.loss_func = {"y": compute_pinball_loss}
    assert loaded.validate()[0] == pytest.approx(learn.validate()[0])


def test_a_custom_loss_indexes_columns():
    def compute_loss(pred, yb):
        return F.mse_loss(pred[:, 0], yb[:, 0]) / 16 + F.binary_cross_entropy_with_logits(pred[:, 1], yb[:, 1])

    def compute_accuracy(pred, yb):
        return ((pred[:, 1] > 0) == yb[:, 1]).float().mean()

    df = add_missing_labels(make_table(), ["y"]).assign(label=lambda d: (d.label == "high") * 1)
    learn = make_learner(
        make_loaders(df, MIXED_TARGETS, y_block=ft.RegressionBlock(n_out=2)),
        10,
        n_out=2,
        loss_func=compute_loss,
        metrics=compute_accuracy,
    )
    assert get_final_metrics(learn)["compute_accuracy"] > 0.9 and (learn.predict_df(df).y - df.y).abs().mean() < 1


@pytest.mark.parametrize("n_out", [None, 1])
def test_binary_cross_entropy_on_a_two_valued_target(n_out):
    df = make_table().assign(label=lambda d: (d.label == "high") * 1)
    pred = make_learner(make_loaders(df, "label"), 5, n_out=n_out, loss_func=ft.BCEWithLogitsLossFlat()).predict_df(df)
    assert (pred.label == df.label).mean() > 0.9 and skm.log_loss(df.label, pred.label_proba_1) < 0.2


def test_n_out_predicts_several_quantiles_of_one_target():
    def compute_pinball_loss(pred, y):
        q = pred.new_tensor([0.1, 0.9])
        return torch.maximum(q * (y - pred), (q - 1) * (y - pred)).mean()

    df = make_table().assign(y=lambda d: 1e5 + 1e3 * d.y).drop(columns="x")
    config = {"use_bn": False}  # Batch statistics add noise in training only, which widens the learned interval
    pred = make_learner(make_loaders(df), 20, config=config, n_out=2, loss_func=compute_pinball_loss).predict_df(df)
    assert 0.7 < df.y.between(pred.output_0, pred.output_1).mean() < 0.9


def test_fastai_one_hot_multilabel_block():
    df = make_table().assign(up=lambda d: d.x > 0, cow=lambda d: d.g == "cow")
    dls = make_loaders(df, ["up", "cow"], y_block=ft.MultiCategoryBlock(encoded=True, vocab=["up", "cow"]))
    learn = make_learner(
        dls,
        8,
        metrics=[ft.accuracy_multi, ft.F1ScoreMulti()],
        loss_func=ft.BCEWithLogitsLossFlat(pos_weight=torch.ones(2)),
    )
    assert min(learn.recorder.values[-1][2:]) > 0.9 and list(dls.vocab) == ["up", "cow"]
    assert (learn.predict_df(df)[["up", "cow"]] == df[["up", "cow"]]).mean().min() > 0.9


def test_a_mixture_fits_a_bimodal_target():
    rng = np.random.default_rng(0)
    y = rng.uniform(1, 3, 2000) * rng.choice([-1, 1], 2000)
    df = pd.DataFrame({"x": y**2 + 0.1 * rng.normal(size=2000), "y": y})
    learn = make_learner(make_loaders(df, y_block=ft.MixtureBlock(2), bs=128), 20)
    mixture = learn.predict_dist({"x": 4.0})
    assert mixture.means[0].tolist() == pytest.approx([-2, 2], abs=0.15) and mixture.weights.min() > 0.4
    assert (mixture.sample(500, seed=0).abs() - 2).abs().mean() < 0.2 and mixture.std == pytest.approx(2, abs=0.15)
    pred = learn.predict_df(df, quantiles=[0.05, 0.95])
    assert df.y.between(pred["y_q0.05"], pred["y_q0.95"]).mean() > 0.85
    assert get_final_metrics(learn)["valid_loss"] < 0 < learn.lr_find(show_plot=False).valley


def test_intervals_are_calibrated_on_validation_rows():
    df = make_table(2000).drop(columns="x")
    test_df = make_table(4000, seed=1)
    learn = make_learner(
        make_loaders(df, y_block=ft.MixtureBlock(2)), 3, config={"ps": 0.7}
    )  # Dropout inflates the stds
    for _ in range(2):  # get_preds and lr_find must not change the calibration
        pred = learn.predict_df(test_df, quantiles=[0.05, 0.95])
        assert test_df.y.between(pred["y_q0.05"], pred["y_q0.95"]).mean() == pytest.approx(0.9, abs=0.03)
        learn.get_preds()
        learn.lr_find(show_plot=False)
    assert learn.model.widening[-1] < 0.8


def test_a_checkpoint_saved_during_a_fit_is_calibrated():
    dls = make_loaders(make_table(2000).drop(columns="x"), y_block=ft.MixtureBlock(2))
    baseline, checkpointed = (make_learner(dls, config={"ps": 0.7}) for _ in range(2))
    baseline.fit(2, 2e-2)
    checkpointed.fit(2, 2e-2, cbs=ft.SaveModelCallback(every_epoch=True))
    assert checkpointed.recorder.values == baseline.recorder.values
    assert_close(
        make_learner(dls, config={"ps": 0.7}).load("model_1", with_opt=False).model.widening, baseline.model.widening
    )
    assert baseline.model.widening[-1] < 0.9


@pytest.mark.parametrize("ranges", [([-4, -5], [14, 5]), [(-4, 14), (-5, 5)], ((-4, 14), (-5, 5))])
def test_ranges_for_two_targets(ranges):
    learn = make_learner(make_loaders(make_table().assign(y2=lambda d: d.x), ["y", "y2"]), y_range=ranges)
    assert [t.range for t in learn.targets] == [(-4, 14), (-5, 5)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_func": {"age": nn.L1Loss()}}, "loss_func names 'age'"),
        ({"loss_func": [nn.L1Loss()]}, "loss_func has 1 entries"),
        ({"loss_func": nn.L1Loss()}, "L1Loss is incompatible"),
        ({"loss_func": {"y": nn.CrossEntropyLoss()}}, "CategoryBlock"),
        ({"loss_weights": {"age": 1}}, "loss_weights names 'age'"),
        ({"loss_weights": {"y": -1}}, "-1 for 'y'"),
        ({"loss_weights": "auto"}, "'auto'"),
        ({"metrics": {"age": ft.rmse}}, "metrics names 'age'"),
        ({"metrics": ft.mean_metric(ft.for_target("age", ft.rmse))}, "metrics names 'age'"),
        ({"metrics": ft.accuracy, "epochs": 1}, "metrics={target: metric}"),
        ({"target_range": {"label": (0, 1)}}, "'label', which is a class"),
        ({"target_range": [(0, 1)] * 3}, "target_range has 3 entries"),
        ({"n_out": 7}, "n_out is 7"),
    ],
    ids=range(13),
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        make_learner(make_loaders(y=MIXED_TARGETS), **options)


@pytest.mark.parametrize(
    ("y_block", "message"),
    [
        ({"age": ft.RegressionBlock}, "'age'"),
        ([ft.RegressionBlock], "1 entries"),
        ({"label": ft.MultiCategoryBlock}, "CategoryBlock for each"),
    ],
)
def test_invalid_blocks_raise_an_error(y_block, message):
    with pytest.raises(ValueError, match=message):
        make_loaders(y=MIXED_TARGETS, y_block=y_block)
