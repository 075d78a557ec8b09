"""GANDALF, GATE, NODE and DANet against PyTorch Tabular, with copied weights."""

import numpy as np
import pytest
import torch
from fastcore.basics import noop
from omegaconf import OmegaConf
from pytorch_tabular.models.common.layers import activations
from pytorch_tabular.models.danet.danet import DANetBackbone
from pytorch_tabular.models.gandalf import GANDALFBackbone
from pytorch_tabular.models.gate.gate_model import CustomHead, GatedAdditiveTreesBackbone
from pytorch_tabular.models.node.architecture_blocks import DenseODSTBlock
from torch import nn
from torch.testing import assert_close

from fasttab.archs.danet import DANet
from fasttab.archs.gandalf import Gandalf
from fasttab.archs.gate import Gate
from fasttab.archs.node import Node
from fasttab.layers.embeddings import Sizes
from fasttab.layers.sparse import compute_t_for_sparsity, entmoid15, sparsemoid, t_softmax

WIDTH = 7
SIZES = Sizes([], WIDTH, n_out=2, batch_norm_continuous_input=False)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def assert_relatively_close(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4 * max(expected.abs().max().item(), 1e-2))


def compare_with_reference(model, reference, pairs, postprocess=noop, postprocess_reference=noop, n_rows=40):
    """Each pair is a reference tensor, the model's tensor, and optionally a function that converts its layout."""
    pairs = [(*pair, noop)[:3] for pair in pairs]
    assert {id(p) for p in model.parameters()} <= {id(tensor) for _, tensor, _ in pairs}
    for reference_tensor, tensor, convert_layout in pairs:
        reference_tensor.data.copy_(convert_layout(tensor.data).reshape(reference_tensor.shape))
    trainable = [pair for pair in pairs if pair[1].requires_grad]
    for training in (True, False):
        x = torch.randn(n_rows, WIDTH, requires_grad=True)
        actual = postprocess(model.train(training)(None, x))
        expected = postprocess_reference(reference.train(training)(x))
        assert_relatively_close(actual, expected)
        upstream = torch.randn_like(actual)
        d_x, *grads = torch.autograd.grad(actual, [x, *(tensor for _, tensor, _ in trainable)], upstream)
        expected_d_x, *expected_grads = torch.autograd.grad(
            expected, [x, *(reference_tensor for reference_tensor, _, _ in trainable)], upstream
        )
        assert_relatively_close(d_x, expected_d_x)
        for grad, expected_grad, (_, _, convert_layout) in zip(grads, expected_grads, trainable):
            assert_relatively_close(convert_layout(grad).reshape(expected_grad.shape), expected_grad)
        for reference_tensor, tensor, convert_layout in pairs:
            assert_relatively_close(convert_layout(tensor).reshape(reference_tensor.shape), reference_tensor)
    with torch.no_grad():
        assert_relatively_close(postprocess(model(None, x)), expected)


def test_t_softmax():
    z = torch.randn(6, 20, requires_grad=True)
    upstream = torch.randn(6, 20)
    assert_relatively_close(compute_t_for_sparsity(z, 0.3), activations.RSoftmax.calculate_t(z, torch.tensor([0.3])))
    t = (3 * torch.rand(6, 1)).requires_grad_()
    actual, expected = t_softmax(z, t), activations.t_softmax(z, t)
    assert_relatively_close(actual, expected)
    for a, b in zip(*(torch.autograd.grad(p, [z, t], upstream) for p in (actual, expected))):
        assert_relatively_close(a, b)


@pytest.mark.parametrize("f", [entmoid15, sparsemoid])
def test_sigmoids(f):
    z = (2 * torch.randn(200)).requires_grad_()
    actual, expected = f(z), getattr(activations, f.__name__)(z)
    assert_relatively_close(actual, expected)
    assert_relatively_close(*(torch.autograd.grad(p.sum(), z)[0] for p in (actual, expected)))


def pair_gflu_tensors(model, reference):
    model.masks.t.data += 0.01  # The initial `t` can put an entry exactly at 0, where ReLU is not differentiable
    yield from [(reference.feature_masks, model.masks.logits), (reference.t, model.masks.t)]
    yield from zip(reference.W_in.parameters(), model.gates.parameters())
    yield from zip(reference.W_out.parameters(), model.candidates.parameters())


def test_gandalf():
    model, reference = Gandalf(SIZES), GANDALFBackbone([], WIDTH, 6)
    compare_with_reference(model, reference, pair_gflu_tensors(model.gflu, reference.gflus))


def pair_gate_tensors(model, reference):
    yield from pair_gflu_tensors(model.gflu, reference.gflus)
    tree_indices = [(trees, i) for trees in model.chain for i in range(trees.n_trees)]
    for (trees, i), tree in zip(tree_indices, reference.trees):
        for j, level in enumerate(trees.levels):
            level.masks.t.data += 0.01
            for s in range(2**j):
                stump = getattr(tree, f"decision_stump_{j}_{s}")
                tensors = level.masks.logits, level.masks.t, level.cuts, level.responses
                for pair in zip((stump.feature_mask, stump.t, stump.cut_points, stump.leaf_responses), tensors):
                    yield *pair, lambda t, i=i, s=s: t[i, :, s].T
    if reference.tree_wise_attention:
        yield from zip(reference.tree_attention.parameters(), model.attention.parameters())


@pytest.mark.parametrize(
    ("chained", "attention", "shared", "binning"),
    [
        (False, True, True, "sparsemoid"),
        (True, True, False, "sparsemoid"),
        (True, False, True, "entmoid"),
        (False, False, False, "sigmoid"),
    ],
)
def test_gate(chained, attention, shared, binning):
    options = {"gflu_stages": 2, "num_trees": 3, "tree_depth": 3, "binning_activation": binning}
    options |= {"chain_trees": chained, "tree_wise_attention": attention}
    model = Gate(SIZES, share_head_weights=shared, **options)
    reference = GatedAdditiveTreesBackbone([], WIDTH, feature_mask_function="t-softmax", **options)
    config = {"share_head_weights": shared, "task": "classification", "head": "LinearHead", "head_config": {}}
    head = CustomHead(8, OmegaConf.create({**config, "num_trees": 3, "output_dim": 2}))
    layers = [m for m in head.modules() if isinstance(m, nn.Linear)]
    for layer in layers:
        nn.init.zeros_(layer.bias)
    weight = torch.cat([layer.weight.data for layer in layers], 1)
    compare_with_reference(
        model, reference, [*pair_gate_tensors(model, reference), (head.eta, model.eta)], lambda h: h @ weight.T, head
    )


@pytest.mark.parametrize(
    ("num_layers", "max_features", "choice", "bins"),
    [(1, None, "entmax15", "entmoid15"), (3, None, "sparsemax", "sparsemoid"), (3, 20, "entmax15", "entmoid15")],
)
def test_node(num_layers, max_features, choice, bins):
    n_trees = 150 if num_layers == 1 else 4
    options = {"num_trees": n_trees, "num_layers": num_layers, "depth": 5, "max_features": max_features}
    model = Node(SIZES, choice_function=choice, bin_function=bins, threshold_init_cutoff=0.5, **options)
    model.init_from_data(None, torch.randn(200, WIDTH))
    functions = {"choice_function": getattr(activations, choice), "bin_function": getattr(activations, bins)}
    reference = DenseODSTBlock(WIDTH, tree_output_dim=5, **options, **functions)
    pairs = []
    for layer, reference_layer in zip(model.layers, reference):
        reference_layer._is_initialized_bool = True
        pairs += [
            (reference_layer.feature_selection_logits, layer.logits, lambda t: t.permute(2, 0, 1)),
            (reference_layer.feature_thresholds, layer.thresholds),
            (reference_layer.log_temperatures, layer.log_temperatures),
            (reference_layer.response, layer.responses, lambda t: nn.functional.pad(t, (0, 0, 0, 5 - t.shape[1]))),
        ]
    compare_with_reference(model, reference, pairs, postprocess_reference=lambda out: out[..., :2].mean(1))


@pytest.mark.parametrize("cutoff", [0.7, 1.0, 2.0])
def test_node_initial_thresholds(cutoff, monkeypatch):
    options = {"num_trees": 8, "num_layers": 1, "depth": 3, "threshold_init_cutoff": cutoff}
    model = Node(SIZES, **options)
    (reference,) = DenseODSTBlock(WIDTH, choice_function=activations.entmax15, **options)
    reference.feature_selection_logits.data.copy_(model.layers[0].logits.permute(2, 0, 1))
    x = torch.randn(1000, WIDTH)
    quantiles = torch.rand(8, 3)
    monkeypatch.setattr(np.random, "beta", lambda *args, **kwargs: quantiles.numpy())
    monkeypatch.setattr(torch.distributions.Beta, "sample", lambda self: quantiles)
    model.init_from_data(None, x)
    reference.initialize(x)
    assert_relatively_close(model.layers[0].thresholds, reference.feature_thresholds)
    assert_relatively_close(model.layers[0].log_temperatures, reference.log_temperatures)


def pair_abstract_layer_tensors(model, reference):
    def reorder_by_group(t):  # The reference stores each group's gates before its values
        return t.reshape(2, *model.group_shape, -1).flip(0).transpose(0, 1)

    nn.init.zeros_(reference.fc.bias)
    nn.init.uniform_(model.norm.weight, 0.5, 1.5)
    nn.init.normal_(model.norm.bias)
    yield from [(reference.masker.weight, model.logits), (reference.fc.weight, model.weight, reorder_by_group)]
    for name in ("weight", "bias", "running_mean", "running_var"):
        yield getattr(reference.bn.bn, name), getattr(model.norm, name), reorder_by_group


@pytest.mark.parametrize("n_rows", [16, 48, 40])
def test_danet(n_rows):
    options = {"n_layers": 2, "abstlay_dim_1": 6, "abstlay_dim_2": 10, "k": 3, "dropout_rate": 0}
    model = DANet(SIZES, virtual_batch_size=16, **options)
    reference = DANetBackbone(WIDTH, [], *options.values(), nn.LeakyReLU(), 16, 0, False)
    pairs = []
    for block, reference_block in zip(model.blocks, [reference.init_layer, *reference.layers]):
        for layers in [
            (block.first, reference_block.conv1),
            (block.second, reference_block.conv2),
            (block.shortcut, reference_block.downsample[1]),
        ]:
            pairs += pair_abstract_layer_tensors(*layers)
    compare_with_reference(model, reference, pairs, n_rows=n_rows)
