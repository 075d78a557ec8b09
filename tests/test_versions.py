"""Procs, optimisers and stored models behave the same under fastai 2.8 and 2.9.

`python tests/test_versions.py` writes the files that the installed fastai's directory lacks. It never replaces one."""

import json
from functools import partial
from importlib.metadata import version
from pathlib import Path

import fastai.tabular.all as stock
import numpy as np
import pytest
import torch
from custom_code import CentreColumn, CountEpochs
from fasttransform import Transform
from helpers import disable_logging, make_learner, make_loaders, make_table
from torch.testing import assert_close

import fasttab.all as ft

STORED = Path(__file__).parent / "stored_by_fastai"
FASTAI_VERSION = ".".join(version("fastai").split(".")[:2])
PROCS = [ft.Categorify, ft.FillMissing, ft.Normalize]
BOTH = ["y", "label"]


class AppliesInSetups(CentreColumn):
    def setups(self, to):
        self.mean = float(to.items["z"].mean())
        return self(to)


class OverridesSetup(CentreColumn):
    def setup(self, items=None, train_setup=False):
        self.mean = float(items.train.items["z"].mean())
        return self(items)


class PlainTransform(Transform):
    def setups(self, to):
        self.mean = float(to.items["z"].mean())

    def encodes(self, to):
        to["z"] = to.items["z"] - self.mean
        return to


@pytest.mark.parametrize("proc", [CentreColumn, AppliesInSetups, OverridesSetup, PlainTransform])
def test_a_custom_proc_is_fitted_on_training_rows_and_applied_once(proc):
    df = make_table().assign(z=lambda d: d.index.astype(float))
    dls = make_loaders(df, procs=[proc], cat_names=["g"], cont_names=["z"])
    expected = df.z - df.z[:320].mean()
    assert [*dls.train.items.z, *dls.valid.items.z] == expected.tolist()
    assert dls.test_dl(df).items.z.tolist() == expected.tolist()


def test_integer_categories_have_the_same_codes_in_training_and_prediction():
    df = make_table().assign(shop=np.arange(400) % 4 * 10 + 10)
    dls = make_loaders(df, cat_names=["shop"], cont_names=[])
    for dl in (dls.train, dls.valid, dls.test_dl(df)):
        assert dl.dataset.tensors()[0][:4, 0].tolist() == [1, 2, 3, 4]


def test_fasttab_procs_give_fastais_values_in_a_stock_table():
    df = make_table().assign(x=lambda d: d.x.mask(d.index % 9 == 0))
    actual, expected = (
        stock.TabularPandas(df, procs, ["g"], ["x", "z"], "y", splits=(list(range(320)), list(range(320, 400))))
        for procs in (PROCS, [stock.Categorify, stock.FillMissing, stock.Normalize])
    )
    assert list(actual.x_names) == list(expected.x_names)
    np.testing.assert_allclose(actual.xs.to_numpy(float), expected.xs.to_numpy(float), atol=1e-5)


@pytest.mark.parametrize("form", ["class", "partial", "instance", "wrapper"])
def test_a_torch_optimiser_takes_the_steps_of_a_plain_loop(form, disable_fast_gpu):
    dls = make_loaders(shuffle=False)
    learn, expected = make_learner(dls), make_learner(dls)
    options = {} if form == "class" else {"eps": 1e-2}
    learn.opt_func = {
        "class": torch.optim.AdamW,
        "partial": partial(torch.optim.AdamW, **options),
        "instance": torch.optim.AdamW(learn.model.parameters(), **options),
        "wrapper": partial(ft.OptimWrapper, opt=torch.optim.AdamW, **options),
    }[form]
    learn.fit_one_cycle(1, 1e-2, wd=0.3)
    opt, history = torch.optim.AdamW(expected.model.parameters(), weight_decay=0.3, **options), learn.recorder.hps
    assert max(history["lr"]) == pytest.approx(1e-2, rel=0.02) and history["mom"][0] == pytest.approx(0.95)
    for (x_cat, x_cont, y), lr, mom in zip(dls.train, history["lr"], history["mom"], strict=True):
        opt.param_groups[0].update(lr=lr, betas=(mom, 0.999))
        expected.loss_func.to(y.device)(expected.model.train()(x_cat, x_cont), y).backward()
        opt.step()
        opt.zero_grad()
    assert_close(learn.get_preds()[0], expected.get_preds()[0], atol=5e-3, rtol=0)


def test_a_torch_optimiser_supports_fastais_workflow():
    learn = make_learner(opt_func=torch.optim.AdamW)
    assert 1e-4 < learn.lr_find(show_plot=False).valley < 1
    learn.fine_tune(8, 5e-2, lr_mult=2, cbs=[ft.SaveModelCallback(with_opt=True), ft.ReduceLROnPlateau()])
    assert learn.validate()[1] < 1 and "Total params" in learn.summary()
    with pytest.raises(FloatingPointError):
        learn.fit(1, 1e30)
    assert learn.validate()[1] < 1 and not getattr(learn.opt, "opt", learn.opt).state


def test_an_optimiser_instance_is_rebuilt_for_folds_and_exports():
    learn = make_learner()
    learn.opt_func = torch.optim.AdamW(learn.model.parameters())
    untrained_loss = learn.validate()[0]
    assert learn.cross_validate(2, lambda fold: fold.fit(8, 2e-2)).scores.loss.max() < untrained_loss / 4
    learn.export("model.pkl")
    loaded = disable_logging(ft.load_learner("model.pkl"))
    loaded.dls = loaded.dls.with_rows(make_table(), seed=0)
    loaded.fit(8, 2e-2)
    assert loaded.validate()[0] < untrained_loss / 4


def test_the_callers_scheduler_keeps_its_history():
    scheduler = ft.ParamScheduler({"lr": ft.SchedLin(0.0, 1e-2)})
    make_learner().fit(1, cbs=scheduler)
    assert scheduler.hps["lr"] == pytest.approx(np.arange(10) / 1000)


def make_learners():
    """For each file's name, a learner that is trained for one epoch."""
    dls = make_loaders(y=BOTH)
    metrics = [{"y": ft.rmse}, {"label": ft.F1Score()}, {"label": ft.accuracy}]
    custom = {"metrics": metrics, "cbs": CountEpochs(), "loss_func": {"label": ft.FocalLossFlat()}}
    options = {
        "default.safetensors": {"dls": dls},
        "checkpoint.pth": {"dls": dls},
        "custom.pkl": {"dls": make_loaders(y=BOTH, procs=[*PROCS, CentreColumn]), "opt_func": ft.ranger, **custom},
        "muon.pkl": {"dls": dls, "opt_func": ft.Muon},
        "native.pkl": {"dls": dls, "opt_func": torch.optim.AdamW},
    }
    return {
        name: make_learner(epochs=1, lr=3e-3, config={"layers": [16]}, **kwargs) for name, kwargs in options.items()
    }


def predict_numbers(learn):
    return learn.predict_df(make_table(5, seed=1))[["y", "label_proba_high"]].to_numpy(float).tolist()


@pytest.mark.filterwarnings("error:Could not load the optimizer")
@pytest.mark.parametrize(
    "path", sorted(p for p in STORED.glob("*/*") if p.suffix != ".json"), ids=lambda p: f"{p.parent.name}/{p.name}"
)
def test_a_model_from_either_fastai_predicts_the_same_and_trains_further(path):
    if path.suffix == ".pth":
        learn = make_learner(make_loaders(y=BOTH), config={"layers": [16]}, seed=5).load(path.with_suffix(""))
        assert {float(state["step"]) for state in learn.opt.state.values()} == {10}
    else:
        learn = disable_logging(ft.load_learner(path))
        learn.dls = learn.dls.with_rows(make_table(), seed=0)
    np.testing.assert_allclose(predict_numbers(learn), json.loads(Path(f"{path}.json").read_text()), atol=1e-4)
    initial_loss = learn.validate()[0]
    learn.fit_one_cycle(8, 3e-2)
    assert learn.validate()[0] < initial_loss / 3


def test_both_fastai_versions_have_stored_files():
    assert {p.parent.name for p in STORED.glob("*/custom.pkl")} >= {"2.8", "2.9", FASTAI_VERSION}


if __name__ == "__main__":
    for name, learn in make_learners().items():
        if not (path := STORED.absolute() / FASTAI_VERSION / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            learn.save(path.with_suffix("")) if path.suffix == ".pth" else learn.export(path)
            Path(f"{path}.json").write_text(json.dumps(predict_numbers(learn)) + "\n")
