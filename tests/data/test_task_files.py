"""CoNLL files, spans, classes and scored pairs."""

import json

import pytest

import keras_xformer as kx

TOKENS = [["Ann", "Lee", "Bo", "loves", "#Rome"], ["#", "1", "Oslo"]]
SCHEMES = {
    "IOB2": "B-PER I-PER B-PER O B-LOC O O B-LOC",
    "IOB1": "I-PER I-PER B-PER O I-LOC O O I-LOC",
    "BIOES": "B-PER E-PER S-PER O S-LOC O O S-LOC",
}
EXPECTED = (
    ["Ann Lee Bo loves #Rome", "# 1 Oslo"],
    [[(0, 7, "PER"), (8, 10, "PER"), (17, 22, "LOC")], [(4, 8, "LOC")]],
)


def read(reader, folder, text, name="a.txt", **options):
    (folder / name).write_bytes(text.encode())
    return reader(folder / name, **options)


def conll(line, scheme="IOB2", top="", gap="\n\n"):
    tags = iter(SCHEMES[scheme].split())
    sentences = (
        [line.format(i=i, token=t, tag=next(tags)) for i, t in enumerate(s, 1)] for s in TOKENS
    )
    return top + gap.join(map("\n".join, sentences))


@pytest.mark.parametrize(
    "text",
    [
        *(conll("{token}\t{tag}", scheme) for scheme in SCHEMES),
        conll("{token}  {tag}").replace("\n", "\r\n") + "\r\n\r\n",
        conll("{token}\t{tag}", gap="\n\t\n"),
        conll("{token}\t{tag}", top="Token\tTag\n"),
        conll("{tag};NN;{token}", top="My names;;\n\nLabel;POS;Word\n", gap="\n;;\n"),
        conll("{i}\t{token}\t{tag}", top="Word list\nid\ttoken\tner\n# a b c\n"),
        conll('"{token}"\t"{tag}"'),
        conll('"{token}","{tag}"', gap='\n"",""\n'),
        conll("{token} {tag}", top="# id = 1\n# text = O Ann\n", gap="\n\n# a comment\n"),
        conll("{token} NN B-NP {tag}", top="-DOCSTART- -X- -X- O\n\n"),
        conll(
            "{token} NN B-NP {tag}", top="-DOCSTART- -X- -X- O\n", gap="\n-DOCSTART- -X- -X- O\n"
        ),
        conll("{token} {tag}\t", top="# S-curve example\n"),
        conll("{i} {token} {tag} O").replace("I-PER O", "I-PER B-LOC"),
        conll("{i}\t{token}\t{tag}\tO\tsomeone", top="# text = O\n"),
    ],
)
def test_conll(tmp_path, text):
    assert read(kx.read_entities, tmp_path, text) == (*EXPECTED, True)


def test_phrases_are_not_entities_and_bare_tags_are(tmp_path):
    assert read(kx.read_entities, tmp_path, "the DT B-NP O\ncat NN I-NP O").entities == [[]]
    assert read(kx.read_entities, tmp_path, "a B\nb I\nc O").entities == [[(0, 3, "ENTITY")]]


def test_a_column_can_number_the_sentences(tmp_path):
    for numbers in (("1", "1", "2", "2"), ("Sentence: 1", "", "Sentence: 2", "")):
        text = "Sentence #,Word,Tag\n{},in,O\n{},Oslo,B-LOC\n{},no,O\n{},way,O".format(*numbers)
        found = read(kx.read_entities, tmp_path, text, columns=["word", "tag"])
        assert found[:2] == (["in Oslo", "no way"], [[(3, 7, "LOC")], []])


def test_conll_columns_can_be_chosen(tmp_path):
    text = conll("x {token} {tag} B-NP")
    assert read(kx.read_entities, tmp_path, text, columns=["2", "3"])[:2] == EXPECTED


def test_a_token_with_no_subword_keeps_its_place_and_label(tmp_path):
    texts, entities, _ = read(kx.read_entities, tmp_path, "a\tO\n\ufeff\tB-X\n\xa0\tO\nb\tB-Y\n")
    model = kx.Tagger(kx.Tokenizer.train(texts), ["X", "Y"], num_layers=1, width=8)
    _, tags, weights = model.dataset(texts, entities)[0]
    assert [model.labels[i] for i in tags[weights > 0]] == ["O", "B-X", "O", "B-Y"]


def test_spans_in_json_lines(tmp_path):
    records = [
        {"text": EXPECTED[0][0], "entities": [[17, 22, "LOC"], [0, 8, "PER"], [8, 10, "PER"]]},
        {"Text": EXPECTED[0][1], "entities": [{"start": 4, "end": 8, "label": "LOC"}]},
    ]
    text = "\n".join(map(json.dumps, records))
    assert read(kx.read_entities, tmp_path, text, "a.jsonl") == (*EXPECTED, False)


CLASSES = (["a, b", "c\nd", "e", "f"], ["x", "y", "x", "y"])


@pytest.mark.parametrize(
    "text",
    [
        'text,category\r\n"a, b",x\r\n"c\nd",y\r\ne,x\r\nf,y',
        'My data\n\nID;LABEL;Text\n1;x;a, b\n2;y;"c\nd"\n;;\n3;x ;e\n4;y;f\n',
        '"a, b",x\n"c\nd",y\ne,x\nf,y',
        'x,"a, b"\ny,"c\nd"\nx,e\ny,f',
        ',post,label\n0,"a, b",x\n1,"c\nd",y\n2,e,x\n3,f,y',
        'text,source,answer,label\n"a, b",s,t,x\n"c\nd",s,t,y\ne,s,t,x\nf,s,t,y',
        'Review Text,Rating\n"a, b",x\n"c\nd",y\ne,x\nf,y',
        'frage,art\n"a, b",x\n"c\nd",y\ne,x\nf,y',
        'Intents, test split\ntext,category\n"a, b",x\n"c\nd",y\ne,x\nf,y',
        'id,review_text,label\n17,"a, b",x\n4,"c\nd",y\n9,e,x\n1,f,y',
        'text,label\r"a, b",x\r"c\nd",y\re,x\rf,y',
        'sep=;\na, b; x\n "c\nd"; y\ne; x\nf; y',
        'text\tlabel\r\na, b\tx\r\n"c\nd"\ty\r\ne\tx\r\nf\ty',
    ],
)
def test_classes(tmp_path, text):
    assert read(kx.read_classes, tmp_path, text) == CLASSES


def test_the_right_columns_are_read(tmp_path):
    text = 'frage,art\n"a, b",x\n"c\nd",y\ne,x\nf,y'
    assert read(kx.read_classes, tmp_path, text, columns=["1", "2"]) == CLASSES
    text = "A man sleeps.\tHe rests.\tyes\nA man sleeps.\tHe runs.\tno\n"
    assert read(kx.read_classes, tmp_path, text).labels == ["yes", "no"]
    text = "index\tquestion\tsentence\tlabel\n0\ta\tb\tx\n"
    assert read(kx.read_classes, tmp_path, text) == ([("a", "b")], ["x"])
    text = f"text,label\n{'a' * 200_000},\"['x', 'y']\"\nb,[]"
    assert read(kx.read_classes, tmp_path, text).labels == [["x", "y"], []]


def test_pairs_and_several_labels(tmp_path):
    text = "label\thypothesis\tpremise\nx|y\tb\ta\n\td\tc"
    expected = ([("a", "b"), ("c", "d")], [["x", "y"], []])
    assert read(kx.read_classes, tmp_path, text, multi_label=True) == expected
    text = '{"text": "a", "text_pair": "b", "labels": ["x", "y"]}\n{"text": "c", "text_pair": "d"}'
    assert read(kx.read_classes, tmp_path, text, "a.jsonl") == expected


@pytest.mark.parametrize(
    "text",
    [
        "a,b,1.5\nc,d,4",
        "a;b;1,5\nc;d;4",
        "eins;zwei;wert\na;b;1,5\nc;d;4",
        "score,sentence1,sentence2\n1.5,a,b\n4,c,d",
    ],
)
def test_scored_pairs(tmp_path, text):
    assert read(kx.read_scored_pairs, tmp_path, text) == (["a", "c"], ["b", "d"], [1.5, 4])
    assert read(kx.read_scored_pairs, tmp_path, "a\tb\n").scores is None


@pytest.mark.parametrize(
    ("reader", "name", "text", "message"),
    [
        (kx.read_entities, "a", "a O\nb O\nc\n", "line 3, has no tag"),
        (kx.read_entities, "a", "just some words\n", "no column of tags"),
        (
            kx.read_entities,
            "a.jsonl",
            '{"text": "a", "spans": [[0, 5, "X"]]}',
            "line 1, has the entity",
        ),
        (kx.read_entities, "a", "a\tO\nb\tO\n#c\tPER\n", "line 3, has no tag"),
        (
            kx.read_entities,
            "a.jsonl",
            '{"text": "a", "entities": []}\n{"text": "b", "spans": []}',
            "line 2, has 'spans'",
        ),
        (kx.read_classes, "a", 'text,label\na,x\n"Hi" he said,x\n', "line 3, has a stray"),
        (kx.read_classes, "a", 'text;label\n"Hi" a, b;x\nc, d, e;y\n', "line 2, has a stray"),
        (kx.read_scored_pairs, "a", "question1,question2,same\na,b,1\nc,d,0", "under 'same'"),
        (kx.read_classes, "a", "text,label\na,x\nb,\n", "line 3, has no label"),
        (kx.read_scored_pairs, "a", "It is.,So it is.,n/a\nc,d,1", "line 1, has the score 'n/a'"),
        (kx.read_scored_pairs, "a", "sentence2,score\nb,1\nd,2", "no columns named text1 and"),
        (kx.read_classes, "a.json", '{\n"text": "a", "label": "b"\n}', "an object on each line"),
        (kx.read_scored_pairs, "a", "a,b,1\nc,d,high\n", "line 2, has the score 'high'"),
    ],
)
def test_bad_files_are_named(tmp_path, reader, name, text, message):
    with pytest.raises(ValueError, match=message):
        read(reader, tmp_path, text, name)


def test_uneven_commas_after_quoted_cells_are_not_broken_quoting(tmp_path):
    rows = [f'"red, cat {i}",{"ab"[i % 2]}{"," * (i % 4)}' for i in range(8)]
    (tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    assert kx.read_classes(tmp_path / "a.csv") == ([f"red, cat {i}" for i in range(8)], [*"ab" * 4])
