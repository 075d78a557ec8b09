"""Multiple targets: accuracy on Titanic, shared against separate models, interval coverage, and epoch time.

    python benchmarks/targets.py DATA_DIRECTORY [titanic] [shared] [coverage] [cost]

The directory contains examples/titanic_train.csv, and tables/ with its index.json.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import get_column_names, make_table, print_table, time_calls

from fasttab.all import MixtureBlock, RandomSplitter, TabularDataLoaders, tabular_learner


def fit_learner(learn, *args, **kwargs):
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(*args, **kwargs)
    return learn


def measure_titanic_accuracy(directory):
    df = pd.read_csv(directory / "examples" / "titanic_train.csv")
    title = df.Name.str.extract(r", ([^.]+)\.")[0]
    df = df.assign(
        Title=title.where(title.isin(["Mr", "Mrs", "Miss", "Master"]), "Other"),
        Deck=df.Cabin.str[0],
        Family=df.SibSp + df.Parch + 1,
        LogFare=np.log1p(df.Fare),
        TicketFreq=df.groupby("Ticket").Ticket.transform("size"),
    )
    columns = {"cat_names": ["Sex", "Pclass", "Embarked", "Title", "Deck"]}
    columns["cont_names"] = ["SibSp", "Parch", "Family", "LogFare", "TicketFreq"]
    for arch in ("mlp", "gandalf"):
        row = {"arch": arch}
        for targets in (["Survived"], ["Age", "Survived"]):
            dls = TabularDataLoaders.from_df(df, y_names=targets, splits=RandomSplitter(seed=42)(df), **columns)
            accuracies = [
                fit_learner(tabular_learner(dls, arch=arch, seed=seed), 20).recorder.values[-1][-1] for seed in range(5)
            ]
            row[" and ".join(targets)] = float(np.mean(accuracies))
        yield row


def load_tables(directory, *kinds):
    """Yield the name, columns, targets, training frame and test frame (10,000 rows in total) of each matching table."""
    for name, spec in json.loads((directory / "tables" / "index.json").read_text()).items():
        if spec["task"] in kinds:
            df = pd.read_parquet(directory / "tables" / spec["file"]).sample(frac=1, random_state=0)[:10_000]
            train_size = len(df) * 4 // 5
            yield (
                name,
                {"cat_names": spec["cat"], "cont_names": spec["cont"]},
                spec["target"],
                df[:train_size],
                df[train_size:],
            )


def compare_shared_model(directory):
    for name, columns, targets, train, test in load_tables(directory, "multi-regression"):
        for label, groups in [("one", [targets]), ("one per target", [[target] for target in targets])]:
            start = time.perf_counter()
            errors = []
            for group in groups:
                dls = TabularDataLoaders.from_df(train, y_names=group, seed=0, **columns)
                pred = fit_learner(tabular_learner(dls, seed=0), 20, 1e-2).predict_df(test)
                errors += list(((pred - test[group]) ** 2).mean() ** 0.5 / test[group].std())
            yield {
                "table": name,
                "models": label,
                "RMSE/std": float(np.mean(errors)),
                "seconds": time.perf_counter() - start,
            }


def measure_coverage(directory):
    for name, columns, (y,), train, test in load_tables(directory, "regression"):
        dls = TabularDataLoaders.from_df(train, y_names=y, y_block=MixtureBlock(3), seed=0, **columns)
        row = {"table": name}
        for method in ("fit_one_cycle", "fit_auto"):
            learn = tabular_learner(dls, seed=0)
            with learn.no_bar(), learn.no_logging():
                learn.fit_auto() if method == "fit_auto" else learn.fit_one_cycle(20)
            pred = learn.predict_df(test, quantiles=[0.05, 0.95])
            row[method] = float(test[y].between(pred[f"{y}_q0.05"], pred[f"{y}_q0.95"]).mean())
        yield row


def measure_epoch_time(directory):
    df = make_table()
    numeric_targets = {f"y{i}": df.y + i * df.x0 for i in range(50)}
    df = pd.concat([df, pd.DataFrame(numeric_targets)], axis=1)
    for bs in (64, 256, 1024):
        target_lists = ["y"], ["y", "label"], list(numeric_targets)
        learners = [
            tabular_learner(TabularDataLoaders.from_df(df, y_names=y, bs=bs, **get_column_names(df)))
            for y in target_lists
        ]
        single_seconds, mixed_seconds, multiple_seconds = time_calls(
            *(lambda learn=learn: learn.fit_one_cycle(1) for learn in learners)
        )
        yield {
            "bs": bs,
            "one target, ms": single_seconds * 1e3,
            "two mixed, ratio": mixed_seconds / single_seconds,
            "50 numbers, ratio": multiple_seconds / single_seconds,
        }


if __name__ == "__main__":
    torch.set_num_threads(1)
    benchmarks = {
        "titanic": measure_titanic_accuracy,
        "shared": compare_shared_model,
        "coverage": measure_coverage,
        "cost": measure_epoch_time,
    }
    for name, benchmark in benchmarks.items():
        if name in sys.argv[2:] or not sys.argv[2:]:
            print_table(list(benchmark(Path(sys.argv[1]))))
