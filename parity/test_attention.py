"""AutoInt against DeepCTR, with copied weights."""

import pytest
import torch
import torch.nn.functional as F
from deepctr_torch.layers.interaction import InteractingLayer
from torch import nn
from torch.testing import assert_close

from fasttab.archs.autoint import AutoInt
from fasttab.layers.embeddings import Sizes

TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("n_cont", [1, 6, 18])
def test_autoint(training, n_cont):
    torch.manual_seed(0)
    net = AutoInt(Sizes([5, 9], n_cont)).train(training)
    x = torch.randint(5, (100, 2)), torch.randn(100, n_cont)
    reference = nn.Sequential(*(InteractingLayer(64, 2, scaling=False) for _ in range(3))).train(training)
    layers = list(zip(net.layers[::2], reference, strict=True))
    for layer, reference_layer in layers:
        for weight, p in zip(layer.qkv.weight.chunk(4), reference_layer.parameters(), strict=True):
            p.data[: weight.shape[1]] = weight.data.T
    outputs = net(*x), reference(F.pad(net.embedding(*x).detach(), (0, 48))).flatten(1)  # DeepCTR's weights are square
    assert_close(*outputs, **TOLERANCES)
    assert_close(net.compute_interactions(*x), reference[0].normalized_att_scores.mean(0), **TOLERANCES)
    for out in outputs:
        out.sin().sum(1).mean().backward()
    for layer, reference_layer in layers:
        expected = torch.cat([p.grad[: layer.qkv.in_features].T for p in reference_layer.parameters()])
        assert_close(layer.qkv.weight.grad, expected, **TOLERANCES)
