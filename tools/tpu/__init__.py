"""Run on a TPU pod through gcloud: `python -m tools.tpu launch|status|logs|stop|delete`."""

from tools.tpu.arguments import main

__all__ = ["main"]
