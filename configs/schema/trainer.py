"""Keys under `trainer`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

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
    """Updates between numbered checkpoints, or `epoch`. The last step is always saved."""
    save_optimizer: bool = False
    """Put the optimizer state in numbered checkpoints too."""
    load_state: bool = False
    """Take the optimizer state and the step from `initialization` as well as the weights."""
    resume_interval: Interval | None = None
    """Updates between the full states in `resume/`; by default `interval`."""
    accept_changes: bool = False
    """Resume although the config, data, tokenizer or template has changed."""
    keep_last: PositiveInt | None = None
    """Keep the newest so many numbered checkpoints. With no `keep_*` key, all are kept."""
    keep_every: PositiveInt | None = None
    """Keep the checkpoints whose step is a multiple of this."""
    keep_best: PositiveInt | None = None
    """Keep the weights of the so many best evaluations. The run then stands for its best step."""
    best_metric: str = Field(default="eval_loss", min_length=1)
    """The metric of an evaluation that tells which is best, such as `eval_tasks/gsm8k/exact_match/strict-match`."""
    best_is: Literal["auto", "lowest", "highest"] = "auto"
    """`auto` takes the lowest of a loss, a divergence, a perplexity or an error, and else the highest."""
    remove_after_export: bool = False
    """Delete all checkpoints once the final export is verified. Needs `trainer.export_final`."""
    min_free_gb: NonNegativeFloat = 0.0
    """Do not start with less free disk space than this, and stop after a save that leaves less."""
    persist_root: str | None = None
    """A second folder or bucket: `<persist_root>/<name>` gets the newest checkpoint and full state, and the best."""

    @property
    def ranked_metric(self) -> str:
        """`best_metric` as an evaluation names it."""
        return "eval_" + self.best_metric.removeprefix("eval_")

    def badness(self, value: float) -> float:
        """Sorts values of `best_metric` from the best on."""
        # The name of a task or a reward says nothing of its scores.
        own = re.sub(r"eval_(tasks|rewards)/[^/]*/", "", self.ranked_metric)
        is_lower_better = self.best_is == "lowest" or (self.best_is == "auto" and _LOSSES.search(own))
        return value if is_lower_better else -value


class WandbConfig(Section):
    project: str = "horizonlm"
    """The wandb project."""
    enabled: bool = False
    """Log to wandb; offline if there is no login."""


class HuggingFaceConfig(Section):
    enabled: bool = False
    """Upload numbered checkpoints to the Hub in the background."""
    private: bool = True
    """Create the repository as private."""
    repo_id: str | None = None
    """By default `<HF_ID>/<wandb.project>_<name>`, where `HF_ID` is an environment variable."""
    push_final: bool = False
    """Upload the final export to the root of that repository. Needs `trainer.export_final`."""


class WeightStatsConfig(Section):
    pattern: Regex = ".*"
    """The parameters whose statistics and gradient norms are logged. Setting any key here turns that on."""
    interval: PositiveInt = 100
    """Updates between those."""


class SpectrumConfig(Section):
    enabled: bool = False
    """Analyse each numbered checkpoint's matrices into `<run_dir>/spectra`, on the CPU beside training."""
    workers: PositiveInt = 1
    """Matrices analysed at a time, on a core each."""


class TasksConfig(Section):
    names: OneOrMore = Field(min_length=1)
    """lm-eval-harness's tasks, groups or tags to score at each evaluation, such as `[arc_easy,gsm8k]`."""
    include_path: OneOrMore = Field(default_factory=list)
    """Folders with task files of your own."""
    limit: PositiveInt | None = None
    """Score only the first so many documents of each task."""
    num_fewshot: NonNegativeInt | None = None
    """Solved examples before each question; by default the task's own number."""
    apply_chat_template: bool = False
    """Ask in the chat template, with the examples as earlier turns."""
    system: str | None = None
    """A system message, or without the template a text before each prompt."""
    context_length: PositiveInt | None = None
    """The most tokens that the model reads at once; by default as many as it has positions."""


class TrainerConfig(Section):
    needs_reward_head: ClassVar[bool] = False
    """Whether the objective is that of a reward model, and not of a language model."""

    target: Literal[registry.OBJECTIVES] = Field(default=registry.OBJECTIVES[0], alias="_target_")  # type: ignore[valid-type]
    """The trainer, which sets the objective."""
    run_dir: Harmless[str] = Field(min_length=1)
    """Where results go: a folder, `gs://…` or `s3://…`. By default `local_data/runs/<name>`."""
    global_batch_size: PositiveInt
    """The rows of the data that make one update, on all devices together."""
    max_steps: Harmless[PositiveInt | None] = None
    """Stop after this many updates."""
    epochs: Harmless[PositiveInt | None] = None
    """Stop after this many passes over the data. With neither this nor `max_steps`, one."""
    time_limit: Harmless[Duration | None] = None
    """Save and exit this long after the command started: seconds, or `90m`, `11.5h`, `2d`."""
    groups: dict[str, GroupConfig] = Field(min_length=1)
    """Optimizers by name."""
    frozen: list[Regex | FrozenLayers] = Field(default_factory=list)
    """Patterns of parameters that are not trained, or `{pattern, layers}` for single layers."""
    trained_layers: TrainedLayers | None = None
    """Freeze all layers but these."""
    z_loss: NonNegativeFloat = 0.0
    """Add this times the squared log of the softmax's denominator to each target's loss."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The share of each target's probability that is spread over the whole vocabulary."""
    router_aux_loss_weight: NonNegativeFloat = 0.0
    """In a model with experts, the weight of the loss that evens out their loads."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clip the global norm of the trainable gradients to this."""
    micro_batch_tokens: Harmless[Literal["auto"] | PositiveInt] = "auto"
    """Tokens in the packed row that a device computes at a time. Changes memory and speed, not the result."""
    num_logit_iterations: Harmless[PositiveInt] = 1
    """The least number of chunks that a micro-batch's logits are computed in."""
    deterministic: Harmless[bool] = False
    """Make updates on a GPU repeat to the bit, with slower kernels. Elsewhere they always do."""
    shard_optimizer: Harmless[bool] = False
    """Split the optimizer state among the devices that hold copies of a parameter (ZeRO-1)."""
    offload_optimizer: Harmless[bool] = False
    """Keep the optimizer state in host memory between updates."""
    log_interval: Harmless[Interval] = 1
    """Updates between reports to the trackers and lines of progress, or `epoch`. `metrics.jsonl` has every update."""
    progress: Harmless[Literal["auto", "json"]] = "auto"
    """`auto` shows a bar in a terminal and plain lines elsewhere. `json` prints each report as a line of JSON, and
    sends all other output to standard error."""
    tensorboard: Harmless[bool] = False
    """Log to TensorBoard, in `<run_dir>/tensorboard`."""
    eval_interval: Harmless[Interval | None] = None
    """Updates between evaluations, or `epoch`. There is always one before and after training."""
    early_stopping_patience: Harmless[PositiveInt | None] = None
    """End the run after so many evaluations in a row that do not improve on `trainer.checkpoint.best_metric`."""
    tasks: Harmless[TasksConfig | None] = None
    sample_prompts: Harmless[list[str]] = Field(default_factory=list)
    """Questions that the model answers, greedily, at each evaluation, into `<run_dir>/eval_samples.jsonl`."""
    sample_held_out: Harmless[NonNegativeInt] = 0
    """It also answers the prompts of the first so many held-out examples."""
    sample_tokens: Harmless[PositiveInt] = 64
    """The longest such answer."""
    max_skipped_updates: Harmless[PositiveInt] = 5
    """Stop after this many non-finite updates in a row."""
    watchdog_timeout: Harmless[Duration | None] = 1800.0
    """Dump all stacks and exit if no micro-batch or save ends for this long."""
    export_final: Harmless[bool] = False
    """Export the final weights to `<run_dir>/export`."""
    report: Harmless[bool] = False
    """Write `<run_dir>/report.html` at the end."""
    weight_stats: Harmless[WeightStatsConfig | None] = None
    spectrum: Harmless[SpectrumConfig] = SpectrumConfig()
    profile: Harmless[list[PositiveInt]] = Field(default_factory=list)
    """Updates to trace into `<run_dir>/profile`, such as `[5,6]`."""
    debug: Harmless[bool] = False
    """A trial run: nothing goes to wandb or the Hub."""
    checkpoint: Harmless[CheckpointConfig] = CheckpointConfig()
    wandb: Harmless[WandbConfig] = WandbConfig()
    huggingface: Harmless[HuggingFaceConfig] = HuggingFaceConfig()

    @model_validator(mode="after")
    def _check_export_is_on(self) -> Self:
        if not self.export_final and (self.checkpoint.remove_after_export or self.huggingface.push_final):
            raise ValueError("checkpoint.remove_after_export and huggingface.push_final need trainer.export_final=true")
        return self

    def check_run(self, run: Any) -> None:
        """An objective's rules that span sections. `run` is the whole config. Raise a `ValueError`."""

    def answers_only(self) -> Self:
        """These keys, changed so that only an example's answers are targets."""
        return self

    def named_code(self) -> dict[str, list[str]]:
        """By key, the user's code that training would run."""
        return {"tasks.include_path": self.tasks.include_path} if self.tasks else {}  # a task's file may name code

    @property
    def ranks_evaluations(self) -> bool:
        return bool(self.checkpoint.keep_best or self.early_stopping_patience)

    @property
    def updates_per_batch(self) -> int:
        return 1

    @property
    def epoch_limit(self) -> int | None:
        return 1 if self.epochs is None and self.max_steps is None else self.epochs
