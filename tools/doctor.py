"""Check this machine's devices before a long job: `python -m tools.doctor [--json FILE]`."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from horizonlm_base.errors import UserError, log, run_command
from sharding.allocator import claim_gpu_memory
from trainers.storage.guard import claim_file


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.doctor") -> int:
    parser = argparse.ArgumentParser(
        prog, description="Check that this machine trains correctly, and measure how fast. It downloads nothing."
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings here")
    options = parser.parse_args(arguments)
    return run_command(lambda: _examine(options.json))


def _examine(json_file: Path | None) -> None:
    claim_file(json_file, "--json", [], rb'\{\s*"passed": \w+,\s*"findings": ')
    claim_gpu_memory()
    from tools.diagnosis.examination import examine

    findings = []
    for finding in examine():
        log.info(f"{finding.verdict:<9}{finding.name}: {finding.summary}")
        findings.append(finding)
    failed = [finding.name for finding in findings if finding.verdict == "failed"]
    if json_file:
        report = {"passed": not failed, "findings": [finding._asdict() for finding in findings]}
        json_file.write_text(json.dumps(report, indent=2) + "\n")
    if failed:
        raise UserError(f"These checks failed: {'; '.join(failed)}. Mend what their lines name before a long job.")
    log.info("All checks passed.")


if __name__ == "__main__":
    sys.exit(main())
