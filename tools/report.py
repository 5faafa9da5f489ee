"""One HTML file about one run, or several side by side: `python -m tools.report RUN…`."""

import argparse
import os
import sys
from collections.abc import Sequence

from horizonlm_base.errors import log, run_command


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.report") -> int:
    parser = argparse.ArgumentParser(prog, description="Write a self-contained page of a run's curves and settings.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, on a disk or in a bucket")
    parser.add_argument("--out", metavar="FILE", help="default: report.html, in the folder of a single run")
    options = parser.parse_intermixed_args(arguments)
    return run_command(lambda: _report(options))


def _report(options: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # a run may be using the accelerator
    from trainers.inspection.report.page import render_report
    from trainers.inspection.report.runs import claim_report, read_run
    from trainers.storage.input_places import inputs_of_config
    from trainers.storage.location import locate
    from trainers.training.destinations import REPORT

    runs = [read_run(locate(folder)) for folder in options.runs]
    out = runs[0].folder / REPORT if len(runs) == 1 and not options.out else locate(options.out or REPORT)
    claim_report(out, "--out", [each for run in runs for each in inputs_of_config(run.config)])
    out.write(render_report(runs).encode())
    log.info(f"The report is in {out}.")


if __name__ == "__main__":
    sys.exit(main())
