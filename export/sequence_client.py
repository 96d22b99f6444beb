"""Translate with the output of `examples/own_translator.py`. It needs only onnxruntime.

python export/sequence_client.py OUTPUT_FOLDER < sentences.txt
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

folder = Path(sys.argv[1])
onnxruntime.set_default_logger_severity(3)  # It warns about every input that has a default.
session = onnxruntime.InferenceSession(folder / "translator.onnx")
known, words = ((folder / x).read_text("utf-8").split("\n") for x in ("source.txt", "target.txt"))
ids = {word: i for i, word in enumerate(known)}

for line in sys.stdin:
    source = [ids.get(word, ids["[UNK]"]) for word in line.split()] or [0]
    (found,) = session.run(["sequences"], {"sources": np.array([source], np.int64)})[0]
    print(*(words[i] for i in found if words[i] not in ("", "</s>")))
