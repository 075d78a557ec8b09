"""Interrupts and the progress table."""

import html.parser

import pytest
import torch
from helpers import make_learner, make_loaders, make_table
from torch.testing import assert_close

import fasttab.all as ft


class RaiseAt(ft.Callback):
    order = 70

    def __init__(self, error_class, event_name, count):
        self.error_class = error_class
        self.event_name = event_name
        self.remaining_count = count

    def __call__(self, event_name):
        self.remaining_count -= event_name == self.event_name
        if event_name == self.event_name and self.remaining_count == 0:
            raise self.error_class("from a callback")


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize(("event_name", "count"), [("after_loss", 70), ("before_step", 70), ("after_epoch", 5)])
def test_failed_lr_find_restores_the_weights(error_class, event_name, count):
    learn = make_learner(epochs=1)
    expected = {name: t.clone() for name, t in learn.model.state_dict().items()}
    with learn.added_cbs(RaiseAt(error_class, event_name, count)), pytest.raises(error_class, match="from a callback"):
        learn.lr_find(show_plot=False)
    assert_close(learn.model.state_dict(), expected, atol=0, rtol=0)
    assert not list(learn.path.glob("models/*"))


def test_interrupted_fit_loads_the_best_checkpoint():
    learn = make_learner()
    diverge = ft.ParamScheduler({"lr": lambda position: 1e-2 if position < 0.5 else 3.0})
    with pytest.raises(KeyboardInterrupt):
        learn.fit(6, cbs=[diverge, ft.SaveModelCallback(), RaiseAt(KeyboardInterrupt, "after_backward", 45)])
    best_loss = min(values[1] for values in learn.recorder.values)
    assert learn.validate()[0] == pytest.approx(best_loss, rel=1e-4)


@pytest.mark.parametrize("name", ["<img src=x>", "</table><!--", "a&lt;b", "age<30 & R&D"])
def test_target_name_stays_text_in_the_progress_table(name, monkeypatch):
    rows, texts = [], []
    monkeypatch.setattr("fastprogress.fastprogress.ConsoleMasterBar.write", lambda _, row, table: rows.append(row))
    ft.tabular_learner(make_loaders(make_table().rename(columns={"z": name}), ["y", name])).fit(1)
    parser = html.parser.HTMLParser()
    parser.handle_data = texts.append
    parser.feed("".join(f"<th>{cell}</th>" for cell in rows[0]))
    assert name in "".join(texts).replace("\u200b", "")


def test_nested_prediction_changes_neither_history_nor_averaging():
    class PredictTrainingRows(ft.Callback):
        order = 5

        def after_validate(self):
            if not hasattr(self.learn, "gather_preds"):
                self.learn.get_preds(0, inner=True)

    plain, nested = make_learner(), make_learner()
    plain.fit(3, 1e-2, cbs=ft.AverageWeights())
    nested.fit(3, 1e-2, cbs=[ft.AverageWeights(), PredictTrainingRows()])
    assert_close(torch.tensor(nested.recorder.values), torch.tensor(plain.recorder.values))
