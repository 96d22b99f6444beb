"""The classifier, the sentence encoder and the tagger."""

import keras
import numpy as np
import pytest
from networks import Lookup, PlainEncoder
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from support import SMALL, array, assert_close, entities, randomize, tokenizer, topics, word_pairs

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TRAIN, GERMAN = word_pairs(512)
TEST, TEST_GERMAN = word_pairs(24, seed=1)


def fitted(model, *data, epochs=6):
    model.compile(learning_rate=0.01)
    model.fit(model.dataset(*data, batch_size=32), epochs=epochs, verbose=0)
    return model


def reloaded(model, folder):
    model.save(folder / "m.keras")
    return kx.load(folder / "m.keras")


@pytest.mark.slow
def test_a_classifier_of_pairs_tells_the_two_texts_apart(tmp_path):
    def labelled(texts):
        pairs = list(zip(texts, texts[::-1], strict=True))
        return pairs, [int("cat" in second) for _, second in pairs]

    model = fitted(kx.Classifier(tokenizer(), [0, 1], **SMALL), *labelled(TRAIN), epochs=20)
    assert (
        model.dataset([("", ""), ("cat", " "), ("", "cat"), ("a", "b")], [0] * 4).num_dropped == 3
    )
    pairs, labels = labelled(TEST)
    model = reloaded(model, tmp_path)
    assert model.pairs
    assert [found.label for found in model.classify(pairs)] == [*map(str, labels)]
    (ranked,) = model.classify([("dog", "cat")], top_k=5)
    assert [found.label for found in ranked] == ["1", "0"]
    assert sum(found.score for found in ranked) == pytest.approx(1)


@pytest.mark.slow
def test_a_multi_label_classifier_on_a_plain_network():
    network = PlainEncoder(len(tokenizer()))
    model = kx.Classifier(tokenizer(), ["animal", "colour"], network=network, multi_label=True)
    fitted(model, TRAIN, [*map(topics, TRAIN)])
    found = [sorted(p.label for p in row) for row in model.classify(TEST)]
    assert found == [*map(topics, TEST)]
    assert model.score(TEST, found)["accuracy"] == 1


def test_the_class_report_equals_scikit_learns():
    model = randomize(kx.Classifier(tokenizer(), "a b c d".split(), **SMALL), 1.0)
    true = list(np.random.default_rng(0).choice(list("abce"), 200))
    found = [p.label for p in model.classify(TRAIN[:200])]
    report = model.score(TRAIN[:200], true)
    expected = sklearn.classification_report(true, found, output_dict=True, zero_division=0)
    assert report["accuracy"] == expected["accuracy"] > 0
    assert report["f1"] == pytest.approx(expected["macro avg"]["f1-score"])
    for label, scores in report["classes"].items():
        scores["f1-score"] = scores.pop("f1")
        assert scores == pytest.approx(expected[label])


@pytest.mark.parametrize("pooling", ["mean", "max", "first"])
def test_pooling_ignores_padding(pooling):
    model = randomize(kx.SentenceEncoder(tokenizer(), pooling=pooling, **SMALL))
    tokens = array(model.network(np.array([tokenizer().encode("red cat")])))[0]
    vector = {"mean": tokens.mean(0), "max": tokens.max(0), "first": tokens[0]}[pooling]
    assert_close(model.embed(["big " * 20, "red cat", ""])[1], vector / np.linalg.norm(vector))
    assert model.embed([]).shape == (0, 32)
    assert np.isfinite(array(model(np.zeros((1, 3), "int32")))).all()


@pytest.mark.slow
def test_plain_pairs_learn_to_find_their_partners(tmp_path):
    model = fitted(kx.SentenceEncoder(tokenizer(), **SMALL), TRAIN, GERMAN)
    model = reloaded(model, tmp_path)
    nearest = (model.embed(TEST) @ model.embed(TEST_GERMAN).T).argmax(axis=1)
    assert [{*TEST[i].split()} for i in nearest] == [{*text.split()} for text in TEST]


@pytest.mark.slow
def test_scored_pairs_learn_their_scores_and_spearman_equals_scipys():
    def scored(texts):
        pairs = zip(texts, texts[::-1], strict=True)
        return texts, texts[::-1], [5 * (("cat" in a) == ("cat" in b)) for a, b in pairs]

    model = kx.SentenceEncoder(tokenizer(), network=PlainEncoder(len(tokenizer())))
    first, second, scores = scored(TEST)
    cosines = (fitted(model, *scored(TRAIN)).embed(first) * model.embed(second)).sum(axis=1)
    assert_close(cosines, np.array(scores) / 5, 0.25)
    expected = stats.spearmanr(cosines, scores).statistic
    assert model.score(first, second, scores)["spearman"] == pytest.approx(expected)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    keras.utils.set_random_seed(0)
    model = kx.Tagger(kx.Tokenizer.train(TRAIN, 600), ["ANIMAL", "PLACE"], max_length=16, **SMALL)
    fitted(model, TRAIN, [*map(entities, TRAIN)], epochs=10)
    return reloaded(model, tmp_path_factory.mktemp("tagger"))


def spans(found):
    return [(entity.start, entity.end, entity.label) for entity in found]


def test_a_tagger_learns_spans(tagger):
    assert [*map(spans, tagger.tag([*TEST, ""]))] == [*map(entities, TEST), []]


def test_a_20000_word_text_is_tagged_to_its_end(tagger):
    text = " ".join(["red cat and big house"] * 4000)
    assert spans(tagger.tag([text])[0]) == entities(text)


@pytest.mark.parametrize("length", [25, 36, 37, 61])
def test_windows_give_each_token_its_most_central_reading_whatever_the_padding(length):
    model = randomize(kx.Tagger(tokenizer(), ["X"], network=PlainEncoder(len(tokenizer()))))
    ids = np.random.default_rng(length).integers(4, 40, (1, length))
    starts = range(0, length - 12, 12)
    readings = {start: array(model(ids[:, start : start + 24]))[0] for start in starts}
    expected = []
    for i in range(length):
        start = min(starts, key=lambda start: abs(start + 11.5 - i))
        expected.append(readings[start][i - start])
    assert_close(array(model(np.pad(ids, ((0, 0), (0, 30)))))[0, :length], np.array(expected))


def tagging_by_first_piece(tags_of):
    """A tagger that gives each word the tag that `tags_of` gives its first piece."""
    vocabulary = kx.Tokenizer.train(TRAIN, 600)
    labels = ["O", "B-X", "I-X", "B-Y", "I-Y"]
    table = (
        30
        * np.eye(5, dtype="float32")[[labels.index(tags_of(p) or "O") for p in vocabulary.pieces]]
    )
    model = kx.Tagger(vocabulary, labels, network=Lookup(table))
    model.head.set_weights([np.eye(5), np.zeros(5)])
    return model


def test_offsets_slice_the_callers_string_in_any_script():
    model = tagging_by_first_piece(lambda piece: "B-X" if piece.startswith("▁") else "I-Y")
    words = [
        "Zwo\u0308lfe\u0301",
        ",",
        "ﬁn",
        "İstan\xadbul",
        "猫",
        "が",
        "🐈",
        "हिन्दी",
        "مصر",
        "\u200b",
    ]
    text = "\ufeff \t" + "{}{}\u00a0{}\n\n{} {}{}{} {}  {} {}".format(*words)
    (found,) = model.tag([text])
    assert [entity.text for entity in found] == [text[e.start : e.end] for e in found] == words


def test_doubt_about_a_kind_does_not_split_an_entity():
    model = tagging_by_first_piece({"▁red": "B-X", "▁big": "I-Y", "▁cat": "I-Y", "▁dog": "O"}.get)
    assert model.tag(["red big cat red dog big"])[0] == [
        (0, 11, "red big cat", "Y", pytest.approx(2 / 3)),
        (12, 15, "red", "X", pytest.approx(1)),
        (20, 23, "big", "Y", pytest.approx(1)),
    ]


def test_entity_scores_equal_seqevals(tmp_path):
    tags = {"▁red": "B-X", "▁big": "B-X", "▁cat": "B-Y", "▁dog": "B-Y"}
    model = tagging_by_first_piece(lambda piece: tags.get(piece, "O"))
    random = np.random.default_rng(0)
    sentences = [
        [word + random.choice(["", "'s"]) * (word == "cat") for word in s.split()] for s in TRAIN
    ]
    found = [[tags.get("▁" + word.removesuffix("'s"), "O") for word in s] for s in sentences]
    noise = ["O", "B-X", "I-X", "E-X", "S-Y", "I-Y"]
    true = [[t if random.random() < 0.7 else random.choice(noise) for t in row] for row in found]
    lines = (
        ["\t".join(x) for x in zip(*pair, strict=True)]
        for pair in zip(sentences, true, strict=True)
    )
    (tmp_path / "a.conll").write_text("\n\n".join(map("\n".join, lines)))
    report = model.score(*kx.read_entities(tmp_path / "a.conll"))
    assert 0.3 < report["f1"] < 0.9
    for name in ("f1", "precision", "recall"):
        assert report[name] == pytest.approx(getattr(seqeval, f"{name}_score")(true, found))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t: t.dataset(["cat"], [[(0, 9, "PLACE")]]), "within the text's 3 characters"),
        (lambda t: t.dataset(["a cat"], [[(0, 5, "PLACE"), (2, 5, "ANIMAL")]]), "overlap"),
        (lambda t: t.dataset(["cat"], [[(0, 3, "PET")]]), "'PET' is not among"),
        (lambda t: t.tag(["cat " * 300_000]), "at most 250,000 tokens"),
        (lambda t: kx.Classifier(t.tokenizer, ["one"], **SMALL), "two labels or more"),
        (lambda t: kx.Classifier(t.tokenizer, "ab", **SMALL), "must be a list"),
        (lambda t: kx.Classifier(t.tokenizer, [1, 2], **SMALL).classify(["a " * 2000]), "at most"),
        (lambda t: kx.SentenceEncoder(t.tokenizer, pooling="sum", **SMALL), "mean, max, first"),
    ],
)
def test_mistakes_are_named(tagger, mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(tagger)
