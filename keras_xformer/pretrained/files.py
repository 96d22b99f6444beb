"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_log = logging.getLogger(__name__)

# All that is read apart from weights. None of it is code or a pickle.
_DESCRIPTIONS = """
    config.json generation_config.json model.safetensors.index.json
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    chat_template.jinja vocab.txt vocab.json merges.txt spiece.model source.spm target.spm
    modules.json sentence_bert_config.json config_sentence_transformers.json ?_Pooling/config.json
""".split()
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def may_be_checkpoint(name: str | os.PathLike[str]) -> bool:
    """Whether `name` is a checkpoint's folder, or is not a path and could be a name on the Hub."""
    path = Path(name)
    if path.exists():
        return (path / "config.json").is_file()
    is_file_name = path.suffix.lower() in (".keras", ".onnx", ".h5", ".safetensors")
    return bool(_HUB_NAME.fullmatch(os.fspath(name))) and not is_file_name


def files_read(folder: Path) -> list[Path]:
    """Those of a checkpoint's folder that decide its model. A user may keep others there."""
    patterns = [*_DESCRIPTIONS, "*.safetensors"]
    return sorted(file for pattern in patterns for file in folder.glob(pattern))


class Files:
    """A checkpoint. From the Hub, its weights are downloaded only when they are asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name)
        self.folder = Path(name).expanduser()
        self._is_local = self.folder.is_dir()
        if self._is_local and revision:
            raise ValueError(f"{name} is a folder, so it has no `revision`.")
        if not self._is_local:
            if self.folder.exists() or not _HUB_NAME.fullmatch(self.name):
                raise FileNotFoundError(
                    f"{name} is neither a folder nor a name on the Hub, like google-t5/t5-small."
                )
            self.folder = self._download(_DESCRIPTIONS, revision, progress=False)
        if not self.has("config.json"):
            raise ValueError(f"{name} is not a checkpoint of transformers: it has no config.json.")

    def has(self, *names: str) -> bool:
        """Whether all of these files are there."""
        return all((self.folder / name).is_file() for name in names)

    def json(self, name: str) -> Any:
        """What a file holds, or an empty dictionary if there is no such file."""
        try:
            return json.loads((self.folder / name).read_bytes()) if self.has(name) else {}
        except ValueError as error:
            raise ValueError(f"Its {name} is damaged: {error}.") from error

    def weight_files(self) -> list[Path]:
        """The one safetensors file, or its shards."""
        names = [_WEIGHTS]
        if self.has(_INDEX) and not self.has(_WEIGHTS):
            names = sorted(set(self.json(_INDEX)["weight_map"].values()))
            if wrong := [name for name in names if Path(name).name != name]:
                raise ValueError(f"Its {_INDEX} points outside the checkpoint, to {wrong[0]}.")
        if not (self._is_local or self.has(*names)):
            # A snapshot's folder is named after its commit. The config is there to match.
            self._download(["config.json", *names], self.folder.name, sys.stderr.isatty())
        if names == [_WEIGHTS] and not self.has(_WEIGHTS):
            raise ValueError(
                f"It has no {_WEIGHTS}, and pickled weights are not read, because they can run "
                "code. Give a `revision` that has one, or save it again with transformers."
            )
        if missing := [name for name in names if not self.has(name)]:
            raise ValueError(f"Its weight file {missing[0]} is missing.")
        return [self.folder / name for name in names]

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
