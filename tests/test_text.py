"""Text columns are inferred, cross-fitted, stored and explained."""

import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import make_learner, make_loaders
from pandas.testing import assert_frame_equal
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

import fasttab.all as ft
from fasttab.archs.registry import BUILT_IN
from fasttab.columns.ngrams import MAX_TEXT_LENGTH, hash_ngrams

LATIN, CYRILLIC, HAN = ord("a"), ord("\u0430"), ord("\u4e00")


def make_reviews(row_count=1000, first_letter=LATIN, seed=0):
    """Eight of 300 words in each review. `y` is the sum of their weights, so no few words determine it."""
    vocabulary_rng, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    shape, letter_count, separator = ((300, 2), 2000, "") if first_letter == HAN else ((300, 6), 26, " ")
    letters = first_letter + vocabulary_rng.integers(letter_count, size=shape)
    words = np.array(["".join(map(chr, word)) for word in letters])
    indices = rng.integers(300, size=(row_count, 8))
    y = vocabulary_rng.normal(size=300)[indices].sum(1) / 8**0.5
    return pd.DataFrame(
        {"review": [separator.join(row) for row in words[indices]], "x": rng.normal(size=row_count), "y": y}
    )


@pytest.mark.parametrize("first_letter", [LATIN, CYRILLIC, HAN])
def test_inferred_text_matches_a_sparse_linear_model(first_letter):
    train, test = (make_reviews(1500, first_letter, seed).assign(y=lambda d: d.y > 0) for seed in (0, 1))
    reference = make_pipeline(TfidfVectorizer(analyzer="char", ngram_range=(2, 4)), LogisticRegression())
    expected = roc_auc_score(test.y, reference.fit(train.review, train.y).predict_proba(test.review)[:, 1])
    actual = roc_auc_score(test.y, make_learner(make_loaders(train, valid_pct=0), 4).predict_df(test).y_proba_True)
    assert expected > 0.8 and actual > expected - 0.02


@pytest.mark.parametrize("arch", BUILT_IN)
def test_every_architecture_uses_text(arch):
    learn = make_learner(make_loaders(make_reviews()), 6, 0.1 if arch == "node" else 1e-2, arch)
    assert learn.validate()[1] < 0.75  # 1 without the text


@pytest.mark.parametrize("entry_point", ["from_df", "with_rows", "from_parquet", "copies", "sampled"])
def test_training_rows_do_not_see_their_labels(entry_point, monkeypatch):
    df = make_reviews(600).assign(y=np.random.default_rng(5).normal(size=600))
    if entry_point == "sampled":
        monkeypatch.setattr("fasttab.preprocessing.text._MAX_FITTED_LENGTH", 15_000)
    dls = make_loaders(pd.concat([df] * 3, ignore_index=True) if entry_point == "copies" else df, valid_pct=0)
    if entry_point == "with_rows":
        dls = dls.with_rows(df, valid_pct=0)
    if entry_point == "from_parquet":
        df.to_parquet("reviews.parquet")
        dls = ft.TabularDataLoaders.from_parquet("reviews.parquet", y_names="y", valid_pct=0, sample_size=400)
    x_cont, y = (np.concatenate(parts) for parts in list(zip(*((t.cpu() for t in batch) for batch in dls.train)))[1:])
    index = dls.encoder.cont_names.index("review_text0")
    assert abs(np.corrcoef(x_cont[:, index], y[:, 0])[0, 1]) < 0.15
    assert np.corrcoef(dls.test_dl(df).dataset.tensors()[1][:, index], df.y)[0, 1] > 0.3  # The state has seen them


@pytest.mark.parametrize("suffix", ["safetensors", "pkl"])
def test_export_has_no_words_or_identifiers(suffix, tmp_path):
    df = make_reviews(300).assign(email=[f"user{i}@example.org" for i in range(300)])
    with pytest.warns(UserWarning, match="email"):
        learn = make_learner(make_loaders(df), 1)
    learn.export(path := tmp_path / f"model.{suffix}")
    assert b"example.org" not in path.read_bytes() and df.review[0].split()[0].encode() not in path.read_bytes()
    rows = df.drop(columns="email").head(20)
    assert_frame_equal(ft.load_learner(path).predict_df(rows), learn.predict_df(rows), atol=1e-4)


def test_one_row_and_unusual_cells():
    df = make_reviews(300)
    learn = make_learner(make_loaders(df), 1)
    text = df.review[0]
    cells = [
        text,
        text.upper().replace(" ", ", "),
        None,
        "",
        "!!!",
        7,
        "\ud800",
        text.ljust(MAX_TEXT_LENGTH) + df.review[1],
    ]
    expected = learn.predict_df([{"review": cell, "x": 0.0} for cell in cells]).y.tolist()
    assert [learn.predict_df({"review": cell, "x": 0.0}).y[0] for cell in cells] == pytest.approx(expected, abs=1e-5)
    assert expected[0] == pytest.approx(expected[1]) == expected[-1] != pytest.approx(expected[2])
    assert expected[2:5] == pytest.approx([expected[2]] * 3)
    assert learn.predict_df(df.head(0)).empty


def test_hashes_are_stable():
    assert hash_ngrams(["Ab 好"])[1].tolist() == [
        158146,
        198918,
        339357,
        405780,
        572168,
        712051,
        1465163,
        1475282,
        1748459,
    ]


def test_dirty_names_keep_their_category():
    rng = np.random.default_rng(0)
    titles = [
        f"{rank} {job} {unit}"
        for rank in ("junior", "senior")
        for job in "abcdef"
        for unit in ("north", "south", "east")
    ]
    df = pd.DataFrame({"title": rng.choice(titles, 600)}).assign(
        y=lambda d: 5.0 * d.title.str.startswith("senior") + rng.normal(size=600)
    )
    learn = make_learner(make_loaders(df), 6)
    assert "title" in learn.dls.cat_names
    junior, senior = learn.predict_df({"title": ["Junior g (west)", "Senior g (west)"]}).y
    assert senior - junior > 1


def test_explicit_names_select_the_text_columns():
    df = make_reviews(200)
    assert make_loaders(df, cont_names="x").encoder.inputs == ["x"]
    assert make_loaders(df, cont_names="x", text_names="review").encoder.inputs == ["x", "review"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert make_loaders(df, text_names=[]).encoder.inputs == ["x"]
    with pytest.raises(ValueError, match="'y' is in"):
        make_loaders(df, text_names="y")
    with pytest.raises(ValueError, match="reveiw"):
        make_loaders(df, text_names="reveiw")


def test_workflows_name_the_original_column():
    learn = make_learner(make_loaders(make_reviews(600)), 4)
    assert learn.feature_importance().index[0] == "review"
    assert set(learn.explain(make_reviews(3)).columns) >= {"review", "x"}
    assert learn.cross_validate(2, lambda fold: fold.fit(4, 1e-2)).oof.y.corr(make_reviews(600).y) > 0.5
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match="review"):
        learn.export_onnx("model.onnx")


def test_pretrained_encoder_understands_unseen_words():
    sentence_transformers = pytest.importorskip("sentence_transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        sentence_transformers.SentenceTransformer(name)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    rng = np.random.default_rng(0)
    words = np.array([["awful", "terrible", "bad", "horrible"], ["great", "excellent", "good", "wonderful"]])
    y = rng.integers(2, size=200)
    nouns = rng.choice(["film", "meal", "hotel", "phone", "book", "car"], 200)
    df = pd.DataFrame(
        {"review": [f"the {noun} was {rng.choice(words[label])}" for noun, label in zip(nouns, y)], "y": y}
    )
    procs = [ft.EncodeText(model=name), ft.FillMissing, ft.Normalize]
    make_learner(make_loaders(df, procs=procs, cont_names=[], text_names="review"), 6).export("model.safetensors")
    rows = {"review": [f"the meal was {word}" for word in ("poor", "nasty", "lousy", "superb", "amazing", "lovely")]}
    probabilities = ft.load_learner("model.safetensors").predict_df(rows).y_proba_1
    assert probabilities[:3].max() + 0.2 < probabilities[3:].min()
