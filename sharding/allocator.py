"""Keeping freed memory in the process, when the CPU does the training."""

import ctypes
import importlib.util
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def reuse_freed_memory() -> None:
    """XLA allocates a micro-batch's activations anew each time, and glibc would have the kernel map and zero them anew.

    Call this before any thread starts: only the first arena can hold large blocks.
    """
    has_accelerator_plugin = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if platform.libc_ver()[0] != "glibc" or (has_accelerator_plugin and os.environ.get("JAX_PLATFORMS") != "cpu"):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
