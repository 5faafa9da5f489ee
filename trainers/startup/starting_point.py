"""Where a run starts from (a saved state, `initialization`, or scratch), and where it will end."""

import dataclasses
import os
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from configs.errors import UserError, log
from configs.loading import public_config
from configs.schema import ArchitectureConfig, RunConfig
from models.architecture import EMBEDDING, resolve_architecture
from models.growth import GrownWeights
from models.weights import StoredArrays
from sharding import hosts
from trainers.checkpoints.checkpoint import Checkpoint
from trainers.checkpoints.resume import (
    check_fresh_start,
    load_state,
    newest_intact_state,
    resumed_progress,
    verify_together,
)
from trainers.origins import INITIALIZATION, REF_MODEL, describe_origin, reference_of
from trainers.preference.reference import load_reference
from trainers.running.progress import Progress
from trainers.startup.inputs import Inputs
from trainers.startup.learnability import warn_of_unlearnable_targets
from trainers.step.schedule import Schedule, resolve_schedule
from trainers.step.state import StateLayout, TrainState
from trainers.storage.location import Location
from trainers.stored_model import from_checkpoint


@dataclass(frozen=True)
class StartingPoint:
    progress: Progress
    resumed: Checkpoint | None
    layout: StateLayout
    weights: StoredArrays | None
    optimizer: StoredArrays | None
    total_steps: int | None
    schedules: dict[str, Schedule]
    description: dict[str, Any]
    """What every checkpoint of the run says about it."""

    def load(self, inputs: Inputs) -> TrainState:
        continued = self.resumed or _checkpoint_to_continue(inputs.config, inputs)
        reference = load_reference(self.layout, inputs.config, inputs.other_reference, self.weights, continued)
        return self._load_policy(inputs.config.seed)._replace(reference=reference)

    def _load_policy(self, seed: int) -> TrainState:
        if self.weights is None:
            return self.layout.random_state(seed)
        return load_state(self.layout, self.weights, self.optimizer)


def find_starting_point(config: RunConfig, inputs: Inputs, folders: list[Location]) -> StartingPoint:
    """`folders` are the run's own and, if there is one, its copy under `persist_root`."""
    resumed = newest_intact_state(folders, verify_together)
    continued = resumed or _checkpoint_to_continue(config, inputs)
    first_step = resumed.metadata["first_step"] if resumed else continued.step if continued else 0
    total_steps = _total_steps(config, inputs, first_step)
    schedules = {name: resolve_schedule(name, group, total_steps) for name, group in config.trainer.groups.items()}
    dtype = inputs.layout.compute_dtype
    if resumed and config.model.compute_dtype == "auto":
        dtype = jnp.dtype(resumed.metadata["compute_dtype"])
    description = _describe(config, inputs, schedules)
    description |= {"first_step": first_step, "compute_dtype": dtype.name}
    description["origins"] = _origins(inputs, description["config"], resumed.metadata if resumed else None)
    accept_changes = config.trainer.checkpoint.accept_changes

    if resumed:
        progress = resumed_progress(resumed, description, accept_changes)
        description |= {key: resumed.metadata[key] for key in ("wandb_run_id", "export_dtype")}
    else:
        check_fresh_start(folders[0], description, accept_changes)
        _warn_about_likely_mistakes(config, inputs, first_step, total_steps, schedules)
        progress = Progress(step=first_step)
        description |= {"wandb_run_id": secrets.token_hex(4), "export_dtype": _export_dtype(inputs).name}
    weights = _first_weights(inputs, continued)
    if weights and not resumed and hosts.is_leader():
        warn_of_unlearnable_targets(inputs, weights)
    optimizer = _optimizer_arrays(continued, description["trained_layers"]) if continued else None
    dtypes = {path: array.dtype for path, array in weights.types.items()} if weights else {}
    layout = dataclasses.replace(inputs.layout, compute_dtype=dtype, stored_dtypes=dtypes)
    return StartingPoint(progress, resumed, layout, weights, optimizer, total_steps, schedules, description)


def _first_weights(inputs: Inputs, continued: Checkpoint | None) -> StoredArrays | None:
    """A training that goes on keeps its adapters apart from their base. A new one starts from the two merged."""
    wanted, model = inputs.layout.architecture, from_checkpoint(continued) if continued else inputs.origin
    if model is None:
        return None
    if continued and model.adapters and model.adapters != wanted.adapters:
        raise UserError(
            f"{continued.location} was trained with another model.lora, so its state cannot be continued. Restore "
            "those keys, or start a run with another name from its weights alone."
        )
    if continued:
        resolve_architecture(inputs.config.model, model.architecture)  # refuses another shape
    return GrownWeights(continued.arrays("params") if continued else model.weights(), wanted, inputs.config.seed)


def _checkpoint_to_continue(config: RunConfig, inputs: Inputs) -> Checkpoint | None:
    if not config.trainer.checkpoint.load_state:
        return None
    checkpoint = inputs.origin and inputs.origin.checkpoint
    if not checkpoint or "optimizer" not in checkpoint.metadata.get("checkpoint_items", []):
        raise UserError(
            f"trainer.checkpoint.load_state=true needs an optimizer state, and {config.initialization} has none at "
            "that step. Take a checkpoint saved with save_optimizer=true, or one in resume/."
        )
    return checkpoint


def _optimizer_arrays(checkpoint: Checkpoint, trained_layers: dict[str, list[int]]) -> StoredArrays:
    """Without the state of stacks in which other layers were trained, though its shape may be the same."""
    arrays, before = checkpoint.arrays("optimizer"), checkpoint.metadata.get("trained_layers", {})
    moved = [path for path in before | trained_layers if before.get(path) != trained_layers.get(path)]
    arrays.types = {name: array for name, array in arrays.types.items() if not any(path in name for path in moved)}
    return arrays


def _total_steps(config: RunConfig, inputs: Inputs, first_step: int) -> int | None:
    order, max_steps, skipped = inputs.training.order, config.trainer.max_steps, config.data.skip_batches
    batches = order.count_batches(order.source.num_rows or config.data.num_rows)
    if max_steps is not None and max_steps <= first_step:
        raise UserError(f"The loaded state is at step {first_step}, so trainer.max_steps must be more than that.")
    if batches is not None and 0 < batches <= skipped:
        raise UserError(f"data.skip_batches={skipped} leaves none of the {batches} batches. Lower it, or add epochs.")
    ends = [end for end in (max_steps, batches and first_step + batches - skipped) if end is not None]
    return min(ends, default=None)


def _describe(config: RunConfig, inputs: Inputs, schedules: dict[str, Schedule]) -> dict[str, Any]:
    architecture = {key: getattr(inputs.layout.architecture, key) for key in ArchitectureConfig.model_fields}
    return {
        "git_commit": _git_commit(),
        "config": public_config(config.model_copy(update={"model": config.model.model_copy(update=architecture)})),
        "trained_layers": {path: list(layers) for path, layers in inputs.layout.selection.layers.items() if layers},
        **inputs.describe(),
        "schedules": {name: schedule._asdict() for name, schedule in schedules.items()},
    }


def _origins(inputs: Inputs, config: dict[str, Any], resumed: dict[str, Any] | None) -> dict[str, Any]:
    """A run that goes on keeps what it began with, whatever those places hold by now."""
    models = {INITIALIZATION: inputs.origin, REF_MODEL: inputs.other_reference}
    origins = dict(resumed.get("origins", {})) if resumed else {}
    for key, model in models.items():
        is_new = key == REF_MODEL and resumed and reference_of(resumed["config"], key) != reference_of(config, key)
        if model and (is_new or not resumed):
            origins[key] = describe_origin(model, reference_of(config, key))
    return origins


def _export_dtype(inputs: Inputs) -> Any:
    """The type that the model came in, unless the run computes in float32."""
    if inputs.layout.compute_dtype == jnp.float32:
        return jnp.dtype(jnp.float32)
    return jnp.dtype(inputs.origin.natural_dtype() if inputs.origin else jnp.bfloat16)


def _warn_about_likely_mistakes(
    config: RunConfig, inputs: Inputs, first_step: int, total_steps: int | None, schedules: dict[str, Schedule]
) -> None:
    for name, schedule in schedules.items():
        if total_steps is not None and total_steps <= schedule.warmup:
            log.warning(
                f"The run ends within the warm-up of {schedule.warmup} updates; see trainer.groups.{name}.warmup_steps."
            )
    if inputs.origin is None and config.trainer.frozen:
        log.warning("From scratch, what trainer.frozen matches stays random. trainer.frozen=[] trains everything.")
    is_extended = inputs.origin and inputs.layout.architecture.vocab_size > inputs.origin.architecture.vocab_size
    if is_extended and EMBEDDING not in inputs.layout.selection:
        log.warning(
            "The new tokens' rows are frozen, so they stay alike. See trainer.frozen and model.lora.also_train."
        )
    if first_step and not config.data.skip_batches:
        log.warning(f"The data starts from its beginning; data.skip_batches={first_step} goes on where that run was.")


def _git_commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return os.environ.get("HORIZONLM_GIT_COMMIT") or None  # a launcher ships the files without their history
    try:
        return subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=checkout, capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):  # no git, or no commit yet
        return None
