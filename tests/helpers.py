"""Tables with known target functions, and learners that print nothing."""

import numpy as np
import pandas as pd
import torch
from fastai.callback.progress import ProgressCallback
from fastcore.basics import noop

from fasttab.all import TabularDataLoaders, tabular_learner

# Small versions of the architectures, so that the suite runs fast.
SMALL = {
    "mlp": {"layers": [32]},
    "category_embedding": {"layers": [32, 16]},
    "resnet": {"d_block": 16},
    "gandalf": {"gflu_stages": 2},
    "gate": {"gflu_stages": 2, "num_trees": 3, "tree_depth": 2},
    "node": {"num_trees": 32, "depth": 3},
    "tabnet": {"n_steps": 2},
    "autoint": {"num_attn_blocks": 1},
    "danet": {"n_layers": 1, "k": 2},
    "ft_transformer": {"n_blocks": 2, "d_block": 16, "n_heads": 2},
    "tab_transformer": {"input_embed_dim": 16, "num_attn_blocks": 1, "num_heads": 2},
    "tangos": {"layer_sizes": [32, 16]},
    "tabm": {"k": 4, "d_block": 32},
    "realmlp": {"hidden_sizes": [32, 16]},
    "pack": {"k": 3, "width": 16},
}
# A model loads on the CPU, whose kernels sum in another order than those of the GPU that it may have trained on.
CROSS_DEVICE_TOLERANCE = {"rtol": 1e-4, "atol": 1e-4} if torch.cuda.is_available() else {}


def make_table(n=400, seed=0):
    """`y` is 0, 5 or 10 by `g`, plus `x`; `label` indicates whether `y` is above 4; `z` is noise."""
    rng = np.random.default_rng(seed)
    df = pd.DataFrame({"g": rng.choice(["ant", "bee", "cow"], n), "x": rng.normal(size=n), "z": rng.normal(size=n)})
    y = df.g.map({"ant": 0.0, "bee": 5.0, "cow": 10.0}).astype(float) + df.x
    return df.assign(y=y, label=np.where(y > 4, "high", "low"))


def make_loaders(df=None, y="y", **kwargs):
    """Loaders over `df` without the targets of `make_table` that are not in `y`. The last fifth validates."""
    df = make_table() if df is None else df
    target_names = y if isinstance(y, list) else [y]
    df = df.drop(columns=[c for c in ("y", "label") if c in df and c not in target_names])
    split = (
        {} if {"valid_idx", "valid_pct", "splits"} & set(kwargs) else {"valid_idx": range(len(df) * 4 // 5, len(df))}
    )
    return TabularDataLoaders.from_df(df, y_names=y, **{"bs": 32, **split, **kwargs})


def disable_logging(learn):
    learn.remove_cb(ProgressCallback)
    learn.logger = noop
    return learn


def make_learner(dls=None, epochs=0, lr=2e-2, arch="mlp", config=None, **kwargs):
    """A small, seeded learner without logging, trained for `epochs`."""
    config = {**SMALL.get(arch, {}), **(config or {})}
    learn = disable_logging(
        tabular_learner(make_loaders() if dls is None else dls, arch=arch, config=config, **{"seed": 0, **kwargs})
    )
    if epochs:
        learn.fit_one_cycle(epochs, lr)
    return learn


def trace_module(module, inputs):
    """`module` as a graph that takes any number of rows."""
    return torch.export.export(
        module, tuple(inputs), dynamic_shapes=[{0: torch.export.Dim("rows")}] * len(inputs)
    ).module()
