"""The files with which onnxruntime-genai opens the folder that holds a step file."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from keras_xformer.exporting.direct.step_layers import cache_sizes
from keras_xformer.inputs.subwords import SPECIAL_PIECES, UNKNOWN_ID
from keras_xformer.models.search_task import SearchTask
from keras_xformer.runtime.files import GENAI_FILES, GENAI_MARK

_SAME_OPTIONS = """
    num_beams num_return_sequences length_penalty temperature top_p repetition_penalty
    no_repeat_ngram_size
""".split()


def check_room(path: Path, earlier: Collection[Path]) -> None:
    """Fail now if a file of the user's is in the way."""
    for place in map(path.resolve().with_name, GENAI_FILES):
        if place.exists() and place not in earlier:
            raise FileExistsError(
                f"{place} would be replaced, but is no part of an earlier export to {path.name}. "
                "For onnxruntime-genai, give each model a folder of its own."
            )


def write_genai_files(model: SearchTask, path: Path) -> None:
    """Beside the step file at `path`."""
    configs = (_genai_config(model, path.name), _tokenizer_config(model))
    texts = [*(json.dumps(x, indent=2) for x in configs), model.tokenizer.to_json()]
    for name, text in zip(GENAI_FILES, texts, strict=True):
        path.with_name(name).write_text(text, encoding="utf-8")


def _genai_config(model: SearchTask, filename: str) -> dict[str, Any]:
    tokenizer, network, sizes = model.tokenizer, model.network, cache_sizes(model.network)
    decoder = {
        "filename": filename,
        "session_options": {"log_id": GENAI_MARK, "provider_options": []},
        "hidden_size": network.embedding.output_dim,
        "num_hidden_layers": sizes["blocks"],
        "num_attention_heads": network.decoder.blocks[0].self_attention.num_heads,
        "num_key_value_heads": sizes["key_heads"],
        "head_size": sizes["head_dim"],
    }
    options = model.default_options()
    search = {name: getattr(options, name) for name in _SAME_OPTIONS} | {
        "do_sample": bool(options.do_sample and options.temperature),
        "top_k": options.top_k or len(tokenizer),
        "max_length": model.max_length,
        "past_present_share_buffer": options.num_beams == 1,  # Its beams need a growing cache.
    }
    described = {
        "type": "decoder",
        "context_length": model.max_length,
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.filler_id,
        "eos_token_id": list(tokenizer.end_ids),
        "decoder": decoder,
    }
    return {"model": described, "search": search}


def _tokenizer_config(model: SearchTask) -> dict[str, Any]:
    settings = model.tokenizer.settings() or {}
    config = {
        "tokenizer_class": "PreTrainedTokenizer",
        "add_bos_token": bool(model.tokenizer.frame.opening),
        "clean_up_tokenization_spaces": False,
        **settings.get("named_tokens", {"unk_token": SPECIAL_PIECES[UNKNOWN_ID]}),
    }
    template = settings.get("chat_template")
    return config | ({"chat_template": template} if template else {})
