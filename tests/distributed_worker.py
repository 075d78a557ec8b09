"""What each of two processes does for `test_distributed.py`. It saves its results as `<rank>.pt`."""

import os
import sys

import numpy as np
import torch
from helpers import make_learner, make_loaders, make_table

import fasttab.all as ft

BOTH = ["y", "label"]


class RecordRows(ft.Callback):
    def before_fit(self):
        self.labels = []

    def before_batch(self):
        if self.training:
            self.labels += self.y[:, 0].tolist()


def flatten_state(learn):
    return torch.cat([t.flatten().float() for t in learn.model.state_dict().values()])


def make_deterministic_learner(bs):
    """No batch norm or dropout, with missing labels and weights that fall unevenly on the processes."""
    df = make_table(127).assign(y=lambda d: d.y.mask(d.index % 32 < 11), w=np.arange(127) % 5)
    dls = make_loaders(df, BOTH, bs=bs, shuffle=False, weight_name="w")
    return make_learner(dls, config={"use_bn": False, "bn_cont": False}, loss_weights="learned", opt_func=ft.SGD)


def run_worker(run_all=True):
    torch.set_num_threads(1)
    rank, results = int(os.environ["RANK"]), {}
    torch.manual_seed(rank)
    learn = make_deterministic_learner(16)
    with learn.distrib_ctx():
        learn.fit(2, 0.05)
    results["joined"] = flatten_state(learn), list(learn.recorder.values[-1])
    df = make_table(1003).assign(y=np.arange(1003.0))
    sources = {"frame": lambda: ft.TabularDataLoaders.from_df(df, y_names=BOTH, bs=32)}
    sources["parquet"] = lambda: ft.TabularDataLoaders.from_parquet("rows.parquet", y_names=BOTH, bs=32)
    for name, make in sources.items() if run_all else ():
        learn = make_learner(make(), seed=None, cbs=RecordRows())
        with learn.distrib_ctx():
            learn.fit(1, 1e-2, cbs=[ft.SaveModelCallback(), ft.CSVLogger(f"{name}{rank}.csv")])
        recorded = list(learn.recorder.values[-1][1:])
        results[name] = (
            learn.record_rows.labels,
            learn.get_preds()[1][:, 0].tolist(),
            flatten_state(learn),
            recorded,
            list(learn.validate()),
        )
        learn.export(f"{name}{rank}.safetensors")
    for arch in ft.list_archs() if run_all else ():
        learn = make_learner(make_loaders(make_table(150), BOTH), arch=arch, seed=None)
        with learn.distrib_ctx():
            learn.fit_auto(2)
        results[arch] = flatten_state(learn)
    learn = make_learner(make_loaders(splits=ft.RandomSplitter(seed=rank)))
    try:
        with learn.distrib_ctx():
            learn.fit(1)
    except ValueError as e:
        results["split_error"] = str(e)
    torch.save(results, f"{rank}.pt")


if __name__ == "__main__":
    if sys.argv[1] == "notebook":
        from accelerate import notebook_launcher

        notebook_launcher(run_worker, (False,), num_processes=2, use_port=sys.argv[2], master_addr="127.0.0.1")
    else:
        run_worker(sys.argv[1] == "all")
