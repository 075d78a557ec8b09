"""The contract that every architecture in the registry must satisfy."""

import copy
import inspect

import numpy as np
import pytest
import torch
from helpers import make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

from fasttab.all import Adam, MixtureBlock, load_learner
from fasttab.archs.registry import BUILT_IN
from fasttab.layers.embeddings import CategoryTable
from fasttab.layers.norm import BatchNorm
from fasttab.models.recipe import decay_weights

MIXED_TARGETS = ["y", "label"]


@pytest.fixture(params=list(BUILT_IN))
def arch(request):
    return request.param


def predict_batch(learn, model=None):
    x_cat, x_cont, _ = learn.dls.valid.one_batch()
    model = (learn.model if model is None else model).eval()
    with torch.no_grad():
        return model(x_cat, x_cont.to(model.unscale.shift.dtype))


def reload_model(learn):
    """Return a new model with the weights of `learn` and empty caches."""
    learn.export("reloaded.safetensors")
    return load_learner("reloaded.safetensors", cpu=False).model


@pytest.mark.parametrize(
    ("columns", "targets"),
    [
        ("gxz", ["y"]),
        ("gxz", ["label"]),
        ("gxz", MIXED_TARGETS),
        ("xz", MIXED_TARGETS),
        ("gh", MIXED_TARGETS),
        ("x", MIXED_TARGETS),
        ("g", MIXED_TARGETS),
    ],
    ids=str,
)
def test_converges_at_suggested_learning_rate(arch, columns, targets):
    df = make_table(640).assign(h=lambda d: np.where(d.x > 0, "up", "down"))
    if "g" not in columns:
        df = df.assign(y=3 * df.x + 5, label=np.where(df.x > 0, "high", "low"))
    learn = make_learner(make_loaders(df[[*columns, *targets]], targets, bs=64), arch=arch)
    learn.fit_one_cycle(20, learn.lr_find(show_plot=False).valley)
    valid = df[512:]
    pred = learn.predict_df(valid)
    if "y" in targets:
        assert np.sqrt(((pred.y - valid.y) ** 2).mean()) < 0.5 * valid.y.std()
    if "label" in targets:
        assert (pred.label == valid.label).mean() > 0.85


def test_prediction_is_independent_of_batch(arch):
    learn = make_learner(make_loaders(y=MIXED_TARGETS), 1, arch=arch)
    df = make_table(300, seed=1)
    expected = learn.predict_df(df)
    for i in (0, 299):
        assert_frame_equal(learn.predict_df(df.iloc[[i]]), expected.iloc[[i]], atol=1e-4)


@pytest.mark.parametrize("suffix", ["pkl", "safetensors"])
@pytest.mark.parametrize("num_emb", [None, "ple", "periodic"])
def test_export_preserves_predictions(arch, suffix, num_emb):
    dls = make_loaders(y=MIXED_TARGETS, y_block={"y": MixtureBlock(2)})
    learn = make_learner(dls, 1, arch=arch, target_range="auto", num_emb=num_emb)
    df = make_table(seed=1)
    learn.export(f"model.{suffix}")
    torch.manual_seed(123)
    loaded = load_learner(f"model.{suffix}", cpu=False)
    assert_frame_equal(loaded.predict_df(df, [0.1]), learn.predict_df(df, [0.1]))
    loaded.dls = loaded.dls.with_rows(df.assign(x=df.x + 1), seed=0)
    initial_parameters = [p.detach().clone() for p in loaded.model.parameters()]
    with loaded.no_bar(), loaded.no_logging():
        loaded.fit(1, 1e-9)  # Initialising from the data again would move the weights far more
    assert_close(list(loaded.model.parameters()), initial_parameters, atol=1e-4, rtol=0)


def test_parameter_update_invalidates_prediction_cache(arch):
    learn = make_learner(make_loaders(y=MIXED_TARGETS), 1, arch=arch)
    initial = predict_batch(learn)
    learn.save("initial")
    learn.fit(1, 1e-2)
    assert not torch.allclose(predict_batch(learn), initial)
    assert_close(predict_batch(learn), predict_batch(learn, reload_model(learn)))
    learn.load("initial")
    assert_close(predict_batch(learn), initial)
    for p in learn.model.parameters():
        p.data.mul_(0.9)
    changed = predict_batch(learn)
    assert_close(changed, predict_batch(learn, reload_model(learn)))
    assert_close(predict_batch(learn, copy.deepcopy(learn.model).double()).float(), changed, atol=1e-3, rtol=1e-3)
    assert predict_batch(learn, learn.model.double()).dtype == torch.float64


def test_fused_optimizer_matches_fastai_adam(arch):
    weights = []
    for opt_func in (Adam, lambda params, lr: Adam(params, lr)):  # Only `Adam` itself is replaced by `FusedAdam`
        learn = make_learner(make_loaders(make_table(80), MIXED_TARGETS), arch=arch, opt_func=opt_func)
        learn.fit(1, 1e-2)
        weights.append(torch.cat([p.detach().flatten() for p in learn.model.parameters()]))
    assert ((weights[0] - weights[1]).abs() > 2e-3).float().mean() < (0.01 if arch == "pack" else 1e-4)  # bfloat16


def test_embedding_tables_are_the_only_decayed_vectors(arch):
    """`decay_weights` identifies a table by its parameter name, so renaming the attribute would disable its decay."""
    df = make_table().assign(h=lambda d: [f"v{i % 20}" for i in d.index])  # Too many levels for one-hot encoding
    model = make_learner(make_loaders(df), arch=arch).model
    parameters = dict(model.named_parameters())
    expected = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, CategoryTable)}
    assert expected or arch == "tabm"
    assert {name for name, p in parameters.items() if p.ndim == 1 and decay_weights(name, p).wd} == expected


def test_invalid_option_error_lists_valid_options(arch):
    options = list(inspect.signature(BUILT_IN[arch]).parameters)[1:]
    for config in [{"no_such_option": 1}, {"embedding_dropout": 1.5}, *({name: -7} for name in options)]:
        with pytest.raises(ValueError, match=next(iter(config))) as error:
            make_learner(arch=arch, config=config)
        assert all(name in str(error.value) for name in options)


def test_common_options_are_applied(arch):
    config = {"embedding_dropout": 0.1, "batch_norm_continuous_input": True}
    learn = make_learner(make_loaders(y=MIXED_TARGETS), 1, arch=arch, config=config, head=[8], virtual_batch_size=8)
    norms = [m for m in learn.model.modules() if isinstance(m, torch.nn.BatchNorm1d)]
    assert norms and all(isinstance(m, BatchNorm) and m.virtual_batch_size == 8 for m in norms)
    assert np.isfinite(learn.validate()[0])
    assert "Total params" in learn.summary()


def test_frozen_model_trains_and_supports_deepcopy(arch):
    learn = make_learner(make_loaders(y=MIXED_TARGETS), arch=arch)
    learn.freeze()
    assert not all(p.requires_grad for p in learn.model.parameters())
    learn.fit(1, slice(1e-3))
    learn.model.train()(*learn.dls.one_batch()[:2])
    assert_close(predict_batch(learn, copy.deepcopy(learn.model)), predict_batch(learn))


def test_seed_makes_training_reproducible(arch):
    dls = make_loaders(y=MIXED_TARGETS)
    assert torch.equal(predict_batch(make_learner(dls, 1, arch=arch)), predict_batch(make_learner(dls, 1, arch=arch)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_does_not_overflow_on_large_targets(arch, dtype):
    learn = make_learner(make_loaders(make_table().assign(y=lambda d: 2e5 + 1e4 * d.y)), 2, arch=arch)
    x_cat, x_cont, y = learn.dls.one_batch()
    with torch.autocast(y.device.type, dtype):
        pred = learn.model.train()(x_cat, x_cont)
        loss = learn.loss_func(pred, y)
    loss.backward()
    assert pred.dtype == loss.dtype == torch.float32 and loss < 5
    assert all(p.grad.isfinite().all() for p in learn.model.parameters() if p.grad is not None)
