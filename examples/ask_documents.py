"""Answer a question from a folder of documents, and say where the answer stands.

python examples/ask_documents.py FOLDER "When does the library open?" [ENCODER RERANKER READER]

It reads each .txt and .md file as UTF-8. The three models are checkpoints or exports.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import keras_xformer as kx

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-cased-distilled-squad",
]


class Paragraph(NamedTuple):
    path: Path
    line: int
    text: str


def paragraphs_in(folder):
    for path in sorted(x for x in folder.rglob("*") if x.suffix.lower() in (".txt", ".md")):
        text = path.read_text(encoding="utf-8-sig")
        for found in re.finditer(r"(?:.*\S.*\n?)+", text):
            yield Paragraph(path, text.count("\n", 0, found.start()) + 1, found[0])


folder, question, *names = sys.argv[1:]
encoder, reranker, reader = (
    kx.load(name) if name.endswith(".onnx") else kx.from_pretrained(name)
    for name in names or MODELS
)
paragraphs = list(paragraphs_in(Path(folder))) or sys.exit(f"{folder} has no text.")

found = encoder.rank(question, [x.text for x in paragraphs], top_k=10)
with kx.truncating():  # The reranker judges a very long paragraph by its beginning.
    (first,) = reranker.rank(question, [x.text for x in found], top_k=1)

best = paragraphs[found[first.index].index]
(answer,) = reader.answer([question], [best.text])
line = best.line + best.text.count("\n", 0, answer.start)
print(f"{answer.text} ({best.path}, line {line})" if answer.text else "No answer.")
