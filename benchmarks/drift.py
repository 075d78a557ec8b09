"""Measure how often `check_drift` flags unchanged columns, and changed ones. No model is trained.

    python benchmarks/drift.py DATA_DIRECTORY

Each table in the directory's subdirectories is shuffled and split 80/20, with at most 20,000 rows.
"""

import json
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from common import print_table

from fasttab.all import TabularDataLoaders, tabular_learner

BATCH_SIZES = 20, 100, 4000


def iter_tables(directory):
    for index_path in sorted(directory.glob("*/index.json")):
        for name, spec in json.loads(index_path.read_text()).items():
            path = index_path.with_name(spec.get("file", f"{name}.parquet"))
            df = (pd.read_csv if path.suffix == ".csv" else pd.read_parquet)(path)
            yield (
                name,
                df.drop(columns="is_test", errors="ignore").sample(min(len(df), 20_000), random_state=0),
                spec["target"],
            )


def swap_columns(df, names):
    """Swap each pair of adjacent `names`. Return the frame and the swapped names."""
    pairs = list(zip(names[::2], names[1::2]))
    return df.rename(columns=dict(pairs + [(b, a) for a, b in pairs])), [name for pair in pairs for name in pair]


def list_changes(df, schema):
    """Return each kind of change, with its frame and the columns that it applies to."""
    numbers = [name for name in schema.index[schema.type == "number"] if df[name].dtype.kind in "iuf"]
    categories = list(schema.index[schema.type == "category"])
    return {
        "Unchanged": (df, list(schema.index)),
        "Adjacent columns swapped": swap_columns(df, [name for name in df if name in schema.index]),
        "Units multiplied by 1,000": (df.assign(**{name: df[name] * 1000.0 for name in numbers}), numbers),
        "Units divided by 2.2": (df.assign(**{name: df[name] / 2.2 for name in numbers}), numbers),
        "Categories renamed": (
            df.assign(**{name: df[name].astype(object).map("new {}".format, "ignore") for name in categories}),
            categories,
        ),
    }


def main(directory):
    warnings.filterwarnings("ignore")
    flags, tables = defaultdict(list), list(iter_tables(directory))
    for table, df, target in tables:
        train, test = df[: len(df) * 4 // 5], df[len(df) * 4 // 5 :]
        learn = tabular_learner(TabularDataLoaders.from_df(train, y_names=target, valid_pct=0, device="cpu"))
        for change, (rows, names) in list_changes(test, learn.get_schema()).items():
            for batch_size in BATCH_SIZES:
                drifted = learn.check_drift(rows[:batch_size]).drifted[names]
                flags[change, batch_size] += list(drifted)
                errors = drifted if change == "Unchanged" else ~drifted & (batch_size == BATCH_SIZES[-1])
                if errors.any():
                    print(f"{table}, {change.lower()}, {batch_size} rows: wrong for {list(drifted.index[errors])}")
    print(f"\n{len(tables)} tables")
    print_table(
        [
            {
                "Test rows": change,
                "Columns": len(flags[change, BATCH_SIZES[0]]),
                **{f"Flagged in up to {n:,} rows": f"{np.mean(flags[change, n]):.1%}" for n in BATCH_SIZES},
            }
            for change in dict.fromkeys(change for change, _ in flags)
        ]
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
