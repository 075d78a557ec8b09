"""Nothing assumes the CPU, and a training step never waits for the host.

Meta tensors have shapes but no values, so reading one, or making a shape depend on one, is an error."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fasttab.all as ft
from fasttab.archs.registry import BUILT_IN
from fasttab.backends.determinism import use_seed
from fasttab.training.recipe_callbacks import FollowRecipe

BOTH = ["y", "label"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.usefixtures("enable_fast_gpu")


@pytest.fixture(params=list(BUILT_IN))
def arch(request):
    return request.param


class ForbidMixedDevices(TorchDispatchMode):
    """Rejects operands on different devices, as a GPU would."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {t.device.type for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim}
        assert len(devices) < 2, f"{func} mixes {devices}"
        return func(*args, **kwargs or {})


class Finished(Exception):
    pass


class StopAfterTraining(ft.Callback):
    order = -100

    def after_train(self):
        raise Finished("before anything reads the epoch's results")


def test_custom_loss_does_not_synchronize_without_missing_labels():
    losses = {"y": torch.nn.HuberLoss(), "label": ft.CrossEntropyLossFlat(weight=torch.tensor([1.0, 2.0]))}
    dls = make_loaders(make_table(120).assign(w=1.0), BOTH, weight_name="w", device="meta")
    learn = make_learner(dls, loss_func=losses, opt_func=ft.SGD)
    learn.loss_func.to("meta")
    with pytest.raises(Finished), ForbidMixedDevices():
        learn.fit(1, cbs=StopAfterTraining())
    assert len(learn.recorder.losses) == 3


@pytest.mark.parametrize("num_emb", [None, "ple"])
def test_a_step_stays_on_its_device(arch, num_emb):
    df = make_table(120).assign(y=lambda d: d.y.mask(d.x > 1), w=1.0, n=lambda d: d.x)
    dls = make_loaders(df, [*BOTH, "n"], y_block={"n": ft.MixtureBlock(2)}, weight_name="w", device="meta")
    learn = make_learner(dls, arch=arch, num_emb=num_emb, target_range="auto", loss_weights="learned", opt_func=ft.SGD)
    learn.remove_cb(learn.calibrate_mixtures).loss_func.to("meta")
    with pytest.raises(Finished), ForbidMixedDevices():
        learn.fit_one_cycle(1, cbs=StopAfterTraining())
    assert len(learn.recorder.losses) == 3 and learn.recorder.losses[-1].is_meta
    with torch.no_grad(), ForbidMixedDevices():
        assert learn.model(*dls.valid.one_batch()[:2]).shape == (24, 9)


@pytest.mark.parametrize("arch", ["mlp", "ft_transformer"])
def test_running_out_of_memory_halves_the_batch(arch):
    learn, df = make_learner(arch=arch), make_table()
    expected, sizes = learn.predict_df(df), []

    def raise_above_limit(module, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > 120:
            raise torch.cuda.OutOfMemoryError

    learn.model.backbone.register_forward_pre_hook(raise_above_limit)
    assert_frame_equal(learn.predict_df(df), expected, atol=1e-5)
    assert sizes == [400, 200, 100, 100, 100, 100]


@needs_gpu
def test_prediction_larger_than_free_memory():
    learn, df = make_learner(arch="tabm", config={"k": 32, "d_block": 512}), make_table(4096)
    expected = learn.predict_df(df)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / torch.cuda.mem_get_info()[1])
    try:
        assert_frame_equal(learn.predict_df(df), expected, atol=1e-4)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert learn.model.memory_row_limit < 4096


@needs_gpu
def test_training_without_the_fast_path(disable_fast_gpu):
    learn = make_learner(epochs=5)
    assert learn.validate()[0] < 0.2 and not learn.replay.replayed and not learn.dls.train.device_cache.copies


@pytest.mark.parametrize("fits_device", [True, False])
def test_an_epoch_visits_every_row_once(fits_device, monkeypatch):
    monkeypatch.setattr("fasttab.backends.cuda.fits_device_memory", lambda *args: fits_device)
    dl = make_loaders(make_table(300_000).assign(y=range(300_000), w=lambda d: d.y), weight_name="w", bs=512).train
    orders = []
    for _ in range(2):
        batches = list(dl)
        orders.append(torch.cat([b[2][:, 0] for b in batches]))
        assert orders[-1].is_cuda == torch.cuda.is_available() and torch.equal(
            orders[-1], torch.cat([b.weight for b in batches])
        )
        assert orders[-1].sort().values.tolist() == list(range(240_000))
    assert not torch.equal(*orders) and bool(dl.device_cache.copies) == fits_device
    dl.dataset.items["y"] = -1.0
    assert (dl.one_batch()[2] == -1).all()


@needs_gpu
@pytest.mark.parametrize("arch", ["mlp", "pack"])
def test_nothing_needs_bfloat16(arch, monkeypatch):
    class NoBfloat16(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            assert getattr(out, "dtype", None) != torch.bfloat16, func
            return out

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))  # A T4
    learn = make_learner(arch=arch, opt_func=ft.Muon)
    learn.cuda_graphs = False
    with NoBfloat16():
        learn.fit_auto(3)
        learn.to_fp16().fit(2, 1e-2)
    assert learn.recorder.values[-1][1] < 0.5


@needs_gpu
@pytest.mark.parametrize("precision", ["to_fp32", "to_fp16", "to_bf16"])
def test_a_model_from_a_gpu_predicts_the_same_on_a_cpu(arch, precision):
    if precision == "to_bf16" and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bfloat16")
    df, loss = (
        make_table().assign(y=lambda d: 2e5 + 1e4 * d.y),
        ft.CrossEntropyLossFlat(weight=torch.tensor([1.0, 2.0])),
    )
    dls = make_loaders(df.assign(n=df.y), [*BOTH, "n"], y_block={"n": ft.MixtureBlock(2)})
    learn = getattr(make_learner(dls, arch=arch, loss_func={"label": loss}), precision)()
    learn.fit_one_cycle(10)
    assert learn.model.device.type == "cuda" and learn.recorder.values[-1][1] < learn.recorder.values[0][1]
    assert learn.replay.obstacle is None and learn.recorder.losses[-1].dtype == torch.float32
    for name in ("model.pkl", "model.safetensors"):
        learn.export(name)
        loaded = ft.load_learner(name)
        assert loaded.model.device.type == "cpu"
        assert_frame_equal(loaded.predict_df(df), learn.predict_df(df), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("arch", ["mlp", "tabm", "realmlp", "pack"])
@pytest.mark.parametrize("opt_func", [ft.FusedAdam, ft.Muon, "recipe"])
def test_an_optimiser_step_stays_on_its_device(arch, opt_func):
    learn = make_learner(make_loaders(make_table(120), "y", device="meta"), arch=arch)
    learn.loss_func.to("meta")
    callbacks = [StopAfterTraining(), ft.AverageWeights()]
    if opt_func == "recipe":
        callbacks.append(FollowRecipe(learn.model, learn.model.backbone.recipe(96)))
        learn.opt = callbacks[-1].optimizer
    else:
        learn.opt_func = opt_func
    with pytest.raises(Finished), ForbidMixedDevices():
        learn.fit(1, cbs=callbacks)
    assert {state["step"] for state in learn.opt.state.values()} == {3}
    assert all(state["grad_avg"].is_meta for state in learn.opt.state.values())


def test_a_seed_covers_the_mps_generator(monkeypatch):
    generator = torch.Generator().manual_seed(7)  # A fake of the device's generator
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    with use_seed(3):
        assert generator.initial_seed() == 3
    assert generator.initial_seed() == 7


def test_gradient_clipping_needs_no_foreach_kernels(monkeypatch):
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda device: False)  # As on MPS
    monkeypatch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda tensors, device: False)
    learn = make_learner(arch="tabm")
    initial_loss = learn.validate()[0]
    learn.fit_auto(5)
    assert learn.validate()[0] < initial_loss


def test_the_loss_returns_to_the_device_of_its_inputs():
    loss_func = make_learner(make_loaders(y=BOTH)).loss_func.cpu()
    with pytest.raises(NotImplementedError, match="meta"):  # Computed on the loss's device, then copied back
        loss_func.to("meta")(torch.randn(4, 3), torch.zeros(4, 2))


def test_the_loss_takes_the_results_of_get_preds():
    learn = make_learner(make_loaders(y=BOTH), 1, loss_weights="learned")
    loss = learn.loss_func(*learn.get_preds(act=ft.noop))
    assert loss.is_cpu and loss.item() == pytest.approx(learn.validate()[0], abs=1e-4)


@needs_gpu
def test_a_model_from_a_gpu_loads_without_one():
    df, weight = make_table(), torch.tensor([1.0, 5.0], device="cuda")
    learn = make_learner(make_loaders(df, "label"), 3, loss_func=ft.CrossEntropyLossFlat(weight=weight))
    names = ["model.pkl", "model.safetensors"]
    for name in names:
        learn.export(name)
    df.to_csv("rows.csv", index=False)
    script = f"""
from fasttab.all import *
assert not torch.cuda.is_available()
df = pd.read_csv("rows.csv")
for name in {names}:
    learn = load_learner(name)
    learn.predict_df(df).to_csv(name + ".csv", index=False)
    Path(name + ".loss").write_text(str(learn.validate(dl=learn.dls.test_dl(df))[0]))
"""
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
    for name in names:
        loss = Path(f"{name}.loss").read_text()
        assert_frame_equal(pd.read_csv(f"{name}.csv"), learn.predict_df(df), check_dtype=False, atol=1e-4)
        assert float(loss) == pytest.approx(learn.validate(dl=learn.dls.test_dl(df))[0], rel=1e-3)
