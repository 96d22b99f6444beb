"""`save_pretrained`: into transformers with the logits intact, and back."""

import json

import numpy as np
import pytest
import torch
import transformers
from checkpoints import TEXT_FAMILIES, TEXTS, checkpoint, generated
from marks import slow_except
from support import TESTS, assert_close, command, normal, small_translator

import keras_xformer as kx

WRITERS = "gpt2 llama qwen2 qwen3 gemma3_text t5 bart marian m2m_100 nllb".split()
READERS = "bert distilbert roberta xlm-roberta mpnet modernbert bart".split()


def tuned(model):
    """As after training all weights, and then LoRA adapters."""
    for _ in range(2):
        for i, weight in enumerate(model.trainable_weights):
            weight.assign_add(0.05 * normal(*weight.shape, seed=i))
        if not model.lora_rank:
            model.enable_lora(2)
    return model


def opened(folder, head):
    """transformers' model, which must have found every weight, and its tokenizer."""
    auto = getattr(transformers, f"AutoModel{head}")
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert [type(model).__name__] == model.config.architectures
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def test_every_family_is_tried():
    assert {*WRITERS, *READERS} - {"nllb"} == {*TEXT_FAMILIES}


@pytest.mark.parametrize("kind", slow_except(["gpt2"], WRITERS))
def test_families_that_write(kind, tmp_path):
    folder, _, first_tokenizer = checkpoint(kind)
    model = tuned(kx.from_pretrained(folder))
    model.save_pretrained(tmp_path)
    translates = model.task == "translate"
    theirs, tokenizer = opened(tmp_path, "ForSeq2SeqLM" if translates else "ForCausalLM")
    assert tokenizer(TEXTS).input_ids == first_tokenizer(TEXTS).input_ids
    assert tokenizer.chat_template == first_tokenizer.chat_template
    ids = np.array([tokenizer(TEXTS[0]).input_ids])
    targets = {"decoder_input_ids": torch.tensor([[2, 5, 7]])} if translates else {}
    expected = theirs(torch.tensor(ids), **targets).logits.numpy()
    for ours in (model, kx.from_pretrained(tmp_path)):
        assert_close(ours([ids, np.array([[2, 5, 7]])] if translates else ids), expected, 1e-4)


@pytest.mark.parametrize("kind", slow_except(["bert"], READERS))
def test_classifiers(kind, tmp_path):
    folder = checkpoint(kind)[0]
    model = tuned(kx.Classifier.from_pretrained(folder, labels=["a", "b"], transformers_head=True))
    model.save_pretrained(tmp_path)
    theirs, tokenizer = opened(tmp_path, "ForSequenceClassification")
    assert theirs.config.id2label == {0: "a", 1: "b"}
    inputs = tokenizer(
        TEXTS, TEXTS[::-1], padding=True, truncation="only_first", return_tensors="pt"
    )
    if kind == "distilbert":
        del inputs["token_type_ids"]
    for ours in (model, kx.from_pretrained(tmp_path)):
        assert_close(ours(inputs.input_ids.numpy()), theirs(**inputs).logits.numpy(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "modernbert"])
@pytest.mark.parametrize(
    ("task", "arguments", "head"),
    [
        (
            kx.Tagger,
            {"labels": ["PER"], "affixes": {"suffixes": {"s": 1}}},
            "ForTokenClassification",
        ),
        (kx.QuestionAnswerer, {"no_answer": True}, "ForQuestionAnswering"),
        (kx.MaskedLanguageModel, {"mask_rate": 0.2}, "ForMaskedLM"),
    ],
)
def test_other_heads_and_our_own_settings(kind, task, arguments, head, tmp_path):
    model = tuned(task.from_pretrained(checkpoint(kind)[0], **arguments))
    model.save_pretrained(tmp_path)
    theirs, tokenizer = opened(tmp_path, head)
    ids = tokenizer(TEXTS[0], return_tensors="pt").input_ids
    outputs = theirs(ids)
    expected = outputs.logits if "logits" in outputs else torch.stack(outputs[:2], 2)
    again = kx.from_pretrained(tmp_path)
    assert (type(again), again.stored_settings()) == (task, model.stored_settings())
    for ours in (model, again):
        assert_close(ours(ids.numpy()), expected.numpy(), 1e-4)


@pytest.mark.slow
def test_a_trained_regressor_from_its_keras_file(tmp_path):
    model = kx.Regressor.from_pretrained(checkpoint("roberta")[0], transformers_head=True)
    model.compile(run_eagerly=True)
    model.fit(TEXTS, [250.0, 300.0, 420.0], verbose=0)
    model.save(tmp_path / "m.keras")
    assert command("save-pretrained", "m.keras", "out", cwd=tmp_path).returncode == 0
    theirs, tokenizer = opened(tmp_path / "out", "ForSequenceClassification")
    expected = theirs(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits[:, 0].numpy()
    for ours in (model, kx.from_pretrained(tmp_path / "out")):
        assert ours.estimate(TEXTS) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_search_options_and_languages_are_kept(tmp_path):
    languages = {"source_language": "fra_Latn", "target_language": "deu_Latn"}
    options = {"num_beams": 3, "max_new_tokens": 6, "no_repeat_ngram_size": 2}
    model = kx.from_pretrained(checkpoint("nllb")[0], search_options=options, **languages)
    model.save_pretrained(tmp_path)
    theirs, tokenizer = opened(tmp_path, "ForSeq2SeqLM")
    expected = tokenizer.batch_decode(generated(theirs, tokenizer, TEXTS), skip_special_tokens=True)
    assert model.translate(TEXTS, by_sentence=False) == expected
    again = kx.from_pretrained(tmp_path)
    assert again.stored_settings() == model.stored_settings()


@pytest.mark.slow
def test_a_file_of_format_2_is_told_its_checkpoint(tmp_path):
    model = kx.load(TESTS / "golden/2/gpt2.keras", compile=False)
    with pytest.raises(ValueError, match="`like`"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is not like"):
        model.save_pretrained(tmp_path, like=checkpoint("llama")[0])
    network, (block, *_) = model.network, model.network.decoder.blocks
    sizes = {"n_embd": network.embedding.output_dim, "n_layer": len(network.decoder.blocks)}
    sizes |= {"n_head": block.num_heads, "n_positions": model.max_length}
    model.save_pretrained(tmp_path, like=checkpoint("gpt2", **sizes)[0])
    ids = np.array([[5, 9, 0, 7]])
    assert_close(
        model(ids), opened(tmp_path, "ForCausalLM")[0](torch.tensor(ids)).logits.numpy(), 1e-4
    )


def test_what_is_in_the_folder(tmp_path):
    folder = checkpoint("bert")[0]
    (tmp_path / "README.md").write_text("Mine")
    kx.from_pretrained(folder).save_pretrained(tmp_path)
    assert (tmp_path / "modules.json").is_file()
    tagger = kx.Tagger.from_pretrained(folder, labels=["PER"])
    tagger.save_pretrained(tmp_path)
    assert not (tmp_path / "modules.json").exists()
    assert (tmp_path / "README.md").read_text() == "Mine"

    (added := tmp_path / "chat_template.jinja").write_text("Mine")
    with pytest.raises(FileExistsError, match=r"chat_template\.jinja is not known to be from"):
        tagger.save_pretrained(tmp_path)
    cached = added.rename(tmp_path / "cached")
    (tmp_path / "config.json").unlink()
    (tmp_path / "config.json").symlink_to(cached)
    (tmp_path / "model.safetensors").chmod(0o640)
    tagger.save_pretrained(tmp_path)
    assert cached.read_text() == "Mine"
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == 0o640

    config = json.loads((tmp_path / "config.json").read_text())
    config["id2label"] = {"0": "O", "1": "B-LOC", "2": "I-LOC"}  # As if trained on elsewhere.
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert kx.from_pretrained(tmp_path).kinds == ["LOC"]
    with pytest.raises(FileExistsError, match="did not write"):
        tagger.save_pretrained(folder)
    with pytest.raises(ValueError, match="began as a checkpoint"):
        small_translator().save_pretrained(tmp_path / "new")
    assert not (tmp_path / "new").exists()
