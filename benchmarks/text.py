"""Time text encoding against skrub's `StringEncoder`, its growth with the row count, and a one-row prediction.

python benchmarks/text.py  # needs: pip install skrub
"""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import torch
from common import make_table, print_table, time_calls
from skrub import StringEncoder

from fasttab.all import TabularDataLoaders, tabular_learner

CLOCK = time.process_time


def make_texts(row_count, word_count):
    """Texts of `word_count` words from a Zipf distribution over 20,000, and a target that depends on each word."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(map(chr, rng.integers(97, 123, rng.integers(3, 10)))) for _ in range(20_000)], object)
    indices = rng.zipf(1.2, (row_count, word_count)) % len(words)
    return pd.DataFrame({"text": list(map(" ".join, words[indices])), "y": rng.normal(size=len(words))[indices].sum(1)})


def encode_frame(df):
    return TabularDataLoaders.from_df(df, cont_names=[], text_names="text", y_names="y", valid_pct=0)


def compare_with_skrub(row_count, word_count):
    df, encoder = make_texts(row_count, word_count), StringEncoder(random_state=0)
    fits = partial(encoder.fit_transform, df.text), partial(encode_frame, df)
    fit_seconds = time_calls(*fits, rounds=1, warm_up=False, clock=CLOCK)
    transforms = partial(encoder.transform, df.text), partial(encode_frame(df).test_dl, df)
    transform_seconds = time_calls(*transforms, rounds=1, warm_up=False, clock=CLOCK)
    return {
        "Rows": row_count,
        "Words in each": word_count,
        "skrub fit, s": fit_seconds[0],
        "`from_df`, s": fit_seconds[1],
        "Fit ratio": fit_seconds[0] / fit_seconds[1],
        "Transform ratio": transform_seconds[0] / transform_seconds[1],
    }


def measure_growth(row_count):
    df = make_texts(row_count, 12)
    (seconds,) = time_calls(partial(encode_frame, df), rounds=1, warm_up=False, clock=CLOCK)
    return {"Rows": row_count, "Seconds": seconds, "ns per character": 1e9 * seconds / df.text.str.len().sum()}


def measure_one_row():
    df = make_table(5000).drop(columns="label").assign(text=make_texts(5000, 40).text)
    frames = df.drop(columns="text"), df
    learners = [tabular_learner(TabularDataLoaders.from_df(frame, y_names="y", device="cpu")) for frame in frames]
    seconds = time_calls(*(partial(learn.predict_df, df.iloc[0].to_dict()) for learn in learners), rounds=200)
    return {"One row, ms": 1e3 * seconds[0], "With 40 words": 1e3 * seconds[1], "Ratio": seconds[1] / seconds[0]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore")
    print_table([compare_with_skrub(*shape) for shape in [(2000, 40), (20_000, 3), (20_000, 40)]])
    print_table([measure_growth(row_count) for row_count in (10_000, 100_000, 1_000_000)])
    print_table([measure_one_row()])
