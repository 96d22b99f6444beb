"""`api.txt` shows each change of the public API in a diff. `python tests/test_api.py` writes it."""

import inspect
from pathlib import Path

import click

import keras_xformer as kx
from keras_xformer.cli.app import app
from keras_xformer.generation.options import SearchArguments
from keras_xformer.models.presets import TaskArguments
from keras_xformer.runtime import exported

SNAPSHOT = Path(__file__).with_name("api.txt")


def signature(name, function):
    """A line for each argument, so that a new one changes no line."""
    yield name
    for index, given in enumerate(inspect.signature(function).parameters.values()):
        if given.name not in ("self", "cls") and not given.kind.name.startswith("VAR"):
            place = "by name" if given.kind is given.KEYWORD_ONLY else f"at {index}"
            default = "" if given.default is given.empty else f" = {given.default!r}"
            yield f"{name}({given.name}{default}) {place}"


def is_ours(member):
    function = getattr(member, "fget", member)
    return str(getattr(function, "__module__", "")).startswith("keras_xformer")


def member_lines(name, kind):
    for key, member in inspect.getmembers(kind, is_ours):
        if not key.startswith("_") or (key == "__call__" and name.startswith("Exported")):
            path = f"{name}.{key}"
            yield from signature(path, member) if callable(member) else [path]


def loaded_lines():
    """The classes that `kx.load` returns for exports, and the attributes of some instances."""
    for name, kind in inspect.getmembers(exported, inspect.isclass):
        if issubclass(kind, exported.Exported):
            yield name
            yield from member_lines(name, kind)
    for path in SNAPSHOT.parent.glob("golden/*/*.onnx"):
        model = kx.load(path)
        name = type(model).__name__
        yield f"load gives {name} for {model.manifest['task']!r}"
        yield from (f"{name}.{key}" for key in vars(model) if not key.startswith("_"))


def python_lines():
    for name in kx.__all__:
        public = getattr(kx, name)
        if not inspect.isclass(public):
            yield from signature(name, public)
        elif hasattr(public, "_fields"):
            yield from (f"{name}.{field} at {i}" for i, field in enumerate(public._fields))
        else:
            yield from signature(name, public.__init__)
            yield from member_lines(name, public)
    for kind in (TaskArguments, SearchArguments):
        yield from (f"{kind.__name__}.{key}" for key in kind.__annotations__)


def command_lines(path, command):
    yield path
    for given in command.params:
        if isinstance(given, click.Argument):
            yield f"{path} {given.human_readable_name}"
        for flag in (*given.opts, *given.secondary_opts) * isinstance(given, click.Option):
            choices = getattr(given.type, "choices", ["" if given.is_flag else given.type.name])
            yield from (f"{path} {flag} {choice}".strip() for choice in choices)
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(f"{path} {name}", inner)


def current():
    return {*python_lines(), *loaded_lines(), *command_lines("keras-xformer", app)}


def test_the_snapshot_is_the_present_api():
    assert set(SNAPSHOT.read_text().splitlines()) == current(), "Run: python tests/test_api.py"


def test_each_public_name_is_in_the_reference():
    reference = (Path(__file__).parents[1] / "docs/api.md").read_text().splitlines()
    assert [name for name in kx.__all__ if f"::: keras_xformer.{name}" not in reference] == []


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(current())))
