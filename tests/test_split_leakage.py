"""Splits keep copies together, preserve rare classes, and select the rows that index labels name."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from fastcore.basics import defaults
from helpers import make_learner, make_loaders, make_table
from test_splits import RecordSplits

from fasttab.all import FastTabRegressor, RandomSplitter, TabularDataLoaders, TabularPandas
from fasttab.data import parquet
from fasttab.data.copies import CopyFinder


def make_measurements(row_count, seed=0):
    rng = np.random.default_rng(seed)
    df = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"))
    return df.assign(g=rng.choice(["p", "q", None], row_count), y=rng.choice(["no", "yes"], row_count))


def make_categories(row_count, column_count, level_count):
    rng = np.random.default_rng(0)
    df = pd.DataFrame(rng.integers(level_count, size=(row_count, column_count))).astype(str).add_prefix("c")
    return df.assign(y=rng.choice(["no", "yes"], row_count))


def repeat_rows(df, count):
    """`count` copies of `df`, which share its index labels."""
    return pd.concat([df] * count)


def get_valid_labels(dls):
    return dls.valid.items.index.tolist()


COPIED = repeat_rows(make_measurements(100), 3)
TABLES_WITH_COPIES = {
    "repeated": COPIED,
    "new_identifiers": COPIED.assign(id=np.arange(300)),
    "conflicting_labels": COPIED.assign(y=COPIED.y.mask(np.arange(300) % 31 == 0, "yes")),
    "bootstrap": make_measurements(300).sample(300, replace=True, random_state=0),
    "oversampled": pd.concat([make_measurements(500), repeat_rows(make_measurements(500)[:10], 40)]),
    "categorical": repeat_rows(make_categories(200, 8, 6), 2),
}


@pytest.mark.filterwarnings("ignore:Excluded")
@pytest.mark.parametrize("name", TABLES_WITH_COPIES)
def test_random_split_keeps_copies_together(name):
    df = TABLES_WITH_COPIES[name]
    dls = TabularDataLoaders.from_df(df, y_names="y")
    for loaders in dls, dls.with_rows(df, seed=1):
        assert 0.1 < loaders.valid.n / len(df) < 0.3
        assert not set(loaders.train.items.index) & set(get_valid_labels(loaders))


def test_copies_are_found_beyond_the_sample():
    df = repeat_rows(make_measurements(40_000), 2)
    assert CopyFinder.fit(df, list("abcg"), ["y"]).find_originals(df).tolist() == df.index.tolist()


def test_unlisted_column_does_not_distinguish_copies():
    dls = TabularDataLoaders.from_df(COPIED.assign(noise=np.linspace(0, 1, 300)), y_names="y", cont_names=list("abc"))
    assert not set(dls.train.items.index) & set(get_valid_labels(dls))


def test_nested_splits_keep_copies_together():
    callback = RecordSplits()
    to = TabularPandas(COPIED, y_names="y", cont_names=list("abc"))
    learn = make_learner(to.dataloaders())
    learn.fit_auto(1, cbs=callback)
    learn.cross_validate(3, lambda fold: fold.fit_auto(1, cbs=callback))
    learn.cross_validate(2, lambda fold: fold.fit_auto(1, cbs=callback), groups=np.arange(300) // 2, valid_pct=0)
    assert len(callback.recorded_splits) == 6
    for train, valid in callback.recorded_splits:
        assert valid and not set(train) & set(valid)
        assert set(pd.Series(train + valid).value_counts()) == {3}  # No copy is in the test fold either


def test_estimator_holdout_keeps_copies_together(monkeypatch):
    callback = RecordSplits()
    monkeypatch.setattr(defaults, "callbacks", [*defaults.callbacks, callback])
    x = COPIED[list("abc")].to_numpy()
    FastTabRegressor("mlp", epochs=1, random_state=0).fit(x, x[:, 0])
    [(train, valid)] = callback.recorded_splits
    assert valid and not {i % 100 for i in train} & {i % 100 for i in valid}


def read_stream_column(dl, column_index):
    return np.concatenate([batch[column_index].cpu().numpy() for batch in dl])


@pytest.mark.parametrize("sample_size", [None, 1000])
def test_stream_keeps_copies_together_across_chunks(sample_size, monkeypatch):
    monkeypatch.setattr(parquet, "_CHUNK_CELLS", 1)
    counts = pd.array([None, *range(999)], "Int64") % 7  # Its pandas dtype depends on the chunk
    repeat_rows(make_measurements(1000).assign(n=counts), 3).to_parquet("rows.parquet", index=False)
    dls = TabularDataLoaders.from_parquet("rows.parquet", y_names="y", sample_size=sample_size)
    train, valid = ({*read_stream_column(dl, 1)[:, 0].tolist()} for dl in dls.loaders)
    assert 150 < len(valid) < 250 and not train & valid


def test_stream_splits_a_rare_class(monkeypatch):
    monkeypatch.setattr(parquet, "_CHUNK_CELLS", 1)
    make_measurements(3000).assign(y=(np.arange(3000) % 1000 == 7) * 1).to_parquet("rows.parquet")
    for seed in range(4):
        dls = TabularDataLoaders.from_parquet("rows.parquet", y_names="y", seed=seed)
        assert [read_stream_column(dl, 2).sum() for dl in dls.loaders] == [2, 1]


SHOP_VISITS = make_measurements(100).sample(3000, replace=True, random_state=0)


@pytest.mark.parametrize(
    "df",
    [
        make_categories(1000, 3, 3),
        make_categories(3000, 6, 6),
        make_categories(1000, 3, 8).assign(y=lambda d: d.c0 + d.c1),
        SHOP_VISITS.assign(y=np.random.default_rng(0).random(3000) < 0.03),
        pd.concat([make_measurements(700), repeat_rows(make_measurements(1, seed=1), 300)]),
    ],
    ids=["dense", "sparse", "deterministic", "dependent_columns", "frequent_pattern"],
)
def test_coincidences_are_not_copies(df):
    assert df.duplicated().any() and CopyFinder.fit(df, list(df.columns.drop("y")), ["y"]) is None


def test_explicit_split_across_copies_warns():
    with pytest.warns(UserWarning, match=r"\d+ of 60 validation rows are copies"):
        make_loaders(COPIED, valid_pct=0).with_rows(COPIED, splits=RandomSplitter(seed=0))


def test_with_rows_keeps_known_rows_in_their_set():
    df = make_measurements(500)
    dls = TabularDataLoaders.from_df(df[:400], y_names="y")
    labels = set(get_valid_labels(dls.with_rows(df.sample(frac=1, random_state=0))))
    assert labels & set(range(400)) == set(get_valid_labels(dls)) and len(labels) == 100
    categories = make_categories(500, 2, 3)  # Every new row equals a training row
    assert TabularDataLoaders.from_df(categories[:400], y_names="y").with_rows(categories[400:]).valid.n == 20


def test_default_split_ignores_global_random_state():
    labels = []
    for seed in range(2):
        torch.manual_seed(seed)
        labels.append(get_valid_labels(TabularDataLoaders.from_df(make_table(), y_names="y")))
    assert labels[0] == labels[1] != get_valid_labels(TabularDataLoaders.from_df(make_table(), y_names="y", seed=1))


@pytest.mark.parametrize("y_names", ["y", ["a", "common", "y"]])
def test_random_split_is_stratified(y_names):
    df = make_measurements(1000).assign(y=np.repeat(list("pqrst"), [794, 200, 3, 2, 1]), common=[True, False] * 500)
    for seed in range(5):
        dls = TabularDataLoaders.from_df(df, y_names=y_names, seed=seed)
        counts = df.y[get_valid_labels(dls)].value_counts()
        assert (
            counts.sum() == 200 and abs(counts["q"] - 40) <= 1 and counts.drop(["p", "q"]).to_dict() == {"r": 1, "s": 1}
        )


def test_many_rare_classes_keep_their_fraction_of_validation_rows():
    df = make_measurements(1000).assign(y=["common"] * 500 + [f"k{i // 5}" for i in range(500)])
    assert (df.y[get_valid_labels(TabularDataLoaders.from_df(df, y_names="y"))] == "common").sum() == 100


@pytest.mark.parametrize("groups", [None, np.arange(60) // 2])
def test_folds_spread_classes_smaller_than_fold_count(groups):
    df = make_measurements(60).assign(y=np.arange(60) // 6).astype({"y": str})
    splitter = make_loaders(df, valid_pct=0).train.row_splitter
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        folds = type(splitter)(0, groups, splitter.strata).split_folds(10, df)
    assert sorted(np.concatenate([fold.test_indices for fold in folds])) == list(range(60))
    assert all(len(fold.test_indices) == 6 and df.y[fold.train_indices].nunique() == 10 for fold in folds)


SHUFFLED = make_table(200).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "df",
    [
        SHUFFLED,
        make_table(400)[::2],
        SHUFFLED.rename(index="r{}".format),
        SHUFFLED.set_axis(pd.date_range("2020", periods=200)),
    ],
    ids=["shuffled", "filtered", "strings", "dates"],
)
@pytest.mark.parametrize("convert", [pd.Index, list, np.asarray])
def test_index_labels_select_their_rows(df, convert):
    train, valid = df[df.x <= 0.5].index, df[df.x > 0.5].index
    for options in {"valid_idx": convert(valid)}, {"splits": (convert(train), convert(valid))}:
        assert get_valid_labels(make_loaders(df, **options)) == valid.tolist()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("df", [SHUFFLED, make_table(260).query("z < 0.8")[:200]], ids=["shuffled", "filtered"])
def test_other_integers_are_positional(df):
    for indices in range(150, 200), np.flatnonzero(df.x > 0.5), RandomSplitter(seed=0)(df)[1]:
        assert get_valid_labels(make_loaders(df, valid_idx=indices)) == df.index[list(indices)].tolist()


def test_series_mask_is_aligned_by_label():
    assert sorted(get_valid_labels(make_loaders(SHUFFLED, valid_idx=pd.Series(np.arange(200) < 30)))) == [*range(30)]


def test_ambiguous_labels_are_reported():
    with pytest.raises(ValueError, match="index has duplicates"):
        make_loaders(COPIED, valid_idx=COPIED[:20].index)
    with pytest.raises(ValueError, match="contains 1, which is not a label"):
        make_loaders(make_table()[::2], valid_idx=pd.Index([0, 1]))
    with pytest.warns(UserWarning, match="valid_idx is read as positional"):
        make_loaders(make_table()[::2], valid_idx=make_table()[::2].index[:40].tolist())
