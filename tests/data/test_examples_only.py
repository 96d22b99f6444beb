"""What is no example stays out, and a value has one reading or is refused."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest

import keras_xformer as kx
from keras_xformer.data.literals import as_value
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.labels import LabelReader

FILES = Path(__file__).with_name("files")
PARIS = (["We met in Paris.", "No."], [[(10, 15, "LOC")], []])


@pytest.fixture
def file(tmp_path):
    def write(content):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        path = tmp_path / ("a.jsonl" if content.lstrip("\ufeff").startswith("{") else "a.csv")
        path.write_bytes(content.encode())
        return path

    return write


def values(path):
    return [[*column] for column in TASKS["regress"].examples.read(path, None, None)]


def test_joined_files(file):
    assert kx.read_classes(FILES / "joined.csv").labels == ["pos", "neg"] * 2
    for text in (
        '\ufeff"text","label"\n"a b",x\nc d,y\n',
        "My title,\nText,Label\na b,x\nc d,y\n",
        "frage,art\na b,x\nc d,y\n",
        '\ufeff{"text": "a b", "label": "x"}\n{"text": "c d", "label": "y"}\n',
    ):
        assert kx.read_classes(file(text * 2)) == (["a b", "c d"] * 2, [*"xyxy"])
    assert kx.read_classes(file("text,x,y\na,1,0\n" * 2)).labels == [["x"], ["x"]]
    assert kx.read_entities(file("word,tag\nOslo,B-LOC\n" * 2)).texts == ["Oslo", "Oslo"]
    with pytest.raises(ValueError, match="header again in row 3, in another order"):
        kx.read_pairs(file("source,target\na,b\ntarget,source\nc,d"))


@pytest.mark.parametrize(
    "last", ["Total,7", "SUM:,7.0", "Average,3.5", "Gesamt,7\nCount,2", "Total (2 items),7"]
)
def test_a_total_is_no_example(file, last):
    assert values(file(f"text,value\na b,3\nc d,4\n{last}")) == [["a b", "c d"], [3, 4]]


def test_units_and_a_code_fence_are_no_examples(file):
    assert kx.read_classes(file("```csv\ntext,label\n,stars\na,1\n```")) == (["a"], ["1"])
    for text in ("word,tag\n,O\n,B-LOC", "word\ttag\n"):
        with pytest.raises(ValueError, match="has no tokens in column 1"):
            kx.read_entities(file(text))
    with pytest.raises(ValueError, match="Say which 1 to read"):
        TASKS["fill"].examples.read(file("year\n2001\n2002"), None, None)


def test_totals_and_texts_that_look_like_them(file):
    assert kx.read_scored_pairs(FILES / "total-row.csv") == (["a b"], ["c d"], [1])
    assert values(file("text,value\na,1\nb,2\nSubtotal,3\nc,5\nd,4\nTotal,12"))[0] == [*"abcd"]
    assert values(file("text,value\ngood,5\nbad,1\nso so,3\nAverage,3"))[0][-1] == "Average"
    assert kx.read_classes(file("text,label\na,0\nb,1\nc,1\ntotal,0")).texts[-1] == "total"
    path = file("text,note,label\na,x,1\nb,,0\nAverage,,0\nTotal disaster,,1")
    assert kx.read_classes(path).texts == ["a", "b", "Average", "Total disaster"]
    assert kx.read_pairs(file("en,de\ncat,Katze\nTotal,Gesamt")).sources == ["cat", "Total"]
    with pytest.raises(ValueError, match="row 4, which may be a total"):
        values(file("text,value\na,3\nb,4\nTotal,9"))


def test_a_review_may_have_the_mean_of_those_above_it(file):
    assert values(file("text,value\nGreat,5\nPoor,1\nAverage,3\nGood,4"))[1] == [5, 1, 3, 4]
    with pytest.raises(ValueError, match="row 4, which may be a total"):
        values(file("text,value\nGreat,5\nPoor,1\nAverage food,3"))


def test_an_empty_row_does_not_split_a_numbered_sentence(file):
    assert kx.read_entities(FILES / "empty-row.csv")[:2] == (["New York"], [[(0, 8, "LOC")]])
    assert kx.read_entities(file("doc,sent,word,tag\n1,1,a,O\n\n2,1,b,O")).texts == ["a", "b"]
    assert kx.read_entities(file("word,tag,sentiment\na,O,+\nb,O,-\n\nc,O,-")).texts == ["a b", "c"]


def test_thousands_are_never_decimals(file):
    with pytest.raises(ValueError, match="line 2, has '1,200', whose comma may mark thousands"):
        kx.read_scored_pairs(FILES / "thousands.csv")
    for cells in (("1,200", "950"), ("1.200", "950"), ("1.234", "2,5"), ("1,200", "2,5", "0.5")):
        with pytest.raises(ValueError, match=f"has '{cells[0]}'"):
            values(file("text;value\n" + "".join(f"a;{cell}\n" for cell in cells)))
    for cells, numbers in ((("1,200", "2,5"), [1.2, 2.5]), (("3.800", "5.000"), [3.8, 5])):
        assert values(file("text;value\na;{}\nb;{}".format(*cells)))[1] == numbers


def test_a_label_has_one_spelling(file):
    def labels(*cells):
        return kx.read_classes(file([{"text": "a", "label": cell} for cell in cells])).labels

    assert kx.read_classes(FILES / "float-labels.csv").labels == ["1", "1", "0"]
    assert labels(1.0, 0.0) == ["1", "0"]
    assert LabelReader(["0.0", "1.0"], False).targets(labels(1.0, 0.0)) == [1, 0]
    assert labels("1.000e+00", "１", "1E+00", 1) == ["1"] * 4
    assert labels("Spam", "spam", "spam.", "spam", "a", "A") == [*["spam"] * 4, "a", "A"]
    with pytest.raises(ValueError, match="line 2, has no label, but 'nan'"):
        labels(1, "nan")
    assert labels([2.0, 3], [2]) == [["2", "3"], ["2"]]
    assert labels("1.1", "1.10", "2.0", "3.0", 3) == ["1.1", "1.10", "2.0", "3", "3"]
    with pytest.raises(ValueError, match="line 2, has a spreadsheet's error, #N/A"):
        labels("a", "#N/A")
    assert kx.read_entities(FILES / "label-spaces.jsonl").entities == [[(10, 15, "LOC")]] * 2
    found = kx.read_entities(file([{"tokens": ["New York"], "tags": ["B-LOC "]}]))
    assert found[:2] == (["New York"], [[(0, 8, "LOC")]])


def test_minus_one_is_no_label_unless_it_is_on_a_scale(file):
    def read(*cells, key="label", columns=None):
        path = file([{"text": "a", key: cell} for cell in cells])
        return " ".join(kx.read_classes(path, columns).labels)

    assert read(0, -1, 1) == "0 1"
    assert read(0, -1, 2, -1.0) == "0 2"
    assert read("pos", -1) == "pos"
    assert (read(-1, 1), read(-2, -1, 0)) == ("-1 1", "-2 -1 0")
    assert read(-1, 0, 1, key="sentiment") == "-1 0 1"
    assert kx.read_classes(file("text,label\na,-1\nb,0\nc,1")).labels == ["-1", "0", "1"]
    with pytest.raises(ValueError, match="-1 in 2 of 6 examples, which may be a class"):
        read(*[-1, 0, 1] * 2)
    assert read(*[-1, 0, 1] * 2, columns=["text", "label"]) == "-1 0 1 -1 0 1"
    with pytest.raises(ValueError, match="has no labels"):
        read(-1, -1)
    with pytest.raises(ValueError, match="has no labels"):
        kx.read_scored_pairs(file([{"sentence1": "a", "sentence2": "b", "label": -1.0}]))


def test_a_rare_minus_one_in_a_table_may_be_a_sentiment(file):
    path = file("text,label\n" + "a,0\nb,1\n" * 20 + "c,-1")
    with pytest.raises(ValueError, match="-1 in 1 of 41 examples"):
        kx.read_classes(path)
    assert kx.read_classes(path, ["text", "label"]).labels[-1] == "-1"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"text": "a", "label": "x"},', "line 1, .*extra data at ','"),
        ('{"text": "a", "label": "x"', "line 1, .*ends before the object does"),
        ('{"text": "a", "label": None}', "line 1, .*expecting value at 'None}'"),
        ("text,label\na,x\nwell, no,y\nb,y", r"line 3, .*\['well', 'no', 'y'\].*the separator"),
    ],
)
def test_a_faulty_line_is_refused_with_its_cause(file, text, cause):
    with pytest.raises(ValueError, match=cause):
        kx.read_classes(file(text))


def test_conversations_in_a_table(file, tmp_path):
    chat = [{"role": "user", "content": "Hi, Bo"}, {"role": "assistant", "content": "It's me"}]

    def for_training(path):
        return [*TASKS["generate"].examples.read(path, None, None, chats=True)[0]]

    for cell in (chat, json.dumps(chat), np.array(chat)):
        frame = pandas.DataFrame({"Messages": [cell] * 2})
        for index in (False, True):
            path = file(frame.to_csv(index=index))
            assert kx.read_conversations(path) == for_training(path) == [chat] * 2
    frame.to_excel(tmp_path / "a.xlsx")
    assert kx.read_conversations(tmp_path / "a.xlsx") == [chat] * 2
    assert for_training(file('Chats\ninstruction,output\n"Hi, Bo",It\'s me')) == [chat]
    (plain,) = for_training(file("Messages\nThey came late."))
    assert [*plain] == ["Messages", "They came late."]


def test_only_training_rows_are_read(file, capsys):
    path = file("text,label,split\na,x,train\nb,,Test\nc,y,Train\nd,y,dev")
    assert kx.read_classes(path) == (["a", "c"], ["x", "y"])
    assert "read 'train' (2) and left out 'test' (1), 'dev' (1)." in capsys.readouterr().err
    assert kx.read_classes(path, ["text", "label"], split="dev").texts == ["d"]
    assert kx.read_pairs(path, ["text", "label"], split="all").sources == [*"abcd"]
    assert kx.read_classes(file("text,label,split\na,x,test")).texts == ["a"]
    assert kx.read_classes(file("text,label,is_test\na,x,True\nb,y,False")).texts == ["b"]
    assert kx.read_classes(file("text,x,y,split\na,1,0,train\nb,0,1,test")).labels == [["x"]]
    assert kx.read_pairs(file("a b\tc d\ttest\ne f\tg h\ttrain")) == (["e f"], ["g h"])
    assert kx.read_entities(file("word,tag,split\na,O,test\n\nb,O,train")).texts == ["b"]
    chats = [{"instruction": x, "output": "b", "split": x} for x in ("test", "train")]
    assert [x[0]["content"] for x in kx.read_conversations(file(chats))] == ["train"]
    assert kx.read_classes(file("text,label,checked\na,x,valid\nb,y,")).texts == ["a", "b"]
    for splits in (("dev", "test"), ("train", ""), ("0", "1")):
        with pytest.raises(ValueError, match="Name the one to read in `split`"):
            kx.read_classes(file("text,label,split\na,x,{}\nb,y,{}".format(*splits)))
    with pytest.raises(ValueError, match="no column that names splits"):
        kx.read_classes(FILES / "joined.csv", split="test")


def test_label_studios_ground_truth_wins(file):
    def annotation(label, **more):
        span = {"start": 0, "end": 4, "labels": [label]}
        return {"result": [{"value": {"choices": [label]}}, {"value": span}], **more}

    annotations = [annotation("a"), annotation("b", ground_truth=True), annotation("c")]
    path = file([{"data": {"text": "Oslo"}, "annotations": annotations}])
    assert kx.read_classes(path).labels == ["b"]
    assert kx.read_entities(path).entities == [[(0, 4, "b")]]


def test_a_first_row_that_may_be_a_rare_class_is_not_dropped(file):
    with pytest.raises(ValueError, match="may be a header or an example"):
        kx.read_classes(file("hello,greeting\nlost card,card\nnew card,card\nbye,farewell"))


def test_answers_in_a_cell(file):
    assert kx.read_questions(FILES / "answers-cell.csv").answers == [[("nine", 18)], [("1932", 24)]]
    found = {"text": "it's", "answer_start": 1}
    for cell in (
        str(found),
        json.dumps([found]),
        json.dumps({"text": ["it's"], "answer_start": [1]}),
        str([{"text": np.str_("it's"), "answer_start": np.int64(1)}]),
        str(np.array([found, {"text": "", "answer_start": 0}])),
    ):
        frame = pandas.DataFrame([{"question": "a", "context": " it's so", "answers": cell}])
        assert kx.read_questions(file(frame.to_csv()))[1:] == ([" it's so"], [[("it's", 1)]])
    path = file("question,context,answer\na,see [1],[1]")
    assert kx.read_questions(path).answers == [[("[1]", None)]]


@pytest.mark.parametrize(
    "cell", ["[citation needed]", "[1] and [2]", "{a}", "['a', ...]", "{'a' 1 2}", "[" * 9999]
)
def test_text_in_brackets_stays_text(cell):
    assert as_value(cell) == cell


def test_tokens_keep_their_spaces_and_lose_their_separators(file):
    found = kx.read_entities(FILES / "space-in-token.conll")
    assert found[:2] == (["New York won"], [[(0, 8, "LOC")]])
    found = kx.read_entities(FILES / "space-after-comma.csv")
    assert found[:2] == (["Paris won"], [[(0, 5, "LOC")]])
    assert kx.read_entities(file('Paris; B-LOC\n";"; O')).texts == ["Paris ;"]
    assert kx.read_entities(file(", O\n[] O\nParis, B-LOC\nwon O")).texts == [", [] Paris, won"]


@pytest.mark.parametrize(
    "content",
    [
        (FILES / "text-entities.csv").read_text(),
        "Satz;Namen\nWe met in Paris.;[(10, 15, 'LOC')]\nNo.;",
        "We met in Paris.\t[{'start': 10, 'end': 15, 'label': 'LOC'}]\nNo.\t[]",
        [{"text": a, "tokens": [a], "ids": [4], "label": b} for a, b in zip(*PARIS, strict=True)],
        [{"body": a, "ents": b} for a, b in zip(*PARIS, strict=True)],
    ],
)
def test_spans_by_their_structure(file, content):
    assert kx.read_entities(file(content)) == (*PARIS, False)


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(
    "keys", ["words pos labels", "sentence tags bio", "woerter wortart entities"]
)
def test_words_and_tags_by_their_structure(file, keys, as_table):
    lists = [["I", "saw", "Oslo", "Rome"], ["PRP", "VBD", "NNP", "NNP"], ["O", "O", *["B-LOC"] * 2]]
    record = dict(reversed([*zip(keys.split(), lists, strict=True)]))
    frame = pandas.DataFrame([{key: np.array(x) for key, x in record.items()}])
    found = kx.read_entities(file(frame.to_csv() if as_table else [record]))
    assert found == (["I saw Oslo Rome"], [[(6, 10, "LOC"), (11, 15, "LOC")]], True)


def test_two_lists_of_tags_need_a_choice(file):
    path = file([{"words": ["Oslo"], "coarse": ["B-LOC"], "fine": ["B-CITY"]}])
    with pytest.raises(ValueError, match="has tags under 'coarse' and 'fine'"):
        kx.read_entities(path)
    assert kx.read_entities(path, ["words", "fine"]).entities == [[(0, 4, "CITY")]]
