"""Whisper against transformers: its logits, its search, its exports, and the way back."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import peft
import pytest
import scipy.special
import tones
import transformers
import whisper_checkpoints as whisper
from marks import rehearsal, slow
from support import assert_close, export_and_load, normal, shared
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE
from whisper_checkpoints import RATE, RECORDINGS, checkpoint, generated, reference, searched

import keras_xformer as kx
from keras_xformer.exporting.direct import head
from keras_xformer.inputs.audio import samples_of
from keras_xformer.pretrained import whisper_settings

IDS = np.array([[301, 302, 306, 5, 6], [301, 303, 306, 310, 7], [301, 8, 9, 10, 11]])
SEARCHES = [
    {},
    {"language": "de", "timestamps": True},
    {"num_beams": 3},
    {"num_beams": 3, "timestamps": True},
    {"timestamps": True, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2},
]


@functools.cache
def imported():
    return kx.from_pretrained(checkpoint())


@functools.cache
def expected_searches():
    theirs = reference(checkpoint())
    return [generated(theirs, checkpoint(), RECORDINGS, max_new_tokens=14, **x) for x in SEARCHES]


def assert_searches_agree(model, tolerance=1e-3, **more):
    for options, (ids, scores) in zip(SEARCHES, expected_searches(), strict=True):
        found = searched(model, RECORDINGS, max_new_tokens=14, **options, **more)
        assert found[0] == ids, options
        if scores is not None:
            assert_close(found[1], scores, tolerance)


def assert_logits_agree(model, theirs, folder):
    found = model([tones.padded(RECORDINGS), IDS])
    assert_close(found, whisper.logits(theirs, folder, RECORDINGS, IDS), 1e-3)


def test_logits_and_searches():
    model = imported()
    assert (model.sample_rate, model.window_seconds, model.max_length) == (RATE, 10, 40)
    assert model.languages == {"en": 302, "de": 303, "fr": 304}
    assert_logits_agree(model, reference(checkpoint()), checkpoint())
    assert_searches_agree(model)

    # The reference shows each rule at work.
    plain, timed, *_ = (ids for ids, _ in expected_searches())
    assert {tuple(row[1:3]) for row in plain} == {(306, 310)}
    assert {row[0] for row in timed} == {303}
    first = model.first_timestamp_id
    kinds = ["".join("t" if x >= first else "w" for x in row[2:]) for row in timed]
    assert any("wttw" in kind for kind in kinds)


def test_digital_silence_gets_no_tokens():
    ids, scores = searched(imported(), [np.zeros(99, np.float32), RECORDINGS[1]], max_new_tokens=14)
    assert (ids, scores[0]) == ([[], expected_searches()[0][0][1]], 0)


def test_a_search_stops_at_the_last_position():
    for timestamps in (False, True):
        (ids,), _ = searched(imported(), RECORDINGS[:1], min_new_tokens=99, timestamps=timestamps)
        assert len(ids) == 40


@pytest.mark.rehearsal
def test_an_english_checkpoint_with_128_bins_and_no_generation_config(tmp_path):
    folder = checkpoint(is_multilingual=False)
    model, theirs = kx.from_pretrained(folder), reference(folder)
    assert_logits_agree(model, theirs, folder)
    for timestamps in (False, True):
        options = {"max_new_tokens": 9, "timestamps": timestamps}
        found = searched(model, RECORDINGS, **options)[0]
        assert found == generated(theirs, folder, RECORDINGS, **options)[0]
    with pytest.raises(ValueError, match="knows only English"):
        kx.from_pretrained(folder, language="de")

    older = shutil.copytree(folder, tmp_path / "older")
    (older / "generation_config.json").unlink()
    assert kx.from_pretrained(older).first_timestamp_id == model.first_timestamp_id


def test_another_spectrogram_is_refused(tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "other")
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hop_length": 128}))
    with pytest.raises(ValueError, match="sets hop_length to 128"):
        kx.from_pretrained(folder)


def write_with_shortlist(path):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MIN_TOKENS", "MIN_NUMBERS"):
            patch.setattr(head, name, 0)
        imported().export(path)


def test_the_onnx_file():
    path = shared("whisper.onnx", write_with_shortlist)
    model = kx.load(path)
    assert_searches_agree(model, shortlist=False)
    assert_searches_agree(model, 0.02, shortlist=True)
    assert {"timestamps", "target_language_id", "shortlist"} <= model.engine.dtypes.keys()

    graph = onnx.load(path)
    assert [x.domain for x in graph.opset_import] == [""]
    assert [x.op_type for x in graph.graph.node].count("Scan") == 1  # The encoder was spliced.
    with pytest.raises(Exception, match="longer than the 160000 samples"):
        model._run(np.ones((1, 10 * RATE + 1), np.float32), model.default_options())
    with pytest.raises(Exception, match="may hold 3600 seconds"):
        model._run(np.ones((361, 1), np.float32), model.default_options())


@pytest.mark.rehearsal
@pytest.mark.parametrize(("name", "options"), [("saved", {}), ("m.onnx", {"portable": True})])
def test_the_exports_that_are_traced_whole(name, options, tmp_path):
    assert_searches_agree(export_and_load(imported(), tmp_path / name, **options))


def test_training_examples_hold_the_control_tokens(capsys):
    model, texts = imported(), ["red cat", " big\ndog ", ""]
    recordings = [(x, RATE) for x in RECORDINGS]

    def rows(**options):
        (samples, ids), labels, weights = model.dataset(recordings, texts, 8, **options)[0]
        order = np.argsort([-np.flatnonzero(x)[-1] for x in samples])[[1, 2, 0]]
        assert_close(samples[order, : len(RECORDINGS[2])], tones.padded(RECORDINGS), 0)
        assert (ids[:, 0] == 301).all()
        ends = [row.tolist().index(300) + 1 for row in labels]
        assert all((ids[i, 1:end] == labels[i, : end - 1]).all() for i, end in enumerate(ends))
        assert [weights[i].tolist() for i in order] == [
            [1, 0, 0] + [1] * (ends[i] - 3) + [0] * (labels.shape[1] - ends[i]) for i in order
        ]
        return ["".join(map(model.tokenizer.piece, labels[i, : ends[i]])) for i in order]

    assert rows(languages=["de", "fr", "en"]) == [
        "<|de|><|transcribe|><|notimestamps|>ĠredĠcat<|endoftext|>",
        "<|fr|><|transcribe|><|0.00|>ĠbigĠdog<|0.20|><|endoftext|>",
        "<|en|><|transcribe|><|notimestamps|><|endoftext|>",
    ]
    assert capsys.readouterr().err == ""
    detected = [model.tokenizer.piece(row[0]) for row in expected_searches()[0][0]]
    assert [row[:6] for row in rows()] == detected
    assert "languages were detected" in capsys.readouterr().err
    with pytest.raises(kx.InputError, match=r"Text 1 holds the control token <\|translate\|>"):
        model.dataset(recordings[:1], ["a <|translate|>"], languages=["de"])


@pytest.mark.parametrize("spelling", ["German", "de", "<|de|>"])
def test_a_fine_tuned_checkpoint_keeps_its_language(spelling):
    def read(name):
        settings = json.loads((checkpoint() / name).read_text()) if name in files else {}
        return settings | ({"language": spelling} if name == "generation_config.json" else {})

    files = {path.name for path in checkpoint().iterdir()}
    assert whisper_settings.transcriber_arguments(read("config.json"), read)["language"] == "de"


def test_languages_have_the_names_that_transformers_knows():
    assert whisper_settings._CODES == TO_LANGUAGE_CODE


def test_save_pretrained(tmp_path):
    model = kx.from_pretrained(checkpoint(), language="fr")
    for block in model.network.decoder.blocks:  # As Adam would move them.
        block.context_attention.key_dense.bias.assign(normal(16))
    model.save(tmp_path / "m.keras")
    kx.load(tmp_path / "m.keras").save_pretrained(folder := tmp_path / "out")
    theirs = reference(folder)
    assert_logits_agree(model, theirs, folder)
    options = {"max_new_tokens": 14, "timestamps": True}
    expected, _ = generated(reference(checkpoint()), folder, RECORDINGS, language="fr", **options)
    assert generated(theirs, folder, RECORDINGS, **options)[0] == expected
    assert transformers.AutoProcessor.from_pretrained(folder).feature_extractor.chunk_length == 10
    assert theirs.generation_config.alignment_heads == [[0, 1], [1, 0]]
    again = kx.from_pretrained(folder, num_layers=1)
    assert (again.language, again._rules()) == ("fr", model._rules())
    assert whisper_settings.generation_settings(again)["alignment_heads"] == [[0, 1]]


@pytest.mark.parametrize("is_frozen", [slow(False), rehearsal(True)])
def test_lora_and_save_adapter(is_frozen, tmp_path):
    model = kx.from_pretrained(checkpoint(), language="en")
    if is_frozen:
        model.freeze_encoder()
    model.enable_lora(2)
    model.compile(learning_rate=0.05)
    history = model.fit([(x, RATE) for x in RECORDINGS], ["a", "b", "c"], epochs=3, verbose=0)
    assert history.history["loss"][-1] < history.history["loss"][0]
    model.save_adapter(tmp_path)
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    assert any("encoder.layers" in name for name in settings["target_modules"]) != is_frozen
    theirs = peft.PeftModel.from_pretrained(reference(checkpoint()), tmp_path).requires_grad_(False)
    assert_logits_agree(model, theirs, checkpoint())
    assert_logits_agree(kx.from_pretrained(tmp_path), theirs, checkpoint())


@pytest.mark.hub
def test_whisper_base(tmp_path):
    """The recordings come with Debian's package pocketsphinx-testdata."""
    name, folder = "openai/whisper-base", Path("/usr/share/pocketsphinx/test/data/librivox")
    if not (recordings := [samples_of(path, RATE) for path in sorted(folder.glob("*.wav"))]):
        pytest.skip("It needs pocketsphinx-testdata.")
    model, theirs = kx.from_pretrained(name), reference(name)
    plain, timed = (generated(theirs, name, recordings, x)[0] for x in (False, True))

    ids = np.array([[model.tokenizer.start_id, *plain[0]]])
    expected = whisper.logits(theirs, name, recordings[:1], ids)
    assert_close(model([recordings[0][None], ids]), expected, 1e-3)
    assert searched(model, recordings)[0] == plain

    model.export(tmp_path / "m.onnx")
    exported = kx.load(tmp_path / "m.onnx")
    assert searched(exported, recordings)[0] == plain
    assert searched(exported, recordings, timestamps=True)[0] == timed
    scores = scipy.special.log_softmax(expected[0].astype(float), axis=1)
    chosen = scores[np.arange(3, ids.shape[1]), [*plain[0][3:], model.tokenizer.end_id]]
    found = searched(exported, recordings[:1], shortlist=False, length_penalty=0.0)[1]
    assert_close(found, [chosen.sum()], 1e-3)

    model.save_pretrained(tmp_path / "out")
    again = reference(tmp_path / "out")
    assert all(x.equal(again.state_dict()[key]) for key, x in theirs.state_dict().items())
    assert generated(again, tmp_path / "out", recordings[:1])[0] == plain[:1]
