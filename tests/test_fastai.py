"""fastai's callbacks, schedules and utilities, on fasttab's learner."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fastai.tabular.all as stock
import numpy as np
import pytest
import sklearn.metrics as skm
import torch
from helpers import disable_logging, make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from torch import nn
from torch.testing import assert_close

import fasttab.all as ft

STOCK_PROCS = [stock.Categorify, stock.FillMissing, stock.Normalize]


def flatten_weights(learn):
    return torch.cat([p.detach().flatten() for p in learn.model.parameters()])


def make_stock_loaders(df, y, **kwargs):
    options = {"cat_names": ["g"], "cont_names": ["x", "z"], "valid_idx": list(range(320, 400)), "bs": 32, **kwargs}
    return stock.TabularDataLoaders.from_df(df, procs=STOCK_PROCS, y_names=y, **options)


def test_embeddings_can_be_assigned():
    source, learn = make_learner(epochs=1), make_learner()
    learn.model.embeds[0].weight = source.model.embeds[0].weight
    assert_frame_equal(learn.embeddings("g"), source.embeddings("g"))


def test_training_matches_stock_fastai_step_for_step(disable_fast_gpu):
    dls = make_stock_loaders(make_table(), "label", shuffle=False)
    stock_learner, fast_learner = (
        disable_logging(stock.tabular_learner(dls, [16, 8])),
        disable_logging(ft.tabular_learner(dls, [16, 8])),
    )
    for p, q in zip(fast_learner.model.parameters(), stock_learner.model.parameters(), strict=True):
        p.data.copy_(q.view(p.shape))
    for learn in (stock_learner, fast_learner):
        learn.fit_one_cycle(2, 1e-2, wd=0.1)
    assert_close(
        *(torch.tensor([float(v) for v in learn.recorder.losses]) for learn in (fast_learner, stock_learner)),
        atol=1e-4,
        rtol=0,
    )
    assert_close(fast_learner.get_preds()[0], stock_learner.get_preds()[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("y", ["y", "label"])
def test_stock_loaders(y):
    df = make_table().assign(x=lambda d: d.x.mask(d.index == 3))
    dls = make_stock_loaders(df, y)
    items = dls.train.items.copy()
    learn = make_learner(dls, 5)
    assert isinstance(learn.dls.train, ft.TabDataLoader) and type(dls.train) is stock.TabWeightedDL
    assert_frame_equal(dls.train.items, items)
    assert_close(
        learn.get_preds(dl=dls.test_dl(df))[0], learn.get_preds(dl=learn.dls.test_dl(df))[0], atol=1e-4, rtol=0
    )
    learn.export("model.safetensors")
    pred = ft.load_learner("model.safetensors").predict_df(df.assign(z=df.z.mask(df.index == 5)))
    assert (pred.label == df.label).mean() > 0.9 if y == "label" else (pred.y - df.y).abs().mean() < 0.8


def test_a_stock_learner_accepts_fasttab_loaders():
    dls = make_loaders(y="label")
    learn = disable_logging(
        stock.Learner(dls, stock.TabularModel(stock.get_emb_sz(dls.train_ds), 2, dls.c, [16]), metrics=stock.accuracy)
    )
    learn.fit(8, 1e-2)
    assert learn.recorder.values[-1][-1] > 0.85
    assert learn.get_preds()[1].flatten().tolist() == dls.valid_ds.y.tolist()


@pytest.mark.parametrize(
    "fit",
    [
        lambda learn: learn.fit(8, 1e-2),
        lambda learn: learn.fit_flat_cos(8, 1e-2),
        lambda learn: learn.fit_sgdr(3, 1, 2e-2),
        lambda learn: learn.fine_tune(8, 5e-2, lr_mult=2),
        lambda learn: learn.fit(
            8, 1e-2, cbs=[ft.GradientClip(), ft.GradientAccumulation(64), ft.TerminateOnNaNCallback()]
        ),
        lambda learn: learn.to_bf16().fit(8, 1e-2),
        lambda learn: learn.to_fp16().fit(8, 1e-2),
    ],
    ids=range(7),
)
@pytest.mark.filterwarnings("ignore:.*CUDA")
def test_fastai_fit_methods(fit):
    learn = make_learner(make_loaders(make_table().assign(y=lambda d: 2e5 + 1e4 * d.y)))
    fit(learn)
    assert learn.recorder.values[-1][-1] < 1e4


@pytest.mark.parametrize(
    "opt_func",
    [ft.SGD, ft.ranger, ft.Lamb, partial(ft.Adam, sqr_mom=0.9), partial(ft.OptimWrapper, opt=torch.optim.AdamW)],
    ids=range(5),
)
def test_any_optimiser(opt_func):
    assert make_learner(epochs=10, lr=5e-2, opt_func=opt_func).recorder.values[-1][-1] < 1.5


def test_lr_find_restores_weights_and_random_state():
    learn = make_learner()
    before = flatten_weights(learn)
    suggestions = learn.lr_find(suggest_funcs=(ft.valley, ft.slide, ft.steep, ft.minimum))
    assert 1e-4 < suggestions.valley < 1 and torch.equal(flatten_weights(learn), before)
    learn.fit_one_cycle(2, 2e-2)
    assert torch.equal(flatten_weights(learn), flatten_weights(make_learner(epochs=2)))
    assert not torch.equal(flatten_weights(learn), flatten_weights(make_learner(epochs=2, seed=1)))


def test_freezing_and_sliced_rates():
    learn = make_learner()
    table_before, head_before = learn.model.embeds[0].weight.clone(), learn.model.head[0].weight.clone()
    learn.freeze()
    learn.fit(1, slice(1e-4, 1e-2))
    assert [h["lr"] for h in learn.opt.param_groups] == pytest.approx([1e-4, 1e-3, 1e-2])
    assert torch.equal(learn.model.embeds[0].weight, table_before) and not torch.equal(
        learn.model.head[0].weight, head_before
    )
    learn.unfreeze()
    learn.fit(1)
    assert not torch.equal(learn.model.embeds[0].weight, table_before)


def test_a_checkpoint_resumes_exactly():
    dls = make_loaders(shuffle=False)
    first, second = make_learner(dls, 1), make_learner(dls, seed=5)
    first.save("m")
    second.load("m")
    for learn in (first, second):
        learn.fit(1, 1e-2)
    assert torch.equal(flatten_weights(first), flatten_weights(second))


@pytest.mark.parametrize(
    "change",
    [lambda df: df.replace("cow", "dog"), lambda df: df.rename(columns={"z": "w"}), lambda df: df.assign(x=df.x + 100)],
    ids=["levels", "columns", "scale"],
)
def test_a_checkpoint_of_other_data_is_rejected(change):
    make_learner(epochs=1).save("m")
    other = make_learner(make_loaders(change(make_table())))
    before = flatten_weights(other)
    with pytest.raises(ValueError, match="checkpoint was trained on"):
        other.load("m")
    assert torch.equal(flatten_weights(other), before)


def test_other_stock_loaders_and_other_ranges_are_rejected():
    learn = make_learner(make_stock_loaders(make_table(), "y"), target_range="auto")
    with pytest.raises(ValueError, match="encoded with other"):
        learn.validate(dl=make_stock_loaders(make_table(seed=1), "y").valid)
    learn.save("m")
    with pytest.raises(ValueError, match="kinds of range"):
        make_learner(learn.dls).load("m")


def test_functions_written_for_fastais_column_of_codes():
    def compute_brier_score(pred, y):
        return (pred.softmax(1)[:, 1:] - y).square().mean()

    def compute_accuracy(pred, y):
        return (pred.argmax(1, keepdim=True) == y).float().mean()

    *_, actual, expected = make_learner(
        make_loaders(y="label"), 5, loss_func=compute_brier_score, metrics=[compute_accuracy, ft.accuracy]
    ).recorder.values[-1]
    assert actual == expected > 0.9


def max_error(pred, y):
    return (pred - y).abs().max()


@pytest.mark.parametrize(
    ("metrics", "monitor", "best"),
    [
        (ft.rmse, "_rmse", min),
        (None, "rmse", min),
        (ft.mae, "mae", min),
        (max_error, "max_error", min),
        (ft.R2Score(), "r2_score", max),
    ],
)
def test_trackers_infer_the_metric_direction(metrics, monitor, best):
    learn = make_learner(metrics=metrics)
    learn.fit(4, 3e-3, cbs=[ft.SaveModelCallback(monitor), ft.EarlyStoppingCallback(monitor, patience=2)])
    values = [row[-1] for row in learn.recorder.values]
    assert len(values) == 4 and learn.validate()[-1] == pytest.approx(best(values))


def test_plateaus_stop_training_and_lower_the_rate():
    learn = make_learner()
    learn.fit(
        9,
        1e-8,
        cbs=[ft.ReduceLROnPlateau("rmse", min_delta=5), ft.EarlyStoppingCallback("rmse", min_delta=5, patience=2)],
    )
    assert len(learn.recorder.values) == 3 and learn.opt.param_groups[0]["lr"] == pytest.approx(1e-10)
    with pytest.raises(ValueError, match="'auc'.*rmse"):
        learn.fit(1, cbs=ft.SaveModelCallback("auc"))


def test_prediction_preserves_recorder_history():
    learn = make_learner(epochs=3, cbs=[ft.CSVLogger(), ft.SaveModelCallback()])
    learn.get_preds(), learn.validate(), learn.show_results(), learn.summary()
    assert len(learn.recorder.losses) == 30 and len(learn.csv_logger.read_log()) == 3
    assert [len(line.get_xdata()) for line in learn.recorder.plot_loss().lines] == [25, 3]


def test_progress_bars_and_summary(capsys):
    learn = ft.tabular_learner(make_loaders(), arch="gandalf")
    learn.fit(1)
    assert "valid_loss" in capsys.readouterr().out
    assert f"Total params: {len(flatten_weights(learn)):,}" in learn.summary()


def test_get_preds_keeps_the_order():
    learn = make_learner(make_loaders(make_table().assign(y=np.arange(400.0)), drop_last=True, bs=48))
    for kwargs in ({"ds_idx": 0}, {"dl": learn.dls.train}):
        assert learn.get_preds(**kwargs)[1].flatten().tolist() == list(range(320))


def test_predict_gives_fastais_triple():
    learn, df = make_learner(make_loaders(y="label"), 3), make_table()
    row, code, probs = learn.predict(df.iloc[0])
    assert row.items.loc[0, ["g", "x", "label"]].tolist() == [df.g[0], pytest.approx(df.x[0]), learn.dls.vocab[code]]
    assert_close(probs, learn.get_preds(0)[0][0])


def test_cell_text_is_shown_as_text(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda html: shown.append(html.data))
    learn = make_learner(
        make_loaders(
            make_table().replace({"ant": "<script>", "bee": "<script>", "cow": "<script>", "low": "<b>"}), "label"
        )
    )
    (
        learn.dls.show_batch(max_n=4),
        learn.show_results(),
        learn.dls.train_ds.show(),
        learn.predict(make_table().iloc[0])[0].show(),
    )
    assert len(shown) == 4 and all("&lt;script&gt;" in html for html in shown[:3])
    assert not any("<script>" in html or "<b>" in html for html in shown) and "label_pred" in shown[1]
    assert shown[0].count("&lt;script&gt;") == 4


@pytest.mark.parametrize("arch", ["mlp", "tabm"])
@pytest.mark.parametrize("loss", [None, ft.FocalLossFlat, nn.CrossEntropyLoss])
def test_classification_interpretation(arch, loss):
    learn, valid = make_learner(make_loaders(y="label"), 1, arch=arch, loss_func=loss), make_table()[320:]
    interp = ft.ClassificationInterpretation.from_learner(learn)
    pred = learn.predict_df(valid)
    assert interp.losses.shape == (80,)
    assert (interp.confusion_matrix() == skm.confusion_matrix(valid.label, pred.label)).all()
    worst = int(interp.top_losses(1)[1])
    true_class_probs = np.where(valid.label == "high", pred.label_proba_high, pred.label_proba_low)
    assert worst == true_class_probs.argmin()
    assert interp[worst][1][0, 0] == pytest.approx(pred.label_proba_high.iloc[worst])
    (
        interp.plot_confusion_matrix(),
        interp.print_classification_report(),
        interp.show_results([0, 1]),
        interp.plot_top_losses(2),
    )


class RunAtStep(ft.Callback):
    """Runs `action` at the 25th step, in the third epoch."""

    def __init__(self, action):
        self.action = action

    def after_loss(self):
        if self.training and self.train_iter == 25:
            self.action(self.learn)


def test_a_nan_loss_stops_training_and_leaves_a_working_model():
    def set_nan_loss(learn):
        learn.loss_grad = learn.loss = learn.loss_grad * torch.nan

    learn, expected = make_learner(), make_learner()
    expected.fit(2, 1e-2)
    with pytest.raises(FloatingPointError, match="NaN.*epoch 2"):
        learn.fit(5, 1e-2, cbs=RunAtStep(set_nan_loss))
    assert_frame_equal(learn.predict_df(make_table()), expected.predict_df(make_table()))
    learn.fit(1)
    assert np.isfinite(learn.recorder.values[-1]).all()


def test_an_interrupt_leaves_a_working_learner(capsys):
    def raise_interrupt(learn):
        raise KeyboardInterrupt

    learn = ft.tabular_learner(make_loaders())
    cbs, logger = list(learn.cbs), learn.logger
    with pytest.raises(KeyboardInterrupt):
        learn.fit_one_cycle(5, 1e-2, cbs=RunAtStep(raise_interrupt))
    assert list(learn.cbs) == cbs and learn.logger == logger
    assert_close(torch.tensor(learn.predict_df(make_table()[320:]).y.to_numpy()).float(), learn.get_preds()[0][:, 0])
    learn.fit(5, 1e-2)
    assert learn.recorder.values[-1][-1] < 1.5


def test_threads_predict_the_same():
    learn, df = make_learner(epochs=1, arch="gandalf"), make_table(64)
    learn.model.train()
    with ThreadPoolExecutor(8) as pool:
        predictions = list(pool.map(lambda row: learn.predict_df(row).y[0], df.to_dict("records")))
    assert predictions == pytest.approx(learn.predict_df(df).y.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "form",
    [{"target_range": (-4, 14)}, {"y_range": [-4, 14]}, {"target_range": [(-4, 14)]}, {"target_range": {"y": (-4, 14)}},
     {"config": {"y_range": torch.tensor([-4, 14])}}],
    ids=range(5),
)  # fmt: skip
def test_target_range(form):
    learn = make_learner(epochs=8, **form)
    assert learn.recorder.values[-1][-1] < 0.8
    learn.model.head[0].weight.data *= 1000
    assert learn.predict_df(make_table()).y.agg(["min", "max"]).tolist() == [-4, 14]


def test_auto_range_with_negative_targets():
    df = make_table().assign(y=lambda d: d.y - 100)
    learn = make_learner(make_loaders(df), 8, target_range="auto")
    lo, hi = learn.targets[0].range
    assert lo < df.y.min() and df.y.max() < hi < 0 and learn.recorder.values[-1][-1] < 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "forest"}, "'forest'.*mlp"),
        ({"arch": "gandalf", "layers": [3]}, "no option 'layers'"),
        ({"y_range": (0, 1)}, "training values run from"),
        ({"target_range": (9, -9)}, "lo < hi"),
        ({"target_range": "wide"}, "'wide'"),
        ({"target_range": "auto", "y_range": (0, 1)}, "only one"),
        ({"dls": make_loaders(y="label"), "y_range": (0, 1)}, "'label', which is a class"),
        ({"dls": make_loaders(y=None)}, "y_names"),
        ({"metrics": ft.accuracy, "epochs": 1}, "CategoryBlock"),
        ({"emb_szs": {"x": 3}}, "emb_szs names 'x'"),
        ({"num_emb": "bins"}, "'bins'.*ple"),
        ({"head": {"depth": 2}}, "'depth'"),
        ({"virtual_batch_size": 0}, "virtual_batch_size is 0"),
    ],
    ids=range(13),
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        make_learner(**options)
