"""The keys that say which parameters are trained, by which optimizer, and on which learning-rate schedule."""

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
    """A parameter group, with its optimizer and schedule. Any further key is an argument of the optimizer."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(default="optax.adamw", alias="_target_")
    """Use this Optax optimizer. Further keys of the group are its arguments, and `null` leaves one at its default."""
    pattern: Regex | None = None
    """The group has the parameters that match this regex. The group without one takes the rest."""
    no_weight_decay: Regex | None = None
    """Weight decay skips the parameters that match this regex. `/(bias|scale)$` matches biases and norms."""
    lr: NonNegativeFloat
    """The learning rate at the end of the warm-up."""
    schedule: Literal["wsd", "cosine", "linear", "constant"] = "wsd"
    """The rate follows this after the warm-up. `wsd` (warmup-stable-decay) holds it, and then decays by a cosine."""
    warmup_steps: Length = 0
    """The rate goes linearly from `initial_lr` to `lr` in this many updates. A fraction is a share of the run."""
    initial_lr: NonNegativeFloat | None = None
    """The warm-up starts at this rate, by default `lr / (warmup_steps + 1)`."""
    stable_steps: NonNegativeInt | None = None
    """`wsd` stays at `lr` for this many updates, by default all that the other phases leave."""
    decay_steps: Length | None = None
    """The rate goes to its final value in this many updates. A fraction is a share of the run. The default is the rest
    of the run, but 0 for a `wsd` that has no `stable_steps` or ends above 0."""
    floor_steps: NonNegativeInt = 0
    """The run ends with this many updates at the final rate."""
    min_lr_ratio: float = Field(default=0.0, ge=0, le=1)
    """The final rate is `lr` times this."""
    final_lr: NonNegativeFloat | None = None
    """Give the final rate itself, in place of `min_lr_ratio`. If it is above `lr`, the rate rises."""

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
    """Freeze the layers' parameters whose paths match this regex."""
    layers: list[int] = Field(min_length=1)
    """Freeze them only in these layers. Negative indices count from the end."""


class TrainedLayers(Section):
    which: Literal["first", "last", "interleaved"]
    """Train these layers. `interleaved` cuts the model into `count` equal blocks, and takes the last layer of each."""
    count: PositiveInt
    """Train this many layers."""
