"""A new column type is one `ColumnPreprocessor`, which supports training, prediction, storage and ONNX export."""

import fastai.tabular.all as stock
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import CROSS_DEVICE_TOLERANCE, make_learner, make_loaders
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

from fasttab.all import Categorify, FillMissing, Normalize, load_learner
from fasttab.columns.lazy_table import get_lazy_table
from fasttab.columns.values import Vocab
from fasttab.preprocessing import base
from fasttab.preprocessing.base import ColumnPreprocessor
from fasttab.preprocessing.onnx_nodes import build_lookup_nodes

PROCS = [Categorify, FillMissing, Normalize]
TRAINING_ROW_COUNT = 320


class EncodeAngle(ColumnPreprocessor):
    """Replace an angle in radians by its sine and cosine."""

    kind = "angle"
    state_names = ("column",)

    def __init__(self, column=None):
        self.column = column

    def get_source_columns(self):
        return {f"{self.column}_sin": self.column, f"{self.column}_cos": self.column}

    def transform(self, to):
        table = get_lazy_table(to)
        for name, function in zip(self.get_source_columns(), (np.sin, np.cos)):
            table.set_column(name, function(table.read_numbers(self.column)))
        self.replace_feature(to, self.column, cont_names=list(self.get_source_columns()))

    def build_onnx_nodes(self, graph, columns):
        angle = graph.Cast(columns[self.column], to=graph.types.FLOAT)
        outputs = [graph.Cast(x, to=graph.types.DOUBLE) for x in (graph.Sin(angle), graph.Cos(angle))]
        return dict(zip(self.get_source_columns(), outputs))


class EncodeTargetMean(ColumnPreprocessor):
    """Replace `shop` by its mean target. A training row gets the mean of the other of two folds."""

    kind = "target_mean"
    state_names = ("levels", "target_means")

    def compute_means(self, codes, y):
        means = pd.Series(y).groupby(codes).mean()
        return means.reindex(range(len(self.levels) + 1), fill_value=y.mean()).to_numpy()

    def read_codes(self, to):
        return Vocab(self.levels).encode(get_lazy_table(to).read_column("shop")) + 1

    def fit(self, to):
        table = get_lazy_table(to)
        self.levels = Vocab.from_column(table.read_column("shop")).levels
        self.target_means = self.compute_means(self.read_codes(to), table.read_numbers(to.y_names[0])).tolist()

    def transform(self, to):
        get_lazy_table(to).set_column("shop_mean", np.take(self.target_means, self.read_codes(to)))
        self.replace_feature(to, "shop", cont_names=["shop_mean"])

    def fit_transform(self, to):
        super().fit_transform(to)
        table = get_lazy_table(to)
        codes = self.read_codes(to.train)
        y = table.read_numbers(to.y_names[0])[: to.split]
        values = table.read_numbers("shop_mean").copy()
        for fold_mask in (np.arange(to.split) % 2 == 0, np.arange(to.split) % 2 == 1):
            values[: to.split][fold_mask] = self.compute_means(codes[~fold_mask], y[~fold_mask])[codes[fold_mask]]
        table.set_column("shop_mean", values)

    def get_source_columns(self):
        return {"shop_mean": "shop"}

    def get_onnx_input_types(self):
        return {"shop": str}

    def build_onnx_nodes(self, graph, columns):
        codes = build_lookup_nodes(graph, columns["shop"], self.levels)
        return {"shop_mean": graph.Gather(np.array(self.target_means), codes)}


def make_frame():
    rng = np.random.default_rng(0)
    shop_indices = rng.integers(0, 4, 400)
    angles = rng.uniform(-50, 50, 400)
    df = pd.DataFrame({"shop": np.array(list("abcd"))[shop_indices], "angle": angles})
    return df.assign(angle=df.angle.mask(df.index == 3), y=shop_indices + 2 * np.sin(angles))


def make_angle_loaders(df, procs):
    return make_loaders(df, procs=procs, cat_names=["shop"], cont_names=["angle"])


@pytest.fixture(scope="module")
def trained_learner():
    return make_learner(make_angle_loaders(make_frame(), [*PROCS, EncodeAngle("angle"), EncodeTargetMean]), 10)


def test_model_trains_on_the_output_columns(trained_learner):
    df = make_frame()[TRAINING_ROW_COUNT:]
    assert (trained_learner.predict_df(df.drop(columns="y")).y - df.y).abs().mean() < 0.3
    assert trained_learner.encoder.source_columns == {
        "angle_sin_na": "angle",
        "angle_cos_na": "angle",
        "angle_sin": "angle",
        "angle_cos": "angle",
        "shop_mean": "shop",
    }


@pytest.mark.parametrize("suffix", ["safetensors", "pkl"])
def test_stored_model_gives_the_same_predictions(trained_learner, suffix, monkeypatch):
    path = f"model.{suffix}"
    df = make_frame()
    trained_learner.export(path)
    assert_frame_equal(load_learner(path).predict_df(df), trained_learner.predict_df(df), **CROSS_DEVICE_TOLERANCE)
    monkeypatch.delitem(base._REGISTRY, "angle")
    with pytest.raises(ValueError, match="kind='angle'"):
        load_learner(path)


def test_onnx_graph_gives_the_same_predictions(trained_learner):
    df = make_frame().replace({"d": "unknown"})
    session = onnxruntime.InferenceSession(trained_learner.export_onnx())
    (actual,) = session.run(None, {"shop": df.shop.tolist(), "angle": df.angle.to_numpy()})
    np.testing.assert_allclose(actual, trained_learner.predict_df(df).y, atol=1e-3)


def test_fit_transform_cross_fits_only_the_training_rows():
    df = make_frame()
    train = df[:TRAINING_ROW_COUNT]
    dls = make_angle_loaders(df, [FillMissing, EncodeTargetMean])
    fold_means = train.groupby([train.index % 2, "shop"]).y.mean()
    out_of_fold = [fold_means[1 - index % 2, shop] for index, shop in train.shop.items()]
    expected = df.shop.map(train.groupby("shop").y.mean())
    np.testing.assert_allclose(dls.train.items.shop_mean, out_of_fold, atol=1e-6)
    np.testing.assert_allclose(dls.valid.items.shop_mean, expected[TRAINING_ROW_COUNT:], atol=1e-6)
    np.testing.assert_allclose(dls.test_dl(df).items.shop_mean, expected, atol=1e-6)


def test_preprocessor_works_in_a_stock_table():
    df = make_frame().dropna()
    splits = list(range(300)), list(range(300, len(df)))
    to = stock.TabularPandas(df, EncodeAngle("angle"), cont_names="angle", splits=splits, reduce_memory=False)
    assert to.cont_names == ["angle_sin", "angle_cos"]
    np.testing.assert_allclose(to.items.angle_sin, np.sin(df.angle))


def test_onnx_export_requires_build_onnx_nodes():
    class NegateAngle(ColumnPreprocessor):
        kind = "negate_angle"

        def transform(self, to):
            get_lazy_table(to).derive_column("angle", "angle", np.negative)

    with pytest.raises(ValueError, match="NegateAngle.build_onnx_nodes"):
        make_learner(make_angle_loaders(make_frame(), [*PROCS, NegateAngle])).export_onnx()


def test_duplicate_kind_is_rejected():
    with pytest.raises(ValueError, match="'normalize', which Normalize already uses"):

        class Standardize(ColumnPreprocessor):
            kind = "normalize"


def test_subclass_without_kind_uses_fastai_dispatch_and_is_pickled():
    class FillWithZero(FillMissing):
        def encodes(self, to):
            to["angle"] = to["angle"].fillna(0)

    df = make_frame()
    learn = make_learner(make_angle_loaders(df, [FillWithZero]))
    assert learn.dls.train.items.angle[3] == 0 and learn.dls.cat_names == ["shop"]
    learn.export("model.pkl")
    assert_frame_equal(load_learner("model.pkl").predict_df(df), learn.predict_df(df), **CROSS_DEVICE_TOLERANCE)
    for export in (learn.export_onnx, lambda: learn.export("model.safetensors")):
        with pytest.raises(ValueError, match="FillWithZero"):
            export()


def test_normalize_still_applies_to_images():
    images = stock.TensorImage(torch.full((2, 3, 4, 4), 5.0))
    labels = torch.tensor([0, 1])
    normalized_images, same_labels = Normalize.from_stats([1.0] * 3, [2.0] * 3, cuda=False)((images, labels))
    assert_close(normalized_images, torch.full_like(images, 2))
    assert same_labels is labels
