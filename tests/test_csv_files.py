"""A CSV file, as people and spreadsheets save it, gives the table of the clean file or an error."""

import gzip
import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

from fasttab.all import TabularDataLoaders
from fasttab.columns.csv_reader import read_csv
from fasttab.utils.limits import LIMITS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def make_rent_frame(row_count=60):
    rng = np.random.default_rng(0)
    columns = {
        "town": rng.choice(["Köln", "Graz", "St. Gallen, SG"], row_count),
        "rent": rng.uniform(300, 9000, row_count).round(2),
        "visits": rng.integers(200, 4000, row_count),
        "lift": rng.random(row_count) < 0.5,
        "y": rng.integers(-20, 100, row_count) / 4,
    }
    return pd.DataFrame(columns)


FRAME = make_rent_frame()
CLEAN = FRAME.to_csv(index=False)
HEADER, *ROWS = CLEAN.splitlines(True)
SWAPPED_MARKS = str.maketrans(",.", ".,")


def format_columns(sep=",", **formatters):
    return FRAME.assign(**{name: FRAME[name].map(f) for name, f in formatters.items()}).to_csv(index=False, sep=sep)


def format_german(number):
    return f"{number:,}".translate(SWAPPED_MARKS)


def format_totals(label, df=FRAME, statistic="sum"):
    return ",".join([label, *(f"{df[n].agg(statistic):.3f}" if n != "lift" else "" for n in list(df)[1:])]) + "\n"


def load_text(text, **options):
    return TabularDataLoaders.from_csv(io.StringIO(text), **{"y_names": "y", "valid_pct": 0, **options})


def read_text(text, **options):
    return read_csv(io.StringIO(text), ["y"], **options)


VARIANTS = {
    "title": "Rents\n" + CLEAN,
    "padded title": 'Rents,,,,\n"Two\nlines",,,,\n,,,,\n' + CLEAN,
    "metadata": "Target,y\nExported,1 May 2024\n# Source: a; b\n\n" + CLEAN,
    "group header": "Place,Amounts,,Other,\n" + CLEAN,
    "sep line": "sep=:\n" + FRAME.to_csv(index=False, sep=":"),
    "trailing separators": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "units": HEADER + ",[EUR],per year,,km\n" + "".join(ROWS),
    "repeated header": HEADER + "".join(ROWS[:30]) + HEADER + "".join(ROWS[30:]),
    "notes": CLEAN + ",,,,\nSource: survey,,,,\n(60 rows)\n",
    "total": CLEAN + format_totals("Total"),
    "unlabelled total": CLEAN + format_totals(""),
    "leading total": HEADER + format_totals("All towns") + "".join(ROWS),
    "total and mean": CLEAN + format_totals("Summe") + format_totals("Average", statistic="mean"),
    "mean": CLEAN + format_totals("Mean", statistic="mean"),
    "subtotals": HEADER
    + "".join("".join(ROWS[i : i + 20]) + format_totals("Subtotal", FRAME[i : i + 20]) for i in (0, 20, 40))
    + format_totals("Grand Total"),
    "decimal comma": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal comma": FRAME.to_csv(index=False, decimal=","),
    "German": format_columns(";", rent=format_german, visits=format_german, y=format_german),
    "French": format_columns("\t", rent=lambda x: format_german(x).replace(".", "\u202f") + "\u00a0€"),
    "Swiss": format_columns(rent=lambda x: f"CHF {x:,}".replace(",", "’")),
    "thousands commas": format_columns(rent="{:,}".format, visits="{:,}".format),
    "thousands points": format_columns(";", visits=format_german),
    "accounting": format_columns(rent="${:,.2f}".format, y=lambda x: f"(${-x})" if x < 0 else f"${x}" if x else "$ -"),
    "currency total": format_columns(rent="${:,.2f}".format) + f'Total,"${FRAME.rent.sum():,.2f}",,,\n',
    "percent": format_columns(y="{:.0%}".format),
    "units in cells": format_columns(rent="{} m²".format),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_tensors_of_the_clean_frame(name):
    expected = TabularDataLoaders.from_df(FRAME, y_names="y", valid_pct=0).train_ds
    actual = load_text(VARIANTS[name]).train_ds
    assert list(actual.x_names) == list(expected.x_names)
    assert_close(tuple(actual.tensors()), tuple(expected.tensors()))


@pytest.mark.parametrize("name", ["quoted decimal comma", "French", "thousands commas", "accounting", "percent"])
def test_frame_read_by_pandas_is_encoded_as_in_training(name):
    dls = load_text(VARIANTS[name])
    df = pd.read_csv(io.StringIO(VARIANTS[name]), sep="\t" if name == "French" else ",")
    for rows in (slice(None), slice(0, 1), slice(1, 2)):
        assert_close(tuple(dls.test_dl(df[rows]).dataset.tensors()), tuple(t[rows] for t in dls.train_ds.tensors()))


def test_thousands_points_that_pandas_read_as_decimals_are_rejected():
    dls = load_text(VARIANTS["thousands points"])
    with pytest.raises(ValueError, match="'visits'.*thousands='.'"):
        dls.test_dl(pd.read_csv(io.StringIO(VARIANTS["thousands points"]), sep=";"))


def test_clean_file_equals_the_result_of_pandas():
    rng = np.random.default_rng(0)
    df = make_rent_frame(200).assign(
        rating=[*rng.choice(["Average", "Good", "Total"], 199), "Average"],
        bmi=[f"{x:.3f}" for x in rng.uniform(15, 40, 200)],
        carat=[f"{x:g}" for x in rng.integers(8, 40, 200) / 8],
        note=rng.choice(['5" screen', "a,b,c,d,e,f,g,h,i,j\nsecond line", ",", None], 200),
        rare=[1, 1, 1] + [0] * 196 + [3],
        big=2**60 + np.arange(200),
    )
    for text in (df.to_csv(index=False), df[:2].to_csv(index=False), df[["y"]].to_csv(index=False)):
        assert_frame_equal(read_text(text), pd.read_csv(io.StringIO(text)))


def test_compressed_file_uri_and_stream_are_read():
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    content = VARIANTS["padded title"].encode()
    Path("rows.csv.gz").write_bytes(gzip.compress(content))
    for source in ("rows.csv.gz", Path("rows.csv.gz").resolve().as_uri(), Pipe(content)):
        assert_frame_equal(read_csv(source, ["y"]), read_text(CLEAN))


@pytest.mark.parametrize(
    "options",
    [
        {"usecols": [1, 4]},
        {"header": None, "skiprows": 1},
        {"header": 0, "names": list("abcdy")},
        {"dtype": {"visits": str, "town": "category"}},
        {"dtype": str},
        {"converters": {"visits": lambda text: "0" + text}},
        {"skiprows": [1, 2], "nrows": 5},
        {"skipfooter": 2, "engine": "python"},
        {"sep": None, "engine": "python"},
        {"na_values": ["Graz"]},
    ],
    ids=" ".join,
)
def test_explicit_options_keep_their_meaning(options):
    assert_frame_equal(read_text(CLEAN, **options), pd.read_csv(io.StringIO(CLEAN), **options))


@pytest.mark.parametrize("marker", ["#DIV/0!", "#VALUE!", "#N/A", "#####", "?", "-"])
def test_error_cell_is_a_missing_value(marker):
    df = FRAME.assign(y=FRAME.y.round() % 5, rent=FRAME.rent.mask(FRAME.index == 5))
    df.loc[7, "y"] = np.nan
    assert_frame_equal(read_text(df.to_csv(index=False, na_rep=marker)), read_text(df.to_csv(index=False)))


@pytest.mark.parametrize("prefix_count", [0, 1500])
def test_codes_stay_exact_wherever_they_first_occur(prefix_count):
    rows = ["7,90210,980,1.5"] * prefix_count + [
        ",01234,1.250,2",
        f"{2**60 + 1},10115,875,3",
        f"{2**60 + 2},10115,640,4",
    ]
    df = read_text("\n".join(["shop,zip,rent,y", *rows]).replace(",1.5", ",1"))[-3:]
    assert list(df.shop[1:]) == [str(2**60 + 1), str(2**60 + 2)]
    assert (df.zip.iloc[0], df.rent.iloc[0]) == ("01234", "1.250")


def test_codes_are_categorical_and_match_the_integers_of_pandas():
    text = FRAME.assign(zip=["01234", "90210"] * 30, shop=[2**60 + 1, 2**60 + 2, 2**60 + 3] * 20).to_csv(index=False)
    dls = load_text(text)
    assert [len(dls.classes[name]) for name in ("zip", "shop")] == [3, 4]
    assert_close(dls.test_dl(pd.read_csv(io.StringIO(text))).dataset.tensors()[0], dls.train_ds.tensors()[0])


def test_na_among_codes_is_a_level_even_if_pandas_reads_it_as_missing():
    text = FRAME.assign(region=["NA", "EU", "APAC"] * 20, y=["US", "NA"] * 30).to_csv(index=False)
    dls = load_text(text)
    assert list(dls.vocab) == ["NA", "US"] and "NA" in dls.classes["region"]
    assert_close(dls.test_dl(pd.read_csv(io.StringIO(text))).dataset.tensors()[0], dls.train_ds.tensors()[0])


def test_na_among_words_is_a_missing_label_and_is_reported():
    with pytest.warns(UserWarning, match="'y' has 'NA'.*keep_default_na"):
        assert list(load_text(FRAME.assign(y=["yes", "no", "NA"] * 20).to_csv(index=False)).vocab) == ["no", "yes"]


@pytest.mark.parametrize("mark", ['"', '""""'])
@pytest.mark.parametrize("indices", [[3], [3, 4], [3, 40], [3, 9, 40]], ids=str)
def test_ditto_mark_repeats_the_value_above(mark, indices):
    df = FRAME.assign(town=["a", "b", "c"] * 20)
    text = df.assign(town=df.town.mask(df.index.isin(indices), "@")).to_csv(index=False).replace("@", mark)
    with pytest.warns(UserWarning, match="'town' has the ditto mark"):
        assert list(read_text(text).town) == list(df.town.mask(df.index.isin(indices)).ffill())


@pytest.mark.parametrize("cells", [('",q', 'p,"'), ('p,"', '",q'), ('","', '","'), ('"big,q', '12",q')], ids=str)
def test_unescaped_quotes_lose_no_row(cells):
    rows = [f"{i},{dict(zip((3, 9), cells)).get(i, 'p,q')},{i}" for i in range(20)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Column .* has the ditto mark")
        assert list(read_text("\n".join(["a,b,c,y", *rows])).y) == list(range(20))


def test_repeated_feature_name_keeps_both_columns():
    with pytest.warns(UserWarning, match="repeats 'rent'"):
        assert list(read_text(CLEAN.replace("visits", "rent"))) == ["town", "rent", "rent.1", "lift", "y"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("visits", "y"), "more than one column named 'y'"),
        (HEADER + 'Graz,1,2,",3\nGraz,1,2,True,3\nGraz,1,2,",3\n' + "".join(ROWS), "quote"),
        ("a;y\n1.250;1\n3.400;2\n", "'a' has numbers such as '1.250'.*decimal="),
        ('a,y\n"1,250",1\n"3,400",2\n', "'a' contains '1,250'.*decimal="),
        (format_columns(rent=lambda x: f"{'$€'[x > 7000]}{x}"), "'rent' contains '€.*one unit"),
        (format_columns(rent=lambda x: f"{x}{'%' * (x > 1000)}"), "'rent' has values in '%'"),
        (",".join(map(str, range(LIMITS["columns"] + 1))) + '\n"', "50,001 columns"),
    ],
    ids=range(7),
)
def test_error_names_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        load_text(text)


@pytest.mark.parametrize(("decimal", "expected"), [(",", [1250, 3400]), (".", [1.25, 3.4])])
def test_decimal_option_resolves_the_ambiguity(decimal, expected):
    labels = load_text("a;y\n1;1.250\n2;3.400\n5;2.100\n", decimal=decimal).train_ds.tensors()[2]
    assert labels[:2, 0].tolist() == pytest.approx(expected)
