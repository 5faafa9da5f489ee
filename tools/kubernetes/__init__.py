"""Print a JobSet for a run: `python -m tools.kubernetes CONFIG --tpu T | --gpu G --image I`."""

from tools.kubernetes.arguments import main

__all__ = ["main"]
