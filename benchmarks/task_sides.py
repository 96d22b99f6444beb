"""Each side of the rows of `everyday.py` that run a task, written as its user would write it.

A side takes the job and returns a function from a list of inputs to their results.
"""

import functools


def keras_model(job):
    import keras_xformer as kx

    opener = kx.MaskedLanguageModel if job["task"] == "fill" else kx  # Or else it would embed.
    return opener.from_pretrained(job["path"])


def keras(job):
    import keras  # noqa: F401

    return functools.partial(getattr(keras_model(job), job["method"]), **job["options"])


def onnx(job):
    import keras_xformer as kx

    model = kx.load(job["path"], threads=job["threads"] or None)
    return functools.partial(getattr(model, job["method"]), **job["options"])


def savedmodel(job):
    import keras_xformer as kx

    return functools.partial(getattr(kx.load(job["path"]), job["method"]), **job["options"])


def sentence_transformers(job):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if job["task"] == "embed":
        return SentenceTransformer(job["path"]).encode
    return CrossEncoder(job["path"]).predict


def transformers(job):
    from transformers import pipeline

    if job["task"] == "answer":
        return question_answering(job)
    if job["task"] == "classify-image":
        return functools.partial(pipeline("image-classification", job["path"]), batch_size=8)
    if job["task"] == "tag":
        return pipeline("token-classification", job["path"], aggregation_strategy="first")
    return pipeline(
        {"classify": "text-classification", "fill": "fill-mask"}[job["task"]], job["path"]
    )


def question_answering(job):
    """transformers has no pipeline for it. This is what its guide to the task does instead."""
    import torch
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job["path"])
    model = AutoModelForQuestionAnswering.from_pretrained(job["path"])

    @torch.no_grad()
    def answer(question, context):
        inputs = tokenizer(question, context, return_tensors="pt", return_token_type_ids=False)
        outputs = model(**inputs)
        start, end = outputs.start_logits.argmax(), outputs.end_logits.argmax()
        return tokenizer.decode(inputs.input_ids[0, start : end + 1])

    return lambda pairs: [answer(*pair) for pair in pairs]


def ctranslate2(job):
    from pathlib import Path

    import engines

    run, options = (
        engines.ctranslate2(job["model"], Path(job["path"]), job["threads"]),
        job["options"],
    )
    beams, most = options.get("num_beams", 1), options.get("max_new_tokens", 256)
    return functools.partial(run, batch_size=0, beams=beams, least=0, most=most)


def faster_whisper(job):
    from speech import open_side

    beams = job["options"]["num_beams"]
    segments_of = open_side("batched", job["path"], "float32", beams, job["threads"])
    return lambda paths: ["".join(x.text for x in segments_of(path)) for path in paths]
