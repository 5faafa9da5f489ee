"""Tuning glibc's allocator, when the CPU does the training."""

import importlib.util
import os
import platform
import sys

# XLA allocates a micro-batch's activations anew each time, and the kernel would map and clear them again. So freed
# memory stays in the process, in huge pages. A thread's cache would pin scraps between the blocks, and fragment it.
TUNABLES = (
    f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}:glibc.malloc.arena_max=1:"
    "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0"
)


def restart_with_tuned_allocator() -> None:
    """Start the command again in this process, since glibc reads these settings only at the start.

    It does nothing if the user has set `GLIBC_TUNABLES`, or if another program has called ours.
    """
    if (
        _is_our_command()
        and _trains_on_cpu()
        and platform.libc_ver()[0] == "glibc"
        and "GLIBC_TUNABLES" not in os.environ
    ):
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": TUNABLES})


def _is_our_command() -> bool:
    *python_flags, program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1] or [""]
    return os.path.basename(program) in ("trainers.run", "horizonlm") and all(flag[0] == "-" for flag in python_flags)


def _trains_on_cpu() -> bool:
    # Asking JAX would start it.
    has_plugin = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    return not has_plugin or os.environ.get("JAX_PLATFORMS") == "cpu"
