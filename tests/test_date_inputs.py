"""Forecasts across calendar boundaries, and two-digit years."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_learner, make_loaders

import fasttab.all as ft


@pytest.mark.parametrize("start", ["2022-12-01", "2022-11-01", "2022-01-01", "2021-01-01"])
def test_forecast_does_not_drop_at_the_new_year(start):
    df = pd.DataFrame({"day": pd.date_range(start, "2022-12-31", periods=400).floor("D"), "y": np.linspace(0, 10, 400)})
    learn = make_learner(make_loaders(df, valid_pct=0), 15)
    assert learn.predict_df({"day": ["2023-01-01", "2023-01-02"]}).y.tolist() == pytest.approx([10, 10], abs=1)


@pytest.mark.parametrize(
    ("first_year", "text", "expected"),
    [
        (1950, "13/01/45", "1945-01-13"),
        (1950, "13-Jan-45 10:30", "1945-01-13 10:30"),
        (2020, "Jan 13, 45", "2045-01-13"),
        (2020, "13/01/87", "1987-01-13"),
    ],
)
def test_two_digit_year_is_in_the_century_around_the_training_dates(first_year, text, expected):
    df = pd.DataFrame({"day": pd.date_range(str(first_year), periods=100, freq="30D"), "y": np.arange(100) / 2})
    make_learner(make_loaders(df)).export("model.safetensors")
    expand_dates = ft.load_learner("model.safetensors").encoder.procs.expand_dates
    table = ft.TabularPandas(pd.DataFrame({"day": [text]}), cont_names="day", do_setup=False)
    expand_dates.transform(table)
    assert table.items.day_Elapsed.item() == pd.Timestamp(expected).timestamp()


def test_training_year_of_either_century_is_rejected():
    with pytest.raises(ValueError, match=r"'born'.*'13 May 55'.*year is ambiguous"):
        make_loaders(pd.DataFrame({"born": ["13 May 55", "14 May 91"] * 10, "y": np.arange(20) / 2}))
