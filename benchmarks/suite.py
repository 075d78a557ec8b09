"""Score `fit_auto` and the peers on the accuracy suite, on one thread.

    python benchmarks/suite.py SUITE OUT.csv pack catboost

SUITE is the directory with the suite's `suite.py` and `peers.py`. A method is an architecture or a peer.
`pack` uses the validation rows only for early stopping, as the peers do; `pack-refit` then refits on them too.
Results already in OUT.csv are reused, so an interrupted run resumes.
"""

import argparse
import importlib.util
import json
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_table

from fasttab.all import CategoryBlock, RegressionBlock, TabularDataLoaders, tabular_learner

COLUMNS = ["table", "kind", "method", "seed", "error", "seconds"]


def load_module(directory, name):
    """Import one of the suite's modules by path, because their names collide with modules in this directory."""
    spec = importlib.util.spec_from_file_location(name, Path(directory) / f"{name}.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_example_tasks(suite, directory, names):
    """Create tasks from all rows of the example tables in `directory`, split like the suite's."""
    index = json.loads((directory / "index.json").read_text())
    tasks = []
    suite.MAX_ROWS = None
    for name in names or index:
        spec = index[name]
        df = (pd.read_csv if spec["file"].endswith(".csv") else pd.read_parquet)(directory / spec["file"])
        date_parts = {
            f"{column}_{part}": getattr(df[column].dt, part)  # The peers do not accept dates
            for column in spec.get("datetime", [])
            for part in ("year", "dayofyear", "dayofweek", "hour")
        }
        tasks.append(
            suite.make_task(
                name, df.assign(**date_parts), spec["task"], spec["cat"], [*spec["cont"], *date_parts], spec["target"]
            )
        )
    return tasks


def truncate_task(task, rows):
    """Limit `task` to `rows` training and validation rows, and drop evaluation rows whose class is then unseen."""
    train, valid, test = task.train[: rows * 4 // 5], task.valid[: rows // 5], task.test
    if task.classifies:
        valid, test = (df[df[task.target[0]].isin(train[task.target[0]])] for df in (valid, test))
    return replace(task, name=f"{task.name}@{rows}", train=train, valid=valid, test=test)


def fit_and_predict(task, method, seed):
    """Return the test predictions, and the class of each prediction column."""
    df = pd.concat([task.train, task.valid])
    block = CategoryBlock() if task.classifies else RegressionBlock()
    columns = {"cat_names": task.cat, "cont_names": task.cont, "y_names": task.target, "y_block": block}
    dls = TabularDataLoaders.from_df(df, valid_idx=range(len(task.train), len(df)), device="cpu", **columns)
    learn = tabular_learner(dls, arch=method.removesuffix("-refit"), seed=seed)
    with learn.no_bar(), learn.no_logging():
        learn.fit_auto(refit=method.endswith("-refit") or None)
    pred = learn.predict_df(task.test[task.cat + task.cont])
    if not task.classifies:
        return pred[task.target].to_numpy(), None
    return pred[[f"{task.target[0]}_proba_{c}" for c in dls.vocab]].to_numpy(), list(dls.vocab)


def print_summary(results):
    """Print each table's errors, and each method's error relative to CatBoost's, averaged over seeds."""
    errors, seconds = (results.pivot_table(value, "table", "method", sort=False) for value in ("error", "seconds"))
    print_table([{"table": name, **{m: f"{e:.4f}" for m, e in row.items()}} for name, row in errors.iterrows()])
    if "catboost" in errors:
        ratios = errors.div(errors.catboost, axis=0)
        print_table(
            [
                {
                    "method": method,
                    "error / CatBoost's": f"{np.exp(np.log(ratios[method]).mean()):.3f}",
                    "better on": f"{(ratios[method] < 1).sum()} of {ratios[method].count()}",
                    "seconds": seconds[method].mean(),
                }
                for method in errors
            ]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("methods", nargs="+")
    parser.add_argument("--tables", nargs="+", help="by default all of them")
    parser.add_argument("--examples", type=Path, help="use the tables listed in this directory's index.json instead")
    parser.add_argument("--rows", type=int, help="train and validate on at most this many rows")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="for the architectures; a peer runs once")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore")
    suite = load_module(args.suite, "suite")
    peers = load_module(args.suite, "peers").METHODS
    peers["pytabkit"] = peers.pop("realmlp")  # "realmlp" names the fasttab architecture
    tasks = load_example_tasks(suite, args.examples, args.tables) if args.examples else suite.tasks()
    if unknown := set(args.tables or ()) - {task.name for task in tasks}:
        parser.error(f"the suite has no table {sorted(unknown)}")
    tasks = [task for task in tasks if not args.tables or task.name in args.tables]
    if args.rows:
        tasks = [truncate_task(task, args.rows) for task in tasks]
    if not args.out.exists():
        args.out.write_text(",".join(COLUMNS) + "\n")
    completed = set(pd.read_csv(args.out)[["table", "method", "seed"]].itertuples(index=False, name=None))
    for task in tasks:
        for method, seed in ((m, s) for m in args.methods for s in ([0] if m in peers else args.seeds)):
            if (task.name, method, seed) not in completed:
                start = time.process_time()
                error = task.error(*(peers[method](task) if method in peers else fit_and_predict(task, method, seed)))
                with args.out.open("a") as f:
                    f.write(f"{task.name},{task.kind},{method},{seed},{error:.5f},{time.process_time() - start:.1f}\n")
    results = pd.read_csv(args.out)
    print_summary(results[results.table.isin([task.name for task in tasks])])


if __name__ == "__main__":
    main()
