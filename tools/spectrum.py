"""Show the norms and ranks of each weight matrix of a model, and of its change in training, from singular values."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from horizonlm_base.errors import UserError, log, run_command
from horizonlm_store.spectra import ONE_CORE_A_WORKER
from tools.arguments import add_model, positive

_COLUMNS = ("spectral_norm", "frobenius_norm", "stable_rank", "effective_rank")


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.spectrum") -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    add_model(parser)
    add = parser.add_argument
    add("--initial", metavar="MODEL", help="measure the change from this model (default: the run's initialization)")
    add("--full", action="store_true", help="add the singular values, and a power-law fit of their tail")
    add("--workers", type=positive, default=1, metavar="N", help="matrices to analyse at once, on one core each")
    add("--json", action="store_true", help="print one JSON object instead of a table")
    add("--save", action="store_true", help="also write the result into the run's folder, for `horizonlm report`")
    options = parser.parse_args(arguments)
    return run_command(lambda: _print_spectra(options))


def _print_spectra(options: argparse.Namespace) -> None:
    os.environ.update(ONE_CORE_A_WORKER)
    from horizonlm_base.location import locate
    from horizonlm_store.checkpoints.checkpoint import NUMBERED
    from horizonlm_store.run_folder import claim_spectra
    from horizonlm_store.spectra.analysis import analyse, initial_model
    from horizonlm_store.stored_model import open_model

    model, folder = open_model(options.model, options.step, base=options.base_model), locate(options.model)
    if options.save and not (model.checkpoint and NUMBERED in folder.children()):
        raise UserError(f"--save writes into a run's folder, and {options.model} is none. Use --json > FILE.")
    file = claim_spectra(folder, model.checkpoint.step, "--save") if options.save and model.checkpoint else None
    initial = open_model(options.initial) if options.initial else initial_model(model)
    result = analyse(model, initial, options.full, options.workers)
    if file:
        if options.full or json.loads(file.read() or "{}").get("profile") != "full":
            file.write(json.dumps(result).encode())
        else:
            log.warning(f"{file} has the full profile, and is kept.")
    print(json.dumps(result) if options.json else _table(result))


def _table(result: dict[str, Any]) -> str:
    width, is_full = max(len(matrix["name"]) for matrix in result["matrices"]), result["profile"] == "full"
    lines = [" " * (width + 9) + "".join(f"{name:>16}" for name in (*_COLUMNS, *["tail_alpha"] * is_full))]
    for matrix in result["matrices"]:
        for kind in filter(matrix.get, ("weights", "change")):
            cells = [matrix[kind][name] for name in _COLUMNS]
            cells += [fit["alpha"]] if (fit := matrix[kind].get("power_law")) else []
            lines.append(f"{matrix['name']:<{width}}{kind:>9}" + "".join(f"{cell:>16.5g}" for cell in cells))
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
