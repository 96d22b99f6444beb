"""Any table comes back as it was written, however it was saved."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_xformer as kx

WORDS = st.sampled_from(["cat", "Größe", "5 €", "a, b", "c; d", '"so"', "it's", "e\nf", "#1", "=2"])
TEXTS = st.lists(WORDS, min_size=1, max_size=3).map(" ".join)
SCORES = st.integers(0, 50).map(lambda tenths: tenths / 10)

FORMS = st.fixed_dictionaries(
    {
        "separator": st.sampled_from([",", ";", "\t", "json"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "case": st.sampled_from([str.lower, str.upper, str.title]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
        "end": st.sampled_from(["\n", "\r\n"]),
        **{name: st.booleans() for name in ("title", "gaps", "backwards", "zipped", "commas")},
    }
)


def saved(folder, header, rows, form):
    header, separator = [*map(form["case"], header)], form["separator"]
    if separator == "json":
        records = (json.dumps(dict(zip(header, x, strict=True)), ensure_ascii=False) for x in rows)
        name, text = "a.jsonl", (form["end"] * (1 + form["gaps"])).join(records)
    else:
        blank, file = [""] * len(header), io.StringIO()
        writer = csv.writer(
            file, delimiter=separator, quoting=form["quoting"], lineterminator=form["end"]
        )
        writer.writerows([["My examples", *blank[1:]], blank] * form["title"])
        for row in (header, *rows):
            row = [str(x).replace(".", "," if form["commas"] else ".") for x in row]
            writer.writerows([row[:: 1 - 2 * form["backwards"]], *[blank] * form["gaps"]])
        name, text = "a.csv", file.getvalue()
    path, data = folder / (name + ".gz" * form["zipped"]), text.encode(form["encoding"])
    path.write_bytes(gzip.compress(data) if form["zipped"] else data)
    return path


@pytest.mark.parametrize(
    ("reader", "header", "cells"),
    [
        (kx.read_pairs, ["source", "target"], [TEXTS, TEXTS]),
        (kx.read_classes, ["text", "label"], [TEXTS, st.sampled_from(["ja", "nö"])]),
        (kx.read_scored_pairs, ["sentence1", "sentence2", "score"], [TEXTS, TEXTS, SCORES]),
    ],
)
@settings(max_examples=200)
@given(data=st.data(), form=FORMS)
def test_a_table_comes_back(tmp_path_factory, reader, header, cells, data, form):
    rows = data.draw(st.lists(st.tuples(*cells), min_size=2, max_size=6))
    path = saved(tmp_path_factory.getbasetemp(), header, rows, form)
    assert list(zip(*reader(path), strict=True)) == rows


def test_a_gzip_file_that_is_cut_short(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"cat\n" * 100_000)[:-20])
    with pytest.raises(ValueError, match=r"a\.gz is a damaged gzip file"):
        kx.read_lines(tmp_path / "a.gz")
