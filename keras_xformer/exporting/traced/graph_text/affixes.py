"""`text/affixes.py`'s trimming of entities, in a graph."""

from collections.abc import Mapping

import tensorflow as tf

from keras_xformer.backend import Tensor
from keras_xformer.inputs.affixes import WORD_EDGE, Affixes


def trimmed_spans(
    text: Tensor, owners: Tensor, first: Tensor, last: Tensor, affixes: Affixes
) -> Tensor:
    """`(entities, 2)`, from the index of each one's text and its first and last word's spans."""
    whole = tf.stack([first[:, 0], last[:, 1]], axis=1)
    if not affixes:
        return whole
    codes = tf.strings.unicode_decode(text, "UTF-8")
    bases = tf.gather(codes.row_starts(), owners)[:, None]
    front = _cuts(codes.values, first + bases, affixes.get("prefixes", {}), from_end=False)
    back = _cuts(codes.values, last + bases, affixes.get("suffixes", {}), from_end=True)
    spans = whole + tf.stack([front, -back], axis=1)
    return tf.where(spans[:, :1] < spans[:, 1:], spans, whole)


def _cuts(codes: Tensor, words: Tensor, rules: Mapping[str, int], from_end: bool) -> Tensor:
    """Words and rules are both read from the edge inward, so a suffix is read backward."""
    sizes = words[:, 1] - words[:, 0]
    if not rules:
        return tf.zeros_like(sizes)
    steps = tf.range(max(map(len, rules)), dtype="int64")
    places = words[:, 1:] - 1 - steps if from_end else words[:, :1] + steps
    is_inside = steps < sizes[:, None]
    inward = tf.where(is_inside, tf.gather(codes, tf.where(is_inside, places, 0)), ord(WORD_EDGE))
    # (words * steps, 1 to steps): each word's keys, shortest first.
    lengths = tf.tile(steps + 1, tf.shape(sizes))
    keys = tf.RaggedTensor.from_tensor(tf.repeat(inward, tf.size(steps), axis=0), lengths)

    # The rules come first, so a key that is one gets its index, and any other a higher one.
    known = [key[::-1] if from_end else key for key in rules]
    found = tf.unique(tf.concat([known, tf.strings.unicode_encode(keys, "UTF-8")], 0)).idx
    found = tf.reshape(found[len(rules) :], tf.shape(places))
    values = tf.gather(tf.constant([*rules.values(), 0], "int64"), tf.minimum(found, len(rules)))
    longest = tf.argmax(tf.where(found < len(rules), steps, -1), axis=1)
    cuts = tf.gather(values, longest, batch_dims=1)
    return tf.where(cuts < sizes, cuts, 0)
