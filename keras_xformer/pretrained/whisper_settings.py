"""Whisper's generation config as a transcriber's arguments, and back."""

import re
from collections.abc import Mapping
from typing import Any

from keras_xformer.pretrained.files import PREPROCESSOR
from keras_xformer.pretrained.kinds import check_each, check_kind
from keras_xformer.pretrained.sentence_modules import ReadJson

_FILE = "generation_config.json"
_SPECTROGRAM = {"sampling_rate": 16000, "n_fft": 400, "hop_length": 160, "padding_value": 0}
_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
_TASKS = ("transcribe", "translate")
_LEAST_MULTILINGUAL_SIZE = 51865
_USUAL_LATEST_START = 50  # One second.

# transformers also takes a language by its English name.
_NAMES = """
    afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az
    bashkir:ba basque:eu belarusian:be bengali:bn bosnian:bs breton:br bulgarian:bg burmese:my
    cantonese:yue castilian:es catalan:ca chinese:zh croatian:hr czech:cs danish:da dutch:nl
    english:en estonian:et faroese:fo finnish:fi flemish:nl french:fr galician:gl georgian:ka
    german:de greek:el gujarati:gu haitian:ht haitian_creole:ht hausa:ha hawaiian:haw hebrew:he
    hindi:hi hungarian:hu icelandic:is indonesian:id italian:it japanese:ja javanese:jw
    kannada:kn kazakh:kk khmer:km korean:ko lao:lo latin:la latvian:lv letzeburgesch:lb
    lingala:ln lithuanian:lt luxembourgish:lb macedonian:mk malagasy:mg malay:ms malayalam:ml
    maltese:mt mandarin:zh maori:mi marathi:mr moldavian:ro moldovan:ro mongolian:mn myanmar:my
    nepali:ne norwegian:no nynorsk:nn occitan:oc panjabi:pa pashto:ps persian:fa polish:pl
    portuguese:pt punjabi:pa pushto:ps romanian:ro russian:ru sanskrit:sa serbian:sr shona:sn
    sindhi:sd sinhala:si sinhalese:si slovak:sk slovenian:sl somali:so spanish:es sundanese:su
    swahili:sw swedish:sv tagalog:tl tajik:tg tamil:ta tatar:tt telugu:te thai:th tibetan:bo
    turkish:tr turkmen:tk ukrainian:uk urdu:ur uzbek:uz valencian:ca vietnamese:vi welsh:cy
    yiddish:yi yoruba:yo
""".split()
_CODES = dict(pair.replace("_", " ").split(":") for pair in _NAMES)


def transcriber_arguments(config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
    """What an older generation config lacks is taken from the tokenizer's files."""
    _check_spectrogram(config, read(PREPROCESSOR))
    settings = read(_FILE) or config
    for key in ("lang_to_id", "task_to_id"):
        check_kind(_FILE, key, settings.get(key) or {}, "settings")
    for key in ("lang_to_id", "task_to_id", "no_timestamps_token_id", "begin_suppress_tokens"):
        check_each(_FILE, key, settings.get(key), "index")
    check_each(_FILE, "alignment_heads", settings.get("alignment_heads"), "index")
    added = {x["content"]: x["id"] for x in read("tokenizer.json").get("added_tokens", ())}
    added = read("added_tokens.json") | added

    def token_id(name: str) -> int:
        if name not in added:
            raise ValueError(f"Neither its {_FILE} nor its tokenizer has the token {name}.")
        return int(added[name])

    languages, tasks = {}, {}
    is_multilingual = settings.get("is_multilingual")
    if is_multilingual is None:
        is_multilingual = (
            "lang_to_id" in settings or config["vocab_size"] >= _LEAST_MULTILINGUAL_SIZE
        )
    if is_multilingual:
        named = (settings.get("lang_to_id") or added).items()
        languages = {found[1]: i for name, i in named if (found := _LANGUAGE.fullmatch(name))}
        tasks = {
            x: (settings.get("task_to_id") or {}).get(x) or token_id(f"<|{x}|>") for x in _TASKS
        }
    first = (settings.get("no_timestamps_token_id") or token_id("<|notimestamps|>")) + 1
    if max([first, *languages.values(), *tasks.values()]) >= config["vocab_size"]:
        raise ValueError(f"Its {_FILE} names a control token that its vocabulary has no room for.")
    latest = settings.get("max_initial_timestamp_index", _USUAL_LATEST_START)
    control_tokens = {
        "languages": languages,
        "tasks": tasks,
        "first_timestamp_id": first,
        "latest_start": config["vocab_size"] if latest is None else latest,
        "banned_first_ids": settings.get("begin_suppress_tokens") or [],
        "alignment_heads": settings.get("alignment_heads") or [],
    }
    return {"control_tokens": control_tokens, "language": _own_language(read(_FILE), languages)}


def _check_spectrogram(config: Mapping[str, Any], extractor: Mapping[str, Any]) -> None:
    expected = _SPECTROGRAM | {"feature_size": config["num_mel_bins"]}
    for key, value in expected.items():
        if extractor.get(key, value) != value:
            raise ValueError(
                f"Its {PREPROCESSOR} sets {key} to {extractor[key]!r:.60}, but the model reads a "
                f"spectrogram in which that is {value}."
            )


def _own_language(settings: Mapping[str, Any], languages: Mapping[str, int]) -> str | None:
    """The one that a fine-tuned checkpoint is set to, by its name, its code or its token."""
    given = str(settings.get("language")).strip("<|>").lower()
    if (code := _CODES.get(given, given)) in languages:
        return code
    forced = settings.get("forced_decoder_ids") or ()
    return next((code for code, token in languages.items() if [1, token] in forced), None)


def generation_settings(model: Any) -> dict[str, Any]:
    """Those with which transformers' Whisper writes what the model does."""
    control, languages = model._control, model.languages
    depth = len(model.network.decoder.blocks)  # `num_layers` may have left some out.
    settings = {
        "alignment_heads": [[*x] for x in control.alignment_heads if x[0] < depth] or None,
        "eos_token_id": model.tokenizer.end_id,  # It takes no list.
        "max_length": model.max_length,
        "begin_suppress_tokens": list(control.banned_first_ids),
        "is_multilingual": bool(languages),
        "no_timestamps_token_id": control.first_timestamp_id - 1,
        "prev_sot_token_id": control.first_timestamp_id - 3,
        "max_initial_timestamp_index": control.latest_start,
    }
    if not languages:
        return settings
    return settings | {
        "lang_to_id": {f"<|{code}|>": token for code, token in languages.items()},
        "task_to_id": dict(control.tasks),
        "task": "transcribe",
        "language": model._language_code(),
    }
