"""CPU time of the default ensemble's prediction, export and loading, on one thread.

python benchmarks/ensemble_speed.py [--training-rows 1000] [--rows 10000] [--seconds 60]
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from common import make_table, print_table, time_calls

import fasttab.all as ft


def fit_default_ensemble(row_count, seconds):
    dls = ft.TabularDataLoaders.from_df(make_table(row_count).drop(columns="y"), y_names="label", seed=0)
    learn = ft.tabular_learner(dls, arch="pack", seed=0)
    with learn.no_bar(), learn.no_logging():
        return learn.fit_ensemble(seconds=seconds)


def measure_prediction(ensemble, rows, rounds):
    seconds = time_calls(
        lambda: ensemble.predict_df(rows),
        lambda: [member.predict_df(rows) for member in ensemble.learners],
        rounds=rounds,
        warm_up=rounds > 1,
        clock=time.process_time,
    )
    return {"operation": f"predict_df, {len(rows):,} rows", "seconds": seconds[0], "members one by one": seconds[1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--training-rows", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, help="the timeout of fit_ensemble")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    ensemble, df = fit_default_ensemble(arguments.training_rows, arguments.seconds), make_table(arguments.rows)
    print(Counter(member.get_name() for member in ensemble.learners), len(ensemble.get_encoders()), "encoders")
    results = [measure_prediction(ensemble, df[:1], 10), measure_prediction(ensemble, df, 1)]
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory) / "model.safetensors"
        calls = lambda: ensemble.export(path), lambda: ft.load_learner(path)
        seconds = time_calls(*calls, rounds=2, clock=time.process_time)
        onnx_path = path.with_suffix(".onnx")
        seconds += time_calls(lambda: ensemble.export_onnx(onnx_path), rounds=1, warm_up=False, clock=time.process_time)
        names = f"export, {path.stat().st_size / 1e6:.0f} MB", "load_learner", "export_onnx"
    print_table(results + [{"operation": n, "seconds": s, "members one by one": ""} for n, s in zip(names, seconds)])


if __name__ == "__main__":
    main()
