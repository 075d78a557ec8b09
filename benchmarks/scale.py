"""Time streaming and distributed training, on a synthetic table with the schema of the NYC taxi fares.

python benchmarks/scale.py growth DIRECTORY [ROWS]     one epoch of a tenth of ROWS, and of ROWS
python benchmarks/scale.py memory DIRECTORY            streaming against a DataFrame, on files sorted by the fare
python benchmarks/scale.py processes                   two one-thread processes against one
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_table

from fasttab.all import TabularDataLoaders, tabular_learner

ROWS_PER_FILE = 500_000


def make_taxi_table(rows, seed):
    rng = np.random.default_rng(seed)
    start = rng.normal([-73.975, 40.751], 0.035, (rows, 2))
    end = start + rng.normal(0, 0.02, (rows, 2))
    timestamps = pd.Timestamp("2009") + pd.to_timedelta(rng.integers(0, 2 * 10**8, rows), "s")
    fare = (
        2.5
        + 220 * np.abs(end - start).sum(1) * (1 + 0.2 * (timestamps.year >= 2013))
        + (timestamps.hour >= 16)
        + rng.normal(0, 2, rows)
    )
    coordinates = np.hstack([start, end]).round(6) * (rng.random((rows, 1)) > 0.02)  # Zeros encode missing coordinates
    names = [f"{side}_{axis}" for side in ("pickup", "dropoff") for axis in ("longitude", "latitude")]
    columns = {
        "pickup_datetime": timestamps,
        **dict(zip(names, coordinates.T)),
        "passenger_count": rng.integers(1, 7, rows),
    }
    return pd.DataFrame({"fare_amount": np.round(fare, 1), **columns})


def time_epoch(dls, arch="mlp"):
    """Train a learner for one epoch, and return it with the elapsed seconds."""
    learn = tabular_learner(dls, arch=arch, seed=0)
    with learn.no_bar(), learn.no_logging(), learn.distrib_ctx():
        start = time.perf_counter()
        learn.fit_one_cycle(1, 5e-3)
        return learn, time.perf_counter() - start


def run_streaming_worker(*files):
    start = time.perf_counter()
    dls = TabularDataLoaders.from_parquet(files, y_names="fare_amount", bs=4096)
    setup_seconds = time.perf_counter() - start
    learn, seconds = time_epoch(dls)
    error = learn.recorder.values[-1][-1]
    peak_gibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    rows = f"{dls.train.n + dls.valid.n:,}"
    print(
        json.dumps(
            {"Rows": rows, "Set-up s": setup_seconds, "Epoch s": seconds, "Peak GiB": peak_gibibytes, "RMSE": error}
        )
    )


def run_subprocess(*command):
    return json.loads(subprocess.check_output([sys.executable, *map(str, command)], text=True).splitlines()[-1])


def measure_growth(directory, rows=55_000_000):
    files = [Path(directory) / f"taxi{i:03}.parquet" for i in range(int(rows) // ROWS_PER_FILE)]
    for i, file in enumerate(files):
        if not file.exists():
            make_taxi_table(ROWS_PER_FILE, i).to_parquet(file)
    print_table(
        [run_subprocess(__file__, "streaming_worker", *subset) for subset in (files[: len(files) // 10], files)]
    )


def compare_loaders(directory):
    df = make_taxi_table(4 * ROWS_PER_FILE, 0).sort_values("fare_amount")
    test = make_taxi_table(ROWS_PER_FILE // 2, 1)
    rows = []
    with tempfile.TemporaryDirectory(dir=directory) as files:
        df.to_parquet(Path(files) / "sorted.parquet")
        for make_loaders, source in [(TabularDataLoaders.from_df, df), (TabularDataLoaders.from_parquet, files)]:
            learn, seconds = time_epoch(make_loaders(source, y_names="fare_amount", bs=1024, seed=0))
            error = learn.validate(dl=learn.dls.test_dl(test))[1]
            rows.append(
                {
                    "Loaders": f"`{make_loaders.__name__}`",
                    "Rows a second": len(df) / seconds,
                    "Test RMSE": f"{error:.4f}",
                }
            )
    print_table(rows)


def run_distributed_worker():
    torch.set_num_threads(1)
    dls = TabularDataLoaders.from_df(make_taxi_table(25_600, 0), y_names="fare_amount", bs=256, seed=0)
    learn, seconds = min((time_epoch(dls, "ft_transformer") for _ in range(3)), key=lambda run: run[1])
    if os.environ["RANK"] == "0":
        print(
            json.dumps(
                {"Processes": int(os.environ["WORLD_SIZE"]), "Epoch s": seconds, "RMSE": learn.recorder.values[-1][-1]}
            )
        )


def compare_process_counts():
    torchrun = "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node"
    print_table([run_subprocess(*torchrun, n, __file__, "distributed_worker") for n in (1, 2)])


if __name__ == "__main__":
    commands = {
        "growth": measure_growth,
        "memory": compare_loaders,
        "processes": compare_process_counts,
        "streaming_worker": run_streaming_worker,
        "distributed_worker": run_distributed_worker,
    }
    commands[sys.argv[1]](*sys.argv[2:])
