"""Weights & Biases, through its own client."""

import os
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, first_line, log
from configs.loading import public_config
from configs.schema import RunConfig

_SECONDS_TO_FINISH = 120  # by default the client waits out any outage


class WandbTracker:
    def __init__(self, config: RunConfig, run_id: str, folder: Path | None) -> None:
        import wandb

        stored = public_config(config)
        try:
            settings = wandb.Settings(
                silent=True, console="off", disable_git=True, x_disable_meta=True, finish_timeout=_SECONDS_TO_FINISH
            )
            configured = wandb.setup(settings).settings.mode  # `wandb offline` writes it to a file
            mode: Any = os.environ.get("WANDB_MODE") or configured
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                log.warning("There is no wandb login, so wandb logs offline. Run `wandb login`, then `wandb sync`.")
                mode = "offline"
            self._run = wandb.init(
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
        except wandb.Error as error:
            raise UserError(
                f"Cannot start wandb: {first_line(error)}. Set WANDB_MODE=offline, or trainer.wandb.enabled=false."
            ) from error
        self._first_new_step = self._run.step
        self.description = self._run.url if mode == "online" else f"{mode}, in {Path(self._run.dir).parent}"

    def log(self, metrics: dict[str, Any]) -> None:
        # After a restart wandb already has the first few steps, and would warn about each.
        if metrics["step"] >= self._first_new_step:
            self._run.log(metrics, step=metrics["step"], commit=True)

    def flush(self) -> None:
        """The client sends as it goes."""

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
