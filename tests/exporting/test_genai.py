"""A step file in onnxruntime-genai."""

import json

import checkpoints
import pytest
from support import SMALL, command, randomize, word_pairs

import keras_xformer as kx

FILES = ["genai_config.json", "m.onnx", "tokenizer.json", "tokenizer_config.json"]


def language_model():
    tokenizer = kx.Tokenizer.train(word_pairs(50)[0], 60, keep_spaces=True)
    return randomize(kx.LanguageModel(tokenizer, **SMALL, search_rules={"banned_ids": []}))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2", "preset"])
def test_it_writes_the_tokens_that_we_do(kind, tmp_path):
    import onnxruntime_genai as og

    if kind == "preset":
        language_model().export(tmp_path / "m.onnx", genai=True)
    else:
        folder = checkpoints.checkpoint(kind)[0]
        result = command("export", folder, tmp_path / "m.onnx", "--genai")
        assert result.returncode == 0, result.stderr
    ours, theirs = kx.load(tmp_path / "m.onnx"), og.Model(str(tmp_path))
    tokenizer, text = og.Tokenizer(theirs), "red cat and dog"
    tokenizer.update_options(add_special_tokens="true")
    prompt = tokenizer.encode(text).tolist()
    assert prompt == list(ours.tokenizer.frame.unclosed(ours.tokenizer.encode(text)))

    settings = og.GeneratorParams(theirs)
    settings.set_search_options(max_length=len(prompt) + 12, do_sample=False)
    generator = og.Generator(theirs, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    (expected,), _ = ours.generate_ids([prompt], max_new_tokens=12, do_sample=False)
    assert len(expected) == 12
    assert generator.get_sequence(0).tolist() == prompt + expected.tolist()
    if kind == "llama":
        messages = json.dumps([{"role": "user", "content": "cat"}])
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert chat == "<|start|>user\ncat<|end|>\n<|start|>assistant\n"


@pytest.mark.slow
def test_only_the_files_of_an_earlier_export_are_replaced(tmp_path):
    model, own = language_model(), tmp_path / "tokenizer.json"
    own.write_text("mine")
    with pytest.raises(FileExistsError, match=r"tokenizer\.json would be replaced"):
        model.export(tmp_path / "m.onnx", genai=True)
    assert (names(tmp_path), own.read_text()) == (["tokenizer.json"], "mine")
    own.unlink()
    for _ in range(2):
        model.export(tmp_path / "m.onnx", genai=True)
        assert names(tmp_path) == FILES
    with pytest.raises(FileExistsError, match="a folder of its own"):
        model.export(tmp_path / "other.onnx", genai=True)
    model.export(tmp_path / "m.onnx")  # They would describe a model that is gone.
    assert names(tmp_path) == ["m.onnx"]


def test_only_a_step_file_has_them(tmp_path):
    with pytest.raises(ValueError, match="`genai` is for a step file"):
        language_model().export(tmp_path / "m.onnx", genai=True, portable=True)
