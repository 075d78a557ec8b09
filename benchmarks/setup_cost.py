"""Time `TabularDataLoaders.from_df` against stock fastai's, on long and on wide tables.

python benchmarks/setup_cost.py
"""

import tracemalloc
from functools import partial

import fastai.tabular.all as stock
from common import get_column_names, make_table, print_table, time_calls

import fasttab.all as fasttab


def make_loaders(lib, df):
    procs = [lib.Categorify, lib.FillMissing, lib.Normalize]
    return lib.TabularDataLoaders.from_df(df, procs=procs, y_names="y", **get_column_names(df))


def measure_peak_memory_ratio(df):
    """Return the peak memory of setup and one epoch's batches, divided by the size of the encoded table."""
    tracemalloc.start()
    dls = make_loaders(fasttab, df)
    sum(1 for _ in dls.train)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / sum(t.nbytes for dl in dls for t in dl.dataset.tensors())


def main():
    rows = []
    for n, width in [(100_000, 16), (1_000_000, 16), (10_000, 100), (10_000, 1000)]:
        df = make_table(n, width // 2, width // 2)
        fastai_seconds, fasttab_seconds = time_calls(
            partial(make_loaders, stock, df), partial(make_loaders, fasttab, df), rounds=1
        )
        rows.append(
            {
                "Rows": f"{n:,}",
                "Columns": width,
                "fastai s": fastai_seconds,
                "fasttab s": fasttab_seconds,
                "Ratio": fastai_seconds / fasttab_seconds,
                "Peak / encoded": measure_peak_memory_ratio(df),
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
