"""Peers for the architectures based on dense layers."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from torch import nn

from fasttab.layers.embeddings import compute_default_width

from . import Case, ForwardAdapter


def get_embedding_dims(cardinalities):
    return [(n, compute_default_width(n)) for n in cardinalities]


def wrap_backbone(backbone):
    """Wrap a PyTorch Tabular backbone with its embedding layer and a linear head."""

    def forward(embed, backbone, head, x_cat, x_cont):
        return head(backbone(embed({"categorical": x_cat, "continuous": x_cont})))

    return ForwardAdapter(forward, backbone._build_embedding_layer(), backbone, nn.Linear(backbone.output_dim, 1))


def build_gandalf(cardinalities, n_cont):
    from pytorch_tabular.models.gandalf import GANDALFBackbone

    return wrap_backbone(GANDALFBackbone(get_embedding_dims(cardinalities), n_cont, gflu_stages=6))


def build_category_embedding(cardinalities, n_cont):
    from pytorch_tabular.models.category_embedding import CategoryEmbeddingBackbone

    dims = get_embedding_dims(cardinalities)
    sizes = {"embedding_dims": dims, "embedded_cat_dim": sum(width for _, width in dims), "continuous_dim": n_cont}
    inputs = {"embedding_dropout": 0, "batch_norm_continuous_input": True, "virtual_batch_size": None}
    layers = {"layers": "128-64-32", "activation": "ReLU", "initialization": "kaiming", "use_batch_norm": False}
    return wrap_backbone(CategoryEmbeddingBackbone(SimpleNamespace(**sizes, **inputs, **layers, dropout=0)))


def build_resnet(cardinalities, n_cont):
    from rtdl_revisiting_models import ResNet

    def forward(embeddings, norm, net, x_cat, x_cont):
        return net(torch.cat([*(embedding(codes) for embedding, codes in zip(embeddings, x_cat.T)), norm(x_cont)], 1))

    embeddings = nn.ModuleList(nn.Embedding(*dims) for dims in get_embedding_dims(cardinalities))
    d_in = sum(embedding.embedding_dim for embedding in embeddings) + n_cont
    net = ResNet(d_in=d_in, d_out=1, n_blocks=2, d_block=192, d_hidden_multiplier=2, dropout1=0.15, dropout2=0.0)
    return ForwardAdapter(forward, embeddings, nn.BatchNorm1d(n_cont), net)


def build_tabm(cardinalities, n_cont):
    from tabm import TabM

    net = TabM.make(n_num_features=n_cont, cat_cardinalities=cardinalities, d_out=1)
    return ForwardAdapter(lambda net, x_cat, x_cont: net(x_cont, x_cat), net)


def build_realmlp(cardinalities, n_cont):
    """pytabkit builds its network only in `fit`, and preprocesses each training row only once."""
    from pytabkit import RealMLP_TD_Regressor

    rows = np.arange(2 * max(cardinalities) + 300)
    input_cache = {}
    device = torch.empty(0).device
    df = pd.DataFrame(np.random.default_rng(0).normal(size=(len(rows), n_cont))).add_prefix("x")
    df = df.assign(**{f"c{i}": pd.Categorical(rows % (n - 1)) for i, n in enumerate(cardinalities)})
    options = {"n_epochs": 1, "n_threads": torch.get_num_threads(), "p_drop_sched": "constant"}
    with torch.device("cpu"):
        fitted = RealMLP_TD_Regressor(device=str(device), **options).fit(df, df.x0, X_val=df, y_val=df.x0)
    fitted = fitted.alg_interface_.model
    preprocessor = fitted.creator.static_model.to(device)

    def forward(net, x_cat, x_cont):
        key = x_cat.data_ptr()
        if not net.training or key not in input_cache:
            inputs = preprocessor({"x_cat": x_cat, "x_cont": x_cont, "y": x_cont[:, :1]})
            inputs = {name: t[None] for name, t in inputs.items()}
            if not net.training:
                return net(inputs)["x_cont"][0]
            input_cache[key] = inputs
        return net(input_cache[key])["x_cont"][0]

    return ForwardAdapter(forward, fitted.model)


CASES = [
    Case("category_embedding", "PyTorch Tabular", build_category_embedding, 1.5),
    Case("resnet", "rtdl_revisiting_models", build_resnet, 1.5),
    Case("tabm", "tabm", build_tabm, 1.4),
    Case("realmlp", "pytabkit", build_realmlp, 1.5),
    Case("gandalf", "PyTorch Tabular", build_gandalf, 2),
]
