"""A checkpoint's `generation_config.json`, as our search's options and rules, and back."""

from collections.abc import Mapping
from typing import Any

from keras_xformer.generation.options import SearchOptions
from keras_xformer.pretrained.families import FAMILIES
from keras_xformer.pretrained.files import Files
from keras_xformer.pretrained.kinds import Kind, check_each
from keras_xformer.pretrained.task_heads import task_head

_SAME = ("num_beams", "length_penalty", "repetition_penalty", "no_repeat_ngram_size")
# With transformers' defaults.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_TRANSLATED = """
    do_sample max_length max_new_tokens min_length min_new_tokens early_stopping bad_words_ids
    suppress_tokens forced_bos_token_id forced_eos_token_id renormalize_logits
    bos_token_id eos_token_id pad_token_id decoder_start_token_id
""".split()
_KINDS: dict[str, Kind] = {"do_sample": "flag", "renormalize_logits": "flag"}  # Else numbers.

# Settings that we do not implement, each with the value at which it does nothing.
_NEUTRAL = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "exponential_decay_length_penalty": None,
    "begin_suppress_tokens": None,
}

# How transformers runs and what it returns, which changes no text.
_HARMLESS = (
    *("_", "transformers_version", "use_cache", "cache_", "output_", "return_", "compile_"),
    *("assistant_", "num_assistant_", "target_lookbehind", "remove_invalid_values", "disable_"),
)


def read_settings(files: Files, config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are given. An older checkpoint has them in its config."""
    known = (*_SAME, *_SAMPLING, *_TRANSLATED, *_NEUTRAL)
    older = {key: value for key, value in config.items() if key in known}
    settings = files.json("generation_config.json") or older
    file = "config.json" if settings is older else "generation_config.json"
    for key in settings.keys() & {*_SAME, *_SAMPLING, *_TRANSLATED} - {"early_stopping"}:
        check_each(file, key, settings[key], _KINDS.get(key, "number"))
    own = FAMILIES[config["model_type"]].own_generation_settings
    return {key: value for key, value in settings.items() if value is not None and key not in own}


def prefix_settings(config: Mapping[str, Any], prefix: Any) -> dict[str, Any]:
    """Those that T5's config gives to the task with this prefix, such as `"summarize: "`.

    A translation's are left out. They would only slow the search, and cut it at 300 tokens.
    """
    for name, settings in (config.get("task_specific_params") or {}).items():
        own = str(settings.get("prefix") or "").strip() if isinstance(settings, dict) else ""
        if own and own == str(prefix).strip() and not name.startswith("translation"):
            return {key: x for key, x in settings.items() if key != "prefix" and x is not None}
    return {}


def search_arguments(
    settings: Mapping[str, Any], has_source: bool, options: Any, rules: Any
) -> dict[str, Any]:
    """A model's. Given `options` and `rules` add to the checkpoint's, and `{}` drops those."""
    arguments: dict[str, Any] = {}
    if options != {}:
        own = SearchOptions().updated(**_search_options(settings, has_source))
        arguments["search_options"] = own.updated(**options or {}).as_defaults()
    if rules != {}:
        arguments["search_rules"] = _search_rules(settings, has_source) | (rules or {})
    return arguments


def _search_options(settings: Mapping[str, Any], has_source: bool) -> dict[str, Any]:
    """The model's defaults. A setting that would change the text, and that we lack, is refused."""
    for key, value in settings.items():
        implemented = key in (*_SAME, *_SAMPLING, *_TRANSLATED) or key.startswith(_HARMLESS)
        if not (implemented or value == _NEUTRAL.get(key) or value in (False, [])):
            _refuse(key, value)
    options = {key: settings[key] for key in _SAME if key in settings}
    if settings.get("do_sample") and settings.get("temperature") != 0:
        if settings.get("num_beams", 1) > 1:
            _refuse("do_sample with num_beams", settings["num_beams"])
        options |= {"do_sample": True} | {k: settings.get(k, v) for k, v in _SAMPLING.items()}
    else:  # For a call that turns it on.
        options |= {"do_sample": False} | {k: settings.get(k, v) for k, v in _SAMPLING.items()}
    for end in ("max", "min"):
        # These lengths count a translator's start token. A language model's count its prompt,
        # so there they bound only what can be known beforehand.
        if f"{end}_new_tokens" in settings:
            options[f"{end}_new_tokens"] = settings[f"{end}_new_tokens"]
        elif settings.get(f"{end}_length", 0) > 1:
            if end == "min" and not has_source:
                _refuse("min_length", settings["min_length"])
            options[f"{end}_new_tokens"] = settings[f"{end}_length"] - 1
    return options


def _search_rules(settings: Mapping[str, Any], has_source: bool) -> dict[str, Any]:
    """Fields of `SearchRules`."""
    banned = settings.get("bad_words_ids", [])
    if any(len(phrase) != 1 for phrase in banned):
        _refuse("bad_words_ids", banned)
    if (early := settings.get("early_stopping", False)) not in (True, False, "never"):
        _refuse("early_stopping", early)
    rules = {
        "banned_ids": [*(phrase[0] for phrase in banned), *settings.get("suppress_tokens", [])],
        "renormalize": bool(settings.get("renormalize_logits")),
        "early_stopping": early,
    }
    for ours, theirs in (("first", "forced_bos_token_id"), ("last", "forced_eos_token_id")):
        if ids := as_list(settings.get(theirs)):
            if len(ids) > 1 or not has_source:
                _refuse(theirs, settings[theirs])
            rules[f"forced_{ours}_id"] = ids[0]
    return rules


def generation_config(model: Any, has_source: bool) -> dict[str, Any]:
    """The settings with which transformers writes what this model does."""
    options, rules, tokenizer = model.default_options(), model._rules(), model.tokenizer
    settings = {key: getattr(options, key) for key in _SAME} | {
        "do_sample": bool(options.do_sample),
        "eos_token_id": list(tokenizer.end_ids),
        "pad_token_id": tokenizer.filler_id,
        "decoder_start_token_id": tokenizer.start_id if has_source else None,
        "max_new_tokens": options.max_new_tokens or None,
        "min_new_tokens": options.min_new_tokens or None,
        "forced_bos_token_id": rules.forced_first_id,
        "forced_eos_token_id": rules.forced_last_id,
        "suppress_tokens": list(rules.banned_ids) or None,
        "renormalize_logits": rules.renormalize or None,
        "early_stopping": rules.early_stopping or None,
    }
    settings |= {k: x for k, usual in _SAMPLING.items() if (x := getattr(options, k)) != usual}
    settings |= task_head(model.task).generation_settings(model)
    return {key: value for key, value in settings.items() if value is not None}


def as_list(ids: int | list[int] | None) -> list[int]:
    """A setting that holds no id, one, or several."""
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _refuse(key: str, value: Any) -> None:
    raise ValueError(
        f"Its generation config sets {key} to {value!r:.60}, which is not supported. To do "
        "without that config, pass `search_options={}` and `search_rules={}` in Python."
    )
