"""The bytes that each token stands for, which may be part of a character."""

import functools
import json
from typing import Any

from keras_xformer.inputs.subwords import BYTE_PIECES, SPECIAL_PIECES
from keras_xformer.inputs.tokenizer import CheckpointTokenizer, Tokenizer

# A byte-level vocabulary writes these bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {
    **{chr(byte): byte for byte in _PRINTABLE},
    **{chr(0x100 + place): byte for place, byte in enumerate(_UNPRINTABLE)},
}


@functools.lru_cache(maxsize=8)
def token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """For each id, as it reads behind other text. A special token has none."""
    special = set(range(len(SPECIAL_PIECES)))
    if isinstance(tokenizer, CheckpointTokenizer):
        special = {*tokenizer.special_tokens.values(), *tokenizer.end_ids}
    is_byte_level = _is_byte_level(json.loads(tokenizer.to_json())["decoder"] or {})
    single_bytes = {piece: bytes([byte]) for byte, piece in enumerate(BYTE_PIECES)}

    def spelled(index: int, piece: str) -> bytes:
        if index in special or not piece:
            return b""
        if is_byte_level and _BYTE_OF.keys() >= set(piece):
            return bytes(map(_BYTE_OF.__getitem__, piece))
        return single_bytes.get(piece) or tokenizer.continuation([index]).encode()

    return [spelled(index, piece) for index, piece in enumerate(tokenizer.pieces)]


def _is_byte_level(decoder: dict[str, Any]) -> bool:
    parts = decoder.get("decoders", ())
    return decoder.get("type") == "ByteLevel" or any(map(_is_byte_level, parts))
