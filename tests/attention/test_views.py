"""The attention maps of every task, and the picture."""

import re
from unittest import mock

import keras
import numpy as np
import pytest
from matplotlib.image import imread
from networks import PlainDecoder, PlainEncoder
from scipy import ndimage
from support import SMALL, TESTS, array, assert_close, normal, randomize, tokenizer

import keras_xformer as kx
from keras_xformer.attention.collecting import collect, shapes
from keras_xformer.attention.picture import heat_map
from keras_xformer.attention.reading import read
from keras_xformer.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXT = "cat </script><script>window.broken=1</script> <b>dog</b> <!-- $x_$ & 猫 @DATA@"


def save_translator(folder, max_length=60):
    sizes = {"num_layers": 2, "width": 12, "num_heads": 3, "intermediate_dim": 8}
    model = kx.Translator(kx.Tokenizer.train([TEXT]), **sizes, max_length=max_length)
    randomize(model, 0.6).save(folder / "m.keras")
    return folder / "m.keras"


def test_maps_hold_the_layers_own_weights_for_any_network():
    network = PlainEncoder(len(tokenizer()))
    model = randomize(kx.Classifier(tokenizer(), ["a", "b"], network=network))
    ((kind, (queries, keys, layers)),) = kx.attention_maps(model, "red cat").items()
    assert (kind, queries, keys) == ("encoder", *[[" red", " cat", "</s>"]] * 2)
    x = network.positions(network.embedding(np.array([tokenizer().encode("red cat")])))
    assert_close(np.array(layers), network.block.attention_weights(x))

    model = kx.LanguageModel(tokenizer(), network=PlainDecoder(len(tokenizer())))
    assert_close(kx.attention_maps(model, "red cat")["decoder"].layers[0][:, 0], np.eye(2)[[0, 0]])
    with pytest.raises(ValueError, match="shown for 1 to 8"):
        kx.attention_maps(model, "")


def tiny(task, *arguments, **options):
    return task(tokenizer(), *arguments, **{**SMALL, "max_length": 8, **options})


def windows_of(model, text):
    """The ids that the network is given."""
    return [window.inputs[0] for window in read(model, text).windows]


def test_a_prompt_must_fit_the_context_as_for_generate():
    model, text = tiny(kx.LanguageModel), " dog red cat big green house dog cat"
    assert "".join(kx.attention_maps(model, text)["decoder"].keys) == text
    with pytest.raises(ValueError, match="has 9 tokens"):
        kx.attention_maps(model, f"dog{text}")


def test_a_taggers_windows_are_all_read_and_the_first_is_returned(capsys):
    model, text = randomize(tiny(kx.Tagger, ["x"])), "red cat big dog green house " * 3
    ids = model.tokenizer.encode(text)
    assert windows_of(model, text) == [ids[:8], ids[4:12], ids[8:16], ids[12:]]
    (first,) = kx.attention_maps(model, text).values()
    assert "Of the 4 windows, only the first is shown." in capsys.readouterr().err

    reading = read(model, text)
    together = [views["encoder"].layers[0] for views in collect(reading, np.copy)]
    assert [x.shape for x in together] == shapes(reading) == [(2, 8, 8)] * 3 + [(2, 7, 7)]
    (alone,) = collect(reading._replace(windows=reading.windows[1:2]), np.copy)
    assert_close(together[0], first.layers[0])
    assert_close(together[1], alone["encoder"].layers[0])
    assert np.abs(together[0] - together[1]).max() > 0.01


def test_a_question_is_read_with_each_window_of_its_context():
    model, words = tiny(kx.QuestionAnswerer, max_length=16), ["red", "cat", "big", "dog"] * 4
    encode = model.tokenizer.encode
    expected = [encode("cat dog") + encode(" ".join(part)) for part in (words[:12], words[6:])]
    assert windows_of(model, "cat dog\t" + " ".join(words)) == expected
    assert read(model, "red cat").notes[0].startswith("The text is read alone.")
    with pytest.raises(ValueError, match="a question, a tab and a context"):
        kx.attention_maps(model, "cat " * 17)


def test_a_mask_is_the_mask_token():
    model = tiny(kx.MaskedLanguageModel)
    assert windows_of(model, "red [MASK]")[0][1] == tokenizer().mask_id
    assert kx.attention_maps(model, "red [MASK]")["encoder"].keys == [" red", " [MASK]", "</s>"]


def test_pairs_and_prompts_are_read_as_the_task_reads_them():
    encode = tokenizer().encode
    assert windows_of(tiny(kx.Regressor), "red\tcat") == [encode("red") + encode("cat")]
    assert windows_of(tiny(kx.Classifier, ["a", "b"]), "red\tcat") == [encode("red\tcat")]
    model = tiny(kx.SentenceEncoder, prompts={"query": "big "}, default_prompt="query")
    assert windows_of(model, "cat") == [encode("big cat")]


def test_a_text_past_a_limit_is_refused(monkeypatch):
    model = tiny(kx.Classifier, ["a", "b"])
    with pytest.raises(ValueError, match="has 9 tokens, but attention is shown for 1 to 7"):
        kx.attention_maps(model, "cat " * 9)
    with pytest.raises(ValueError, match="has 4,000,004 characters"):
        kx.attention_maps(model, "cat " * 1_000_001)
    model.max_length = 32_768
    with pytest.raises(ValueError, match="shown for 1 to 9,999"):
        kx.attention_maps(model, "cat " * 10_000)
    monkeypatch.setattr("keras_xformer.attention.collecting.MAX_WEIGHTS", 17)
    with pytest.raises(ValueError, match="has 18 attention weights"):
        kx.attention_maps(model, "red cat")


def test_a_layers_weights_are_handed_on_before_the_next_layer_runs():
    model, events = tiny(kx.SentenceEncoder, num_layers=2), []
    blocks = model.network.encoder.blocks
    with mock.patch.object(blocks[1], "call", wraps=blocks[1].call) as second:
        collect(read(model, "red cat"), lambda weights: events.append(second.called))
    assert events == [False, True]


def softmax_weights(layer, x):
    """Those of one example, by NumPy."""

    def heads(projection, tokens):
        projected = array(tokens)[0] @ array(projection.kernel) + array(projection.bias)
        return projected.reshape(len(projected), layer.num_heads, -1).transpose(1, 0, 2)

    queries, keys = heads(layer.query_dense, x), heads(layer.key_dense, x)
    scores = np.exp(queries @ keys.transpose(0, 2, 1) / queries.shape[-1] ** 0.5)
    return scores / scores.sum(axis=-1, keepdims=True)


class Captioner(keras.Model):
    def __init__(self):
        super().__init__()
        self.patches = keras.Sequential(
            [keras.layers.Conv2D(8, 2, 2), keras.layers.Reshape((-1, 8))]
        )
        self.embedding = keras.layers.Embedding(9, 8)
        self.encoder, self.decoder = kx.EncoderBlock(2, 8), kx.DecoderBlock(2, 8)

    def call(self, inputs):
        image, ids = inputs.values() if isinstance(inputs, dict) else inputs
        return self.decoder(self.embedding(ids), self.encoder(self.patches(image)))


def test_maps_of_an_image_with_or_without_its_batch_and_channel():
    steps = [keras.layers.RandomFlip(), keras.layers.Conv2D(8, 2, 2), keras.layers.Reshape((-1, 8))]
    block, image = kx.EncoderBlock(2, 8), normal(1, 4, 6, 1)
    model = randomize(keras.Sequential([keras.Input((4, 6, 1)), *steps, block]))
    expected = softmax_weights(block.self_attention, steps[2](steps[1](image)))
    for given in (image, image[0], image[0, ..., 0], image[0].tolist(), keras.ops.array(image)):
        ((kind, (queries, keys, layers)),) = kx.attention_maps(model, given).items()
        assert (kind, queries, keys) == ("encoder", list("012345"), list("012345"))
        assert_close(layers[0], expected)
    with pytest.raises(ValueError, match="one example, but got a batch of 3"):
        kx.attention_maps(model, normal(3, 4, 6, 1))


@pytest.mark.parametrize("form", ["list", "dictionary", "unbuilt"])
def test_maps_of_a_subclassed_model_of_an_image_and_ids(form):
    model, image, ids = Captioner(), normal(4, 4, 3), [5, 6, 7, 8]  # As many ids as patches.
    packed = (
        (lambda *x: dict(zip("ab", x, strict=True))) if form == "dictionary" else (lambda *x: [*x])
    )
    if form != "unbuilt":
        model(packed(image[None], np.array([ids])))
        with pytest.raises(ValueError, match=r"has 2 inputs|a dictionary of a, b"):
            kx.attention_maps(model, image)
    maps = kx.attention_maps(model, packed(image, ids))
    names = {kind: ("".join(x.queries), "".join(x.keys)) for kind, x in maps.items()}
    assert names == {"encoder": ("0123",) * 2, "decoder": ("5678",) * 2, "cross": ("5678", "0123")}
    expected = softmax_weights(model.encoder.self_attention, model.patches(image[None]))
    assert_close(maps["encoder"].layers[0], expected)


def test_maps_of_a_long_sound_at_two_sizes_and_within_windows(monkeypatch):
    front = [keras.layers.MelSpectrogram(2048, 2048, num_mel_bins=8), keras.layers.Permute((2, 1))]
    blocks = [kx.EncoderBlock(2, 8) for _ in range(3)]
    sound = keras.Input((None,))
    frames = front[1](front[0](sound)) / 20
    pooled = blocks[1](keras.layers.AveragePooling1D(2)(blocks[0](frames)))
    model = keras.Model(sound, blocks[2](keras.ops.reshape(pooled, (-1, 2, 8))))
    maps = kx.attention_maps(model, samples := normal(16000))
    assert {kind: x.layers[0].shape for kind, x in maps.items()} == {
        "encoder": (2, 8, 8),
        "encoder_2": (2, 4, 4),
        "encoder_3": (2, 2, 2, 2),
    }
    x = keras.Model(sound, frames)(samples[None])
    assert_close(maps["encoder"].layers[0], softmax_weights(blocks[0].self_attention, x))
    monkeypatch.setattr("keras_xformer.attention.collecting.MAX_WEIGHTS", 100)
    with pytest.raises(ValueError, match="has 128 attention weights"):
        kx.attention_maps(model, samples)


def test_text_vectorization_names_the_tokens():
    vectorization = keras.layers.TextVectorization(vocabulary=["red", "cat"])
    steps = [vectorization, keras.layers.Embedding(4, 8), kx.EncoderBlock(2, 8)]
    model = keras.Sequential([keras.Input((1,), dtype="string"), *steps])
    assert kx.attention_maps(model, "A red cat.")["encoder"].keys == ["[UNK]", "red", "cat"]


def test_bytes_show_their_character():
    model = kx.SentenceEncoder(kx.Tokenizer.train(["cat"]), num_layers=1, width=8)
    assert kx.attention_maps(model, "cat猫")["encoder"].keys == [" cat", "猫", "猫", "猫", "</s>"]


def test_a_checkpoints_bytes_show_their_character():
    reading = read(kx.load(TESTS / "golden/2/gpt2.keras"), "cat😀")
    assert reading.names(reading.windows[0].written)[-4:] == ["😀"] * 4


def heat_maps(pixels):
    """The coloured rectangles in reading order, and the colours of the scale from 0 up to 1."""
    patches, _ = ndimage.label(pixels[..., 2] - pixels[..., 0] > 0.02)
    boxes = [box for box in ndimage.find_objects(patches) if min(patches[box].shape) > 10]
    scale = max(boxes, key=lambda box: box[1].start)
    boxes.remove(scale)
    row_height = len(pixels) / 3
    boxes.sort(key=lambda box: ((box[0].start + box[0].stop) / 2 // row_height, box[1].start))
    bar = pixels[scale]
    return [pixels[box] for box in boxes], bar[::-1, bar.shape[1] // 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "max_length"), [("cat $x_$ 猫", 10), (TEXT, 60)], ids=["short", "long"]
)
def test_the_picture(tmp_path, text, max_length):
    saved = save_translator(tmp_path, max_length)
    with mock.patch("keras_xformer.attention.saving.read", wraps=read) as reader:
        main(["attention", str(saved), text, "--output", str(tmp_path / "a.png")])
    pixels = imread(tmp_path / "a.png")
    assert pixels.shape[0] > pixels.shape[1] > 500  # Three kinds, by two layers.
    panels, scale = heat_maps(pixels)
    maps = kx.attention_maps(reader.call_args.args[0], text)  # Its search is compiled already.
    layers = [heads for found in maps.values() for heads in found.layers]
    assert len(layers) == 6
    for panel, heads in zip(panels, layers, strict=True):
        expected = heads.mean(axis=0)
        assert np.ptp(expected) > 0.1  # A blank panel cannot pass.
        middles = [
            ((np.arange(count) + 0.5) * size / count).astype(int)
            for count, size in zip(expected.shape, panel.shape[:2], strict=True)
        ]
        cells = panel[np.ix_(*middles)]
        shown = np.abs(cells[:, :, None] - scale).sum(axis=-1).argmin(axis=-1) / len(scale)
        np.testing.assert_allclose(shown, expected, atol=0.01)


def test_a_long_texts_picture_keeps_small_and_single_weights_visible(tmp_path, capsys):
    weights = np.zeros((2, 1000, 300), "float32")
    weights[0, 500, 7] = 1
    cells = heat_map(weights)
    assert (cells.shape, cells[500 // 3, 7], cells.sum()) == ((334, 300), 0.5, 0.5)

    model = tiny(kx.SentenceEncoder, max_length=512)
    kx.save_attention(model, "cat " * 500, tmp_path / "a.png", name="$x_$")
    assert re.search("numbered.*logarithmic.*up to 2 tokens", capsys.readouterr().err, re.DOTALL)
    (panel,), _ = heat_maps(imread(tmp_path / "a.png"))
    assert np.median(panel[..., 0]) < 0.85  # Each weight is near 0.002, and yet far from white.
