"""The entry point: the environment that commands run in, and their errors as one line."""

import atexit
import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

import click

from keras_xformer import __version__
from keras_xformer._extras import explain_missing
from keras_xformer.cli.chat import chat
from keras_xformer.cli.demo import demo
from keras_xformer.cli.display import say
from keras_xformer.cli.evaluate import evaluate
from keras_xformer.cli.flags import with_flags
from keras_xformer.cli.predict import predict
from keras_xformer.cli.serve import serve
from keras_xformer.cli.train import train
from keras_xformer.cli.transcribe import transcribe
from keras_xformer.cli.translate import translate
from keras_xformer.cli.writing import attention, export, save_pretrained
from keras_xformer.runtime.interrupting import is_winding_down

_DEBUG = "KERAS_XFORMER_DEBUG"

# How an error's type and message begin in TensorFlow, PyTorch, JAX and onnxruntime.
_NO_MEMORY = re.compile(
    r"^(ResourceExhaustedError|OutOfMemoryError|\w+ RESOURCE_EXHAUSTED"
    r"|\w+ (INTERNAL|\[ONNXRuntimeError\]).*(Out of memory|Failed to allocate|bad_alloc))"
)


@click.group(
    commands=[
        demo,
        train,
        predict,
        translate,
        transcribe,
        evaluate,
        export,
        save_pretrained,
        attention,
        chat,
        serve,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__)
def app() -> None:
    """Train a transformer on your text, and ship it as one ONNX file or SavedModel.

    Results go to standard output, and progress to standard error.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Off by default on AMD and Arm.
    # Both backends would take most of a GPU's memory at once, whatever they need.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    debug = bool(os.environ.get(_DEBUG))
    if not debug:  # They name no file, and are about one that we then refuse or read correctly.
        warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        with contextlib.nullcontext() if debug else _without_native_logs():
            app.main(arguments, "keras-xformer", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        hint = f" See '{error.ctx.command_path} --help'." if error.ctx else ""
        _fail(error.format_message() + hint, error.exit_code)
    except click.Abort:
        say("Error: Interrupted.")
        if is_winding_down():
            os._exit(130)
        if not debug:  # At exit, TensorFlow complains of the dataset that it was reading.
            atexit.register(_discard_native_logs)
        sys.exit(130)
    except Exception as error:
        if debug:
            raise
        _fail(_explain(error), 1)


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError) or _NO_MEMORY.search(f"{type(error).__name__} {error}"):
        return f"Out of memory or of disk space. Try a smaller --batch-size. ({error!s:.200})"
    if isinstance(error, ModuleNotFoundError):
        return explain_missing(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, OSError | ValueError):
        return with_flags(str(error), app)
    return f"{type(error).__name__}: {error!s:.300} (Set {_DEBUG}=1 for the details.)"


def _fail(message: str, status: int) -> NoReturn:
    say(f"Error: {' '.join(message.split())}")
    sys.exit(status)


@contextlib.contextmanager
def _without_native_logs() -> Iterator[None]:
    """Discard what native code writes to standard error, and keep what Python writes there.

    TensorFlow logs some lines before it reads `TF_CPP_MIN_LOG_LEVEL`.
    """
    if sys.stderr is not sys.__stderr__:
        yield
        return
    with (
        os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace") as terminal,
        contextlib.redirect_stderr(terminal),
    ):
        _discard_native_logs()
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), 2)


def _discard_native_logs() -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    os.close(null)
