"""ViT and DINOv2 beside transformers: from files to outputs, in Keras and in exports, and back."""

import json
from pathlib import Path

import numpy as np
import onnx
import peft
import pytest
import torch
import transformers
from checkpoints import checkpoint, edited_copy, image_processor_of
from marks import rehearsal, slow
from pictures import TINY, photo
from PIL import Image
from support import assert_close, export_and_load, normal

import keras_xformer as kx

HEAD, PREPROCESSOR = "ForImageClassification", "preprocessor_config.json"
KINDS = ["vit", "dinov2"]
LABELS = {0: "crane", 1: "cat", 2: "crane"}  # As in ImageNet: the bird, and the machine.


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for index, size in enumerate([(37, 61), (90, 23), (9, 9)]):
        photo(*size, seed=index).save(folder / f"{index}.jpg")
    return sorted(folder.iterdir())


def theirs(model, processor, files):
    return model(**processor([Image.open(x).convert("RGB") for x in files], return_tensors="pt"))


def reopened(folder, kind):
    """transformers' model, which must have found every weight, and its processor."""
    auto = transformers.AutoModelForImageClassification
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.requires_grad_(False), image_processor_of(folder, kind)


def nudged(model):
    for index, weight in enumerate(model.trainable_weights):
        weight.assign_add(0.1 * normal(*weight.shape, seed=index))
    return model


def hidden_states(model, files):
    return model.network(np.float32(model.processor.encode(files)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_classifier_in_keras_and_as_onnx(kind, files, tmp_path):
    folder, original, processor = checkpoint(kind, HEAD, id2label=LABELS)
    model, expected = kx.from_pretrained(folder), theirs(original, processor, files).logits.numpy()
    exported = export_and_load(model, tmp_path / "m.onnx")
    for ours in (model, exported):
        assert_close(ours.predict(files), expected, 1e-4)
        assert_close(ours.predict(files[:1]), expected[:1], 1e-4)
        assert list(ours.labels) == list(LABELS.values())
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert [x.name for x in (*graph.input, *graph.output)] == ["pixels", "logits"]
    assert all("direct" in x.output[0] for x in graph.node if x.op_type == "Softmax")
    shapes = {"vit": ([16, 16], None, None, "bilinear"), "dinov2": (None, 15, [12, 13], "bicubic")}
    assert tuple(exported.manifest["image_processing"].values()) == (*shapes[kind], 3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [slow("vit", {}), rehearsal("dinov2", {"portable": True})],
)
def test_other_exports(kind, options, files, tmp_path):
    folder, original, processor = checkpoint(kind, HEAD, id2label=LABELS)
    path = tmp_path / ("m.onnx" if options else "saved_model")
    exported = export_and_load(kx.from_pretrained(folder), path, **options)
    assert_close(exported.predict(files), theirs(original, processor, files).logits.numpy(), 1e-4)


@pytest.mark.slow
def test_a_preset_in_int8(files, tmp_path, capsys):
    model = kx.ImageClassifier(5, **TINY | {"width": 64, "intermediate_dim": 128})
    folder = str(files[0].parent)
    exported = export_and_load(model, tmp_path / "m.onnx", quantize="int8", sample=folder)
    assert "On 3 of your images" in capsys.readouterr().err
    assert "QuantizeLinear" in {x.op_type for x in onnx.load(tmp_path / "m.onnx").graph.node}
    assert_close(exported.predict(files), model.predict(files), 0.05)


def test_training_sees_the_pixels_of_the_processor(files):
    folder, _, processor = checkpoint("dinov2")
    model = kx.ImageClassifier.from_pretrained(folder, labels=3)
    pixels, labels = model.dataset(files, [0, 1, 2])[0]
    plain = {"do_rescale": False, "do_normalize": False}
    expected = processor([*map(Image.open, files)], **plain).pixel_values
    np.testing.assert_array_equal(pixels, np.transpose(expected, (0, 2, 3, 1))[labels])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("dinov2", {}),
        slow("vit", {"qkv_bias": False}),
        rehearsal("dinov2", {"use_mask_token": False}),
    ],
)
def test_an_encoder_gets_a_head_and_goes_back(kind, settings, files, tmp_path):
    folder, original, processor = checkpoint(kind, **settings)
    with pytest.raises(ValueError, match=r"no head for an ImageClassifier\. Pass `labels`"):
        kx.from_pretrained(folder)
    model = kx.from_pretrained(folder, labels=["a", "b", "c"])
    expected = theirs(original, processor, files).last_hidden_state.numpy()
    assert_close(hidden_states(model, files), expected, 1e-4)

    nudged(model).save(tmp_path / "m.keras")
    kx.load(tmp_path / "m.keras").save_pretrained(tmp_path / "out")
    again, processor = reopened(tmp_path / "out", kind)
    assert again.config.id2label == {0: "a", 1: "b", 2: "c"}
    assert_close(model.predict(files), theirs(again, processor, files).logits.numpy(), 1e-4)
    assert kx.from_pretrained(tmp_path / "out").stored_settings() == model.stored_settings()


def test_fewer_blocks_and_another_size(files, tmp_path):
    folder = checkpoint("dinov2", HEAD, id2label=LABELS)[0]
    model = kx.from_pretrained(folder, num_layers=1, image_size=(36, 20))
    model.save(tmp_path / "m.keras")
    kx.load(tmp_path / "m.keras").save_pretrained(tmp_path / "out")
    again, processor = reopened(tmp_path / "out", "dinov2")
    assert (again.config.num_hidden_layers, again.config.id2label) == (1, LABELS)
    assert (processor.size["shortest_edge"], processor.crop_size["height"]) == (45, 36)
    pixels = np.stack(model.processor.encode(files))
    assert_close(model(pixels), theirs(again, processor, files).logits.numpy(), 1e-4)
    with pytest.raises(ValueError, match="takes only images of 16 pixels a side"):
        kx.from_pretrained(checkpoint("vit", HEAD, id2label=LABELS)[0], image_size=32)


@pytest.mark.parametrize("kind", ["vit", rehearsal("dinov2")])
def test_adapters_go_to_peft_and_come_from_it(kind, files, tmp_path):
    folder, _, processor = checkpoint(kind)
    model = kx.ImageClassifier.from_pretrained(folder, labels=["a", "b", "c"])
    model.enable_lora(2)
    nudged(model).save_adapter(tmp_path / "ours")
    pixels = np.stack(model.processor.encode(files))

    def base():
        return transformers.AutoModelForImageClassification.from_pretrained(folder, num_labels=3)

    adapted = peft.PeftModel.from_pretrained(base(), tmp_path / "ours").requires_grad_(False)
    for ours in (model, kx.from_pretrained(tmp_path / "ours")):
        assert_close(ours(pixels), theirs(adapted, processor, files).logits.numpy(), 1e-4)

    targets = {"target_modules": ["q_proj", "o_proj", "fc2"], "modules_to_save": ["classifier"]}
    torch.manual_seed(0)
    adapted = peft.get_peft_model(base(), peft.LoraConfig(r=2, init_lora_weights=False, **targets))
    adapted.requires_grad_(False).save_pretrained(tmp_path / "theirs")
    ours = kx.from_pretrained(tmp_path / "theirs", labels=["x", "y", "z"])
    assert_close(ours(pixels), theirs(adapted, processor, files).logits.numpy(), 1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"size": {"height": 21, "width": 9}, "resample": 1},  # The crop reaches past it.
        {"size": 14, "crop_size": 11, "resample": 0, "do_normalize": False},
        {"size": [8, 12], "do_center_crop": False, "do_rescale": False, "image_std": 100},
    ],
)
def test_a_processors_settings(changes, files, tmp_path):
    folder, original, _ = checkpoint("dinov2")
    edited_copy(folder, tmp_path, PREPROCESSOR, **changes)
    expected = theirs(original, image_processor_of(tmp_path, "dinov2"), files).last_hidden_state
    model = kx.from_pretrained(tmp_path, labels=2)
    assert_close(hidden_states(model, files), expected.numpy(), 1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (PREPROCESSOR, {"do_center_crop": False}, "sets do_center_crop to False"),
        (PREPROCESSOR, {"size": {"longest_edge": 9}}, "sets size to"),
        (PREPROCESSOR, {"crop_size": "12"}, "must be a whole number above 0"),
        (PREPROCESSOR, {"image_std": [0.5, 0.5]}, "sets image_std to"),
        (PREPROCESSOR, {"image_processor_type": "ConvNextImageProcessor"}, "image_processor_type"),
        ("config.json", {"use_swiglu_ffn": True}, "sets use_swiglu_ffn to True"),
        ("config.json", {"hidden_size": 12_000_000}, "hidden_size is 12,000,000"),
        ("config.json", {"mlp_ratio": 3}, "mlp_ratio is 72"),
        ("config.json", {"image_size": 400}, "num_positions is 10,001"),
    ],
)
def test_what_cannot_be_used_is_named(name, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        kx.from_pretrained(
            edited_copy(checkpoint("dinov2")[0], tmp_path, name, **changes), labels=2
        )


def test_a_missing_processor_and_the_wrong_task(tmp_path):
    folder = edited_copy(checkpoint("dinov2")[0], tmp_path)
    with pytest.raises(ValueError, match="can be an ImageClassifier, but not a Classifier"):
        kx.Classifier.from_pretrained(folder, labels=2)
    (folder / PREPROCESSOR).unlink()
    with pytest.raises(ValueError, match=f"has no {PREPROCESSOR}"):
        kx.from_pretrained(folder, labels=2)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("kind", "name"), [("vit", "google/vit-base-patch16-224"), ("dinov2", "facebook/dinov2-small")]
)
def test_public_checkpoints_on_real_photos(kind, name, tmp_path):
    import matplotlib
    import sklearn

    files = sorted((Path(sklearn.__file__).parent / "datasets/images").glob("*.jpg"))
    files.append(Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg"))
    model = kx.from_pretrained(name, **({"labels": 10} if kind == "dinov2" else {}))
    original = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    expected = theirs(original, image_processor_of(name, kind), files).last_hidden_state.numpy()
    assert_close(hidden_states(model, files), expected, 1e-3)

    model.save_pretrained(tmp_path / "out")
    expected = theirs(*reopened(tmp_path / "out", kind), files).logits.numpy()
    for ours in (model, export_and_load(model, tmp_path / "m.onnx")):
        assert_close(ours.predict(files), expected, 1e-3)
    if kind == "vit":
        assert_close(theirs(*reopened(name, kind), files).logits.numpy(), expected)
        saved = json.loads((tmp_path / "out/config.json").read_text())["id2label"]
        assert list(saved.values()) == list(original.config.id2label.values())
        best = [original.config.id2label[index] for index in expected.argmax(axis=1)]
        assert [found.label for found in model.classify(files)] == best
