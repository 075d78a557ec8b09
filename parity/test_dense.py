"""The category embedding MLP against PyTorch Tabular, and RealMLP against pytabkit, with copied weights."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytabkit
import pytest
import torch
from pytorch_tabular.models.category_embedding import CategoryEmbeddingBackbone
from torch.testing import assert_close

from fasttab.all import Sizes, TabularDataLoaders, tabular_learner
from fasttab.archs.category_embedding import CategoryEmbedding

TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("use_batch_norm", [True, False])
def test_category_embedding(training, use_batch_norm):
    torch.manual_seed(0)
    options = {"activation": "LeakyReLU", "use_batch_norm": use_batch_norm, "initialization": "xavier", "dropout": 0}
    net = CategoryEmbedding(Sizes([5, 30], 3), **options).train(training)
    config = SimpleNamespace(layers="128-64-32", embedded_cat_dim=18, continuous_dim=3, **options)
    if use_batch_norm:  # Its constructor would initialise the norms as if they were matrices
        config.initialization = "none"
    reference = CategoryEmbeddingBackbone(config).train(training)
    pairs = list(zip(net.layers.parameters(), reference.parameters(), strict=True))
    for parameter, reference_parameter in pairs:
        reference_parameter.data.copy_(parameter)
    x = torch.randint(5, (300, 2)), torch.randn(300, 3)
    outputs = net(*x), reference(net.embedding(*x).detach())
    assert_close(*outputs, **TOLERANCES)
    for out in outputs:
        out.sin().sum(1).mean().backward()
    assert_close(*zip(*((a.grad, b.grad) for a, b in pairs)), **TOLERANCES)
    assert_close(*([b for b in m.buffers() if b.ndim] for m in (net.layers, reference)), **TOLERANCES)


def make_single_batch_table(is_classification):
    """Exactly one batch, so that shuffling has no effect, with a column for each of RealMLP's encodings."""
    rng = np.random.default_rng(0)
    n_rows = 256
    df = pd.DataFrame({"skewed": rng.lognormal(size=n_rows), "sparse": (rng.random(n_rows) < 0.1) * rng.random(n_rows)})
    for cardinality in (2, 8, 9):
        df[f"c{cardinality}"] = pd.Categorical(rng.permutation(n_rows) % cardinality)
    y = np.log(df.skewed) + df.c9.cat.codes % 3 + df.c2.cat.codes
    return df, pd.qcut(y, 3, labels=list("abc")).astype(str) if is_classification else y


def make_realmlp_pair(is_classification, epochs):
    """An untrained learner with pytabkit's initial weights, and pytabkit's model after `epochs` steps from them."""
    x, y = make_single_batch_table(is_classification)
    cls = pytabkit.RealMLP_TD_Classifier if is_classification else pytabkit.RealMLP_TD_Regressor
    options = {"device": "cpu", "n_threads": 1, "random_state": 0, "p_drop": 0.0}
    options |= {"use_ls": False, "val_metric_name": "cross_entropy"} if is_classification else {}
    initial, trained = (
        cls(**options, **overrides).fit(x, y, X_val=x, y_val=y)
        for overrides in ({"n_epochs": 1, "lr": 0}, {"n_epochs": epochs})
    )
    df = pd.concat([x.assign(y=y)] * 2, ignore_index=True)
    dls = TabularDataLoaders.from_df(df, y_names="y", valid_idx=range(len(x), len(df)), device="cpu")
    learn = tabular_learner(dls, arch="realmlp", config={"p_drop": 0.0}, seed=0)
    for parameter, read_reference in pair_parameters(learn.model, initial.alg_interface_.model):
        parameter.data.copy_(read_reference(lambda p: p.data))
    return learn, initial, trained, x


def pair_parameters(model, reference):
    """Each parameter of `model`, and a function that reads its counterpart's value or gradient in the same layout."""
    frequencies, weight, phases, bias, table, scale, *layers = reference.parameters()
    counterparts = [scale, frequencies, phases, weight, bias, table, *layers]
    for parameter, p in zip(model.parameters(), counterparts, strict=True):
        yield parameter, lambda f, parameter=parameter, p=p: (f(p) if p is table else f(p).mT).reshape(parameter.shape)


def compute_predictions(learn, reference, x):
    df = learn.predict_df(x)
    if hasattr(reference, "predict_proba"):
        return df.iloc[:, 1:].to_numpy(), reference.predict_proba(x)
    return df.y.to_numpy(), reference.predict(x)


@pytest.mark.parametrize("is_classification", [True, False])
def test_realmlp_outputs_and_gradients(is_classification):
    learn, initial, _, x = make_realmlp_pair(is_classification, 1)
    np.testing.assert_allclose(*compute_predictions(learn, initial, x), **TOLERANCES)
    reference = initial.alg_interface_.model
    x_cat, x_cont, y = learn.dls.valid.one_batch()
    inputs = reference.creator.static_model({"x_cat": x_cat, "x_cont": torch.tensor(x.iloc[:, :2].to_numpy()).float()})
    inputs["y"] = y  # pytabkit's forward pass requires the targets in training mode, only to standardise them
    outputs = (
        learn.model.train()(x_cat, x_cont),
        reference.model.train()({k: t[None] for k, t in inputs.items()})["x_cont"][0],
    )
    standardized = (outputs[0] - learn.model.unscale.shift) / learn.model.unscale.scale
    assert_close(standardized, outputs[1], **TOLERANCES)
    for out in (standardized, outputs[1]):
        out.sin().mean().backward()
    for parameter, read_reference in pair_parameters(learn.model, reference):
        assert_close(parameter.grad, read_reference(lambda p: p.grad), **TOLERANCES)


@pytest.mark.parametrize("is_classification", [True, False])
@pytest.mark.parametrize("steps", [2, 24])  # The first learning rate is 0; 24 steps cover every schedule
def test_realmlp_recipe(is_classification, steps):
    learn, _, trained, x = make_realmlp_pair(is_classification, steps)
    with learn.no_bar(), learn.no_logging():
        learn.fit_auto(steps)
    for parameter, read_reference in pair_parameters(learn.model, trained.alg_interface_.model):
        assert_close(parameter.data, read_reference(lambda p: p.data), rtol=0, atol=2e-4 * steps)  # Updates reach 1.2
    np.testing.assert_allclose(*compute_predictions(learn, trained, x), atol=1e-3)
