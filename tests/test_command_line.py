"""The commands give the results of the Python API, and one line for bad input."""

import runpy
import sys
from functools import partialmethod
from pathlib import Path

import pandas as pd
import pytest
from helpers import make_learner, make_table
from pandas.testing import assert_frame_equal

from fasttab.all import TabularLearner, load_learner
from fasttab.workflows.command_line import main

FIT = "fit rows.csv --target label --exclude y id --arch mlp --output model.safetensors"


@pytest.fixture(autouse=True)
def write_files(isolate_test):
    df = make_table(200).assign(id=[f"{i:04}" for i in range(200)])
    df.to_csv("rows.csv", index=False, sep=";", decimal=",")
    df.to_parquet("rows.parquet")
    return df


@pytest.mark.parametrize("source", ["rows.csv", "rows.parquet"])
def test_fit_predict_and_describe(source, write_files, capsys):
    assert main(f"{FIT} --epochs 10".replace("rows.csv", source).split()) == 0
    assert main(f"predict model.safetensors {source} --output out.csv --keep id".split()) == 0
    model, df = load_learner("model.safetensors"), write_files
    assert capsys.readouterr().out == f"{model}\n" and sorted(model.get_schema().index) == ["g", "x", "z"]
    actual = pd.read_csv("out.csv", dtype={"id": str})
    assert_frame_equal(actual, df[["id"]].join(model.predict_df(df)), check_dtype=False, atol=1e-5)
    assert (actual.label == df.label).mean() > 0.8
    for options, heading in ([], "category_count"), (["--drift", source], "drifted"):
        assert main(["describe", "model.safetensors", *options]) == 0 and heading in capsys.readouterr().out


def test_ensemble_option_stores_an_ensemble(monkeypatch):
    fit_ensemble = partialmethod(TabularLearner.fit_ensemble, members=[("mlp", {"layers": [8]})], cv=2)
    monkeypatch.setattr(TabularLearner, "fit_ensemble", fit_ensemble)
    assert main(f"{FIT} --ensemble --metric auc --seconds 60 --checkpoint progress".split()) == 0
    assert all(part in repr(load_learner("model.safetensors")) for part in ("Ensemble", "2 x mlp", "auc"))


def test_options_reach_the_fit_and_the_prediction(write_files):
    assert main(f"{FIT} --epochs 2 --metric f1 --group g --seconds 60 --checkpoint progress".split()) == 0
    model = load_learner("model.safetensors")
    assert "f1" in repr(model) and model.encoder.group_name == "g"
    assert main("predict model.safetensors rows.csv --output out.parquet --coverage 0.8".split()) == 0
    expected = model.predict_df(write_files, coverage=0.8).label_set
    assert list(map(list, pd.read_parquet("out.parquet").label_set)) == list(expected)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (FIT.replace("label", "lable"), "Did you mean 'label'"),
        (FIT.replace("rows.csv", "absent.csv"), "no file 'absent.csv'"),
        (FIT.replace("model.safetensors", "rows.csv"), "an input"),
        (FIT.replace("mlp", "nope"), "'nope'"),
        (f"{FIT} --seconds -1", "seconds"),
        (f"{FIT} --encoding nope", "nope"),
        ("fit rows.csv --output model.pkl", "--target"),
        ("predict rows.csv rows.csv --output out.csv", "rows.csv"),
        ("predict stored.safetensors rows.csv --output out.xlsx", "suffix"),
        ("predict stored.safetensors rows.csv --output out.csv --keep key", "no column 'key'"),
    ],
    ids=range(10),
)
def test_bad_input_prints_one_line(command, message, capsys, monkeypatch):
    make_learner().export("stored.safetensors")
    monkeypatch.setattr(sys, "argv", ["fasttab", *command.split()])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module("fasttab", run_name="__main__")
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_info.value.code in (1, 2) and message in line and not Path("out.csv").exists()
