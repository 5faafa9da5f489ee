"""A run's lineage: which models it started from, and what it inherited from them.

An *origin* is a stored model that a run loaded at its start: its `initialization`, or a frozen companion such as a
reference model. Checkpoints record each under `origins`, so that later commands reopen the very same weights.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import numpy as np

from horizonlm_base import hub
from horizonlm_base.errors import UserError, log
from horizonlm_base.location import locate
from configs.keys import flatten
from configs.schema import LoraConfig
from configs.schema.model import Projection
from horizonlm_store.checkpoints.checkpoint import COMMIT
from horizonlm_store.guard import Input, inputs_of_config
from horizonlm_store.run_folder import EXPORT
from horizonlm_store.stored_model import NO_ADAPTER, HfExtras, StoredModel, open_model
from horizonlm_store.stored_tower import StoredTower
from models.architecture import Architecture
from models.hf.peft import MERGE_IN_PEFT, PEFT_CONFIG
from models.parameters import Adapter
from models.weight_views import QuantizedWeights

INITIALIZATION = "initialization"
BEGAN_WITH_ADAPTER = "began_with_an_adapter"
"""This metadata key is true in a run that continued training a PEFT adapter."""
BASE, _EXTRAS, _TOWERS = "base", "surroundings", "towers"
"""An origin's record names a PEFT adapter's base under `BASE`, and the kind of its `HfExtras` under `_EXTRAS`."""
_VALUES_HASHED = 64


def describe_origin(model: StoredModel, name: str | None) -> dict[str, Any]:
    """Make the entry of `origins` for a model that the config calls `name`."""
    step = model.checkpoint.step if model.checkpoint else None
    record = {"name": name, "step": step, "commit": model.commit, "sample": _hash_of_weights(model)}
    if kind := _kind_of_extras(model):
        record[_EXTRAS] = kind
    return record | ({BASE: model.base.label} if model.base else {})


def recorded_model_name(metadata: dict[str, Any], key: str) -> str | None:
    """Look up the model that a run named under a config key. A companion without a key is found by its own name."""
    return flatten(metadata["config"]).get(key, metadata["origins"].get(key, {}).get("name"))


def open_origin(metadata: dict[str, Any], key: str = INITIALIZATION, check_weights: bool = True) -> StoredModel:
    """Reopen the model that `key` named when the run of `metadata` began. Raise if it is gone or has changed."""
    config, record = metadata["config"], metadata["origins"].get(key)
    if not (reference := record["name"] if record else recorded_model_name(metadata, key)):
        raise UserError("The run was trained from scratch.")
    step, revision, base = None, None, None
    if key == INITIALIZATION:
        step, base = config.get("initialization_step"), config.get("initialization_base")
        revision = metadata["fingerprints"].get(COMMIT) or config.get("initialization_revision")
    if record:
        step, revision = record["step"], record["commit"] or revision
        base = base if BASE in record else NO_ADAPTER
    try:
        model = open_model(reference, step, revision, base)
    except UserError as error:
        raise UserError(f"What the run began with as its {key} is gone: {error}") from error
    if record and check_weights and _hash_of_weights(model) != record["sample"]:
        raise UserError(f"What the run began with as its {key} is gone: {model.label} now holds other weights.")
    if not record and step is None and model.checkpoint and model.label != reference:
        log.warning(f"The run does not say which step of {reference} it took, so this is the newest, {model.label}.")
    return model


def open_companion(metadata: dict[str, Any], name: str, key: str) -> StoredModel:
    """Reopen a run's companion model. A run with `load_state` inherited it from the run whose state it loaded."""
    if recorded_model_name(metadata, key):
        return open_origin(metadata, key)
    model = open_origin(metadata)
    if _loaded_state(metadata) and model.checkpoint and name in model.checkpoint.metadata["checkpoint_items"]:
        parent = model.checkpoint.metadata
        return model if recorded_model_name(parent, key) else open_companion(parent, name, key)
    return model


def _loaded_state(metadata: dict[str, Any]) -> bool:
    return metadata["config"]["trainer"]["checkpoint"]["load_state"]


def _hash_of_weights(model: StoredModel) -> str:
    """Hash a few values of each parameter, from its first and its last layer."""
    arrays = model.checkpoint.arrays("params") if model.checkpoint else model.unmerged_weights()
    stacks, digest = model.unmerged_architecture.stacks, hashlib.sha256()
    for path, array in sorted(arrays.types.items()):
        corner = (*[slice(1)] * (array.ndim - 1), slice(min(_VALUES_HASHED, array.shape[-1])))
        for layer in (0, array.shape[0] - 1) if path in stacks else [None]:
            index = corner if layer is None else (slice(layer, layer + 1), *corner[1:])
            digest.update(np.asarray(arrays.read(path, index), np.float32).tobytes())
    return digest.hexdigest()[:16]


def find_extras(model: StoredModel) -> HfExtras | None:
    """Find the extras that an export puts back. Checkpoints lack some, so this follows the origins to a folder."""
    if model.architecture.has_reward_head:  # A reward model is exported as a text model.
        return None
    model, tower = model.base or model, None
    while model.checkpoint and (kind := _recorded_extras(model.checkpoint.metadata)):
        tower = tower or model.tower()
        try:
            origin = open_origin(model.checkpoint.metadata)
        except UserError as error:
            if kind == _TOWERS:
                raise UserError(
                    f"The export needs the model's towers, which checkpoints do not hold whole. {error} Restore "
                    "that, or pass --text-only for the text model alone."
                ) from error
            log.info(f"The initial model is gone, so the export lacks its {kind}. It computes the same.")
            return None
        model = origin.base or origin
    return (extras := model.extras()) and extras._replace(tower=tower)


def find_tower(model: StoredModel, check_weights: bool = True) -> StoredTower | None:
    """Find a model's vision tower. A run on text does not save it, so this follows the origins."""
    while (tower := model.tower()) is None and (checkpoint := (model.base or model).checkpoint):
        if not began_with_towers(checkpoint.metadata):
            break
        model = open_origin(checkpoint.metadata, check_weights=check_weights)
    return tower


def has_towers(model: StoredModel) -> bool:
    """Tell whether a model is a vision-language model, or descends from one."""
    return _kind_of_extras(model) == _TOWERS


def began_with_towers(metadata: dict[str, Any]) -> bool:
    """Tell whether a run descends from a vision-language model."""
    return _recorded_extras(metadata) == _TOWERS


def _recorded_extras(metadata: dict[str, Any]) -> str | None:
    return metadata["origins"].get(INITIALIZATION, {}).get(_EXTRAS)


def _kind_of_extras(model: StoredModel) -> str | None:
    if model.base:
        return _kind_of_extras(model.base)
    if model.checkpoint:
        return _recorded_extras(model.checkpoint.metadata)
    if (extras := model.extras()) is None:
        return None
    return _TOWERS if extras.config else "spare tensors" if extras.tensors else "fused layout"


def with_inherited_adapters(
    origin: StoredModel | None, architecture: Architecture, lora: LoraConfig | None
) -> Architecture:
    """Give a LoRA run that starts from a PEFT adapter that adapter's ranks and alphas. Raise if `lora` sets others."""
    if not (origin and origin.is_adapter and lora):
        return architecture
    if unsupported := [each.module for each in origin.adapters if each.module not in get_args(Projection)]:
        raise UserError(f"{origin.label} adapts {unsupported[0]}, which model.lora cannot train. {MERGE_IN_PEFT}")
    ranks = {each.module: each.rank for each in origin.adapters}
    alphas = {each.module: each.alpha for each in origin.adapters}
    agrees = {
        "rank": lora.rank in ranks.values(),
        "alpha": lora.alpha in alphas.values(),
        "modules": set(lora.modules) == ranks.keys(),
        "ranks": lora.ranks.items() <= ranks.items(),
        "alphas": lora.alphas.items() <= alphas.items(),
        "dora": bool(origin.unmerged_architecture.magnitudes),
    }
    for key in agrees:
        if not agrees[key] and getattr(lora, key) != getattr(LoraConfig(), key):
            raise UserError(
                f"model.lora.{key} is {getattr(lora, key)}, and the run would go on training {origin.label}, which has "
                f"{describe_adapters(origin.adapters)}. Leave the key out; 'model.lora={{}}' turns LoRA on. For new "
                "adapters, start from the merge that `horizonlm export` writes."
            )
    also_trained = origin.unmerged_architecture.also_trained
    return dataclasses.replace(architecture, adapters=origin.adapters, also_trained=also_trained)


def lora_config_keys(adapters: Sequence[Adapter]) -> dict[str, Any]:
    """Work out the values of `model.lora` that describe `adapters`."""
    rank, alpha = adapters[0].rank, adapters[0].alpha
    return {
        "rank": rank,
        "alpha": alpha,
        "modules": [each.module for each in adapters],
        "ranks": {each.module: each.rank for each in adapters if each.rank != rank},
        "alphas": {each.module: each.alpha for each in adapters if each.alpha != alpha},
    }


def describe_adapters(adapters: Sequence[Adapter]) -> str:
    groups: dict[tuple[int, float], list[str]] = {}
    for each in adapters:
        groups.setdefault((each.rank, each.alpha), []).append(each.module)
    sizes = "; ".join(f"rank {r} and alpha {alpha:g} on {', '.join(names)}" for (r, alpha), names in groups.items())
    return "DoRA of " * any(each.dora for each in adapters) + sizes


def inherited_adapters(metadata: dict[str, Any]) -> bool:
    """Tell whether a run continued its initialization's adapters. If not, any such were merged into its base."""
    return metadata.get(BEGAN_WITH_ADAPTER, False) or _loaded_state(metadata)


def quantized_as_in_run(origin: StoredModel, metadata: dict[str, Any]) -> StoredModel:
    """Quantise a run's initial model as the run did, or return it unchanged if the run had no `model.quantize`."""
    if not (quantization := metadata["config"].get("model", {}).get("quantize")):
        return origin
    adapters, read = (
        (origin.adapters, origin.unmerged_weights) if inherited_adapters(metadata) else ((), origin.weights)
    )
    quantized = dataclasses.replace(origin.architecture, adapters=adapters, quantization=quantization)
    weights = functools.cache(lambda: QuantizedWeights(read(), quantized))
    return origin.with_unmerged(quantized, weights, metadata["compute_dtype"])


def inputs_of_model(model: StoredModel, seen: frozenset[str] = frozenset()) -> Iterator[Input]:
    """Yield what the guard must protect: a model's files, its base, and the inputs of every run in its lineage."""
    if model.label in seen:
        return
    seen |= {model.label}
    if model.base:
        yield from inputs_of_model(model.base, seen)
    if not model.checkpoint:
        yield model.label
        yield from model.settings_folders()
        if "://" in model.label and not {"config.json", PEFT_CONFIG} & set(locate(model.label).children()):
            yield locate(model.label) / EXPORT  # The name of a run without checkpoints stands for its export.
        return
    yield model.checkpoint.location
    config = model.checkpoint.metadata["config"]
    for name in inputs_of_config(config):
        yield from _candidate_paths(name, model)
    for origin in _candidate_paths(config.get(INITIALIZATION) or "", model):
        if origin and not hub.is_hub_id(origin):
            with contextlib.suppress(UserError):  # A model that is gone needs no protection.
                yield from inputs_of_model(open_model(origin, base=config.get("initialization_base")), seen)


def _candidate_paths(name: str, model: StoredModel) -> list[str]:
    """List what a relative path in a run's config may mean, by trying each folder above the run as its working one."""
    saved = model.checkpoint and model.checkpoint.location.path
    if not (name and saved) or os.path.exists(name):
        return [name]
    return [name, *filter(os.path.exists, (os.path.join(folder, name) for folder in saved.parents[2:]))]
