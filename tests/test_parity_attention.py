"""The attention architectures, TANGOS and the numeric embeddings against other implementations, with copied weights."""

import itertools

import pytest
import rtdl_num_embeddings
import rtdl_revisiting_models
import torch
import torch.nn.functional as F
from helpers import make_learner, make_loaders, trace_module
from torch import nn
from torch.testing import assert_close

from fasttab.archs.autoint import AutoInt
from fasttab.archs.ft_transformer import FTTransformer
from fasttab.archs.tab_transformer import TabTransformer
from fasttab.archs.tangos import Tangos
from fasttab.layers.embeddings import Sizes
from fasttab.layers.numeric import PeriodicEmbedding, PiecewiseLinearEmbedding

N_ROWS = 100
TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}
parametrize_training = pytest.mark.parametrize("training", [True, False])


def make_inputs(cardinalities, n_cont, n_rows=N_ROWS):
    return (torch.rand(n_rows, len(cardinalities)) * torch.tensor(cardinalities)).long(), torch.randn(n_rows, n_cont)


def perturb_parameters(net):
    """Add noise to the parameters, since biases of 0 and scales of 1 would mask a missing term."""
    for p in net.parameters():
        p.data += 0.05 * torch.randn_like(p)
    return net


def compare_with_reference(run_model, run_reference, pairs):
    """Each pair is a parameter and the list of reference parameters whose concatenation corresponds to it."""
    for p, parts in pairs:
        for part, values in zip(parts, p.data.flatten().split([q.numel() for q in parts]), strict=True):
            part.data.copy_(values.view_as(part))
    outputs = run_model(), run_reference()
    assert_close(*outputs, **TOLERANCES)
    for out in outputs:
        out.sin().sum(-1).mean().backward()
    for p, parts in pairs:
        assert_close(p.grad.flatten(), torch.cat([q.grad.flatten() for q in parts]), **TOLERANCES)


def pair_parameters(module, *references):
    return [(p, parts) for p, *parts in zip(module.parameters(), *(m.parameters() for m in references), strict=True)]


def assert_same_gradients(module, *losses):
    assert_close(*losses, **TOLERANCES)
    assert_close(*(torch.autograd.grad(loss, list(module.parameters())) for loss in losses), **TOLERANCES)


@parametrize_training
@pytest.mark.parametrize(("n_cont", "n_heads", "n_blocks"), [(2, 8, 2), (6, 1, 3), (16, 2, 2), (64, 2, 2), (3, 4, 1)])
def test_ft_transformer(training, n_cont, n_heads, n_blocks):
    cardinalities = [3, 7]
    options = {"n_blocks": n_blocks, "d_block": 32, "ffn_d_hidden_multiplier": 4 / 3}
    options |= {"attention_dropout": 0.0, "ffn_dropout": 0.0, "residual_dropout": 0.0}
    net = perturb_parameters(FTTransformer(Sizes(cardinalities, n_cont), n_heads=n_heads, **options)).train(training)
    reference = rtdl_revisiting_models.FTTransformer(
        n_cont_features=n_cont, cat_cardinalities=cardinalities, d_out=2, attention_n_heads=n_heads, **options
    ).train(training)
    head = net.make_head(2)
    tokens = net.embedding
    x_cat, x_cont = make_inputs(cardinalities, n_cont)
    pairs = [(net.cls, [reference.cls_embedding.weight]), (tokens.bias, [reference.cat_embeddings.bias])]
    pairs += [(tokens.categories.weight, list(reference.cat_embeddings.embeddings.parameters()))]
    pairs += pair_parameters(tokens.numbers, reference.cont_embeddings) + pair_parameters(
        nn.Sequential(net.norm, head), reference.backbone.output
    )
    for a, b in zip(net.blocks, reference.backbone.blocks, strict=True):
        pairs += pair_parameters(a.attention, b.attention.W_q, b.attention.W_k, b.attention.W_v)
        pairs += pair_parameters(a.attention_norm, getattr(b, "attention_normalization", nn.Identity()))
        pairs += pair_parameters(a.out, b.attention.W_out or nn.Identity()) + pair_parameters(
            a.ffn_norm, b.ffn_normalization
        )
        pairs += pair_parameters(nn.Sequential(a.up, a.down), b.ffn)
    assert len(pairs) == len([*net.parameters(), *head.parameters()])
    compare_with_reference(lambda: head(net(x_cat, x_cont)), lambda: reference(x_cont, x_cat), pairs)


@parametrize_training
@pytest.mark.parametrize(("n_cat", "layer_norm"), [(4, True), (12, False)])
def test_tab_transformer(training, n_cat, layer_norm):
    cardinalities = [5] * n_cat
    options = {"attn_dropout": 0, "ff_dropout": 0, "add_norm_dropout": 0, "num_attn_blocks": 2}
    net = TabTransformer(
        Sizes(cardinalities, 3), mlp_hidden_mults=(0.5, 0.1), layer_norm_continuous_input=layer_norm, **options
    )
    net = perturb_parameters(net).double().train(training)  # SELU's derivative is discontinuous at zero
    x_cat, x_cont = make_inputs(cardinalities, 3)
    x_cont = x_cont.double()
    columns = net.embedding["columns"]
    blocks = nn.Sequential(*(nn.TransformerEncoderLayer(32, 8, 128, 0.0, batch_first=True) for _ in range(2)))
    norm = (nn.LayerNorm if layer_norm else nn.BatchNorm1d)(3)
    tables = nn.ModuleList(nn.Embedding(5, 28) for _ in cardinalities)
    widths = itertools.pairwise([32 * n_cat + 3, net.mlp[0].out_features, net.d_out])
    mlp = nn.Sequential(*(m for a, b in widths for m in (nn.Linear(a, b), nn.SELU(), nn.BatchNorm1d(b))))
    identifiers = nn.Embedding(n_cat, 4)
    reference = nn.ModuleList([tables, identifiers, norm, blocks, mlp]).double().train(training)

    def run_reference():
        values = torch.stack([table(codes) for table, codes in zip(tables, x_cat.T)], 1)
        tokens = torch.cat([identifiers.weight.expand(N_ROWS, -1, -1), values], 2)
        return mlp(torch.cat([blocks(tokens).flatten(1), norm(x_cont)], 1))

    pairs = [(columns.categories.weight, list(tables.parameters())), (columns.identifiers, [identifiers.weight])]
    pairs += pair_parameters(net.norm if layer_norm else net.embedding["numbers"], norm)
    compare_with_reference(
        lambda: net(x_cat, x_cont),
        run_reference,
        pairs + pair_parameters(net.blocks, blocks) + pair_parameters(net.mlp, mlp),
    )
    assert_close(*([b for name, b in m.named_buffers() if "running" in name] for m in (net, reference)), **TOLERANCES)


@pytest.mark.parametrize(("n_cont", "n_rows"), [(1, N_ROWS), (6, N_ROWS), (20, N_ROWS), (6, 3)])
@pytest.mark.parametrize("has_residuals", [True, False])
def test_autoint_matches_paper_equations(n_cont, n_rows, has_residuals):
    net = AutoInt(Sizes([4], n_cont), has_residuals=has_residuals)
    x_cat, x_cont = make_inputs([4], n_cont, n_rows)
    tokens = net.embedding
    e = torch.cat([tokens.categories.get_tables()[0][x_cat], x_cont[..., None] * tokens.numbers.weight], 1)
    for layer in net.layers[::2]:
        q, k, v, *residual = (e @ w.T for w in layer.qkv.weight.split(64))
        heads = [(q[..., h] @ k[..., h].mT).softmax(2) @ v[..., h] for h in (slice(32), slice(32, 64))]
        e = (torch.cat(heads, 2) + sum(residual)).relu()
    assert_close(net(x_cat, x_cont), e.flatten(1), **TOLERANCES)
    assert_same_gradients(net, *(out.sin().sum() / n_rows for out in (net(x_cat, x_cont), e)))


def compute_penalty(jacobian):
    i, j = torch.triu_indices(jacobian.shape[1], jacobian.shape[1], 1)
    return 0.5 * jacobian.abs().mean() + 0.1 * F.cosine_similarity(jacobian[:, i], jacobian[:, j], 2, 1e-6).abs().mean()


@pytest.mark.parametrize("n_cont", [2, 12], ids=["forward mode", "reverse mode"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "Tanh", "skip_connections": True},
        {"activation": "Mish", "layer_norm": True},
        {"use_glu": True, "skip_connections": True, "layer_norm": True},
    ],
    ids=str,
)
def test_tangos_penalty(n_cont, options):
    net = perturb_parameters(Tangos(Sizes([3], n_cont), layer_sizes=(16, 16, 8), dropout=0, subsample=None, **options))
    x = make_inputs([3], n_cont)
    features, penalty = net(*x)
    flat = net.embedding(*x)
    jacobian = torch.func.vmap(torch.func.jacrev(net.layers))(flat)
    assert_close(features, net.layers(flat), **TOLERANCES)
    assert_same_gradients(net, penalty + features.mean(), compute_penalty(jacobian) + net.layers(flat).mean())


def test_tangos_jacobian_treats_batch_statistics_as_constants():
    net = perturb_parameters(
        Tangos(Sizes([], 5), layer_sizes=[4], dropout=0, subsample=None, batch_norm=True, activation="Tanh")
    )
    x = make_inputs([], 5)
    linear, norm, *_ = net.layers
    flat = net.embedding(*x)
    variance, mean = torch.var_mean(linear(flat), 0, correction=0)

    def forward_row(x):
        return ((linear(x) - mean) / (variance + norm.eps).sqrt() * norm.weight + norm.bias).tanh()

    assert_same_gradients(net, net(*x)[1], compute_penalty(torch.func.vmap(torch.func.jacrev(forward_row))(flat)))


@pytest.mark.parametrize("weight", ["lamda1", "lamda2"])
def test_each_tangos_penalty_changes_training(weight):
    dls = make_loaders()
    base_config = {"lamda1": 0, "lamda2": 0, "dropout": 0, "subsample": None}
    baseline, penalised = (
        make_learner(dls, 1, arch="tangos", config=config).model for config in (base_config, base_config | {weight: 1})
    )
    assert (baseline.backbone.layers[0].weight - penalised.backbone.layers[0].weight).abs().max() > 1e-2


@pytest.mark.parametrize("arch", ["autoint", "ft_transformer", "tab_transformer", "tangos"])
def test_traced_model_accepts_any_row_count(arch):
    model = make_learner(arch=arch, epochs=1, num_emb="ple").model.eval()
    x = make_inputs([4], 2)
    with torch.no_grad():
        assert_close(trace_module(model, make_inputs([4], 2, 3))(*x), model(*x), **TOLERANCES)


@pytest.mark.filterwarnings("ignore:.*just two bin edges")
def test_piecewise_linear_embedding():
    discrete = torch.randint(3, (500,)).float()
    train = torch.stack([torch.randn(500), torch.randn(500).exp(), discrete, (discrete > 1).float()], 1)
    embedding = PiecewiseLinearEmbedding(4, n_bins=8, d_embedding=5)
    embedding.init_from_data(train)
    bins = rtdl_num_embeddings.compute_bins(train, 8)
    reference = rtdl_num_embeddings.PiecewiseLinearEmbeddings(bins, 5, activation=False, version="B")
    x = torch.cat([train, train + 3 * torch.randn(500, 4)])  # On the bin edges, between them and outside them

    def pad_bins(weight):
        """For a column with fewer bins, the reference stores the last bin at the last index."""
        out = torch.zeros_like(weight)
        for column, n in enumerate(len(edges) - 1 for edges in bins):
            out[column, : n - 1], out[column, -1] = weight[column, : n - 1], weight[column, n - 1]
        return out

    reference.linear.weight.data.copy_(pad_bins(perturb_parameters(embedding).weight.data))
    compare_with_reference(
        lambda: embedding(x), lambda: reference(x), pair_parameters(embedding.linear, reference.linear0)
    )
    assert_close(pad_bins(embedding.weight.grad), reference.linear.weight.grad, **TOLERANCES)


@parametrize_training
@pytest.mark.parametrize("lite", [True, False])
def test_periodic_embedding(training, lite):
    options = {"n_frequencies": 7, "frequency_init_scale": 1.0, "d_embedding": 5, "lite": lite}
    embedding = PeriodicEmbedding(3, **options).train(training)
    x = torch.randn(N_ROWS, 3)
    reference = rtdl_num_embeddings.PeriodicEmbeddings(3, **options)
    if lite:  # An `nn.Linear` stores the transposed weight
        reference.linear.weight.data.copy_(embedding.weight[0].T)
    pairs = pair_parameters(embedding, reference)
    compare_with_reference(lambda: embedding(x), lambda: reference(x), pairs[::2] if lite else pairs)
    assert_close(
        embedding.weight.grad,
        reference.linear.weight.grad.T[None] if lite else reference.linear.weight.grad,
        **TOLERANCES,
    )
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (embedding, reference)), **TOLERANCES)
