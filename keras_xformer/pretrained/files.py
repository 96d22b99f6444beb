"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from keras_xformer.pretrained.hub import conversion_of, download
from keras_xformer.runtime.manifest import FILE_SUFFIXES, MANIFEST

# None of these is code or a pickle.
_TOKENIZER_FILES = """
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.txt vocab.json merges.txt spiece.model source.spm target.spm
""".split()
_WITHOUT_TOKENIZER_JSON = ["tokenizer.model", "sentencepiece.bpe.model"]
PREPROCESSOR = "preprocessor_config.json"
_DESCRIPTIONS = f"""
    config.json generation_config.json model.safetensors.index.json chat_template.jinja
    modules.json sentence_bert_config.json config_sentence_transformers.json
    ?_Pooling/config.json ?_Dense/config.json adapter_config.json {PREPROCESSOR} {MANIFEST}
""".split()
KEPT = [
    "config.json",
    "sentence_bert_config.json",
    PREPROCESSOR,
    *_TOKENIZER_FILES,
    *_WITHOUT_TOKENIZER_JSON,
]

WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CARD = "README.md"
_POINTER = b"version https://git-lfs"  # What a clone without Git LFS has in place of a large file.
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def may_be_checkpoint(name: str | os.PathLike[str]) -> bool:
    """Whether `name` is a checkpoint's folder, or is not a path and could be a name on the Hub."""
    path = Path(name)
    if path.exists():
        return (path / "config.json").is_file() or (path / ADAPTER).is_file()
    is_file_name = path.suffix.lower() in (*FILE_SUFFIXES, ".keras", ".h5", ".safetensors")
    return bool(_HUB_NAME.fullmatch(os.fspath(name))) and not is_file_name


def files_read(folder: Path) -> list[Path]:
    """Those of a checkpoint's folder that decide its model. A user may keep others there."""
    weights = ["*.safetensors", f"?_Dense/{WEIGHTS}"]
    patterns = [*_DESCRIPTIONS, *_TOKENIZER_FILES, *_WITHOUT_TOKENIZER_JSON, *weights]
    return sorted(file for pattern in patterns for file in folder.glob(pattern))


def open_checkpoint(
    name: str | os.PathLike[str], revision: str | None = None, base: Any = None
) -> "Files":
    """A checkpoint, or a PEFT adapter together with the `base` that it was trained on."""
    files = Files(name, revision)
    if files.has(ADAPTER):
        with importing(files):
            adapter = files.json(ADAPTER)
        if not (base_name := base or adapter.get("base_model_name_or_path")):
            raise ValueError(f"{name} is an adapter that names no checkpoint. Give one as `base`.")
        try:
            files.base = Files(base_name, None if base else adapter.get("revision"))
        except OSError as error:
            advice = "If its checkpoint is elsewhere, give that as `base`."
            raise OSError(f"{name} is an adapter for {base_name}. {error} {advice}") from error
    elif base:
        raise ValueError(f"`base` is for a PEFT adapter, but {name} has no {ADAPTER}.")
    if not files.has("config.json"):
        lacking = files.base or files
        raise ValueError(
            f"{lacking.name} is not a checkpoint of transformers: it has no config.json."
        )
    with importing(files):
        files.json("config.json")
    return files


@contextlib.contextmanager
def importing(files: "Files") -> Iterator[None]:
    """Errors inside speak of "it" and "its". This names the checkpoint."""
    try:
        yield
    except ValueError as error:
        base = f", an adapter for {files.base.name}" if files.base else ""
        raise ValueError(f"Cannot import {files.name}{base}. {error}") from error


class Files:
    """A checkpoint. From the Hub, its weights are downloaded only when they are asked for.

    Attributes:
        base: If it is an adapter, the checkpoint that has the files which it lacks.
    """

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.base = os.fspath(name), cast("Files | None", None)
        self._folder, self._revision = Path(name).expanduser(), revision
        self._is_local = self._folder.is_dir()
        if self._is_local and revision:
            raise ValueError(f"{name} is a folder, so it has no `revision`.")
        if not self._is_local:
            if self._folder.exists() or not _HUB_NAME.fullmatch(self.name):
                raise FileNotFoundError(
                    f"{name} is neither a folder nor a name on the Hub, like google-t5/t5-small."
                )
            self._folder = download(self.name, revision, [*_DESCRIPTIONS, *_TOKENIZER_FILES], False)
            if not self.has("tokenizer.json"):
                self._fetch(_WITHOUT_TOKENIZER_JSON)

    def path(self, name: str) -> Path:
        """One of its files, which is to be read."""
        path = self._place(name)
        if _is_pointer(path):
            raise ValueError(
                f"Its {name} is only a Git LFS pointer to that file. Run `git lfs pull` in "
                f"{path.parent}."
            )
        if path.suffix in (".json", ".safetensors") and not path.stat().st_size:
            raise ValueError(f"Its {name} is empty. Copy or download it again.")
        return path

    def _place(self, name: str) -> Path:
        own = self._folder / name
        return own if own.is_file() or not self.base else self.base._place(name)

    def has(self, *names: str) -> bool:
        """Whether all of these files are there."""
        return all(self._place(name).is_file() for name in names)

    def json(self, name: str) -> Any:
        """What a file holds, or an empty dictionary if there is no such file."""
        if not self.has(name):
            return {}
        data = self.path(name).read_bytes()
        try:
            found = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Its {name} is damaged: {error}.") from error
        if not isinstance(found, list if name == "modules.json" else dict):
            raise ValueError(f"Its {name} is damaged: it holds {found!r:.40}, and no settings.")
        return found

    def card(self) -> str:
        """Its model card, or its base's. Without the Hub, a cache may lack it."""
        with contextlib.suppress(OSError):
            self._fetch([_CARD])
        if self.has(_CARD):
            return self._place(_CARD).read_text(encoding="utf-8", errors="replace")
        return self.base.card() if self.base else ""

    def names(self) -> list[str]:
        """The last part of its name, and of its base's."""
        folder = self._folder.absolute()
        own = folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
        return [own, *(self.base.names() if self.base else ())]

    def folders(self) -> list[Path]:
        """Where its files lie, and its base's."""
        return [self._folder, *(self.base.folders() if self.base else ())]

    def origin(self) -> dict[str, Any]:
        """The arguments that open it again. An adapter gives those of its base."""
        return self.base.origin() if self.base else {"name": self.name, "revision": self._revision}

    def kept_for_saving(self) -> dict[str, bytes]:
        """By name, the files that a model needs in order to be written as a checkpoint again."""
        paths = {name: self._place(name) for name in filter(self.has, KEPT)}
        return {name: path.read_bytes() for name, path in paths.items() if not _is_pointer(path)}

    def has_weights(self) -> bool:
        """Whether its weights are there, with no need to download them."""
        return self.has(WEIGHTS) or (self.has(_INDEX) and self.has(*self._shards()))

    def weight_files(self) -> list[Path]:
        """The one safetensors file, or its shards. An adapter gives those of its base."""
        if self.base:
            return self.base.weight_files()
        names = self._shards() if self.has(_INDEX) and not self.has(WEIGHTS) else [WEIGHTS]
        self._fetch(names)
        is_main = not self._is_local and self._revision in (None, "main")
        may_be_converted = is_main and names == [WEIGHTS] and not self.has(WEIGHTS)
        if may_be_converted and (commit := conversion_of(self.name, self._folder.name)):
            return Files(self.name, commit).weight_files()
        return [*map(self.safetensors_file, names)]

    def _shards(self) -> list[str]:
        places = self.json(_INDEX).get("weight_map")
        names = list(places.values()) if isinstance(places, dict) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"Its {_INDEX} is damaged: its weight_map lists no files.")
        if wrong := [name for name in names if Path(name).name != name]:
            raise ValueError(f"Its {_INDEX} points outside the checkpoint, to {wrong[0]}.")
        return sorted(set(names))

    def adapter_weights(self) -> Path:
        """Its own file, if it has a `base`."""
        return self.safetensors_file(ADAPTER_WEIGHTS)

    def safetensors_file(self, name: str) -> Path:
        """One file of weights, which must be there."""
        self._fetch([name])
        if not self.has(name):
            raise ValueError(self._why_missing(name))
        return self.path(name)

    def _why_missing(self, name: str) -> str:
        path = self._folder / name
        if path.is_symlink():
            return f"Its {name} is a link to {path.readlink()}, which does not exist."
        if shard := min(path.parent.glob(f"{path.stem}-*-of-*.safetensors"), default=None):
            return f"It has shards such as {shard.name}, but its {_INDEX} is missing."
        has_pickles = any(x.suffix in (".bin", ".pt", ".pth") for x in path.parent.glob("*"))
        if name.endswith(WEIGHTS) and (has_pickles or not self._is_local):
            return (
                f"It has no {name}, and pickled weights are not read, because they can run code. "
                "Give a `revision` that has one, or save it again with the library that wrote it."
            )
        return f"Its weight file {name} is missing."

    def _fetch(self, names: Sequence[str]) -> None:
        # An adapter's own file goes before one of that name in its base.
        if not (self._is_local or all((self._folder / name).is_file() for name in names)):
            # A snapshot's folder is named after its commit. One of the first two is there to match.
            patterns = ["config.json", ADAPTER, *names]
            download(self.name, self._folder.name, patterns, sys.stderr.isatty())


def _is_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_POINTER)) == _POINTER
