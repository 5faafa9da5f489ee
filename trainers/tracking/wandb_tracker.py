"""Weights & Biases, through its own client."""

import os
from pathlib import Path
from typing import Any

from horizonlm_base.errors import first_line, log
from configs.loading import public_config
from configs.schema import RunConfig
from trainers.tracking.trackers import Samples

_SECONDS_TO_FINISH = 120  # by default the client waits out any outage


class WandbTracker:
    def __init__(self, config: RunConfig, run_id: str, folder: Path | None) -> None:
        import wandb

        stored = public_config(config)
        settings = wandb.Settings(
            silent=True, console="off", disable_git=True, x_disable_meta=True, finish_timeout=_SECONDS_TO_FINISH
        )

        def start(mode: Any) -> Any:
            return wandb.init(
                project=config.trainer.wandb.project,
                name=config.name,
                notes=stored["notes"],
                config=stored,
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=folder,
                allow_val_change=True,
                settings=settings,
            )

        configured = wandb.setup(settings).settings.mode  # `wandb offline` writes it to a file
        mode = os.environ.get("WANDB_MODE") or configured
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            log.warning("There is no wandb login, so wandb logs offline. Run `wandb login`, then `wandb sync`.")
            mode = "offline"
        try:
            self._run = start(mode)
        except wandb.Error as error:
            if mode != "online":
                raise
            log.warning(f"wandb logs offline, for `wandb sync` later, since it cannot start: {first_line(error)}")
            # The failed start holds the run's id in its service. That of a parent process cannot be ended, only left.
            wandb.teardown()
            os.environ.pop("WANDB_SERVICE", None)
            self._run = start(mode := "offline")
        self._first_new_step = self._run.step
        self.description = self._run.url if mode == "online" else f"{mode}, in {Path(self._run.dir).parent}"

    def log(self, metrics: dict[str, Any]) -> None:
        # After a restart wandb already has the first few steps, and would warn about each.
        if metrics["step"] >= self._first_new_step:
            self._run.log(metrics, step=metrics["step"], commit=True)

    def log_samples(self, step: int, samples: Samples) -> None:
        import wandb

        if step >= self._first_new_step:
            table = wandb.Table(["step", *samples[0]], [[step, *sample.values()] for sample in samples])
            self._run.log({"samples": table}, step=step, commit=False)

    def flush(self) -> None:
        """The client sends as it goes."""

    def close(self, failed: bool) -> None:
        import wandb

        try:
            self._run.finish(exit_code=int(failed))
        except Exception:
            wandb.teardown()  # or the client would try to reach its dead service again at exit, with a traceback
            raise
