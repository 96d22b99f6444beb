"""A small random Whisper with a window of ten seconds, made and saved by transformers."""

import functools

import tones
import torch
import transformers
from checkpoints import _bytes
from support import shared

RATE, SECONDS = 16000, 10
LANGUAGES = ("en", "de", "fr")
CONTROL = [
    *("endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe"),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
]
RECORDINGS = [
    tones.spoken(x, RATE, i) for i, x in enumerate(["low high", "middle", "high low " * 9])
]


def _write(folder, is_multilingual, num_bins):
    tokenizer = transformers.WhisperTokenizer(**_bytes(after=["<|endoftext|>"]))
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{x}|>" for x in CONTROL[1:]]})
    tokenizer.add_tokens([f"<|{step * 0.02:.2f}|>" for step in range(50 * SECONDS + 1)])
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in CONTROL}
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    special["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=16,
        num_mel_bins=num_bins,
        max_source_positions=50 * SECONDS,
        max_target_positions=40,
        begin_suppress_tokens=None,
        **{f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in sizes.items()},
        **special,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(float(name.endswith("norm.weight")), 0.1 if "conv" in name else 0.4)
        table = model.proj_out.weight
        table[ids["notimestamps"] + 1 :] *= 0.6  # So that words and timestamps take turns.
        table[ids["endoftext"]] *= 2
    settings = special | {
        "max_length": 40,
        "is_multilingual": is_multilingual,
        "no_timestamps_token_id": ids["notimestamps"],
        "max_initial_timestamp_index": 50,
        "alignment_heads": [[0, 1], [1, 0]],
        "suppress_tokens": [*range(0, 290, 3), *(ids[x] for x in CONTROL[1:-1] if len(x) > 2)],
        "begin_suppress_tokens": [*range(1, 290, 45), ids["endoftext"]],
    }
    if is_multilingual:
        settings["lang_to_id"] = {f"<|{code}|>": ids[code] for code in LANGUAGES}
        settings["task_to_id"] = {task: ids[task] for task in ("transcribe", "translate")}
    model.generation_config = transformers.GenerationConfig(**settings)
    extractor = transformers.WhisperFeatureExtractor(num_bins, chunk_length=SECONDS)
    for part in (model, tokenizer, extractor):
        part.save_pretrained(folder)


def checkpoint(is_multilingual=True):
    """The English one has 128 mel bins, as the largest models do."""
    bins = 80 if is_multilingual else 128
    write = functools.partial(_write, is_multilingual=is_multilingual, num_bins=bins)
    return shared(f"whisper-{bins}", write)


def reference(folder):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32
    )
    return model.requires_grad_(False).eval()


def features(folder, recordings):
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    return extractor(recordings, sampling_rate=RATE, return_tensors="pt").input_features


def logits(model, folder, recordings, ids):
    return model(features(folder, recordings), decoder_input_ids=torch.tensor(ids)).logits.numpy()


def generated(model, folder, recordings, timestamps=False, **options):
    """For each recording, the ids between the start and the end. With beams, also their scores."""
    if model.generation_config.is_multilingual:
        options["task"] = "transcribe"
    found = model.generate(
        features(folder, recordings),
        return_timestamps=timestamps,
        force_unique_generate_call=True,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    end = model.config.eos_token_id
    rows = [row[1 : [*row, end].index(end)] for row in found["sequences"].tolist()]
    return rows, found["sequences_scores"].numpy() if "sequences_scores" in found else None


def searched(model, recordings, language=None, **options):
    """The same from any form of one of our models."""
    options["target_language_id"] = model.languages.get(language, 0)
    found = model._search(tones.padded(recordings), model.default_options().updated(**options))
    return [*map(model._content, found["sequences"].tolist())], found["scores"]
