"""Time training and prediction against stock fastai, on the same network, table, batch size and metric.

python benchmarks/stock.py [--rows 40000] [--threads 1 2]
"""

import argparse
import tempfile

import fastai.tabular.all as stock
import matplotlib.pyplot as plt
import torch
from common import get_column_names, make_table, print_table, time_calls

import fasttab.all as fasttab


def make_learner(lib, df, bs, path):
    lib.set_seed(0)
    procs = [lib.Categorify, lib.FillMissing, lib.Normalize]
    valid = list(range(len(df) * 4 // 5, len(df)))
    dls = lib.TabularDataLoaders.from_df(df, path, procs, **get_column_names(df), y_names="y", valid_idx=valid, bs=bs)
    return lib.tabular_learner(dls, metrics=lib.rmse)


def compare_libraries(df, test_df, path):
    """Yield each call's name, its target speedup, and each library's time in seconds."""
    for bs, goal in [(1024, 2), (256, 3), (64, 5)]:
        learners = make_learner(stock, df, bs, path), make_learner(fasttab, df, bs, path)
        times = time_calls(*(lambda learn=learn: learn.fit_one_cycle(1, 3e-3) for learn in learners), rounds=3)
        errors = " and ".join(f"{learn.recorder.values[-1][-1]:.3f}" for learn in learners)
        yield f"`fit_one_cycle` epoch, `bs={bs}` (RMSE {errors})", goal, times
    yield (
        "`get_preds` with `test_dl`",
        15,
        time_calls(*(lambda m=m: m.get_preds(dl=m.dls.test_dl(test_df)) for m in learners), rounds=3),
    )
    fastai_learner, fasttab_learner = learners
    series = test_df.iloc[0]
    row = series.to_dict()
    times = time_calls(
        lambda: [fastai_learner.predict(series) for _ in range(50)],
        lambda: [fasttab_learner.predict_df(row) for _ in range(50)],
    )
    yield "`predict_df` on a dict, against `predict`", 20, [t / 50 for t in times]
    learners = make_learner(stock, df, 64, path), make_learner(fasttab, df, 64, path)
    yield (
        "`lr_find`",
        3,
        time_calls(*(lambda learn=learn: (learn.lr_find(stop_div=False), plt.close("all")) for learn in learners)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    args = parser.parse_args()
    plt.switch_backend("agg")
    df = make_table(args.rows)
    test_df = make_table(args.rows, seed=1).drop(columns=["y", "label"])
    rows = []
    with tempfile.TemporaryDirectory() as path:
        for threads in args.threads:
            torch.set_num_threads(threads)
            for call, goal, (fastai_seconds, fasttab_seconds) in compare_libraries(df, test_df, path):
                rows.append(
                    {
                        "Call": call,
                        "Threads": threads,
                        "fastai ms": fastai_seconds * 1e3,
                        "fasttab ms": fasttab_seconds * 1e3,
                        "Ratio": fastai_seconds / fasttab_seconds,
                        "Goal": goal,
                    }
                )
    print_table(rows)


if __name__ == "__main__":
    main()
