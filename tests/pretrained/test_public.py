"""Public checkpoints against transformers. Run with `pytest -m hub`."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import generated, pipeline_entities
from support import TESTS, assert_close, assert_same, run_code

import keras_xformer as kx

pytestmark = pytest.mark.hub

TEXTS = [
    "Angela Merkel met Tim Cook of Apple in São Paulo on 3 May, and they didn't agree.",
    "What a dull, lifeless film!",
    "  The Zürich café charges €4.50 for an éclair 🥐 (東京: ¥700)...\tTruly lovely?",
]
ARTICLE = (
    "The town council voted on Tuesday to rebuild the footbridge that a flood swept away last "
    "spring. The new bridge will be two metres higher than the old one and will cost about four "
    "million pounds, half of which comes from a national fund. Work is to begin in March and to "
    "last ten months. Until then, a ferry will carry pupils to the school on the east bank. "
    "Shopkeepers, who say that trade has fallen by a third, welcomed the decision."
)


def reference(name, auto):
    model = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(name)


def forms(name, folder):
    """The import, then its `.keras` file, its ONNX file and its SavedModel, each loaded."""
    model = kx.from_pretrained(name)
    yield model
    model.save(folder / "m.keras")
    yield kx.load(folder / "m.keras")
    for path in (folder / "m.onnx", folder / "saved"):
        model.export(path)
        yield kx.load(path)


def served(saved, texts, key, **options):
    import tensorflow as tf

    signature = getattr(saved.engine.saved_model, "with_options" if options else "serve")
    values = signature(tf.constant(texts), **options)[key].numpy()
    return [x.decode() for x in values] if values.dtype == object else values


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_translators(name, tmp_path):
    theirs, tokenizer = reference(name, "AutoModelForSeq2SeqLM")
    texts = [f"translate English to German: {text}" for text in TEXTS]
    ids = generated(theirs, tokenizer, texts, max_new_tokens=40)
    expected = tokenizer.batch_decode(ids, skip_special_tokens=True)
    for form in forms(name, tmp_path):
        assert form.tokenizer.encode_batch(texts) == tokenizer(texts).input_ids
        assert form.translate(texts, max_new_tokens=40) == expected
    assert served(form, texts, "text", max_new_tokens=40) == expected


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_models(name, tmp_path):
    theirs, tokenizer = reference(name, "AutoModelForCausalLM")
    ids = generated(theirs, tokenizer, TEXTS, max_new_tokens=24)
    expected = tokenizer.batch_decode(ids, skip_special_tokens=True)
    messages, prompts = [], []
    for text in (
        ["My name is Sam.", "Name a fruit.", "Who am I?"] if tokenizer.chat_template else []
    ):
        messages.append({"role": "user", "content": text})
        prompts.append(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        )
        (reply,) = generated(theirs, tokenizer, prompts[-1:], max_new_tokens=24)
        reply = tokenizer.decode(reply, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
    for form in forms(name, tmp_path):
        assert form.tokenizer.encode_batch(TEXTS) == tokenizer(TEXTS).input_ids
        assert form.generate(TEXTS, max_new_tokens=24) == expected
        for turn, prompt in enumerate(prompts):
            *history, reply = messages[: 2 * turn + 2]
            assert form.chat_prompt(history) == prompt
            assert "".join(form.chat(history, stream=True, max_new_tokens=24)) == reply["content"]


def test_tagger(tmp_path):
    name = "dslim/bert-base-NER"
    expected = pipeline_entities(*reference(name, "AutoModelForTokenClassification"), TEXTS)
    for form in forms(name, tmp_path):
        for found, wanted in zip(form.tag(TEXTS), expected, strict=True):
            assert [(x.start, x.end, x.label) for x in found] == [x[:3] for x in wanted]
            assert [x.score for x in found] == pytest.approx([x[3] for x in wanted], abs=1e-4)
    assert served(form, TEXTS[:1], "spans")[0].tolist() == [[*x[:2]] for x in expected[0]]


def test_classifier(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = transformers.pipeline("text-classification", name)(TEXTS)
    for form in forms(name, tmp_path):
        for found, wanted in zip(form.classify(TEXTS), expected, strict=True):
            assert found._asdict() == pytest.approx(wanted, abs=1e-4)
    assert served(form, TEXTS, "labels") == [x["label"] for x in expected]


def mean_vectors(name):
    theirs, tokenizer = reference(name, "AutoModel")
    means = [theirs(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in TEXTS]
    return torch.nn.functional.normalize(torch.cat(means)).numpy()


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_sentence_encoders(name, tmp_path):
    name = f"sentence-transformers/{name}"
    expected = mean_vectors(name)
    for form in forms(name, tmp_path):
        assert_close(form.embed(TEXTS), expected)
    assert_close(served(form, TEXTS, "embeddings"), expected)


def test_e5_gets_the_prompts_of_its_card():
    from sentence_transformers import SentenceTransformer

    name = "intfloat/e5-small-v2"
    model, theirs = kx.from_pretrained(name), SentenceTransformer(name)
    queries, passages = (theirs.encode(TEXTS, prompt=x) for x in ("query: ", "passage: "))
    assert_close(model.embed(TEXTS), queries)
    scores = sorted(passages @ queries[1], reverse=True)
    assert [x.score for x in model.rank(TEXTS[1], TEXTS)] == pytest.approx(scores, abs=1e-4)


def test_modernbert_fills_masks_past_its_window(tmp_path):
    name = "answerdotai/ModernBERT-base"
    theirs, tokenizer = reference(name, "AutoModelForMaskedLM")
    texts = ["The capital of France is [MASK].", 3 * ARTICLE + " The [MASK] will be higher."]
    expected = []
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt")
        (logits,) = theirs(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id]
        scores, ids = logits.softmax(0).topk(5)
        words = [tokenizer.decode([i]).strip() for i in ids]
        expected.append([[*zip(words, scores.tolist(), strict=True)]])
    model = kx.MaskedLanguageModel.from_pretrained(name)
    model.export(tmp_path / "m.onnx")
    for form in (model, kx.load(tmp_path / "m.onnx")):
        assert_same(form.fill(texts), expected)


def test_zero_shot_with_bart():
    name, labels = "facebook/bart-large-mnli", ["films", "politics", "food"]
    expected = transformers.pipeline("zero-shot-classification", name)(TEXTS, labels)
    found = kx.from_pretrained(name).classify(TEXTS, candidates=labels, top_k=3)
    assert_same(found, [[*zip(x["labels"], x["scores"], strict=True)] for x in expected])


def test_xlm_roberta():
    name = "FacebookAI/xlm-roberta-base"
    assert_close(kx.from_pretrained(name).embed(TEXTS), mean_vectors(name))


def paragraphs():
    """If XQUAD is the path of `xquad.en.json`, the first paragraphs of five of its articles."""
    if "XQUAD" not in os.environ:
        return [ARTICLE]
    articles = json.loads(Path(os.environ["XQUAD"]).read_bytes())["data"][:5]
    return [article["paragraphs"][0]["context"] for article in articles]


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("facebook/bart-large-cnn", ""),
        ("google-t5/t5-small", "summarize: "),
        ("google/flan-t5-small", "summarize: "),
    ],
)
def test_summaries_with_the_checkpoints_own_search(name, prefix, caplog):
    texts = [ARTICLE] if prefix else paragraphs()  # T5 cannot spell all of XQuAD.
    code = f"""
        import json, transformers
        tokenizer = transformers.AutoTokenizer.from_pretrained({name!r})
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained({name!r})
        search = model.config.task_specific_params["summarization"] if {prefix!r} else {{}}
        search.pop("prefix", None)
        texts = [tokenizer({prefix!r} + x, return_tensors="pt") for x in {texts!r}]
        ids = [model.generate(**inputs, **search)[0] for inputs in texts]
        print(json.dumps(tokenizer.batch_decode(ids, skip_special_tokens=True)))
    """
    expected = json.loads(run_code(code))
    assert kx.from_pretrained(name, prefix=prefix).translate(texts) == expected
    assert not [x for x in caplog.records if x.name.startswith("keras_xformer")]


def test_what_t5_cannot_spell_is_counted(capsys):
    model = kx.from_pretrained("google-t5/t5-small")
    model.dataset(*kx.read_pairs(TESTS / "data/files/braces.jsonl"))
    notice = capsys.readouterr().err.splitlines()[-1]
    assert all(repr(character) in notice for character in "{<ř")
    model.translate(["Łódź"], max_new_tokens=2)
    assert "It lacks 'Ł', 'ź'." in capsys.readouterr().err
