"""Compare `fit_auto(metric=)` with the recipes that competitors write by hand, on one thread.

    python benchmarks/selection_metrics.py TABLES OUT.csv [--arch mlp] [--rows 2000] [--epochs 20] [--seeds 3]

TABLES is the directory of the accuracy suite's Parquet files. Each model trains on `--rows` random rows, and is scored
on up to 10,000 others. Results already in OUT.csv are reused, so an interrupted run resumes.
"""

import argparse
import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_table
from scipy.optimize import minimize
from sklearn.metrics import cohen_kappa_score, f1_score, precision_recall_curve, root_mean_squared_log_error

from fasttab.all import CategoryBlock, RegressionBlock, TabularDataLoaders, tabular_learner

TABLES = {
    "f1": ["bank_marketing", "online_shoppers", "churn_modelling", "telco_churn"],
    "qwk": ["wine_quality", "hpc_jobs", "diamonds"],
    "rmsle": ["king_county", "bike_sharing", "diamonds"],
}
GRADES = {
    "wine_quality": ("quality", list("3456789")),
    "hpc_jobs": ("class", ["VF", "F", "M", "L"]),
    "diamonds": ("cut", ["Fair", "Good", "Very Good", "Premium", "Ideal"]),
}
compute_kappa = partial(cohen_kappa_score, weights="quadratic")


def read_table(directory, name, metric):
    """Return the features and the target `label`: 1 for the rarer class, a grade's index, or a number."""
    spec = json.loads((directory / "index.json").read_text())[name]
    df = pd.read_parquet(directory / spec["file"])[spec["cat"] + spec["cont"] + spec["target"]]
    if metric == "qwk":
        column, grades = GRADES[name]
        label = df.pop(column).astype(str).map(grades.index)
    else:
        label = df.pop(spec["target"][0])
    return df.assign(label=(label == label.value_counts().idxmin()).astype(int) if metric == "f1" else label)


def create_learner(df, block, options):
    dls = TabularDataLoaders.from_df(df, y_names="label", y_block=block, valid_pct=0, device="cpu")
    return tabular_learner(dls, arch=options["arch"], seed=options["seed"])


def fit_and_predict(train, test, block, options, metric=None):
    learn = create_learner(train, block, options)
    with learn.no_bar(), learn.no_logging():
        learn.fit_auto(options["epochs"], metric=metric)
    return learn.predict_df(test)


def predict_out_of_fold(train, block, options):
    learn = create_learner(train, block, options)
    with learn.no_bar():
        return learn.cross_validate(5, lambda fold: fold.fit_auto(options["epochs"])).oof


def compare_f1(train, test, options):
    """The recipe is the threshold with the best out-of-fold F1."""
    oof = predict_out_of_fold(train, CategoryBlock(), options)
    precisions, recalls, thresholds = precision_recall_curve(train.label, oof.label_proba_1)
    threshold = thresholds[(precisions * recalls / (precisions + recalls + 1e-12))[:-1].argmax()]
    plain, tuned = (fit_and_predict(train, test, CategoryBlock(), options, metric) for metric in (None, "f1"))
    return [f1_score(test.label, labels) for labels in (plain.label, plain.label_proba_1 >= threshold, tuned.label)]


def compare_qwk(train, test, options):
    """The recipe is a regression, with cut points that Nelder-Mead fits to out-of-fold predictions."""
    oof, midpoints = predict_out_of_fold(train, RegressionBlock(), options).label, np.arange(train.label.max()) + 0.5
    cuts = minimize(
        lambda c: -compute_kappa(train.label, np.sort(c).searchsorted(oof)), midpoints, method="Nelder-Mead"
    ).x
    plain, tuned = (fit_and_predict(train, test, RegressionBlock(), options, metric).label for metric in (None, "qwk"))
    predictions = midpoints.searchsorted(plain), np.sort(cuts).searchsorted(plain), tuned.astype(int)
    return [compute_kappa(test.label, labels) for labels in predictions]


def compare_rmsle(train, test, options):
    """The recipe is to train on `log1p` of the target."""
    plain, tuned = (
        fit_and_predict(train, test, RegressionBlock(), options, metric).label for metric in (None, "rmsle")
    )
    recipe = np.expm1(
        fit_and_predict(train.assign(label=np.log1p(train.label)), test, RegressionBlock(), options).label
    )
    return [root_mean_squared_log_error(test.label, pred.clip(0)) for pred in (plain, recipe, tuned)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--arch", default="mlp")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--metrics", nargs="+", default=list(TABLES), choices=list(TABLES))
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    comparisons = {"f1": compare_f1, "qwk": compare_qwk, "rmsle": compare_rmsle}
    keys, methods = ["metric", "table", "seed"], ["fit_auto()", "by hand", "metric="]
    results = pd.read_csv(args.output).to_numpy().tolist() if args.output.exists() else []
    for key in (
        [metric, name, seed] for seed in range(args.seeds) for metric in args.metrics for name in TABLES[metric]
    ):
        if key not in [row[:3] for row in results]:
            metric, name, seed = key
            df = read_table(args.tables, name, metric).sample(frac=1, random_state=seed)
            train, test = df[: args.rows], df[args.rows : args.rows + 10_000].copy()
            results.append(
                key + comparisons[metric](train, test, {"arch": args.arch, "seed": seed, "epochs": args.epochs})
            )
            pd.DataFrame(results, columns=keys + methods).to_csv(args.output, index=False)
    means = pd.DataFrame(results, columns=keys + methods).groupby(keys[:2], sort=False)[methods].mean()
    print_table(means.reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
