"""The forecast of what a config needs on a cluster, as the data that `--json` prints."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from horizonlm_base.errors import UserError, log
from collators.packing import Demand
from configs.loading import load_config, shipped_recipes
from configs.registry import objective_class
from configs.schema import RunConfig
from horizonlm_store.lineage import find_tower, with_inherited_adapters
from horizonlm_store.stored_model import StoredModel, open_model
from models.architecture import Architecture, missing_shape_keys, resolve_architecture
from models.parameters import LORA_B, sibling_path
from models.quantization import KERNEL
from models.vision.tower import is_of_vision
from sharding.chips import Cluster, published_flops
from sharding.memory import USABLE_SHARE
from sharding.mesh import SEQUENCE, abstract_mesh, count_rows, make_mesh
from sharding.platforms import GPU, TPU
from sharding.rules import axes_of, matching_rule
from tools.planning.compile_only import compile_only_gpus, compile_only_tpus, gpu_compiler_problem, untuned
from tools.planning.costs import UpdateWork, attention_by_layer, estimate_memory, sampling_work, traffic_of
from tools.planning.images import ImageWork
from tools.planning.timing import Roofline
from trainers.step.engine_sizing import fit_engine
from trainers.step.kernel_choice import KernelChoice
from trainers.step.layout import shard_bytes
from trainers.step.planning import (
    DoesNotFit,
    PlanRequest,
    fit_into_memory,
    gigabytes,
    memory_by_part,
    plans_for,
    remedies,
    with_kernels,
)
from trainers.step.policy import Answering
from trainers.step.predictions import Companion
from trainers.step.programs import Plan, Programs
from trainers.step.state import StateLayout
from trainers.step.utilization import Work, necessary_flops

_USUAL_IMAGE_TOKENS = 300


def architecture_of(
    config: RunConfig, opener: Callable[..., StoredModel] = open_model, with_images: bool = False
) -> Architecture:
    """Return the architecture of a config's model, or the shape in its recipe if the model cannot be opened."""
    if config.initialization is None:
        return resolve_architecture(config.model)
    try:
        origin = opener(*config.origin)
    except UserError:
        model = config.model
        if missing_shape_keys(model) and config.provenance.recipe in shipped_recipes():
            # Another `initialization` clears the recipe's shape, which is still the best guess at it.
            model = load_config([f"name={config.provenance.recipe}"], {"": "unused"}).model
            model = model.model_copy(update={key: value for key, value in config.model if value is not None})
        if missing_shape_keys(model):
            raise
        log.warning(
            f"Cannot open {config.initialization}, so the shape is the config's, by default with a separate head."
        )
        return resolve_architecture(model)
    shape = with_inherited_adapters(origin, resolve_architecture(config.model, origin.architecture), config.model.lora)
    return _with_tower(shape, origin) if with_images or config.asks_for_images else shape


def _with_tower(shape: Architecture, model: StoredModel) -> Architecture:
    if (tower := find_tower(model)) is None:
        raise UserError(f"{model.label} has no vision tower. Leave out the keys and flags for images.")
    return dataclasses.replace(shape, tower=tower.spec)


def companions_of(config: RunConfig, opener: Callable[..., StoredModel] = open_model) -> dict[str, Companion]:
    """Return the objective's companion models, such as a reference or a teacher, with their architectures."""
    return {
        name: dataclasses.replace(each, architecture=opener(each.model).architecture) if each.model else each
        for name, each in objective_class(config.trainer.target)(config).companions().items()
    }


def forecast(
    config: RunConfig,
    architecture: Architecture,
    cluster: Cluster,
    example_tokens: int | None,
    program_file: Path | None = None,
    image_tokens: int | None = None,
) -> dict[str, Any]:
    """Work out a run's memory, micro-batch, communication and step time on a cluster.

    The optimised HLO of the program that runs for each micro-batch is written to `program_file`.
    """
    if (keys := config.data.collator).is_length_open and example_tokens:  # The data is not read here.
        longest = min(architecture.context_length, example_tokens * 3 // 2)
        config = config.with_collator(keys.within(max(keys.length_limit, longest, example_tokens)))
    if (keys := config.data.collator).is_length_open and (most := config.trainer.micro_batch_tokens) != "auto":
        episodes = [keys.examples_in_a_row] * (keys.examples_in_a_row > 1)
        config = config.with_collator(keys.sized((most, *episodes)))
    companions = companions_of(config)
    for name, each in companions.items():
        if each.architecture:  # A run on images needs the same kind of tower in each.
            companions[name] = dataclasses.replace(
                each, architecture=dataclasses.replace(each.architecture, tower=architecture.tower)
            )
    with contextlib.ExitStack() as stack:
        if (spec := cluster.chip.spec) is None:
            mesh, platform = make_mesh(config.mesh, compile_only_tpus(cluster)), TPU
        elif gpu_compiler_problem(spec):
            mesh, platform = abstract_mesh(config.mesh, cluster.chips), GPU.for_capability(spec.capability)
        else:
            mesh = make_mesh(config.mesh, stack.enter_context(compile_only_gpus(cluster)))
            platform = untuned(GPU.for_capability(spec.capability))
        layout = StateLayout.from_config(config, architecture, mesh, companions, platform)
        # The weights are not read either, and nearly all models are published in 16 bits.
        stored = dict.fromkeys(layout.params, jnp.bfloat16) if config.initialization else {}
        reserved = objective_class(config.trainer.target)(config).reserved_bytes(mesh)
        layout = dataclasses.replace(layout, stored_dtypes=stored, reserved=reserved)
        return _forecast(config, layout, cluster, example_tokens, program_file, image_tokens)


def _forecast(
    config: RunConfig,
    layout: StateLayout,
    cluster: Cluster,
    example_tokens: int | None,
    program_file: Path | None,
    image_tokens: int | None,
) -> dict[str, Any]:
    is_compiled, objective = isinstance(layout.mesh, Mesh), objective_class(config.trainer.target)(config)
    longest, answering = config.data.collator.longest_example, objective.answering()
    length = min(example_tokens or longest, longest)
    demand, request = _demand(config, length, answering), PlanRequest.of(config)
    plans, choice = plans_for(request, layout, demand), KernelChoice(layout, demand, request.kernels, has_devices=False)
    budget = int(USABLE_SHARE * cluster.chip.memory)

    def with_setting(plan: Plan) -> dict[str, Any]:
        kernels = choice.for_plan(plan)
        return {
            "hardware": cluster.name,
            "chips": cluster.chips,
            "method": "compiled" if is_compiled else "arithmetic estimate",
            "mesh": dict(layout.mesh.shape),
            "compute_dtype": layout.compute_dtype.name,
            "precision": layout.precision,
            "attention": kernels.attention,
            "experts": kernels.experts if layout.architecture.experts else None,
            "kernel_summary": kernels.describe(layout),
            "available_bytes_per_chip": budget,
            "parameters": _parameters(config, layout),
        }

    result: dict[str, Any] = {}
    programs = engine = None
    try:
        if is_compiled:
            make = functools.partial(Programs, layout, objective.row_sums, target_extras=objective.target_extras)
            programs = fit_into_memory(layout, plans, with_kernels(choice, make), budget)
            plan, memory = programs.plan, memory_by_part(programs)
            if program_file:
                program_file.write_text(programs.accumulate.as_text())
        else:
            for plan in plans:
                if sum((memory := estimate_memory(layout, plan, choice.for_plan(plan).attention)).values()) <= budget:
                    break
            else:
                result["reason"] = f"It does not fit in {gigabytes(budget)}. {remedies(layout, plan)}"
        backend = choice.for_plan(plan).attention
        if answering:
            kernels = choice.for_sampling(plan)
            engine = fit_engine(layout, [0], answering, budget, kernels, compiles=is_compiled, is_for_rollouts=True)
            memory["sampling beyond those"] = max(0, engine.size - memory["activations"])
            result["sampling"] = {"summary": engine.describe(), "bytes_per_chip": engine.size, "work_per_step": None}
    except DoesNotFit as error:
        return with_setting(plans[-1]) | _memory(error.needed, fits=False) | {"reason": str(error)}

    tokens, attention = int(demand.tokens), attention_by_layer(layout, backend, demand, plan)
    micro_batches = math.ceil(tokens / count_rows(layout.mesh) / plan.row_tokens)
    traffic = traffic_of(programs, micro_batches) if programs else None
    needed, computed = (sum(getattr(each, name) for each in attention) for name in ("needed_pairs", "computed_pairs"))
    pairs = round(needed / max(1, len(attention)) * tokens / plan.row_tokens)
    flops = necessary_flops(Work(tokens, tokens, pairs, tokens), layout)
    if layout.architecture.tower:
        images = ImageWork.of(
            layout, image_tokens or min(_USUAL_IMAGE_TOKENS, length), config.trainer.global_batch_size
        )
        flops, result["images"] = flops + images.flops, images.describe()
    bounds = {
        "arithmetic": flops / cluster.chips / (published_flops(cluster.chip.kind) or math.inf) / (1 + layout.is_float8),
        "traffic": sum(row["bytes"] for row in traffic or []) / cluster.chip.link_bandwidth,
    }
    result |= {
        "micro_batch": plan._asdict(),
        "micro_batch_tokens": plan.row_tokens // layout.mesh.shape[SEQUENCE],
        "logit_chunk": plan.logit_chunk,
        "attention_computed_over_needed": computed / needed if needed else None,
        "example_tokens": length,
        "tokens_per_update": tokens,
        "micro_batches_per_update": micro_batches,
        "collectives": traffic,
        "estimated_seconds": bounds,
        "estimated_step_time_lower_bound_s": max(bounds.values()),
        **dict.fromkeys(("work_per_token", "estimated_step_time_s", "estimated_step_time_parts_s")),
    }
    if programs and not cluster.topology:
        work, roofline = UpdateWork(programs, attention), Roofline(cluster.chip)
        seconds = work.seconds(roofline, micro_batches)
        exposed = sum(row["bytes"] - row["hidden_bytes"] for row in traffic or [])
        seconds["communication"] = exposed / cluster.chip.link_bandwidth
        if layout.architecture.tower:
            seconds["vision tower"] = images.seconds(roofline)
        if engine and answering:
            result["sampling"]["work_per_step"] = step = sampling_work(layout, engine.spec, answering, roofline)
            seconds["sampling"], result["sampling"]["steps"] = step.pop("seconds"), step.pop("steps")
        result["work_per_token"], result["estimated_step_time_parts_s"] = work.per_token(), seconds
        result["estimated_step_time_s"] = max(sum(seconds.values()), bounds["traffic"])
    return with_setting(plan) | _memory(memory, fits=sum(memory.values()) <= budget) | result


def _demand(config: RunConfig, length: int, answering: Answering | None) -> Demand:
    keys = config.data.collator
    examples = config.trainer.global_batch_size * keys.examples_in_a_row
    demand = Demand(_lengths_around(length, keys.longest_example), examples, [1] * keys.parts_of_an_example)
    if answering is None:
        return demand
    prompts = [min(length, answering.prompt_tokens) for length in demand.lengths]
    return answering.demand(demand._replace(lengths=prompts), keys.longest_example)


def _lengths_around(mean: int, longest: int) -> list[int]:
    """Spread lengths evenly around the mean, since equal lengths would pack far better than real ones."""
    spread = min(mean // 2, longest - mean)
    return list(range(mean - spread, mean + spread + 1))


def _memory(parts: dict[str, int], fits: bool) -> dict[str, Any]:
    return {"fits": fits, "peak_bytes_per_chip": sum(parts.values()), "bytes_per_chip": parts}


def _parameters(config: RunConfig, layout: StateLayout) -> dict[str, dict[str, Any]]:
    def describe(path: str) -> dict[str, Any]:
        followed = {"quantized": KERNEL, "magnitude": LORA_B}.get(layout.architecture.parameters[path].role)
        matched = sibling_path(path, followed) if followed else path
        array, rule = layout.params[path], matching_rule(matched, config.model.sharding)
        return {
            "shape": array.shape,
            "trained": path in layout.selection,
            "rule": "whole on each device" if is_of_vision(path) else rule.pattern if rule else "default",
            "spec": [axes_of(entry) for entry in array.sharding.spec],
            "shard_shape": array.sharding.shard_shape(array.shape),
            "shard_bytes": shard_bytes(array),
        }

    return {path: describe(path) for path in layout.params}
