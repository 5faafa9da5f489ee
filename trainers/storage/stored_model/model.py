"""What is known of a stored model once it is open, wherever it came from."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp

from horizonlm_base.errors import UserError, first_few, log
from configs.schema import CollatorConfig
from configs.schema.model import Quantization
from models.architecture import Adapter, Architecture
from models.hf.names import Naming
from models.hf.safetensors_header import StoredTensor
from models.lora import MergedWeights
from models.quantized_weights import WidenedWeights
from models.weights import StoredArrays
from trainers.storage.checkpoints.checkpoint import Checkpoint, newest_metadata
from trainers.storage.finished import read_finished
from trainers.storage.location import Location


class Surroundings(NamedTuple):
    """What a Hugging Face folder holds around the decoder, such as a vision tower. An export puts it back."""

    config: dict[str, Any] | None
    """The whole of a vision-language model's."""
    naming: Naming
    tensors: dict[str, StoredTensor]
    files: list[Path]


class Held(NamedTuple):
    """A model as training holds it: with adapters apart from their base, which may be quantised."""

    architecture: Architecture
    parts: Callable[[], StoredArrays]
    widened: Callable[[], StoredArrays]
    """The same with plain kernels."""


@dataclass(frozen=True)
class StoredModel:
    """Opening one reads only its config. The rest is fetched when it is asked for."""

    label: str
    architecture: Architecture
    weights: Callable[[], StoredArrays]
    tokenizer_folder: Callable[[], Path]
    settings_folders: Callable[[], list[Path]]
    """Where the model's own `generation_config.json` is, if it has one."""
    commit: str | None = None
    checkpoint: Checkpoint | None = None
    held: Held | None = None
    """Of a checkpoint or a PEFT adapter. `weights` has the adapters merged into plain kernels."""
    unread_files: tuple[str, ...] = ()
    """Those of a Hugging Face folder that hold weights, a template or code, and have no effect here."""
    surroundings: Callable[[], Surroundings | None] = lambda: None
    is_adapter: bool = False
    """A LoRA run goes on training its adapters."""
    base: "StoredModel | None" = None
    """Of a PEFT adapter."""
    note: str | None = None
    """What an export says of its base, in the log and in the model card."""
    exported_by: Location | None = None
    """The folder whose `export` it is."""

    @property
    def run_metadata(self) -> dict[str, Any] | None:
        """What the run that made it says of its data, if it is a checkpoint or still lies in that run's folder."""
        if self.checkpoint:
            return self.checkpoint.metadata
        return (newest_metadata([self.exported_by]) or read_finished(self.exported_by)) if self.exported_by else None

    @property
    def held_architecture(self) -> Architecture:
        return self.held.architecture if self.held else self.architecture

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return self.held_architecture.adapters

    @property
    def quantization(self) -> Quantization | None:
        return self.held_architecture.quantization

    @property
    def template_date(self) -> date:
        """The day that its chat template printed in training, or else the default."""
        trained = self.checkpoint.metadata["config"]["data"]["collator"] if self.checkpoint else {}
        return CollatorConfig(**{key: trained[key] for key in trained.keys() & {"template_date"}}).template_date

    def parts(self) -> StoredArrays:
        """The arrays of `held_architecture`."""
        return self.held.parts() if self.held else self.weights()

    def holding(
        self, architecture: Architecture, parts: Callable[[], StoredArrays], dtype: Any = None
    ) -> "StoredModel":
        """With these `parts` as its weights. Quantised kernels are widened to `dtype`."""

        def widened() -> StoredArrays:
            return WidenedWeights(parts(), architecture, jnp.dtype(dtype)) if architecture.quantization else parts()

        weights = functools.cache(lambda: MergedWeights(widened(), architecture.unquantized))
        return dataclasses.replace(self, weights=weights, held=Held(architecture, parts, widened))

    def compact(self) -> "StoredModel":
        """For running it as it was trained. A merge would round the adapters away, and widen a quantised base."""
        if not self.adapters and not self.quantization:
            return self
        return dataclasses.replace(self, architecture=self.held_architecture, weights=self.parts)

    def warn_of_unread_files(self) -> None:
        if self.unread_files:
            log.warning(
                f"Not read in {self.label}, nor by transformers: {first_few(self.unread_files, separator=', ')}."
            )

    def require_language_model(self, use: str) -> None:
        """`use` completes "it cannot …"."""
        if self.architecture.has_reward_head:
            raise UserError(
                f"{self.label} is a reward model, which scores a text and predicts no tokens, so it cannot {use}. "
                "Take a language model; the recipe `reward` trains and evaluates a reward model."
            )

    def natural_dtype(self) -> Any:
        """What an export is written in by default."""
        if self.checkpoint and "export_dtype" in (metadata := self.checkpoint.metadata):
            return jnp.dtype("float32" if metadata["compute_dtype"] == "float32" else metadata["export_dtype"])
        if self.base:
            return self.base.natural_dtype()
        specs, types = self.architecture.parameters, self.weights().types
        return jnp.result_type(*(array.dtype for path, array in types.items() if not specs[path].is_precise))
