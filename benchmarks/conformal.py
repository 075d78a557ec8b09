"""Coverage and width of `predict_df(coverage=)`, against conformalized quantile regression (CQR) with LightGBM.

python benchmarks/conformal.py DATA_DIRECTORY INSURANCE_CSV OUTPUT_DIRECTORY [--archs mlp pack]

DATA_DIRECTORY has a Parquet file for each table and an index.json. Models are cached in OUTPUT_DIRECTORY.
Both methods train on the same rows, and use the same validation rows for early stopping and for calibration.
"""

import argparse
import json
import math
import time
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from common import print_table, time_calls

from fasttab.all import CategoryBlock, RegressionBlock, TabularDataLoaders, load_learner, tabular_learner

COVERAGES = 0.5, 0.8, 0.9, 0.99
MAX_ROWS = 5000  # Training and validation rows
REGRESSION_TABLES = "insurance king_county bike_sharing protein concrete ames california_housing diamonds".split()
CLASS_TABLES = "heloc telco_churn credit_data magic dry_bean pendigits hpc_jobs wine_quality".split()


def read_table(name, data_directory, insurance_csv):
    """Return the training, validation and test rows, and the target's name."""
    if name == "insurance":
        df, spec = pd.read_csv(insurance_csv), {"cat": ["sex", "smoker", "region"], "target": ["charges"]}
    else:
        spec = json.loads((data_directory / "index.json").read_text())[name]
        df = pd.read_parquet(data_directory / spec["file"], columns=spec["cat"] + spec["cont"] + spec["target"])
    df = df.astype(dict.fromkeys(spec["cat"], "category")).sample(frac=1, random_state=0, ignore_index=True)
    row_count = min(MAX_ROWS, int(0.7 * len(df)))
    return df[: int(0.8 * row_count)], df[int(0.8 * row_count) : row_count], df[row_count:][:10_000], spec["target"][0]


def predict_cqr(train, valid, test, target):
    """Return the bounds for the test rows, `[coverages, 2, rows]`."""
    x_train, x_valid, x_test = (df.drop(columns=target) for df in (train, valid, test))
    intervals = []
    for coverage in COVERAGES:
        models = [
            lightgbm.LGBMRegressor(
                objective="quantile", alpha=alpha, n_estimators=1000, learning_rate=0.05, n_jobs=1, verbose=-1
            ).fit(
                x_train,
                train[target],
                eval_set=[(x_valid, valid[target])],
                callbacks=[lightgbm.early_stopping(30, verbose=False)],
            )
            for alpha in (0.5 - coverage / 2, 0.5 + coverage / 2)
        ]
        lower, upper = (model.predict(x_valid) for model in models)
        scores = np.sort(np.maximum(lower - valid[target], valid[target] - upper))
        margin = scores[math.ceil((len(scores) + 1) * coverage) - 1]
        intervals.append([models[0].predict(x_test) - margin, models[1].predict(x_test) + margin])
    return np.array(intervals)


def get_learner(path, arch, train, valid, target, block):
    """Load the model at `path`, after training it if the file does not exist."""
    if not path.exists():
        valid_indices = list(range(len(train), len(train) + len(valid)))
        df = pd.concat([train, valid])
        dls = TabularDataLoaders.from_df(df, y_names=target, y_block=block, valid_idx=valid_indices)
        learn = tabular_learner(dls, arch=arch, seed=0)
        with learn.no_bar(), learn.no_logging():
            learn.fit_auto()
        learn.export(path.resolve())
    learn = load_learner(path)
    learn.calibrate_intervals(valid)  # As the fit does, so that a cached model uses the current method
    return learn


def measure_intervals(name, parts, args):
    train, valid, test, target = parts
    if not (path := args.output_directory / f"{name}_cqr.npy").exists():
        np.save(path, predict_cqr(*parts))
    bounds = {"CQR": np.load(path)}
    for arch in args.archs:
        path = args.output_directory / f"{name}_{arch}.safetensors"
        learn = get_learner(path, arch, train, valid, target, RegressionBlock())
        frames = (learn.predict_df(test, coverage=coverage) for coverage in COVERAGES)
        bounds[arch] = np.array([df[[f"{target}_lower", f"{target}_upper"]].to_numpy().T for df in frames])
    y = test[target].to_numpy()
    widths = {model: np.diff(values, axis=1).clip(0).mean((1, 2)) for model, values in bounds.items()}
    for model, values in bounds.items():
        yield name, model, "coverage, %", *100 * ((values[:, 0] <= y) & (y <= values[:, 1])).mean(1)
        if model != "CQR":
            yield name, model, "width / CQR", *widths[model] / widths["CQR"]


def measure_sets(name, parts, args):
    train, valid, test, target = parts
    path = args.output_directory / f"{name}_mlp.safetensors"
    learn = get_learner(path, "mlp", train, valid, target, CategoryBlock())
    sets = [learn.predict_df(test, coverage=coverage)[f"{target}_set"] for coverage in COVERAGES]
    yield name, "mlp", "set coverage, %", *(100 * np.mean(list(map(list.__contains__, s, test[target]))) for s in sets)
    yield name, "mlp", "set size", *(s.map(len).mean() for s in sets)


def measure_repeated_coverage(name, parts, output_directory):
    """Average over random divisions of the held-out rows, which removes most of the noise of one calibration set."""
    _, valid, test, target = parts
    learn = load_learner(output_directory / f"{name}_mlp.safetensors")
    rates = []
    for seed in range(10):
        df = pd.concat([valid, test]).sample(frac=1, random_state=seed)
        learn.calibrate_intervals(df[: len(valid)])
        df = df[len(valid) :][:1000]
        for coverage in COVERAGES:
            pred, y = learn.predict_df(df, coverage=coverage), df[target]
            if name in CLASS_TABLES:
                rates.append(np.mean(list(map(list.__contains__, pred[f"{target}_set"], y))))
            else:
                rates.append(y.between(pred[f"{target}_lower"], pred[f"{target}_upper"]).mean())
    measure = "set " * (name in CLASS_TABLES) + "coverage over 10 calibration sets, %"
    return name, "mlp", measure, *100 * np.reshape(rates, (-1, len(COVERAGES))).mean(0)


def measure_times(name, test, output_directory):
    for path in sorted(output_directory.glob(f"{name}_*.safetensors")):
        learn = load_learner(path)
        learn.calibrate_intervals(test[:1000])
        for rows, rounds in (test[:1], 100), (test, 30):
            calls = partial(learn.predict_df, rows), partial(learn.predict_df, rows, coverage=0.9)
            plain, conformal = time_calls(*calls, rounds=rounds, clock=time.process_time)
            yield {"model": path.stem, "rows": len(rows), "plain, ms": 1000 * plain, "ratio": conformal / plain}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "data_directory", "insurance_csv", "output_directory":
        parser.add_argument(name, type=Path)
    parser.add_argument("--archs", nargs="+", default=["mlp", "pack"])
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    tables = {
        name: read_table(name, args.data_directory, args.insurance_csv) for name in REGRESSION_TABLES + CLASS_TABLES
    }
    rows = [row for name in REGRESSION_TABLES for row in measure_intervals(name, tables[name], args)]
    rows += [row for name in CLASS_TABLES for row in measure_sets(name, tables[name], args)]
    rows += [measure_repeated_coverage(name, parts, args.output_directory) for name, parts in tables.items()]
    results = pd.DataFrame(rows, columns=["table", "model", "measure", *(f"{c:.0%}" for c in COVERAGES)])
    print_table(results.sort_values(["measure", "model"], kind="stable").to_dict("records"))
    print_table(results.groupby(["measure", "model"]).mean(numeric_only=True).reset_index().to_dict("records"))
    names = "king_county", "dry_bean"
    print_table([row for name in names for row in measure_times(name, tables[name][2], args.output_directory)])


if __name__ == "__main__":
    main()
