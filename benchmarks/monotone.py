"""Test error under monotonic constraints, against LightGBM with the same constraints.

python benchmarks/monotone.py DATA_DIRECTORY OUTPUT_DIRECTORY [--archs mlp pack] [--tables NAME ...]

DATA_DIRECTORY has a Parquet file for each table and an index.json. Results are cached in OUTPUT_DIRECTORY.
"""

import argparse
import json
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from common import print_table
from sklearn.metrics import log_loss, root_mean_squared_error

from fasttab.all import TabularDataLoaders, tabular_learner

MAX_ROWS = 6000  # Training and validation rows
# For each table, the columns that increase the target or its second class, and those that decrease it
CONSTRAINTS = {
    "heloc": (
        "ExternalRiskEstimate MSinceOldestTradeOpen MSinceMostRecentTradeOpen AverageMInFile NumSatisfactoryTrades "
        "PercentTradesNeverDelq",
        "NumTrades60Ever2DerogPubRec NumTrades90Ever2DerogPubRec NumTradesOpeninLast12M NumInqLast6M "
        "NumInqLast6Mexcl7days NetFractionRevolvingBurden NetFractionInstallBurden NumBank2NatlTradesWHighUtilization",
    ),
    "concrete": ("cement blast_furnace_slag fly_ash age", "water"),
    "king_county": ("sqft_living grade view condition bathrooms", ""),
    "adult": ("education_num capital_gain hours_per_week", ""),
    "credit_data": ("Seniority Income Assets", "Expenses Debt Amount"),
    "california_housing": ("median_income", ""),
    "diamonds": ("carat x y z", ""),
    "telco_churn": ("MonthlyCharges", "tenure"),
}


def predict_lightgbm(train, valid, test, spec, monotone):
    names, target = spec["cat"] + spec["cont"], spec["target"][0]
    is_binary = spec["task"] == "binary"
    model = (lightgbm.LGBMClassifier if is_binary else lightgbm.LGBMRegressor)(
        n_estimators=3000,
        learning_rate=0.03,
        subsample=0.8,
        subsample_freq=1,
        colsample_bytree=0.8,
        monotone_constraints=[monotone.get(name, 0) for name in names],
        monotone_constraints_method="advanced",
        n_jobs=1,
        verbose=-1,
    )
    stopping = lightgbm.early_stopping(50, verbose=False)
    model.fit(train[names], train[target], eval_set=[(valid[names], valid[target])], callbacks=[stopping])
    return model.predict_proba(test[names])[:, 1] if is_binary else model.predict(test[names])


def predict_fasttab(train, valid, test, spec, monotone, arch):
    df = pd.concat([train, valid], ignore_index=True)
    columns = {"cat_names": spec["cat"], "cont_names": spec["cont"], "y_names": spec["target"]}
    dls = TabularDataLoaders.from_df(df, valid_idx=list(range(len(train), len(df))), **columns)
    learn = tabular_learner(dls, arch=arch, monotone=monotone, seed=0)
    with learn.no_bar(), learn.no_logging():
        learn.fit_auto()
    return learn.predict_df(test).iloc[:, -1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--archs", nargs="+", default=["mlp", "pack"])
    parser.add_argument("--tables", nargs="+", default=list(CONSTRAINTS))
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    specs = json.loads((args.data_directory / "index.json").read_text())
    rows = []
    for table in args.tables:
        spec = specs[table]
        df = pd.read_parquet(args.data_directory / spec["file"]).sample(frac=1, random_state=0)
        df = df.astype(dict.fromkeys(spec["cat"], "category"))
        row_count = min(MAX_ROWS, int(0.75 * len(df)))
        parts = df[: int(0.8 * row_count)], df[int(0.8 * row_count) : row_count], df[row_count:][:10_000]
        monotone = {name: sign for sign, names in zip((1, -1), CONSTRAINTS[table]) for name in names.split()}
        metric = log_loss if spec["task"] == "binary" else root_mean_squared_error
        errors = {}
        for model in ["lightgbm", *args.archs]:
            if not (path := args.output_directory / f"{table}_{model}.npy").exists():
                arguments = (*parts, spec, monotone)
                np.save(
                    path, predict_lightgbm(*arguments) if model == "lightgbm" else predict_fasttab(*arguments, model)
                )
            errors[model] = metric(parts[2][spec["target"][0]], np.load(path))
        ratios = {f"{arch} / LightGBM": f"{errors[arch] / errors['lightgbm']:.3f}" for arch in args.archs}
        rows.append({"table": table, "constraints": len(monotone), "LightGBM error": errors["lightgbm"], **ratios})
    print_table(rows)


if __name__ == "__main__":
    main()
