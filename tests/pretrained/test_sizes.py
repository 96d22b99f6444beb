"""A config that does not fit its weights is refused before any weight is made."""

import json
import zipfile
from unittest import mock

import keras
import pytest
from checkpoints import TEXT_FAMILIES, checkpoint, edited_copy
from marks import slow_except
from support import TESTS

import keras_xformer as kx

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
ADAPTER = TESTS / "pretrained/files/added-tokens"
# Every setting of the tiny checkpoints that makes a network larger.
SIZES = """
    vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    intermediate_size max_position_embeddings type_vocab_size dim n_layers n_heads hidden_dim n_embd
    n_layer n_head n_inner n_positions d_model d_kv d_ff num_layers num_decoder_layers num_heads
    relative_attention_num_buckets encoder_layers decoder_layers encoder_ffn_dim decoder_ffn_dim
    encoder_attention_heads decoder_attention_heads
""".split()
_ROTARY = ("llama", "qwen2", "qwen3", "gemma3_text", "modernbert")  # Their positions cost nothing.


def refusal(open_model, *arguments, **options):
    unbuilt = mock.patch.object(keras.Layer, "add_weight", side_effect=AssertionError("Built."))
    with unbuilt, pytest.raises(ValueError) as caught:
        open_model(*arguments, **options)
    assert str(arguments[0]) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kind", slow_except(["bert", "gpt2", "llama", "t5"], TEXT_FAMILIES))
def test_each_size_is_compared(kind, tmp_path):
    folder = checkpoint(kind)[0]
    config = json.loads((folder / "config.json").read_text())
    names = config.keys() & SIZES
    names -= {"max_position_embeddings"} if kind in _ROTARY else set()
    assert len(names) >= 5
    for name in names:
        for value in (12_000_000, "12", -1, 2.5):
            edited_copy(folder, tmp_path, **{name: value})
            message = refusal(kx.from_pretrained, tmp_path)
            assert "config.json" in message
            assert name in message


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config", {"n_layer": 1}, "n_layer to 1, but the number of such blocks in model.safet"),
        ("config", {"n_embd": 48}, "does not fit model.safetensors: n_embd is 48, but"),
        ("config", {"layer_norm_epsilon": "1e-5"}, '"1e-5", but that must be a number, without'),
        ("config", {"layer_norm_epsilon": None}, "to null, but that must be a number"),
        ("config", {"tie_word_embeddings": "false"}, "must be true or false"),
        ("config", {"eos_token_id": ["2"]}, "config.json sets eos_token_id"),
        ("generation_config", {"max_length": "20"}, "generation_config.json sets max_length"),
        ("generation_config", {"do_sample": "false"}, "generation_config.json sets do_sample"),
        ("tokenizer_config", {"add_prefix_space": "no"}, "tokenizer_config.json sets add_prefix"),
    ],
)
def test_a_setting_is_named_with_its_file(name, changes, message, tmp_path):
    edited_copy(checkpoint("gpt2")[0], tmp_path, f"{name}.json", **changes)
    assert message in refusal(kx.from_pretrained, tmp_path)


def test_labels_are_compared_with_the_head(tmp_path):
    folder = checkpoint("bert", "ForSequenceClassification")[0]
    edited_copy(folder, tmp_path, id2label=dict(enumerate("abc")))
    assert "3 outputs, but the weight classifier.weight" in refusal(kx.from_pretrained, tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_file_that_never_arrived(name, tmp_path):
    path = edited_copy(checkpoint("gpt2")[0], tmp_path) / name
    for text, cause in (
        (POINTER, "is only a Git LFS pointer"),
        ("", "is empty"),
        ("[1]", "is dam"),
    ):
        path.write_text(text)
        assert f"{name} {cause}" in refusal(kx.from_pretrained, tmp_path)


def test_missing_weights_and_a_faulty_index(tmp_path):
    path = edited_copy(checkpoint("gpt2")[0], tmp_path) / "model.safetensors"
    shard = path.rename(tmp_path / "model-00001-of-00001.safetensors")
    assert "model.safetensors.index.json is missing" in refusal(kx.from_pretrained, tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    for text in ("", "{}", '{"weight_map": {}}', '{"weight_map": {"a": 1}}', "null"):
        index.write_text(text)
        assert f"Its {index.name} is " in refusal(kx.from_pretrained, tmp_path)
    index.unlink()
    shard.unlink()
    assert refusal(kx.from_pretrained, tmp_path).endswith("model.safetensors is missing.")
    path.symlink_to("../blobs/4d7a")
    assert "is a link to ../blobs/4d7a" in refusal(kx.from_pretrained, tmp_path)


def test_an_adapter_and_its_checkpoint(tmp_path):
    adapter, base = ADAPTER / "adapter", ADAPTER / "base"
    for changes, message in [
        ({"r": 4}, "the rank 4, but adapter_model.safetensors has 2"),
        ({"lora_alpha": "8"}, "adapter_config.json sets lora_alpha"),
    ]:
        edited = edited_copy(adapter, tmp_path / "a", "adapter_config.json", **changes)
        assert message in refusal(kx.from_pretrained, edited, base=base)
    deep = edited_copy(base, tmp_path / "b", num_hidden_layers=1_000_000)
    message = refusal(kx.from_pretrained, adapter, base=deep)
    assert f"an adapter for {deep}. Its config.json sets num_hidden_layers" in message
    other = checkpoint("llama")[0]
    assert "trained on another checkpoint" in refusal(kx.from_pretrained, adapter, base=other)
    edited = edited_copy(adapter, tmp_path / "a", "adapter_config.json")
    (edited / "adapter_model.safetensors").write_text(POINTER)
    assert "adapter_model.safetensors is only a Git" in refusal(
        kx.from_pretrained, edited, base=base
    )


def edited_file(name, path, change, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(TESTS / "golden/3" / name) as source,
        zipfile.ZipFile(path, "w", compression) as copy,
    ):
        config = json.loads(source.read("config.json"))
        change(config["config"]["network"]["config"])
        for member in source.namelist():
            copy.writestr(
                member, json.dumps(config) if member == "config.json" else source.read(member)
            )
    return path


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("translator", lambda x: x.update(num_layers=10**6), "num_layers is 1000000, but"),
        ("translator", lambda x: x.update(num_decoder_layers=2), "num_decoder_layers is 2, but"),
        ("translator", lambda x: x.update(width=10**6), "width is 1000000, and no weight"),
        ("translator", lambda x: x.update(intermediate_dim="32"), "intermediate_dim is '32'"),
        ("gemma", lambda x: x["embedding"]["config"].update(input_dim=10**9), "input_dim is"),
        ("gemma", lambda x: x["decoder"]["config"]["blocks"].pop(), "1 of the decoder's 2 blocks"),
    ],
)
def test_a_keras_file(name, change, message, tmp_path):
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        path = edited_file(f"{name}.keras", tmp_path / "m.keras", change, compression)
        for open_model in (kx.load, kx.SentenceEncoder.from_pretrained):
            found = refusal(open_model, path)
            assert "config.json does not fit its model.weights.h5" in found
            assert message in found


def test_a_misfit_that_keras_finds(tmp_path):
    change = lambda x: x.update(intermediate_dim=x["vocabulary_size"])  # noqa: E731
    with pytest.raises(ValueError, match=r"does not fit its model\.weights\.h5"):
        kx.load(edited_file("translator.keras", tmp_path / "m.keras", change))
