"""Measure what `checkpoint=` adds to `fit_auto`, and how closely it keeps `seconds=` with a metric, on one thread.

    python benchmarks/fit_overhead.py [--rows 10000] [--seconds 4] [--cpu-clock]

`--cpu-clock` makes fasttab and this script read CPU time in place of elapsed time, for a machine that is not idle.
"""

import argparse
import tempfile
import time
from functools import partialmethod
from pathlib import Path

import pandas as pd
import torch
from common import make_table, print_table

from fasttab.all import TabularDataLoaders, tabular_learner
from fasttab.workflows.resuming import FitCheckpoint, ResumeStage


def time_fit(dls, arch, **arguments):
    learn = tabular_learner(dls, arch=arch, seed=0)
    start = time.perf_counter()
    with learn.no_bar(), learn.no_logging():
        learn.fit_auto(**arguments)
    return time.perf_counter() - start


def record_durations(cls, method_names, durations):
    """Append the duration of each call of these methods to `durations`. Two fits differ by more than their total."""

    def call_method(instance, method, *args, **kwargs):
        start = time.perf_counter()
        result = method(instance, *args, **kwargs)
        durations.append(time.perf_counter() - start)
        return result

    for name in method_names:
        setattr(cls, name, partialmethod(call_method, getattr(cls, name)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--cpu-clock", action="store_true")
    args = parser.parse_args()
    if args.cpu_clock:
        time.perf_counter = time.process_time
    torch.set_num_threads(1)
    df = make_table(args.rows)
    labels = {"f1": df.y > 1, "auc": df.y > 1, "qwk": pd.qcut(df.y, 6, labels=False)}
    features = df.drop(columns=["y", "label"])
    loaders = {
        metric: TabularDataLoaders.from_df(features.assign(y=y), y_names="y", valid_pct=0, device="cpu")
        for metric, y in labels.items()
    }
    time_fit(loaders["f1"], "pack", epochs=1)
    durations, rows = [], []
    record_durations(FitCheckpoint, ["__init__", "__enter__", "__exit__"], durations)
    record_durations(ResumeStage, ["before_fit", "after_epoch", "after_fit"], durations)
    for arch in ("mlp", "pack"):
        durations.clear()
        with tempfile.TemporaryDirectory() as directory:
            seconds = time_fit(loaders["f1"], arch, checkpoint=Path(directory) / "fit.checkpoint")
        rows.append(
            {"arch": arch, "seconds": seconds, "checkpoint, %": 100 * sum(durations) / (seconds - sum(durations))}
        )
        for metric, dls in loaders.items():
            elapsed = time_fit(dls, arch, epochs=1000, seconds=args.seconds, metric=metric)
            rows[-1][f"{metric}, elapsed / seconds"] = elapsed / args.seconds
    print_table(rows)


if __name__ == "__main__":
    main()
