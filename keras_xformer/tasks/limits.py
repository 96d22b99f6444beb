"""The most that one call of an export takes. The text methods split their work to keep under it."""

from typing import Any

from keras_xformer.generation.options import MAX_BEAMS

# Rows times their padded length. In a search: sequences times their longest possible length.
MAX_REQUEST_TOKENS = 2**24

# In a server, where work takes turns: the most for one call of a tokenizer, and for a search whose
# KV cache stays in memory while other requests run.
CHARACTERS_IN_TURN, SEARCH_TOKENS_IN_TURN = 100_000, 2**15

_MAX_SEQUENCES, _MAX_LOGITS = 2**14, 2**27
_FREE_NGRAM_SIZE = 4


def most_sequences(vocabulary_size: int) -> int:
    """Of a search: texts times beams or samples. Each has a logit for every token."""
    return min(max(_MAX_LOGITS // vocabulary_size, MAX_BEAMS), _MAX_SEQUENCES)


def search_size(options: Any, length: Any, most_new: int, larger: Any, smaller: Any) -> Any:
    """The sequences that a search holds for each text of this length, and the tokens in each.

    To find repeats it holds the n-gram that ends at each token, so long n-grams count as more.
    `larger` and `smaller` are `max` and `min`, or the same for tensors.
    """
    new = smaller(larger(options.max_new_tokens, options.min_new_tokens), most_new)
    copies = larger(options.no_repeat_ngram_size // _FREE_NGRAM_SIZE, 1)
    return larger(options.num_beams, options.num_return_sequences), (length + new) * copies
