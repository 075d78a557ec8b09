"""Exported models: integrity, exclusion of training rows, safe loading and portability between processes."""

import json
import os
import pickle
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import fastai.learner
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from helpers import CROSS_DEVICE_TOLERANCE, disable_logging, make_learner, make_loaders, make_table
from pandas.testing import assert_frame_equal
from torch import nn

import fasttab.all as ft
from fasttab.archs import registry
from fasttab.serialization.containers import make_header, read_safetensors

TARGET_NAMES = ["y", "label"]


@pytest.fixture(params=["model.pkl", "model.safetensors"])
def path(request):
    return Path(request.param)


def test_predictions_match_in_a_new_process():
    learn = make_learner(make_loaders(y=TARGET_NAMES), 2, arch="gandalf", target_range="auto")
    learn.export("model.pkl")
    learn.export("model.safetensors")
    df = make_table(seed=1)
    df.to_parquet("rows.parquet")
    script = """
import fastai.learner, pandas as pd
rows = pd.read_parquet("rows.parquet")
fastai.learner.load_learner("model.pkl").predict_df(rows).to_parquet("pkl.parquet")
from fasttab.all import load_learner
load_learner("model.safetensors").predict_df(rows).to_parquet("safetensors.parquet")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    for name in ("pkl", "safetensors"):
        assert_frame_equal(
            pd.read_parquet(f"{name}.parquet"), learn.predict_df(df), check_dtype=False, **CROSS_DEVICE_TOLERANCE
        )


def test_export_contains_no_rows(path):
    sizes = []
    for row_count in (400, 8000):
        df = make_table(row_count)
        learn = make_learner(make_loaders(df, bs=512), 1, metrics=[ft.rmse, ft.mae], cbs=[ft.CollectDataCallback()])
        learn.export(path)
        assert not any(
            np.float32(y).tobytes() in path.read_bytes() for y in df.y[-20:-10] if df.y.min() < y < df.y.max()
        )
        assert len(learn.metadata.pop("conformal")[0]["table"][0]) <= 400  # It grows with the rows, up to this limit
        learn.export(path)
        sizes.append(path.stat().st_size)
    assert abs(sizes[0] - sizes[1]) < 200


def list_pickled_fasttab_names(path):
    """The import paths in fasttab that the `.pkl` file refers to."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = {argument for opcode, argument, _ in pickletools.genops(content) if opcode.name == "GLOBAL"}
    return {name.replace(" ", ".") for name in names if name.startswith("fasttab")}


@pytest.mark.parametrize(
    ("opt_func", "optimizer_paths"),
    [(ft.partial(ft.Adam, eps=1e-3), set()), (ft.Muon, {"fasttab.training.muon.Muon"})],
    ids=["adam", "muon"],
)
def test_pickle_references_only_restore_and_the_optimizer(opt_func, optimizer_paths):
    metrics = [{"y": ft.rmse}, ft.mean_metric(ft.accuracy, targets="label")]
    make_learner(make_loaders(y=TARGET_NAMES), 1, metrics=metrics, loss_weights="learned", opt_func=opt_func).export(
        "model.pkl"
    )
    assert list_pickled_fasttab_names("model.pkl") == {"fasttab.learner.restore", *optimizer_paths}
    assert [m.name for m in ft.load_learner("model.pkl").metrics] == ["y_rmse", "mean_accuracy"]


def test_pickle_of_custom_backbone_references_only_the_names_that_it_uses():
    from fasttab.all import Backbone, FlatEmbedding

    class LinearBackbone(Backbone):
        def __init__(self, sizes):
            super().__init__()
            self.embedding = FlatEmbedding(sizes)
            self.d_out = 4
            self.linear = nn.Linear(self.embedding.d_out, self.d_out)

        def forward(self, x_cat, x_cont):
            return self.linear(self.embedding(x_cat, x_cont))

    learn = make_learner(epochs=1, arch=LinearBackbone)
    learn.export("model.pkl")
    assert list_pickled_fasttab_names("model.pkl") == {
        "fasttab.learner.restore",
        "fasttab.models.network.Backbone",
        "fasttab.layers.embeddings.FlatEmbedding",
    }
    loaded = ft.load_learner("model.pkl")
    assert_frame_equal(loaded.predict_df(make_table()), learn.predict_df(make_table()), **CROSS_DEVICE_TOLERANCE)


def test_pickle_stores_user_defined_callables():
    class Shift(ft.Callback):
        def after_pred(self):
            self.learn.pred = self.pred + 1

    def compute_max_error(pred, y):
        return (pred - y).abs().max()

    learn = make_learner(epochs=1, loss_func=lambda p, y: (p - y).abs().mean(), metrics=compute_max_error, cbs=Shift())
    learn.export("model.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        loaded = fastai.learner.load_learner("model.pkl")
    assert list(loaded.validate(dl=loaded.dls.test_dl(make_table()[320:]))) == pytest.approx(
        list(learn.validate()), rel=1e-5
    )
    assert learn.shift.learn is learn


class Gated(nn.Module):
    def __init__(self, d_in, width=16):
        super().__init__()
        self.linear = nn.Linear(d_in, 2 * width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.norm(nn.functional.glu(self.linear(x)))


def test_custom_backbone_round_trips(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    learn = make_learner(
        make_loaders(y=TARGET_NAMES), arch=Gated, config={"width": 24}, target_range="auto", virtual_batch_size=16
    )
    df = make_table()
    learn.fit_one_cycle(10, learn.lr_find(show_plot=False).valley)
    pred = learn.predict_df(df)
    assert (pred.y - df.y).abs().mean() < 1 and learn.model.backbone.net.norm.virtual_batch_size == 16
    learn.export("model.pkl")
    assert_frame_equal(ft.load_learner("model.pkl").predict_df(df), pred, **CROSS_DEVICE_TOLERANCE)
    with pytest.warns(UserWarning, match=r"register_arch\('Gated'"):
        learn.export("model.safetensors")
    with pytest.raises(ValueError, match="'Gated'.*register_arch"):
        ft.load_learner("model.safetensors")
    ft.register_arch("Gated", Gated)
    assert_frame_equal(ft.load_learner("model.safetensors").predict_df(df), pred, **CROSS_DEVICE_TOLERANCE)
    with pytest.raises(ValueError, match="no option 'depth'.*width"):
        make_learner(arch="Gated", config={"depth": 2})


@pytest.mark.parametrize(
    "head",
    [
        [8, 4],
        {"layers": [8], "activation": nn.GELU(), "use_batch_norm": True},
        nn.Sequential(nn.Linear(32, 8), nn.LeakyReLU(0.2)),
        nn.Linear,
    ],
    ids=range(4),
)
def test_heads_are_stored(path, head):
    learn = make_learner(epochs=1, head=head)
    learn.export(path)
    assert_frame_equal(
        ft.load_learner(path).predict_df(make_table()), learn.predict_df(make_table()), **CROSS_DEVICE_TOLERANCE
    )


def test_training_resumes_after_loading(path):
    learn = make_learner(epochs=3)
    df = make_table(seed=1)
    shifted = df.assign(x=df.x + 0.5, y=df.y + 3, g=df.g.mask(df.index % 10 == 0, "dog"))
    learn.export(path)
    loaded = disable_logging(ft.load_learner(path))
    with pytest.raises(ValueError, match="with_rows"):
        loaded.fit(1)
    loaded.dls = loaded.dls.with_rows(shifted, valid_pct=0.2)
    assert loaded.dls.encoder.get_state() == learn.dls.encoder.get_state()
    assert_frame_equal(loaded.predict_df(shifted), learn.predict_df(shifted), **CROSS_DEVICE_TOLERANCE)
    before = loaded.validate()[0]
    loaded.fit(5, 1e-2)
    assert loaded.validate()[0] < before / 2
    loaded.dls = make_loaders(df)
    for call in (lambda: loaded.fit(1), loaded.lr_find, loaded.get_preds):
        with pytest.raises(ValueError, match="encoded with other"):
            call()


@pytest.mark.parametrize("layer", [nn.Tanh(), nn.PReLU()])
def test_export_rejects_modified_layers(path, layer):
    learn = make_learner()
    learn.model.backbone.layers[1] = layer
    with pytest.raises(ValueError, match="changed since it was built"):
        learn.export(path)
    assert not path.exists()


def test_load_learner_rejects_checkpoint():
    make_learner().save("m")
    with pytest.raises(ValueError, match=r"checkpoint.*learn\.load.*export"):
        ft.load_learner("models/m.pth")


def test_corruption_is_detected(path):
    learn = make_learner()
    learn.export(path)
    original = path.read_bytes()
    expected = learn.predict_df(make_table(5))
    bit_flips = [original[:i] + bytes([original[i] ^ 1]) + original[i + 1 :] for i in range(0, len(original), 97)]
    rejection_count = 0
    for content in [b"", b"hello", original[: len(original) // 2], original[:-1], *bit_flips]:
        path.write_bytes(content)
        try:
            loaded = ft.load_learner(path)  # A bit flip in padding is harmless
            assert_frame_equal(loaded.predict_df(make_table(5)), expected, **CROSS_DEVICE_TOLERANCE)
        except ValueError as e:
            assert "damaged" in str(e) or "not a fasttab model" in str(e)
            rejection_count += 1
    assert rejection_count > len(bit_flips) / 2


def test_large_model_is_verified_and_copied_from_its_file(path):
    learn = make_learner(emb_szs={"g": 1_200_000}, config={"layers": [1]})
    learn.export(path)
    loaded = ft.load_learner(path, cpu=False)
    original = path.read_bytes()
    middle = len(original) // 2
    path.write_bytes(original[:middle] + bytes([original[middle] ^ 1]) + original[middle + 1 :])
    assert len(original) > 2**24 and all(map(torch.equal, loaded.model.parameters(), learn.model.parameters()))
    with pytest.raises(ValueError, match="damaged"):
        ft.load_learner(path)


def test_a_stored_learner_is_a_snapshot():
    learn = make_learner(epochs=1)
    stored = learn.stored()
    expected = learn.predict_df(make_table())
    learn.fit(1)
    assert_frame_equal(pickle.loads(pickle.dumps(stored)).predict_df(make_table()), expected)


def test_failed_export_preserves_previous_file(path, monkeypatch):
    learn = make_learner()
    learn.export(path)
    previous_content = path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    learn.fit(1)
    with pytest.raises(OSError, match="No space"):
        learn.export(path)
    assert path.read_bytes() == previous_content and os.listdir() == [path.name]
    learn.fit(1)


def write_edited_model(edit, version="1"):
    """Export a model, apply `edit` to its description, update the checksum and return the path."""
    make_learner().export("model.safetensors")
    header, tensors = read_safetensors(Path("model.safetensors"))
    description = json.loads(header["description"])
    edit(description["models"][0])
    safetensors.torch.save_file(
        tensors, "edited.safetensors", make_header(description, tensors) | {"fasttab_format": version}
    )
    return "edited.safetensors"


def test_newer_format_is_rejected():
    with pytest.raises(ValueError, match="version 99.*Upgrade"):
        ft.load_learner(write_edited_model(lambda model: None, "99"))


@pytest.mark.parametrize(
    "blueprint",
    [
        {"arch": "os.system"},
        {"arch": {"$": "known", "of": ["eval"]}},
        {"arch": {"$": "foreign", "of": [0, "os.system"]}},
        {"config": {"act_cls": "os.system"}},
        {"config": {"layers": [10**5, 10**5]}},
        {"config": {"layers": [1] * 10**5}},
        {"arch": "gandalf", "config": {"gflu_stages": 10**6}},
        {"emb_szs": {"g": 10**9}},
        {"n_out": 10**9},
        {"head": {"$": "made", "of": ["Linear", {"in_features": 10**5, "out_features": 10**5}]}},
    ],
    ids=range(10),
)
def test_description_cannot_execute_code_or_exceed_allocation_limit(blueprint):
    with pytest.raises(ValueError, match="arch|act_cls|damaged|os.system"):
        ft.load_learner(write_edited_model(lambda model: model["blueprint"].update(blueprint)))


def test_loading_preserves_random_state(path):
    make_learner().export(path)
    before = torch.get_rng_state()
    ft.load_learner(path)
    assert torch.equal(torch.get_rng_state(), before)
