"""`save_adapter`: into PEFT with the logits intact, and back."""

import errno
import json
import shutil
from unittest import mock

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
from checkpoints import TEXTS, checkpoint, edited_copy
from marks import slow_except
from support import TESTS, assert_close, normal, small_translator

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("error::UserWarning:peft")

WRITERS = "gpt2 llama qwen2 qwen3 gemma3_text t5 bart marian m2m_100 nllb".split()
READERS = "bert distilbert roberta xlm-roberta mpnet modernbert bart".split()
IDS, TARGETS = np.array([[4, 9, 5, 7, 2]]), np.array([[2, 5, 7]])


def adapted(model):
    """As after training LoRA adapters and any head."""
    model.enable_lora(2, alpha=3)
    for i, weight in enumerate(model.trainable_weights):
        weight.assign_add(0.1 * normal(*weight.shape, seed=i))
    return model


def opened(folder, head, **options):
    auto = getattr(peft, f"AutoPeftModel{head}")
    return auto.from_pretrained(folder, **options).requires_grad_(False)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("kind", slow_except(["gpt2"], WRITERS))
def test_families_that_write(kind, tmp_path):
    settings = {"search_options": {"num_beams": 2, "max_new_tokens": 5}}
    if kind == "nllb":
        settings |= {"source_language": "fra_Latn", "target_language": "deu_Latn"}
    model = kx.from_pretrained(checkpoint(kind)[0], **settings)
    if kind == "bart":
        model.freeze_encoder()
    adapted(model).save(tmp_path / "m.keras")
    kx.load(tmp_path / "m.keras").save_adapter(folder := tmp_path / "adapter")
    translates = model.task == "translate"
    theirs = opened(folder, "ForSeq2SeqLM" if translates else "ForCausalLM")
    targets = {"decoder_input_ids": torch.tensor(TARGETS)} if translates else {}
    expected = theirs(input_ids=torch.tensor(IDS), **targets).logits.numpy()
    again = kx.from_pretrained(folder)
    for ours in (model, again):
        assert_close(ours([IDS, TARGETS] if translates else IDS), expected, 1e-4)
    assert again.stored_settings() == model.stored_settings()
    assert again._rules() == model._rules()


@pytest.mark.parametrize("kind", slow_except(["modernbert"], READERS))
def test_classifiers(kind, tmp_path):
    arguments = {"labels": list("xyz"), "multi_label": True, "transformers_head": True}
    model = adapted(kx.Classifier.from_pretrained(checkpoint(kind)[0], **arguments))
    model.save_adapter(tmp_path)
    theirs = opened(tmp_path, "ForSequenceClassification", num_labels=3)
    again = kx.from_pretrained(tmp_path)
    assert again.stored_settings() == model.stored_settings()
    for ours in (model, again):
        assert_close(ours(IDS), theirs(input_ids=torch.tensor(IDS)).logits.numpy(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "modernbert"])
@pytest.mark.parametrize(
    ("task", "arguments", "head", "count"),
    [
        (kx.Tagger, {"labels": ["PER"]}, "ForTokenClassification", 3),
        (kx.Regressor, {"transformers_head": True}, "ForSequenceClassification", 1),
        (kx.QuestionAnswerer, {"no_answer": True}, "ForQuestionAnswering", 2),
        (kx.MaskedLanguageModel, {}, "", 2),
    ],
)
def test_other_heads(kind, task, arguments, head, count, tmp_path):
    model = adapted(task.from_pretrained(checkpoint(kind, "ForMaskedLM")[0], **arguments))
    if task is kx.Regressor:
        model.moments.assign([5.0, 2.0])
    model.save_adapter(tmp_path)
    outputs = opened(tmp_path, head, num_labels=count)(input_ids=torch.tensor(IDS))
    expected = outputs.logits if "logits" in outputs else torch.stack(outputs[:2], 2)
    again = kx.from_pretrained(tmp_path)
    assert (type(again), again.stored_settings()) == (task, model.stored_settings())
    for ours in (model, again):
        assert_close(ours(IDS), expected.numpy(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "arguments"),
    [(kx.Classifier, {"labels": ["a", "b"]}), (kx.SentenceEncoder, {"dense": [(5, "tanh")]})],
)
def test_a_head_that_transformers_lacks_is_a_module(task, arguments, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = checkpoint("bert", "ForSequenceClassification")[0]
    model = adapted(task.from_pretrained(folder, **arguments))
    for _ in range(2):
        model.save_adapter(tmp_path)
    theirs = opened(tmp_path, "ForFeatureExtraction")(input_ids=torch.tensor(IDS))
    assert_close(model.network(IDS), theirs.last_hidden_state.numpy(), 1e-4)
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    for ours in (model, kx.from_pretrained(tmp_path)):
        assert type(ours) is task
        assert_close(ours.predict(TEXTS, verbose=0), expected, 1e-4)


@pytest.mark.slow
def test_half_precision_and_an_own_template(tmp_path):
    model = kx.from_pretrained(checkpoint("llama")[0], dtype="bfloat16")
    model.tokenizer.chat_template = "{{ messages[0].content }}"
    adapted(model).save_adapter(tmp_path)
    assert kx.from_pretrained(tmp_path).tokenizer.chat_template == "{{ messages[0].content }}"


def test_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, folder = shutil.copytree(checkpoint("gpt2")[0], tmp_path / "base"), tmp_path / "adapter"
    folder.mkdir()
    mine = {"README.md": b"Mine", "tokenizer.model": b"Mine too"}
    for name, data in mine.items():
        (folder / name).write_bytes(data)
    model = adapted(kx.from_pretrained("./base"))
    for _ in range(2):
        model.save_adapter(folder)
    written = contents(folder)
    assert mine.items() <= written.items()
    assert json.loads(written["adapter_config.json"])["base_model_name_or_path"] == "./base"
    assert not any(str(tmp_path).encode() in data for data in written.values())
    assert all("lora_" in x for x in safetensors.numpy.load(written["adapter_model.safetensors"]))

    full = mock.patch("safetensors.numpy.save_file", side_effect=OSError(errno.ENOSPC, "Full"))
    with full, pytest.raises(OSError, match="No space"):
        model.save_adapter(folder, base=base)
    assert contents(folder) == written
    with pytest.raises(FileExistsError, match="holds an adapter"):
        model.save_pretrained(folder)
    with pytest.raises(FileExistsError, match="whole checkpoint"):
        model.save_adapter(base)
    edited_copy(folder, tmp_path / "theirs", "adapter_config.json", r=3)
    with pytest.raises(FileExistsError, match="did not write"):
        model.save_adapter(tmp_path / "theirs")

    base.rename("moved")
    with pytest.raises(OSError, match="give its new name as `base`"):
        model.save_adapter(folder)
    model.save_adapter(folder, base="moved")
    assert kx.from_pretrained(folder).checkpoint_origin["name"] == "moved"


def test_what_would_give_other_results_is_refused(tmp_path):
    base, folder = checkpoint("llama")[0], tmp_path / "adapter"
    with pytest.raises(ValueError, match="did not begin as one"):
        adapted(small_translator()).save_adapter(folder)
    with pytest.raises(ValueError, match=r"num_hidden_layers 1, but .* has 2"):
        adapted(kx.from_pretrained(base, num_layers=1)).save_adapter(folder)
    model = kx.from_pretrained(base)
    with pytest.raises(ValueError, match="no LoRA adapters"):
        model.save_adapter(folder)
    with pytest.raises(ValueError, match="rms_norm_eps"):
        adapted(model).save_adapter(folder, base=edited_copy(base, tmp_path / "b", rms_norm_eps=1))
    model.save_adapter(tmp_path / "first")
    with pytest.raises(ValueError, match="earlier adapters were merged"):
        adapted(kx.from_pretrained(tmp_path / "first")).save_adapter(folder)
    gain = model.network.decoder.output_norm.gamma
    gain.assign_add(np.eye(1, 24, dtype="float32")[0] * 1e-5)
    with pytest.raises(ValueError, match=f"1 of the weights .* {gain.path}"):
        model.save_adapter(folder)
    assert not folder.exists()


@pytest.mark.slow
def test_a_file_of_an_earlier_format_is_told_its_checkpoint(tmp_path):
    model = kx.load(TESTS / "golden/2/gpt2.keras", compile=False)
    if not model.lora_rank:
        adapted(model)
    with pytest.raises(ValueError, match="Give that as `base`"):
        model.save_adapter(tmp_path)
