"""Files written in each format version load and reproduce their recorded predictions.

`python tests/test_formats.py` writes the files that the current version lacks. It never overwrites a file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_learner, make_loaders, make_table

import fasttab.all as ft
from fasttab.archs.registry import BUILT_IN
from fasttab.serialization.containers import FORMAT_VERSION

FIXTURE_DIRECTORY = Path(__file__).parent / "stored"
ROWS = pd.DataFrame(
    {
        "g": ["ant", "cow", "new", None],
        "x": [0.5, np.nan, -1.0, 1e9],
        "z": [0.0, 1.0, np.nan, -2.0],
        "shop": [3, 14, 99, 7],
        "when": pd.to_datetime(["2024-01-05 10:00", None, "2024-03-01 23:30", "2030-01-01 00:00"], utc=True),
        "day": pd.to_datetime(["2024-01-20", "2024-06-01", "2024-07-25", "2024-09-01"]),
        "note": ["Red apple 3", "a green pear", None, "青い apple"],
        "user": [3, 14, 999, 59],
    }
)
MINIMAL_CONFIGS = {
    "tab_transformer": {"input_embed_dim": 8, "mlp_hidden_mults": [0.25]},
    "autoint": {"attn_embed_dim": 8},
}
MINIMAL_CONFIGS |= {
    "danet": {"abstlay_dim_1": 4, "abstlay_dim_2": 4},
    "gate": {"gflu_stages": 1},
    "gandalf": {"gflu_stages": 1},
}


def compute_predictions(model):
    quantiles = [0.9] if any(target.has_distribution for target in model.targets) else None
    coverage = 0.5 if "decisions" in model.metadata else None
    return json.loads(model.predict_df(ROWS, quantiles, coverage=coverage).to_json(orient="split", index=False))


@pytest.mark.parametrize(
    "path",
    sorted(p for p in FIXTURE_DIRECTORY.glob("*/*") if p.suffix != ".json"),
    ids=lambda p: f"{p.parent.name}/{p.name}",
)
def test_stored_model_reproduces_recorded_predictions(path):
    actual = compute_predictions(ft.load_learner(path))
    expected = json.loads(Path(f"{path}.json").read_text())
    pd.testing.assert_frame_equal(pd.DataFrame(**actual), pd.DataFrame(**expected), atol=1e-3, rtol=1e-3)


def test_every_architecture_is_stored_in_the_current_format():
    assert {p.stem for p in (FIXTURE_DIRECTORY / f"v{FORMAT_VERSION}").glob("*.safetensors")} >= set(BUILT_IN)


def make_supervised_learner():
    """A model with text, id statistics and a forecast."""
    rng = np.random.default_rng(0)
    df = make_table(1200).assign(user=rng.integers(80, size=1200), color=rng.choice(["red", "green"], 1200))
    df["day"] = pd.date_range("2024", periods=200).repeat(6)
    df["note"] = df.color + " " + rng.choice(["apple", "pear"], 1200) + " " + (df.index % 20).astype(str)
    df["y"] += 3 * rng.normal(size=80)[df.user] + 2 * (df.pop("color") == "red") + df.index / 300
    learn = make_learner(make_loaders(df, time_name="day"), 2, config={"layers": [8]})
    assert learn.model.offsets is not None and {"note_text0", "user_mean0"} <= set(learn.dls.cont_names)
    return learn


def make_target_kinds_learner():
    """A constrained model of the kinds that have a link, an exposure or an event column."""
    df = make_table(200).assign(user=np.arange(200) % 9 + 1, ended=lambda d: d.z > -0.5)
    df = df.assign(count=df.y.clip(0).round(), amount=df.y.clip(0), time=df.y + 5, price=np.exp(df.y / 3))
    df["grade"] = pd.cut(df.y, 3, labels=["low", "middle", "high"])
    blocks = {"count": ft.CountBlock("user"), "amount": ft.TweedieBlock(), "time": ft.SurvivalBlock("ended")}
    dls = make_loaders(df, [*blocks, "grade", "price"], y_block=blocks)
    options = {"target_transform": {"price": "log1p"}, "monotone": {"price": {"x": 1}}}
    return make_learner(dls, 2, config={"layers": [8]}, **options)


def make_blend():
    """A forest and a network, each with its own weights, and with a threshold and calibrated intervals."""
    df = make_table(120).assign(y=lambda d: d.y + 4 * (d.z > 0))
    learn = make_learner(make_loaders(df, ["y", "label"]))
    ensemble = learn.fit_ensemble(["forest", ("mlp", {"layers": [8]})], cv=2, metric={"label": "f1"})
    assert len(ensemble.learners) == 4 and "decisions" in ensemble.metadata
    return ensemble


def generate_models():
    """Yield pairs of a file name and a model, which together cover the format."""
    when = pd.date_range("2024", periods=200, freq="11h", tz="Europe/Paris")
    df = make_table(200).assign(x=lambda d: d.x.mask(d.index % 9 == 0), shop=np.arange(200) % 15, when=when)
    df = df.assign(spread=df.y * 100, tags=[["up"] * (z > 0) for z in df.z], flag=df.z > 1)
    options = {"cat_names": ["g", "shop"], "y_block": {"spread": ft.MixtureBlock(2), "flag": ft.MultiCategoryBlock}}
    targets = ["y", "label", "spread", "tags", "flag"]
    dls_with_dates = make_loaders(df, targets, cont_names=["x", "z", "when"], **options)
    dls = make_loaders(df, targets, cont_names=["x", "z"], **options)
    for arch in BUILT_IN:
        yield f"{arch}.safetensors", make_learner(dls, 2, 3e-3, arch, MINIMAL_CONFIGS.get(arch))
    losses = {"y": torch.nn.HuberLoss(), "label": ft.FocalLossFlat(weight=torch.tensor([1.0, 2.0]))}
    learner_options = {
        "target_range": {"y": (-9, 19)},
        "loss_func": losses,
        "loss_weights": "learned",
        "head": [4],
        "virtual_batch_size": 8,
    }
    for suffix, num_emb in [("pkl", "ple"), ("safetensors", "periodic")]:
        config = {"layers": [8], "d_embedding": 2, "n_bins" if num_emb == "ple" else "n_frequencies": 4}
        learn = make_learner(dls_with_dates, 2, config=config, num_emb=num_emb, **learner_options)
        yield f"options.{suffix}", learn
        yield f"folds.{suffix}", learn.cross_validate(2, lambda fold: fold.fit(1))
    yield "supervised.safetensors", make_supervised_learner()
    yield "kinds.safetensors", make_target_kinds_learner()
    yield "blend.safetensors", (blend := make_blend())
    yield "blend.pkl", blend


if __name__ == "__main__":
    for name, model in generate_models():
        if not (path := FIXTURE_DIRECTORY.absolute() / f"v{FORMAT_VERSION}" / name).exists():
            model.export(path)
            Path(f"{path}.json").write_text(json.dumps(compute_predictions(model)) + "\n")
