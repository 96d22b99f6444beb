"""What a `train` command makes its model from: its options, and the contents of its files."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from keras_xformer._progress import counted, shows_progress
from keras_xformer.data.images import visible_files
from keras_xformer.pretrained.files import files_read
from keras_xformer.runtime.manifest import read_manifest, write_manifest

# They may change when a run is resumed.
_FREE = "resume run_folder save_minutes xla devices coordinator num_processes process_id".split()


class Origin:
    """It is taken before the files are read, since they may change while the run goes on.

    Of a folder of examples, the files count that have one of these `suffixes`.
    """

    @shows_progress("Reading")
    def __init__(self, options: Mapping[str, Any], suffixes: Collection[str] = ()) -> None:
        self._given = {name: x for name, x in sorted(options.items()) if name not in _FREE}
        paths = {name: x for name, x in self._given.items() if isinstance(x, Path)}
        del paths["output"]
        if (start := self._given["start"]) and Path(start).exists():
            paths["start"] = Path(start)
        self._paths = paths
        self._digests = {
            name: _digest(path) if name == "start" else _digest_of_examples(path, suffixes)
            for name, path in paths.items()
        }

    def for_checkpoint(self) -> dict[str, Any]:
        """What a stopped run depends on, beyond what it sees in its model and its datasets."""
        start = self._digests.get("start", self._given["start"])
        return {"seed": self._given["seed"], "model to start from": start}

    def record(self, output: Path) -> str:
        """What a finished run keeps."""
        return write_manifest(options=self._options(), files=self._digests, model=_digest(output))

    def difference_from(self, record: Path, output: Path) -> str | None:
        """What is no longer as that finished run had it."""
        text = record.read_text()
        if "format_version" not in json.loads(text):
            return self._difference_from_format_2(record, output)
        stored = read_manifest(text)
        if stored["options"] != self._options():
            return "had other options"
        for name, path in self._paths.items():
            if self._digests[name] is None:
                return f"{path} is no file that could be compared with the one it had"
            if self._digests[name] != stored["files"].get(name):
                return f"{path} has changed since"
        return None if stored["model"] == _digest(output) else f"{output} has changed since"

    def _difference_from_format_2(self, record: Path, output: Path) -> str | None:
        """Such a record holds the options alone, so the files' times must tell."""
        if json.loads(record.read_text()) != {name: str(x) for name, x in self._given.items() if x}:
            return "had other options"
        for path in (*self._paths.values(), output):
            if path.stat().st_mtime > record.stat().st_mtime:
                return f"{path} has changed since"
        return None

    def _options(self) -> dict[str, str]:
        is_given = {k: x is not False and x not in (None, ()) for k, x in self._given.items()}
        return {name: str(x) for name, x in self._given.items() if is_given[name]}


def has_made(record: Path, output: Path) -> bool:
    """Whether `record` is of a finished run, whose model is the file at `output`."""
    if not (record.is_file() and output.is_file()):
        return False
    return bool(json.loads(record.read_text()).get("model") == _digest(output))


def _digest_of_examples(path: Path, suffixes: Collection[str]) -> str | None:
    """Of a file, or of the names and the contents of those in a folder."""
    if not (suffixes and path.is_dir()):
        return _digest(path)
    digest, names = hashlib.sha256(), sorted(visible_files(path))
    for file in map(Path, counted(names, len(names), "files")):
        if file.suffix.lower() in suffixes:
            digest.update(repr((file.parts[len(path.parts) :], _digest(file))).encode())
    return digest.hexdigest()


def _digest(path: Path) -> str | None:
    """Of a file, or of the files in a checkpoint's folder. A pipe cannot be read twice."""
    if path.is_dir():
        digests = [_digest(file) for file in files_read(path)]
        return hashlib.sha256(repr(digests).encode()).hexdigest()
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
