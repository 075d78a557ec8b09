"""The sparse maps, ghost batch norm and TabNet against the `entmax` and `pytorch-tabnet` packages."""

import entmax
import pytest
import torch
from fastai.optimizer import SGD
from helpers import make_learner, make_loaders
from pytorch_tabnet.tab_network import GBN, TabNetNoEmbeddings
from torch.testing import assert_close

from fasttab.archs.tabnet import TabNet
from fasttab.layers.embeddings import Sizes
from fasttab.layers.norm import BatchNorm
from fasttab.layers.sparse import entmax15, sparsemax


def assert_all_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, rtol=1e-4, atol=1e-4 * max(b.abs().max().item(), 1e-2))


@pytest.mark.parametrize("f", [sparsemax, entmax15])
@pytest.mark.parametrize("width", [1, 2, 17, 2000])
def test_sparse_maps(f, width):
    noise = torch.randn(4, width)
    z = torch.stack([noise, 1e-3 * noise, 100 * noise, noise + 1000, torch.zeros_like(noise)]).requires_grad_()
    actual, expected = f(z), getattr(entmax, f.__name__)(z)
    upstream = torch.randn_like(z)
    assert_all_close(actual, expected)
    assert_all_close(*(torch.autograd.grad(p, z, upstream)[0] for p in (actual, expected)))
    assert f(z.bfloat16()).dtype == torch.float32


@pytest.mark.parametrize("n_rows", [10, 64, 70])
def test_ghost_batch_norm(n_rows):
    model, reference = BatchNorm(5, 16, momentum=0.02), GBN(5, 16, momentum=0.02)
    torch.nn.init.normal_(model.weight)
    torch.nn.init.normal_(model.bias)
    reference.bn.load_state_dict(model.state_dict())
    for training in (True, True, False):
        x = (3 * torch.randn(n_rows, 5) + 100).requires_grad_()
        upstream = torch.randn(n_rows, 5)
        results = []
        for net, norm in [(model, model), (reference, reference.bn)]:
            out = net.train(training)(x)
            grads = torch.autograd.grad(out, [x, *net.parameters()], upstream)
            results.append([out, *grads, norm.running_mean, norm.running_var])
        assert_all_close(*results)


def pair_tensors(model, reference):
    """Both networks' weights and running statistics, in the same order."""
    weights = []
    norms = [(model.input_norm, reference.initial_bn)]
    for transformer, reference_transformer in zip(
        model.transformers, [reference.initial_splitter, *reference.feat_transformers]
    ):
        blocks = reference_transformer.shared, reference_transformer.specifics
        units = [unit for block in blocks for unit in getattr(block, "glu_layers", [])]
        weights += zip([*model.shared, *transformer.weights], [unit.fc.weight for unit in units], strict=True)
        norms += zip(transformer.norms, [unit.bn.bn for unit in units])
    weights += zip(model.attention, [step.fc.weight for step in reference.att_transformers])
    norms += zip(model.attention_norms, [step.bn.bn for step in reference.att_transformers])
    names = "weight", "bias", "running_mean", "running_var"
    return zip(*weights, *((getattr(a, name), getattr(b, name)) for a, b in norms for name in names))


@pytest.mark.parametrize(
    ("n_rows", "options"),
    [(64, {}), (70, {"n_shared": 0, "mask_type": "entmax"}), (20, {"n_independent": 0, "n_a": 3, "gamma": 2.0})],
)
def test_tabnet(n_rows, options):
    model = TabNet(Sizes([5, 8], 3), virtual_batch_size=32, lambda_sparse=1, **options)
    groups = torch.block_diag(*(torch.full((1, width), 1 / width) for width in (3, 4, 1, 1, 1)))
    reference = TabNetNoEmbeddings(10, 8, virtual_batch_size=32, group_attention_matrix=groups, **options)
    torch.nn.init.eye_(reference.final_mapping.weight)
    tensors, reference_tensors = pair_tensors(model, reference.encoder)
    for a, b in zip(tensors, reference_tensors):
        b.data.copy_(a.data.add_(0.1 * torch.rand_like(a)))
    for training in (True, False):
        x = torch.randint(5, (n_rows, 2)), torch.randn(n_rows, 3)
        upstream = torch.randn(n_rows, 8)
        actual = model.train(training)(*x)
        expected, negative_entropy = reference.train(training)(model.embedding(*x))
        actual, expected = (actual, (expected, -negative_entropy)) if training else ([actual], [expected])
        assert_all_close(actual, expected)
        grads = [
            torch.autograd.grad((out * upstream).sum() + sum(penalty), [p for p in candidates if p.requires_grad])
            for (out, *penalty), candidates in [(actual, tensors), (expected, reference_tensors)]
        ]
        assert_all_close(*grads)
        assert_all_close(tensors, reference_tensors)
    by_column = model.embedding.by_column(reference.forward_masks(model.embedding(*x))[0])
    has_decision = by_column.sum(1) > 1e-4
    assert_all_close([model.importance(*x)[has_decision]], [(by_column / by_column.sum(1, keepdim=True))[has_decision]])


def test_sparsity_loss_updates_weights():
    """After one step of SGD, the update due to the sparsity loss is proportional to `lambda_sparse`."""
    dls = make_loaders(bs=320)
    weights = []
    for lambda_sparse in (0, 1, 2):
        learn = make_learner(dls, arch="tabnet", config={"lambda_sparse": lambda_sparse}, opt_func=SGD)
        learn.fit(1, 1.0)
        weights.append(learn.model.backbone.attention[0].detach())
    assert (weights[1] - weights[0]).abs().max() > 1e-3
    assert_all_close([weights[2] - weights[0]], [2 * (weights[1] - weights[0])])
