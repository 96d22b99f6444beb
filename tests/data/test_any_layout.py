"""Known examples, in any format and column order, come back exactly or are refused."""

import bz2
import csv
import io
import itertools
import json
import lzma
import random

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

import keras_xformer as kx
from keras_xformer.tasks import TASKS

WORDS = "the cat sat on a mat, then ran; Größe it's 12 small dogs".split()

# For each reader, the columns' names that it knows, and then names that it does not.
READERS = {
    "pairs": (kx.read_pairs, "source target", "links rechts"),
    "classes": (kx.read_classes, "text label", "frage art"),
    "classed pairs": (kx.read_classes, "premise hypothesis label", "eins zwei art"),
    "matches": (kx.read_scored_pairs, "sentence1 sentence2", "eins zwei"),
    "scores": (kx.read_scored_pairs, "sentence1 sentence2 score", "eins zwei wert"),
    "values": (
        lambda path: TASKS["regress"].examples.read(path, None, None),
        "text value",
        "anzeige preis",
    ),
}


def column(name, count, chance):
    if name == "label":
        classes = chance.choice([["pos", "neg"], ["1", "2", "3"], ["very good", "so so"]])
        values = [classes[i % len(classes)] for i in range(count)]
        return chance.choice([sorted(values), chance.sample(values, count)])
    if name in ("score", "value"):
        step = chance.choice([1, 0.25])
        return [step * (i * 7 % 5) for i in range(count)]
    return [" ".join(chance.sample(WORDS, chance.randint(4, 7))) + "." for _ in range(count)]


def ids(count, chance):
    numbers = chance.choice([range(count), range(1, count + 1), chance.sample(range(999), count)])
    return [*map(chance.choice(["{}", "r{}"]).format, numbers)]


def saved(path, form, header, rows):
    if form in ("jsonl", "json", "parquet"):
        records = [dict(zip(header, row, strict=True)) for row in rows]
        if form == "parquet":
            parquet.write_table(pyarrow.Table.from_pylist(records), path)
        else:
            lines = [json.dumps(records, indent=1)] if form == "json" else map(json.dumps, records)
            path.write_text("\n".join(lines))
        return path
    rows = [header, *rows] if header else rows
    if form == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
        return path
    csv.writer(text := io.StringIO(), delimiter="\t" if "tsv" in form else ",").writerows(rows)
    compress = {"xz": lzma.compress, "bz2": bz2.compress}.get(form.rpartition(".")[2], bytes)
    path.write_bytes(compress(text.getvalue().encode()))
    return path


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("form", ["csv", "tsv.xz", "csv.bz2", "xlsx", "jsonl", "json", "parquet"])
def test_no_file_is_misread(tmp_path, kind, form):
    reader, known, unknown = READERS[kind]
    names, chance, exact = known.split(), random.Random(f"{kind} {form}"), 0
    keyed = form in ("jsonl", "json", "parquet")
    cases = list(
        itertools.product(
            ["known", "unknown", *([] if keyed else ["none"])], [False, True], range(4)
        )
    )
    for naming, with_ids, _ in cases:
        count = chance.choice([6, 9, 30])
        columns = {name: column(name, count, chance) for name in names}
        if with_ids:
            columns["id"] = ids(count, chance)
        order = chance.sample(list(columns), len(columns))
        titles = dict(zip(names, unknown.split(), strict=True)) if naming == "unknown" else {}
        header = None if naming == "none" else [titles.get(name, name) for name in order]
        rows = list(zip(*(columns[name] for name in order), strict=True))
        try:
            found = [
                list(x)
                for x in reader(saved(tmp_path / f"a.{form}", form, header, rows))
                if x is not None
            ]
        except ValueError as error:
            assert naming != "known" and "`columns`" in str(error)
            continue
        texts = [name for name in names if name not in ("label", "score", "value")]
        last = [columns[name] for name in names if name not in texts]
        if naming != "known":  # Nothing else tells two texts apart.
            texts.sort(key=order.index)
        expected = [columns[name] for name in texts]
        if kind == "classed pairs":
            expected = [list(zip(*expected, strict=True))]
        assert found == [*expected, *last], (header, rows[:3])
        exact += 1
    assert exact >= len(cases) / 2
