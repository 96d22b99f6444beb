"""The attention of an image classifier over its picture, and of a transcriber over time."""

import copy

import keras
import numpy as np
import pytest
import tones
import torch
import whisper_checkpoints as whisper
from checkpoints import checkpoint
from matplotlib.image import imread
from pictures import LABELS, TINY, photo
from sounds import encoded
from support import TESTS, assert_close, command, randomize

import keras_xformer as kx
from keras_xformer.attention.frames import recording_views
from keras_xformer.attention.overlay import tiles
from keras_xformer.attention.patches import Grid, PatchAttention, image_views

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GOLDEN = TESTS / "golden/4"


def patch_names(rows, columns):
    return [f"row {y + 1}, column {x + 1}" for y, x in np.ndindex(rows, columns)]


@pytest.mark.parametrize(("kind", "side"), [("vit", 4), ("dinov2", 3)])
def test_the_weights_over_a_picture_are_those_of_transformers(kind, side, tmp_path):
    folder, theirs, processor = checkpoint(kind, "ForImageClassification")
    (theirs := copy.deepcopy(theirs)).set_attn_implementation("eager")
    (image := photo(37, 61)).save(path := tmp_path / "a.png")
    expected = theirs(**processor([image], return_tensors="pt"), output_attentions=True).attentions
    views, shown = image_views(model := kx.from_pretrained(folder), image)
    ((name, (queries, keys, layers)),) = kx.attention_maps(model, path).items()
    assert (name, queries, keys) == ("encoder", *[["[CLS]", *patch_names(side, side)]] * 2)
    for found in (layers, views["encoder"].layers):
        assert_close(np.array(found), torch.cat(expected).numpy(), 1e-4)
    assert shown.pixels.shape == (4 * side, 4 * side, 3)  # DINOv2's last column is in no patch.


def own_classifier(*front):
    scaling = keras.layers.Rescaling(1 / 255)
    network = keras.Sequential([keras.Input((12, 18, 3)), scaling, *front, kx.EncoderBlock(2, 8)])
    return randomize(kx.ImageClassifier(LABELS, network=network), 0.1)


def test_an_own_networks_patches_are_found_or_else_numbered(tmp_path, capsys):
    image = np.asarray(photo(12, 18))
    model = own_classifier(keras.layers.Conv2D(4, 6, strides=6), keras.layers.Reshape((6, 4)))
    _, keys, layers = kx.attention_maps(model, image)["encoder"]
    _, convolution, reshape, block = model.network.layers
    assert keys == patch_names(2, 3)
    assert_close(np.array(layers), block.attention_weights(reshape(convolution(image[None] / 255))))

    turned = keras.layers.Permute((2, 1, 3))
    by_columns = own_classifier(keras.layers.Conv2D(4, 6, 6), turned, keras.layers.Reshape((6, 4)))
    for other, count in ((own_classifier(keras.layers.Reshape((18, 36))), 18), (by_columns, 6)):
        assert kx.attention_maps(other, image)["encoder"].keys == [*map(str, range(count))]
    kx.save_attention(by_columns, image, tmp_path / "a.html")
    assert "no grid of patches" in capsys.readouterr().err


@pytest.mark.parametrize("others", [0, 1])
def test_a_map_is_brightest_on_the_patch_that_is_attended_to(others):
    weights = np.zeros((2, 6 + others, 6 + others), np.float32)
    weights[..., :others] = 0.5
    weights[0, 0, others + 2] = weights[1, 0, others + 3] = 0.5
    weights[:, 1:, others + 4] = 0.5 * others  # With a class token, the other rows do not count.
    shown = PatchAttention(np.zeros((8, 12, 1), np.uint8), Grid(2, 3, others, 4), [weights])
    ((picture, *maps),) = tiles(shown)
    assert picture.shape == (75, 112, 3) and not picture.any()
    bright = [np.argwhere(x[18::38, 18::38, 0] > 100).tolist() for x in maps]
    assert bright == [[[0, 2], [1, 0]], [[0, 2]], [[1, 0]]]


def test_the_command_draws_a_picture_and_never_replaces_its_input(tmp_path):
    model = kx.ImageClassifier(LABELS, **TINY | {"image_size": (10, 14)})
    assert kx.attention_maps(model, photo(9, 9))["encoder"].keys == patch_names(5, 7)
    randomize(model).save(tmp_path / "m.keras")
    photo(30, 40).save(tmp_path / "a.png")
    (tmp_path / "bad.png").write_text("red cat")

    def attention(image, output):
        return command("attention", "m.keras", image, "--output", output, cwd=tmp_path)

    assert attention("a.png", "b.png").returncode == 0
    assert imread(tmp_path / "b.png").shape[1] > 4 * 112
    assert "is the input a.png itself" in attention("a.png", "a.png").stderr
    assert "('bad.png') is damaged" in attention("bad.png", "c.html").stderr
    assert imread(tmp_path / "a.png").shape[:2] == (30, 40) and not (tmp_path / "c.html").exists()


def test_the_weights_over_a_recording_are_those_of_transformers():
    folder, samples = whisper.checkpoint(), whisper.RECORDINGS[0]
    model, theirs = kx.from_pretrained(folder), whisper.reference(folder)
    model.set_search_options(max_new_tokens=5)
    maps = kx.attention_maps(model, (samples, whisper.RATE))
    (written,), _ = whisper.generated(theirs, folder, [samples], max_new_tokens=9)
    ids = [model.tokenizer.start_id, *written][: len(maps["cross"].queries)]
    theirs.set_attn_implementation("eager")
    arguments = {"decoder_input_ids": torch.tensor([ids]), "output_attentions": True}
    outputs = theirs(whisper.features(folder, [samples]), **arguments)
    cross = torch.cat(outputs.cross_attentions).numpy()
    assert maps["cross"].keys == [*(f"{x / 50:.2f} s" for x in range(20)), "[padding]"]
    assert maps["decoder"].keys[:1] + maps["cross"].queries[1:2] == [
        "<|startoftranscript|>",
        "<|transcribe|>",
    ]
    expected = np.concatenate([cross[..., :20], cross[..., 20:].sum(-1, keepdims=True)], axis=-1)
    assert_close(np.array(maps["cross"].layers), expected, 1e-3)
    assert_close(np.array(maps["decoder"].layers), torch.cat(outputs.decoder_attentions), 1e-3)


@pytest.mark.slow
def test_a_transcriber_from_scratch_is_drawn_over_its_first_window(tmp_path, capsys):
    model, samples = kx.load(GOLDEN / "transcriber.keras"), tones.spoken("low high middle")
    queries, keys, layers = kx.attention_maps(model, (samples, 8000))["cross"]
    assert "".join(queries) == " low high middle</s>"
    assert keys == [f"{x * 0.04:.2f} s" for x in range(15)]  # Its padding is masked.
    assert_close(np.sum(layers, axis=-1), np.ones(np.shape(layers)[:-1]))

    long = np.pad(samples, (0, round(model.window_seconds * 8000)))
    (coarse,) = recording_views(model, (long, 8000), is_coarse=True)[0]["cross"].layers[:1]
    assert coarse.shape[-1] <= 16 and np.allclose(coarse.sum(axis=-1), 1)
    (tmp_path / "talk.wav").write_bytes(encoded(long, 8000))
    for name in ("a.png", "a.html"):
        kx.save_attention(model, tmp_path / "talk.wav", tmp_path / name)
        assert f"Only the first {model.window_seconds:g} seconds" in capsys.readouterr().err
    assert '"text": "talk.wav"' in (tmp_path / "a.html").read_text()
    with pytest.raises(kx.InputError, match="has no sound"):
        kx.attention_maps(model, (np.zeros(99), 8000))
