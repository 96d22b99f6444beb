"""Us and our peers behind one interface, from text to text. `serving.py` runs each in a process.

    python benchmarks/engines.py ENGINE MODEL PATH THREADS CLOCK

It reads one JSON request on each line, and answers with the results, the time and its peak memory.
With `stream`, it also gives the time to the first token. It uses only our public calls, so that it
also runs with an earlier release.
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
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "answerer": "distilbert/distilbert-base-cased-distilled-squad",
    "vit": "google/vit-base-patch16-224",
    "whisper-base": "openai/whisper-base",
}

LOOKUP_GUESSES = 2  # What llama-cpp-python advises for a CPU.

clock = time.perf_counter
PIECES = []  # Of this request: when each came, and what it was.


def noted(value):
    """Notes that a token or a piece of text has come, and passes `value` on."""
    PIECES.append((clock(), value))
    return value


def in_sorted_batches(run, texts, lengths, size):
    order, results = np.argsort(lengths)[::-1], [None] * len(texts)
    for start in range(0, len(texts), size):
        part = order[start : start + size]
        for index, result in zip(part, run([texts[i] for i in part]), strict=True):
            results[index] = result
    return results


def perplexity_of(rows, logits_of):
    """`logits_of` yields the logits after each token of a row."""
    losses = [
        np.logaddexp.reduce(logits.astype(float)) - logits[following]
        for ids in rows
        for logits, following in zip(logits_of(ids[:-1]), ids[1:], strict=True)
    ]
    return float(np.exp(np.mean(losses)))


def ours(model):
    def run(texts, batch_size=64, beams=None, least=0, most=0, perplexity=False, **more):
        if perplexity:
            return model.score(texts)["perplexity"]
        if model.task == "embed":
            return model.embed(texts, batch_size=batch_size).tolist()
        options = {"num_beams": beams, "min_new_tokens": least, "max_new_tokens": most}
        method = model.chat if more.pop("chat", False) else getattr(model, model.task)
        if more.pop("stream", False):
            return ["".join(map(noted, method(x, stream=True, **options, **more))) for x in texts]
        return method(texts, batch_size=batch_size, **options, **more)

    return run


def onnx(name, path, threads):
    import keras_xformer as kx

    return ours(kx.load(path, threads=threads))


def ctranslate2(name, path, threads):
    import ctranslate2
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    kind = ctranslate2.Translator if name == "t5-small" else ctranslate2.Generator
    compute_type = "int8" if path.name.endswith("int8") else "float32"
    model = kind(str(path), compute_type=compute_type, intra_threads=threads)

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


def llama_cpp(name, path, threads, lookup=False):
    """Greedy, through llama-cpp-python. Flash attention is llama.cpp's own default."""
    import llama_cpp
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    settings = {"n_ctx": 2304, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    if lookup:
        guesser = LlamaPromptLookupDecoding(num_pred_tokens=LOOKUP_GUESSES)
        settings |= {"draft_model": guesser, "logits_all": True}
    model = llama_cpp.Llama(str(path), flash_attn=True, **settings)
    template = Jinja2ChatFormatter(model.metadata["tokenizer.chat_template"], "", "")
    end = model.token_eos()

    def logits_after(ids):
        model.eval(ids)
        address = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(address, (model.n_vocab(),))

    def logits_of(ids):
        model.reset()
        return (logits_after([token]) for token in ids)

    def greedy(ids, least):
        """By the low-level calls, which spare it the cost of a sampler."""
        for count in itertools.count():
            logits = logits_after(ids)
            if count < least:
                logits[end] = -np.inf
            ids = [int(logits.argmax())]
            yield ids[0]

    def continued(ids, least, most):
        model.reset()
        tokens = model.generate(ids, temp=0) if lookup else greedy(ids, least)
        new = itertools.takewhile(end.__ne__, map(noted, itertools.islice(tokens, most)))
        return model.detokenize(list(new)).decode(errors="replace")

    def run(texts, least=0, most=0, perplexity=False, chat=False, **_):
        if chat:
            texts = [template(messages=[{"role": "user", "content": x}]).prompt for x in texts]
        rows = [model.tokenize(text.encode(), add_bos=False, special=True) for text in texts]
        if perplexity:
            return perplexity_of(rows, logits_of)
        return [continued(ids, least, most) for ids in rows]

    return run


def genai(name, path, threads):
    """Greedy, with the settings that onnxruntime-genai's builder wrote."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    config = genai.Config(str(path))
    session = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    model = genai.Model(config)
    tokenizer = genai.Tokenizer(model)

    def started(least, most):
        settings = genai.GeneratorParams(model)
        settings.set_search_options(do_sample=False, min_length=least, max_length=most)
        return genai.Generator(model, settings)

    def logits_of(ids):
        generator = started(0, len(ids) + 1)
        for token in ids:
            generator.append_tokens([token])
            yield generator.get_logits().ravel()

    def continued(ids, least, most):
        generator = started(len(ids) + least, len(ids) + most)
        generator.append_tokens(ids)
        while not generator.is_done():
            noted(generator.generate_next_token())
        return tokenizer.decode(generator.get_sequence(0)[len(ids) :])

    def run(texts, least=0, most=0, perplexity=False, **_):
        rows = [tokenizer.encode(text).tolist() for text in texts]
        if perplexity:
            return perplexity_of(rows, logits_of)
        return [continued(ids, least, most) for ids in rows]

    return run


def published(name, path, threads):
    """onnxruntime on the ONNX file that Xenova publishes, given batches sorted by tokens."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(file, settings)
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


# An engine's name is one of these, and after a hyphen the form of its weights.
FAMILIES = {
    "onnx": onnx,
    "baseline": onnx,
    "llama.cpp": llama_cpp,
    "llama.cpp+lookup": lambda *arguments: llama_cpp(*arguments, lookup=True),
    "genai": genai,
    "ctranslate2": ctranslate2,
    "published": published,
}

if __name__ == "__main__":
    engine, name, path, threads, clock_name = sys.argv[1:]
    clock = getattr(time, clock_name)
    began = clock()
    run = FAMILIES[engine.partition("-")[0]](name, Path(path), int(threads))
    opening = clock() - began
    for line in sys.stdin:
        request = json.loads(line)
        PIECES.clear()
        began = clock()
        answer = {"results": run(**request), "seconds": clock() - began, "opening": opening}
        # Unlike `getrusage`, this does not count what the parent process held.
        kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        answer["peak"] = int(kibibytes) * 1024 / 1e6
        if request.get("stream") and PIECES:
            when, piece = PIECES[0]
            answer |= {"first": when - began, "first_text": piece if isinstance(piece, str) else ""}
        print(json.dumps(answer), flush=True)
