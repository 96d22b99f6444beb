"""Answering, searching and reranking on XQuAD, through ONNX files and through their peers.

    python benchmarks/retrieval.py DATA_FOLDER WORK_FOLDER [answer] [search] [--threads N]

DATA_FOLDER holds xquad/xquad.en.json. For `search`, each question looks for its own paragraph among
all 240. A text that is too long for a model is cut, as sentence-transformers cuts it.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from pretrained import exported

import keras_xformer as kx

READER = "distilbert/distilbert-base-cased-distilled-squad"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WINDOW, OVERLAP, ANSWER_TOKENS, RERANKED = 384, 128, 30, 10


def their_spans(questions, contexts):
    """By trying every span of every window on transformers' logits."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(READER)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(READER)
    for question, context in zip(questions, contexts, strict=True):
        windows = tokenizer(
            question,
            context,
            truncation="only_second",
            max_length=WINDOW,
            stride=OVERLAP,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        spans = []
        for index, (ids, offsets) in enumerate(
            zip(windows.input_ids, windows.offset_mapping, strict=True)
        ):
            outputs = model(torch.tensor([ids]))
            starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
            inside = [i for i, side in enumerate(windows.sequence_ids(index)) if side == 1]
            spans += [
                (starts[first] + ends[last], offsets[first][0], offsets[last][1])
                for first in inside
                for last in range(first, min(first + ANSWER_TOKENS, inside[-1] + 1))
            ]
        yield max(spans)[1:]


def answer(data, open_export):
    model = open_export(READER)
    ours = model.answer(data.questions, data.contexts)
    theirs = [*their_spans(data.questions, data.contexts)]
    same = sum((x.start, x.end) == span for x, span in zip(ours, theirs, strict=True))
    print(f"{same:,} of {len(ours):,} spans are those of transformers' logits")
    print(model.score(*data))


def search(data, open_export):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    questions, paragraphs = data.questions, list(dict.fromkeys(data.contexts))
    right = np.array([paragraphs.index(context) for context in data.contexts])

    def report(name, embed, rerank):
        best = np.argsort(-embed(questions) @ embed(paragraphs).T, axis=1)[:, :RERANKED]
        reranked = [
            own[rerank(question, [paragraphs[i] for i in own])]
            for question, own in zip(questions, best, strict=True)
        ]
        alone, after = (np.mean(found == right) for found in (best[:, 0], np.array(reranked)))
        print(f"{name}: recall at 1 is {alone:.4f} alone, and {after:.4f} reranked", flush=True)

    encoder, reranker = open_export(ENCODER), open_export(RERANKER)
    with kx.truncating():
        print(encoder.score_ranking(questions, paragraphs, right))
        report("ONNX", encoder.embed, lambda *given: reranker.rank(*given)[0].index)
    peer = CrossEncoder(RERANKER)
    report(
        "sentence-transformers",
        SentenceTransformer(ENCODER).encode,
        lambda *given: peer.rank(*given, batch_size=1)[0]["corpus_id"],  # One has no padding.
    )


def main():
    parts = {part.__name__: part for part in (answer, search)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)

    def open_export(name):
        return kx.load(exported(name, arguments.work), threads=arguments.threads)

    data = kx.read_questions(arguments.data / "xquad/xquad.en.json")
    for name in arguments.parts or parts:
        parts[name](data, open_export)


if __name__ == "__main__":
    main()
