"""The rules of docs/architecture.md that `lint-imports` cannot check, and what users' tools see."""

import ast
import functools
import graphlib
import logging
import pickle
import re
from pathlib import Path

import pytest
from support import ROOT, TESTS, run

import keras_xformer as kx
from keras_xformer.tasks import TASKS

PACKAGE = Path(kx.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text(encoding="utf-8")
    for path in PACKAGE.rglob("*.py")
}


@functools.cache
def nodes(source):
    kinds = ast.Import | ast.ImportFrom | ast.Call | ast.Compare
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]


def imports(source):
    """Of our own modules, at any depth, so the lazy ones too."""
    for node in nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in SOURCES)
        elif isinstance(node, ast.ImportFrom) and node.module in SOURCES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


def test_the_only_import_circle_is_the_way_up_from_task():
    graph = {name: set(imports(source)) for name, source in SOURCES.items()}
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()
    graph["keras_xformer.models.base"].remove("keras_xformer.exporting")
    graph["keras_xformer.models.task"].remove("keras_xformer.pretrained")
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("task", TASKS)
def test_no_other_file_tests_for_a_task(task):
    module, name = TASKS[task].model_class.split(".")
    folders, file = ["tasks", "tasks.specs"], task.replace("-", "_")
    folders += ["exporting.traced.signatures"] if TASKS[task].reads == "text" else []
    own = {f"keras_xformer.models.{module}", *(f"keras_xformer.{x}.{file}" for x in folders)}
    assert own <= SOURCES.keys()
    marks = re.compile(rf"'{task}'|\b(Exported)?{name}\b")
    for home, source in SOURCES.items():
        if home not in own:
            assert not own & {*imports(source)}, home
            for node in nodes(source):
                is_check = isinstance(node, ast.Call) and ast.unparse(node.func) in (
                    "isinstance",
                    "issubclass",
                    "hasattr",
                )
                if is_check or isinstance(node, ast.Compare):
                    assert not marks.search(ast.unparse(node)), (home, node.lineno)


def test_the_tasks_import_no_tensorflow():
    for name, source in SOURCES.items():
        if name.startswith("keras_xformer.tasks"):
            assert not re.search(r"^ *(import|from) tensorflow", source, re.MULTILINE), name


def private_uses(source):
    """The private attributes that it takes from other objects, and the private names imported."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            names = [x.value for x in node.args[1:2] if isinstance(x, ast.Constant)]
        # A named tuple's methods begin with an underscore only to keep clear of its fields.
        yield from (x for x in names if re.match(r"_(?!_|(asdict|replace|fields|make)$)", x))


def test_the_server_touches_nothing_private():
    probe = "from a import _b; self._c; self.model._d(); getattr(e, '_f'); g._asdict(); h.__name__"
    assert set(private_uses(probe)) == {"_b", "_d", "_f"}
    serving = {name: x for name, x in SOURCES.items() if name.startswith("keras_xformer.serving")}
    assert "keras_xformer.serving.app" in serving
    assert [(name, use) for name, source in serving.items() for use in private_uses(source)] == []


def test_public_names_are_in_their_folders_too():
    from keras_xformer.attention import AttentionMap
    from keras_xformer.layers import EncoderBlock
    from keras_xformer.models import EncoderDecoder, Translator
    from keras_xformer.training import TrainingRun

    for found in (AttentionMap, EncoderBlock, EncoderDecoder, Translator, TrainingRun):
        assert found is getattr(kx, found.__name__)


def test_a_presets_subclass_sees_its_sizes_in_build():
    class Own(kx.EncoderOnly):
        def build(self, input_shape=None):
            self.extra = self.add_weight((self.width,), name="extra")

    assert [weight.name for weight in Own(9, 1, 4, 2, 4).weights[:2]] == ["second_text", "extra"]


def test_an_error_about_a_text_carries_its_index():
    model = kx.load(TESTS / "golden/1/translator.onnx")
    with pytest.raises(kx.InputError, match=r"^Text 3 has") as caught:
        model.translate(["red", "cat", "dog " * 2000])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.index, str(error)) == (2, str(caught.value))
    with pytest.raises(TypeError, match="Text 2 must be a string"):
        model.translate(["red", None])


def test_notices_go_to_standard_error_through_the_logger(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("one,two,three\nred,cat,1\nbig,dog,2")
    kx.read_scored_pairs(path)
    assert capsys.readouterr().err.startswith(f"Read {path} as a table")
    logger = logging.getLogger("keras_xformer")
    logger.setLevel(logging.ERROR)
    try:
        kx.read_scored_pairs(path)
    finally:
        logger.setLevel(logging.INFO)
    assert capsys.readouterr().err == ""


PROGRAM = """
from collections.abc import Iterator
from typing import assert_type
import numpy as np
from numpy.typing import NDArray
import keras_xformer as kx

def use(translator: kx.Translator, assistant: kx.LanguageModel, texts: list[str], on: bool) -> None:
    assert_type(translator.translate(texts), list[kx.Reply])
    assert_type(translator.translate(texts, num_beams=4, batch_size=8), list[kx.Reply])
    assert_type(translator.translate(texts, return_scores=True), list[kx.Translation])
    assert_type(assistant.generate(texts, stop="."), list[kx.Reply])
    assert_type(assistant.generate(texts, return_scores=True), list[kx.Continuation])
    assert_type(assistant.generate("Once", stream=True), Iterator[kx.Reply])
    assert_type(assistant.chat("Hello", temperature=0.5), kx.Reply)
    assert_type(assistant.chat([{"role": "user", "content": "A"}], stream=True), Iterator[kx.Reply])
    assert_type(kx.load("m.onnx").translate(texts), list[kx.Reply])
    assert_type(kx.load("m.onnx").estimate(texts), NDArray[np.float32])
    assert_type(kx.from_pretrained("name").chat("Hello", stream=True), Iterator[kx.Reply])
    assert_type(kx.Tagger.from_pretrained("name").tag(texts), list[list[kx.Entity]])
    translator.translate(texts, num_return_sequences=2)[0].append("")
    translator.translate(texts, return_scores=on)
    assistant.chat("Hello", stream=on)
    kx.load("m.keras").fit(kx.load("m.keras").dataset(texts, [1.5]))
    translator.translate(texts, num_beam=4)  # type: ignore[call-overload]
"""


@pytest.mark.slow
def test_the_types_that_mypy_infers(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = run("-m", "mypy", tmp_path / "program.py", cwd=ROOT)  # With the linter's cache.
    assert result.returncode == 0, result.stdout
