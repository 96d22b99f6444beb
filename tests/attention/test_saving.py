"""`save_attention`: its rule for outputs, and what a page says of its model and tokens."""

import json
import re
import stat

import pytest
from support import SMALL, TESTS, tokenizer

import keras_xformer as kx
from keras_xformer.attention.specials import special_meanings


@pytest.fixture(scope="module")
def model():
    return kx.MaskedLanguageModel(tokenizer(), **SMALL, max_length=8)


def stored(path):
    return json.loads(re.search('application/json">(.*)</script>', path.read_text("utf-8"))[1])


def test_an_earlier_page_is_replaced_whole_or_not_at_all(model, tmp_path):
    (path := tmp_path / "a.html").write_text("old")
    path.chmod(0o600)
    with pytest.raises(ValueError, match="shown for 1 to 7"):
        kx.save_attention(model, "cat " * 20, path)
    with pytest.raises(ValueError, match=r"must end in \.html or \.png"):
        kx.save_attention(model, "cat", tmp_path / "model.keras")
    with pytest.raises(ValueError, match="needs the Keras model"):
        kx.save_attention(kx.load(TESTS / "golden/1/tagger.onnx"), "cat", path)
    assert (path.read_text(), [*tmp_path.iterdir()]) == ("old", [path])

    with path.open() as reader:
        kx.save_attention(model, "red [MASK]", str(path))
        assert reader.read() == "old"
    assert (stat.S_IMODE(path.stat().st_mode), [*tmp_path.iterdir()]) == (0o600, [path])
    data = stored(path)
    assert data["windows"][0]["encoder"]["keys"] == [" red", " [MASK]", "</s>"]
    assert data["specials"][" [MASK]"].startswith("A hidden token")


def test_the_page_names_the_model_and_its_checkpoint_but_no_folder(model, tmp_path, monkeypatch):
    for origin, name, expected in (
        ("org/base", None, "org/base (MaskedLanguageModel)"),
        (None, "x" * 300, f"{'x' * 300} (MaskedLanguageModel)"),
        ("org/base", "org/base", "org/base (MaskedLanguageModel)"),
        ("/home/ada/base", f"{tmp_path}/m.keras", "m.keras (MaskedLanguageModel from base)"),
    ):
        monkeypatch.setitem(model.checkpoint_origin, "name", origin)
        kx.save_attention(model, "cat", tmp_path / "a.html", name=name)
        assert stored(tmp_path / "a.html")["model"] == expected


@pytest.mark.parametrize(
    ("file", "has_cross", "expected"),
    [
        ("2/bert", False, {"[CLS]": "Is put before", "[SEP]": "Marks the end", "[UNK]": "Stands"}),
        ("2/t5", True, {"<pad>": "The start token", "</s>": "Marks the end"}),
    ],
)
def test_a_checkpoints_special_tokens_are_explained_by_their_role(file, has_cross, expected):
    found = special_meanings(kx.load(TESTS / f"golden/{file}.onnx").tokenizer, has_cross, False)
    assert {name: found[name][: len(start)] for name, start in expected.items()} == expected
