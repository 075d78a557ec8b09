"""Data generation, timing and reporting for the benchmarks."""

import contextlib
import io
import platform
import time

import numpy as np
import pandas as pd
import torch


def make_table(n_rows=40_000, n_cat=8, n_cont=8, seed=0):
    """Generate string and float columns, with a numeric target `y` and a class target `label` that depend on both."""
    rng = np.random.default_rng(seed)
    columns = {}
    y = 0.3 * rng.normal(size=n_rows)
    for i in range(n_cat):
        cardinality = (3, 5, 8, 12, 20, 30, 50, 100)[i % 8]
        codes = rng.integers(cardinality, size=n_rows)
        columns[f"c{i}"] = np.array([f"v{j}" for j in range(cardinality)], object)[codes]
        y += rng.normal(size=cardinality)[codes] / max(n_cat, 1) ** 0.5
    for i in range(n_cont):
        columns[f"x{i}"] = rng.normal(size=n_rows)
        y += np.sin(columns[f"x{i}"] * (1 + i % 3)) / max(n_cont, 1) ** 0.5
    return pd.DataFrame({**columns, "y": y, "label": np.where(y > np.median(y), "high", "low")})


def get_column_names(df):
    """Return `cat_names` and `cont_names` for a table from `make_table`."""
    return {"cat_names": [c for c in df if c[0] == "c"], "cont_names": [c for c in df if c[0] == "x"]}


def get_synchronized_time():
    """Return the time after all queued GPU work has completed."""
    torch.cuda.synchronize()
    return time.perf_counter()


def time_calls(*calls, rounds=5, warm_up=True, clock=time.perf_counter):
    """Return each call's minimum time in seconds. Calls are interleaved, and their standard output is discarded."""
    min_seconds = [float("inf")] * len(calls)
    for round_index in range(not warm_up, rounds + 1):
        for i, call in enumerate(calls):
            with contextlib.redirect_stdout(io.StringIO()):
                start = clock()
                call()
                seconds = clock() - start
            min_seconds[i] = min(min_seconds[i], seconds) if round_index else min_seconds[i]
    return min_seconds


def print_table(rows):
    """Print a list of dicts as a Markdown table."""

    def format_cell(v):
        return f"{v:,.0f}" if isinstance(v, float) and v >= 1000 else f"{v:.3g}" if isinstance(v, float) else str(v)

    print(f"\n{platform.machine()}, torch {torch.__version__}, pandas {pd.__version__}\n")
    for line in [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]:
        print("| " + " | ".join(map(format_cell, line)) + " |")
