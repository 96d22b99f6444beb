"""The translator, from training to loading."""

import itertools
import json
import zipfile

import keras
import numpy as np
import pytest
from networks import PlainNetwork, WithoutCache
from support import (
    array,
    assert_close,
    randomize,
    run_code,
    small_translator,
    tokenizer,
    word_pairs,
)

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SOURCES, TARGETS = word_pairs(24, seed=1)


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    model = small_translator(search_options={"num_beams": 2})
    model.compile(learning_rate=0.01)
    model.fit(model.dataset(*word_pairs(1024), 32), epochs=10, verbose=0)
    return model


@pytest.mark.every_backend
def test_it_learns(trained):
    assert trained.translate(SOURCES) == TARGETS
    assert trained.score([*SOURCES, "cat"], [*TARGETS, " "]) == pytest.approx(
        {"bleu": 100, "chrf": 100, "rouge1": 1, "rougeL": 1, "exact_match": 1}
        | {"rouge2": np.mean([" " in target for target in TARGETS])}  # One word has no bigram.
    )


@pytest.mark.every_backend
@pytest.mark.parametrize("beams", [1, 3])
def test_a_text_is_translated_alike_alone_and_in_any_batch(trained, beams):
    a, b = "big cat", "dog dog dog house and and red small green cat big"
    options = {"num_beams": beams, "return_scores": True}
    together = trained.translate([a, b, " \t", a], **options)
    alone = trained.translate([a, b, " \t", a], batch_size=1, **options)
    assert [r.text for r in together] == [r.text for r in alone]
    assert [r.score for r in together] == pytest.approx([r.score for r in alone], abs=1e-5)
    assert together[0].text == together[3].text == "groß Katze"
    assert together[2] == ("", 0)


def test_blank_input_gives_blank_output(trained):
    assert trained.translate([]) == []
    assert trained.translate(["", "\n"]) == ["", ""]


@pytest.mark.every_backend
def test_scores_are_the_networks_own(trained):
    source = tokenizer().encode("red house")
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    sequences, scores = trained.translate_ids([source], **options)
    for row, score in zip(sequences, scores, strict=True):
        row = np.trim_zeros(row)
        logits = trained([np.array([source]), np.array([[1, *row[:-1]]])])
        expected = array(keras.ops.log_softmax(logits))[0, range(len(row)), row].sum()
        assert score == pytest.approx(expected, abs=1e-4)
    assert trained.translate(["red house"], **options) == [[*map(tokenizer().decode, sequences)]]


@pytest.mark.every_backend
@pytest.mark.slow
def test_the_cached_search_equals_rerunning_the_prefix():
    cached = randomize(small_translator(num_layers=2))
    plain = kx.Translator(tokenizer(), network=WithoutCache(cached.network))
    ids, options = tokenizer().encode_batch(SOURCES[:4]), {"num_beams": 3, "max_new_tokens": 6}
    for a, b in zip(
        cached.translate_ids(ids, **options), plain.translate_ids(ids, **options), strict=True
    ):
        assert_close(a, b)


@pytest.mark.every_backend
def test_twelve_tokens_give_the_same_logits_however_they_are_fed():
    network = randomize(small_translator(num_layers=2).network)
    source, target = np.array([[5, 6, 2, 0]]), np.arange(1, 13)[None]
    whole = array(network([source, target]))
    for cuts in (range(13), [0, 5, 9, 12]):
        memory, cache = network.start_decoding(source, 1)
        for start, stop in itertools.pairwise(cuts):
            logits, cache = network.decode_step(target[:, start:stop], start, memory, cache)
            assert_close(logits, whole[:, start:stop])


@pytest.mark.slow
def test_save_and_load_in_a_new_process(trained, tmp_path):
    trained.save(tmp_path / "m.keras")
    code = """
        import json, sys, keras, keras_xformer
        from support import word_pairs
        model = keras.saving.load_model("m.keras")
        before = int(model.optimizer.iterations.numpy())
        results = model.translate(sys.argv[1:], return_scores=True)
        model.fit(model.dataset(*word_pairs(4)), verbose=0)
        print(json.dumps({
            "results": results,
            "steps": [before, int(model.optimizer.iterations.numpy())],
            "tables": sum(len(model.tokenizer) in w.shape for w in model.weights),
            "beams": model.search_options["num_beams"],
        }))
    """
    seen = json.loads(run_code(code, *SOURCES, cwd=tmp_path))
    expected = trained.translate(SOURCES, return_scores=True)
    assert seen.pop("results") == [[r.text, pytest.approx(r.score, abs=1e-6)] for r in expected]
    assert seen == {"steps": [320, 321], "tables": 1, "beams": 2}


def test_a_failed_save_leaves_the_old_file(trained, tmp_path, monkeypatch):
    path = tmp_path / "m.keras"
    path.write_bytes(b"old")

    def fail(self, store):
        raise OSError("No space left on device")

    monkeypatch.setattr(kx.EncoderBlock, "save_own_variables", fail)
    with pytest.raises(OSError, match="No space"):
        trained.save(path)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("m.keras", b"old")]


def test_a_newer_format_is_refused(trained, tmp_path):
    trained.save(tmp_path / "m.keras")
    with (
        zipfile.ZipFile(tmp_path / "m.keras") as old,
        zipfile.ZipFile(tmp_path / "new.keras", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(
                name, old.read(name).replace(b'"format_version": 4', b'"format_version": 9')
            )
    with pytest.raises(ValueError, match=r"format version 9.*Upgrade"):
        kx.load(tmp_path / "new.keras")


@pytest.mark.slow
def test_a_plain_network_trains_searches_and_loads(tmp_path):
    model = kx.Translator(tokenizer(), network=PlainNetwork(len(tokenizer())))
    assert model.max_length == 24
    model.compile(learning_rate=0.01)
    model.fit(model.dataset(*word_pairs(1024), 32), epochs=12, verbose=0)
    assert model.translate(SOURCES, num_beams=2) == TARGETS
    assert model.translate_ids([[5, 2]], min_new_tokens=99)[0].shape == (1, 24)
    model.save(tmp_path / "m.keras")
    with pytest.raises(ValueError, match="needs your own `PlainNetwork`"):
        kx.load(tmp_path / "m.keras")
    loaded = kx.load(tmp_path / "m.keras", custom_objects={"PlainNetwork": PlainNetwork})
    assert loaded.translate(SOURCES, num_beams=2) == TARGETS


@pytest.mark.every_backend
@pytest.mark.slow
def test_each_side_keeps_within_its_own_positions():
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    embed = keras.layers.Embedding(len(tokenizer()), 8, mask_zero=True)
    context = kx.PositionalEncoding("learned", max_length=20)(embed(source))
    x = kx.DecoderBlock(2, 8)(kx.PositionalEncoding(max_length=6)(embed(target)), context)
    network = keras.Model([source, target], keras.layers.Dense(len(tokenizer()))(x))
    model = kx.Translator(tokenizer(), network=network)
    assert model.max_length == 20
    assert model.translate_ids([[5] * 20], min_new_tokens=99)[0].shape == (1, 6)
    with pytest.raises(ValueError, match="the network has 20 positions"):
        kx.Translator(tokenizer(), network=network, max_length=21)


@pytest.mark.every_backend
@pytest.mark.parametrize("bad", [-1, 10_000])
def test_an_id_outside_the_vocabulary_is_an_error(bad):
    model = small_translator()
    model.compile(jit_compile=keras.config.backend() != "torch")
    pair = [np.array([[5, bad]]), np.array([[1, 6]])]
    for use in (
        model,
        model.predict,
        lambda pair: model.fit(pair, pair[1]),
        lambda pair: model.translate_ids(pair[0]),
    ):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            use(pair)
    model.compile()
    with pytest.raises(Exception, match=r"outside the vocabulary|is not in \["):
        model.predict_on_batch(pair)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m.translate("cat"), "Put it in a list"),
        (lambda m: m.translate(["cat", None]), "Text 2 must be a string"),
        (lambda m: m.translate(["cat " * 2000]), "Text 1 has 2,001 tokens.*1,024"),
        (lambda m: m.translate(["cat " * 10**6]), "over 1,000,000 characters"),
        (lambda m: m.translate(["cat"], num_beams=0), "`num_beams` must be"),
        (lambda m: m.translate(["cat"], num_return_sequences=3), "cannot exceed"),
        (lambda m: m.translate(["cat"], length_penalty=float("nan")), "`length_penalty` must"),
        (lambda m: m.translate(["cat"], batch_size=0), "`batch_size` must"),
        (lambda m: m.dataset(["a", "b"], ["c"]), "2 sources and 1 targets"),
        (lambda m: m.dataset([""], ["c"]), "Every example is blank"),
        (lambda m: kx.Translator(m.tokenizer, "huge"), "tiny, base, big"),
        (lambda m: kx.Translator(m.tokenizer, "big", network=m.network), "`preset` is for a"),
        (lambda m: kx.Translator(m.tokenizer, network=PlainNetwork(7)), r"gave \(1, 2, 7\)"),
    ],
)
def test_mistakes_are_named(trained, mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(trained)
