"""Training: the loop, objectives, the compiled step, checkpoints and tracking."""

import os
import sys
from pathlib import Path

# `python -m` looks in the working folder first, where a user's own `models` or `configs` would hide ours.
_IS_OUR_COMMAND = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].startswith(("trainers.", "tools."))
if _IS_OUR_COMMAND and sys.path[0] == os.getcwd() and Path.cwd() != Path(__file__).resolve().parents[1]:
    del sys.path[0]
