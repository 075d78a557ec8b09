"""Peers for the attention architectures and TANGOS."""

import math
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from fasttab.layers.embeddings import compute_default_width

from . import Case, ForwardAdapter


def build_ft_transformer(cardinalities, n_cont):
    from rtdl_revisiting_models import FTTransformer

    options = FTTransformer.get_default_kwargs()
    net = FTTransformer(n_cont_features=n_cont, cat_cardinalities=cardinalities, d_out=1, **options)
    return ForwardAdapter(lambda net, x_cat, x_cont: net(x_cont, x_cat), net)


def make_embeddings(cardinalities, width):
    return nn.ModuleList(nn.Embedding(n, width(n)) for n in cardinalities)


def embed_categories(embeddings, x_cat):
    return [embedding(codes) for embedding, codes in zip(embeddings, x_cat.unbind(1))]


def build_autoint(cardinalities, n_cont, width=16, d=64):
    """DeepCTR's layers are square, so narrower embeddings are padded with zeros."""
    from deepctr_torch.layers.interaction import InteractingLayer

    def forward(cat_embeddings, cont_embedding, layers, x_cat, x_cont):
        cat_tokens = torch.stack(embed_categories(cat_embeddings, x_cat), 1)
        return layers(torch.cat([cat_tokens, x_cont[..., None] * cont_embedding.weight], 1))

    head = nn.Linear((len(cardinalities) + n_cont) * d, 1)
    padding = [nn.ZeroPad1d((0, d - width))] if width < d else []
    layers = nn.Sequential(*padding, *(InteractingLayer(d, 2) for _ in range(3)), nn.Flatten(), head)
    return ForwardAdapter(forward, make_embeddings(cardinalities, lambda n: width), nn.Embedding(n_cont, width), layers)


def build_tab_transformer(cardinalities, n_cont):
    def forward(cat_embeddings, blocks, norm, mlp, x_cat, x_cont):
        tokens = torch.stack(embed_categories(cat_embeddings, x_cat), 1)
        return mlp(torch.cat([blocks(tokens).flatten(1), norm(x_cont)], 1))

    blocks = nn.Sequential(*(nn.TransformerEncoderLayer(32, 8, 128, batch_first=True) for _ in range(6)))
    d = 32 * len(cardinalities) + n_cont
    hidden = [m for a, b in pairwise([d, 4 * d, 2 * d]) for m in (nn.Linear(a, b), nn.SELU(), nn.BatchNorm1d(b))]
    mlp = nn.Sequential(*hidden, nn.Linear(2 * d, 1))
    return ForwardAdapter(forward, make_embeddings(cardinalities, lambda n: 32), blocks, nn.BatchNorm1d(n_cont), mlp)


def build_tangos(cardinalities, n_cont):
    """Compute the Jacobian by `vmap(jacrev)` in the prediction's forward pass, vectorised over the sampled pairs."""

    def forward(cat_embeddings, norm, layers, head, x_cat, x_cont):
        x = torch.cat([*embed_categories(cat_embeddings, x_cat), norm(x_cont)], 1)
        if not layers.training:
            return head(layers(x))
        compute_row_jacobian = torch.func.jacrev(lambda x: (layers(x),) * 2, has_aux=True)
        jacobian, features = torch.func.vmap(compute_row_jacobian, randomness="different")(x)
        i = torch.randint(32, (math.ceil(len(x) / 2),), device=x.device)
        j = (i + torch.randint(1, 32, i.shape, device=x.device)) % 32
        unit_gradients = F.normalize(jacobian, dim=2, eps=1e-6)
        penalty = 0.5 * jacobian.abs().mean() + 0.1 * (unit_gradients @ unit_gradients.mT)[:, i, j].abs().mean()
        return head(features), penalty

    widths = pairwise([sum(map(compute_default_width, cardinalities)) + n_cont, 256, 128, 32])
    layers = nn.Sequential(*(m for a, b in widths for m in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(0.2))))
    return ForwardAdapter(
        forward, make_embeddings(cardinalities, compute_default_width), nn.BatchNorm1d(n_cont), layers, nn.Linear(32, 1)
    )


CASES = [
    Case("autoint", "DeepCTR, first layer padded", build_autoint, 1.5),
    Case("autoint_square", "DeepCTR", partial(build_autoint, width=64), 1.5, {"embedding_dim": 64}, "autoint"),
    Case("ft_transformer", "rtdl_revisiting_models", build_ft_transformer, 2),
    Case("tab_transformer", "nn.TransformerEncoderLayer", build_tab_transformer, 1.5),
    Case("tangos", "torch.func", build_tangos, 1.5),
]
