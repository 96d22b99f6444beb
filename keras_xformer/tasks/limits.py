"""The most that one call of an export takes. The text methods split their work to keep under it."""

from typing import Any

# Rows times their padded length. In a search: sequences times their longest possible length.
MAX_REQUEST_TOKENS = 2**24

# Of a search: texts times beams or samples.
MAX_REQUEST_SEQUENCES = 2**14


def search_size(options: Any, length: Any, most_new: int, larger: Any, smaller: Any) -> Any:
    """The sequences that a search holds for each text of this length, and the tokens in each.

    `larger` and `smaller` are `max` and `min`, or the same for tensors.
    """
    new = smaller(larger(options.max_new_tokens, options.min_new_tokens), most_new)
    return larger(options.num_beams, options.num_return_sequences), length + new
