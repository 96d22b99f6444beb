"""PEFT adapters that add tokens or train their vectors, against PEFT."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from checkpoints import checkpoint
from marks import slow_except
from support import TESTS, assert_close

import keras_xformer as kx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_BOTH = ["embed_tokens", "lm_head"]
_HEADS = {"t5": "ForSeq2SeqLM", "bart": "ForSeq2SeqLM", "bert": "ForMaskedLM"}
# The family, whether its output is tied, and LoRA's settings. Negative indices count from the end.
CASES = {
    "whole": ("llama", True, {}),
    "saved modules": ("llama", True, {"modules_to_save": _BOTH}),
    "saved input": ("llama", True, {"modules_to_save": ["embed_tokens"]}),
    "adapted input": ("llama", True, {"target_modules": ["embed_tokens"]}),
    "adapted both": ("llama", False, {"target_modules": _BOTH}),
    "rows": ("llama", True, {"trainable_token_indices": [3, -1]}),
    "rows alone": ("llama", True, {"trainable_token_indices": [-1, 3, -2]}),
    "rows apart": (
        "llama",
        False,
        {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4]}},
    ),
    "t5 rows": ("t5", True, {"trainable_token_indices": [3, -1]}),
    "bart": ("bart", True, {}),
    "masks": ("bert", True, {}),
}


def trained(folder, kind, is_tied, settings, save_embedding_layers="auto"):
    """PEFT's model with two more tokens and random adapters, after it has been saved."""
    head = _HEADS.get(kind, "ForCausalLM")
    path = checkpoint(kind, head, tie_word_embeddings=is_tied)[0]
    base = getattr(transformers, f"AutoModel{head}").from_pretrained(path)
    tokenizer, size = transformers.AutoTokenizer.from_pretrained(path), base.config.vocab_size + 2
    tokenizer.add_tokens([f"<new{i}>" for i in range(size - len(tokenizer))])
    torch.manual_seed(0)
    base.resize_token_embeddings(size, mean_resizing=False)
    if isinstance(indices := settings.get("trainable_token_indices"), list):
        settings = settings | {"trainable_token_indices": [index % size for index in indices]}
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.normal_(0, 0.2)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    tokenizer.save_pretrained(folder)
    return model.requires_grad_(False), tokenizer


def test_a_stored_adapter(tmp_path):
    folder = TESTS / "pretrained/files/added-tokens"
    expected = json.loads((folder / "expected.json").read_text())
    model = kx.from_pretrained(folder / "adapter", base=folder / "base")
    found = model.generate([expected["prompt"]], max_new_tokens=expected["max_new_tokens"])
    assert found == [expected["text"]]
    model.save_pretrained(tmp_path)
    ids = np.array([[39, 5, 7]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    assert_close(model(ids), theirs(torch.tensor(ids)).logits.numpy(), 1e-4)


@pytest.mark.parametrize("case", slow_except(["saved modules", "rows alone"], CASES))
def test_logits_and_new_ids(case, tmp_path):
    theirs, tokenizer = trained(tmp_path, *CASES[case], False if "alone" in case else "auto")
    ids = np.array([[4, len(tokenizer) - 1, 3, len(tokenizer) - 2, 2]])
    has_source = theirs.config.is_encoder_decoder
    inputs = dict.fromkeys(["input_ids", *["decoder_input_ids"] * has_source], torch.tensor(ids))
    model = (kx.MaskedLanguageModel if case == "masks" else kx).from_pretrained(tmp_path)
    assert_close(model([ids, ids] if has_source else ids), theirs(**inputs).logits.numpy(), 1e-4)
    assert model.tokenizer.encode("cat<new1>") == tokenizer("cat<new1>").input_ids


@pytest.mark.parametrize(
    ("is_tied", "settings", "message"),
    [
        (True, {}, "adds '<new0>', for which adapter_model.safetensors has no vector"),
        (True, {"trainable_token_indices": [-1]}, "305 tokens, but embed_tokens.weight has only"),
        (False, {"modules_to_save": ["embed_tokens"]}, "305 tokens, but lm_head.weight has only"),
    ],
)
def test_vectors_that_were_not_saved(is_tied, settings, message, tmp_path):
    trained(tmp_path, "llama", is_tied, settings, save_embedding_layers=False)
    with pytest.raises(ValueError, match=message):
        kx.from_pretrained(tmp_path)
