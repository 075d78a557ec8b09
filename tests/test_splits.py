"""Row selection by `RowSplitter`: reproducible splits, and group and time-order constraints in nested splits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from helpers import make_learner, make_loaders, make_table
from sklearn import model_selection

from fasttab.all import TabularDataLoaders
from fasttab.data import parquet
from fasttab.data.splits import RowSplitter


class RecordSplits(Callback):
    """Records the training and validation row indices of each fit."""

    def __init__(self):
        self.recorded_splits = []

    def before_fit(self):
        self.recorded_splits.append([dl.items.index.tolist() for dl in self.learn.dls])


def record_fold_splits(df, cv, arch="mlp", **kwargs):
    """The training and validation row indices that `fit_auto` uses in each fold."""
    callback = RecordSplits()
    learn = make_learner(make_loaders(df, cont_names=["x"], valid_pct=0.2), arch=arch)
    result = learn.cross_validate(cv, lambda fold: fold.fit_auto(1, cbs=callback), **kwargs)
    assert np.isfinite(result.scores.loss).all()
    return callback.recorded_splits


def permute_indices(row_count, seed):
    return torch.randperm(row_count, generator=torch.Generator().manual_seed(seed)).numpy()


def test_from_df_selects_prefix_of_seeded_permutation():
    dls = make_loaders(make_table(103), valid_pct=0.3, seed=7)
    assert dls.valid.items.index.tolist() == sorted(permute_indices(103, 7)[:30])
    assert dls.train.new(bs=8).row_splitter.seed == 7


def test_from_parquet_split_is_independent_of_chunk_boundaries(monkeypatch):
    monkeypatch.setattr(parquet, "_CHUNK_CELLS", 1)
    make_table(3000).assign(y=np.arange(3000.0)).to_parquet("rows.parquet")
    dls = TabularDataLoaders.from_parquet("rows.parquet", y_names="y", valid_pct=0.3, seed=7)
    expected = np.flatnonzero(np.random.default_rng([7, 0]).random(3000) < 0.3)
    assert dls.valid.one_batch()[2].flatten().tolist() == expected.tolist()


def test_fit_auto_selects_labelled_rows_with_learner_seed():
    df = make_table(100).assign(y=lambda d: d.y.mask(d.index % 2 == 1))
    callback = RecordSplits()
    make_learner(make_loaders(df, valid_pct=0, seed=1), seed=7).fit_auto(1, cbs=callback)
    [(train, valid)] = callback.recorded_splits
    assert valid == sorted(2 * permute_indices(50, 7)[:10]) and sorted(train + valid) == list(range(100))


@pytest.mark.parametrize(
    ("splitter_class", "is_grouped", "is_stratified"),
    [
        (model_selection.KFold, False, False),
        (model_selection.StratifiedKFold, False, True),
        (model_selection.GroupKFold, True, False),
        (model_selection.StratifiedGroupKFold, True, True),
    ],
)
def test_folds_match_scikit_learn(splitter_class, is_grouped, is_stratified):
    df = make_table(90)
    groups = np.arange(90) % 11 if is_grouped else None
    strata = (df.label == "high").to_numpy(int) if is_stratified else None
    options = {} if splitter_class is model_selection.GroupKFold else {"shuffle": True, "random_state": 7}
    expected = [test.tolist() for _, test in splitter_class(3, **options).split(df, strata, groups)]
    assert [fold.test_indices.tolist() for fold in RowSplitter(7, groups, strata).split_folds(3, df)] == expected


@pytest.mark.parametrize("valid_pct", [0.2, 0])
@pytest.mark.parametrize(("group_count", "expected_counts"), [(4, (1, 1)), (8, (3, 1)), (20, (8, 2))])
def test_nested_split_never_splits_a_group(group_count, expected_counts, valid_pct):
    groups = np.arange(120) % group_count
    splits = record_fold_splits(make_table(120), 2, groups=groups, valid_pct=valid_pct)
    assert len(splits) == 2
    for train, valid in splits:
        train_groups, valid_groups = set(groups[train]), set(groups[valid])
        assert (len(train_groups), len(valid_groups)) == expected_counts and not train_groups & valid_groups


@pytest.mark.parametrize(("arch", "valid_pct"), [("mlp", 0.2), ("pack", 0)])
def test_fold_with_one_group_trains_without_validation_rows(arch, valid_pct):
    splits = record_fold_splits(make_table(60), 2, arch, groups=np.arange(60) % 2, valid_pct=valid_pct)
    assert [(len(train), len(valid)) for train, valid in splits] == [(30, 0), (30, 0)]


@pytest.mark.parametrize("valid_pct", [0.2, 0])
def test_time_series_split_validates_on_latest_training_rows(valid_pct):
    splits = record_fold_splits(make_table(120), model_selection.TimeSeriesSplit(2), valid_pct=valid_pct)
    assert splits == [[list(range(32)), list(range(32, 40))], [list(range(64)), list(range(64, 80))]]


def test_unshuffled_kfold_does_not_imply_time_order():
    last_fold = RowSplitter(0).split_folds(model_selection.KFold(2), make_table(100))[-1]
    assert last_fold.train_indices.max() < last_fold.test_indices.min()
    assert last_fold.splitter.split_holdout(50, 0.2)[1].tolist() == sorted(permute_indices(50, 0)[:10])


def test_time_order_selects_latest_groups():
    splitter = RowSplitter(groups=np.array([0, 1, 2, 0, 1, 2]), order=np.array([0, 5, 1, 2, 3, 4]))
    assert splitter.split_holdout(6, 0.2)[1].tolist() == [1, 4]
    assert replace(splitter, groups=None).split_holdout(6, 0.4)[1].tolist() == [1, 5]


@pytest.mark.parametrize("groups", [None, np.arange(1000) // 10])
def test_max_valid_rows_limits_holdout_size(groups):
    assert len(RowSplitter(0, groups).split_holdout(1000, 0.2, max_valid_rows=50)[1]) == 50
