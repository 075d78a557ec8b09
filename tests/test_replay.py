"""Replayed training matches eager training step for step. Without a GPU, `tape.py` fakes the graphs."""

import contextlib
import copy
import os
import subprocess
import sys

import pytest
import tape
import torch
from helpers import make_learner, make_loaders, make_table
from torch import nn
from torch.testing import assert_close

import fasttab.all as ft
from fasttab.archs.registry import BUILT_IN
from fasttab.compat.optimizers import set_hyperparameter
from fasttab.training import replay as replay_module

GPU, BOTH = torch.cuda.is_available(), ["y", "label"]
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
BATCH_SIZES = [32] * 8 + [21, 20]  # The batches of an epoch


@pytest.fixture(autouse=True)
def use_tape_without_gpu(monkeypatch, enable_fast_gpu):
    monkeypatch.setattr("fasttab.training.loop.use_tensor_float32", contextlib.nullcontext)  # As for bfloat16
    if not GPU:
        for module in "training.replay", "layers.dropout":
            monkeypatch.setattr(f"fasttab.{module}.can_capture_graph", lambda device: True)
        monkeypatch.setattr("fasttab.backends.cuda.get_alignment", lambda device: 8)
        monkeypatch.setattr("fasttab.training.replay.capture_graph", tape.capture_graph)
        monkeypatch.setattr("fasttab.layers.sparse.sort_values", lambda x: x.detach().sort().values)  # Not NumPy's
        monkeypatch.setattr(ft.TabDataLoader, "_is_on_accelerator", True)  # So that labels are prechecked


class Trace(ft.Callback):
    run_valid = False

    def __init__(self):
        self.steps = []

    def after_batch(self):
        self.steps.append((self.learn.pred, self.learn.loss))  # Not copied: no later step may overwrite them


class RecordGradients(ft.Callback):
    def __init__(self):
        self.gradients = []

    def after_backward(self):
        self.gradients.append([p.grad.clone() for p in self.learn.model.parameters() if p.grad is not None])


def train_graph_and_eager(train, df, data, **kwargs):
    """Two equal learners after `train`: the first with graphs, the second without."""
    learners = []
    for cuda_graphs in (True, False):
        dls = make_loaders(make_table(372) if df is None else df, BOTH, **(data or {}))
        learners.append(make_learner(dls, **copy.deepcopy(kwargs)))
        learners[-1].cuda_graphs = cuda_graphs
        train(learners[-1])
    assert not learners[1].replay.replayed
    return learners


def compare_graph_with_eager(
    train=lambda learn: learn.fit_one_cycle(4, 3e-3), df=None, data=None, tolerance=2e-4, **kwargs
):
    """Train with graphs and without, check that every step agrees, and return the first learner's `replay`."""
    learners = train_graph_and_eager(train, df, data, cbs=Trace(), **kwargs)
    assert len(learners[0].trace.steps) >= len(BATCH_SIZES)
    tolerances = {"atol": tolerance, "rtol": tolerance}
    assert_close(*([[t.detach() for t in step] for step in learn.trace.steps] for learn in learners), **tolerances)
    assert_close(*(learn.get_preds()[0] for learn in learners), **tolerances)
    return learners[0].replay


def compare_gradients(prepare=lambda learn: learn, **kwargs):
    """Check each step's gradients at a rate of 0, where no rounding accumulates, so any precision has a tight bound."""
    learners = train_graph_and_eager(
        lambda learn: prepare(learn).fit(4, 0.0), None, None, cbs=RecordGradients(), **kwargs
    )
    assert learners[0].replay.replayed == 34
    for step in zip(*(learn.record_gradients.gradients for learn in learners), strict=True):
        assert_close(*step, rtol=1e-4, atol=1e-6, equal_nan=True)


@pytest.fixture
def disable_bfloat16(monkeypatch):
    """Over many steps, bfloat16 amplifies rounding errors."""
    for module in "training.muon", "archs.pack":
        monkeypatch.setattr(f"fasttab.{module}.get_fast_dtype", lambda device: torch.float32)


def make_fit_function(*cbs, epochs=4):
    return lambda learn: learn.fit_one_cycle(epochs, 3e-3, cbs=copy.deepcopy(cbs))


@pytest.mark.parametrize("arch", list(BUILT_IN))
def test_every_architecture(arch, disable_bfloat16):
    df = make_table(372).assign(y=lambda d: d.y.mask(d.x > 1), w=lambda d: d.z.abs())
    data = {"weight_name": "w", "y_block": {"y": ft.MixtureBlock(2)}}
    train = lambda learn: learn.fit_one_cycle(3, 1e-3)  # noqa: E731
    replay = compare_graph_with_eager(train, df, data, 2e-3, arch=arch, target_range="auto", loss_weights="learned")
    assert replay.obstacle is None and replay.replayed == 3 * len(BATCH_SIZES) - 2 * len(set(BATCH_SIZES))


@pytest.mark.parametrize("arch", list(BUILT_IN))
def test_gradients_match_in_the_default_precision(arch):
    compare_gradients(arch=arch)


@pytest.mark.parametrize("compare", [compare_graph_with_eager, compare_gradients])
def test_the_comparisons_detect_a_stale_gradient(compare, monkeypatch):
    run = replay_module._GradientGraph.run

    def run_with_one_stale_gradient(graph, batch):
        _, gradient = graph.grads[-1]
        stale_gradient = gradient.clone()
        run(graph, batch)
        gradient.copy_(stale_gradient.nan_to_num(0, 0, 0))

    monkeypatch.setattr(replay_module._GradientGraph, "run", run_with_one_stale_gradient)
    with pytest.raises(AssertionError, match="not close"):
        compare()


@pytest.mark.parametrize("opt_func", [ft.Adam, ft.Muon, ft.SGD, ft.ranger, ft.partial(ft.Adam, decouple_wd=False)])
def test_optimisers(opt_func, monkeypatch, disable_bfloat16):
    eager_steps, apply_updates = [], ft.FusedAdam.apply_updates

    def count_eager_steps(opt, updates):
        eager_steps.extend([] if torch.is_tensor(updates[0].coefficients.lr) else [1])
        apply_updates(opt, updates)

    monkeypatch.setattr(ft.FusedAdam, "apply_updates", count_eager_steps)
    replay = compare_graph_with_eager(opt_func=opt_func, wd=0.5, config={"layers": [32, 32]}, tolerance=2e-3)
    assert replay.replayed == 34 and replay.obstacle is None
    if opt_func in (ft.Adam, ft.Muon):
        assert len(eager_steps) == 40 + 7  # All of the eager learner's, and the other's until a shape is captured


def test_freezing_lr_find_and_later_fits():
    def run_fits(learn):
        learn.freeze()
        learn.fit(2, 1e-2)
        before = copy.deepcopy(learn.model.state_dict())
        learn.lr_find(end_lr=1e-2, num_it=20, show_plot=False, suggest_funcs=None)
        assert_close(learn.model.state_dict(), before, atol=0, rtol=0)
        learn.unfreeze()
        learn.fit_one_cycle(2, slice(1e-4, 1e-2))

    assert compare_graph_with_eager(run_fits).replayed == 14


class ChangeAtStep(ft.Callback):
    """Calls `change(learn)` before the twenty-fifth step."""

    def __init__(self, change):
        self.change = change

    def before_batch(self):
        if self.training and self.train_iter == 24:
            self.change(self.learn)


def replace_data(learn):
    for p in learn.model.parameters():
        p.data = 0.5 * p.data


CHANGES = {
    "dropout": lambda learn: setattr(learn.model.backbone.embedding.dropout, "p", 0.9999999),
    "freeze": lambda learn: learn.freeze_to(2),
    "eval": lambda learn: learn.model.backbone.layers.eval(),
    "data": replace_data,
    "hook": lambda learn: learn.model.head.register_forward_hook(lambda module, x, out: 0.5 * out),
    "gradient hook": lambda learn: learn.model.head[0].bias.register_hook(torch.neg),
    "loss": lambda learn: setattr(learn.loss_func.parts[1], "label_smoothing", 0.5),
    "optimiser": lambda learn: learn.create_opt(),
    "state": lambda learn: learn.opt.clear_state(),
    "eps": lambda learn: set_hyperparameter(learn.opt, "eps", 1.0),
    "decay": lambda learn: set_hyperparameter(learn.opt, "wd", 20.0),
    "callback": lambda learn: learn.add_cb(Penalty()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_a_fit_takes_effect_at_once(change):
    assert compare_graph_with_eager(make_fit_function(ChangeAtStep(CHANGES[change]))).replayed >= 18


class AccumulateTwoBatches(ft.Callback):
    """Accumulates two batches' gradients."""

    def before_step(self):
        if self.iter % 2 == 0:
            raise ft.CancelBatchException


class Noise(ft.Callback):
    def before_batch(self):
        if self.training:
            self.learn.xb = self.xb[0], self.xb[1] + 0.01 * self.iter


class NewGradients(ft.Callback):
    def before_step(self):
        for p in self.learn.model.parameters():
            p.grad = p.grad * (self.iter % 3)


@pytest.mark.parametrize(
    "cb", [ft.GradientClip(0.1), ft.AverageWeights(0.9), AccumulateTwoBatches(), Noise(), NewGradients()], ids=str
)
def test_callbacks_between_the_graphs(cb):
    assert compare_graph_with_eager(make_fit_function(cb)).replayed == 34


class Penalty(ft.Callback):
    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + self.iter * self.pred.square().mean()


class HandleEveryEvent(ft.Callback):
    def __call__(self, event_name):
        pass


@pytest.mark.parametrize("cb", [Penalty(), ft.GradientAccumulation(64), HandleEveryEvent()], ids=str)
def test_a_callback_inside_the_graph_makes_steps_eager(cb):
    replay = compare_graph_with_eager(make_fit_function(cb))
    assert not replay.replayed and replay.obstacle.startswith(f"{cb} handles")


class StatefulLinear(nn.Linear):
    """Its output depends on the list `calls`, whose mutation `Snapshot` does not detect."""

    def __init__(self, d_in):
        super().__init__(d_in, 8)
        self.calls = []

    def forward(self, x):
        self.calls.append(self.training)
        return super().forward(x) / sum(self.calls, 1)


@ft.capturable
class CapturableLinear(nn.Linear):
    def __init__(self, d_in, read=lambda x: 1):
        super().__init__(d_in, 8)
        self.read = read

    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.1, self.training) * self.read(x)


def test_custom_modules_are_replayed_only_if_marked():
    replay = compare_graph_with_eager(arch=StatefulLinear)
    assert not replay.replayed and replay.obstacle == "StatefulLinear is not marked capturable"
    assert compare_graph_with_eager(arch=CapturableLinear).replayed == 34


def test_a_patched_forward_is_not_replayed(monkeypatch):
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh())
    assert compare_graph_with_eager().obstacle == "ReLU is not marked capturable"


def test_failed_capture_falls_back_to_eager_steps():
    replay = compare_graph_with_eager(arch=lambda d_in: CapturableLinear(d_in, lambda x: x.abs().max().item() ** 0.1))
    assert not replay.replayed and replay.obstacle.startswith("graph capture failed")
    assert compare_graph_with_eager().replayed == 34


@needs_gpu
def test_capture_rejected_by_cuda_disables_graphs():
    script = """
import conftest
from test_replay import CapturableLinear, compare_graph_with_eager, ft, torch
ft.defaults.fast_gpu = True
arch = lambda d_in: CapturableLinear(d_in, lambda x: torch.cuda.synchronize() or 1)
assert compare_graph_with_eager(arch=arch).obstacle.startswith("graph capture")
torch.cuda.empty_cache()
assert not compare_graph_with_eager(config={"ps": 0.1}).replayed
"""  # In its own process, because graph capture stays disabled afterwards
    subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )


@pytest.mark.parametrize("has_missing_labels", [False, True])
def test_library_losses(has_missing_labels):
    df = make_table(372).assign(y=lambda d: d.y.mask(has_missing_labels & (d.x > 0)))
    losses = {"y": nn.HuberLoss(), "label": ft.CrossEntropyLossFlat(weight=torch.tensor([1.0, 3.0]))}
    assert compare_graph_with_eager(df=df, loss_func=losses).replayed == (0 if has_missing_labels else 34)


def test_a_change_to_a_partial_takes_effect():
    change = ChangeAtStep(lambda learn: learn.loss_func.custom_losses[0].keywords.update(delta=0.1))
    assert (
        compare_graph_with_eager(
            make_fit_function(change), loss_func={"y": ft.partial(nn.functional.huber_loss, delta=5.0)}
        ).replayed
        >= 18
    )


def test_labels_removed_by_a_callback_are_masked():
    class RemoveLabels(ft.Callback):
        def before_batch(self):
            if self.training and self.iter == 5:
                self.yb[0][::2, 0] = torch.nan

    assert compare_graph_with_eager(make_fit_function(RemoveLabels()), loss_func={"y": nn.HuberLoss()}).replayed >= 14


@pytest.mark.parametrize("arch", ["mlp", "realmlp", "pack"])
def test_fit_auto(arch, disable_bfloat16):
    replay = compare_graph_with_eager(lambda learn: learn.fit_auto(12), arch=arch, tolerance=1e-2)
    assert replay.replayed >= {"mlp": 114, "realmlp": 6, "pack": 92}[arch]


@pytest.mark.parametrize("arch", ["realmlp", "ft_transformer"])
def test_scheduled_dropout_is_captured_once(arch):
    recipe = ft.Recipe(1e-3, 4, 32, dropout_schedule=lambda progress: 1 - progress)
    replay = compare_graph_with_eager(lambda learn: learn.fit_auto(recipe=recipe), arch=arch, tolerance=2e-3)
    assert replay.obstacle is None and replay.replayed == 40 - 1 - 2 * len(set(BATCH_SIZES))


@pytest.mark.parametrize("precision", ["to_fp16", "to_bf16"])
def test_mixed_precision(precision, monkeypatch):
    if not GPU:
        monkeypatch.setattr("fastai.callback.fp16.autocast", lambda _, dtype: torch.autocast("cpu", dtype))
        monkeypatch.setattr("fastai.callback.fp16.GradScaler", lambda _, **kwargs: torch.GradScaler("cpu", **kwargs))
    elif precision == "to_bf16" and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bfloat16")
    compare_gradients(lambda learn: getattr(learn, precision)())
    assert not any(map(torch.is_autocast_enabled, ["cpu", "cuda"]))


@needs_gpu
@pytest.mark.parametrize("arch", list(BUILT_IN))
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_no_step_synchronizes_with_the_host(arch, cuda_graphs):
    class ForbidHostSync(ft.Callback):
        order = -100

        def before_batch(self):
            torch.cuda.set_sync_debug_mode("error" if self.epoch == 3 else "default")

        def after_train(self):
            torch.cuda.set_sync_debug_mode("default")

        after_validate = after_train

    learn = make_learner(make_loaders(y=BOTH), arch=arch, loss_func={"label": ft.CrossEntropyLossFlat()})
    learn.cuda_graphs = cuda_graphs
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        learn.fit_one_cycle(4, cbs=ForbidHostSync())
    assert learn.replay.replayed == 38 * cuda_graphs
