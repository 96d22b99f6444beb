"""Reading a block at a time gives what reading whole does, and batches for inference."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_xformer.data import streams
from keras_xformer.data.batching import longest_first
from keras_xformer.data.streams import as_utf8, whole_lines


def read(data, encoding=None):
    file = io.BufferedReader(io.BytesIO(data))
    return (
        b"".join(whole_lines(as_utf8(file, "The input", encoding), "The input"))
        .decode()
        .removesuffix("\n")
        .split("\n")
    )


@given(
    st.lists(st.sampled_from(["", "the cat", " ", "Größe über alles", "a\tb\x0c"]), min_size=1),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.integers(20, 40),
)
def test_any_block_size_gives_the_lines(lines, ending, encoding, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "_BLOCK_BYTES", size)
        data = "".join(line + ending for line in lines).encode(encoding)
        assert read(data) == read(data, encoding) == lines
        assert read(ending.join([*lines, "end"]).encode(encoding)) == [*lines, "end"]


def test_faults_far_into_the_text_give_their_line(monkeypatch):
    start = "Größe\n".encode() * 50_000
    with pytest.raises(ValueError, match="line 50002 is not valid utf-8"):
        read(start + b"a\n\xff\n")
    with pytest.raises(ValueError, match="line 50001 holds binary"):
        read(start + b"\x00")
    monkeypatch.setattr(streams, "MAX_LINE_CHARACTERS", 100_000)
    with pytest.raises(ValueError, match="line 50001, has over 100,000 characters"):
        read(start + b"a" * 300_000)


def test_an_encoders_batches_end_where_rows_get_much_shorter():
    lengths = [10] * 50 + [100] * 5 + [95, 50]
    sizes = [[*map(len, longest_first(lengths, 32, tokens))] for tokens in (384, None)]
    assert sizes == [[6, 7, 32, 12], [32, 25]]
