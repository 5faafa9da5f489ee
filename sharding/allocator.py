"""Allocators' settings, which are read once, at the start: JAX's on a GPU, and glibc's where the CPU trains."""

import importlib.util
import os
import platform
import sys

from horizonlm_base.interactive import is_interactive

GPU_MEMORY_SHARE = 0.9
"""Of a card, for JAX's pool. CUDA's context and NCCL's buffers lie outside it."""

# XLA allocates a micro-batch's activations anew each time, and the kernel would map them again 4 kB at a time.
# So large blocks get huge pages, and small ones stay in the process. Keeping the large ones too is up to a tenth
# faster, but the heap then fragments until it holds the activations two or three times.
TUNABLES = (
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:"
    "glibc.malloc.trim_threshold=1073741824:glibc.malloc.arena_max=1"
)


def claim_gpu_memory() -> None:
    """Call this before anything uses a device. JAX would leave a quarter of each card unused."""
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_SHARE)


def restart_with_tuned_allocator() -> None:
    """Start the command again in this process, since glibc reads these settings only at the start.

    It does nothing if the user has set `GLIBC_TUNABLES`, or if another program has called ours.
    """
    if (
        is_our_command()
        and _trains_on_cpu()
        and platform.libc_ver()[0] == "glibc"
        and "GLIBC_TUNABLES" not in os.environ
    ):
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": TUNABLES})


def is_our_command() -> bool:
    *python_flags, program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1] or [""]
    is_named = os.path.basename(program) in ("trainers.run", "horizonlm")
    return is_named and all(flag[0] == "-" for flag in python_flags) and not is_interactive()


def _trains_on_cpu() -> bool:
    # Asking JAX would start it.
    has_plugin = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    return not has_plugin or os.environ.get("JAX_PLATFORMS") == "cpu"
