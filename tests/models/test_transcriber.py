"""A transcriber from scratch: its data, its training, its files, and a network of one's own."""

import functools

import keras
import numpy as np
import pytest
import tones
from marks import rehearsal, slow
from support import SMALL, TESTS, assert_close, export_and_load, randomize

import keras_xformer as kx

RATE = 8000
UNSEEN = tones.examples(12, seed=1)


@functools.cache
def tokenizer():
    return kx.Tokenizer.train(tones.examples(30)[1], 40)


def small(**arguments):
    return kx.Transcriber(tokenizer(), **SMALL | {"sample_rate": RATE} | arguments)


def texts_of(model, recordings=UNSEEN[0], **options):
    return [x.text for x in model.transcribe(recordings, **options)]


def test_it_learns_and_is_stored(tmp_path):
    model = small()
    model.compile(learning_rate=0.01)
    data = tones.examples(160, most_words=1)
    history = model.fit(*data, batch_size=8, epochs=5, validation_split=0.1, verbose=0)
    assert history.history["val_accuracy"][-1] > 0.95
    model.save(tmp_path / "m.keras")
    loaded = kx.load(tmp_path / "m.keras")
    assert loaded.score(*tones.examples(9, seed=1, most_words=1)) == {"wer": 0}
    assert loaded.clip_seconds == [0.2, 0.2]


def test_padding_changes_no_score_of_an_export():
    model = kx.load(TESTS / "golden/4/transcriber.onnx")
    rows = [tones.spoken("low high"), tones.spoken("middle")[:1111]]
    together, alone = model.predict(tones.padded(rows, 4000)), model.predict(rows[1][None])
    assert alone["sequences"].tolist() == [tokenizer().encode("middle")]
    assert_close(alone["scores"], together["scores"][1:], 1e-5)


def test_a_dataset_holds_every_form_of_recording_whole(tmp_path):
    texts = ["low", "high low", "low middle high " * 3, "", "high"]
    rows = [tones.spoken(text or "low", seed=i) for i, text in enumerate(texts)]
    path, other = (tones.write_wave(tmp_path / f"{i}.wav", rows[i]) for i in range(2))
    recordings = [path, other.read_bytes(), (rows[2], RATE), rows[3], np.zeros(99, np.float32)]
    dataset = small().dataset(iter(recordings), iter(texts), 1, sample_rate=RATE)
    assert (dataset.num_examples, dataset.num_dropped) == (4, 1)
    for index, number in enumerate(dataset.example_numbers()):
        (samples, ids), labels, weights = dataset[index]
        assert_close(samples, tones.padded([rows[number]], samples.shape[1]), 1e-4)
        assert samples.shape[1] <= max(len(rows[number]), 0.4 * RATE)  # Bucketed.
        wanted = tokenizer().encode(texts[number])
        assert labels[weights > 0].tolist() == wanted
        assert ids[weights > 0].tolist() == [1, *wanted[:-1]]


def test_what_does_not_fit_is_refused():
    model, fine = small(window_seconds=1, max_length=4), (tones.spoken("low"), RATE)
    with kx.truncating(), pytest.raises(kx.InputError, match=r"Recording 2 is longer .* 1 second"):
        model.dataset([fine, (tones.spoken("low " * 6), RATE)], ["low", "low"])
    with pytest.raises(kx.InputError, match="Text 2 has 5 tokens"):
        model.dataset([fine, fine], ["low", "low low low low"])
    with pytest.raises(kx.InputError, match="sample_rate"):
        model.dataset([fine[0]], ["low"])
    with pytest.raises(ValueError, match="sample_rate=rate"):
        model.evaluate(fine[0][None], ["low"])
    with pytest.raises(ValueError, match="no language codes"):
        small(language="de")
    with pytest.raises(ValueError, match="`window_seconds` must be from 1 to 120"):
        small(window_seconds=0)


def test_copies_of_a_recording_stay_on_one_side_of_a_split():
    recordings, texts = tones.examples(10)
    _, held = small().dataset(recordings * 2, texts * 2).split(0.3)
    kept = held.is_kept()
    assert kept.sum() == 6
    assert (kept[:10] == kept[10:]).all()


def test_freezing_leaves_the_decoder_and_its_embedding():
    model = small()
    model.freeze_encoder()
    network = model.network
    trained = [*network.embedding.weights, *network.decoder.weights]
    assert {*map(id, model.trainable_weights)} == {*map(id, trained)}


@pytest.mark.rehearsal
def test_a_run_resumes_exactly(tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    def trained(folder, *callbacks):
        keras.utils.set_random_seed(0)
        model, run = small(), kx.TrainingRun(tmp_path / folder, resume=True)
        model.compile()
        model.fit(*tones.examples(24), 8, epochs=2, callbacks=[run, *callbacks], verbose=0)
        return model

    with pytest.raises(KeyboardInterrupt):
        trained("a", Stop())
    for found, expected in zip(trained("a").weights, trained("b").weights, strict=True):
        assert_close(found, expected, 1e-6)


def own_network(convolution):
    samples, ids = keras.Input((None,)), keras.Input((None,), dtype="int32")
    x = convolution(kx.LogMelSpectrogram(20, RATE)(samples))
    context = kx.EncoderBlock(2, 16)(kx.PositionalEncoding()(x))
    y = kx.PositionalEncoding()(keras.layers.Embedding(len(tokenizer()), 8, mask_zero=True)(ids))
    logits = keras.layers.Dense(len(tokenizer()))(kx.DecoderBlock(2, 16)(y, context))
    return randomize(keras.Model([samples, ids], logits))


@pytest.mark.parametrize("is_exported", [slow(False), rehearsal(True)])
def test_a_network_of_ones_own(is_exported, tmp_path):
    network = own_network(kx.FrameConvolution(8, 4))
    model = kx.Transcriber(tokenizer(), network=network, max_length=6)
    assert model.sample_rate == RATE
    assert type(model._probed().decoder).__name__ == "CachedEncoderDecoder"
    ids, samples = [1], UNSEEN[0][0][0][None]
    while len(ids) <= 6 and ids[-1] != 2:
        logits = np.array(network([samples, np.array([ids])]))[0, -1]
        ids.append(2 + int(logits[2:].argmax()))
    form = export_and_load(model, tmp_path / "m.onnx") if is_exported else model
    assert form._search(samples, model.default_options())["sequences"].tolist() == [ids[1:]]
    with pytest.raises(ValueError, match="spectrogram is for 8,000"):
        kx.Transcriber(tokenizer(), network=network, sample_rate=16000)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_network_that_hears_its_padding_is_refused():
    network = own_network(keras.layers.Conv1D(8, 3, padding="same"))
    with pytest.raises(ValueError, match="Padding changes the network's outputs"):
        texts_of(kx.Transcriber(tokenizer(), network=network))


@pytest.mark.parametrize("suffix", [slow(".keras"), ".onnx"])
def test_the_files_of_format_4(suffix):
    assert texts_of(kx.load(TESTS / f"golden/4/transcriber{suffix}")) == UNSEEN[1]
    whisper = kx.load(TESTS / f"golden/4/whisper{suffix}")
    (found,) = whisper.transcribe([(tones.spoken("high low"), RATE)], find_speech=False)
    assert (found.text, found.language) == ("high low", "en")


@pytest.mark.parametrize(
    ("name", "options"), [slow("m.onnx", {"quantize": "int8"}), rehearsal("saved", {})]
)
def test_exports(name, options, tmp_path):
    model = kx.load(TESTS / "golden/4/transcriber.keras")
    assert texts_of(export_and_load(model, tmp_path / name, **options), num_beams=2) == UNSEEN[1]
