"""Time the workflows, and measure the effect of pretraining with 200 labels.

python benchmarks/workflows.py speed
python benchmarks/workflows.py pretraining TABLES_DIRECTORY
"""

import json
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import torch
from common import get_column_names, make_table, print_table, time_calls
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold

from fasttab.all import CategoryBlock, FastTabRegressor, TabularDataLoaders, tabular_learner


def measure_speed():
    df = make_table(10_000).drop(columns="label")

    def make_learner(rows):
        return tabular_learner(TabularDataLoaders.from_df(rows, y_names="y", seed=0, **get_column_names(df)), seed=0)

    def fit_learner(learn):
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(10)

    learn = make_learner(df)
    folds = KFold(5, shuffle=True, random_state=0)
    baseline_seconds, fasttab_seconds = time_calls(
        lambda: [fit_learner(make_learner(df.iloc[rows])) for rows, _ in folds.split(df)],
        lambda: learn.cross_validate(folds, fit_learner),
        rounds=2,
    )
    yield {
        "Call": "`cross_validate`, against five bare fits",
        "Other ms": baseline_seconds * 1e3,
        "fasttab ms": fasttab_seconds * 1e3,
        "Ratio": baseline_seconds / fasttab_seconds,
    }

    X = df.drop(columns="y")
    for arch in ("mlp", "gandalf"):
        model = FastTabRegressor(arch, epochs=2, random_state=0).fit(X, df.y)
        rows = X[:2000].assign(y0=df.y)
        sklearn_seconds, fasttab_seconds = time_calls(
            lambda m=model: permutation_importance(m, X[:2000], df.y[:2000]),
            lambda m=model, rows=rows: m.learner_.feature_importance(rows),
            rounds=2,
        )
        yield {
            "Call": f"`feature_importance` of `{arch}`, against scikit-learn's",
            "Other ms": sklearn_seconds * 1e3,
            "fasttab ms": fasttab_seconds * 1e3,
            "Ratio": sklearn_seconds / fasttab_seconds,
        }

    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(learn.export_onnx(Path(directory) / "model.onnx"), options)
    row = X.iloc[0].to_dict()
    calls = lambda: learn.predict_df(row), lambda: session.run(None, {name: np.array([v]) for name, v in row.items()})
    predict_df_ms, onnx_ms = (min(timeit.repeat(call, number=100, repeat=5)) * 10 for call in calls)
    yield {
        "Call": "one row through ONNX, against `predict_df`",
        "Other ms": predict_df_ms,
        "fasttab ms": onnx_ms,
        "Ratio": predict_df_ms / onnx_ms,
    }


def measure_pretraining(directory):
    index = json.loads((directory / "index.json").read_text())
    for name in ("adult", "pendigits", "miami_housing"):
        spec = index[name]
        errors = {False: [], True: []}
        (y,) = spec["target"]
        is_classification = spec["task"] != "regression"
        for seed in range(3):
            df = pd.read_parquet(directory / spec["file"]).sample(10_000, random_state=seed)
            block = CategoryBlock(sorted(df[y].unique())) if is_classification else None
            dls = TabularDataLoaders.from_df(
                df[:200], cat_names=spec["cat"], cont_names=spec["cont"], y_names=y, y_block=block, valid_pct=0, bs=32
            )
            for pretrained, seed_errors in errors.items():
                learn = tabular_learner(dls, seed=seed)
                test = df[8000:]
                with learn.no_bar(), learn.no_logging():
                    if pretrained:
                        learn.pretrain(df[:8000])
                        learn.fine_tune(20, 1e-2, freeze_epochs=5)
                    else:
                        learn.fit_one_cycle(25, 5e-3)
                pred = learn.predict_df(test)
                seed_errors.append(
                    log_loss(test[y], pred.drop(columns=y))
                    if is_classification
                    else ((pred[y] - test[y]) ** 2).mean() ** 0.5 / test[y].std()
                )
        error = "log loss" if is_classification else "RMSE/std"
        yield {
            "Table": name,
            "Error": error,
            "From scratch": float(np.mean(errors[False])),
            "Pretrained": float(np.mean(errors[True])),
        }


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_table(list(measure_speed() if sys.argv[1] == "speed" else measure_pretraining(Path(sys.argv[2]))))
