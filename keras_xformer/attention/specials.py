"""What the tokens mean that are no part of the text, such as `[CLS]`."""

from collections.abc import Iterable

from keras_xformer.attention.reading import token_names
from keras_xformer.inputs.tokenizer import CheckpointTokenizer, Tokenizer

_SINK = "A head that finds nothing to attend to often puts its weight here."
_PADDING = "Padding, which fills up a batch and is no text."
_START = "The start token, which the decoder reads before it has written anything."


def special_meanings(
    tokenizer: Tokenizer | None, has_cross: bool, has_masks: bool
) -> dict[str, str]:
    """By each token's name on the page. `has_cross` says that a decoder follows an encoder."""
    if tokenizer is None:  # Only a `TextVectorization` can then have named the tokens.
        return {"": _PADDING, "[UNK]": "Stands for a word that the vocabulary lacks."}
    frame = tokenizer.frame
    marked = tokenizer.special_tokens if isinstance(tokenizer, CheckpointTokenizer) else {}
    # A token may have several roles, of which the last one here says most.
    roles: list[tuple[Iterable[int | None], str]] = [
        (marked.values(), "A special token, which gives the input its structure and is no text."),
        ([tokenizer.start_id], "The start token."),
        ([tokenizer.pad_id], _PADDING),
        ([tokenizer.unknown_id], "Stands for characters that the vocabulary lacks."),
        ([tokenizer.mask_id if has_masks else None], "A hidden token, for the model to guess."),
        (frame.middle, "Separates the two texts of a pair."),
        ([*tokenizer.end_ids, *frame.closing], f"Marks the end of a text. {_SINK}"),
        (frame.opening, f"Is put before every text. {_SINK}"),
        ({*frame.opening} & {*tokenizer.end_ids}, f"Marks where a text begins or ends. {_SINK}"),
        (tokenizer.languages.values(), "Names the language of the text that follows."),
    ]
    meanings = {token: meaning for ids, meaning in roles for token in ids if token is not None}
    if has_cross and (start := tokenizer.start_id) is not None:
        # T5 starts from its padding token, which is never shown as padding, and BART from its end.
        is_also_read = start in (*frame.opening, *frame.closing)
        meanings[start] = f"{_START} Elsewhere: {meanings[start]}" if is_also_read else _START
    return {token_names(tokenizer, [i], has_masks)[0]: text for i, text in meanings.items()}
