"""Translate with an ONNX file, onnxruntime and tokenizers, and nothing of keras_xformer.

python export/onnx_client.py MODEL.onnx "The cat got fat." ...
"""

import json
import sys

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

path, *texts = sys.argv[1:]
onnxruntime.set_default_logger_severity(3)  # It warns about every input that has a default.
session = onnxruntime.InferenceSession(path)
metadata = session.get_modelmeta().custom_metadata_map
tokenizer = Tokenizer.from_str(metadata["tokenizer.json"])
tokenizer.enable_padding()

prefix = json.loads(metadata["keras_xformer.json"]).get("prefix", "")
batch = tokenizer.encode_batch([prefix + text if text.strip() else "" for text in texts])
feeds = {
    "input_ids": np.array([row.ids for row in batch], np.int64),
    "attention_mask": np.array([row.attention_mask for row in batch], np.int64),
    # Options may be added here, such as "num_beams": np.array(4, np.int64).
}
sequences, scores = session.run(["sequences", "scores"], feeds)
print(*tokenizer.decode_batch(sequences.tolist()), sep="\n")
