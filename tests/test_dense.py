"""TabM and RealMLP with outliers, constant columns and high cardinalities."""

import numpy as np
import pytest
import torch
from helpers import make_learner, make_loaders, make_table, trace_module
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from fasttab.archs.realmlp import RealMLP
from fasttab.archs.tabm import TabM
from fasttab.layers.embeddings import Sizes

VARIANTS = [
    ("tabm", {}),
    ("tabm", {"arch_type": "tabm-mini"}),
    ("tabm", {"arch_type": "tabm-packed"}),
    ("tabm", {"arch_type": "tabm-packed", "k": 1}),
    ("realmlp", {}),
    ("realmlp", {"plr_hidden_2": 1, "max_one_hot_cat_size": 0, "act": "selu"}),
]


@pytest.mark.filterwarnings("ignore:No value of")
@pytest.mark.parametrize(("arch", "config"), VARIANTS, ids=str)
def test_training_and_tracing_tolerate_outliers_and_constant_columns(arch, config):
    df = make_table().assign(constant_number=1.0, constant_category="a", rare=lambda d: (d.index == 3) * 1.5)
    df.loc[0, "x"] = 1e4  # Standardised, the other rows now differ by a thousandth
    learn = make_learner(make_loaders(df), 15, 0.1 if arch == "realmlp" else 2e-2, arch=arch, config=config)
    valid = df[320:]
    assert np.sqrt(((learn.predict_df(valid).y - valid.y) ** 2).mean()) < 0.7  # Without `x` it would be 1
    assert np.isfinite(
        learn.predict_df(valid.assign(x=1e30, constant_number=-5.0, constant_category="b", g="new")).y
    ).all()
    x_cat, x_cont, _ = learn.dls.valid.one_batch()
    with torch.no_grad():
        traced = trace_module(learn.model.eval(), (x_cat[:3], x_cont[:3]))
        assert_close(traced(x_cat, x_cont), learn.model(x_cat, x_cont))


@pytest.mark.parametrize("build", [lambda s: TabM(s, k=2, d_block=4), lambda s: RealMLP(s, hidden_sizes=[4])])
def test_high_cardinality_allocates_no_one_hot_matrix(build):
    row_count = 256
    cardinality = 100_000
    net = build(Sizes([cardinality], 1))
    x = torch.randint(cardinality, (row_count, 1)), torch.randn(row_count, 1)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        net(*x).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) < row_count * cardinality
