"""A small language model whose int8 step file has its weights by columns, as a large one's has."""

import functools
from unittest import mock

from support import randomize, shared, tokenizer

import keras_xformer as kx

WIDTH = 128


@functools.cache
def columns_model():
    from keras_xformer.networks.sized import DecoderOnly

    network = DecoderOnly(len(tokenizer()), 1, WIDTH, 2, 96, normalize_first=True)
    return randomize(kx.LanguageModel(tokenizer(), network=network), 0.1)


def at_any_size():
    return mock.patch("keras_xformer.exporting.quantize.step_columns._MIN_SIZE", 0)


def columns_file():
    def write(path):
        with at_any_size():
            columns_model().export(path, quantize="int8")

    return shared("step_by_columns.onnx", write)
