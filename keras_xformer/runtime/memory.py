"""What becomes of freed memory: kept for the next step of training, or given back by a server."""

import ctypes
import functools
import gc
import os
import platform

from keras_xformer.runtime.engines import open_engines

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # From malloc.h.

_THREAD_HEAP = 64 * 2**20  # A thread's heap grows in pieces of this size.

_keeps_little = False


def reuse_freed_memory() -> None:
    """From now on, have glibc keep what is freed, unless the user or a server has tuned it.

    Otherwise it hands large tensors back to the system, and the next step takes a page fault for
    every 4 KB. That can be a third of a step. A `tf.data` generator, which Keras makes of each
    `PyDataset`, even has it do so from 128 KB on. oneDNN has an allocator of its own, but is off on
    many processors, and cannot be turned on once TensorFlow has been imported.
    """
    if _keeps_little or not (_glibc and _may_tune()):
        return
    if not _glibc.mallopt(_M_MMAP_THRESHOLD, _THREAD_HEAP):
        _glibc.mallopt(_M_MMAP_THRESHOLD, _THREAD_HEAP // 2)  # The most that older versions take.
    _glibc.mallopt(_M_TOP_PAD, _THREAD_HEAP)  # With less, an empty piece is given back at once.
    _glibc.mallopt(_M_TRIM_THRESHOLD, 4 * _THREAD_HEAP)


def keep_little_free_memory() -> None:
    """glibc keeps up to 64 MB at the end of each thread's heap, even after `malloc_trim`."""
    global _keeps_little
    _keeps_little = True
    if _glibc and _may_tune():
        _glibc.mallopt(_M_TOP_PAD, 2**17)  # Its default, which opening a model may have raised.
        _glibc.mallopt(_M_TRIM_THRESHOLD, 8 * 2**20)
        # It no longer raises this by itself, and mapping every array anew would be slow.
        _glibc.mallopt(_M_MMAP_THRESHOLD, _THREAD_HEAP // 2)


@functools.cache
def _may_tune() -> bool:
    is_tuned = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    return not (is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""))


def give_back_memory() -> None:
    """Python, the runtimes and glibc would each keep it for later. Calls may run meanwhile."""
    gc.collect()
    for engine in open_engines():
        engine.give_back_memory()
    if _glibc:
        _glibc.malloc_trim(0)
