"""Files as other tools and data sets lay them out."""

import json
import os
from collections import Counter
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

import keras_xformer as kx
from keras_xformer.tasks.specs.generate import GenerationExamples

FILES = Path(__file__).with_name("files")


def written(folder, name, content):
    if isinstance(content, list):
        content = "\n".join(map(json.dumps, content))
    (folder / name).write_text(content, encoding="utf-8")
    return folder / name


def test_a_class_in_the_first_column_is_no_id(capsys):
    texts, labels = kx.read_classes(FILES / "class-first.csv")
    assert (texts[0], labels) == (("Talks resume", "Ministers met again on Monday."), [*"121233"])
    assert "the label from column 1" in capsys.readouterr().err


def test_ids_are_no_texts():
    texts, labels = kx.read_classes(FILES / "id-first.csv")
    assert (texts[:2], labels[:2]) == (["Nice film", "Bad film"], ["pos", "neg"])


def test_a_header_above_numbered_columns():
    texts, labels = kx.read_classes(FILES / "pair-header.tsv", ["4", "5", "1"])
    assert (len(texts), labels) == (4, [*"1010"])


def test_scores_are_found_or_asked_for(tmp_path):
    assert kx.read_scored_pairs(FILES / "score-first.tsv").scores == [5, 0, 4.2, 0.4]
    assert kx.read_scored_pairs(FILES / "dup-bool.jsonl").scores == [1, 0, 1, 0]
    with pytest.raises(ValueError, match=r"line 4, has the score '', not a number, in 'rating'"):
        kx.read_scored_pairs(FILES / "score-gap.csv")
    for cells in (("4.8", ""), ("TRUE", "FALSE")):
        path = written(tmp_path, "a.csv", "sentence1,sentence2,x\na,b,{}\nc,d,{}".format(*cells))
        with pytest.raises(ValueError, match="under 'x', which may be scores"):
            kx.read_scored_pairs(path)


@pytest.mark.parametrize("name", ["multi-hot.jsonl", "multi-hot.csv"])
def test_label_vectors(name):
    labels = kx.read_classes(FILES / name).labels
    assert Counter(label for row in labels for label in row) == {"0": 3, "1": 2, "2": 2}


def test_lists_of_labels(tmp_path):
    assert kx.read_classes(FILES / "numpy-list.csv").labels == [["card", "pin"], ["card"], ["pin"]]
    indices = [{"text": "a", "labels": [0]}, {"text": "b", "labels": [0, 1]}]
    assert kx.read_classes(written(tmp_path, "a.jsonl", indices)).labels == [["0"], ["0", "1"]]
    spacy = [{"text": "a", "cats": {"x": 1.0, "y": 0.0}}]
    assert kx.read_classes(written(tmp_path, "a.jsonl", spacy)).labels == [["x"]]


def test_a_column_for_each_label(tmp_path):
    path = written(
        tmp_path, "a.csv", "id,comment_text,rude,spam\n7,go away,1,0\n3,buy,1,1\n5,hi,0,0"
    )
    assert kx.read_classes(path) == (["go away", "buy", "hi"], [["rude"], ["rude", "spam"], []])


def test_nearly_as_many_classes_as_rows_is_refused_with_the_columns_to_use(tmp_path):
    rows = [f"this is text {i},one more text {i},{'ab'[i % 2]}" for i in range(12)]
    path = written(tmp_path, "a.csv", "\n".join(["text,target,kind", *rows]))
    with pytest.raises(ValueError, match=r"12 classes in 12 rows.*as in 1,3"):
        kx.read_classes(path)
    assert set(kx.read_classes(path, ["1", "3"]).labels) == {"a", "b"}


def test_what_prodigy_rejected_is_left_out_and_counted(capsys):
    assert kx.read_classes(FILES / "accept-reject.jsonl") == (
        ["The parcel is late", "I was charged twice"],
        ["DELIVERY", "BILLING"],
    )
    assert "left out as rejected or not annotated: 2." in capsys.readouterr().err


def test_fasttext(tmp_path):
    texts, labels = kx.read_classes(FILES / "fasttext.txt")
    assert (texts[0], labels[0]) == ("nice, warm room", "pos")
    path = written(tmp_path, "a.txt", "__label__a __label__b one\n__label__b two")
    assert kx.read_classes(path) == (["one", "two"], [["a", "b"], ["b"]])


@pytest.mark.parametrize("name", ["instructions.jsonl", "instructions.json"])
def test_instructions(name):
    sources, targets = kx.read_pairs(FILES / name)
    assert sources == [
        "Name a colour.",
        *(f"{x}\n\ngood day" for x in ("Put this in capitals.", "Count the words.")),
    ]
    turns = [
        [message["content"] for message in chat] for chat in kx.read_conversations(FILES / name)
    ]
    assert turns == [*map(list, zip(sources, targets, strict=True))]


def test_instructions_in_a_table_and_conversations_in_an_array(tmp_path):
    path = written(tmp_path, "a.csv", "My set,,\ninstruction,input,output\nShout.,hi,HI")
    assert kx.read_pairs(path) == (["Shout.\n\nhi"], ["HI"])
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for content, count in ((json.dumps(chat), 1), (json.dumps([chat] * 2), 2), ([chat] * 3, 3)):
        assert kx.read_conversations(written(tmp_path, "a.json", content)) == [chat] * count


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("utf16-offsets.jsonl", ["Oslo"]),
        ("tokens-tags.jsonl", ["Oslo", "Lima"]),
        ("start-offset.jsonl", ["Oslo"]),
        ("labels-list.jsonl", ["Oslo"]),
        ("bmes.conll", ["图 书 馆"]),
        ("prefixless.conll", ["New Town"]),
    ],
)
def test_entities(name, expected):
    texts, entities, _ = kx.read_entities(FILES / name)
    found = [(t[a:b], label) for t, row in zip(texts, entities, strict=True) for a, b, label in row]
    assert found == [(text, "LOC") for text in expected]


def test_offsets_that_slice_other_text_are_refused(tmp_path):
    record = {
        "text": "We met in Oslo.",
        "spans": [{"start": 10, "end": 13, "text": "Oslo", "label": "LOC"}],
    }
    with pytest.raises(ValueError, match=r"line 1, has the entity 'Oslo', but .* are 'Osl'"):
        kx.read_entities(written(tmp_path, "a.jsonl", [record]))


def test_label_studios_full_export(tmp_path):
    def task(text, *values, **more):
        return {
            "data": {"text": text},
            "annotations": [{"result": [{"value": x} for x in values], **more}],
        }

    span = {"start": 3, "end": 7, "text": "Oslo", "labels": ["LOC"]}
    tasks = [task("In Oslo", span, {"choices": ["trip"]}), task("Skipped", was_cancelled=True)]
    path = written(tmp_path, "a.json", json.dumps(tasks, indent=1))
    assert kx.read_entities(path)[:2] == (["In Oslo"], [[(3, 7, "LOC")]])
    assert kx.read_classes(path) == (["In Oslo"], ["trip"])


def test_integer_tags_and_classes_take_their_names_from_parquet(tmp_path):
    record = {"tokens": ["in", "Oslo"], "ner_tags": [0, 1], "text": "in Oslo", "label": 1}
    with pytest.raises(ValueError, match="has the tag 0, and the file does not say"):
        kx.read_entities(written(tmp_path, "a.jsonl", [record]))
    features = {
        "ner_tags": {"feature": {"names": ["O", "B-LOC"]}},
        "label": {"names": ["no", "yes"]},
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pyarrow.Table.from_pylist([record], metadata=metadata), tmp_path / "a")
    assert kx.read_entities(tmp_path / "a") == (["in Oslo"], [[(3, 7, "LOC")]], True)
    assert kx.read_classes(tmp_path / "a").labels == ["yes"]


@pytest.mark.parametrize("name", ["pairs.xlsx", "pairs.parquet", "pairs.tmx", "pairs.tsv.xz"])
def test_formats(name, tmp_path):
    sources, targets = kx.read_pairs(FILES / name)
    assert (len(sources), sources[1], targets[1]) == (
        5,
        "Two men, one dog.",
        "Zwei Männer, ein Hund.",
    )
    (tmp_path / name).write_bytes((FILES / name).read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{name} is (a )?damaged"):
        kx.read_pairs(tmp_path / name)


def test_tmx_begins_with_its_source_language_and_loses_its_markup(tmp_path):
    unit = (
        '<tu><tuv xml:lang="DE"><seg>ein <ph>{b}</ph>Hund</seg></tuv>'
        '<tuv xml:lang="en-GB"><seg>a <hi>dog</hi></seg></tuv></tu>'
    )
    path = written(tmp_path, "a.tmx", f'<tmx><header srclang="en"/><body>{unit}</body></tmx>')
    assert kx.read_pairs(path) == (["a dog"], ["ein Hund"])


def test_nested_keys(tmp_path):
    german = (["Guten Tag.", "Danke."], ["Good day.", "Thank you."])
    assert kx.read_pairs(FILES / "translation.jsonl") == german[::-1]
    for columns in (["de", "en"], ["translation.de", "translation.en"]):
        assert kx.read_pairs(FILES / "translation.jsonl", columns) == german
    path = written(
        tmp_path, "a.jsonl", [{"translation": {"a": "1", "b": "2", "c": "3"}, "x": [{"y": "z"}]}]
    )
    with pytest.raises(ValueError, match=r"has translation\.a, translation\.b, translation\.c"):
        kx.read_pairs(path)
    assert kx.read_pairs(path, ["c", "x.0.y"]) == (["3"], ["z"])


@pytest.mark.parametrize(
    ("name", "encoding", "word"),
    [
        ("ru1251.tsv", "cp1251", "Кошка"),
        ("pl1250.tsv", "cp1250", "przytył"),
        ("gbk.tsv", "gbk", "猫"),
    ],
)
def test_another_encoding_must_be_named(name, encoding, word, capsys):
    with pytest.raises(ValueError, match=r"line \d is not valid utf-8.*--encoding"):
        kx.read_pairs(FILES / name)
    assert word in kx.read_pairs(FILES / name, encoding=encoding).targets[0]
    assert capsys.readouterr().err == ""


TEXTS = ["the film was long", "a fine cast", "dull and slow", "great fun all round"]


@pytest.mark.parametrize(
    ("columns", "texts", "labels"),
    [
        ([[7] * 4, TEXTS, "abab"], TEXTS, "abab"),
        ([[31, 31, 8, 5], TEXTS, "abab"], TEXTS, "abab"),
        ([TEXTS, "abab", [f"2020-01-0{day}" for day in "1234"]], TEXTS, "abab"),
        ([TEXTS, ["none", 1, 2, 1]], TEXTS, ["none", *"121"]),
        ([["买了3个", "第2次", "1个好", "5天差"], TEXTS, "abab"], None, "abab"),
        ([["Tax", "Tax", "Sea", "Sea"], TEXTS, "abca"], None, "abca"),
    ],
)
def test_columns_that_are_easily_mistaken(tmp_path, columns, texts, labels):
    rows = ("\t".join(map(str, row)) for row in zip(*columns, strict=True))
    found = kx.read_classes(written(tmp_path, "a.txt", "\n".join(rows)))
    assert found == (texts or [*zip(*columns[:2], strict=True)], [*labels])


@pytest.mark.parametrize("source", ["PAR1 is a gene", "<b>the <tmx> tag", '{"a": 1}'])
def test_text_that_begins_like_another_format(tmp_path, source):
    assert kx.read_pairs(written(tmp_path, "a.txt", f"{source}\tb")) == ([source], ["b"])


def test_a_column_that_never_changes_is_no_class(tmp_path):
    def read(last):
        rows = (f"{text}\t{label}\t{last}" for text, label in zip(TEXTS, "abab", strict=True))
        return kx.read_classes(written(tmp_path, "a.txt", "\n".join(rows)))

    assert read("train").labels == [*"abab"]  # A split is known by its names.
    with pytest.raises(ValueError, match="Say which 2 or 3 to read"):
        read("web")


def test_a_layout_does_not_replace_what_the_file_or_the_caller_names(tmp_path):
    path = written(tmp_path, "a.csv", "text,label,answer\none,x,accept\ntwo,y,reject")
    assert kx.read_classes(path, ["text", "answer"]).labels == ["accept", "reject"]
    tagged = {"text": "Oslo", "entities": [[0, 4, "LOC"]], "tokens": ["Oslo"], "tags": ["NNP"]}
    both = {"tokens": ["Oslo"], "tags": ["NNP"], "ner": ["B-LOC"]}
    for record in (tagged, both):
        assert kx.read_entities(written(tmp_path, "a.jsonl", [record])).entities == [
            [(0, 4, "LOC")]
        ]
    turns = [{"role": x, "content": x} for x in ("user", "assistant") * 2]
    own = {"instruction": "a", "response": "b", "messages": turns}
    history = {"instruction": "user", "input": float("nan"), "output": "assistant"}
    path = written(tmp_path, "a.jsonl", [own, history | {"history": [["user", "assistant"]]}])
    assert kx.read_conversations(path) == [turns, turns]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            [{"text": "a", "label": "x", "answer": "reject"}] * 2 + [{"text": "b", "label": "y"}],
            "line 3, is not laid out like the others, which have Prodigy's",
        ),
        ([{"text": "a", "label": {"id": 1, "name": "x"}}], "where a label or labels must be"),
        ([{"text": "a", "label": [[0, 1, "X"]]}], "where a label or labels must be"),
        ([{"body": "a", "user": {"text": "b"}, "label": "x"}], "no columns named.*user.text"),
        ("[]", "has no examples"),
        (
            "".join(f"gj0{i % 3}\t{i % 2}\tA sentence, number {i}.\n" for i in range(12)),
            "as in 3,2",
        ),
    ],
)
def test_classes_that_could_be_misread_are_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        kx.read_classes(written(tmp_path, "a.tsv" if "\t" in content else "a.json", content))


@pytest.mark.parametrize("classes", ["+-", "abc"])
def test_a_last_column_of_classes_stays_the_label(tmp_path, classes):
    rows = [(f"text {i}", ["food", "staff"][i % 2], classes[i % len(classes)]) for i in range(12)]
    texts, labels = kx.read_classes(written(tmp_path, "a.tsv", "\n".join(map("\t".join, rows))))
    assert (texts, labels) == ([row[:2] for row in rows], [row[2] for row in rows])


def test_odd_labels_and_first_rows(tmp_path):
    rows = [
        {"text": "a", "label": {"choices": ["x", "y"]}},
        {"text": "b", "label": r"['C:\users']"},
    ]
    assert kx.read_classes(written(tmp_path, "a.jsonl", rows)).labels == [["x", "y"], [r"C:\users"]]
    dates = written(tmp_path, "a.tsv", "today\t2020-01-01\n1/2/20\t2020-01-02")
    assert kx.read_pairs(dates).sources == ["today", "1/2/20"]
    assert kx.read_pairs(written(tmp_path, "a.csv", ",0,1\n0,a,b")) == (["a"], ["b"])


def test_nested_keys_that_are_not_read_do_not_count(tmp_path):
    rows = [{"text": "a", "label": "x", "votes": {str(i): 1}} for i in range(10_001)]
    assert len(kx.read_classes(written(tmp_path, "a.jsonl", rows)).texts) == 10_001


def test_a_sheets_columns_keep_their_numbers(tmp_path):
    book = openpyxl.Workbook()
    book.active.append([None, "one", "eins", "un"])
    book.save(tmp_path / "a.xlsx")
    assert kx.read_pairs(tmp_path / "a.xlsx", ["2", "3"]) == (["one"], ["eins"])


def test_tmx_finds_its_source_language_in_any_unit_and_region(tmp_path):
    german, english = (
        '<tuv xml:lang="de"><seg>ja</seg></tuv>',
        '<tuv xml:lang="en"><seg>yes</seg></tuv>',
    )
    body = f"<body><tu>{german}</tu><tu>{german}{english}</tu></body>"
    path = written(tmp_path, "a.tmx", f'<!-- < --><tmx><header srclang="en-US"/>{body}</tmx>')
    assert kx.read_pairs(path) == (["", "yes"], ["ja", "ja"])


def test_parquets_bytes_and_class_indices(tmp_path):
    features = {"label": {"names": ["entailment", "contradiction"]}}
    table = pyarrow.table({"premise": [b"a", b"b"], "hypothesis": ["c", "d"], "label": [1, -1]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(table.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    assert kx.read_classes(tmp_path / "a.parquet") == ([("a", "c")], ["contradiction"])
    with pytest.raises(ValueError, match="has classes under 'label'"):
        kx.read_scored_pairs(tmp_path / "a.parquet")


def test_plain_text_from_a_pipe_that_begins_like_json():
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        pipe.write('{"a": 1}\nis an object\n')
    with os.fdopen(reading):
        ((file,),) = GenerationExamples().read(Path(f"/dev/fd/{reading}"), None, None)
    assert list(file) == ['{"a": 1}', "is an object"]


def test_a_column_that_names_the_split_is_no_class(tmp_path):
    rows = [
        f"text number {i},{'pos' if i % 2 else 'neg'},{'train' if i % 3 else 'Test'}"
        for i in range(9)
    ]
    texts, labels = kx.read_classes(written(tmp_path, "a.csv", "\n".join(rows)))
    assert (texts[:2], labels[:2]) == (["text number 1", "text number 2"], ["pos", "neg"])


def test_beside_lists_a_label_keeps_its_comma(tmp_path):
    rows = [{"text": "a", "label": ["x", "y"]}, {"text": "b", "label": "food, drink"}]
    for multi_label in (False, True):
        found = kx.read_classes(written(tmp_path, "a.jsonl", rows), multi_label=multi_label)
        assert found.labels == [["x", "y"], ["food, drink"]]
