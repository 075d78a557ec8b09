"""Score the pack on raw tables and forecasts, with only the target and the time column named, on one thread.

    python benchmarks/raw.py SUITE OUT.csv [--tables NAME ...]

SUITE is the directory with the suite's `jobs.py`. Each error is divided by the best one in the tables' `peers.csv`.
Results already in OUT.csv are reused, so an interrupted run resumes.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_table
from suite import load_module

from fasttab.all import CategoryBlock, RegressionBlock, TabularDataLoaders, tabular_learner


def fit_and_predict(job, seed):
    """Like the peers, the model trains on all rows: `time_name` refits, and otherwise `fit_auto` splits them itself."""
    split = {"time_name": job.time} if job.time else {"valid_pct": 0}
    block = CategoryBlock() if job.classes else RegressionBlock()
    dls = TabularDataLoaders.from_df(job.train, y_names=job.target, y_block=block, device="cpu", **split)
    learn = tabular_learner(dls, arch="pack", seed=seed)
    with learn.no_bar(), learn.no_logging():
        learn.fit_auto()
    return learn.predict_df(job.test)[[f"{job.target}_proba_{c}" for c in job.classes] or job.target].to_numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tables", nargs="+", help="by default all of them")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore")
    jobs = load_module(args.suite, "jobs")
    if not args.out.exists():
        args.out.write_text("set,table,error,ratio,seconds\n")
    for directory in jobs.FUTURE, jobs.RAW:
        best_errors = pd.read_csv(directory / "peers.csv").groupby("table").error.min()
        for job in jobs.load_jobs(directory):
            if job.name in (args.tables or [job.name]) and job.name not in set(pd.read_csv(args.out).table):
                start = time.process_time()
                error = job.compute_error(fit_and_predict(job, args.seed))
                seconds = time.process_time() - start
                with args.out.open("a") as f:
                    f.write(
                        f"{directory.name},{job.name},{error:.6g},{error / best_errors[job.name]:.4f},{seconds:.1f}\n"
                    )
    results = pd.read_csv(args.out)
    print_table(results.to_dict("records"))
    print(np.exp(np.log(results.ratio).groupby(results.set).mean()).round(3).to_string())


if __name__ == "__main__":
    main()
