"""What a checkpoint declares in its card or its name is on, and what it lacks is asked for."""

import numpy as np
import pytest
from checkpoints import checkpoint, edited_copy
from support import assert_close, command, export_and_load

import keras_xformer as kx

E5_CARD = '---\nlicense: mit\n---\nEach input text should start with "query: " or "passage: ".\n'


def with_card(source, folder, card, **changes):
    edited_copy(source, folder, **changes)
    if card:
        (folder / "README.md").write_text(card)
    return folder


def mean_vectors(texts):
    _, theirs, tokenizer = checkpoint("bert")
    means = [theirs(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).numpy() for text in texts]
    return np.array(means) / np.linalg.norm(means, axis=1, keepdims=True)


@pytest.mark.parametrize(("name", "card"), [("copy", E5_CARD), ("multilingual-e5-base", "")])
def test_prompts(name, card, tmp_path):
    folder = with_card(checkpoint("bert")[0], tmp_path / name, card)
    model = kx.from_pretrained(folder, normalize=True)
    query, passage = mean_vectors(["query: cat", "passage: dog"])
    assert_close(model.embed(["cat", "query: cat", "passage: dog"]), [query, query, passage], 1e-4)
    assert model.rank("cat", ["dog"])[0].score == pytest.approx(query @ passage, abs=1e-4)
    assert not kx.from_pretrained(folder, prompts={}).query_prompt


@pytest.mark.slow
def test_a_saved_model_does_not_repeat_a_prompt(tmp_path):
    import tensorflow as tf

    model = kx.from_pretrained(
        with_card(checkpoint("bert")[0], tmp_path / "a", E5_CARD), normalize=True
    )
    saved = export_and_load(model, tmp_path / "saved").engine.saved_model
    found = saved.serve(tf.constant(["cat", "passage: dog\ncat"]))["embeddings"]
    assert_close(found, mean_vectors(["query: cat", "passage: dog\ncat"]), 1e-4)


def test_an_instruction_is_asked_for(tmp_path):
    folder = edited_copy(checkpoint("bert")[0], tmp_path / "multilingual-e5-large-instruct")
    model = kx.from_pretrained(folder, normalize=True)
    assert_close(model.embed(["dog"]), mean_vectors(["dog"]), 1e-4)
    with pytest.raises(ValueError, match="`query_prompt`"):
        model.rank("cat", ["dog"])
    model.query_prompt = "Instruct: big\nQuery: "
    query, passage = mean_vectors(["Instruct: big\nQuery: cat", "dog"])
    assert model.rank("cat", ["dog"])[0].score == pytest.approx(query @ passage, abs=1e-4)
    assert "--query-prompt" in command("predict", folder, "--prompt", "query", stdin="cat").stderr


@pytest.mark.parametrize(
    ("name", "card", "changes", "expected"),
    [
        ("a", "---\nlanguage: en\ndatasets:\n- rajpurkar/squad_v2\n---\n", {}, True),
        ("a", "", {"finetuning_task": "squad2"}, True),
        ("roberta-base-squad2", "", {}, True),
        (
            "squad-2024",
            "---\ndatasets: [squad]\nresults: squad_v2\n---\nNot for squad_v2.",
            {},
            None,
        ),
    ],
)
def test_unanswerable_questions(name, card, changes, expected, tmp_path):
    source = checkpoint("bert", "ForQuestionAnswering")[0]
    folder = with_card(source, tmp_path / name, card, **changes)
    assert kx.from_pretrained(folder).no_answer is expected
    assert kx.from_pretrained(folder, no_answer=False).no_answer is False


def test_no_command_runs_a_random_head():
    result = command("predict", checkpoint("bert")[0], "--task", "regress", stdin="cat")
    assert (result.returncode, result.stdout) == (1, "")
    assert "has no trained head for 'regress'" in result.stderr
