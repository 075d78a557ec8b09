"""Time file scoring with `mlp`, and measure its peak memory. Each run has its own process.

python benchmarks/scoring.py csv DIRECTORY TABLE [ROWS]   predict_csv on a tenth of ROWS and on ROWS, and pandas
python benchmarks/scoring.py wide DIRECTORY               predict_parquet at 1,000 columns, and a CSV with too many

TABLE is `mixed`, with eight string and eight float columns, or `taxi`, with a time and five numbers.
"""

import contextlib
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from common import make_table, print_table, time_calls
from scale import make_taxi_table, run_subprocess

from fasttab.all import TabularDataLoaders, load_learner, tabular_learner

CHUNK_ROWS = 100_000
TABLES = {  # Each function takes a row count and a seed. The target is `y`
    "mixed": lambda n, seed: make_table(n, seed=seed).drop(columns="label").round(6),
    "taxi": lambda n, seed: make_taxi_table(n, seed).rename(columns={"fare_amount": "y"}),
}


def write_rows(path, table_name, row_count):
    """Write an id and the features, which repeat every `CHUNK_ROWS` rows."""
    features = pa.table(TABLES[table_name](CHUNK_ROWS, 1).drop(columns="y"))
    with path.open("wb") as file:
        for start in range(0, row_count, CHUNK_ROWS):
            table = features.add_column(0, "id", [np.arange(start, start + CHUNK_ROWS)])[: row_count - start]
            pa.csv.write_csv(table, file, pa.csv.WriteOptions(include_header=not start, quoting_style="none"))


def score_with_pandas(learn, source, destination):
    with open(destination, "w") as file:
        date_names = list(learn.get_schema().query("type == 'date'").index)
        for i, df in enumerate(pd.read_csv(source, chunksize=CHUNK_ROWS, parse_dates=date_names)):
            df[["id"]].join(learn.predict_df(df)).to_csv(file, header=not i, index=False)


def run_worker(method, model, source):
    learn, destination = load_learner(model), Path(source).with_name("predictions.csv")
    start, cpu_start = time.perf_counter(), time.process_time()
    with learn.no_bar():
        if method == "pandas":
            score_with_pandas(learn, source, destination)
        else:
            learn.predict_csv(source, destination, keep="id")
    results = {"Seconds": time.perf_counter() - start, "CPU seconds": time.process_time() - cpu_start}
    print(json.dumps({**results, "Peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**10}))


def measure_csv(directory, table_name, row_count=10_000_000):
    directory, row_count = Path(directory), int(row_count)
    learn = tabular_learner(TabularDataLoaders.from_df(TABLES[table_name](40_000, 0), y_names="y", bs=1024), seed=0)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(1)
    learn.export(model := directory / "model.safetensors")
    rows = []
    for method, count in ("predict_csv", row_count // 10), ("predict_csv", row_count), ("pandas", row_count):
        if not (source := directory / f"{table_name}{count}.csv").exists():
            write_rows(source, table_name, count)
        rows.append(
            {"Method": method, "Rows": f"{count:,}", **run_subprocess(__file__, "worker", method, model, source)}
        )
    print_table(rows)


def measure_wide(directory):
    directory, df = Path(directory), make_table(20_000, 0, 1000).drop(columns="label")
    learn = tabular_learner(TabularDataLoaders.from_df(df[:2000], y_names="y"))
    df.to_parquet(source := directory / "wide.parquet")
    encoded = learn.encode(df).tensors()
    pd.DataFrame(np.random.default_rng(0).integers(100, size=(20, 50_001))).to_csv(
        csv := directory / "wide.csv", index=False
    )

    def reject_csv():
        with contextlib.suppress(ValueError):
            TabularDataLoaders.from_csv(csv, y_names="0")

    calls = {
        "The model alone, 20,000 rows by 1,000 columns": lambda: learn.infer(encoded),
        "`pd.read_parquet`": lambda: pd.read_parquet(source),
        "`predict_parquet`": lambda: learn.predict_parquet(source, directory / "predictions.parquet"),
        "`pd.read_csv`, 20 rows by 50,001 columns": lambda: pd.read_csv(csv),
        "`from_csv` rejects it": reject_csv,
    }
    seconds = time_calls(*calls.values(), rounds=2, warm_up=False, clock=time.process_time)
    print_table([{"Call": name, "CPU seconds": s} for name, s in zip(calls, seconds)])


if __name__ == "__main__":
    {"csv": measure_csv, "wide": measure_wide, "worker": run_worker}[sys.argv[1]](*sys.argv[2:])
