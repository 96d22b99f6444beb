"""Downloading from the Hugging Face Hub, with errors that give the cause."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_xformer._progress import paused

_log = logging.getLogger(__name__)

_CONVERTER = "SFconvertbot"  # Hugging Face's own account, which proposes safetensors for pickles.


def download(name: str, revision: str | None, patterns: Sequence[str], progress: bool) -> Path:
    """The folder of a snapshot with these files. It is named after its commit."""
    from huggingface_hub import errors, snapshot_download

    if patterns[-1].endswith(".safetensors"):
        _log.info(f"Downloading {name}.")
    try:
        with paused() if progress else _without_bars():  # The Hub has bars of its own.
            return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns]))
    except errors.IncompleteSnapshotError as error:
        # Another library may have cached fewer files, but the settings must all be read.
        raise OSError(f"Part of {name} is not in the cache: {_cause(error)}.") from error
    except Exception as error:  # The HTTP library's errors come through as they are.
        if isinstance(error, OSError) and error.errno:
            raise
        raise OSError(_explain(error, name, revision)) from error


def conversion_of(name: str, commit: str) -> str | None:
    """The commit in which Hugging Face has put this commit's pickled weights into safetensors.

    A pull request with any other parent may hold older weights. What is found is cached, since the
    snapshots do not tell their parents.
    """
    from huggingface_hub import cached_assets_path, get_repo_discussions, list_repo_commits

    cached = cached_assets_path("keras-xformer", name, "conversions") / commit
    if cached.is_file() and (known := cached.read_text()):
        return known
    try:
        requests = get_repo_discussions(
            name, author=_CONVERTER, discussion_type="pull_request", discussion_status="open"
        )
        histories = {
            revision: [x.commit_id for x in list_repo_commits(name, revision=revision)]
            for revision in (f"refs/pr/{x.num}" for x in requests if x.author == _CONVERTER)
        }
    except Exception as error:  # The HTTP library's errors come through as they are.
        raise ValueError(
            "It has no model.safetensors, and pickled weights are not read, because they can run "
            f"code. A pull request may have one, but {_cause(error)}, or give its `revision`."
        ) from error
    for history in histories.values():
        if history[1:2] == [commit]:
            cached.write_text(history[0])
            return history[0]
    if histories:
        raise ValueError(
            f"It has only pickled weights. Their conversion to safetensors, {min(histories)}, was "
            "made from an earlier commit, whose weights may differ. To use it all the same, give "
            "it as `revision`, or as NAME@REVISION to a command."
        )
    return None


def _explain(error: Exception, name: str, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms on its Hugging Face page, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r} on the Hugging Face Hub."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{name} is neither a folder nor a model on the Hugging Face Hub. Check the "
            "name or, if the model is private, set HF_TOKEN."
        )
    return f"{name} is neither a folder nor in the cache, and {_cause(error)}."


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
