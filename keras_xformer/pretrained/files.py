"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from keras_xformer.runtime.manifest import FILE_SUFFIXES, MANIFEST

_log = logging.getLogger(__name__)

# None of these is code or a pickle.
_TOKENIZER_FILES = """
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.txt vocab.json merges.txt spiece.model source.spm target.spm
""".split()
_WITHOUT_TOKENIZER_JSON = ["tokenizer.model", "sentencepiece.bpe.model"]
_DESCRIPTIONS = f"""
    config.json generation_config.json model.safetensors.index.json chat_template.jinja
    modules.json sentence_bert_config.json config_sentence_transformers.json
    ?_Pooling/config.json ?_Dense/config.json adapter_config.json {MANIFEST}
""".split()
KEPT = ["config.json", "sentence_bert_config.json", *_TOKENIZER_FILES, *_WITHOUT_TOKENIZER_JSON]

WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CONVERTER = "SFconvertbot"  # Hugging Face's own account, which proposes safetensors for pickles.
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
    return files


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
            self._folder = self._download([*_DESCRIPTIONS, *_TOKENIZER_FILES], revision, False)
            if not self.has("tokenizer.json"):
                self._fetch(_WITHOUT_TOKENIZER_JSON)

    def path(self, name: str) -> Path:
        """Where one of its files is, or would be."""
        own = self._folder / name
        return own if own.is_file() or not self.base else self.base.path(name)

    def has(self, *names: str) -> bool:
        """Whether all of these files are there."""
        return all(self.path(name).is_file() for name in names)

    def json(self, name: str) -> Any:
        """What a file holds, or an empty dictionary if there is no such file."""
        try:
            return json.loads(self.path(name).read_bytes()) if self.has(name) else {}
        except ValueError as error:
            raise ValueError(f"Its {name} is damaged: {error}.") from error

    def origin(self) -> dict[str, Any]:
        """The arguments that open it again. An adapter gives those of its base."""
        return self.base.origin() if self.base else {"name": self.name, "revision": self._revision}

    def kept_for_saving(self) -> dict[str, bytes]:
        """By name, the files that a model needs in order to be written as a checkpoint again."""
        names = filter(self.has, KEPT)
        return {name: self.path(name).read_bytes() for name in names}

    def weight_files(self) -> list[Path]:
        """The one safetensors file, or its shards. An adapter gives those of its base."""
        if self.base:
            return self.base.weight_files()
        names = [WEIGHTS]
        if self.has(_INDEX) and not self.has(WEIGHTS):
            names = sorted(set(self.json(_INDEX)["weight_map"].values()))
            if wrong := [name for name in names if Path(name).name != name]:
                raise ValueError(f"Its {_INDEX} points outside the checkpoint, to {wrong[0]}.")
        self._fetch(names)
        if names == [WEIGHTS] and not self.has(WEIGHTS) and (converted := self._converted()):
            return converted.weight_files()
        return [*map(self.safetensors_file, names)]

    def adapter_weights(self) -> Path:
        """Its own file, if it has a `base`."""
        return self.safetensors_file(ADAPTER_WEIGHTS)

    def safetensors_file(self, name: str) -> Path:
        """One file of weights, which must be there."""
        self._fetch([name])
        if self.has(name):
            return self.path(name)
        if not name.endswith(WEIGHTS):
            raise ValueError(f"Its weight file {name} is missing.")
        raise ValueError(
            f"It has no {name}, and pickled weights are not read, because they can run code. Give "
            "a `revision` that has one, or save it again with the library that wrote it."
        )

    def _fetch(self, names: Sequence[str]) -> None:
        # An adapter's own file goes before one of that name in its base.
        if not (self._is_local or all((self._folder / name).is_file() for name in names)):
            # A snapshot's folder is named after its commit. One of the first two is there to match.
            self._download(["config.json", ADAPTER, *names], self._folder.name, sys.stderr.isatty())

    def _converted(self) -> "Files | None":
        """The pull request in which Hugging Face has put the same weights into safetensors."""
        if self._is_local or self._revision not in (None, "main"):
            return None
        for number in self._conversions():
            found = Files(self.name, f"refs/pr/{number}")
            if found.json("config.json") == self.json("config.json"):
                _log.warning(
                    f"{self.name} has only pickled weights. Reading Hugging Face's safetensors "
                    f"conversion of them, from refs/pr/{number}."
                )
                return found
        return None

    def _conversions(self) -> list[int]:
        """The numbers of those pull requests, newest first. Without the Hub, the cached ones."""
        from huggingface_hub import get_repo_discussions

        try:
            proposals = get_repo_discussions(
                self.name,
                author=_CONVERTER,
                discussion_type="pull_request",
                discussion_status="open",
            )
            return sorted((x.num for x in proposals if x.author == _CONVERTER), reverse=True)
        except Exception:  # The HTTP library's errors come through as they are.
            cached = self._folder.parents[1].glob("refs/refs/pr/*")
            return sorted((int(x.name) for x in cached if x.name.isdecimal()), reverse=True)

    def _download(self, names: Sequence[str], revision: str | None, progress: bool) -> Path:
        from huggingface_hub import errors, snapshot_download

        if names[-1].endswith(".safetensors"):
            _log.info(f"Downloading {self.name}.")
        try:
            with contextlib.nullcontext() if progress else _without_bars():
                return Path(
                    snapshot_download(self.name, revision=revision, allow_patterns=[*names])
                )
        except errors.IncompleteSnapshotError as error:
            # Another library may have cached fewer files, but the settings must all be read.
            raise OSError(f"Part of {self.name} is not in the cache: {_cause(error)}.") from error
        except Exception as error:  # The HTTP library's errors come through as they are.
            if isinstance(error, OSError) and error.errno:
                raise
            raise OSError(self._explain(error, revision)) from error

    def _explain(self, error: Exception, revision: str | None) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.name} is gated. Accept its terms on its Hugging Face page, then run "
                "`hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {revision!r} on the Hugging Face Hub."
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub. Check the "
                "name or, if the model is private, set HF_TOKEN."
            )
        return f"{self.name} is neither a folder nor in the cache, and {_cause(error)}."


def _cause(error: BaseException) -> str:
    from huggingface_hub import errors

    cause = error.__cause__ or error
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        return f"the Hugging Face Hub answered with HTTP {status}. Check the name and your access"
    return "the Hugging Face Hub cannot be reached. Check your connection"


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars

    if are_progress_bars_disabled() or "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ:
        yield
        return
    with disable_progress_bars():
        yield
