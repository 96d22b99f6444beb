"""The families that write text, against transformers."""

import functools

import numpy as np
import pytest
import torch
from checkpoints import TEXTS, checkpoint, edited_copy, generated
from keras import ops
from marks import slow_except
from support import array, assert_close, command, export_and_load

import keras_xformer as kx
from keras_xformer.runtime.engines import OnnxEngine

_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_SUMMARIZER = {
    "num_beams": 3,
    "length_penalty": 2.0,
    "early_stopping": True,
    "forced_bos_token_id": 0,
    "min_length": 4,
    "max_length": 12,
    "no_repeat_ngram_size": 2,
}
CASES = {
    "gpt2": lambda: checkpoint("gpt2"),
    "llama": lambda: checkpoint("llama", tie_word_embeddings=True),
    "t5": lambda: checkpoint("t5"),
    "flan-t5": lambda: checkpoint(
        "t5", feed_forward_proj="gated-gelu", tie_word_embeddings=False, num_decoder_layers=1
    ),
    "bart": lambda: checkpoint("bart", generation=_SUMMARIZER),
    "marian": lambda: checkpoint(
        "marian", generation={"num_beams": 3, "bad_words_ids": [[5]], "renormalize_logits": True}
    ),
}
VARIANTS = {
    "llama3": lambda: checkpoint("llama", rope_parameters=_LLAMA3, attention_bias=True),
    "linear": lambda: checkpoint(
        "llama", rope_parameters={"rope_type": "linear", "factor": 4.0}, mlp_bias=True
    ),
    # The texts of each test run past their sliding windows.
    **{x: functools.partial(checkpoint, x) for x in ("qwen2", "qwen3", "gemma3_text")},
    **{x: functools.partial(checkpoint, x) for x in ("nllb", "m2m_100")},
}


def padded(rows, value):
    return np.array([row + [value] * (max(map(len, rows)) - len(row)) for row in rows])


@pytest.mark.parametrize("case", slow_except(["gpt2", "llama", "t5", "bart"], CASES | VARIANTS))
def test_logits_whole_padded_and_cached(case):
    folder, theirs, tokenizer = (CASES | VARIANTS)[case]()
    model = kx.from_pretrained(folder)
    rows = model.tokenizer.encode_batch(TEXTS)
    assert rows == tokenizer(TEXTS).input_ids
    translating, filler = theirs.config.is_encoder_decoder, model.tokenizer.filler_id
    # Each holds id 0, which is a token in most of these.
    targets = [[model.tokenizer.start_id or 0, 0, *range(4, n)] for n in (18, 5, 9)]
    batch = padded(targets, filler)
    together = array(model([padded(rows, filler), batch] if translating else batch))
    for source, target, in_batch in zip(rows, targets, together, strict=True):
        source, target, network = np.array([source]), np.array([target]), model.network
        inputs = {"input_ids": source, "decoder_input_ids": target}
        inputs = inputs if translating else {"input_ids": target}
        expected = theirs(**{name: torch.tensor(x) for name, x in inputs.items()}).logits.numpy()
        assert_close(model([source, target] if translating else target), expected, 1e-4)
        assert_close(in_batch[: target.size], expected[0], 1e-4)

        state = network.start_decoding(ops.array(source), 1) if translating else None
        *memory, cache = state or [network.start_decoding(1)]
        for start, stop in ((0, 1), (1, 2), (2, target.size)):
            tokens = ops.array(target[:, start:stop])
            logits, cache = network.decode_step(tokens, start, *memory, cache)
            assert_close(logits[:, -1] if translating else logits, expected[:, stop - 1], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_search_in_keras_reloaded_and_as_onnx(case, tmp_path):
    folder, theirs, tokenizer = CASES[case]()
    kx.from_pretrained(folder).save(tmp_path / "m.keras")
    model = kx.load(tmp_path / "m.keras")
    model.export(tmp_path / "m.onnx")
    exported = kx.load(tmp_path / "m.onnx")
    trials = [{"num_beams": 1}, {"num_beams": 4, "repetition_penalty": 1.3}, {}]
    whole = {"by_sentence": False} if case == "marian" else {}  # As transformers reads a text.
    for options in trials:
        options = options if case == "bart" else options | {"max_new_tokens": 9}
        expected = generated(theirs, tokenizer, TEXTS, **options)
        texts = tokenizer.batch_decode(expected, skip_special_tokens=True)
        for form in (model, exported):
            found, _ = getattr(form, f"{form.task}_ids")(tokenizer(TEXTS).input_ids, **options)
            assert found.tolist() == padded(expected, form.tokenizer.filler_id).tolist()
            assert getattr(form, form.task)([*TEXTS, " "], **options, **whole) == [*texts, ""]

    if model.task == "generate":  # transformers pads prompts on the left.
        rows = [row[::-1] for row in tokenizer(TEXTS).input_ids]
        feeds = {
            "input_ids": padded(rows, tokenizer.eos_token_id)[:, ::-1].copy(),
            "attention_mask": (padded(rows, -1)[:, ::-1] >= 0).astype("int64"),
            "max_new_tokens": np.array(9),
        }
        model.export(tmp_path / "portable.onnx", portable=True)
        found = OnnxEngine(tmp_path / "portable.onnx").run(feeds)["sequences"]
        assert found.tolist() == padded(expected, tokenizer.eos_token_id).tolist()


@pytest.mark.parametrize("case", ["t5", "bart", "marian"])
def test_the_training_loss_is_that_of_transformers(case):
    """Marian's end token and BART's first have id 0, and must count."""
    folder, theirs, tokenizer = CASES[case]()
    sources, targets = ["red cat and big dog", "house"], ["rot Katze und groß Hund", "Haus"]
    inputs = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    model = kx.from_pretrained(folder)
    model.compile(loss=kx.TokenCrossentropy(), run_eagerly=True)
    found = model.evaluate(model.dataset(sources, targets), verbose=0, return_dict=True)
    expected = theirs(**inputs).loss.item()
    assert found["loss"] == pytest.approx(expected, abs=1e-4)
    assert found["perplexity"] == pytest.approx(np.exp(expected), rel=1e-3)


def test_a_language_model_scores_and_learns_id_zero():
    folder, theirs, tokenizer = CASES["gpt2"]()
    text = "red cat!! dog!"
    ids = tokenizer(text, return_tensors="pt").input_ids
    assert 0 in ids
    model = kx.from_pretrained(folder)
    expected = theirs(ids, labels=ids).loss.item()
    assert model.score([text])["loss"] == pytest.approx(expected, abs=1e-4)

    model.compile(run_eagerly=True)
    ids = torch.tensor([[*ids[0], tokenizer.eos_token_id]])
    found = model.evaluate(model.dataset([text], 1), verbose=0, return_dict=True)
    assert found["loss"] == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-4)
    options = {"max_new_tokens": 30, "temperature": 3.0, "seed": 1}  # Many broken characters.
    assert (
        "".join(model.generate(text, stream=True, **options))
        == model.generate([text], **options)[0]
    )


@pytest.mark.slow
def test_a_saved_model_takes_raw_strings_with_the_prefix(tmp_path):
    import tensorflow as tf

    folder, theirs, tokenizer = CASES["flan-t5"]()
    model = kx.from_pretrained(folder, prefix="red ", search_options={"max_new_tokens": 7})
    saved = export_and_load(model, tmp_path / "saved")
    expected = generated(theirs, tokenizer, [f"red {text}" for text in TEXTS], max_new_tokens=7)
    served = saved.engine.saved_model.serve(tf.constant([*TEXTS, " "]))
    texts = tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert [text.decode() for text in served["text"].numpy()] == [*texts, ""]


def test_marian_reads_a_language_code_and_spells_foreign_words():
    folder, _, tokenizer = CASES["marian"]()
    text = ">>de<< red Katze grün"
    assert kx.from_pretrained(folder).tokenizer.encode(text) == tokenizer(text).input_ids


@pytest.mark.slow
def test_attention_is_shown_with_readable_tokens():
    maps = kx.attention_maps(kx.from_pretrained(CASES["bart"]()[0]), "red cat")
    assert "".join(maps["cross"].keys) == "<s>red cat</s>"
    assert len(maps["decoder"].layers) == 2


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen2", "qwen3", "gemma3_text"])
def test_sliding_windows_and_further_norms_as_onnx(case, tmp_path, long_prompts):
    folder, theirs, tokenizer = VARIANTS[case]()
    kx.from_pretrained(folder).save(tmp_path / "m.keras")
    model = kx.load(tmp_path / "m.keras")
    model.export(tmp_path / "m.onnx")
    exported, rows = kx.load(tmp_path / "m.onnx"), tokenizer(TEXTS).input_ids
    assert "step_file" in exported.manifest
    for options in ({"num_beams": 3}, {"num_beams": 1}):
        expected = generated(theirs, tokenizer, TEXTS, max_new_tokens=9, **options)
        found, _ = exported.generate_ids(rows, max_new_tokens=9, **options)
        assert found.tolist() == padded(expected, model.tokenizer.filler_id).tolist()
    cache = exported.new_cache(len(rows))
    for _ in range(7):
        for row, logits in zip(rows, exported.next_logits(rows, cache), strict=True):
            assert_close(logits, theirs(torch.tensor([row])).logits[0, -1].numpy(), 1e-4)
            row.append(int(logits.argmax()))
    if case == "gemma3_text":  # Past its context, the whole text's window moves too.
        options = {"min_new_tokens": 40, "max_new_tokens": 40, "num_beams": 2}
        found, expected = (x.generate_ids(rows, **options) for x in (exported, model))
        assert found[0].tolist() == expected[0].tolist()


@pytest.mark.slow
def test_one_export_translates_between_any_languages(tmp_path):
    folder, theirs, tokenizer = VARIANTS["nllb"]()
    folder = edited_copy(folder, tmp_path / "nllb", "tokenizer_config.json", src_lang=None)
    kx.from_pretrained(folder, target_language="deu_Latn").save(tmp_path / "m.keras")
    model = kx.load(tmp_path / "m.keras")
    model.export(tmp_path / "m.onnx")
    exported = kx.load(tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="`source_language`"):
        exported.translate(TEXTS)
    for source, target in (("fra_Latn", "eng_Latn"), ("eng_Latn", None)):
        tokenizer.src_lang = source
        forced = tokenizer.convert_tokens_to_ids(target or "deu_Latn")
        options = {"num_beams": 2, "max_new_tokens": 6}
        ids = generated(theirs, tokenizer, TEXTS, forced_bos_token_id=forced, **options)
        expected = [*tokenizer.batch_decode(ids, skip_special_tokens=True), ""]
        options |= {"source_language": source, "target_language": target, "by_sentence": False}
        for form in (model, exported):
            assert form.translate([*TEXTS, " "], **options) == expected
    feeds = {"input_ids": np.array([model.tokenizer.encode("cat")]), "max_new_tokens": np.array(2)}
    raw = exported.engine.run(feeds | {"attention_mask": np.ones_like(feeds["input_ids"])})
    assert raw["sequences"][0, 0] == forced


@pytest.mark.parametrize(("case", "codes"), [("nllb", "fra_Latn deu_Latn"), ("m2m_100", "fr de")])
def test_language_codes_open_sources_and_targets(case, codes, tmp_path):
    import transformers

    (source, target), folder = codes.split(), VARIANTS[case]()[0]
    edited_copy(folder, tmp_path, "tokenizer_config.json", src_lang=source, tgt_lang=target)
    model = kx.from_pretrained(tmp_path)
    assert (model.source_language, model.target_language) == (source, target)
    edited_copy(folder, tmp_path, "tokenizer_config.json", src_lang=None)  # As the public ones.
    model = kx.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="`target_language`"):
        model.translate(["cat"], source_language=source)
    model.target_language = target
    for use in (lambda: model.translate(["cat"]), lambda: model.dataset(["cat"], ["Katze"])):
        with pytest.raises(ValueError, match="`source_language`"):
            use()
    with pytest.raises(ValueError, match="'German' is not one of"):
        model.target_language = "German"
    model.source_language, model.target_language = source, target
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, src_lang=source, tgt_lang=target)
    expected = tokenizer("red cat", text_target="rot Katze")
    (sources, _), labels = model.dataset(["red cat"], ["rot Katze"])[0]
    assert (sources.tolist(), labels.tolist()) == ([expected.input_ids], [expected.labels])


@pytest.mark.slow
def test_beams_that_never_stop_early(tmp_path):
    folder, theirs, tokenizer = checkpoint("gpt2")
    ends = {"eos_token_id": list(range(0, 300, 7)), "pad_token_id": 0}
    options = {"num_beams": 2, "max_new_tokens": 24, "length_penalty": 3.0}
    usual = generated(theirs, tokenizer, TEXTS, **options, **ends)
    expected = generated(theirs, tokenizer, TEXTS, early_stopping="never", **options, **ends)
    assert expected != usual
    edited_copy(folder, tmp_path, "generation_config.json", early_stopping="never", **ends)
    found, _ = kx.from_pretrained(tmp_path).generate_ids(tokenizer(TEXTS).input_ids, **options)
    assert found.tolist() == padded(expected, 0).tolist()


def test_a_prefix_brings_the_search_of_its_task(tmp_path):
    folder, theirs, tokenizer = CASES["t5"]()
    search = {"num_beams": 3, "min_length": 5, "max_length": 8, "no_repeat_ngram_size": 1}
    tasks = {
        "summarization": search | {"prefix": "cat: "},
        "translation_en_to_de": {"num_beams": 4, "prefix": "dog: "},
    }
    edited_copy(folder, tmp_path, task_specific_params=tasks)
    (ids,) = generated(theirs, tokenizer, ["cat: house"], **search)
    result = command("predict", tmp_path, "--prefix", "cat: ", stdin="house\n")
    assert result.stdout == tokenizer.decode(ids, skip_special_tokens=True) + "\n"
    assert "num_beams" not in kx.from_pretrained(tmp_path, prefix="dog: ").search_options
