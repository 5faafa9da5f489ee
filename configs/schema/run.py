"""The config's root, the keys under `mesh` and `distributed`, and the rules that span several sections."""

import inspect
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, PrivateAttr, ValidationInfo, field_validator, model_validator

from configs import registry
from configs.schema.base import HARMLESS, Harmless, NamesInput, PerObjective, Section, WithSchema
from configs.schema.data import CollatorConfig, DataConfig
from configs.schema.model import ModelConfig
from configs.schema.trainer import TrainerConfig

Step = int | Literal["best", "last"]
AxisSize = PositiveInt | Literal[-1]


class MeshConfig(Section):
    data_axis_size: AxisSize = 1
    """The size of the `data` axis, which runs across slices or nodes. On any one axis, -1 takes the other devices."""
    fsdp_axis_size: AxisSize = -1
    """The size of the `fsdp` axis, along which parameters are sharded."""
    expert_axis_size: AxisSize = 1
    """Split each layer's experts among this many devices. The tokens travel, and the experts stay."""
    sequence_axis_size: AxisSize = 1
    """Split the tokens of each packed row among this many devices."""
    tensor_axis_size: AxisSize = 1
    """Split each layer's heads and MLP among this many devices."""

    @property
    def sizes(self) -> dict[str, int]:
        return {name.removesuffix("_axis_size"): size for name, size in self}

    @model_validator(mode="after")
    def _check_one_free_axis(self) -> Self:
        if len(free := [f"mesh.{axis}_axis_size" for axis, size in self.sizes.items() if size == -1]) > 1:
            raise ValueError(f"only one axis can be -1; give {' or '.join(free)} a size")
        return self


class DistributedConfig(Section):
    initialize: Literal["auto"] | bool = "auto"
    """`auto` looks for signs of a job on several hosts, `true` has JAX ask the cluster, and `false` trains alone."""
    coordinator_address: str | None = None
    """The `host:port` of process 0. By default it comes from `JAX_COORDINATOR_ADDRESS` or the cluster."""
    num_processes: PositiveInt | None = None
    """The number of processes in the job. By default it comes from `JAX_NUM_PROCESSES` or the cluster."""
    process_id: NonNegativeInt | None = None
    """The index of this process, from 0. By default it comes from `JAX_PROCESS_ID` or the cluster."""
    startup_timeout: PositiveInt = 600
    """Wait this many seconds for all hosts to start."""
    heartbeat_timeout: int = Field(default=100, ge=2)
    """A host that is silent for this many seconds counts as dead, and the others exit."""

    @model_validator(mode="after")
    def _check_is_on(self) -> Self:
        if self.initialize is False and self != DistributedConfig.model_construct(initialize=False):
            raise ValueError("its other keys have no effect with distributed.initialize=false; leave them out")
        return self


@dataclass(frozen=True)
class Provenance:
    """Records which recipe a config came from, and which keys the user set. Comparing configs ignores it."""

    recipe: str | None = field(default=None, compare=False)
    """This is a shipped recipe's name, `file` for the user's YAML, or `None` for a complete or stored config."""
    in_file: tuple[str, ...] = field(default=(), compare=False)
    in_command: tuple[str, ...] = field(default=(), compare=False)

    @property
    def keys(self) -> tuple[str, ...]:
        """Return the keys that the user set, in a file or in the command."""
        return self.in_file + self.in_command


class RunConfig(Section):
    name: Harmless[str]
    """The run's name. If a shipped recipe has that name, it is selected."""
    notes: Harmless[str | None] = None
    """This free text is kept with the run and shown in wandb."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """This seeds the data order, sampled answers, and a model that is trained from scratch."""
    initialization: NamesInput[str | None]
    """Start from this Hub id, Hugging Face or PEFT folder, run folder or checkpoint. `null` trains from scratch."""
    initialization_revision: Harmless[str | None] = None
    """Take this branch, tag or commit of `initialization` on the Hub."""
    initialization_step: NonNegativeInt | Literal["best", "last"] | None = None
    """Take the step with this number from a run folder or a Hub repository of checkpoints. The default is `best` for a
    run with `keep_best`, and otherwise `last`."""
    initialization_base: NamesInput[str | None] = None
    """Put a PEFT adapter on this model, in place of the one that its config names. If the folder holds both an adapter
    and a whole model, `none` takes the model."""
    model: ModelConfig = ModelConfig()
    data: DataConfig
    trainer: PerObjective[TrainerConfig]
    mesh: Harmless[MeshConfig] = MeshConfig()
    distributed: Harmless[DistributedConfig] = DistributedConfig()
    _provenance: Provenance = PrivateAttr(Provenance())

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name.strip(". ") == "" or "/" in name or not name.isprintable():
            raise ValueError("the name becomes a folder, so it needs letters or digits and no slash")
        return name

    @model_validator(mode="before")
    @classmethod
    def _choose_schemas(cls, values: Any, info: ValidationInfo) -> Any:
        """Validate `trainer` and `data.collator` by the keys of the objective, or of a user's class in the context."""
        if not isinstance(values, dict) or not isinstance(trainer := values.get("trainer"), dict):
            return values
        if (target := trainer.get("_target_", registry.OBJECTIVES[0])) not in registry.OBJECTIVES:
            raise ValueError(f"trainer._target_ cannot be {target!r}: it should be {' or '.join(registry.OBJECTIVES)}")
        shipped = registry.objective_class(target)
        own = (info.context or {}).get("trainer") or shipped
        values = values | {"trainer": WithSchema(_more_specific(shipped.Keys, own.Keys), trainer)}
        if isinstance(data := values.get("data"), dict) and isinstance(collator := data.get("collator", {}), dict):
            if collator.get("_target_") not in (None, named := registry.target_of(shipped.Collator)):
                raise ValueError(f"{target} needs data.collator._target_={named}")
            schema = _more_specific(shipped.Collator.Keys, getattr(own.Collator, "Keys", Section))
            values["data"] = data | {"collator": WithSchema(schema, collator | {"_target_": named})}
        return values

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        trainer, data = self.trainer, self.data
        tokens, longest = trainer.micro_batch_tokens, data.collator.longest_example
        if tokens != "auto" and tokens < longest and not data.collator.is_length_open:
            raise ValueError(
                f"trainer.micro_batch_tokens ({tokens}) must be at least {longest}, the longest example that "
                "data.collator.max_length allows, because an example is never spread over two micro-batches"
            )
        trainer.check_run(self)
        if self.initialization is None:
            if data.collator.tokenizer_url is None:
                raise ValueError("training from scratch needs a tokenizer: set data.collator.tokenizer_url")
            _refuse_set_keys(
                "initialization",
                {
                    "initialization_step": self.initialization_step,
                    "initialization_revision": self.initialization_revision,
                    "initialization_base": self.initialization_base,
                    "trainer.checkpoint.load_state": trainer.checkpoint.load_state or None,
                    "model.lora": self.model.lora,
                    "model.extend_vocabulary": self.model.extend_vocabulary or None,
                },
            )
        if data.eval_dataset is None and not data.held_out:
            ranks_tasks = trainer.checkpoint.ranked_metric != "eval_loss"
            _refuse_set_keys(
                "data.eval_dataset.path or data.held_out",
                {
                    "trainer.eval_interval": None if trainer.tasks or trainer.sample_prompts else trainer.eval_interval,
                    "trainer.sample_held_out": trainer.sample_held_out or None,
                    "data.max_eval_rows": data.max_eval_rows,
                    "trainer.checkpoint.keep_best": None if ranks_tasks else trainer.checkpoint.keep_best,
                    "trainer.early_stopping_patience": None if ranks_tasks else trainer.early_stopping_patience,
                },
            )
        if not data.shuffle:
            _refuse_set_keys("data.shuffle=true", {"data.shuffle_window": data.shuffle_window})
        if not any(source.streaming for source in data.sources):
            _refuse_set_keys("data.dataset.streaming=true", {"data.num_rows": data.num_rows})
        return self

    @property
    def asks_for_images(self) -> bool:
        """Tell whether any key is set that has an effect only on images."""
        return (
            self.model.images is True or self.model.train_vision != "none" or bool(self.data.collator.image_processor)
        )

    @property
    def origin(self) -> tuple[str, Step | None, str | None, str | None]:
        """Return the name, step, revision and base that together identify the model to start from."""
        assert self.initialization is not None
        return self.initialization, self.initialization_step, self.initialization_revision, self.initialization_base

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    def with_provenance(self, provenance: Provenance) -> Self:
        config = self.model_copy()
        config._provenance = provenance
        return config

    def with_collator(self, collator: CollatorConfig) -> Self:
        return self.model_copy(update={"data": self.data.model_copy(update={"collator": collator})})

    def to_dict(self) -> dict[str, Any]:
        """Return the config as plain data, with the keys as users write them."""
        return self.model_dump(mode="json")

    def own_keys(self) -> dict[str, bool]:
        """Return the keys that a user's trainer class adds, each with whether it is marked `Harmless`."""
        shipped, keys = registry.objective_class(self.trainer.target), dict[str, bool]()
        sections = {"trainer": (self.trainer, shipped), "data.collator": (self.data.collator, shipped.Collator)}
        for prefix, (section, owner) in sections.items():
            outside = (cls for cls in type(section).__mro__ if not issubclass(owner.Keys, cls))
            names = {name for cls in outside for name in inspect.get_annotations(cls)}
            fields = {name: each for name, each in type(section).model_fields.items() if name in names}
            keys |= {f"{prefix}.{name}": HARMLESS in each.metadata for name, each in fields.items()}
        return keys


def _more_specific(shipped: type[Section], own: type[Section]) -> type[Section]:
    return shipped if issubclass(shipped, own) else own


def _refuse_set_keys(needed: str, values: dict[str, object]) -> None:
    for key, value in values.items():
        if value is not None:
            raise ValueError(f"{key} has no effect without {needed}; set that, or leave {key} out")
