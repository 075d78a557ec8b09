"""The encoding of a value is independent of its dtype, unit and spelling."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import CROSS_DEVICE_TOLERANCE, make_learner, make_loaders, make_table
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

from fasttab.all import CategoryBlock, TabularDataLoaders, add_datepart, df_shrink, load_learner
from fasttab.columns.values import Vocab


def make_mixed_type_frame(row_count=120):
    rng = np.random.default_rng(0)
    df = make_table(row_count).assign(
        x=lambda d: (d.x * 8).round() / 8,
        code=rng.choice([1, 2, 30], row_count),
        tenth=rng.choice([0.1, 0.2], row_count),
        big=rng.choice([2**60, 2**60 + 1], row_count),
        flag=rng.random(row_count) < 0.5,
        when=pd.Timestamp("2023-11-20") + pd.to_timedelta(rng.integers(0, 2000, row_count), unit="h"),
        wait=pd.to_timedelta(rng.integers(0, 9000, row_count), unit="s"),
    )
    df.loc[[2, 100], ["g", "x", "when", "wait"]] = None
    return df.drop(columns="z")


def reverse_categories(cells):
    return pd.Series(pd.Categorical(cells, categories=sorted(cells.dropna().unique(), reverse=True)), cells.index)


def convert_to_strings(cells):
    return cells.map(str, na_action="ignore")


COLUMN_NAMES = {"cat_names": ["g", "code", "tenth", "big", "flag"], "cont_names": ["x", "when", "wait"]}
COMMON_CONVERSIONS = [
    lambda s: s,
    lambda s: s.astype(object),
    reverse_categories,
    convert_to_strings,
    lambda s: s.convert_dtypes(),
]
COMMON_CONVERSIONS += [lambda s: s.convert_dtypes(dtype_backend="pyarrow")]
CONVERSIONS = {
    "g": [*COMMON_CONVERSIONS, "string", lambda s: " " + s + " "],
    "x": [*COMMON_CONVERSIONS, "float32", "Float32"],
    "code": [*COMMON_CONVERSIONS, "int8", "uint64", "float32", lambda s: convert_to_strings(s.astype(float))],
    "tenth": [*COMMON_CONVERSIONS, "float32", lambda s: s.astype("float32").astype(float)],
    "big": [*COMMON_CONVERSIONS, "uint64"],
    "flag": [*COMMON_CONVERSIONS, "int64", "float64"],
    "when": [*COMMON_CONVERSIONS, "datetime64[s]", "datetime64[ns]"],
    "wait": [*COMMON_CONVERSIONS, "timedelta64[ms]", lambda s: s.dt.total_seconds()],
}


@st.composite
def draw_equivalent_frame(draw):
    df = make_mixed_type_frame()
    for name, conversions in CONVERSIONS.items():
        conversion = conversions[draw(st.integers(0, len(conversions) - 1))]
        df[name] = df[name].astype(conversion) if isinstance(conversion, str) else conversion(df[name])
    index = draw(
        st.sampled_from(
            [df.index, df.index[::-1], pd.Index(["same"] * len(df)), pd.date_range("2020", periods=len(df))]
        )
    )
    return df[draw(st.permutations(list(df)))].set_axis(index)


@pytest.fixture(scope="module")
def trained_learner():
    return make_learner(make_loaders(make_mixed_type_frame(), ["y", "label"], **COLUMN_NAMES), 2)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(draw_equivalent_frame())
def test_dtypes_order_and_index_never_change_a_prediction(trained_learner, df):
    assert_frame_equal(
        trained_learner.predict_df(df), trained_learner.predict_df(make_mixed_type_frame()).set_axis(df.index)
    )


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(draw_equivalent_frame())
def test_dtypes_order_and_index_never_change_the_fitted_encoder(trained_learner, df):
    dls = make_loaders(df, ["y", "label"], **COLUMN_NAMES)
    assert_close(
        tuple(dls.test_dl(make_mixed_type_frame()).one_batch()),
        tuple(trained_learner.dls.test_dl(make_mixed_type_frame()).one_batch()),
    )


def test_levels_match_case_insensitively(trained_learner):
    df = make_mixed_type_frame()
    assert_frame_equal(trained_learner.predict_df(df.assign(g=df.g.str.title())), trained_learner.predict_df(df))
    with pytest.warns(UserWarning, match="'g' has both 'Cow' and 'cow'"):
        make_loaders(make_table().replace("bee", "Cow"))


SPELLINGS = st.text("aAbß01.+ \n_", max_size=3) | st.sampled_from(["true", "inf", "Infinity", "1e1", "10", "nan"])


@given(st.lists(SPELLINGS, max_size=8), st.lists(SPELLINGS, max_size=8))
def test_value_matches_exact_level_or_unique_canonical_level(levels, values):
    def canonicalize_text(text):
        try:
            number = float({"true": "1"}.get(text, text.replace("_", "x")))
        except ValueError:
            return text.casefold()
        return text.casefold() if number != number else number

    vocab = Vocab.from_column(pd.Series(levels, dtype=object))
    keys = [level.strip() for level in vocab.levels]
    assert keys == sorted({level.strip() for level in levels} - {""})
    for value, index in zip(map(str.strip, values), vocab.encode(values * 1000)):
        canonical_value = canonicalize_text(value)
        matches = [k for k in keys if k == value] or [k for k in keys if canonicalize_text(k) == canonical_value]
        assert index == (keys.index(matches[0]) if len(matches) == 1 else -1)


def test_nearly_equal_values_remain_distinct(trained_learner):
    assert [len(trained_learner.dls.classes[name]) for name in ("tenth", "big")] == [3, 3]
    assert make_loaders(make_table().assign(z=1.7e9 + np.arange(400.0))).train.conts.z.nunique() == 320


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        df_shrink,
        lambda df: pl.from_pandas(df).with_columns(pl.col("g").cast(pl.Categorical)),
        lambda df: df.to_dict("records"),
        lambda df: df.to_dict("list"),
    ],
    ids=range(6),
)
def test_table_containers_are_equivalent(trained_learner, convert):
    assert_frame_equal(
        trained_learner.predict_df(convert(make_mixed_type_frame())),
        trained_learner.predict_df(make_mixed_type_frame()),
    )
    dls = TabularDataLoaders.from_df(
        convert(make_mixed_type_frame()), y_names=["y", "label"], valid_idx=range(96, 120), **COLUMN_NAMES
    )
    assert_close(tuple(dls.valid.one_batch()), tuple(trained_learner.dls.valid.one_batch()))


def test_large_nullable_arrow_integers_remain_distinct():
    rows = pa.table({"big": [2**60, 2**60 + 1, None] * 4, "y": np.arange(12.0)})
    for data in (rows, pl.from_arrow(rows)):
        assert len(TabularDataLoaders.from_df(data, cat_names="big", y_names="y", valid_pct=0).classes["big"]) == 3


def test_single_row_containers_are_equivalent(trained_learner):
    df = make_mixed_type_frame()
    for i in (0, 2):
        for row in (df.iloc[i], df.iloc[i].to_dict(), [df.iloc[i]]):
            assert_frame_equal(
                trained_learner.predict_df(row).set_axis([i]), trained_learner.predict_df(df).iloc[[i]], atol=1e-5
            )
    assert (
        list(trained_learner.predict_df(df[:0]))
        == list(trained_learner.predict_df([]))
        == list(trained_learner.predict_df(df))
    )


def test_labels_match_by_value():
    df = make_table()
    learn = make_learner(make_loaders(df, "label"), 4)
    low = df[df.label == "low"]
    scores = [learn.validate(dl=learn.dls.test_dl(rows))[1] for rows in (low, low.astype({"label": "category"}))]
    assert scores[0] == scores[1] > 0.9
    assert len(learn.dls.test_dl(df.assign(label=None)).one_batch()) == 2


@pytest.mark.parametrize(
    "labels",
    [
        lambda high: high,
        lambda high: high.astype("int8") * 7,
        lambda high: high.astype("Int64").mask(high.index == 1),
        lambda high: high.astype("boolean").mask(high.index == 1),
        lambda high: high.astype(float).mask(high.index == 1),
        lambda high: high.map({True: "a", False: "b"}).astype("string"),
        lambda high: pd.Categorical(high.map({True: "a", False: "b"}), ["b", "unused", "a"], ordered=True),
        lambda high: pd.cut(high * 1.0, 2),
        lambda high: high.map({True: " >50K", False: " <=50K"}).astype("category"),
    ],
    ids=range(9),
)
def test_predicted_labels_preserve_their_dtype(labels):
    df = make_table().assign(label=lambda d: labels(d.g == "cow"))
    make_learner(make_loaders(df, "label"), 3).export("model.safetensors")
    pd.testing.assert_series_equal(load_learner("model.safetensors").predict_df(df).label[2:], df.label[2:])


def test_an_explicit_vocab_sets_the_order():
    learn = make_learner(make_loaders(y="label", y_block=CategoryBlock(vocab=["low", "high"], sort=False)), 4)
    row, code, probs = learn.predict(pd.Series({"g": "cow", "x": 2.0, "z": 0.0}))
    assert (row.items.label[0], int(code), list(learn.dls.vocab)) == ("high", 1, ["low", "high"]) and probs[1] > 0.9
    with pytest.raises(ValueError, match="'high', which is not in vocab"):
        make_loaders(make_table().astype({"label": object}), "label", y_block=CategoryBlock(vocab=["low", "mid"]))


def test_a_class_only_in_validation_is_masked():
    df = make_table()
    df.loc[399, "label"] = "unseen"
    with pytest.warns(UserWarning, match="unseen"):
        learn = make_learner(make_loaders(df, "label"), 4)
    assert list(learn.dls.vocab) == ["high", "low"] and learn.recorder.values[-1][-1] > 0.9


def make_date_frame(zone=None):
    when = pd.Series(pd.date_range("2024-01-01", periods=400, freq="7h", tz=zone))
    return pd.DataFrame({"when": when, "y": 5.0 * (when.dt.day_of_week >= 5) + np.arange(400) / 100})


def test_dates_are_expanded_and_learned():
    df = make_date_frame("Europe/Berlin")
    learn = make_learner(make_loaders(df, valid_pct=0.2, seed=0), 15)
    pred = learn.predict_df(df)
    assert (pred.y - df.y).abs().mean() < 0.4
    learn.export("model.safetensors")
    assert_frame_equal(
        load_learner("model.safetensors").predict_df(df.assign(when=df.when.dt.tz_convert("UTC"))),
        pred,
        **CROSS_DEVICE_TOLERANCE,
    )
    assert learn.predict_df({"when": [pd.NaT, None]}).y.between(0, 9).all()
    with pytest.raises(ValueError, match="'when'.*zone"):
        learn.predict_df(make_date_frame())


def test_add_datepart_does_not_depend_on_the_unit():
    parts = [
        add_datepart(make_date_frame().assign(when=lambda d, u=u: d.when.dt.as_unit(u)), "when")
        for u in ("s", "ms", "ns")
    ]
    assert {p.whenElapsed[0] for p in parts} == {pd.Timestamp("2024-01-01").timestamp()}


def format_csv(df=None, **options):
    return (CSV_FRAME if df is None else df).to_csv(index=False, **options)


CSV_FRAME = (
    make_table(100)
    .drop(columns="label")
    .assign(x=lambda d: (d.x * 2000).round(1), day=pd.date_range("2024-01-01", periods=100))
)


@pytest.mark.parametrize("classes", [[0, 1], ["Mild", "None"]])
def test_from_csv_preserves_classes(classes):
    file = io.StringIO(format_csv(CSV_FRAME.assign(y=classes * 50)) + ",,,,\n")
    assert list(TabularDataLoaders.from_csv(file, y_names="y").vocab) == classes


def test_numeric_target_as_text_never_silently_becomes_classes():
    with pytest.warns(UserWarning, match="'y'"):
        make_loaders(make_table().assign(y=[str(i % 40) for i in range(400)]))


def load_csv_tensors(content, **options):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    return TabularDataLoaders.from_csv(file, y_names="y", valid_pct=0, seed=0, **options).train_ds.tensors()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff" + format_csv(lineterminator="\r\n"), {}),
        ("\n" + format_csv().replace("\n", "\n\n,,,,\n"), {}),
        (format_csv().replace(",", " , "), {}),
        (format_csv().replace("\n", ",\n"), {}),
        (format_csv(CSV_FRAME.rename(columns=lambda c: f" {c.upper()} ")), {}),
        (format_csv(date_format="%d/%m/%Y"), {}),
        (format_csv(date_format="%m/%d/%y"), {}),
        (format_csv(date_format="%d %b %Y"), {}),
        (format_csv(date_format="%B %d, %Y"), {}),
        (format_csv(quoting=1), {}),
        (format_csv(sep=";", decimal=","), {"sep": ";", "decimal": ","}),
        (format_csv(sep=";", quoting=1), {}),
        (format_csv(sep="\t").encode("utf-16"), {"encoding": "utf-16"}),
        (format_csv() + "Total,1,2,3,\n", {"skipfooter": 1}),
        ("Report\n" + format_csv(), {"skiprows": 1}),
    ],
    ids=range(15),
)
def test_csv_dialects_give_the_same_tensors(content, options):
    expected = TabularDataLoaders.from_df(CSV_FRAME, y_names="y", valid_pct=0, seed=0).train_ds.tensors()
    assert all(map(torch.allclose, load_csv_tensors(content, **options), expected))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv(date_format="%y-%m-%d"), "year is ambiguous"),
        (format_csv(CSV_FRAME[:12], date_format="%d/%m/%Y"), "day or the month first"),
        (format_csv().encode("utf-16"), "encoding"),
        (format_csv() + "bee,1,500.5,0.1,2.0,2024-01-01\n", "line 102"),
        ("", "is empty"),
    ],
    ids=range(5),
)
def test_ambiguous_csv_error_states_the_cause(content, message):
    with pytest.raises(ValueError, match=message):
        load_csv_tensors(content)
