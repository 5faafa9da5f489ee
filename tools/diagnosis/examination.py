"""All checks, in order. One that fails does not keep the others from running."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax.numpy as jnp

from horizonlm_base.errors import first_line
from models.attention.backends import backend_for
from models.attention.kernel_check import find_mismatch
from sharding.platforms import Platform, local_platform
from tools.diagnosis.finding import Finding, Outcome
from tools.diagnosis.updates import SMALL, Updates
from tools.diagnosis.versions import check_devices, check_versions

_WIDE = dataclasses.replace(SMALL, num_attention_heads=8, head_dim=128)
_KERNEL_CASES = {
    "heads of 64": (SMALL, 1024),
    "heads of 128": (_WIDE, 2048),
    "a window and an uneven length": (dataclasses.replace(_WIDE, model_type="mistral", sliding_window=100), 650),
}
"""Each has grouped queries, several examples, a prompt with two answers, and padding."""


def examine() -> Iterator[Finding]:
    yield _run("Versions", check_versions)
    yield (devices := _run("Devices", check_devices))
    if not devices.facts:  # JAX did not start
        return
    platform = local_platform()
    sound = []
    for backend in dict.fromkeys((platform.kernel, "blockwise")):
        yield (kernel := _run(f"Attention by {backend}", functools.partial(_check_kernel, backend, platform)))
        sound += [backend] if kernel.verdict == "passed" else []
    updates = Updates(platform, sound[0] if sound else "plain")
    yield _run("A bfloat16 update against float32", updates.check_bfloat16)
    yield _run("Repeating an update", lambda: updates.check_repeats(deterministic=False))
    if platform.deterministic_options:
        yield _run("Repeating it with trainer.deterministic", lambda: updates.check_repeats(deterministic=True))
    yield _run("Matrix rate", updates.measure_matrix_rate)
    yield _run("Step", updates.measure_step)


def _check_kernel(name: str, platform: Platform) -> Outcome:
    backend, options = backend_for(name, platform), platform.compiler_options()
    for case, (architecture, length) in _KERNEL_CASES.items():
        if problem := find_mismatch(backend, architecture, jnp.bfloat16, length, 2, options):
            return "failed", f"with {case}, {problem}. Try another version of JAX.", {}
    return "passed", f"both passes match plain attention with {', '.join(_KERNEL_CASES)}", {}


def _run(name: str, check: Callable[[], Outcome]) -> Finding:
    try:
        return Finding(name, *check())
    except Exception as error:  # a driver or a library fails with any kind of error, and that is the finding
        return Finding(name, "failed", f"{type(error).__name__}: {first_line(error)}", {})
