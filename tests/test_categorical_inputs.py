"""Unknown levels, embeddings, and the warning about new rows that differ from the training rows."""

import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from fastai.callback.preds import MCDropoutCallback
from helpers import make_learner, make_loaders, make_table

from fasttab.archs.registry import BUILT_IN


def collect_warnings(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return [str(w.message) for w in caught if w.category is UserWarning]


@pytest.mark.parametrize("arch", list(BUILT_IN))
@pytest.mark.parametrize("level_count", [2, 20])
def test_unknown_level_predicts_like_the_dominant_level(arch, level_count):
    levels = ["usual"] * 4000 + [f"rare{i}" for i in range(1, level_count)]
    df = pd.DataFrame({"g": levels, "y": np.arange(len(levels)) % 7 / 2})
    learn = make_learner(make_loaders(df, valid_pct=0), arch=arch)
    usual, unknown, missing, rare = learn.predict_df({"g": ["usual", "new", None, "rare1"]}).y
    assert unknown == missing == pytest.approx(usual, abs=abs(rare - usual) / 20) and rare != usual


@pytest.mark.parametrize("is_further_training", [False, True])
def test_frequent_missing_level_is_learned(is_further_training):
    df = make_table()
    changed = df.assign(g=df.g.where(df.g != "cow"))
    learn = make_learner(make_loaders(df if is_further_training else changed))
    learn.dls = learn.dls.with_rows(changed)
    learn.fit_one_cycle(8, 2e-2)
    assert learn.predict_df({"g": None, "x": 0, "z": 0}).y.item() == pytest.approx(10, abs=1)


@pytest.mark.parametrize("arch", ["pack", "realmlp", "tabm", "ft_transformer"])
def test_embeds_has_one_table_for_each_column(arch):
    df = make_table().assign(shop=[f"s{i % 30}" for i in range(400)], size=list("SL") * 200)
    assert [len(e.weight) for e in make_learner(make_loaders(df), arch=arch).model.embeds] == [4, 31, 3]


def test_assigned_embedding_applies_to_every_pack_member():
    learn = make_learner(make_loaders(make_table().assign(shop=[f"s{i % 30}" for i in range(400)])), arch="pack")
    learn.model.embeds[1].weight = torch.ones(31, 8)
    assert np.ptp(learn.predict_df({"g": ["ant"] * 2, "x": [0] * 2, "z": [0] * 2, "shop": ["s1", "s2"]}).y) < 1e-6


def test_monte_carlo_dropout_varies_pack_predictions_only_while_enabled():
    learn = make_learner(arch="pack")
    expected = learn.get_preds()[0]
    assert not torch.equal(learn.get_preds(cbs=[MCDropoutCallback()])[0], expected)
    assert torch.equal(learn.get_preds()[0], expected)


def test_onnx_matches_spellings_and_outliers_as_predict_df_does():
    levels = ["north", "SOUTH", "Émile", "US", "us", "new york"]
    df = make_table(300).assign(g=levels * 50).drop(columns="z")
    with pytest.warns(UserWarning, match="distinct levels"):
        learn = make_learner(make_loaders(df), 1)
    session = onnxruntime.InferenceSession(learn.export_onnx())
    spellings = [" North ", "south", "ÉMILE", "émile", "US ", "us", "Us", "NEW YORK", "newyork", "", " "]
    for texts in spellings, [""], ["north"], []:
        feed = {"g": np.array(texts, object), "x": np.resize([0.0, 6, -1e9, 40], len(texts))}
        expected = learn.predict_df(pd.DataFrame(feed)).y.tolist()
        assert session.run(["y"], feed)[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_one_warning_names_every_affected_column():
    df = make_table().assign(day=pd.date_range("2024", periods=400), size=list("SL") * 200)
    learn = make_learner(make_loaders(df))
    rows = df.assign(g=["ant", "emu", "emu", "fox"] * 100, x=np.nan, day=pd.Timestamp("1900"), size="")
    for function in learn.predict_df, learn.dls.test_dl, learn.dls.with_rows:
        (message,) = collect_warnings(function, rows)
        assert all(name in message for name in ("'g'", "'emu'", "'x'", "'day'", "'size'")) and "'z'" not in message


def test_rows_like_the_training_rows_give_no_warning():
    df = make_table(1000).assign(
        user=[f"u{i // 2 if i < 200 else i}" for i in range(1000)],
        sparse=lambda d: d.x.where(d.index % 300 == 0),
        tag=lambda d: d.g.where(d.index % 300 == 0),
        z=lambda d: d.z.mask(d.index % 40 == 0, -999_999),
    )
    learn = make_learner(make_loaders(df, cat_names=["g", "user", "tag"]))
    assert not collect_warnings(learn.predict_df, df[950:])
    assert not collect_warnings(learn.predict_df, df[960:961].assign(g="new", x=None))


@pytest.mark.parametrize("empty_value", [None, np.nan, pd.NaT], ids=str)
def test_column_without_training_values_is_ignored(empty_value):
    learn = make_learner(make_loaders(make_table().assign(note=empty_value)))
    rows = make_table(1).iloc[[0] * 4].assign(note=[None, "call back", 3.5, "2024-01-01"])
    assert np.ptp(learn.predict_df(rows).y) < 1e-6
