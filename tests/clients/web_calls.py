"""Calls of every task for the JavaScript package, and what Python gives for each."""

import json
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from support import TESTS

import keras_xformer as kx
from keras_xformer.inputs.prompts import INSTRUCTION
from keras_xformer.runtime.manifest import MANIFEST

GOLDEN = TESTS / "golden"

SENTENCES = [
    "The red cat saw a dog in Paris.",
    "Ça va? Die Größe des gru\u0308nen Hauses, ΟΔΟΣ.",
    "🐈 red cat 👩\u200d👧 dog 𠮷野家の猫",
    "🐈 나는 서울에서 부산으로 간다 بباريس",
    " ",
]
DOCUMENT = " ".join(SENTENCES * 6)  # Several windows of each tagger and of the question answerer.
CHAT = [
    {"role": "user", "content": "red cat"},
    {"role": "assistant", "content": "rot Katze"},
    {"role": "Human", "content": "🐈 big<|end|> 犬"},
]


class Call(NamedTuple):
    model: str
    method: str
    inputs: list
    options: dict


def edited(source, path, outputs=None, **fields):
    """Write a golden file with these changes to its manifest. `outputs` changes its graph."""
    model = onnx.load(GOLDEN / source)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    metadata[MANIFEST] = json.dumps(json.loads(metadata[MANIFEST]) | fields)
    onnx.helper.set_model_props(model, metadata)
    if outputs:
        outputs(model.graph)
    onnx.save(model, path)
    return path


def as_values(graph):
    """Make a reranker's one logit a regressor's value."""
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "label_axis"))
    graph.node.append(onnx.helper.make_node("Squeeze", ["logits", "label_axis"], ["values"]))
    values = onnx.helper.make_tensor_value_info("values", onnx.TensorProto.FLOAT, ["batch"])
    graph.output[0].CopyFrom(values)


def task_files(folder):
    """The golden files by their names, and variants for the settings that none of them has."""
    files = {f"{x.parent.name}/{x.stem}": x for x in GOLDEN.glob("*/*.onnx")}
    encoder, reranker = "1/sentence_encoder.onnx", "3/modernbert_reranker.onnx"
    prompts = {"query": "red ", "passage": "dog ", "other": "big "}
    variants = {
        "multi_label": ("1/classifier.onnx", {"multi_label": True}),
        "entailment": ("2/bert.onnx", {"labels": ["contradiction", "Entailment"]}),
        "regressor": (reranker, {"task": "regress", "outputs": as_values}),
        "tanh": (reranker, {"activation": "tanh"}),
        "prompts": (encoder, {"prompts": prompts, "default_prompt": "other"}),
        "euclidean": (encoder, {"similarity": "euclidean", "normalize": False}),
        "windows": (encoder, {"prompts": prompts, "default_prompt": "other", "max_length": 12}),
        "raw_windows": (encoder, {"normalize": False, "max_length": 12}),
        "manhattan": (encoder, {"similarity": "manhattan"}),
        "bioes": ("2/bert_tagger.onnx", {"labels": ["O", "S-A", "A", "E-A", "B-B"]}),
    }
    for name, (source, changes) in variants.items():
        files[name] = edited(source, folder / f"{name}.onnx", **changes)
    return files


def calls_of(models, method, inputs, *options):
    """Each model with each input and each set of options. A tuple holds several arguments."""
    return [
        Call(model, method, list(x) if isinstance(x, tuple) else [x], own)
        for model in models.split()
        for x in inputs
        for own in options or [{}]
    ]


SHORT = {"max_new_tokens": 12}
SAMPLED = {"temperature": 1.5, "top_p": 0.95, "seed": 3, "max_new_tokens": 14, "min_new_tokens": 9}
STREAM, CUT = {"stream": True}, {"truncate": True}
BLANKS = ["", "\ufeff\t", "\u200b", "猫, 犬."]
PAIRS = [[SENTENCES[0], "red 🐈"], ["猫", ""]]
RANKED = [("red 🐈 cat", [*SENTENCES, "red cat", "red cat"])]
QUESTIONS = [
    (question, context)
    for question in ("red cat?", "犬?")
    for context in (*SENTENCES, DOCUMENT, "the dog is green . 🐈 the cat is red .")
]
MASKED = [*(x.replace(" ", " [MASK] ", 2) for x in SENTENCES), "[MASK]s[MASK]", "no mask"]
LANGUAGE_MODELS = "1/language_model 2/gpt2 2/llama 3/language_model 3/llama 4/llama_steps steps"
PROMPTS = [text[:15] for text in SENTENCES[1:]]  # The smallest context has 16 tokens.

CALLS = [
    *calls_of("2/translator", "translate", SENTENCES, SHORT),
    # Python draws the parts of a text with other noise, so these are translated whole.
    *calls_of("2/translator", "translate", ["red cat", "big dog", *SENTENCES[1::2]], SAMPLED),
    *calls_of(
        "languages",
        "translate",
        SENTENCES,
        {},
        {"source_language": "<fr>"},
        {"target_language": "<fr>"},
    ),
    *calls_of(LANGUAGE_MODELS, "generate", PROMPTS, SHORT),
    *calls_of(LANGUAGE_MODELS, "generate", PROMPTS[1:2], SAMPLED, SAMPLED | STREAM),
    *calls_of(
        "2/gpt2 3/llama steps", "generate", ["red"], {"num_beams": 3} | SHORT, {"temperature": 0}
    ),
    # The context of 128 tokens fills up, so the stream outgrows its cache.
    *calls_of("3/llama steps", "generate", ["red cat " * 17], SAMPLED | STREAM),
    *calls_of(
        "2/llama 3/llama steps",
        "chat",
        ["red cat", CHAT, "big dog"],
        {},
        STREAM,
        SAMPLED,
        SAMPLED | STREAM | {"min_new_tokens": 45, "max_new_tokens": 50},
    ),
    *calls_of("3/llama", "chat", ["red cat"], {"stop": "Ka"}, {"stop": ["rota", "t K"]} | STREAM),
    *calls_of("1/tagger 2/bert_tagger 3/tagger bioes", "tag", [*SENTENCES, DOCUMENT]),
    *calls_of("1/classifier multi_label", "classify", SENTENCES + PAIRS, {}, {"top_k": 5}),
    *calls_of("2/bert 3/modernbert_reranker", "classify", SENTENCES + PAIRS, {"top_k": 2}),
    *calls_of(
        "entailment",
        "classify",
        ["red cat", "🐈 犬"],
        {"candidates": ["cat", "dog", "$&"], "template": "a {}", "top_k": 3},
        {"candidates": ["cat", "dog"], "independent": True, "top_k": 2},
        {"candidates": ["cat", "dog"], "independent": True},
        {"candidates": ["red"]},
    ),
    *calls_of("1/sentence_encoder euclidean", "embed", SENTENCES, {}, {"dimensions": 5}),
    *calls_of(
        "prompts",
        "embed",
        ["cat 🐈"],
        {},
        *({"prompt": x} for x in ("query", "document", "green: ", "")),
    ),
    *calls_of("prompts", "embed", ["cat", "passage: cat"], {"prompt": "query: "}),
    *calls_of("prompts", "embed", ["Instruct: red\nQuery: cat"], {"prompt": INSTRUCTION}),
    *calls_of("windows raw_windows", "embed", [DOCUMENT, *BLANKS], {}, {"dimensions": 5}),
    *calls_of("windows", "rank", [(SENTENCES[0] * 2, [DOCUMENT, *BLANKS, "cat"]), ("", ["cat"])]),
    *calls_of("1/classifier 2/bert", "classify", [*BLANKS, ["cat", "猫"]], {}, {"top_k": 2}),
    *calls_of("entailment", "classify", BLANKS, {"candidates": ["cat"]}),
    *calls_of("1/language_model", "generate", ["a" * 16], SHORT),
    *calls_of("1/language_model 2/gpt2", "generate", ["the cat " * 70 + "got"], SHORT | CUT),
    *calls_of("windows", "embed", [DOCUMENT], CUT),
    *calls_of("regressor", "estimate", SENTENCES + PAIRS),
    *calls_of(
        "1/sentence_encoder prompts euclidean manhattan 3/modernbert_reranker tanh regressor",
        "rank",
        RANKED,
        {},
        {"top_k": 2},
    ),
    *calls_of(
        "3/question_answerer",
        "answer",
        [*QUESTIONS, ("", "red cat")],
        {},
        {"no_answer": False},
        {"no_answer": False, "max_answer_tokens": 1},
    ),
    *calls_of("3/masked_language_model", "fill", MASKED, {}, {"top_k": 40}),
]

# What the package must refuse, and a part of its message.
MISTAKES = [
    (Call("1/classifier", "classify", ["cat"], {"topk": 2}), "Unknown option topk"),
    (Call("1/classifier", "classify", ["cat"], {"top_k": 0}), "top_k must be a positive"),
    (Call("1/classifier", "classify", [["a", "b", "c"]], {}), "two strings, but holds 3"),
    (Call("1/classifier", "classify", ["cat"], {"template": "{}"}), "go with candidates"),
    (Call("1/classifier", "classify", ["cat"], {"candidates": ["a"]}), "trained on entailment"),
    (Call("1/classifier", "rank", ["cat", ["dog"]], {}), "needs one output"),
    (Call("entailment", "classify", ["cat"], {"candidates": ["a", "a"]}), "none twice"),
    (Call("2/bert", "classify", [["red " * 21] * 2], {}), "The pair has"),
    (Call("1/tagger", "tag", [["red", "cat"]], {}), "must be a string, but is an array"),
    (Call("1/sentence_encoder", "embed", ["cat"], {"dimensions": 999}), "but the vectors have"),
    (Call("3/question_answerer", "answer", ["cat " * 13, "cat"], {}), "Is it the context?"),
    (Call("3/masked_language_model", "fill", ["cat " * 200], {}), "at most 128 tokens"),
    (Call("windows", "embed", ["cat " * 9], {"prompt": "red " * 7}), "prompt is too long"),
    (Call("prompts", "embed", ["cat"], {"prompt": INSTRUCTION}), "needs an instruction"),
    (Call("prompts", "embed", ["cat"], {"prompt": "qeury"}), "no prompt named"),
    (Call("1/language_model", "generate", ["a" * 17], {}), "at most 16 tokens"),
    (Call("2/gpt2", "chat", ["cat"], {}), "no chat template"),
    (Call("2/gpt2", "generate", ["cat"], {"num_beams": 2} | STREAM), "needs num_beams to be 1"),
    (Call("2/gpt2", "generate", ["cat"], {"min_p": 0.1}), "no min_p option"),
    (Call("2/gpt2", "generate", ["cat"], {"stop": ""}), "cannot be empty"),
    (Call("2/gpt2", "generate", ["cat"], {"num_return_sequences": 2}), "Unknown option"),
    (Call("2/gpt2", "generate", ["cat"], {"top_p": 2}), "top_p must be a number from 0 to 1."),
    (Call("steps", "generate", ["cat"], {"top_k": 0.5}), "top_k must be an integer from 0 to"),
    (Call("steps", "generate", ["cat"], {"speculate": "no"}), "speculate must be true or false"),
    (Call("steps", "generate", ["cat"], {"num_return_sequences": 2}), "Unknown option"),
    (Call("3/llama", "chat", ["cat"], {"tools": []}), "Unknown option tools"),
    (Call("3/llama", "chat", [[{**CHAT[1], "tool_calls": []}]], {}), "has tool_calls"),
    (Call("3/llama", "chat", ["dog " * 200], {}), "reads at most 128"),
    (Call("2/t5", "translate", ["cat"], {"target_language": "de"}), "no language codes"),
    (Call("languages", "translate", ["cat"], {"source_language": "x"}), "3 language codes"),
]


def utf16_offset(text, offset):
    return len(text[:offset].encode("utf-16-le")) // 2


def python_result(model, call):
    """In the form that the package gives it."""
    if call.options.get("truncate"):
        options = {name: x for name, x in call.options.items() if name != "truncate"}
        with kx.truncating():
            return python_result(model, call._replace(options=options))
    method, first = getattr(model, call.method), call.inputs[0]
    if call.options.get("stream"):
        pieces = [piece for piece in method(first, **call.options) if piece]
        return {"text": "".join(pieces), "came_in_pieces": len(pieces) > 1}
    if call.method in ("chat", "rank"):
        return plain(method(*call.inputs, **call.options), None)
    (result,) = method([first], *call.inputs[1:], **call.options)
    if call.method == "classify" and not isinstance(result, list):
        result = [result]
    return plain(result, call.inputs[-1])


def plain(value, text):
    """As JSON, with offsets into `text` in UTF-16 units, and numbers that compare roughly."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        fields = {name: plain(part, text) for name, part in value.items()}
        return fields | {x: utf16_offset(text, fields[x]) for x in ("start", "end") if x in fields}
    if isinstance(value, list | np.ndarray):
        return [plain(part, text) for part in value]
    if isinstance(value, float | np.floating):
        return pytest.approx(float(value), abs=1e-5) if np.isfinite(value) else None
    return value
