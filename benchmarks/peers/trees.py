"""Peers for the architectures based on soft trees and sparse masks."""

import torch
from torch import nn

from . import Case, ForwardAdapter
from .dense import get_embedding_dims


def prepend_embedding(cardinalities, n_cont, build):
    """Return PyTorch Tabular's embedding layer followed by `build(d_in)`."""
    from pytorch_tabular.models.common.layers import Embedding1dLayer

    def forward(embed, net, x_cat, x_cont):
        return net(embed({"categorical": x_cat, "continuous": x_cont}))

    dims = get_embedding_dims(cardinalities)
    embed = Embedding1dLayer(n_cont, dims, batch_norm_continuous_input=True)
    return ForwardAdapter(forward, embed, build(n_cont + sum(width for _, width in dims)))


class OutputAdapter(nn.Module):
    def __init__(self, net, postprocess):
        super().__init__()
        self.net = net
        self.postprocess = postprocess

    def forward(self, x):
        return self.postprocess(self.net(x))


def build_node(cardinalities, n_cont):
    from pytorch_tabular.models.common.layers.activations import entmax15, entmoid15
    from pytorch_tabular.models.node.architecture_blocks import DenseODSTBlock

    def build(d_in):
        block = DenseODSTBlock(d_in, 2048, 1, 4, depth=6, choice_function=entmax15, bin_function=entmoid15)
        block[0].initialize(torch.randn(1000, d_in))
        block[0]._is_initialized_bool = True  # Excludes initialisation from the first step
        return OutputAdapter(block, lambda out: out[..., :1].mean(1))

    return prepend_embedding(cardinalities, n_cont, build)


def make_gate_builder(num_trees=20, tree_depth=5, chain_trees=False):
    def build_gate(cardinalities, n_cont):
        from omegaconf import OmegaConf
        from pytorch_tabular.models.gate.gate_model import CustomHead, GatedAdditiveTreesBackbone

        backbone = GatedAdditiveTreesBackbone(
            get_embedding_dims(cardinalities), n_cont, 6, num_trees, tree_depth, chain_trees,
            tree_wise_attention=True, binning_activation="sparsemoid", feature_mask_function="t-softmax",
        )  # fmt: skip
        options = {"share_head_weights": True, "task": "regression", "head": "LinearHead", "head_config": {}}
        head = CustomHead(2**tree_depth, OmegaConf.create({**options, "num_trees": num_trees, "output_dim": 1}))
        return prepend_embedding(cardinalities, n_cont, lambda _: nn.Sequential(backbone, head))

    return build_gate


def build_danet(cardinalities, n_cont):
    from pytorch_tabular.models.danet.danet import DANetBackbone

    backbone = DANetBackbone(n_cont, get_embedding_dims(cardinalities), 8, 32, 64, 5, 0.1, nn.LeakyReLU(), 256, 0, True)
    head = nn.Dropout(0.1), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 1)
    return prepend_embedding(cardinalities, n_cont, lambda _: nn.Sequential(backbone, *head))


def build_tabnet(cardinalities, n_cont):
    """Build the network that PyTorch Tabular wraps, with its sparsity loss."""
    from pytorch_tabnet.tab_network import TabNet

    def forward(net, x_cat, x_cont):
        out, negative_entropy = net(torch.cat([x_cat.float(), x_cont], 1))
        return out, -1e-3 * negative_entropy

    n_cat = len(cardinalities)
    widths = [width for _, width in get_embedding_dims(cardinalities)]
    columns = {"cat_idxs": list(range(n_cat)), "cat_dims": cardinalities, "cat_emb_dim": widths}
    net = TabNet(n_cat + n_cont, 1, **columns, group_attention_matrix=torch.eye(n_cat + n_cont))
    return ForwardAdapter(forward, net)


CHAINED_CONFIG = {"num_trees": 10, "tree_depth": 4, "chain_trees": True}
CASES = [
    Case("gate", "PyTorch Tabular", make_gate_builder(), 5),
    Case("gate_chained", "PyTorch Tabular", make_gate_builder(**CHAINED_CONFIG), 3, CHAINED_CONFIG, "gate"),
    Case("node", "PyTorch Tabular", build_node, 20),
    Case("tabnet", "pytorch-tabnet", build_tabnet, 2),
    Case("danet", "PyTorch Tabular", build_danet, 3),
]
