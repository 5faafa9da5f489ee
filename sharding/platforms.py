"""How each platform's step is made. Nothing in a record changes the result, beyond rounding."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp

from horizonlm_base.errors import UserError

Options = tuple[tuple[str, Any], ...]
_LONGEST_ROW_FOR_EXPERTS = 8192


@dataclass(frozen=True)
class Platform:
    name: str

    rows: Literal["tight", "long", "lanes"]
    """How a micro-batch's row is sized: to what its examples fill best, as long as pays, or as several lanes."""
    efficient_row: int
    """From this many tokens on, a row keeps the matrix units busy."""
    longest_row: int
    logit_chunk: int

    casts_layers: bool
    """Whether the layers' kernels get a copy in the compute type once an update, or are cast at each use."""
    rounds_products: bool
    """Whether a projection gives the compute type itself. Either way it accumulates in float32."""
    moves_bfloat16_slowly: bool
    """Whether XLA would turn all of a bfloat16 array into float32 to slice it, or to multiply by its transpose."""
    repacks_right_side: bool
    """Whether a product first copies its right side into another order, which with few rows takes most of its time."""
    unrolled_layers: int
    """A model up to this deep has its layers written out one by one, and a deeper one a scan over them."""
    sparse_embedding: bool
    """Whether a trained embedding's gradient is added to its tokens' rows alone."""
    online_softmax: bool
    """Whether one pass over the logits gives both their peak and their sum."""

    kernel: str
    """The attention back end that `auto` prefers."""
    attention_block: int
    """Of `blockwise`."""

    expert_block: int
    """The fewest tokens of one expert that pay for reading its weights."""
    expert_turn: int
    """The loop over the experts' blocks takes up to this many tokens a turn, and at least one block."""

    answer_block: int
    answers_kept: float
    """As answers finish, the sampler's batch shrinks to this share of itself, in whole blocks."""
    first_answer_slots: int
    """Its cache starts with so many tokens an answer, and doubles."""

    options: Options = ()
    """For XLA."""
    deterministic_options: Options = ()
    """Further ones, where the step would not repeat to the bit without."""
    sampling_options: Options = ()
    """Further ones for the sampler."""
    is_simulated: bool = False
    """The devices are of another platform, so a fused kernel runs in its portable form."""

    def on(self, device: Any) -> "Platform":
        """This platform's step, to be run on `device`."""
        if device.platform == self.name:
            return self
        own = platform_of(device)
        return dataclasses.replace(
            self,
            options=own.options,
            deterministic_options=own.deterministic_options,
            sampling_options=own.sampling_options,
            is_simulated=True,
        )

    def for_experts(self, share: float) -> "Platform":
        """Where an expert gets this `share` of a row's tokens: longer rows, and the sampler's care for few tokens."""
        row = min(max(self.efficient_row, round(self.efficient_row / share / 2)), _LONGEST_ROW_FOR_EXPERTS)
        options = self.options + self.sampling_options
        return dataclasses.replace(self, efficient_row=row, longest_row=max(row, self.longest_row), options=options)

    def compiler_options(self, deterministic: bool = False, sampling: bool = False) -> dict[str, Any]:
        """Without those that the user has set in `XLA_FLAGS`, which they would override."""
        given = dict(re.findall(r"--(\w+)(?:=(\S*))?", os.environ.get("XLA_FLAGS", "")))
        needed = dict(self.deterministic_options if deterministic else ())
        for name, value in needed.items():
            if (given.get(name, "true").lower() in ("", "true", "1")) != value:
                raise UserError(f"XLA_FLAGS sets --{name} against trainer.deterministic=true. Remove one of the two.")
        options = self.options + (self.sampling_options if sampling else ())
        return {name: value for name, value in options if name not in given} | needed

    def is_slow_to_move(self, array: jax.Array) -> bool:
        return self.moves_bfloat16_slowly and array.dtype == jnp.bfloat16

    def as_bits(self, array: jax.Array) -> jax.Array:
        """The array in a type that is quick to store and slice. `.view(dtype)` undoes it."""
        return array.view(jnp.uint16) if self.is_slow_to_move(array) else array

    def transposed(self, array: jax.Array) -> jax.Array:
        """`array.mT`, for the left side of a product."""
        if not self.is_slow_to_move(array):
            return array.mT
        # Flattened behind a barrier, so that the compiler cannot fold the transposition back into the product.
        flat = jax.lax.optimization_barrier(self.as_bits(array).mT.reshape(-1))
        return flat.view(array.dtype).reshape(array.mT.shape)


CPU = Platform(
    name="cpu",
    rows="tight",
    efficient_row=1024,
    longest_row=1024,
    logit_chunk=256,
    casts_layers=False,  # the scan copies each layer out of its stack anyway, and casts on the way
    rounds_products=False,  # only a float32 result takes the fast bfloat16 path
    moves_bfloat16_slowly=jax.__version_info__ < (0, 12),
    repacks_right_side=True,
    unrolled_layers=0,
    sparse_embedding=False,
    online_softmax=False,
    kernel="blockwise",
    attention_block=64,  # stays in one core's cache
    expert_block=32,
    expert_turn=1,
    answer_block=4,
    answers_kept=0.75,  # the products take time by the answer
    first_answer_slots=32,
    options=(
        # By default reductions go to the same library as matrix products, where a norm's gradient takes milliseconds.
        ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),
        ("xla_cpu_prefer_vector_width", 512),
    ),
)
GPU = Platform(
    name="gpu",
    rows="lanes",  # cuDNN computes the whole lower triangle of what it is given, across examples too
    efficient_row=2048,
    longest_row=65536,
    logit_chunk=2048,
    casts_layers=True,
    rounds_products=True,  # cuBLAS would write float32 for another kernel to round
    moves_bfloat16_slowly=False,
    repacks_right_side=False,
    unrolled_layers=128,  # a scan copies what it keeps into stacks and out again, and cannot gather ahead
    sparse_embedding=True,
    online_softmax=True,
    kernel="cudnn",
    attention_block=128,
    expert_block=128,
    expert_turn=8192,  # each turn waits for the host, which reads the loop's condition
    answer_block=16,  # with fewer, reading the weights is all that takes time
    answers_kept=0.5,
    first_answer_slots=256,
    options=(
        # A layer's weights travel as one message, and so do its gradients. Both start with the neighbouring layer's
        # first product. By default the scheduler hides one small message at a time, and waits for the others.
        ("xla_gpu_enable_latency_hiding_scheduler", True),
        ("xla_gpu_experimental_collective_start_as_early_as_possible", True),
        ("xla_gpu_experimental_parallel_collective_overlap_limit", 4),
        ("xla_gpu_all_gather_combine_threshold_bytes", 2**31 - 1),
        ("xla_gpu_reduce_scatter_combine_threshold_bytes", 2**31 - 1),
        ("xla_gpu_enable_triton_gemm", False),  # leaves the products to cuBLAS, as `tools.plan` counts them
        ("xla_disable_hlo_passes", "copy_fusion"),  # it makes the zeros that all layers' loops start from at once
    ),
    deterministic_options=(("xla_gpu_deterministic_ops", True),),
    # To merge the products of one input, XLA would copy their weights side by side for every token.
    sampling_options=(("xla_gpu_dot_merger_threshold_mb", 0),),
)
TPU = Platform(
    name="tpu",
    rows="long",
    efficient_row=4096,
    longest_row=8192,
    logit_chunk=1024,
    casts_layers=True,
    rounds_products=False,
    moves_bfloat16_slowly=False,
    repacks_right_side=False,
    unrolled_layers=0,
    sparse_embedding=False,
    online_softmax=False,
    kernel="splash",
    attention_block=128,
    expert_block=128,
    expert_turn=1024,
    answer_block=16,
    answers_kept=0.5,
    first_answer_slots=256,
)
PLATFORMS = {platform.name: platform for platform in (CPU, GPU, TPU)}


def platform_of(device: Any) -> Platform:
    if device.platform not in PLATFORMS:
        raise UserError(f"HorizonLM has no step for a {device.platform} device. Set JAX_PLATFORMS to cpu, cuda or tpu.")
    return PLATFORMS[device.platform]


def local_platform() -> Platform:
    return platform_of(jax.local_devices()[0])


def cpu_multiplies_bfloat16() -> bool:
    """Whether this processor has instructions for it. Without them, float32 is faster."""
    description = Path("/proc/cpuinfo")
    return description.exists() and "bf16" in description.read_text()
