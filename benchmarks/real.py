"""Train and predict on three real tables, specifying only the target.

    python benchmarks/real.py DATA_DIRECTORY

The directory contains insurance.csv, titanic_train.csv, titanic_test.csv and flights.parquet.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import print_table
from sklearn.model_selection import train_test_split

from fasttab.all import TabularDataLoaders, tabular_learner


def fit_learner(df, y_names, arch, epochs, seed=0, **kwargs):
    learn = tabular_learner(TabularDataLoaders.from_df(df, y_names=y_names, seed=seed, **kwargs), arch=arch, seed=seed)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs)
    return learn


def compute_relative_rmse(df, target, arch, epochs, seed, **kwargs):
    train, test = train_test_split(df, test_size=0.2, random_state=seed)
    errors = fit_learner(train, target, arch, epochs, seed, **kwargs).predict_df(test)[target] - test[target]
    return float(np.sqrt((errors**2).mean()) / test[target].std())


def main(directory):
    insurance = pd.read_csv(directory / "insurance.csv")
    flights = pd.read_parquet(directory / "flights.parquet")
    titanic, unlabelled = (pd.read_csv(directory / f"titanic_{part}.csv") for part in ("train", "test"))
    rows = []
    for arch in ("mlp", "gandalf"):
        learn = fit_learner(titanic, "Survived", arch, 20)
        submission = unlabelled[["PassengerId"]].join(learn.predict_df(unlabelled).Survived)
        assert len(submission) == 418 and set(submission.Survived) == {0, 1}
        start = time.perf_counter()
        flights_rmse = compute_relative_rmse(flights, "arr_delay", arch, 2, 0, bs=1024)
        seconds = time.perf_counter() - start
        rows.append(
            {
                "arch": arch,
                "insurance RMSE/std": float(
                    np.mean([compute_relative_rmse(insurance, "charges", arch, 20, s) for s in range(5)])
                ),
                "Titanic accuracy": learn.recorder.values[-1][-1],
                "flights RMSE/std": flights_rmse,
                "flights seconds": seconds,
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
