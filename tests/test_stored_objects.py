"""Pickles and checkpoints from an earlier release, whose import paths and keys cannot change. Never regenerate them."""

import json
import pickle
import sys
from pathlib import Path

import pytest
from helpers import disable_logging, make_learner, make_table

import fasttab.all as ft

STORED = Path(__file__).parent / "stored_objects"
ROWS = make_table(5, seed=1)[["g", "x", "z"]]


def assert_stored_predictions(name, predictions):
    assert list(predictions) == pytest.approx(json.loads((STORED / f"{name}.json").read_text()), abs=1e-4)


def load_and_check(name):
    learn = disable_logging(ft.load_learner(STORED / name))
    assert_stored_predictions(name, learn.predict_df(ROWS).y)
    learn.dls = learn.dls.with_rows(make_table(), seed=0)
    return learn


def test_export_with_muon_trains_further():
    learn = load_and_check("muon.pkl")
    learn.fit_one_cycle(8, 3e-2)
    assert type(learn.opt) is ft.Muon and learn.validate()[1] < 1


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the file holds Python 3.11 bytecode")
def test_export_with_backbone_subclass_trains_further():
    learn = load_and_check("backbone.pkl")
    learn.fit_auto()
    assert isinstance(learn.model.backbone, ft.Backbone) and learn.validate()[1] < 1
    with pytest.raises(ValueError, match="width is 0"):
        ft.tabular_learner(learn.dls, arch=type(learn.model.backbone), config={"width": 0})


def test_export_with_unserialized_loss_names_it():
    with pytest.raises(ValueError, match="<lambda> was not stored"):
        load_and_check("absent_loss.pkl").fit(1)


def test_pickled_estimator_predicts_the_same():
    estimator = pickle.loads((STORED / "estimator.pickle").read_bytes())
    assert_stored_predictions("estimator.pickle", estimator.predict(ROWS))


@pytest.mark.filterwarnings("error:Could not load the optimizer")
def test_checkpoint_resumes_with_its_optimizer_state():
    learn = make_learner(arch="pack", config={"landmarks": 4}, seed=5).load(STORED / "checkpoint")
    assert_stored_predictions("checkpoint.pth", learn.predict_df(ROWS).y)
    learn.fit(1)
    assert {state["step"] for state in learn.opt.state.values() if "step" in state} == {20}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the file holds Python 3.11 bytecode")
def test_export_with_subclasses_and_instances_trains_further():
    """A proc, a tracker, a closure over a `FlatEmbedding`, and a callback that holds a copy of the model."""
    with pytest.warns(UserWarning, match="this version of fasttab does not have"):
        learn = load_and_check("subclasses.pkl")
    initial_loss = learn.validate()[0]
    learn.fit_one_cycle(8, 3e-2)
    assert learn.validate()[0] < initial_loss / 3 and learn.stop_early.best < 2
    assert isinstance(learn.copy_model.model_copy, type(learn.model))
