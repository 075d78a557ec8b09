"""Cross-validation, tuning, explanation, plots, pretraining, scikit-learn and ONNX."""

import os
import pickle
import sys
from types import SimpleNamespace

import fastai.learner
import fastai.tabular.all as stock
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import sklearn.metrics as skm
import torch
from helpers import CROSS_DEVICE_TOLERANCE, SMALL, make_learner, make_loaders, make_table
from matplotlib.axes import Axes
from pandas.testing import assert_frame_equal
from sklearn.ensemble import StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fasttab.all as ft
from fasttab.archs.registry import BUILT_IN
from fasttab.ensemble.averaging import Ensemble
from fasttab.targets.mixture import Mixture

TARGET_NAMES = ["y", "label"]


@pytest.fixture(params=list(BUILT_IN))
def arch(request):
    return request.param


def fit_four_epochs(learn):
    learn.fit_one_cycle(4, 2e-2)


def make_mixed_type_frame(n=300, seed=0):
    """`table` with missing values, numeric levels, booleans and dates. Weekends add to `y`."""
    df = make_table(n, seed)
    rng = np.random.default_rng(seed + 9)
    when = pd.Timestamp("1965-01-01") + pd.to_timedelta(rng.integers(0, 10**6, n), unit="h")
    df = df.assign(
        when=when, code=rng.choice([0.1, 2, 30], n), flag=rng.random(n) < 0.5, y=df.y + 4 * (when.day_of_week > 4)
    )
    df.loc[::17, ["x", "when", "code"]] = None
    return df


def make_mixed_type_loaders(y=TARGET_NAMES, **kwargs):
    return make_loaders(make_mixed_type_frame(), y, cat_names=["g", "code", "flag"], **kwargs)


def test_folds_exclude_their_test_rows():
    df = make_table(150).assign(label=lambda d: d.label.mask(d.index == 149, "rare")).set_axis(range(300, 0, -2))
    fold_indices = []

    def fit(learn):
        train = learn.dls.train.items.index
        assert learn.dls.means["x"] == pytest.approx(df.x[train].mean())
        fold_indices.append({*train, *learn.dls.valid.items.index})
        learn.fit(8, 2e-2, cbs=ft.SaveModelCallback())

    with pytest.warns(UserWarning, match="rare|least populated"):
        learn = make_learner(make_loaders(df, TARGET_NAMES))
        before = learn.predict_df(df)
        result = learn.cross_validate(3, fit)
    assert_frame_equal(learn.predict_df(df), before)
    assert result.oof.index.equals(df.index) and not os.listdir()
    assert list(result.oof) == ["y", "label", "label_proba_high", "label_proba_low", "label_proba_rare"]
    for fold, rows, (_, scores) in zip(result.learners, fold_indices, result.scores.iterrows(), strict=True):
        test_rows = df.drop(index=list(rows))
        assert len(test_rows) == 50 and (test_rows.label == "high").mean() == pytest.approx(
            (df.label == "high").mean(), abs=0.02
        )
        assert_frame_equal(result.oof.loc[test_rows.index], fold.predict_df(test_rows))
        assert scores.y_rmse == pytest.approx(
            skm.root_mean_squared_error(test_rows.y, result.oof.y[test_rows.index]), rel=1e-4
        )


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize(("valid_pct", "group_counts"), [(0.2, (12, 3)), (0, (15, 0))])
def test_groups_are_never_split(by_name, valid_pct, group_counts):
    df = make_table(200).assign(shop=np.arange(200) % 20)
    fold_groups = []

    def record_groups(learn):
        fold_groups.append([set(df.shop[dl.items.index]) for dl in learn.dls])

    groups = "shop" if by_name else df.shop.to_numpy()
    make_learner(make_loaders(df, cont_names=["x"], valid_pct=0.2)).cross_validate(
        4, record_groups, groups=groups, valid_pct=valid_pct
    )
    assert [(len(train), len(valid), train & valid) for train, valid in fold_groups] == [(*group_counts, set())] * 4


def test_cross_validate_accepts_sklearn_splitter_and_fastai_loaders():
    df = make_table(120).assign(x=lambda d: d.x.mask(d.index == 3))
    procs = [stock.Categorify, stock.FillMissing, stock.Normalize]
    dls = stock.TabularDataLoaders.from_df(df, procs=procs, cat_names=["g"], cont_names=["x"], y_names="y", bs=8)
    oof = make_learner(dls).cross_validate(TimeSeriesSplit(2), lambda m: m.fit_one_cycle(20, 2e-2)).oof
    assert oof.y.isna().tolist() == [True] * 40 + [False] * 80 and skm.r2_score(df.y[40:], oof.y[40:]) > 0.8


@pytest.mark.parametrize("suffix", ["pkl", "safetensors"])
def test_folds_are_averaged_and_exported_as_an_ensemble(suffix):
    df = make_table()
    result = make_learner(make_loaders(df, TARGET_NAMES, y_block={"y": ft.MixtureBlock(2)})).cross_validate(
        2, fit_four_epochs
    )
    pred = result.predict_df(df, [0.1])
    fold_predictions = [fold.predict_df(df, [0.1]) for fold in result.learners]
    for column in ("y", "label_proba_low"):
        assert pred[column].tolist() == pytest.approx(
            ((fold_predictions[0][column] + fold_predictions[1][column]) / 2).tolist(), abs=1e-4
        )
    pooled, *folds = (Mixture(*m.predict_dist(df)).quantile([0.1]) for m in (result, *result.learners))  # Uncalibrated
    assert ((torch.minimum(*folds) - 1e-4 <= pooled) & (pooled <= torch.maximum(*folds) + 1e-4)).all()
    new_df = make_table(2000, seed=1)
    rate = (new_df.y <= result.predict_df(new_df, [0.1])["y_q0.1"]).mean()
    assert rate == pytest.approx(0.1, abs=0.05)
    result.export(f"folds.{suffix}")
    assert_frame_equal(ft.load_learner(f"folds.{suffix}").predict_df(df, [0.1]), pred, **CROSS_DEVICE_TOLERANCE)
    if suffix == "pkl":
        with pytest.warns(UserWarning, match="pickle"):
            assert_frame_equal(
                fastai.learner.load_learner("folds.pkl").predict_df(df, [0.1]), pred, **CROSS_DEVICE_TOLERANCE
            )


def test_ensemble_distribution_is_the_mean_of_its_members():
    df = make_table()
    blocks = {"y": ft.MixtureBlock(2), "z": ft.MixtureBlock(3)}
    members = [make_learner(make_loaders(df[i::2], ["z", "label", "y"], y_block=blocks), 1, seed=i) for i in range(2)]
    for name in blocks:
        actual = Ensemble(members).predict_dist(df, name)
        first, second = (member.predict_dist(df, name) for member in members)
        torch.testing.assert_close(actual.weights, torch.cat([first.weights, second.weights], 1) / 2)
        torch.testing.assert_close(actual.stds, torch.cat([first.stds, second.stds], 1))
        torch.testing.assert_close(actual.mean, (first.mean + second.mean) / 2)
    with pytest.raises(ValueError, match="MixtureBlock targets"):
        Ensemble(members).predict_dist(df)


def test_ensemble_writes_the_mean_of_its_members_to_parquet():
    df = make_table().assign(id=range(400))
    members = [make_learner(make_loaders(make_table(seed=i), TARGET_NAMES), 1, seed=i) for i in range(2)]
    df.to_parquet("rows.parquet")
    actual = pd.read_parquet(Ensemble(members).predict_parquet("rows.parquet", "predictions.parquet", keep="id"))
    first, second = (member.predict_df(df).drop(columns="label") for member in members)
    assert_frame_equal(actual.drop(columns="label"), df[["id"]].join((first + second) / 2), atol=1e-5)
    assert ((actual.label == "high") == (actual.label_proba_high > 0.5)).all()


class ScaleTarget(ft.TabularProc):
    """Divides `y` by a statistic of the training rows."""

    def setups(self, to):
        self.maximum = float(to.items["y"].max())

    def encodes(self, to):
        to.transform(to.y_names, lambda y: y / self.maximum, all_col=False)

    def decodes(self, to):
        to.transform(to.y_names, lambda y: y * self.maximum, all_col=False)


def test_ensemble_inverts_the_procs_of_each_member_in_one_forward_pass():
    df = make_table()
    options = {"procs": [ScaleTarget], "y_block": ft.MixtureBlock(2)}
    members = [make_learner(make_loaders(df.assign(y=df.y * scale), **options), 1) for scale in (1, 10)]
    first, second = (member.predict_df(df) for member in members)
    forward_calls = []
    for member in members:
        member.model.register_forward_pre_hook(lambda model, args: forward_calls.append(model))
    assert_frame_equal(Ensemble(members).predict_df(df), (first + second) / 2, atol=1e-4)
    assert forward_calls == [member.model for member in members]
    for model in (members[0], Ensemble(members)):
        with pytest.raises(ValueError, match=r"a proc transforms \['y'\]"):
            model.predict_df(df, [0.5])


def test_cross_validate_and_compare_archs_default_to_fit_auto():
    dls = make_loaders(make_table(150))
    assert make_learner(dls).cross_validate(2).scores.rmse.max() < 1.5
    leaderboard = ft.compare_archs(dls, {"mlp": {"layers": [16]}, "gandalf": SMALL["gandalf"]}, seed=0)
    assert (
        leaderboard.loss.is_monotonic_increasing
        and leaderboard.rmse.max() < 1
        and len(ft.plot_leaderboard(leaderboard).texts) == 2
    )


def test_tuning_prunes_trials_and_returns_the_best_learner():
    learn = make_learner(make_loaders(make_table(200)))
    best = learn.tune(12, space={"layers": [[1], [32]]}, epochs=8)
    assert best.validate()[0] == pytest.approx(best.study.best_value, rel=1e-4) and best is not learn
    assert "PRUNED" in {trial.state.name for trial in best.study.trials}


@pytest.mark.parametrize(
    ("seconds", "expected_timeouts"), [(90, [30, 30, 30, 15]), (100, [100 / 3] * 3 + [25]), (3, [1])]
)
def test_tuning_stops_at_its_timeout(seconds, expected_timeouts, monkeypatch):
    timeouts = []
    fit_auto = ft.TabularLearner.fit_auto

    def record_timeout(learn, epochs, seconds, **kwargs):
        timeouts.append(seconds)
        fit_auto(learn, epochs, **kwargs)

    monkeypatch.setattr(ft.TabularLearner, "fit_auto", record_timeout)
    clock = SimpleNamespace(perf_counter=lambda: 1000 + 25 * len(timeouts))  # Each trial takes 25 seconds
    monkeypatch.setattr("fasttab.workflows.tune.time", clock)
    best = make_learner(make_loaders(make_table(50))).tune(10, seconds, space={}, epochs=1)
    assert timeouts == pytest.approx(expected_timeouts) and len(best.study.trials) == len(expected_timeouts)


def test_every_value_in_a_search_space_builds(arch):
    for name, values in make_learner(arch=arch).model.backbone.space.items():
        for value in values:
            assert (
                ft.tabular_learner(make_loaders(make_table(20)), arch=arch, config={name: value}).blueprint.config[name]
                == value
            )


@pytest.mark.parametrize(("module", "call"), [("optuna", "tune"), ("onnx", "export_onnx")])
def test_missing_optional_dependency_reports_install_command(module, call, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {module}"):
        getattr(make_learner(), call)()


@pytest.fixture(scope="module")
def trained_learner():
    return make_learner(
        make_loaders(
            make_mixed_type_frame(1500),
            TARGET_NAMES,
            cat_names=["g", "code", "flag"],
            y_block={"y": ft.MixtureBlock(2)},
        ),
        12,
    )


def test_importance_ranks_informative_features_first(trained_learner):
    importance = trained_learner.feature_importance()
    assert list(importance) == TARGET_NAMES and set(importance.index) == {"g", "x", "z", "when", "code", "flag"}
    assert list(importance.index[:3]) == ["g", "when", "x"] and importance.label.when < importance.label.x / 3
    assert importance.loc[["z", "code", "flag"]].abs().max().max() < importance.y.x / 5


def test_importance_matches_column_permutation():
    learn = make_learner(epochs=4)
    valid = make_table(4000, seed=3)
    errors = [
        skm.mean_squared_error(valid.y, learn.predict_df(rows).y)
        for rows in (valid.assign(g=valid.g[::-1].to_numpy()), valid)
    ]
    assert learn.feature_importance(valid).y.g == pytest.approx(
        (errors[0] - errors[1]) / learn.targets[0].std ** 2, rel=0.06
    )


def test_attributions_of_a_linear_model_are_exact():
    learn = make_learner(epochs=4, config={"layers": []})
    df = make_table()
    slope = learn.predict_df({"g": ["ant"] * 2, "x": [0, 1], "z": [0, 0]}).y.diff()[1]
    attributions = learn.explain(df[:10], background=df[20:36], n_samples=16)
    assert attributions.x.tolist() == pytest.approx((slope * (df.x[:10] - df.x[20:36].mean())).tolist(), abs=1e-4)


def test_every_architecture_supports_attributions_and_embeddings(arch):
    learn = make_learner(make_mixed_type_loaders(), 1, arch=arch)
    df = make_mixed_type_frame(7, seed=1)
    attributions = learn.explain(df, n_samples=4)
    pred = learn.predict_df(df)
    assert list(attributions.attrs["baseline"]) == ["y", "label_proba_low"]
    for output, baseline in attributions.attrs["baseline"].items():
        assert (attributions[output].sum(axis=1) + baseline).tolist() == pytest.approx(pred[output].tolist(), abs=1e-3)
    assert learn.feature_importance(n_repeats=1).shape == (6, 2)
    if type(learn.model.backbone).importance is ft.Backbone.importance:
        with pytest.raises(ValueError, match="These do: .*gandalf.*tabnet"):
            learn.feature_importance(method="model")
    else:
        importance = learn.feature_importance(method="model").y
        assert (
            set(importance.index) == set(attributions["y"])
            and importance.sum() == pytest.approx(1, abs=1e-4)
            and importance.min() >= 0
        )
    assert learn.embed(df).shape[1] % learn.model.backbone.d_out == 0 and learn.embed(df).index.equals(df.index)
    vectors = learn.embeddings("g")
    assert list(vectors.index) == ["#na#", "ant", "bee", "cow"] and len(vectors.drop_duplicates()) == 4


def test_tabnet_masks_rank_the_informative_column_first():
    df = make_table(1000).assign(y=lambda d: np.sin(2 * d.z), h=list("uv") * 500)
    assert make_learner(make_loaders(df), 25, arch="tabnet").feature_importance(method="model").index[0] == "z"


def test_plots_return_their_axes(trained_learner):
    plots = [
        getattr(trained_learner, f"plot_{n}")()
        for n in ("importance", "predictions", "confusion", "calibration", "intervals", "target_losses")
    ]
    plots += [trained_learner.plot_dependence(column) for column in ("x", "g", "when", "code")]
    assert all(isinstance(ax, Axes) and ax.has_data() for plot in plots for ax in np.ravel(plot))
    valid = make_mixed_type_frame(1500)[1200:]
    assert (
        plots[2].images[0].get_array() == skm.confusion_matrix(valid.label, trained_learner.predict_df(valid).label)
    ).all()
    by_level = dict(zip((t.get_text() for t in plots[7][0].get_xticklabels()), plots[7][0].lines[0].get_ydata()))
    assert by_level["cow"] - by_level["ant"] == pytest.approx(10, abs=1)
    assert sum(line.get_ydata()[-1] for line in plots[5].lines) == pytest.approx(
        trained_learner.recorder.values[-1][1], abs=1e-4
    )
    with pytest.raises(ValueError, match="for a mixture target"):
        trained_learner.plot_intervals("label")


def test_plot_labels_are_not_parsed_as_mathtext():
    invalid_mathtext = r"$\nothing{$"
    df = (
        make_table()
        .replace({"low": invalid_mathtext, "cow": invalid_mathtext})
        .rename(columns={"g": invalid_mathtext, "y": invalid_mathtext * 2})
    )
    learn = make_learner(make_loaders(df, [invalid_mathtext * 2, "label"]), 1)
    plots = (
        learn.plot_importance,
        learn.plot_confusion,
        learn.plot_calibration,
        learn.plot_predictions,
        learn.plot_target_losses,
    )
    for axes in [*(plot() for plot in plots), learn.plot_dependence(invalid_mathtext)]:
        np.ravel(axes)[0].figure.canvas.draw()  # As a formula, the name would not parse
    assert np.ravel(axes)[0].get_xlabel() == invalid_mathtext.replace("$", r"\$")


def test_pretraining_updates_only_the_backbone(arch):
    learn = make_learner(make_mixed_type_loaders(), arch=arch)
    backbone, head = ([p.clone() for p in part.parameters()] for part in (learn.model.backbone, learn.model.head))
    losses = learn.pretrain(make_mixed_type_frame(400, seed=1).drop(columns=TARGET_NAMES), epochs=3, bs=64)
    assert losses[-1] < losses[0] and all(map(torch.equal, head, learn.model.head.parameters()))
    assert not all(map(torch.equal, backbone, learn.model.backbone.parameters()))
    learn.fine_tune(1)
    assert np.isfinite(learn.recorder.values[-1]).all()


EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeating a row changes the batches and the split.",
    "check_methods_sample_order_invariance": "The tolerance is 1e-7; float32 rounding depends on the row index.",
    "check_methods_subset_invariance": "The tolerance is 1e-7; float32 rounding depends on the batch size.",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator_class", [ft.FastTabClassifier, ft.FastTabRegressor])
def test_estimators_pass_scikit_learn_checks(estimator_class):
    estimator = estimator_class("gandalf", {"gflu_stages": 1}, epochs=25, random_state=0)
    results = check_estimator(estimator, expected_failed_checks=EXPECTED_FAILURES, on_fail=None)
    assert {r["check_name"]: str(r["exception"])[:300] for r in results if r["status"] == "failed"} == {}
    assert sum(r["status"] == "passed" for r in results) > 45


def test_estimators_in_pipelines_searches_and_stacks():
    df = make_table()
    options = {"arch": "mlp", "config": {"layers": [32]}, "epochs": 30, "random_state": 0}
    search = GridSearchCV(
        make_pipeline(StandardScaler(), ft.FastTabRegressor(**options)), {"fasttabregressor__epochs": [1, 40]}, cv=2
    )
    assert search.fit(df[["x", "z"]], 3 * df.x).best_score_ > 0.9
    X = df[["g", "x", "z"]]
    stack = StackingClassifier([("net", ft.FastTabClassifier(**options))], LogisticRegression(), cv=2).fit(X, df.label)
    assert pickle.loads(pickle.dumps(stack)).score(X, df.label) == stack.score(X, df.label) > 0.9
    multi_output = ft.FastTabClassifier(**options).fit(X, df[["label", "g"]], sample_weight=df.z.abs())
    assert (multi_output.predict(X) == df[["label", "g"]]).mean().min() > 0.9
    assert [p.shape for p in multi_output.predict_proba(X)] == [(400, 2), (400, 3)]


def run_onnx(path, df):
    """Return the outputs of the ONNX graph for `df`, with the documented input types."""
    session = onnxruntime.InferenceSession(path)
    feed = {}
    for node in session.get_inputs():
        column = df[node.name]
        column = (column - pd.Timestamp("1970")).dt.total_seconds() if column.dtype.kind == "M" else column
        feed[node.name] = column.fillna("").to_numpy(object) if "string" in node.type else column.to_numpy(float)
    return pd.DataFrame(dict(zip((node.name for node in session.get_outputs()), session.run(None, feed))))


def test_onnx_matches_predict_df(arch):
    learn = make_learner(make_mixed_type_loaders(y_block={"y": ft.MixtureBlock(2)}), 1, arch=arch, target_range="auto")
    df = make_mixed_type_frame(700, seed=1).assign(g=lambda d: d.g.mask(d.index % 5 == 0, "new").mask(d.index % 7 == 0))
    df.loc[1:4, "z"] = [np.nan, np.inf, 1e30, -7]
    path = learn.export_onnx()
    assert b"fasttab/layers" not in path.read_bytes()
    for rows in (df, df[:1]):
        assert_frame_equal(run_onnx(path, rows), learn.predict_df(rows), check_dtype=False, atol=1e-3)


def test_onnx_matches_frequent_value_features():
    codes = np.arange(800) % 40
    df = pd.DataFrame({"code": 1e6 + 1.1 * codes, "y": np.random.default_rng(0).normal(size=40)[codes]})
    learn = make_learner(make_loaders(df), 3, arch="pack")
    assert learn.model.backbone.embedding.landmarks.radii.count_nonzero() == 40
    assert_frame_equal(run_onnx(learn.export_onnx(), df), learn.predict_df(df), check_dtype=False, atol=1e-3)


@pytest.mark.parametrize("columns", [["g"], ["x"]])
@pytest.mark.parametrize("num_emb", [None, "ple", "periodic"])
def test_onnx_with_one_kind_of_column(columns, num_emb):
    df = make_table()[columns].assign(n=[3, 7] * 200, up=make_table().x > 0)
    learn = make_learner(make_loaders(df, ["n", "up"], y_block={"up": ft.MultiCategoryBlock}), 1, num_emb=num_emb)
    assert_frame_equal(run_onnx(learn.export_onnx(), df), learn.predict_df(df), check_dtype=False, atol=1e-4)


def test_onnx_rejects_graph_over_2_gb():
    learn = make_learner()
    learn.model.register_buffer("table", torch.zeros(1).expand(600_000_000))  # 2.4 GB in a file, 4 bytes in memory
    with pytest.raises(ValueError, match=r"2,400,0\d\d,\d{3} bytes of ONNX graph; the limit is 2,000,000,000"):
        learn.export_onnx()
    assert not list(learn.path.glob("*.onnx"))
