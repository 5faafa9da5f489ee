"""The schema of the keys under `trainer` that all objectives share. Each objective's file adds its own."""

import re
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from configs import registry
from configs.schema.base import Harmless, Regex, Section
from configs.schema.optimization import FrozenLayers, GroupConfig, TrainedLayers

if TYPE_CHECKING:
    from configs.schema import RunConfig

_LOSSES = re.compile(r"(^|[_/])(loss|nll|kl|perplexity|ppl|bits_per_byte|error|ter|wer|cer|mse|mae|brier)([_/]|$)")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _parse_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", value.strip())):
        raise ValueError("give seconds, or a number and a unit such as 90m, 11.5h or 2d")
    return float(match[1]) * _SECONDS[match[2] or "s"]


Interval = PositiveInt | Literal["epoch"]
Duration = Annotated[PositiveFloat, BeforeValidator(_parse_duration)]
OneOrMore = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class CheckpointConfig(Section):
    interval: Interval = 500
    """Save a numbered checkpoint after every so many updates, or each `epoch`. The last step is always saved."""
    save_optimizer: bool = False
    """Put the optimizer state in numbered checkpoints too."""
    load_state: bool = False
    """Take the optimizer state and the step from `initialization` as well as the weights."""
    resume_interval: Interval | None = None
    """Save a full state to `resume/` after every so many updates. By default it is `interval`."""
    max_unsaved_time: Duration | None = None
    """Also save a full state after an update if the last is older than this, such as `10m`. That is the default under
    `horizonlm kubernetes`, and under `horizonlm tpu` with `--spot`."""
    accept_changes: bool = False
    """Resume although the config, data, tokenizer or template has changed."""
    keep_last: PositiveInt | None = None
    """Keep this many of the newest numbered checkpoints. With no `keep_*` key, all are kept."""
    keep_every: PositiveInt | None = None
    """Keep the checkpoints whose step is a multiple of this."""
    keep_best: PositiveInt | None = None
    """Keep the weights of this many of the best evaluations. The run's folder then means its best step."""
    best_metric: str = Field(default="eval_loss", min_length=1)
    """Evaluations are ranked by this metric, such as `eval_tasks/gsm8k/exact_match/strict-match`."""
    best_is: Literal["auto", "lowest", "highest"] = "auto"
    """`auto` takes the lowest value of a loss, a divergence, a perplexity or an error, and otherwise the highest."""
    remove_after_export: bool = False
    """Delete all checkpoints once the final export is verified. This needs `trainer.export_final`."""
    min_free_gb: NonNegativeFloat = 0.0
    """Do not start with less free disk space than this, and stop after a save that leaves less."""
    persist_root: str | None = None
    """Copy the newest checkpoint, the newest full state and the best step to `<persist_root>/<name>`."""

    @property
    def ranked_metric(self) -> str:
        """This is `best_metric` with the prefix that an evaluation gives it."""
        return "eval_" + self.best_metric.removeprefix("eval_")

    def badness(self, value: float) -> float:
        """Return a sort key that puts the best value of `best_metric` first."""
        # The name of a task or a reward says nothing of its scores.
        metric = re.sub(r"eval_(tasks|rewards)/[^/]*/", "", self.ranked_metric)
        is_lower_better = self.best_is == "lowest" or (self.best_is == "auto" and _LOSSES.search(metric))
        return value if is_lower_better else -value


class WandbConfig(Section):
    project: str = "horizonlm"
    """Runs are logged to this wandb project."""
    enabled: bool = False
    """Log to wandb. Without a login, the run is logged offline."""


class HuggingFaceConfig(Section):
    enabled: bool = False
    """Upload numbered checkpoints to the Hub in the background."""
    private: bool = True
    """Create the repository as private."""
    repo_id: str | None = None
    """Upload to this repository. The default is `<HF_ID>/<wandb.project>_<name>`, with `HF_ID` from the environment."""
    push_final: bool = False
    """Upload the final export to the root of the repository. This needs `trainer.export_final`."""


class WeightStatsConfig(Section):
    pattern: Regex = ".*"
    """Log statistics and gradient norms of the parameters that match this. Setting any key here turns that on."""
    interval: PositiveInt = 100
    """Log the statistics after every so many updates."""


class SpectrumConfig(Section):
    enabled: bool = False
    """Analyse each numbered checkpoint's matrices into `<run_dir>/spectra`, on the CPU beside training."""
    workers: PositiveInt = 1
    """This many matrices are analysed at a time, on one core each."""


class TasksConfig(Section):
    names: OneOrMore = Field(min_length=1)
    """Each evaluation scores these tasks, groups or tags of lm-eval-harness, such as `[arc_easy,gsm8k]`."""
    include_path: OneOrMore = Field(default_factory=list)
    """These folders hold task files of your own."""
    limit: PositiveInt | None = None
    """Score only this many documents from the start of each task."""
    num_fewshot: NonNegativeInt | None = None
    """Put this many solved examples before each question. By default each task uses its own number."""
    apply_chat_template: bool = False
    """Put each question into the chat template, with the solved examples as earlier turns."""
    system: str | None = None
    """This is the system message. Without the chat template, it is put before each prompt as text."""
    context_length: PositiveInt | None = None
    """The model reads at most this many tokens at once. By default the limit is its context length."""


class TrainerConfig(Section):
    needs_reward_head: ClassVar[bool] = False
    """This is true if the objective trains a reward model, and not a language model."""

    target: Literal[registry.OBJECTIVES] = Field(default=registry.OBJECTIVES[0], alias="_target_")  # type: ignore[valid-type]
    """This trainer class sets the objective."""
    run_dir: Harmless[str] = Field(min_length=1)
    """Results go to this folder, `gs://…` or `s3://…`. By default it is `local_data/runs/<name>`."""
    global_batch_size: PositiveInt
    """One update trains on this many rows of the data, on all devices together."""
    max_steps: Harmless[PositiveInt | None] = None
    """Stop after this many updates."""
    epochs: Harmless[PositiveInt | None] = None
    """Stop after this many passes over the data. With neither this nor `max_steps`, a run makes one pass."""
    time_limit: Harmless[Duration | None] = None
    """Save and exit this long after the command started. Give seconds, or a time such as `90m`, `11.5h` or `2d`."""
    groups: dict[str, GroupConfig] = Field(min_length=1)
    """Each named group has an optimizer and a learning-rate schedule for its parameters."""
    frozen: list[Regex | FrozenLayers] = Field(default_factory=list)
    """Parameters that match these patterns are not trained. An entry `{pattern, layers}` freezes single layers."""
    trained_layers: TrainedLayers | None = None
    """Freeze all layers but these."""
    z_loss: NonNegativeFloat = 0.0
    """Add this times the squared log of the softmax's denominator to each target's loss."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """This share of each target's probability is spread over the whole vocabulary."""
    router_aux_loss_weight: NonNegativeFloat = 0.0
    """In a model with experts, the load-balancing loss has this weight."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clip the global norm of the trainable gradients to this."""
    micro_batch_tokens: Harmless[Literal["auto"] | PositiveInt] = "auto"
    """A device computes a packed row of this many tokens at a time. It changes memory and speed, not the result."""
    num_logit_iterations: Harmless[PositiveInt] = 1
    """A micro-batch's logits are computed in at least this many chunks."""
    deterministic: Harmless[bool] = False
    """Make updates on a GPU repeat to the bit, with slower kernels. Elsewhere they always do."""
    shard_optimizer: Harmless[bool] = False
    """Split the optimizer state among the devices that hold copies of a parameter (ZeRO-1)."""
    offload_optimizer: Harmless[bool] = False
    """Keep the optimizer state in host memory between updates."""
    log_interval: Harmless[Interval] = 1
    """Report progress and metrics after every so many updates, or each `epoch`. `metrics.jsonl` has every update."""
    progress: Harmless[Literal["auto", "json"]] = "auto"
    """`auto` shows a bar in a terminal and plain lines elsewhere. `json` prints each report as a line of JSON, and
    sends all other output to standard error."""
    tensorboard: Harmless[bool] = False
    """Log to TensorBoard, in `<run_dir>/tensorboard`."""
    eval_interval: Harmless[Interval | None] = None
    """Evaluate after every so many updates, or each `epoch`. A run always evaluates before and after training."""
    early_stopping_patience: Harmless[PositiveInt | None] = None
    """End the run after this many evaluations in a row that do not improve `trainer.checkpoint.best_metric`."""
    tasks: Harmless[TasksConfig | None] = None
    sample_prompts: Harmless[list[str]] = Field(default_factory=list)
    """The model answers these questions greedily at each evaluation, into `<run_dir>/eval_samples.jsonl`."""
    sample_held_out: Harmless[NonNegativeInt] = 0
    """At each evaluation, the model also answers the prompts of this many held-out examples, from the first on."""
    sample_tokens: Harmless[PositiveInt] = 64
    """An answer for `sample_prompts` or `sample_held_out` is cut at this many tokens."""
    sampling_slots: Harmless[PositiveInt | None] = None
    """A device decodes at most this many answers at once. By default its memory decides. It changes no answer."""
    max_skipped_updates: Harmless[PositiveInt] = 5
    """Stop after this many non-finite updates in a row."""
    watchdog_timeout: Harmless[Duration | None] = 1800.0
    """Dump all stacks and exit if joining, compiling, an update or a save makes no progress for this long."""
    export_final: Harmless[bool] = False
    """Export the final weights to `<run_dir>/export`."""
    report: Harmless[bool] = False
    """Write `<run_dir>/report.html` at the end."""
    weight_stats: Harmless[WeightStatsConfig | None] = None
    spectrum: Harmless[SpectrumConfig] = SpectrumConfig()
    profile: Harmless[list[PositiveInt]] = Field(default_factory=list)
    """Trace these updates, such as `[5,6]`, into `<run_dir>/profile`."""
    debug: Harmless[bool] = False
    """Make this a trial run, which sends nothing to wandb or the Hub."""
    checkpoint: Harmless[CheckpointConfig] = CheckpointConfig()
    wandb: Harmless[WandbConfig] = WandbConfig()
    huggingface: Harmless[HuggingFaceConfig] = HuggingFaceConfig()

    @model_validator(mode="after")
    def _check_export_is_on(self) -> Self:
        if not self.export_final and (self.checkpoint.remove_after_export or self.huggingface.push_final):
            raise ValueError("checkpoint.remove_after_export and huggingface.push_final need trainer.export_final=true")
        return self

    def check_run(self, run: "RunConfig") -> None:
        """Override this to check an objective's keys against the rest of the config. Raise a `ValueError` to refuse."""

    def answers_only(self) -> Self:
        """Return a copy of these keys under which only an example's answers are targets."""
        return self

    def named_code(self) -> dict[str, list[str]]:
        """List, by key, the code that training would run, so that a downloaded config cannot run it unasked."""
        return {"tasks.include_path": self.tasks.include_path} if self.tasks else {}  # A task's file can run code.

    @property
    def ranks_evaluations(self) -> bool:
        return bool(self.checkpoint.keep_best or self.early_stopping_patience)

    @property
    def updates_per_batch(self) -> int:
        return 1

    @property
    def epoch_limit(self) -> int | None:
        return 1 if self.epochs is None and self.max_steps is None else self.epochs
