"""Us and our peers behind one interface, from text to text. `serving.py` runs each in a process.

    python benchmarks/engines.py ENGINE MODEL WORK_FOLDER THREADS

It reads one JSON request on each line, and answers with the results, the time and its peak memory.
With `stream`, it also gives the time to the first token.
"""

import itertools
import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np

MODELS = {
    "t5-small": "google-t5/t5-small",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}


TOKEN_TIMES = []  # Of this request.


def noted(value):
    """Notes that a token has come, and passes `value` on."""
    TOKEN_TIMES.append(time.perf_counter())
    return value


def in_sorted_batches(run, texts, lengths, size):
    order, results = np.argsort(lengths)[::-1], [None] * len(texts)
    for start in range(0, len(texts), size):
        part = order[start : start + size]
        for index, result in zip(part, run([texts[i] for i in part]), strict=True):
            results[index] = result
    return results


def ours(model):
    def run(texts, batch_size=64, beams=None, least=0, most=0, perplexity=False, **more):
        if perplexity:
            return model.score(texts)["perplexity"]
        if model.task == "embed":
            return model.embed(texts, batch_size=batch_size).tolist()
        options = {"num_beams": beams, "min_new_tokens": least, "max_new_tokens": most}
        if more.pop("stream", False):
            model._take_cache()  # Or a repeated prompt would not be read again.
            return ["".join(map(noted, model.generate(x, stream=True, **options))) for x in texts]
        return getattr(model, model.task)(texts, batch_size=batch_size, **options, **more)

    return run


def onnx(name, work, threads, suffix=""):
    import keras_xformer as kx

    return ours(kx.load(work / f"{name}{suffix}.onnx", threads=threads))


def keras(name, work, threads):
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["TF_NUM_INTEROP_THREADS"] = str(threads)
    import keras_xformer as kx

    return ours(kx.from_pretrained(MODELS[name]))


def ctranslate2(name, work, threads, compute_type="float32"):
    import ctranslate2
    from tokenizers import Tokenizer

    folder = work / f"{name}.ctranslate2{'-int8' * (compute_type == 'int8')}"
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    kind = ctranslate2.Translator if name == "t5-small" else ctranslate2.Generator
    model = kind(str(folder), compute_type=compute_type, intra_threads=threads)

    def run(texts, batch_size, beams, least, most, stream=False):
        rows = [encoding.tokens for encoding in tokenizer.encode_batch(texts)]
        options = {"max_batch_size": batch_size, "beam_size": beams}
        if name == "t5-small":
            found = model.translate_batch(rows, max_decoding_length=most, **options)
            ids = [[*map(tokenizer.token_to_id, x.hypotheses[0])] for x in found]
        else:
            options |= {"min_length": least, "max_length": most, "include_prompt_in_result": False}
            options["callback"] = (lambda _: noted(False)) if stream else None
            ids = [x.sequences_ids[0] for x in model.generate_batch(rows, **options)]
        return tokenizer.decode_batch(ids)

    return run


def llama_cpp(name, work, threads, kind):
    """Greedy, through the low-level calls of llama-cpp-python, with llama.cpp's own defaults."""
    import llama_cpp
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(work / f"{name}.ctranslate2/tokenizer.json"))
    settings = {"n_ctx": 2304, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    model = llama_cpp.Llama(str(work / f"{name}.{kind}.gguf"), flash_attn=True, **settings)

    def logits_after(ids):
        model.eval(ids)
        address = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(address, (model.n_vocab(),))

    def continued(ids, count):
        model.reset()
        new = []
        for _ in range(count):
            logits = logits_after(new[-1:] or ids)
            logits[model.token_eos()] = -np.inf
            new.append(noted(int(logits.argmax())))
        return tokenizer.decode(new)

    def losses(ids):
        model.reset()
        for token, following in itertools.pairwise(ids):
            logits = logits_after([token]).astype(float)
            yield np.logaddexp.reduce(logits) - logits[following]

    def run(texts, batch_size=1, beams=1, least=0, most=0, perplexity=False, stream=False):
        rows = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
        if perplexity:
            return float(np.exp(np.mean([loss for ids in rows for loss in losses(ids)])))
        return [continued(ids, most) for ids in rows]

    return run


def transformers(name, work, threads):
    import torch
    import transformers

    torch.set_num_threads(threads)
    translating = name == "t5-small"
    auto = transformers.AutoModelForSeq2SeqLM if translating else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(MODELS[name], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    if not translating:
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.eos_token

    def run(texts, batch_size, beams, least, most, stream=False):
        watch = transformers.LogitsProcessorList([lambda ids, scores: noted(scores)] * stream)

        def batch(part):
            inputs = tokenizer(part, padding=True, return_tensors="pt")
            ids = model.generate(
                **inputs,
                logits_processor=watch,
                num_beams=beams,
                min_new_tokens=least,
                max_new_tokens=most,
            )
            new = ids if translating else ids[:, inputs.input_ids.shape[1] :]
            return tokenizer.batch_decode(new, skip_special_tokens=True)

        return in_sorted_batches(batch, texts, [*map(len, tokenizer(texts).input_ids)], batch_size)

    return run


def published(name, work, threads):
    """onnxruntime on the ONNX file that Xenova publishes, given batches sorted by tokens."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, settings)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODELS[name], "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def batch(rows):
        ids = np.array([row + [0] * (len(rows[0]) - len(row)) for row in rows])
        mask = (ids > 0).astype(np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums = (mask[:, None].astype(np.float32) @ session.run(None, feeds)[0])[:, 0]
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).tolist()

    def run(texts, batch_size):
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        return in_sorted_batches(batch, rows, [*map(len, rows)], batch_size)

    return run


ENGINES = {
    "onnx": onnx,
    "onnx-int8": lambda *arguments: onnx(*arguments, ".int8"),
    "onnx-int4": lambda *arguments: onnx(*arguments, ".int4"),
    "llama.cpp-q8_0": lambda *arguments: llama_cpp(*arguments, "q8_0"),
    "llama.cpp-q4_0": lambda *arguments: llama_cpp(*arguments, "q4_0"),
    "keras": keras,
    "ctranslate2": ctranslate2,
    "ctranslate2-int8": lambda *arguments: ctranslate2(*arguments, "int8"),
    "transformers": transformers,
    "published": published,
}

if __name__ == "__main__":
    engine, name, work, threads = sys.argv[1:]
    run = ENGINES[engine](name, Path(work), int(threads))
    for line in sys.stdin:
        request = json.loads(line)
        TOKEN_TIMES.clear()
        began = time.perf_counter()
        results = run(**request)
        seconds = time.perf_counter() - began
        # Unlike `getrusage`, this does not count what the parent process held.
        megabytes = (
            int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000
        )
        answer = {"results": results, "seconds": seconds, "peak": megabytes}
        if request.get("stream"):
            answer["first"] = TOKEN_TIMES[0] - began
        print(json.dumps(answer), flush=True)
