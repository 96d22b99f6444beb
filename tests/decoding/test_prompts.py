"""Whisper's prompt and rules on a scripted network, on every backend."""

import numpy as np
import pytest
from keras import ops
from support import array

from keras_xformer.decoding.control_tokens import ControlTokens
from keras_xformer.decoding.rules import SearchRules
from keras_xformer.decoding.searches import transduce
from keras_xformer.generation.options import SearchOptions

A, B, BANNED, END, START, ENGLISH, GERMAN, TASK, UNTIMED, T0, T1, T2, T3 = range(13)
CONTROL = ControlTokens({"en": ENGLISH, "de": GERMAN}, {"transcribe": TASK}, T0, 1, [END, B])

# What the network would like after each position, best first.
WISHES = [
    [A, GERMAN, ENGLISH],
    [A],
    [A, T3, T1],  # A transcript begins with a timestamp, and early.
    [T2, BANNED, B, END, A],  # A word follows that.
    [T1, T2],  # A segment does not end when it begins.
    [A, T0, T2],  # The next may begin then.
    [END],
    [END],
]


def network(inputs, training):
    table = np.full((len(WISHES), 13), -30.0, "float32")
    for row, wishes in zip(table, WISHES, strict=True):
        row[wishes] = -2.0 * np.arange(len(wishes))
    rows, length = ops.shape(inputs[1])
    return ops.zeros((rows, 1, 1)) + ops.convert_to_tensor(table)[:length]


@pytest.mark.parametrize(
    ("language", "options", "expected"),
    [
        (START, {"timestamps": 1}, [GERMAN, TASK, T1, B, T2, T2, END]),
        (ENGLISH, {"max_new_tokens": 2}, [ENGLISH, TASK, UNTIMED, T2, T1]),
    ],
)
def test_the_rules(language, options, expected):
    rules = CONTROL.added_to(SearchRules([END], END, [BANNED]), START)
    chosen, prompt = SearchOptions(**options), CONTROL.prompt(language)
    found = transduce(network, START, rules, ops.ones((1, 3)), chosen, 8, 0, prompt)
    assert array(found.sequences)[0, : len(expected)].tolist() == expected
