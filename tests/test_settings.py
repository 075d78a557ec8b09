"""Seeds, hyperparameters, callbacks and column choices reach every fit, and users' text stays text."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_learner, make_loaders, make_table

import fasttab.all as ft


def test_explicit_settings_exclude_defaults():
    assert make_learner().explicit_settings == {}
    learn = ft.tabular_learner(make_loaders(), lr=make_learner().lr, opt_func=ft.SGD)
    learn.wd = 0.5
    assert learn.explicit_settings == {"lr": 1e-3, "wd": 0.5, "opt_func": ft.SGD}


def test_tuned_hyperparameters_survive_export():
    learn = make_learner(make_loaders(make_table().assign(y=lambda d: d.x**2)), config={"layers": []}, lr=1e-2, wd=0.1)
    best = learn.tune(2, space={"layers": [[32]]}, epochs=10)
    trial = best.study.best_trial
    expected = {"lr": 1e-2 * trial.params["lr"], "wd": 0.1 * trial.params["wd"]}
    best.export("best.safetensors")
    for model in ft.load_learner("best.safetensors"), best.cross_validate(2, lambda fold: None).learners[0]:
        assert model.explicit_settings == pytest.approx(expected)


def test_folds_get_fastai_callbacks_and_their_own_logs():
    cbs = [ft.CSVLogger(), ft.GradientClip(), ft.EarlyStoppingCallback(min_delta=100)]
    result = make_learner(cbs=cbs).cross_validate(2, lambda fold: fold.fit(5))
    assert all(fold.find_callbacks(ft.GradientClip) for fold in result.learners)
    assert [pd.read_csv(f"history_fold{i}.csv").epoch.tolist() for i in range(2)] == [[0, 1], [0, 1]]


def test_csv_logger_quotes_names_and_ignores_other_passes():
    name = 'größe, "net"'
    logger = ft.CSVLogger()
    learn = make_learner(make_loaders(make_table().rename(columns={"z": name}), ["y", name]), epochs=2, cbs=logger)
    expected_names, expected_losses = list(learn.recorder.metric_names), [row[1] for row in learn.recorder.values]
    learn.validate()
    learn.lr_find(num_it=10, show_plot=False, suggest_funcs=None)
    assert list(logger.read_log()) == expected_names and any(name in column for column in expected_names)
    np.testing.assert_allclose(logger.read_log().valid_loss, expected_losses)


def test_interpretation_draws_dollar_signs():
    learn = make_learner(make_loaders(make_table(90).assign(y=["$", "$$", "$1 to $5_"] * 30)))
    interpretation = ft.ClassificationInterpretation.from_learner(learn)
    interpretation.plot_confusion_matrix()
    plt.gcf().canvas.draw()
    plt.close()
    assert list(interpretation.vocab) == ["$", "$$", "$1 to $5_"]


@pytest.mark.filterwarnings("ignore:Target")
def test_confusion_plot_counts_unknown_classes():
    learn = make_learner(make_loaders(make_table(100).assign(y=["p", "q"] * 45 + ["new"] * 10)))
    counts = learn.plot_confusion().images[0].get_array()
    plt.close()
    assert counts.sum(1).tolist() == [5, 5, 10]


def test_fastai_loader_classes_select_the_rows():
    to = ft.TabularPandas(make_table(200), [], ["g"], ["x"], "y", splits=(range(160), range(160, 200)))
    weighted = to.dataloaders(dl_type=ft.WeightedDL, wgts=np.arange(160) == 7)
    assert {y for batch in weighted.train for y in batch[2].flatten().tolist()} == {to.train.y.iloc[7]}
    assert sum(len(batch[2]) for batch in to.partial_dataloaders(128).train) == 128


def test_seeded_fits_interleave_in_threads():
    barrier = threading.Barrier(2, timeout=60)

    class Synchronize(ft.Callback):
        def after_batch(self):
            barrier.wait()

    def fit_and_predict(seed, cbs=()):
        learn = make_learner(config={"ps": 0.5}, seed=seed)
        learn.fit(2, cbs=cbs)
        return torch.tensor(learn.predict_df(make_table()).y.to_numpy())

    expected, initial_state = [fit_and_predict(seed) for seed in range(2)], torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(fit_and_predict, range(2), [Synchronize] * 2))
    torch.testing.assert_close(actual, expected)
    assert torch.equal(torch.get_rng_state(), initial_state)


FEATURES = pd.DataFrame({"x": np.linspace(0, 1, 120), "code": np.arange(120) % 30})


@pytest.mark.parametrize(
    ("features", "cat_names", "expected"),
    [
        (FEATURES.to_numpy(), [-1], [1]),
        (FEATURES.astype({"code": str}).to_numpy(), np.array([False, True]), [1]),
        (FEATURES, [1], ["code"]),
    ],
)
def test_estimator_accepts_column_indices(features, cat_names, expected):
    estimator = ft.FastTabRegressor("mlp", epochs=1, cat_names=cat_names).fit(features, FEATURES.x)
    assert list(estimator.learner_.dls.cat_names) == expected
    np.testing.assert_array_equal(copy.copy(estimator).predict(features), estimator.predict(features))
