"""Loaders, splits and procs: the encoder is fitted on training rows only, and arguments are never modified."""

import copy
import os
import pickle
import subprocess
import sys
import tracemalloc

import fastai.tabular.all as stock
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CROSS_DEVICE_TOLERANCE, make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

from fasttab.all import (
    Categorify,
    FillMissing,
    FillStrategy,
    Normalize,
    RandomSplitter,
    TabularDataLoaders,
    TabularPandas,
    TabularProc,
    load_learner,
)
from fasttab.utils.limits import LIMITS

PROCS = [Categorify, FillMissing, Normalize]
SAMPLE_ROWS = pd.DataFrame({"g": ["bee", "cow"], "x": 0.0, "z": 0.0})


def replace_value(df, row, column, value):
    df = df.copy()
    df.loc[row, column] = value
    return df


def test_table_equals_the_stock_table():
    df = replace_value(make_table(), 3, "x", np.nan)
    splits = RandomSplitter(seed=1)(df)
    fasttab_table = TabularPandas(df, PROCS, ["g"], ["x", "z"], "label", splits=splits)
    stock_table = stock.TabularPandas(
        df, [stock.Categorify, stock.FillMissing, stock.Normalize], ["g"], ["x", "z"], "label", splits=splits
    )
    for split in ("train", "valid"):
        assert_frame_equal(
            getattr(fasttab_table, split).all_cols, getattr(stock_table, split).all_cols, check_dtype=False, atol=1e-5
        )
    assert (
        fasttab_table.classes == stock_table.classes
        and fasttab_table.vocab == stock_table.vocab
        and fasttab_table.c == stock_table.c
    )
    assert fasttab_table.na_dict == pytest.approx(stock_table.na_dict) and fasttab_table.stds == pytest.approx(
        stock_table.stds, abs=1e-5
    )
    for actual, expected in zip(
        fasttab_table.dataloaders().valid.one_batch(), stock_table.dataloaders(bs=80).valid.one_batch()
    ):
        assert_close(actual, expected, check_dtype=False, check_device=False)
    assert_frame_equal(pickle.loads(pickle.dumps(fasttab_table)).xs, fasttab_table.xs)


def test_importing_changes_nothing_in_fastai():
    script = """
import fastai.tabular.all as f
classes = [f.Learner, f.TabularLearner, f.TabularPandas, f.Tabular, f.Categorify, f.FillMissing, f.Normalize,
           f.Recorder, f.TabularDataLoaders, f.TabDataLoader, f.Optimizer, f.Callback]
def get_state():
    return [dict(vars(c)) for c in classes], list(f.defaults.callbacks), len(f.Normalize.encodes.methods)
before = get_state()
import fasttab.all as ft
assert get_state() == before
assert {n for n in vars(f) if n[0] != "_"} <= set(vars(ft))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("rows", "bs"), [(1000, 50), (1000, 64), (161, 32), (40, 64), (1, 64)])
def test_an_epoch_visits_each_row_once(rows, bs):
    dl = make_loaders(make_table(rows).assign(y=np.arange(rows, dtype=float)), bs=bs, valid_pct=0).train
    batches = [y.flatten() for *_, y in dl]
    assert len(batches) == len(dl) and max(map(len, batches)) <= bs
    assert sorted(torch.cat(batches).tolist()) == list(range(rows))


@pytest.mark.parametrize(
    "options", [{"bs": 640}, {"bs": 319}, {"bs": 319, "shuffle": False}, {"bs": 640, "drop_last": True}]
)
def test_training_with_incomplete_batches(options):
    learn = make_learner(make_loaders(**options))
    before = learn.validate()[0]
    learn.fit(10, 1e-2)
    assert learn.validate()[0] < before


@pytest.mark.parametrize(
    "split",
    [
        {"valid_idx": list(range(-80, 0))},
        {"valid_idx": np.arange(400) >= 320},
        {"valid_idx": pd.Series(np.arange(400) >= 320, dtype="boolean")},
        {"valid_idx": pd.RangeIndex(320, 400)},
        {"splits": (np.arange(320), torch.arange(320, 400))},
        {"splits": stock.EndSplitter(0.2)},
    ],
    ids=range(6),
)
def test_split_arguments_select_the_specified_rows(split):
    dls = make_loaders(**split)
    assert list(dls.train.items.index) == list(range(320)) and list(dls.valid.items.index) == list(range(320, 400))


def test_valid_pct_seed_and_additional_splits():
    assert len(make_loaders(valid_pct=0.5).valid_ds) == 200
    assert [len(dl.dataset) for dl in make_loaders(splits=(range(100), range(100, 150), range(150, 400)))] == [
        100,
        50,
        250,
    ]
    first, same, other = (list(make_loaders(valid_pct=0.2, seed=seed).valid.items.index) for seed in (1, 1, 2))
    assert first == same != other
    with pytest.warns(UserWarning, match="10 validation rows"):
        make_loaders(splits=(range(100), range(90, 150)))


def test_no_validation_rows():
    learn = make_learner(make_loaders(valid_pct=0), 8)
    assert len(learn.dls.train_ds) == 400
    assert learn.predict_df(SAMPLE_ROWS).y.tolist() == pytest.approx([5, 10], abs=1)


def test_encoder_fit_excludes_validation_rows():
    df = make_table()
    changed = df.assign(
        g=df.g.where(df.index < 320, "new"), x=df.x.where(df.index < 320), y=df.y + 99 * (df.index >= 320)
    )
    assert make_loaders(changed).encoder.get_state() == make_loaders(df).encoder.get_state()


def test_unknown_levels_have_a_zero_embedding():
    learn = make_learner(epochs=3)
    assert not learn.model.embeds[0].weight[0].any()
    assert learn.predict_df({"g": ["new", "other", None], "x": [0] * 3, "z": [0] * 3}).y.nunique() == 1
    with pytest.warns(UserWarning, match="No value of 'g'"):
        learn.predict_df(make_table().assign(g="new"))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda df: df.assign(z=1234.56),
        lambda df: df.assign(z=np.nan),
        lambda df: df.assign(z=None),
        lambda df: replace_value(df.assign(z=0.0), 399, "z", 1.0),
        lambda df: replace_value(df, 3, "x", np.inf),
        lambda df: replace_value(df, 3, "x", 1e300),
        lambda df: replace_value(df, [3, 5, 8, 13], "x", -999999),
        lambda df: replace_value(df, 399, "x", np.nan),
        lambda df: replace_value(df, 3, "y", np.nan),
        lambda df: replace_value(df, 3, "y", -np.inf),
        lambda df: df.assign(x=df.x + 1.7e12),
        lambda df: df.assign(x=df.x * 1e-30),
        lambda df: df.assign(x=df.x.mask(df.index % 9 == 0, -999999)),
    ],
    ids=range(13),
)
def test_training_tolerates_missing_and_extreme_values(corrupt):
    assert make_learner(make_loaders(corrupt(make_table())), 8).recorder.values[-1][-1] < 0.7  # Without `x` it is 1


def test_outliers_give_bounded_predictions():
    pred = (
        make_learner(epochs=8)
        .predict_df(pd.concat([SAMPLE_ROWS.assign(z=z) for z in (1e6, -999, np.inf, None, 1e308)]))
        .y
    )
    assert pred.between(-3, 13).all()


def test_a_long_tail_is_not_clipped():
    x = np.random.default_rng(0).lognormal(size=5000)
    to = TabularPandas(pd.DataFrame({"x": x, "rare": x * (x > 6)}), Normalize, cont_names=["x", "rare"])
    assert to.stds == pytest.approx({"x": x.std(), "rare": (x * (x > 6)).std()})


def test_a_distant_cluster_is_not_clipped():
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(1, 100, 390), rng.uniform(1000, 5000, 10))
    assert TabularPandas(pd.DataFrame({"x": x}), Normalize, cont_names="x").xs.x.nunique() == 400


def test_text_in_a_numeric_column_is_reported():
    with pytest.warns(UserWarning, match="'x'.*'1.2.3'"):
        make_loaders(replace_value(make_table().astype({"x": object}), 3, "x", "1.2.3"))


def test_a_proc_may_not_move_rows_between_splits():
    class Filter(TabularProc):
        def encodes(self, to):
            to.items = to.items[to.items.x.abs() < 2]

    with pytest.raises(ValueError, match="dropped or reordered"):
        make_loaders(procs=[*PROCS, Filter])


def test_batch_transforms_apply_to_predictions():
    class Negate(stock.ItemTransform):
        def encodes(self, batch):
            return batch[0], -batch[1], *batch[2:]

    learn = make_learner(make_loaders(after_batch=[Negate()]), 2, seed=np.int64(1))
    learn.export("model.pkl")
    for model in (learn, load_learner("model.pkl")):
        assert model.predict_df(make_table()[320:]).y.tolist() == pytest.approx(
            learn.get_preds()[0][:, 0].tolist(), abs=1e-5
        )


def test_with_rows_reports_drift_and_missing_targets():
    learn = make_learner(make_loaders(y=["y", "label"]), target_range="auto")
    df = make_table()
    with pytest.warns(UserWarning, match=r"\['x'\] lie far outside"):
        learn.dls.with_rows(df.assign(x=df.x + 10))
    with pytest.warns(UserWarning, match=r"no column \['label'\]"):
        learn.dls = learn.dls.with_rows(df.drop(columns="label").assign(y=df.y + 100))
    with pytest.raises(ValueError, match="training values run from 9"):
        learn.fit(1)


def test_batches_and_buffers_have_portable_dtypes():
    learn = make_learner(
        make_loaders(make_table().assign(y=np.int8(3) * (np.arange(400) % 5).astype("int8"))), 1, target_range="auto"
    )
    tensors = [*learn.dls.one_batch(), *learn.model.buffers(), *learn.loss_func.buffers()]
    assert not {t.dtype for t in tensors} & {torch.int8, torch.float64}
    assert [t.dtype for t in make_loaders(y="label").one_batch()] == [torch.int64, torch.float32, torch.int64]


def test_arguments_are_not_modified():
    df = replace_value(make_table(), 3, "x", np.nan)
    procs = [Categorify(), FillMissing(FillStrategy.mode), stock.Normalize()]
    cats = ["g"]
    conts = ["z", "x"]
    config = {"y_range": (-9, 19)}
    originals = copy.deepcopy((df, cats, conts, config))
    dls = make_loaders(df, procs=procs, cat_names=cats, cont_names=conts)
    learn = make_learner(dls, 1, config=config)
    before = learn.predict_df(SAMPLE_ROWS)
    make_loaders(df.assign(x=df.x + 100), procs=procs, cat_names=cats, cont_names=conts).train.items["x"] = 0
    learn.predict_df(df)
    assert len(dls.test_dl(df).items) == len(df)
    dls.with_rows(df)
    assert_frame_equal(learn.predict_df(SAMPLE_ROWS), before)
    assert_frame_equal(df, originals[0])
    assert (cats, conts, config) == originals[1:] and not hasattr(procs[0], "levels")


def test_no_run_depends_on_hash_order():
    script = """
from helpers import *
df = make_table().assign(**{name: list("ab") * 200 for name in ("p", "q", "r")})
print(make_learner(make_loaders(df, y=["y", "label"]), 1).predict_df(df[:2]).to_csv())
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    runs = {
        subprocess.check_output([sys.executable, "-c", script], env={**environment, "PYTHONHASHSEED": s}) for s in "12"
    }
    assert len(runs) == 1


@pytest.mark.parametrize(
    "name", ["c", "loss_func", "n_inp", "items", "device", "x_na", "", 0, 1.5, ("a", "b"), "<b>é"], ids=repr
)
def test_any_column_name(name):
    df = replace_value(make_table(), 3, "x", np.nan)
    renamed = df.set_axis(pd.Index([name, *df.columns[1:]], tupleize_cols=False), axis=1)
    learn = make_learner(make_loaders(renamed), 1)
    learn.export("model.safetensors")
    assert_frame_equal(
        load_learner("model.safetensors").predict_df(renamed),
        make_learner(make_loaders(df), 1).predict_df(df),
        **CROSS_DEVICE_TOLERANCE,
    )


def test_integer_names_and_any_index():
    df = replace_value(make_table(), 3, "x", np.nan).drop(columns="label")
    renamed = df.set_axis(range(4), axis=1).set_axis(pd.MultiIndex.from_arrays([[1, 1] * 200, list("ab") * 200]))
    pred = make_learner(make_loaders(renamed, y=3), 1).predict_df(renamed)
    assert pred.index.equals(renamed.index)
    assert pred[3].tolist() == make_learner(make_loaders(df), 1).predict_df(df).y.tolist()


def test_ids_and_free_text_are_excluded_with_one_warning():
    df = make_table().assign(
        CustomerId=np.arange(400) * 7 + 1000, note=[f"note {i}" for i in range(400)], income=np.arange(400) * 13
    )
    with pytest.warns(UserWarning, match="CustomerId.*note") as caught:
        dls = make_loaders(df)
    assert len(caught) == 1 and dls.x_names == ["g", "x", "z", "income"]
    assert len(make_loaders(df, cat_names=["note"], cont_names=[]).classes["note"]) == 321


def test_sampling_weights_balance_training_only():
    df = make_table(4000).assign(label=np.where(np.arange(4000) % 20 == 0, "rare", "usual"))
    wgts = 1 / df.label.map(df.label.value_counts()).to_numpy()
    for weights in (wgts, wgts[:3200]):
        dls = make_loaders(df, "label", wgts=weights)
        train, valid = (torch.cat([y for *_, y in dl]).float().mean().item() for dl in dls)
        assert train == pytest.approx(0.5, abs=0.04) and valid == pytest.approx(0.95)
    assert make_learner(dls).get_preds(0)[1].flatten().tolist() == (df.label[:3200] == "usual").tolist()


class Squares(TabularProc):
    def setups(self, to):
        self.maximum = to["x"].max()

    def encodes(self, to):
        to["square"] = (to["x"] / self.maximum) ** 2
        if "square" not in to.cont_names:
            to.cont_names.append("square")


class LogTarget(TabularProc):
    def encodes(self, to: TabularPandas):
        to.transform(to.y_names, np.log, all_col=False)

    def decodes(self, to: TabularPandas):
        to.transform(to.y_names, np.exp, all_col=False)


def test_custom_procs_run_in_training_and_prediction():
    df = make_table().assign(y=lambda d: np.exp(d.x**2 / 4))
    learn = make_learner(make_loaders(df, procs=[*PROCS, Squares, LogTarget]), 10)
    assert learn.dls.cont_names == ["x", "z", "square"] and learn.dls.maximum == df.x[:320].max()
    pred = learn.predict_df(df.drop(columns="y"))
    assert (pred.y - df.y).abs().median() < 0.1
    learn.export("model.pkl")
    assert_frame_equal(load_learner("model.pkl").predict_df(df), pred, **CROSS_DEVICE_TOLERANCE)
    with pytest.raises(ValueError, match="Squares, LogTarget"):
        learn.export("model.safetensors")


def test_batches_reflect_changes_to_items():
    dls = make_loaders()
    dls.valid.items["x"] = 7.0
    assert (dls.valid.one_batch()[1][:, 0] == 7).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cont_names": ["x", "zz"]}, "no column 'zz'"),
        ({"y": "why"}, "no column 'why'"),
        ({"cont_names": ["x", "y"]}, "'y' is in cont_names and y_names"),
        ({"cont_names": ["g"]}, "'g' must be numeric"),
        ({"valid_idx": [400]}, "valid_idx contains 400"),
        ({"valid_pct": 20}, "valid_pct is 20"),
        ({"valid_pct": 0.1, "valid_idx": [1]}, "only one of"),
        ({"valid_idx": range(400)}, "no rows to train"),
        ({"batchsize": 3}, "'batchsize'"),
        ({"bs": 0}, "bs is 0"),
        ({"wgts": [1, 2]}, "wgts"),
        ({"weight_name": "x"}, "weights in 'x'"),
        ({"df": make_table()[["g", "x", "x", "y"]]}, "more than one column named 'x'"),
        ({"df": make_table().assign(y=np.nan)}, "'y' has no value"),
        ({"df": make_table().assign(y=lambda d: d.y + 1.7e9)}, "float32"),
        ({"df": replace_value(make_table(), 3, "x", np.nan), "procs": [Categorify]}, "'x' contains NaN.*FillMissing"),
    ],
    ids=range(16),
)
def test_errors_state_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        make_loaders(**options)


@pytest.mark.parametrize("unit", ["columns", "levels", "classes"])
def test_size_limits_are_enforced(unit, monkeypatch):
    monkeypatch.setitem(LIMITS, unit, 1)
    with pytest.raises(ValueError, match=f"{unit}; the limit is 1"):
        make_loaders(y="label")


def test_memory_stays_within_twice_the_encoded_table():
    rng = np.random.default_rng(0)
    df = pd.DataFrame(rng.normal(size=(200_000, 13))).add_prefix("x")
    df = df.assign(**{f"c{i}": rng.choice(list("abcde"), len(df)) for i in range(4)})
    tracemalloc.start()
    dls = TabularDataLoaders.from_df(df, y_names="x0")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * sum(t.nbytes for dl in dls for t in dl.dataset.tensors())
