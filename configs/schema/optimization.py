"""Keys that say what is trained, and by which optimizer on which schedule."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from configs.schema.base import Regex, Section


def _refuse_ambiguous_length(value: Any) -> Any:
    if isinstance(value, float) and value == 1:
        raise ValueError("write 1 for one update, or a fraction under 1 for a share of the run")
    return value


Length = Annotated[NonNegativeInt | Annotated[float, Field(gt=0, lt=1)], BeforeValidator(_refuse_ambiguous_length)]

_KEYS_WITHOUT_EFFECT = {
    "constant": ("stable_steps", "decay_steps", "floor_steps", "min_lr_ratio", "final_lr"),
    "cosine": ("stable_steps",),
    "linear": ("stable_steps",),
    "wsd": (),
}


class GroupConfig(Section):
    """An optimizer with its schedule. Any further key is an argument of the optimizer."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(default="optax.adamw", alias="_target_")
    """An Optax optimizer. Further keys of the group are its arguments; `null` leaves one at its default."""
    pattern: Regex | None = None
    """The parameters of this group. The group without a pattern takes the rest."""
    no_weight_decay: Regex | None = None
    """The parameters that weight decay skips: `/(bias|scale)$` for biases and norms."""
    lr: NonNegativeFloat
    """The learning rate at the end of the warm-up."""
    schedule: Literal["wsd", "cosine", "linear", "constant"] = "wsd"
    """What follows the warm-up. `wsd` holds the rate and then falls by a cosine."""
    warmup_steps: Length = 0
    """Updates in which the rate goes linearly from `initial_lr` to `lr`; a fraction is a share of the run."""
    initial_lr: NonNegativeFloat | None = None
    """The rate of the warm-up's first update; by default `lr / (warmup_steps + 1)`."""
    stable_steps: NonNegativeInt | None = None
    """For `wsd`, updates at `lr`; by default what the other phases leave of the run."""
    decay_steps: Length | None = None
    """Updates in which the rate goes to its final value; a fraction is a share of the run. By default the rest of the
    run, but none for a `wsd` that has no `stable_steps` or ends above 0."""
    floor_steps: NonNegativeInt = 0
    """Updates at the final rate that end the run."""
    min_lr_ratio: float = Field(default=0.0, ge=0, le=1)
    """The final rate over `lr`."""
    final_lr: NonNegativeFloat | None = None
    """The final rate itself, in place of `min_lr_ratio`. Above `lr`, the rate rises."""

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        for key in _KEYS_WITHOUT_EFFECT[self.schedule]:
            if getattr(self, key) != (default := GroupConfig.model_fields[key].default):
                reset = "null" if default is None else 0
                raise ValueError(f"{key} has no effect in a {self.schedule} schedule; set it to {reset}")
        if self.final_lr is not None and self.min_lr_ratio:
            raise ValueError("final_lr and min_lr_ratio both set the final rate; set min_lr_ratio=0 or final_lr=null")
        fills_the_run = (
            self.decay_steps and self.stable_steps is None if self.schedule == "wsd" else not self.decay_steps
        )
        if self.floor_steps and not fills_the_run:
            raise ValueError("floor_steps has no effect where the other keys fix when the decay ends; set it to 0")
        return self


class FrozenLayers(Section):
    pattern: Regex
    """Searched for in the paths of the stacked parameters."""
    layers: list[int] = Field(min_length=1)
    """The layers in which they are frozen; negative indices count from the end."""


class TrainedLayers(Section):
    which: Literal["first", "last", "interleaved"]
    """The layers that are trained. `interleaved` takes the last of each of `count` equal runs."""
    count: PositiveInt
    """How many."""
