"""The top of the config, and the rules that span its sections."""

import inspect
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PrivateAttr, ValidationInfo, field_validator, model_validator

from configs import registry
from configs.schema.base import HARMLESS, Chosen, Harmless, NamesInput, OfObjective, Section
from configs.schema.data import CollatorConfig, DataConfig
from configs.schema.devices import DistributedConfig, MeshConfig
from configs.schema.model import ModelConfig
from configs.schema.trainer import TrainerConfig

Step = int | Literal["best", "last"]


@dataclass(frozen=True)
class Provenance:
    """Where a config's values came from. Configs that differ only in this are equal."""

    recipe: str | None = field(default=None, compare=False)
    """The shipped recipe's name, or `file`. `None` if the config was given whole."""
    in_file: tuple[str, ...] = field(default=(), compare=False)
    in_command: tuple[str, ...] = field(default=(), compare=False)

    @property
    def keys(self) -> tuple[str, ...]:
        """Those that the user set."""
        return self.in_file + self.in_command


class RunConfig(Section):
    name: Harmless[str]
    """Names the run and, where a recipe of that name ships, selects it."""
    notes: Harmless[str | None] = None
    """Free text, kept with the run and shown in wandb."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """Seeds the data order, sampled answers and a model trained from scratch."""
    initialization: NamesInput[str | None]
    """A Hub id, a Hugging Face or PEFT folder, a run folder or a checkpoint folder; `null` trains from scratch."""
    initialization_revision: Harmless[str | None] = None
    """A branch, tag or commit of `initialization` on the Hub."""
    initialization_step: NonNegativeInt | Literal["best", "last"] | None = None
    """The step to take from a run folder or a Hub repository of checkpoints: a number or a word. By default the best
    of a run with `keep_best`, and else the last."""
    initialization_base: NamesInput[str | None] = None
    """The model that a PEFT adapter goes on, in place of the one that its config names. Of a folder with both an
    adapter and a whole model, `none` takes the model."""
    model: ModelConfig = ModelConfig()
    data: DataConfig
    trainer: OfObjective[TrainerConfig]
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
    def _choose_the_objectives_keys(cls, values: Any, info: ValidationInfo) -> Any:
        """The context's `trainer` is a class from outside the package, which may have keys of its own."""
        if not isinstance(values, dict) or not isinstance(trainer := values.get("trainer"), dict):
            return values
        if (target := trainer.get("_target_", registry.OBJECTIVES[0])) not in registry.OBJECTIVES:
            raise ValueError(f"trainer._target_ cannot be {target!r}: it should be {' or '.join(registry.OBJECTIVES)}")
        shipped = registry.objective_class(target)
        own = (info.context or {}).get("trainer") or shipped
        values = values | {"trainer": Chosen(_more_specific(shipped.Keys, own.Keys), trainer)}
        if isinstance(data := values.get("data"), dict) and isinstance(collator := data.get("collator", {}), dict):
            if collator.get("_target_") not in (None, named := registry.target_of(shipped.Collator)):
                raise ValueError(f"{target} needs data.collator._target_={named}")
            schema = _more_specific(shipped.Collator.Keys, getattr(own.Collator, "Keys", Section))
            values["data"] = data | {"collator": Chosen(schema, collator | {"_target_": named})}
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
    def origin(self) -> tuple[str, Step | None, str | None, str | None]:
        """The arguments that open `initialization`."""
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
        """Plain data with the keys as users write them."""
        return self.model_dump(mode="json")

    def own_keys(self) -> dict[str, bool]:
        """Those that a trainer from outside the package declares, and whether each is harmless."""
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
