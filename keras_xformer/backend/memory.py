"""Keeping freed memory for the next step, which TensorFlow on a CPU leaves to the C library."""

import ctypes
import functools
import os
import platform
from typing import Any

# The options of glibc's `mallopt`.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3

_THREAD_HEAP = 64 * 2**20  # A thread's heap grows in pieces of this size.


def reuse_freed_memory() -> None:
    """From now on, have glibc keep what is freed, unless the user has tuned it.

    Otherwise it hands large tensors back to the system, and the next step takes a page fault for
    every 4 KB. That can be a third of a step. A `tf.data` generator, which Keras makes of each
    `PyDataset`, even has it do so from 128 KB on. oneDNN has an allocator of its own, but is off on
    many processors, and cannot be turned on once TensorFlow has been imported.
    """
    if (mallopt := _mallopt()) is None:
        return
    if not mallopt(_MMAP_THRESHOLD, _THREAD_HEAP):
        mallopt(_MMAP_THRESHOLD, _THREAD_HEAP // 2)  # The most that older versions take.
    mallopt(_TOP_PAD, _THREAD_HEAP)  # With less, a piece is given back as soon as it is empty.
    mallopt(_TRIM_THRESHOLD, 4 * _THREAD_HEAP)


@functools.cache
def _mallopt() -> Any:
    is_tuned = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    is_tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return None if is_tuned or platform.libc_ver()[0] != "glibc" else ctypes.CDLL(None).mallopt
