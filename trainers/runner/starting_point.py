"""Where a run starts from (a saved state, `initialization`, or scratch), and where it will end."""

import dataclasses
import os
import secrets
import subprocess
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from horizonlm_base import ROOT
from horizonlm_base.errors import UserError, log
from horizonlm_base.location import Location
from collators.held_out import PARSING_VERSION
from collators.order import START, Position
from configs.schema import RunConfig
from configs.stored_run import public_config
from horizonlm_store.checkpoints.checkpoint import REWARD_MODEL, Checkpoint
from horizonlm_store.checkpoints.resume import (
    SCHEDULE,
    check_fresh_start,
    format_changes,
    length_changes,
    newest_intact_state,
    training_changes,
    verify_together,
)
from horizonlm_store.checkpoints.retention import is_evaluated_alike, ranking_keys
from horizonlm_store.lineage import (
    BEGAN_WITH_ADAPTER,
    INITIALIZATION,
    describe_adapters,
    describe_origin,
    lora_config_keys,
    recorded_model_name,
)
from horizonlm_store.stored_model import StoredModel, from_checkpoint
from models.architecture import Architecture, resolve_architecture
from models.weight_views import ExtendedWeights
from models.weights import CombinedArrays, StoredArrays
from sharding import hosts
from trainers.loading.inputs import Inputs
from trainers.loading.models import load_companions
from trainers.runner.checks import refuse_unlearnable_tokens
from trainers.step.optimizer import Schedule, refuse_idle_updates, resolve_schedule
from trainers.step.state import StateLayout, TrainState
from trainers.tracking.progress import Progress

_CONFIRM = "trainer.checkpoint.accept_changes=true"
_ROW_ORDER = ("the data", "data.shuffle_window", "data.dataset", "data.mixture", "data.held_out")


@dataclass(frozen=True)
class StartingPoint:
    progress: Progress
    resumed: Checkpoint | None
    """This is the saved state of this very run, if it resumes."""
    layout: StateLayout
    weights: StoredArrays | None
    optimizer: StoredArrays | None
    first_step: int
    total_steps: int | None
    schedules: dict[str, Schedule]
    description: dict[str, Any]
    """This is the part of `metadata.json` that is the same in all of the run's checkpoints."""

    def load(self, inputs: Inputs) -> TrainState:
        """Read the weights, the optimizer's state and the companions onto the devices."""
        continued = self.resumed or _checkpoint_to_continue(inputs)
        companions = load_companions(self.layout, inputs.models, self.weights, continued)
        if self.weights is None:
            return self.layout.random_state(inputs.config.seed)._replace(companions=companions)
        return self.layout.load(self.weights, self.optimizer)._replace(companions=companions)


def find_starting_point(inputs: Inputs[StateLayout], folders: list[Location]) -> StartingPoint:
    """Look for a saved state in `folders`, the run's own and its mirror, and check that the run can go on from it."""
    config, resumed = inputs.config, newest_intact_state(folders, verify_together)
    continued = resumed or _checkpoint_to_continue(inputs)
    first_step = resumed.metadata["first_step"] if resumed else continued.step if continued else 0
    first_position = _first_position(inputs, resumed, continued)
    total_steps = _total_steps(config, inputs, first_step, first_position)
    schedules = {name: resolve_schedule(name, group, total_steps) for name, group in config.trainer.groups.items()}
    dtype = inputs.layout.compute_dtype
    if resumed and config.model.compute_dtype == "auto":
        dtype = jnp.dtype(resumed.metadata["compute_dtype"])
    description = _describe(config, inputs, schedules)
    description |= {"first_step": first_step, "first_position": list(first_position[:2]), "compute_dtype": dtype.name}
    description["origins"] = _origins(inputs, description["config"], resumed.metadata if resumed else None)
    accept_changes = config.trainer.checkpoint.accept_changes

    if resumed:
        progress = _resumed_progress(resumed, description, accept_changes)
        _check_max_steps_has_an_effect(config, resumed, description, total_steps)
        description |= {key: resumed.metadata[key] for key in ("wandb_run_id", "export_dtype")}
        description["run_id"] = resumed.run_id
        if inputs.data_record.reading != PARSING_VERSION:
            log.info(
                "This run began under an earlier reading of rows. From here on they are read as CHANGELOG.md says."
            )
        _check_scores_compare(config, resumed, description, progress)
    else:
        description |= {"wandb_run_id": secrets.token_hex(4), "export_dtype": _export_dtype(inputs).name}
        description["run_id"] = check_fresh_start(folders[0], description, accept_changes) or secrets.token_hex(8)
        _check_schedules(first_step, total_steps, schedules)
        _warn_of_dropout(inputs)
        progress = Progress(step=first_step, position=first_position)
    description["run_id"] = hosts.from_leader("the run's id", lambda: description["run_id"])
    refuse_idle_updates(config, schedules, progress.step, total_steps or 0)
    weights = _first_weights(inputs, continued)
    if weights and not resumed and hosts.is_leader():
        refuse_unlearnable_tokens(inputs, weights)
    optimizer = _optimizer_arrays(continued, description["trained_layers"]) if continued else None
    dtypes = {path: array.dtype for path, array in weights.types.items()} if weights else {}
    layout = dataclasses.replace(inputs.layout, compute_dtype=dtype, stored_dtypes=dtypes)
    return StartingPoint(progress, resumed, layout, weights, optimizer, first_step, total_steps, schedules, description)


def _resumed_progress(state: Checkpoint, current: dict[str, Any], accept_changes: bool) -> Progress:
    """Return the saved progress. A change of config or data since then is refused, unless the user accepts it."""
    changes = training_changes(state.metadata, current)
    lengths, schedules = length_changes(state.metadata, current), [each for each in changes if SCHEDULE in each]
    if lengths and schedules and len(schedules) == len(changes) and not accept_changes:
        raise UserError(
            f"This run is at step {state.step}, and {' and '.join(schedules)} depends on its length, which has changed:"
            f"{format_changes(lengths)}\nTo go on with the learning rates of the new length, add {_CONFIRM}. To train "
            f"its model further with a fresh schedule, give another name and initialization={state.location}."
        )
    changes = lengths | changes if schedules else changes
    if changes and not accept_changes:
        raise UserError(
            f"{state.location} was trained differently:{format_changes(changes)}\n"
            f"Undo that, give this run another name, or go on all the same with {_CONFIRM}."
        )
    progress = Progress.from_dict(state.metadata["progress"])
    if changes:
        log.warning(f"Going on from step {progress.step} with these changes:{format_changes(changes)}")
    if any(what.startswith(_ROW_ORDER) for what in changes):
        progress.position = progress.position.without_cursor()
    if current["config"]["data"]["skip_batches"] < progress.batches_skipped:
        raise UserError(
            f"This run has skipped {progress.batches_skipped} batches, so data.skip_batches cannot be less."
        )
    return progress


def _check_max_steps_has_an_effect(
    config: RunConfig, state: Checkpoint, current: dict, total_steps: int | None
) -> None:
    """Refuse a raised `max_steps` that would add no update, since the run has been through its epochs."""
    limit = config.trainer.max_steps
    if limit and total_steps == state.step < limit and "trainer.max_steps" in length_changes(state.metadata, current):
        raise UserError(
            f"trainer.max_steps={limit} adds no update, since trainer.epochs={config.trainer.epochs} has ended the run "
            f"at step {state.step}. Raise that too, or set trainer.epochs=null."
        )


def _check_scores_compare(config: RunConfig, state: Checkpoint, current: dict[str, Any], progress: Progress) -> None:
    """Refuse or forget the saved evaluation scores if new ones could not be ranked against them."""
    keys = config.trainer.checkpoint
    if progress.scores and config.trainer.ranks_evaluations and not is_evaluated_alike(state.metadata, current):
        if not keys.accept_changes:
            raise UserError(
                "This run has ranked its steps on other held-out rows or tasks, and those scores do not compare with "
                f"new ones. Restore them, or start the ranking anew with {_CONFIRM}."
            )
        progress.scores = {}
    if keys.keep_best and not ranking_keys(state).keep_best:
        progress.scores = {}  # The weights of those steps were not kept.


def _first_weights(inputs: Inputs, continued: Checkpoint | None) -> StoredArrays | None:
    """Open the weights that training starts from, or return `None` for a run from scratch.

    A continued state, and LoRA from a PEFT adapter, keep the adapters apart from their base. Other runs merge them.
    """
    wanted, model = inputs.layout.architecture, from_checkpoint(continued) if continued else inputs.origin
    if model is None:
        return None
    if continued and model.adapters and model.adapters != wanted.adapters:
        raise UserError(
            f"{continued.location} was trained with another model.lora, so its state cannot be continued. Restore "
            "those keys, or start a run with another name from its weights alone."
        )
    if continued and model.quantization not in (None, wanted.quantization):
        raise UserError(
            f"{continued.location} holds its base only in {model.quantization}, so its state cannot be continued "
            f"without model.quantize={model.quantization}. Restore that, or start another run from its weights alone."
        )
    if not continued and model.is_adapter:
        _announce_adapter(model, wanted)
    if not wanted.has_reward_head:
        model.require_language_model("be trained as a language model")
    elif not model.architecture.has_reward_head:
        log.info(f"{model.label} is a language model, so it gets a new reward head, drawn from the seed.")
    if continued:
        resolve_architecture(inputs.config.model, model.architecture)  # This refuses another shape.
        return ExtendedWeights(inputs.models.with_tower(continued.arrays("params")), wanted, inputs.config.seed)
    stored = model.unmerged_weights() if inputs.layout.starts_adapted else model.weights()
    return ExtendedWeights(inputs.models.with_tower(stored), wanted, inputs.config.seed)


def _announce_adapter(adapter: StoredModel, wanted: Architecture) -> None:
    if not wanted.adapters:
        log.info(f"{adapter.label} is merged into its base. With 'model.lora={{}}', the run would train the adapter.")
        return
    log.info(f"The run goes on training {adapter.label}: {describe_adapters(adapter.adapters)}.")
    if whole := adapter.unmerged_architecture.also_trained:
        log.info(f"It also holds whole modules. What matches {', '.join(whole)} is trained, in every layer.")
    if (earlier := adapter.unmerged_architecture.adapter_dropout) and earlier != wanted.adapter_dropout:
        log.warning(f"It was trained with dropout {earlier:g}, and model.lora.dropout is {wanted.adapter_dropout:g}.")


def _checkpoint_to_continue(inputs: Inputs) -> Checkpoint | None:
    """Return the checkpoint of another run whose whole state this one takes over, with `load_state`."""
    if not inputs.config.trainer.checkpoint.load_state:
        return None
    checkpoint = inputs.origin and inputs.origin.checkpoint
    if not checkpoint or "optimizer" not in checkpoint.metadata["checkpoint_items"]:
        raise UserError(
            f"trainer.checkpoint.load_state=true needs an optimizer state, and {inputs.config.initialization} has "
            "none at that step. Take a checkpoint saved with save_optimizer=true, or one in resume/."
        )
    return checkpoint


def _optimizer_arrays(checkpoint: Checkpoint, trained_layers: dict[str, list[int]]) -> StoredArrays:
    """Open the optimizer's state. A stacked parameter whose trained layers have changed starts afresh."""
    arrays, before = checkpoint.arrays("optimizer"), checkpoint.metadata["trained_layers"]
    moved = [path for path in before | trained_layers if before.get(path) != trained_layers.get(path)]
    return CombinedArrays([name for name in arrays.types if not any(path in name for path in moved)], arrays)


def _first_position(inputs: Inputs, resumed: Checkpoint | None, continued: Checkpoint | None) -> Position:
    """A run that takes over another's state goes on where that stood, if it has the same rows in the same order."""
    if resumed:
        return Position(*resumed.metadata["first_position"])
    if not continued or inputs.config.data.skip_batches or not continued.metadata["progress"]:
        return START
    current = {"config": public_config(inputs.config)} | inputs.describe()
    changes = training_changes({key: continued.metadata[key] for key in ("config", "fingerprints")}, current)
    if any(what.startswith((*_ROW_ORDER, "seed", "data.shuffle")) for what in changes.keys() - {"data.held_out"}):
        log.info(f"The data or its order is not that of {continued.location}, so it starts from its beginning.")
        return START
    return Progress.from_dict(continued.metadata["progress"]).position


def _total_steps(config: RunConfig, inputs: Inputs, first_step: int, first_position: Position) -> int | None:
    order, max_steps, skipped = inputs.training.order, config.trainer.max_steps, config.data.skip_batches
    batches = order.count_batches(order.source.num_rows or config.data.num_rows, first_position)
    if batches == 0 and first_position != START:
        raise UserError(f"The loaded state has been through the data {order.epochs} time(s). Raise trainer.epochs.")
    if max_steps is not None and max_steps <= first_step:
        raise UserError(f"The loaded state is at step {first_step}, so trainer.max_steps must be more than that.")
    if batches is not None and 0 < batches <= skipped:
        raise UserError(f"data.skip_batches={skipped} leaves none of the {batches} batches. Lower it, or add epochs.")
    data_end = batches and first_step + (batches - skipped) * config.trainer.updates_per_batch
    return min((end for end in (max_steps, data_end) if end is not None), default=None)


def _describe(config: RunConfig, inputs: Inputs, schedules: dict[str, Schedule]) -> dict[str, Any]:
    architecture, adapted = inputs.layout.architecture.keys, {}
    if inputs.layout.starts_adapted and config.model.lora:
        shape = inputs.layout.architecture
        inherited = {"dora": bool(shape.magnitudes), "also_train": list(shape.also_trained)}
        architecture["lora"] = config.model.lora.model_copy(update=lora_config_keys(shape.adapters) | inherited)
        adapted[BEGAN_WITH_ADAPTER] = True
    return {
        "git_commit": _git_commit(),
        "config": public_config(config.model_copy(update={"model": config.model.model_copy(update=architecture)})),
        "trained_layers": {path: list(layers) for path, layers in inputs.layout.selection.layers.items() if layers},
        **({REWARD_MODEL: True} if inputs.layout.architecture.has_reward_head else {}),
        **adapted,
        **inputs.describe(),
        "schedules": {name: schedule._asdict() for name, schedule in schedules.items()},
    }


def _origins(inputs: Inputs, config: dict[str, Any], resumed: dict[str, Any] | None) -> dict[str, Any]:
    """Describe the models that the run started from. A resumed run keeps its record, even if they have changed."""
    origins = dict(resumed["origins"]) if resumed else {}
    if inputs.origin and not resumed:
        origins[INITIALIZATION] = describe_origin(inputs.origin, config[INITIALIZATION])
    for key, (model, name) in inputs.models.by_key().items():
        if not resumed or recorded_model_name(resumed, key) != name:
            origins[key] = describe_origin(model, name)
    return origins


def _export_dtype(inputs: Inputs) -> Any:
    """An export has the dtype that the model came in, unless the run computes in float32."""
    if inputs.layout.compute_dtype == jnp.float32:
        return jnp.dtype(jnp.float32)
    return jnp.dtype(inputs.origin.default_export_dtype() if inputs.origin else jnp.bfloat16)


def _check_schedules(first_step: int, total_steps: int | None, schedules: dict[str, Schedule]) -> None:
    for name, schedule in schedules.items() if total_steps is not None else ():
        key = f"trainer.groups.{name}"
        if total_steps == first_step + 1 and schedule.peak and not any(each(first_step) for each in schedules.values()):
            raise UserError(f"The run's only update has the rate 0. Make it longer, or set {key}.initial_lr=null.")
        if total_steps and total_steps <= schedule.warmup:
            log.warning(f"The run ends within the warm-up of {schedule.warmup} updates; see {key}.warmup_steps.")


def _warn_of_dropout(inputs: Inputs) -> None:
    has_reference = any(not each.companion.model for each in inputs.layout.companions.values())
    if inputs.layout.architecture.adapter_dropout and has_reference:
        log.warning(
            "model.lora.dropout applies to the trained model and not to its reference, so it adds noise to their "
            "difference. 0 is usual with a reference."
        )


def _git_commit() -> str | None:
    if not (ROOT / ".git").exists():
        return os.environ.get("HORIZONLM_GIT_COMMIT") or None  # A launcher ships the files without their history.
    try:
        return subprocess.check_output(
            ["git", "rev-parse", "HEAD"], cwd=ROOT, stderr=subprocess.PIPE, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):  # There is no git, or no commit yet.
        return None
