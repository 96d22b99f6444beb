"""Starting onnxruntime's execution providers, and saying why one does not start."""

import contextlib
import ctypes
import io
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from keras_xformer.runtime.manifest import CUDA_PROVIDER

_PACKAGE = "onnxruntime-gpu[cuda,cudnn]"
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# In an error's message, after some hundred characters of C++.
_CUDA_FAILURE = re.compile(r"CU[A-Z]+ failure \d+: [^;\n]*[^;\s]")


def session_with(names: Sequence[str], make_session: Callable[[], Any]) -> Any:
    """A session that has all these providers. onnxruntime would only warn, and use the CPU."""
    import onnxruntime

    available = onnxruntime.get_available_providers()
    for name in names:
        if name not in available:
            advice = f" Install {_PACKAGE} in its place." if name == CUDA_PROVIDER else ""
            raise _unusable(name, f"This onnxruntime has only {', '.join(available)}.{advice}")
    missing = _load_cuda_libraries() if CUDA_PROVIDER in names else []
    try:
        session = make_session()
    except Exception as error:
        if failure := _CUDA_FAILURE.search(str(error)):
            reason = f"{failure[0]}. It needs a free GPU, with a driver for {_cuda_version()}."
            raise _unusable(CUDA_PROVIDER, reason) from error
        raise
    started = session.get_providers()
    for name in names:
        if name not in started:
            reason = _what_cuda_lacks(missing) if name == CUDA_PROVIDER else ""
            left = ", ".join(started)
            raise _unusable(name, reason or f"It did not start, and left only {left}.")
    return session


def _load_cuda_libraries() -> list[str]:
    """Those that pip installs are on no search path. Returns the names of any that are missing."""
    import onnxruntime

    # It prints its failures, where a command's results go.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        onnxruntime.preload_dlls()
    return re.findall(r"^Failed to load ([\w.]+):", printed.getvalue(), re.MULTILINE)


def _what_cuda_lacks(libraries: list[str]) -> str:
    causes = []
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        causes.append(f"No NVIDIA driver was found ({_DRIVER}).")
    if libraries:
        causes.append(f"{libraries[0]} of {_cuda_version()} is missing. Install {_PACKAGE}.")
    return " ".join(causes)


def _cuda_version() -> str:
    """The one that this onnxruntime was built for."""
    import onnxruntime

    return f"CUDA {onnxruntime.cuda_version.partition('.')[0]}".strip()


def _unusable(name: str, reason: str) -> ValueError:
    return ValueError(f"{name} cannot be used. {reason}")
