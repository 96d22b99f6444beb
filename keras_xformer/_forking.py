"""What a forked process cannot use, because it has a library's state but not its threads."""

import os
import sys

_left_behind: set[str] = set()  # The frameworks that were running when this process was forked.


class ForkedError(RuntimeError):
    """A framework cannot run in this process."""


def watch_forks() -> None:
    """From now on."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_frameworks)


def is_left_behind(framework: str) -> bool:
    """Whether "tensorflow" or "jax" would wait for ever in this process."""
    return framework in _left_behind


def check_framework(framework: str) -> None:
    """Before a Keras backend, or TensorFlow, is given any work."""
    if framework in _left_behind:
        raise ForkedError(
            f"This process was forked after {framework} had started, so {framework} would hang in "
            "it. Start workers with multiprocessing.get_context('spawn'), or use an ONNX export."
        )


def _note_frameworks() -> None:
    """Importing one starts no thread. Neither has a public way to ask whether it has started."""
    context = sys.modules.get("tensorflow.python.eager.context")
    if context and getattr(context.context_safe(), "_initialized", False):
        _left_behind.add("tensorflow")
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        _left_behind.add("jax")
    keras = sys.modules.get("keras.src.backend.config")
    if keras and keras.backend() == "torch":
        sys.modules["torch"].set_num_threads(1)  # As PyTorch's own workers do, for the same reason.
