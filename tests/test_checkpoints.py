"""Checkpoints restore their encoder, belong to one fit, and are written atomically, as exports are."""

import io
import os
import stat

import numpy as np
import pytest
import torch
from helpers import make_learner, make_loaders, make_table

from fasttab.all import Callback, MixtureBlock, SaveModelCallback, TabularDataLoaders, load_learner
from fasttab.utils.limits import LIMITS

TABLE = make_table().assign(z=lambda d: d.z.mask(d.index % 7 == 0))


def copy_weights(learn):
    return torch.cat([p.detach().flatten().cpu() for p in learn.model.parameters()])


@pytest.mark.parametrize(("arch", "y_block"), [("mlp", None), ("pack", None), ("mlp", MixtureBlock(2))])
def test_checkpoint_predicts_as_saved_under_other_statistics(arch, y_block):
    saved = make_learner(make_loaders(TABLE, y_block=y_block), epochs=2, arch=arch)
    saved.save("m")
    df = TABLE.assign(x=1.5 * TABLE.x + 0.5, z=TABLE.z + 0.5, y=2 * TABLE.y)
    dls = make_loaders(df, y_block=y_block)
    learn = make_learner(dls, arch=arch, seed=1).load("m")
    learn.export("m.safetensors")
    for model in learn, load_learner("m.safetensors"):
        np.testing.assert_allclose(model.predict_df(df).y, saved.predict_df(df).y, atol=1e-4)
    expected = saved.get_preds(dl=saved.dls.test_dl(df[320:]))[0]
    for dl in None, dls.test_dl(df[320:]):  # The caller's loaders keep their encoder, and still work
        torch.testing.assert_close(learn.get_preds(dl=dl)[0], expected)
    assert dls.encoder.scaling != saved.encoder.scaling
    learn.dls = dls.with_rows(df)
    learn.fit(1)
    assert learn.dls.encoder.scaling == saved.encoder.scaling


def test_checkpoint_without_encoder_state_restores_normalization():
    saved = make_learner(epochs=1)
    torch.save(saved.model.state_dict(), "weights.pth")
    df = make_table().assign(x=lambda d: d.x + 0.5)
    learn = make_learner(make_loaders(df))
    with pytest.raises(ValueError, match="'x' has mean"):
        learn.model.load_state_dict(saved.model.state_dict())
    learn.load(os.path.abspath("weights"), with_opt=False)
    np.testing.assert_allclose(learn.predict_df(df).y, saved.predict_df(df).y, atol=1e-4)


def test_stream_with_other_statistics_rejects_checkpoint():
    make_learner().save("m")
    make_table().drop(columns="label").to_parquet("rows.parquet")
    with pytest.raises(ValueError, match="'x' has mean"):
        make_learner(TabularDataLoaders.from_parquet("rows.parquet", y_names="y")).load("m")


@pytest.mark.filterwarnings("error:About")
def test_load_warns_only_if_trained_rows_are_validation_rows():
    learn = make_learner(make_loaders(valid_pct=0.2))
    learn.save("untrained", with_opt=False)
    learn.fit(1)
    learn.save("trained")
    make_learner(make_loaders(valid_pct=0.2)).load("trained")
    other = make_learner(make_loaders(make_table().sample(frac=1, random_state=0, ignore_index=True), valid_pct=0.2))
    other.load("untrained", with_opt=False)
    with pytest.warns(UserWarning, match="training rows are validation rows"):
        other.load("trained")


class RunAtEpoch(Callback):
    """Calls `function` after the first batch of the epoch `epoch_index`."""

    def __init__(self, epoch_index, function):
        self.epoch_index, self.function = epoch_index, function

    def after_batch(self):
        if self.training and (self.epoch, self.iter) == (self.epoch_index, 0):
            self.function()


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("epoch_index", [0, 2])
def test_interrupt_leaves_best_or_original_weights(epoch_index):
    make_learner(seed=1).save("model", with_opt=False)  # From an earlier run
    learn = make_learner()
    initial_loss = learn.validate()[0]
    with pytest.raises(KeyboardInterrupt):
        learn.fit(5, 1e-2, cbs=[SaveModelCallback(with_opt=True), RunAtEpoch(epoch_index, raise_interrupt)])
    expected = min((row[1] for row in learn.recorder.values), default=initial_loss)
    assert learn.validate()[0] == pytest.approx(expected)


def test_overlapping_fits_restore_their_own_weights():
    learn, other = make_learner(), make_learner(seed=1)
    overlap = RunAtEpoch(1, lambda: other.fit(1, cbs=SaveModelCallback()))
    learn.fit(2, 1e-2, cbs=[SaveModelCallback(min_delta=100), overlap])  # Only the first epoch improves
    assert learn.recorder.values[0][1] == pytest.approx(learn.validate()[0])
    assert torch.equal(copy_weights(other.load("model", with_opt=False)), copy_weights(learn))


WRITERS = {
    "models/m.pth": lambda learn: learn.save("m"),
    "m.pkl": lambda learn: learn.export("m.pkl"),
    "m.safetensors": lambda learn: learn.export("m.safetensors"),
}


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and symbolic links")
@pytest.mark.parametrize("name", WRITERS)
def test_write_is_atomic_and_keeps_mode_and_link(name, tmp_path, monkeypatch):
    learn, link, target = make_learner(path=tmp_path), tmp_path / name, tmp_path / "target"
    target.write_text("previous")
    target.chmod(0o640)
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(target)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", lambda descriptor: raise_interrupt())
        WRITERS[name](learn)
    assert target.read_text() == "previous" and not list(tmp_path.rglob("*.tmp"))
    WRITERS[name](learn)
    assert link.is_symlink() and target.stat().st_size > 1000 and stat.S_IMODE(target.stat().st_mode) == 0o640


def test_checkpoint_round_trips_through_file_object():
    learn, file = make_learner(epochs=1), io.BytesIO()
    learn.save(file)
    file.seek(0)
    assert torch.equal(copy_weights(make_learner(seed=1).load(file)), copy_weights(learn))


def test_checksum_covers_dtypes(tmp_path):
    make_learner().export(path := tmp_path / "m.safetensors")
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"', 1))
    with pytest.raises(ValueError, match="checksum"):
        load_learner(path)


def test_header_limit_counts_escaped_quotes(monkeypatch):
    learn = make_learner(make_loaders(make_table().assign(g=lambda d: d.g + '"' * 2000), cat_names=["g"]))
    monkeypatch.setitem(LIMITS, "bytes of description", 20_000)  # The quotes take 12,000 bytes, or 24,000 escaped
    learn.export("m.pkl")
    with pytest.raises(ValueError, match="bytes of description"):
        learn.export("m.safetensors")


@pytest.mark.parametrize("arch", ["mlp", "pack"])
def test_loaded_model_has_summary(arch):
    learn = make_learner(arch=arch)
    learn.export("m.pkl")
    loaded = load_learner("m.pkl")
    assert f"Total params: {sum(p.numel() for p in learn.model.parameters()):,}" in loaded.summary()
    assert loaded.dls.train.n == 0
