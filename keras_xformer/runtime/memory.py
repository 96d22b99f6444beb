"""Giving the memory of a large call back to the system."""

import ctypes
import gc
import platform

from keras_xformer.runtime.engines import open_engines

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def keep_little_free_memory() -> None:
    """glibc keeps up to 64 MB at the end of each thread's heap, even after `malloc_trim`."""
    if _glibc:
        _glibc.mallopt(_M_TRIM_THRESHOLD, 8 * 2**20)
        # It no longer raises this by itself, and mapping every array anew would be slow.
        _glibc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)


def give_back_memory() -> None:
    """Python, the runtimes and glibc would each keep it for later. Calls may run meanwhile."""
    gc.collect()
    for engine in open_engines():
        engine.give_back_memory()
    if _glibc:
        _glibc.malloc_trim(0)
