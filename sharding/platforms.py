"""Performance settings of the training step for CPUs, GPUs and TPUs. None changes a result beyond rounding."""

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
SHARDED_AUTOTUNING = "xla_gpu_shard_autotuning"
"""Several GPU processes turn this off. With it, each waits a day for the others' share of the autotuning, which one
that finds the program in its cache never sends. Only process 0 fills its cache, so a second start would hang."""


@dataclass(frozen=True)
class Platform:
    name: str

    rows: Literal["tight", "long", "lanes"]
    """A packed row is as long as its examples fill best (`tight`), as long as pays, or made of several lanes."""
    efficient_row: int
    """A row of at least this many tokens keeps the matrix units busy."""
    longest_row: int
    logit_chunk: int
    """The cross-entropy computes the logits of this many targets at a time."""

    casts_layers: bool
    """If true, the layers' weights are cast to the compute type once an update, and not at each use."""
    rounds_products: bool
    """If true, a matmul returns the compute type and not float32. It accumulates in float32 either way."""
    moves_bfloat16_slowly: bool
    """If true, XLA converts a whole bfloat16 array to float32 to slice it or to multiply by its transpose."""
    repacks_right_side: bool
    """If true, a matmul first copies its right operand into another layout, which dominates with few rows."""
    scatters_slowly: bool
    """If true, adding to scattered rows takes much longer than gathering them."""
    unrolled_layers: int
    """The loop over layers is unrolled up to this depth. Deeper models use a scan."""
    sparse_embedding: bool
    """If true, the embedding's gradient is scatter-added to the rows of the batch's tokens alone."""
    online_softmax: bool
    """If true, one pass over the logits gives both their maximum and their sum of exponentials."""

    kernel: str
    """The vendor's attention kernel, or else the plain XLA form."""
    attention_block: int
    """`blockwise` attention uses blocks of up to this many tokens."""

    delta_chunk: int
    """The delta rule takes this many tokens at a time. More take more arithmetic, but fewer steps and states."""
    expert_block: int
    """An expert's tokens go in blocks of this size, the smallest that pays for reading its weights."""
    expert_turn: int
    """An iteration of the loop over the experts' blocks takes up to this many tokens, and at least one block."""

    most_slots: int
    """By default a device decodes up to this many answers at once, since more would be no faster."""
    answer_block: int
    answers_kept: float
    """As the last answers finish, the sampler's batch shrinks to this share of its size, in whole `answer_block`s."""
    page_tokens: int
    pages_per_row: int
    """An iteration of paged attention in plain XLA reads this many pages for each row of the batch."""

    patch_scores: int = 2**26
    """A vision tower's plain attention holds this many scores at a time."""
    options: Options = ()
    """XLA compiles every program with these options."""
    deterministic_options: Options = ()
    """`trainer.deterministic=true` adds these, where the step would otherwise not repeat to the bit."""
    few_rows_options: Options = ()
    """Programs whose matmuls have few rows add these."""
    sampling_options: Options = ()
    """The sampler's programs add these too."""
    copies_updated_slices: bool = False
    """If true, XLA copies a slice of an array before it overwrites it with a function of it. A scatter does not."""
    widest_fused_head: int = 256
    """Layers with wider heads cannot use the fused attention kernel."""
    multiplies_bfloat16: bool = True
    """If false, XLA widens bfloat16 for each product, so float32 is both faster and more exact."""
    multiplies_float8: bool = False
    """If true, the matrix units take float8 operands."""
    is_hopper: bool = False
    """If true, the card runs Mosaic GPU kernels that are written for Hopper's matrix instructions."""
    expert_kernel: str = "loop"
    """The experts are computed by this kernel. A run sets another only after checking it on its devices."""
    paged_kernel: str = "xla"
    """The sampler attends to its pages by this kernel, which is set in the same way."""
    is_batch_invariant: bool = False
    """A decoding row must round the same way whatever the other rows are, and wherever its pages lie."""
    is_simulated: bool = False
    """If true, the devices belong to another platform, so fused kernels run in their portable form."""

    @property
    def best_dtype(self) -> Any:
        """`model.compute_dtype=auto` means this type."""
        is_fast = cpu_multiplies_bfloat16() if self.name == "cpu" else self.multiplies_bfloat16
        return jnp.dtype(jnp.bfloat16 if is_fast else jnp.float32)

    @property
    def runs_on_a_cpu(self) -> bool:
        return self.name == "cpu" or self.is_simulated

    def on(self, device: Any) -> "Platform":
        """Return these settings for running on `device`, with that device's own limits and compiler options."""
        if device.platform == self.name:
            # Only NVIDIA's cards have a number here.
            number = re.match(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
            return self.for_capability((int(number[1]), int(number[2]))) if number else self
        own = platform_of(device)
        return dataclasses.replace(
            self,
            options=own.options,
            deterministic_options=own.deterministic_options,
            few_rows_options=own.few_rows_options,
            sampling_options=own.sampling_options,
            is_simulated=True,
        )

    def for_capability(self, capability: tuple[int, int]) -> "Platform":
        """Adapt the GPU's settings to the cards of one CUDA compute capability."""
        if capability < (8, 0):  # Both bfloat16 and cuDNN's attention begin with Ampere.
            # These cards are small and slow. A scan widens one frozen layer at a time, and its copies cost little.
            return dataclasses.replace(
                self, multiplies_bfloat16=False, kernel="blockwise", unrolled_layers=0, logit_chunk=512
            )
        # cuDNN's backward pass takes wide heads only on Hopper and on Blackwell's data-centre cards, and not on the
        # RTX 50 series (12.0), though JAX's own check lets those through.
        return dataclasses.replace(
            self,
            widest_fused_head=256 if capability[0] in (9, 10) else 128,
            multiplies_float8=capability >= (8, 9),
            is_hopper=capability[0] == 9,
        )

    def for_experts(self, share: float) -> "Platform":
        """Adapt the settings to a mixture of experts in which one expert gets `share` of a row's tokens.

        Rows get longer, and an expert's matmuls still have few tokens.
        """
        row = min(max(self.efficient_row, round(self.efficient_row / share / 2)), _LONGEST_ROW_FOR_EXPERTS)
        options = self.options + self.few_rows_options
        return dataclasses.replace(self, efficient_row=row, longest_row=max(row, self.longest_row), options=options)

    def compiler_options(self, deterministic: bool = False, sampling: bool = False) -> dict[str, Any]:
        """Return XLA's options, except those that the user has set in `XLA_FLAGS`, which they would override."""
        given, needed = xla_flags(), dict(self.deterministic_options if deterministic else ())
        for name, value in needed.items():
            if (given.get(name, "true").lower() in ("", "true", "1")) != value:
                raise UserError(f"XLA_FLAGS sets --{name} against trainer.deterministic=true. Remove one of the two.")
        options = self.options + (self.few_rows_options + self.sampling_options if sampling else ())
        if self.name == "gpu" and jax.process_count() > 1:
            options += ((SHARDED_AUTOTUNING, False),)
        return {name: value for name, value in options if name not in given} | needed

    def is_slow_to_move(self, array: jax.Array) -> bool:
        return self.moves_bfloat16_slowly and array.dtype == jnp.bfloat16

    def as_bits(self, array: jax.Array) -> jax.Array:
        """Bitcast the array to a type that is quick to store and slice. `.view(dtype)` undoes it."""
        return array.view(jnp.uint16) if self.is_slow_to_move(array) else array

    def transposed(self, array: jax.Array) -> jax.Array:
        """Return `array.mT` in a form that is fast as the left operand of a matmul."""
        if not self.is_slow_to_move(array):
            return array.mT
        # The barrier keeps the compiler from folding the transposition back into the matmul.
        flat = jax.lax.optimization_barrier(self.as_bits(array).mT.reshape(-1))
        return flat.view(array.dtype).reshape(array.mT.shape)


CPU = Platform(
    name="cpu",
    rows="tight",
    efficient_row=1024,
    longest_row=1024,
    logit_chunk=256,
    casts_layers=False,  # The scan copies each layer out of its stack anyway, and casts on the way.
    rounds_products=False,  # Only a float32 result takes the fast bfloat16 path.
    moves_bfloat16_slowly=jax.__version_info__ < (0, 12),
    repacks_right_side=True,
    scatters_slowly=False,
    unrolled_layers=0,
    sparse_embedding=False,
    online_softmax=False,
    kernel="blockwise",
    attention_block=64,  # A block stays in one core's cache.
    patch_scores=2**20,
    delta_chunk=64,
    expert_block=32,
    expert_turn=1,
    most_slots=128,
    answer_block=8,
    answers_kept=0.75,  # A matmul's time grows with the batch, so shrink it early.
    page_tokens=32,
    pages_per_row=1,
    options=(
        # By default reductions go to the same library as matrix products, where a norm's gradient takes milliseconds.
        ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),
        ("xla_cpu_prefer_vector_width", 512),
    ),
)
GPU = Platform(
    name="gpu",
    rows="lanes",  # cuDNN computes the whole lower triangle of what it is given, across examples too.
    efficient_row=2048,
    longest_row=65536,
    logit_chunk=2048,
    casts_layers=True,
    rounds_products=True,  # Otherwise cuBLAS writes float32, and another kernel rounds it.
    moves_bfloat16_slowly=False,
    repacks_right_side=False,
    scatters_slowly=True,
    unrolled_layers=128,  # A scan copies its residuals in and out of stacks, and cannot prefetch weights.
    sparse_embedding=True,
    online_softmax=True,
    kernel="cudnn",
    attention_block=2048,
    delta_chunk=128,
    expert_block=128,
    expert_turn=8192,  # Each iteration waits for the host, which reads the loop's condition.
    most_slots=1024,
    answer_block=16,  # With fewer, reading the weights is all that takes time.
    answers_kept=0.5,
    page_tokens=64,
    pages_per_row=4,
    options=(
        # A layer's weights are gathered in one collective, and its gradients reduced in one. Both overlap with the
        # neighbouring layer's matmuls. By default the scheduler overlaps only one small collective at a time.
        ("xla_gpu_enable_latency_hiding_scheduler", True),
        ("xla_gpu_experimental_collective_start_as_early_as_possible", True),
        ("xla_gpu_experimental_parallel_collective_overlap_limit", 4),
        ("xla_gpu_all_gather_combine_threshold_bytes", 2**31 - 1),
        ("xla_gpu_reduce_scatter_combine_threshold_bytes", 2**31 - 1),
        ("xla_gpu_enable_triton_gemm", False),  # Matmuls go to cuBLAS, which is what `horizonlm plan` counts.
        ("xla_disable_hlo_passes", "copy_fusion"),  # It would allocate all layers' zeroed loop carries at once.
    ),
    copies_updated_slices=True,
    deterministic_options=(("xla_gpu_deterministic_ops", True),),
    # To merge the matmuls of one input, XLA would concatenate their weights anew for every token.
    few_rows_options=(("xla_gpu_dot_merger_threshold_mb", 0),),
    # XLA counts the pool twice, and would compute small values again and again to save memory that is not short.
    sampling_options=(("xla_disable_hlo_passes", "copy_fusion,rematerialization"),),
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
    scatters_slowly=True,
    unrolled_layers=0,
    sparse_embedding=False,
    online_softmax=False,
    kernel="splash",
    attention_block=1024,
    delta_chunk=128,
    expert_block=128,
    expert_turn=1024,
    most_slots=1024,
    answer_block=16,
    answers_kept=0.5,
    page_tokens=128,
    pages_per_row=2,
)
PLATFORMS = {platform.name: platform for platform in (CPU, GPU, TPU)}


def xla_flags() -> dict[str, str]:
    return dict(re.findall(r"--(\w+)(?:=(\S*))?", os.environ.get("XLA_FLAGS", "")))


def platform_of(device: Any) -> Platform:
    if device.platform not in PLATFORMS:
        raise UserError(f"HorizonLM has no step for a {device.platform} device. Set JAX_PLATFORMS to cpu, cuda or tpu.")
    return PLATFORMS[device.platform].on(device)


def local_platform() -> Platform:
    return platform_of(jax.local_devices()[0])


def cpu_multiplies_bfloat16() -> bool:
    """Tell whether this processor has bfloat16 instructions. Without them, float32 is faster."""
    description = Path("/proc/cpuinfo")
    return description.exists() and "bf16" in description.read_text()
