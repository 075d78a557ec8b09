"""ResNet and TabM against their authors' packages, with copied weights."""

import pytest
import rtdl_num_embeddings
import rtdl_revisiting_models
import tabm
import torch
from torch import nn
from torch.testing import assert_close

from fasttab.archs.resnet import ResNet
from fasttab.archs.tabm import TabM
from fasttab.layers.embeddings import Sizes

CARDINALITIES = [3, 11]
N_CONT = 4
N_ROWS = 800  # Enough rows for the matrix products to use oneDNN
TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}


def make_inputs():
    return torch.stack([torch.randint(n, (N_ROWS,)) for n in CARDINALITIES], 1), torch.randn(N_ROWS, N_CONT)


def compare_with_reference(run_model, run_reference, pairs):
    """Each pair is a reference parameter, and a function that builds its value or gradient given an accessor."""
    for p, read_tensor in pairs:
        p.data.copy_(read_tensor(lambda q: q.data).view_as(p))
    outputs = run_model(), run_reference()
    assert_close(*outputs, **TOLERANCES)
    for out in outputs:
        out.sin().sum(-1).mean().backward()
    for p, read_tensor in pairs:
        assert_close(read_tensor(lambda q: q.grad).view_as(p), p.grad, **TOLERANCES)


@pytest.mark.parametrize("training", [True, False])
def test_resnet(training):
    options = {"n_blocks": 2, "d_block": 64, "d_hidden_multiplier": 2, "dropout1": 0.0, "dropout2": 0.0}
    net = ResNet(Sizes(CARDINALITIES, N_CONT), **options)
    x = make_inputs()
    flat = net.embedding.train(training)(*x).detach()
    head = net.make_head(2)
    body = nn.Sequential(net.projection, net.blocks, net.norm, head).train(training)
    reference = rtdl_revisiting_models.ResNet(d_in=flat.shape[1], d_out=2, **options).train(training)
    pairs = [(p, lambda f, q=q: f(q)) for p, q in zip(reference.parameters(), body.parameters(), strict=True)]
    compare_with_reference(lambda: head(net(*x)), lambda: reference(flat), pairs)
    assert_close(*([b for b in m.buffers() if b.ndim] for m in (body, reference)), **TOLERANCES)


@pytest.mark.parametrize("num_emb", [None, "periodic"])
@pytest.mark.parametrize("arch_type", ["tabm", "tabm-mini", "tabm-packed"])
def test_tabm(arch_type, num_emb):
    options = {"k": 3, "d_block": 80, "dropout": 0.0, "arch_type": arch_type}
    net = TabM(Sizes(CARDINALITIES, N_CONT, num_emb=num_emb), **options)
    x_cat, x_cont = make_inputs()
    head = net.make_head(2)
    categories = net.embedding.categories
    scaler, _, embed, continuous = net.embedding.numbers
    scaler.init_from_data(x_cont)
    for p in net.parameters():
        p.data += 0.05 * torch.randn_like(p)  # Scales of exactly 1 would mask a missing factor
    periodic = rtdl_num_embeddings.PeriodicEmbeddings(N_CONT, 24, lite=False) if num_emb else None
    reference = tabm.TabM.make(
        n_num_features=N_CONT, cat_cardinalities=CARDINALITIES, d_out=2, num_embeddings=periodic, **options
    )

    def convert_layout(weight):
        return weight.mT.contiguous() if arch_type == "tabm-packed" else weight

    def read_input_scales(f):
        return torch.cat([f(continuous.r)[:, 0], f(categories.r)], 1)

    readers = {
        "backbone.blocks.0.0.weight": lambda f: convert_layout(
            torch.cat([f(continuous.weight), f(categories.weight).mT], 2)
        ),
        "backbone.blocks.0.0.r": read_input_scales,
        "backbone.affine.weight": read_input_scales,
        "output.weight": lambda f: f(head[0].weight).mT.contiguous(),
        "output.bias": lambda f: f(head[1].bias),
    }
    for name, q in net.layers.named_parameters():
        index, attribute = name.split(".")
        readers[f"backbone.blocks.{(int(index) + 1) // 4}.0.{attribute}"] = lambda f, q=q, attribute=attribute: (
            convert_layout(f(q)) if attribute == "weight" else f(q)
        )
    for (name, _), q in zip(reference.named_parameters(), embed.parameters()):
        readers[name] = lambda f, q=q: f(q)
    pairs = [(p, readers[name]) for name, p in reference.named_parameters()]
    assert sum(p.numel() for p, _ in pairs) == sum(p.numel() for m in (net, head) for p in m.parameters())
    compare_with_reference(
        lambda: head(net(x_cat, x_cont)), lambda: reference(scaler(x_cont), x_cat).transpose(0, 1), pairs
    )


@pytest.mark.parametrize("num_emb", [None, "ple"])
def test_tabm_samples_one_input_scale_per_member_and_column(num_emb):
    projection = TabM(Sizes(CARDINALITIES, N_CONT, num_emb=num_emb), d_block=8).embedding
    for r in (*projection.categories.r.split(CARDINALITIES, 1), *projection.numbers[-1].r[:, 0].chunk(N_CONT, 1)):
        assert (r == r[:, :1]).all() and r[:, 0].std() > 0.5
        assert (r.abs() == 1).all() == (num_emb is None)
