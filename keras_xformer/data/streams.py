"""The lines of a text of any size, a block at a time."""

import codecs
import io
from collections.abc import Iterator

from keras_xformer.data.lines import check_is_text, guess_encoding, undecodable

_BLOCK_BYTES = 2**16
MAX_LINE_CHARACTERS = 20_000_000


def line_blocks(file: io.BufferedIOBase, name: str, encoding: str | None) -> Iterator[list[str]]:
    """What `read_lines` gives, in lists of as many whole lines as have arrived."""
    decoder, ending, rest, count = None, "", "", 0
    while True:
        data = file.read1(_BLOCK_BYTES)
        if decoder is None and (encoding or not data.isascii()):
            is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            if not (encoding or is_wide or data.endswith(b"\n")):
                data += file.readline(MAX_LINE_CHARACTERS)  # Half a character would mislead.
            decoder = _decoder(encoding or ("utf_16" if is_wide else guess_encoding(data)))
        try:
            text = decoder.decode(data, final=not data) if decoder else data.decode()
        except UnicodeDecodeError as error:
            raise undecodable(error, name, count) from None
        check_is_text(text, name, count)
        text = rest + text if rest or count else text.removeprefix("\ufeff")
        # CR ends lines if a whole block, or all of the text, has no LF.
        if not ending and (
            "\n" in text or not data or ("\r" in text[:-1] and len(text) > _BLOCK_BYTES)
        ):
            ending = "\n" if "\n" in text else "\r"
        *lines, rest = text.split(ending or "\n")
        if len(rest) > MAX_LINE_CHARACTERS:
            raise ValueError(
                f"{name}, line {count + len(lines) + 1}, has over {MAX_LINE_CHARACTERS:,} "
                "characters. Split it."
            )
        if not data and rest:
            lines.append(rest)
        if lines:
            yield [line.rstrip("\r") for line in lines]
            count += len(lines)
        if not data:
            return


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        b" ".decode(encoding, "ignore")
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding.") from None
    return codecs.getincrementaldecoder(encoding)()
