"""The sources' memory in a search's steps."""

import types

import numpy as np
from keras import ops

from keras_xformer.decoding.beam_search import Rows
from keras_xformer.decoding.searches import target_step


def test_it_is_copied_only_when_a_sentence_has_left():
    seen = []

    def decode_step(ids, position, memory, cache):
        seen.append(memory["keys"])
        return ops.zeros((ids.shape[0], 1, 5)), cache

    memory = {"keys": ops.convert_to_tensor([10.0, 11.0, 12.0])}
    step = target_step(types.SimpleNamespace(decode_step=decode_step), memory)
    state = (ops.arange(3), memory), ()
    for sentences in map(np.int32, ([0, 1, 2], [1, 2], [1, 2], [2])):
        prefixes = ops.zeros((len(sentences), 4), "int32")
        _, state = step(Rows(prefixes, 0, sentences, sentences, sentences), state)

    assert [ops.convert_to_numpy(x).tolist() for x in seen] == [
        [10, 11, 12],
        [11, 12],
        [11, 12],
        [12],
    ]
    assert seen[0] is memory["keys"]
    assert seen[2] is seen[1]
