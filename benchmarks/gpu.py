"""Time GPU training: against stock fastai, against each architecture's peer, and the pack in each configuration.

.venv-peers/bin/python benchmarks/gpu.py DATA/examples [stock] [archs] [pack] [turing]
"""

import argparse
import contextlib
import json
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import fastai.tabular.all as stock
import pandas as pd
import torch
from archs import BS, MAX_STEPS, FasttabRunner, PeerRunner, load_cases
from common import get_column_names, get_synchronized_time, make_table, print_table, time_calls

import fasttab.all as fasttab


class Flights:
    """The flights table: shuffled, split 64/16/20, and with the standardised delay as the target."""

    def __init__(self, directory):
        metadata = json.loads((directory / "index.json").read_text())["flights"]
        self.cat_names = metadata["cat"]
        self.cont_names = metadata["cont"]
        (self.y,) = metadata["target"]
        df = pd.read_parquet(directory / metadata["file"])
        df = df[[*self.cat_names, *self.cont_names, self.y]].dropna(subset=self.y)
        df = df.sample(frac=1, random_state=0).reset_index(drop=True)
        df[self.y] = (df[self.y] - df[self.y].mean()) / df[self.y].std()
        self.train, self.test = df[: len(df) * 4 // 5], df[len(df) * 4 // 5 :]

    def make_learner(self, lib, path, bs=64, device="cuda", **kwargs):
        lib.set_seed(0)
        procs = [lib.Categorify, lib.FillMissing, lib.Normalize]
        n = len(self.train)
        columns = list(self.cat_names), list(self.cont_names), self.y
        valid = list(range(n * 4 // 5, n))
        dls = lib.TabularDataLoaders.from_df(self.train, path, procs, *columns, valid_idx=valid, bs=bs, device=device)
        return lib.tabular_learner(dls, metrics=lib.rmse, **kwargs)

    def compute_rmse(self, learn):
        pred = learn.get_preds(dl=learn.dls.test_dl(self.test.drop(columns=self.y)))[0][:, 0].numpy()
        return float(((pred - self.test[self.y]) ** 2).mean() ** 0.5)


def compare_with_fastai(flights, path):
    """Time the first fit of a new learner, including its progress bar, validation and graph capture."""
    for bs, epochs, goal in [(256, 2, 50), (4096, 5, 25)]:
        learners = [flights.make_learner(lib, path, bs) for lib in (stock, fasttab, fasttab)]
        learners[1].cuda_graphs = False
        for lib in (stock, fasttab):  # CUDA loads each kernel on its first use
            short_epoch = stock.ShortEpochCallback(0.1, short_valid=False)
            warm_up_learner = flights.make_learner(lib, path, bs)
            time_calls(partial(warm_up_learner.fit, 1, cbs=short_epoch), rounds=0, clock=get_synchronized_time)
        fits = (lambda learn=learn, n=epochs: learn.fit_one_cycle(n, 3e-3) for learn in learners)
        fastai_seconds, eager_seconds, fasttab_seconds = time_calls(
            *fits, rounds=1, warm_up=False, clock=get_synchronized_time
        )
        with learners[0].no_bar(), learners[2].no_bar():
            errors = {
                "fastai's RMSE/std": flights.compute_rmse(learners[0]),
                "fasttab": flights.compute_rmse(learners[2]),
            }
        yield {
            "Batch": bs,
            "Epochs": epochs,
            "fastai s": fastai_seconds,
            "fasttab s": fasttab_seconds,
            "Ratio": fastai_seconds / fasttab_seconds,
            "Goal": goal,
            "Without graphs, s": eager_seconds,
            **errors,
        }


def compare_with_peer(case, steps=MAX_STEPS):
    """Time the second of two runs of `steps`, and compute the validation RMSE after both."""
    torch.manual_seed(0)
    df = make_table((steps + 8) * BS, case.n_cat, case.n_cont).drop(columns="label")
    valid = range(steps * BS, len(df))
    dls = fasttab.TabularDataLoaders.from_df(
        df, y_names="y", **get_column_names(df), valid_idx=valid, bs=BS, device="cuda"
    )
    runners = PeerRunner(case, dls, dls.train.sample_rows(len(df)).to("cuda")), FasttabRunner(case, df, dls)
    peer_seconds, fasttab_seconds = time_calls(
        *(runner.make_train_function(steps) for runner in runners), rounds=1, clock=get_synchronized_time
    )
    x_cat, x_cont, y = dls.valid.one_batch()
    with torch.no_grad():
        outs = [runner.net.eval()(x_cat, x_cont) for runner in runners]
    preds = [(out[0] if isinstance(out, tuple) else out).reshape(len(y), -1).mean(1, keepdim=True) for out in outs]
    errors = [(pred - y).square().mean().sqrt().item() for pred in preds]
    return {
        "Architecture": case.name,
        "Peer's step, ms": 1e3 * peer_seconds / steps,
        "fasttab": 1e3 * fasttab_seconds / steps,
        "Ratio": peer_seconds / fasttab_seconds,
        "Goal": {"tabm": 4, "node": 10}.get(case.name, 6),
        "Peer's RMSE": errors[0],
        "Our RMSE": errors[1],
    }


def time_fit_auto(flights, path, label):
    """Time a pack's `fit_auto`, after a warm-up fit has loaded the kernels."""
    warm_up_learner, learn = (flights.make_learner(fasttab, path, arch="pack") for _ in range(2))
    short_epoch = stock.ShortEpochCallback(0.1, short_valid=False)
    time_calls(partial(warm_up_learner.fit_auto, 1, cbs=short_epoch), rounds=0, clock=get_synchronized_time)
    (seconds,) = time_calls(learn.fit_auto, rounds=1, warm_up=False, clock=get_synchronized_time)
    with learn.no_bar():
        return {"Configuration": label, "Seconds": seconds, "RMSE/std": flights.compute_rmse(learn)}


def time_pack(flights, path):
    yield time_fit_auto(flights, path, "fast path")
    with mock.patch.object(fasttab.defaults, "fast_gpu", False):
        yield time_fit_auto(flights, path, "fast_gpu = False")


def time_without_bfloat16(flights, path):
    """Time the code path of a T4, which supports neither bfloat16 nor TensorFloat-32, on the current GPU."""
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)),
        mock.patch("fasttab.training.loop.use_tensor_float32", contextlib.nullcontext),
    ):
        yield time_fit_auto(flights, path, "fast path, float32 only")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path, help="the directory that contains flights.parquet and index.json")
    parser.add_argument("parts", nargs="*", default=["stock", "archs", "pack", "turing"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    warnings.filterwarnings("ignore")
    fasttab.defaults.fast_gpu = True
    flights = Flights(args.examples)
    print(torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as path:
        parts = {
            "stock": compare_with_fastai(flights, path),
            "archs": map(compare_with_peer, load_cases().values()),
            "pack": time_pack(flights, path),
            "turing": time_without_bfloat16(flights, path),
        }
        for name in args.parts:
            print_table(list(parts[name]))


if __name__ == "__main__":
    main()
