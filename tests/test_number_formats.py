"""Text in a numeric column has one value, in training, in prediction and in a stored model."""

import numpy as np
import pandas as pd
import pytest
from helpers import CROSS_DEVICE_TOLERANCE, make_learner, make_loaders, make_table
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

from fasttab.all import Categorify, FillMissing, Normalize, TabularProc, load_learner
from fasttab.columns.values import as_column, as_numbers, infer_number_format


def parse_texts(texts):
    column = as_column(pd.Series(texts))
    return as_numbers(column, "x", infer_number_format(column, "x")).tolist()


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,", "'.", "\u00a0."]),
    st.sampled_from(["{}", "${}", "{} €", "EUR {}", "R$ {}", "{} kg", "{}°C"]),
)
def test_formatted_amounts_round_trip(cents, marks, template):
    texts = [template.format(f"{n / 100:,.2f}".translate(str.maketrans(",.", marks))) for n in [*cents, 150]]
    assert parse_texts(texts)[:-1] == pytest.approx([n / 100 for n in cents])


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["59:30", "1:02:10"], [3570, 3730]),
        (["1:02.5", "0:59.0"], [62.5, 59]),
        (["08:30", "17:45:30"], [30600, 63930]),
        (["12,34,567", "1,250"], [1234567, 1250]),
        (["1.250", "0.750", "2"], [1.25, 0.75, 2]),
        (["27.900", "33.770", "999"], [27.9, 33.77, 999]),
        (["1,5", "2.5"], [1.5, 2.5]),
    ],
    ids=str,
)
def test_other_values_of_the_column_resolve_an_ambiguous_one(texts, expected):
    assert parse_texts(texts) == expected


@pytest.mark.parametrize("texts", [["12:30", "1:02:10"], ["1,5", "2.5", "1.250"], ["1.2k", "3k", "500"]], ids=str)
def test_ambiguous_column_is_rejected(texts):
    with pytest.raises(ValueError, match="Column 'x'"):
        parse_texts(texts)


def test_stored_model_parses_one_row_with_the_training_format():
    seconds = np.arange(3000, 3800, 2)
    df = make_table().assign(x=lambda d: (d.x + 10).round(3), z=seconds)
    times = [f"{s // 60}:{s % 60:02}" if s < 3600 else f"1:{s // 60 - 60:02}:{s % 60:02}" for s in seconds]
    texts = df.assign(x=[f"{x:g}".replace(".", ",") for x in df.x], z=times)
    learn = make_learner(make_loaders(texts), 1)
    assert_close(tuple(learn.dls.valid.one_batch()), tuple(make_loaders(df).valid.one_batch()))
    learn.export("model.safetensors")
    assert_frame_equal(
        load_learner("model.safetensors").predict_df({"g": "ant", "x": "9,125", "z": "59:30"}),
        learn.predict_df({"g": "ant", "x": 9.125, "z": 3570}),
        **CROSS_DEVICE_TOLERANCE,
    )


@pytest.mark.parametrize("text", ["12%", "1,250", "7 kg"])
def test_text_whose_scale_is_unknown_is_rejected_at_prediction(text):
    with pytest.raises(ValueError, match=f"'x'.*'{text}'"):
        make_loaders().test_dl({"g": "ant", "x": text, "z": 0})


def test_custom_proc_receives_the_raw_text():
    class RemoveCurrency(TabularProc):
        def encodes(self, to):
            to["x"] = to.items.x.str.removeprefix("$").astype(float)

    procs = [RemoveCurrency, Categorify, FillMissing, Normalize]
    dls = make_loaders(make_table().assign(x=lambda d: d.x.map("${}".format)), procs=procs)
    assert_close(tuple(dls.valid.one_batch()), tuple(make_loaders().valid.one_batch()))


def make_censored_frame():
    df = make_table().assign(y=lambda d: 3 * d.x)
    return df.assign(x=np.select([df.x < -1.2, df.x > 1.2], ["<-1.2", ">1.2"], df.x.round(3).astype(str)))


@pytest.mark.filterwarnings("error::UserWarning:fasttab")
def test_words_among_numbers_keep_their_information():
    df = make_censored_frame()
    learn = make_learner(make_loaders(df), 8)
    predictions = learn.predict_df({"g": ["ant"] * 4, "x": ["<-1.2", "-0.5", "0.5", ">1.2"], "z": [0] * 4}).y
    assert predictions.tolist() == pytest.approx([-5, -1.5, 1.5, 5], abs=1)
    assert learn.predict_df({"g": "ant", "x": "pending", "z": 0}).y.notna().all()
    assert len(learn.cross_validate(2, fit=lambda fold: fold.fit(1)).scores) == 2


def test_onnx_model_reads_words_among_numbers_and_the_level_na():
    onnxruntime = pytest.importorskip("onnxruntime")
    df = make_censored_frame().replace({"g": {"ant": "NA"}})
    learn = make_learner(make_loaders(df), 1)
    inputs = {"g": df.g.replace("NA", "").to_numpy(object), "x": df.x.to_numpy(object), "z": df.z.to_numpy()}
    (predictions,) = onnxruntime.InferenceSession(learn.export_onnx()).run(["y"], inputs)
    np.testing.assert_allclose(predictions, learn.predict_df(df).y, atol=1e-3)


def test_mistyped_number_in_a_validation_row_is_missing_and_reported():
    df = make_table().astype({"x": object})
    with pytest.warns(UserWarning, match="'x'.*'ca. 12'"):
        dls = make_loaders(df.assign(x=df.x.mask(df.index == 399, "ca. 12")))
    assert_close(dls.valid.one_batch()[1], make_loaders(df.assign(x=df.x.mask(df.index == 399))).valid.one_batch()[1])


def test_total_row_in_a_frame_is_reported():
    df = make_table().assign(x=lambda d: d.x.abs())
    with pytest.warns(UserWarning, match="last row of df is the total"):
        make_loaders(pd.concat([df, df[["x", "z", "y"]].sum().to_frame().T], ignore_index=True))
