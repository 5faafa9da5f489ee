"""The entry point of a JobSet's container. It runs the trainer, and exits with `STOPPED` after a preemption.

The trainer itself exits with 0 once it has saved, and Kubernetes would take that for a finished Job.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

RECIPE = "HORIZONLM_RECIPE"
STOPPED = 75


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="horizonlm-") as folder:
        recipe, outcome = Path(folder, "recipe.yaml"), Path(folder, "outcome")
        recipe.write_text(json.loads(os.environ[RECIPE]), encoding="utf-8")
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, "HORIZONLM_OUTCOME_FILE": str(outcome)}
        trainer = subprocess.Popen([sys.executable, "-m", "trainers.run", f"recipe={recipe}"], env=environment)
        signals = []

        def pass_on(number: int, _: object) -> None:
            signals.append(number)
            trainer.send_signal(number)

        signal.signal(signal.SIGTERM, pass_on)
        status = trainer.wait()
        ending = outcome.read_text().strip() if outcome.exists() else ""
    if status == 0 and ending in ("finished", "stopped: trainer.time_limit"):
        return 0
    return STOPPED if status == 0 or signals else 1


if __name__ == "__main__":
    sys.exit(main())
