"""Giving the memory of a large call back to the system."""

import ctypes
import gc
import platform

from keras_xformer.runtime.engines import open_engines


def give_back_memory() -> None:
    """Python, the runtimes and glibc would each keep it for later. Calls may run meanwhile."""
    gc.collect()
    for engine in open_engines():
        engine.give_back_memory()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
