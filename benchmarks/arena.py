"""Score `fit_auto` and `fit_ensemble` on TabArena tables, on one thread.

    python benchmarks/arena.py SUITE OUT.csv [auto] [ensemble] [trees] [--tables NAME ...] [--seconds S]

SUITE is the directory with the suite's `jobs.py`. Each error is divided by default CatBoost's in `published.csv`.
`trees` adds LightGBM and fully grown extra trees to the default members. Results already in OUT.csv are reused.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_table
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from suite import load_module

from fasttab.all import CategoryBlock, RegressionBlock, TabularDataLoaders, tabular_learner

TUNING_TABLES = (
    "maternal_health_risk credit-g wine_quality Bank_Customer_Churn houses online_shoppers_intention miami_housing"
).split()


def list_tree_members(job):
    from lightgbm import LGBMClassifier, LGBMRegressor

    booster, forest = (LGBMClassifier, ExtraTreesClassifier) if job.classes else (LGBMRegressor, ExtraTreesRegressor)
    options = {"n_estimators": 1000, "learning_rate": 0.05, "colsample_bytree": 0.6, "n_jobs": 1, "verbose": -1}
    return [booster(**options), forest(32, max_features=0.6)]


def fit_model(job, method, args):
    train = job.train.astype(dict.fromkeys(job.ids, "category"))
    block = CategoryBlock() if job.classes else RegressionBlock()
    dls = TabularDataLoaders.from_df(train, y_names=job.target, y_block=block, valid_pct=0, device="cpu")
    learn = tabular_learner(dls, arch="pack", seed=args.seed)
    with learn.no_bar(), learn.no_logging():
        if method == "auto":
            learn.fit_auto(seconds=args.seconds)
            return learn
        members = ["default", *list_tree_members(job)] if method == "trees" else None
        checkpoint = args.checkpoints and args.checkpoints / f"{method}_{job.name}"
        ensemble = learn.fit_ensemble(members, seconds=args.seconds, checkpoint=checkpoint)
    print(job.name, ensemble.leaderboard.round(4), sep="\n", flush=True)
    return ensemble


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("methods", nargs="*", default=["auto", "ensemble", "trees"])
    parser.add_argument("--tables", nargs="+", help="by default all of them")
    parser.add_argument("--seconds", type=float, help="a timeout for each fit")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoints", type=Path, help="a directory in which to keep each ensemble's fits")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore")
    jobs = load_module(args.suite, "jobs")
    published = pd.read_csv(jobs.ARENA / "published.csv", index_col="table")
    if not args.out.exists():
        args.out.write_text("method,table,ratio,seconds\n")
    for job in jobs.load_jobs(jobs.ARENA):
        for method in args.methods if job.name in (args.tables or [job.name]) else ():
            if (method, job.name) not in pd.read_csv(args.out, index_col=["method", "table"]).index:
                start = time.process_time()
                pred = fit_model(job, method, args).predict_df(job.test)
                error = job.compute_error(pred[[f"{job.target}_proba_{c}" for c in job.classes] or job.target])
                with args.out.open("a") as f:
                    ratio = error / published.catboost[job.name]
                    f.write(f"{method},{job.name},{ratio:.4f},{time.process_time() - start:.1f}\n")
    results = pd.read_csv(args.out)
    print_table(results.pivot(index="table", columns="method", values="ratio").reset_index().to_dict("records"))
    for keys in ["method"], ["method", results.table.isin(TUNING_TABLES).rename("used_for_tuning")]:
        means = results.groupby(keys).agg({"ratio": lambda r: np.exp(np.log(r).mean()), "seconds": "mean"})
        print(means.round(3).to_string())


if __name__ == "__main__":
    main()
