"""Counts, amounts, ordered classes, durations and transformed targets."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import CROSS_DEVICE_TOLERANCE, SMALL, make_learner, make_loaders
from pandas.testing import assert_frame_equal
from sklearn import metrics

import fasttab.all as ft
from fasttab.ensemble.averaging import Ensemble

GRADES = ["poor", "fair", "good", "great"]
TARGETS = ["claims", "cost", "grade", "months", "price"]
BLOCKS = {
    "claims": ft.CountBlock("years"),
    "cost": ft.TweedieBlock(1.4, "years"),
    "months": ft.SurvivalBlock("died"),
}
INPUTS = ["x", "g", "years"]


def make_frame(row_count=600, missing_fraction=0.1):
    """Claims have the rate `exp(x)` per year, and deaths the hazard `exp(x) / 10` per month."""
    rng = np.random.default_rng(0)
    x, years = rng.uniform(-1, 1, row_count), rng.uniform(0.2, 5, row_count)
    claims = rng.poisson(years * np.exp(x))
    lifetime, follow_up = rng.exponential(10 / np.exp(x)), rng.uniform(0, 30, row_count)
    codes = np.digitize(2 * x + rng.normal(0, 0.5, row_count), [-1, 0, 1])
    labels = {
        "claims": claims,
        "cost": rng.gamma(3 * claims, 100),
        "grade": pd.Categorical.from_codes(codes, GRADES, ordered=True),
        "months": np.minimum(lifetime, follow_up),
        "died": (lifetime < follow_up).astype(int),
        "price": np.expm1(5 + 2 * x + rng.normal(0, 1, row_count)),
    }
    labels = pd.DataFrame(labels).mask(rng.random((row_count, len(labels))) < missing_fraction)
    return labels.assign(x=x, g=rng.choice(["a", "b"], row_count), years=years)


def make_mixed_learner(df, epochs=0, arch="mlp", **options):
    dls = make_loaders(df, TARGETS, y_block=BLOCKS, **{"bs": 128, **options})
    return make_learner(dls, epochs, arch=arch, target_transform="log1p")


@pytest.fixture(scope="module")
def trained():
    df = make_frame(2500)
    return df, make_mixed_learner(df, 10)


def test_every_kind_recovers_its_true_function(trained):
    df, learn = trained
    pred = learn.predict_df(df[INPUTS])
    probabilities = [f"grade_proba_{grade}" for grade in GRADES]
    assert list(pred) == ["claims", "cost", "grade", *probabilities, "months", "months_risk", "price"]
    assert set(learn.encoder.inputs) == set(INPUTS) and not {"years", "died"} & set(learn.dls.x_names)
    mean_claims = df.years * np.exp(df.x)
    assert (pred.claims / mean_claims - 1).abs().mean() < 0.08
    assert (pred.cost / (300 * mean_claims) - 1).abs().mean() < 0.08
    assert (np.log1p(pred.price) - 5 - 2 * df.x).abs().mean() < 0.12
    assert pred.grade.dtype == df.grade.dtype
    assert (pred.grade.cat.codes == np.digitize(2 * df.x, [-1, 0, 1])).mean() > 0.9
    hazards, horizon = np.exp(df.x.to_numpy()) / 10, learn.targets[3].knots[-1]
    assert (pred.months * hazards / -np.expm1(-hazards * horizon) - 1).abs().mean() < 0.08
    assert pred.months_risk.corr(df.x) > 0.95
    times = [0, 1.5, 5, 20]
    curves = learn.predict_survival(df[INPUTS], times)
    assert list(curves) == times and (curves[0] == 1).all()
    assert np.abs(curves.to_numpy() - np.exp(-np.outer(hazards, times))).mean() < 0.025


def test_default_metrics_match_their_definitions(trained):
    df, learn = trained
    rows = df[2000:]
    pred = learn.predict_df(rows)

    def select_pair(name):
        return rows[name].dropna(), pred[name][rows[name].notna()]

    durations, events, risks = rows[["months", "died"]].join(pred.months_risk).dropna().to_numpy().T[..., None]
    expected = {
        "claims_poisson_deviance": metrics.mean_poisson_deviance(*select_pair("claims")),
        "cost_tweedie_deviance": metrics.mean_tweedie_deviance(*select_pair("cost"), power=1.4),
        "grade_qwk": metrics.cohen_kappa_score(*(s.cat.codes for s in select_pair("grade")), weights="quadratic"),
        "months_concordance": ((risks > risks.T) + (risks == risks.T) / 2)[
            (events == 1) & (durations < durations.T)
        ].mean(),
        "price_rmse": metrics.mean_squared_error(*select_pair("price")) ** 0.5,
    }
    assert dict(zip((m.name for m in learn.metrics), learn.validate()[1:])) == pytest.approx(expected, rel=1e-3)
    assert [m.is_lower_better(learn) for m in learn.metrics] == [True, True, False, False, True]


@pytest.mark.parametrize("arch", list(SMALL))
def test_every_architecture_trains_and_is_proportional_to_the_exposure(arch):
    df = make_frame(160).assign(w=np.arange(160) % 3)
    learn = make_mixed_learner(df, 1, arch, weight_name="w")
    pred, scaled = (learn.predict_df(df.assign(years=df.years * factor)) for factor in (1, 1e4))
    assert np.isfinite(learn.validate()).all() and pred.notna().all(axis=None)
    assert_frame_equal(scaled, pred.assign(claims=pred.claims * 1e4, cost=pred.cost * 1e4), rtol=1e-4)


@pytest.mark.parametrize("suffix", ["pkl", "safetensors"])
def test_export_restores_every_kind_without_a_training_duration(trained, suffix):
    df, learn = trained
    learn.export(f"model.{suffix}")
    loaded = ft.load_learner(f"model.{suffix}")
    assert_frame_equal(loaded.predict_df(df[INPUTS]), learn.predict_df(df), **CROSS_DEVICE_TOLERANCE)
    assert list(loaded.validate(dl=loaded.dls.test_dl(df[2000:]))) == pytest.approx(list(learn.validate()), rel=1e-4)
    assert not np.isin(np.float32(loaded.targets[3].knots), np.float32(df.months)).any()


def test_cross_validation_ensembles_average_each_kind_and_export_to_onnx():
    df = make_frame(300)
    folds = make_mixed_learner(df, arch="pack").cross_validate(2, lambda learn: learn.fit_auto(2))
    assert folds.oof.notna().all(axis=None) and np.isfinite(folds.scores).all(axis=None)
    model = Ensemble(folds.learners, [0.25, 0.75])
    pred, first, second = (m.predict_df(df[INPUTS]) for m in (model, *folds.learners))
    for name in "claims", "cost", "grade_proba_fair":
        np.testing.assert_allclose(pred[name], first[name] / 4 + second[name] * 0.75, rtol=1e-5)
    np.testing.assert_allclose(1 + pred.price, (1 + first.price) ** 0.25 * (1 + second.price) ** 0.75, rtol=1e-5)
    curves = [m.predict_survival(df, model.targets[3].knots) for m in (model, *folds.learners)]
    np.testing.assert_allclose(curves[0], curves[1] / 4 + curves[2] * 0.75, atol=1e-5)
    session = onnxruntime.InferenceSession(model.export_onnx())
    outputs = session.run(list(pred), {name: df[name].to_numpy() for name in INPUTS})
    assert outputs.pop(2).tolist() == pred.pop("grade").tolist()
    np.testing.assert_allclose(np.column_stack(outputs), pred, rtol=1e-4, atol=1e-5)


def test_streaming_encodes_as_a_frame_does(trained):
    df, _ = trained
    df.to_parquet("rows.parquet", row_group_size=500)
    dls = ft.TabularDataLoaders.from_parquet("rows.parquet", y_names=TARGETS, y_block=BLOCKS, sample_size=800, bs=128)
    learn = make_learner(dls, 4)
    assert learn.targets[2].vocab == tuple(GRADES)
    assert sum(y[:, 4].nansum() for dl in dls.loaders for _, _, y in dl) == df.died[df.months.notna()].sum()
    assert (learn.predict_df(df[INPUTS]).claims / df.years / np.exp(df.x) - 1).abs().mean() < 0.15


def test_explanations_and_plots_cover_every_kind(trained):
    df, learn = trained
    explanation = learn.explain(df[:5], n_samples=4)
    for name in "claims", "months", "months_risk", "price":
        total = explanation[name].sum(axis=1) + explanation.attrs["baseline"][name]
        np.testing.assert_allclose(total, learn.predict_df(df[:5])[name], rtol=1e-3)
    importance = learn.feature_importance(n_repeats=1)
    assert (importance.loc["x"] > importance.loc["g"]).all()
    assert importance.claims["years"] > 0.1 and importance.months["years"] == pytest.approx(0, abs=1e-6)
    assert [label.get_text() for label in learn.plot_confusion().get_xticklabels()] == GRADES
    years, claims = learn.plot_dependence("years", n_values=3)[0].lines[0].get_data()
    np.testing.assert_allclose(np.array(claims) / years, claims[0] / years[0], rtol=1e-4)
    row = learn.predict(df.iloc[0])[0].items.iloc[0]
    assert (row.years, row.months) == pytest.approx((df.years[0], learn.predict_df(df[:1]).months[0]), rel=1e-5)


@pytest.mark.parametrize("row", [0, 99], ids=["training", "validation"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("claims", -1),
        ("claims", 2.5),
        ("cost", -999),
        ("years", 0),
        ("years", np.nan),
        ("months", -3),
        ("months", np.inf),
        ("died", 2),
        ("price", -1),
    ],
)
def test_an_invalid_label_is_named(name, value, row):
    df = make_frame(100)
    df.loc[row, name] = value
    with pytest.raises(ValueError, match=f"'{name}' has {value}"):
        make_mixed_learner(df, 1)


def test_weights_equal_repeated_rows():
    df = make_frame(200, 0).assign(w=np.arange(200) % 3)
    df.loc[0, ["claims", "months"]] = -5  # Its weight is 0
    weighted = make_mixed_learner(df, weight_name="w", valid_pct=0)
    repeated = df.loc[df.index.repeat(df.w)].drop(columns="w")
    assert weighted.validate(dl=weighted.dls.test_dl(df))[0] == pytest.approx(
        weighted.validate(dl=weighted.dls.test_dl(repeated))[0], rel=1e-5
    )
    rate = np.exp(weighted.targets[0].get_output_scalings()[0].shift)
    assert rate == pytest.approx(repeated.claims.sum() / repeated.years.sum())


def test_an_exposure_can_also_be_a_feature_but_an_event_cannot():
    df = make_frame(100, 0)
    dls = make_loaders(df, "claims", y_block=BLOCKS["claims"], cont_names=["x", "years"])
    x_cont = dls.test_dl(df).one_batch()[1].cpu()
    np.testing.assert_allclose(x_cont[:, 2].exp(), df.years, rtol=1e-5)
    assert x_cont[:80, 1].mean().abs() < 1e-3
    with pytest.raises(ValueError, match="'died' is in event_name and cont_names"):
        make_loaders(df, "months", y_block=BLOCKS["months"], cont_names=["x", "died"])


def test_whole_number_durations_start_at_the_kaplan_meier_estimate():
    rng = np.random.default_rng(0)
    lifetime, follow_up = rng.geometric(0.3, 5000), rng.integers(1, 6, 5000)
    df = pd.DataFrame({"x": 0.0, "t": np.minimum(lifetime, follow_up), "event": lifetime <= follow_up})
    (target,) = make_loaders(df, "t", y_block=ft.SurvivalBlock("event"), valid_pct=0).targets
    pred = target.apply_inverse_link(torch.tensor([target.log_hazards]))
    expected = np.cumprod([1 - (df.event & (df.t == t)).sum() / (df.t >= t).sum() for t in range(1, 6)])
    np.testing.assert_allclose(target.compute_survival(pred, torch.arange(1.0, 6))[0], expected, atol=0.01)


def test_the_order_of_classes_is_declared_or_numeric():
    df = pd.DataFrame({"x": range(10), "number": [10, 9, 2, 9, 10] * 2, "text": ["lo", "hi", "mid", "lo", "hi"] * 2})
    assert make_loaders(df, "number", y_block=ft.OrdinalBlock()).targets[0].vocab == (2, 9, 10)
    order = ["none", "lo", "mid", "hi"]
    assert make_loaders(df, "text", y_block=ft.OrdinalBlock(order)).targets[0].vocab == tuple(order)
    with pytest.raises(ValueError, match="'text' has .* whose order is unknown"):
        make_loaders(df, "text", y_block=ft.OrdinalBlock())
    with pytest.raises(ValueError, match="'text' has 'mid', which is not in order"):
        make_loaders(df, "text", y_block=ft.OrdinalBlock(["lo", "hi"]))


def test_a_function_sees_original_units_and_a_standard_loss_the_transformed_scale():
    df = make_frame(100, 0)
    dls = make_loaders(df[["x", "price"]], "price")
    for loss, scale in (lambda pred, y: (pred - y).abs().mean(), np.asarray), (ft.L1LossFlat(), np.log1p):
        learn = make_learner(dls, 1, target_transform={"price": "log1p"}, loss_func=loss)
        pred, y = (scale(t.numpy()) for t in learn.get_preds())
        assert learn.validate()[0] == pytest.approx(np.abs(pred - y).mean(), rel=1e-4)
    with pytest.raises(ValueError, match="target_transform for 'price' is 'sqrt'"):
        make_learner(dls, target_transform="sqrt")


def test_forecasts_apply_on_the_transformed_scale():
    rng = np.random.default_rng(0)
    stores, days = np.divmod(np.arange(2400), 120)
    sales = np.expm1(1 + stores / 3 + rng.normal(0, 0.03, (20, 120)).cumsum(1).ravel() + rng.normal(0, 0.05, 2400))
    df = pd.DataFrame({"store": stores.astype(str), "day": days, "sales": sales})
    dls = ft.TabularDataLoaders.from_df(df[days < 110], y_names="sales", time_name="day")
    declared, inferred = make_learner(dls, target_transform="log1p"), make_learner(dls)
    assert inferred.model.offsets is not None
    for learn in declared, inferred:
        learn.fit_auto(3, metric="rmsle")
    pred = inferred.predict_df(df[days >= 110])
    assert metrics.mean_squared_log_error(sales[days >= 110], pred.sales) ** 0.5 < 0.2
    assert_frame_equal(declared.predict_df(df[days >= 110]), pred, **CROSS_DEVICE_TOLERANCE)
