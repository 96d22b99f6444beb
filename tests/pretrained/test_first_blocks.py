"""`num_layers`, against transformers' models with their later blocks taken out."""

import copy
import json

import keras
import numpy as np
import pytest
import torch
import transformers
from checkpoints import TEXT_FAMILIES, checkpoint, edited_copy
from marks import slow_except
from support import SMALL, assert_close, command, task_files, tokenizer

import keras_xformer as kx
from keras_xformer.pretrained.families import FAMILIES

IDS, TARGETS = np.array([[4, 9, 5, 7, 8, 6, 5, 2]]), np.array([[2, 5, 7]])
HEAD = "ForSequenceClassification"
TASKS = """
    Regressor Translator LanguageModel MaskedLanguageModel QuestionAnswerer SentenceEncoder Tagger
""".split()


def shortened(model, count):
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        is_stack = name.endswith(("layer", "layers", "block", ".h")) and ".block." not in name
        if isinstance(module, torch.nn.ModuleList) and is_stack:
            del module[count:]
    return model


def their_logits(model):
    targets = {}
    if model.config.is_encoder_decoder:
        targets = {"decoder_input_ids": torch.tensor(TARGETS)}
    return model(torch.tensor(IDS), **targets).logits.detach().numpy()


@pytest.mark.parametrize("kind", slow_except(["t5"], TEXT_FAMILIES))
def test_every_family(kind, tmp_path):
    family = FAMILIES[kind]
    head = {"encoder": HEAD, "decoder": "ForCausalLM"}.get(family.shape, "ForSeq2SeqLM")
    folder, whole, _ = checkpoint(kind, head, **dict.fromkeys(family.depths, 3))
    expected = their_logits(shortened(whole, 2))
    assert np.abs(expected - their_logits(whole)).max() > 1e-3
    inputs = [IDS, TARGETS] if head == "ForSeq2SeqLM" else IDS

    kx.from_pretrained(folder).save(tmp_path / "whole.keras")
    for source in (folder, tmp_path / "whole.keras"):
        model = kx.from_pretrained(source, num_layers=2)
        assert_close(model(inputs), expected, 1e-4)
        model.save_pretrained(tmp_path / "short")
        auto = getattr(transformers, f"AutoModel{head}")
        theirs, report = auto.from_pretrained(tmp_path / "short", output_loading_info=True)
        assert not any(report.values()), report
        assert_close(their_logits(theirs), expected, 1e-4)


def test_stacks_of_unequal_depth_and_an_older_config(tmp_path):
    folder, whole, _ = checkpoint("bart", encoder_layers=3, decoder_layers=1)
    folder = edited_copy(folder, tmp_path / "old", num_hidden_layers=3)
    kx.Translator.from_pretrained(folder, num_layers=2).save_pretrained(tmp_path / "short")
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "short")
    assert_close(their_logits(theirs), their_logits(shortened(whole, 2)), 1e-4)


@pytest.mark.parametrize("name", slow_except(["Regressor"], TASKS))
def test_a_preset_keeps_its_head(name):
    """A pre-norm block whose sublayers write nothing is as good as absent."""
    task = getattr(kx, name)
    labels = {"labels": ["A"]} if task is kx.Tagger else {}
    source = task(tokenizer(), **labels, **SMALL | {"num_layers": 3})
    for weight in source.trainable_weights:
        weight.assign_add(0.1 * keras.random.normal(weight.shape))
    model = task.from_pretrained(source, num_layers=2)
    for stack in source.network.layers:
        if isinstance(stack, kx.Encoder | kx.Decoder):
            for weight in stack.blocks[2].weights:
                weight.assign(0 * weight)
    inputs = [IDS, TARGETS] if task is kx.Translator else IDS
    assert_close(model(inputs), source(inputs))
    assert (model.network.num_layers, model.network.dropout) == (2, source.network.dropout)
    assert model.stored_settings() == source.stored_settings()


def test_what_is_refused():
    folder = checkpoint("bert")[0]
    preset = kx.Regressor(tokenizer(), **SMALL | {"num_layers": 2})
    for source in (folder, preset):
        with pytest.raises(ValueError, match="is 3, but the number of its blocks is only 2"):
            kx.Classifier.from_pretrained(source, labels=2, num_layers=3)
        with pytest.raises(ValueError, match="positive integer"):
            kx.Regressor.from_pretrained(source, num_layers=0)
    own = keras.Sequential([keras.layers.Embedding(len(tokenizer()), 4), kx.EncoderBlock(2, 4)])
    with pytest.raises(ValueError, match="network of your own"):
        kx.Regressor.from_pretrained(kx.Regressor(tokenizer(), network=own), num_layers=1)


@pytest.mark.slow
def test_the_command(tmp_path):
    line = f"train classify --data classes.csv --from {checkpoint('distilbert')[0]} --epochs 1"
    line += " --output m.keras --num-layers"
    assert "only 2" in command(*line.split(), 3, cwd=task_files(tmp_path, 8)).stderr
    assert command(*line.split(), 1, cwd=tmp_path).returncode == 0
    assert command("save-pretrained", "m.keras", "out", cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["n_layers"] == 1
