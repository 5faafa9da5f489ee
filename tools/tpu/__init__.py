"""The command `horizonlm tpu`, which runs training on a Cloud TPU slice through gcloud."""

from tools.tpu.commands import main

__all__ = ["main"]
