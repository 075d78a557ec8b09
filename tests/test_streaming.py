"""Streaming loaders over Parquet files."""

import gc
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import CROSS_DEVICE_TOLERANCE, make_learner, make_table
from pandas.testing import assert_frame_equal

import fasttab.all as ft
from fasttab.data import parquet, store

TARGET_NAMES = ["y", "label"]


@pytest.fixture(autouse=True)
def use_small_windows(monkeypatch):
    """Make a few thousand rows span many chunks and windows."""
    monkeypatch.setattr(parquet, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(store, "_WINDOW_BYTES", 2**14)
    monkeypatch.setattr(store, "_SEGMENTS_PER_WINDOW", 100)


def write_parquet_files(df, file_count=3, directory="rows"):
    Path(directory).mkdir()
    for i, rows in enumerate(np.array_split(np.arange(len(df)), file_count)):
        df.iloc[rows].to_parquet(f"{directory}/{i}.parquet", row_group_size=700)
    return directory


def create_streaming_loaders(df, y=TARGET_NAMES, **kwargs):
    return ft.TabularDataLoaders.from_parquet(write_parquet_files(df), y_names=y, **{"bs": 64, **kwargs})


def collect_labels(dl):
    return torch.cat([y[:, 0] for *_, y in dl]).cpu()


def test_encoder_matches_from_df():
    df = make_table(3000).assign(
        when=pd.date_range("2024", periods=3000, freq="5h"), x=lambda d: d.x.mask(d.index % 50 == 0)
    )
    dls = ft.TabularDataLoaders.from_parquet(
        write_parquet_files(df[:2400]), valid=write_parquet_files(df[2400:], 1, "valid"), y_names=TARGET_NAMES
    )
    expected = ft.TabularDataLoaders.from_df(df, y_names=TARGET_NAMES, valid_idx=range(2400, 3000))
    assert dls.encoder.get_state() == expected.encoder.get_state()
    assert all(map(torch.equal, map(torch.cat, zip(*dls.valid)), expected.valid.one_batch()))


def test_sample_covers_every_category_class_and_missing_value():
    df = make_table(6000).assign(g=lambda d: d.g.mask(d.index % 500 == 1, d.index.map("rare{}".format)), rare=0)
    df.loc[4321, ["label", "rare", "x", "y"]] = ["rare_class", 1, np.nan, 99]
    dls = create_streaming_loaders(df, [*TARGET_NAMES, "rare"], valid_pct=0, sample_size=200)
    expected = ft.TabularDataLoaders.from_df(df, y_names=[*TARGET_NAMES, "rare"], valid_pct=0)
    assert dls.encoder.layout == expected.encoder.layout and dls.targets[0].high == 99
    assert dls.stds == pytest.approx(expected.stds, rel=0.15) and len(dls.train.in_memory()) < 300


def test_encoder_fit_excludes_validation_rows():
    df = make_table(3000).assign(y=np.arange(3000.0))
    valid_indices = collect_labels(create_streaming_loaders(df, sample_size=300).valid).long().numpy()
    df.loc[valid_indices, ["g", "x"]] = ["only_valid", np.nan]
    dls = ft.TabularDataLoaders.from_parquet(
        write_parquet_files(df, 5, "changed"), y_names=TARGET_NAMES, sample_size=300
    )
    assert collect_labels(dls.valid).tolist() == valid_indices.tolist() and len(valid_indices) == pytest.approx(
        600, abs=60
    )
    assert list(dls.classes["g"]) == ["#na#", "ant", "bee", "cow"] and dls.cat_names == ["g"]


def test_epoch_contains_each_row_once_in_shuffled_order():
    dls = create_streaming_loaders(make_table(9001).assign(y=np.arange(9001.0), w=np.arange(9001) % 7), weight_name="w")
    first, second = collect_labels(dls.train), collect_labels(dls.train)
    valid = collect_labels(dls.valid)
    assert sorted([*first.tolist(), *valid.tolist()]) == list(range(9001)) and not torch.equal(first, second)
    assert len(dls.train_ds) == len(first) and len(dls.train) == len(list(dls.train))
    assert all(torch.equal(b.weight, b[2][:, 0] % 7) and b[2][:, 0].std() > 1800 for b in dls.train)


@pytest.mark.parametrize("arch", ["mlp", "node", "pack"])
def test_streaming_loader_supports_training_and_export(arch):
    df = make_table(4000).sort_values("y")
    learn = make_learner(create_streaming_loaders(df, sample_size=500), arch=arch, target_range="auto")
    learn.fit_one_cycle(4, 3 * learn.lr_find(show_plot=False).valley, cbs=ft.SaveModelCallback("y_rmse"))
    pred, y = learn.get_preds()
    assert learn.validate()[1] == pytest.approx((pred[:, 0] - y[:, 0]).square().mean().sqrt().item(), rel=1e-4)
    learn.fit_auto(4)
    assert learn.validate()[1] < 1.5 and learn.feature_importance(n_repeats=1).index[0] == "g"
    learn.dls.show_batch()
    learn.show_results()
    learn.export("model.safetensors")
    assert_frame_equal(
        ft.load_learner("model.safetensors").predict_df(df), learn.predict_df(df), **CROSS_DEVICE_TOLERANCE
    )
    for call in (learn.cross_validate, lambda: learn.dls.train_ds.items):
        with pytest.raises(ValueError, match="in memory|on disk"):
            call()


def test_export_includes_derive_function():
    def square_x(df):
        df["x"] = df.x**2
        return df

    df = make_table(3000).assign(y=lambda d: 3 * d.x**2).drop(columns="label")
    learn = make_learner(create_streaming_loaders(df, "y", derive=square_x, sample_size=1000), 5, config={"layers": []})
    learn.export("model.pkl")
    assert (ft.load_learner("model.pkl").predict_df(df).y - df.y).abs().median() < 0.3
    assert_frame_equal(pd.read_parquet(learn.predict_parquet("rows", "out.parquet")), learn.predict_df(df))
    with pytest.raises(ValueError, match="same rows"):
        ft.TabularDataLoaders.from_parquet("rows", y_names="y", derive=lambda d: d[d.x > 0])


def test_reads_partitions_empty_files_and_compatible_dtypes():
    df = make_table(900).assign(n=np.arange(900) % 5)
    df.to_parquet("rows", partition_cols=["g"])
    extra = df[:100].drop(columns="g").astype({"x": "float32", "n": "float64", "label": "category"}).assign(z=None)
    extra[list(extra)[::-1]].to_parquet("rows/g=ant/extra.parquet")
    extra[:0].to_parquet("rows/g=bee/empty.parquet")
    Path("rows/g=cow/zero_bytes.parquet").touch()
    Path("rows/_SUCCESS").write_text("done")
    Path("rows/README.md").write_text("hello")
    with pq.ParquetWriter("rows/g=cow/empty_row_group.parquet", (rows := pa.Table.from_pandas(extra)).schema) as writer:
        writer.write_table(rows[:0])
        writer.write_table(rows)
    dls = ft.TabularDataLoaders.from_parquet("rows", y_names=TARGET_NAMES, valid_pct=0, sample_size=300)
    assert len(collect_labels(dls.train)) == 1100 and list(dls.classes["g"]) == ["#na#", "ant", "bee", "cow"]
    predictions = pd.read_parquet(make_learner(dls).predict_parquet("rows", "out.parquet", keep=["g", "n", "z"]))
    assert len(predictions) == 1100 and predictions.g.is_monotonic_increasing


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: make_table().assign(x="text").to_parquet(path), "'x' has type string in .*1.parquet"),
        (lambda path: make_table().drop(columns="z").to_parquet(path), "column 'z', but .*1.parquet does not"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "1.parquet is corrupt"),
        (lambda path: path.write_bytes(b"PAR1" + bytes(900) + path.read_bytes()[904:]), "1.parquet is corrupt"),
        (lambda path: [p.unlink() for p in path.parent.iterdir()], "no Parquet files in rows"),
        (lambda path: [make_table(0).to_parquet(p) for p in path.parent.iterdir()], "no rows to train on in rows"),
    ],
    ids=range(6),
)
def test_error_message_names_invalid_file(corrupt_file, message):
    corrupt_file(Path(write_parquet_files(make_table(900))) / "1.parquet")
    with pytest.raises(ValueError, match=message):
        ft.TabularDataLoaders.from_parquet("rows", y_names="y")


def test_cache_file_is_anonymous_and_closed_with_loaders():
    Path("cache").mkdir()
    dls = create_streaming_loaders(make_table(900), cache_dir="cache")
    before = collect_labels(dls.valid)
    file = dls.valid_ds.store.file
    make_table(900, seed=1).to_parquet("rows/0.parquet")
    assert torch.equal(collect_labels(dls.valid), before) and not os.listdir("cache")
    del dls
    gc.collect()
    assert file.closed


def test_predict_parquet_preserves_order_and_writes_atomically():
    df = make_table(3000).assign(id=np.arange(3000), tags=lambda d: [["up"] * (x > 0) for x in d.x])
    learn = make_learner(
        ft.TabularDataLoaders.from_df(df, cat_names="g", cont_names=["x"], y_names=[*TARGET_NAMES, "tags"]), 1
    )
    learn.predict_parquet(write_parquet_files(df), "out.parquet", keep=["id"])
    predictions = pd.read_parquet("out.parquet")
    original_bytes = Path("out.parquet").read_bytes()
    assert_frame_equal(
        predictions.assign(tags=predictions.tags.map(list)), df[["id"]].join(learn.predict_df(df)), atol=1e-5
    )
    with pytest.raises(ValueError, match="'oops'"):
        learn.predict_parquet(
            write_parquet_files(df.assign(x=[*map(str, df.x[1:]), "oops"]), directory="bad"), "out.parquet"
        )
    assert Path("out.parquet").read_bytes() == original_bytes and sorted(os.listdir()) == ["bad", "out.parquet", "rows"]
    for options, message in [({"keep": "y"}, "name of a prediction"), ({"keep": "key"}, "no column 'key'")]:
        with pytest.raises(ValueError, match=message):
            learn.predict_parquet("rows", "out.parquet", **options)
    with pytest.raises(ValueError, match="one of the files to be read"):
        learn.predict_parquet("rows", "rows/0.parquet")
