"""Time every public call on four table shapes, with one thread.

python benchmarks/calls.py stock [TABLE ...]       speedup over stock fastai
python benchmarks/calls.py workflows [TABLE ...]   time relative to the model alone on the same rows
python benchmarks/calls.py import
"""

import subprocess
import sys
import tempfile
import warnings
from functools import partial

import fastai.tabular.all as stock
import numpy as np
import pandas as pd
import torch
from common import get_column_names, make_table, print_table, time_calls

import fasttab.all as fasttab


def make_high_cardinality_table():
    return make_table(300_000, 3, 5, seed=7).assign(
        c3=np.random.default_rng(7).integers(100_000, size=300_000).astype(str)
    )


TABLES = {
    "100 rows": (partial(make_table, 100, 3, 5, seed=7), 16),
    "1,000,000 rows": (partial(make_table, 1_000_000, 3, 5, seed=7), 1024),
    "1,000 columns": (partial(make_table, 2000, 200, 800, seed=7), 64),
    "100,000 levels": (make_high_cardinality_table, 16384),
}


def make_calls(lib, df, bs, path):
    """Return the calls that both libraries support, by name."""
    procs = [lib.Categorify, lib.FillMissing, lib.Normalize]
    test_df = df[: max(len(df) // 5, 100)].drop(columns=["y", "label"])
    make_loaders = partial(lib.TabularDataLoaders.from_df, df, path, procs, **get_column_names(df), y_names="y", bs=bs)
    dls = make_loaders()
    learn = lib.tabular_learner(dls, metrics=lib.rmse)
    export_path = f"{path}/{lib.__name__}.pkl"
    row = test_df.iloc[0]
    return {
        "from_df": make_loaders,
        "tabular_learner": lambda: lib.tabular_learner(dls),
        "test_dl": lambda: dls.test_dl(test_df),
        "show_batch": dls.show_batch,
        "fit": lambda: learn.fit(1),
        "validate": learn.validate,
        "predict": lambda: learn.predict(row),
        "predict_df": (lambda: learn.predict_df(test_df))
        if lib is fasttab
        else lambda: learn.get_preds(dl=dls.test_dl(test_df)),
        "export": lambda: learn.export(export_path),
        "load_learner": lambda: lib.load_learner(export_path),
    }


def compare_with_fastai(df, bs, path):
    fastai_calls = make_calls(stock, df, bs, path)
    fasttab_calls = make_calls(fasttab, df, bs, path)
    for name in fasttab_calls:
        is_slow = df.size > 10_000 and name == "fit"
        baseline, seconds = time_calls(
            fastai_calls[name], fasttab_calls[name], rounds=1 if is_slow else 3, warm_up=not is_slow
        )
        duration = f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.1f} s"
        yield name, f"{baseline / seconds:.1f}x ({duration})"


def compare_with_model(df, bs, path):
    dls = fasttab.TabularDataLoaders.from_df(df, path, **get_column_names(df), y_names="y", bs=bs)
    learn = fasttab.tabular_learner(dls)
    test_df = df[:100_000]
    test_df.to_parquet(f"{path}/rows.parquet")
    n_columns = len(dls.x_names)
    encoded = learn.encode(df[:4096]).tensors()
    seconds_per_row = time_calls(lambda: learn.infer(encoded))[0] / len(encoded[0])
    fit_seconds = time_calls(lambda: learn.fit(1), rounds=1, warm_up=False)[0]
    # Row counts that require about 200,000 predictions, if the table is large enough
    shuffled = df[: 200_000 // (2 * n_columns)]
    explained = df[: 200_000 // (16 * n_columns)]
    workflows = {  # Each call, and the time in seconds of the model alone
        "feature_importance": (
            lambda: learn.feature_importance(shuffled, n_repeats=2, max_rows=len(shuffled)),
            len(shuffled) * (2 * n_columns + 1) * seconds_per_row,
        ),
        "explain": (lambda: learn.explain(explained, n_samples=16), len(explained) * 16 * n_columns * seconds_per_row),
        "embed": (lambda: learn.embed(test_df), len(test_df) * seconds_per_row),
        "predict_parquet": (
            lambda: learn.predict_parquet(f"{path}/rows.parquet", f"{path}/out.parquet"),
            len(test_df) * seconds_per_row,
        ),
        "cross_validate": (lambda: learn.cross_validate(2, lambda m: m.fit(1)), fit_seconds),
        "pretrain": (lambda: learn.pretrain(df, 1, bs=bs), 1.25 * fit_seconds),
    }
    for name, (call, model_seconds) in workflows.items():
        is_slow = len(df) > 10_000 and name in ("cross_validate", "pretrain")
        (seconds,) = time_calls(call, rounds=1 if is_slow else 2, warm_up=False)
        yield name, f"{seconds / model_seconds:.1f}x ({seconds:.2g} s)"


def measure_import_time():
    script = (
        "import time; a = time.perf_counter(); import fastai.tabular.all; b = time.perf_counter(); "
        "import fasttab.all; print(b - a, time.perf_counter() - b)"
    )
    runs = [subprocess.check_output([sys.executable, "-W", "ignore", "-c", script]).split() for _ in range(3)]
    fastai_seconds, fasttab_seconds = np.array(runs, float).min(0).tolist()
    print_table(
        [
            {
                "fastai s": fastai_seconds,
                "fasttab adds, s": fasttab_seconds,
                "Share": f"{fasttab_seconds / fastai_seconds:.1%}",
            }
        ]
    )


def main(mode, *tables):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    results = {}
    for table in tables or TABLES:
        make_frame, bs = TABLES[table]
        with tempfile.TemporaryDirectory() as path:
            results[table] = dict(
                (compare_with_fastai if mode == "stock" else compare_with_model)(make_frame(), bs, path)
            )
    print_table([{"Call": f"`{name}`", **row} for name, row in pd.DataFrame(results).iterrows()])


if __name__ == "__main__":
    measure_import_time() if sys.argv[1] == "import" else main(*sys.argv[1:])
