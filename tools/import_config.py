"""Turn another trainer's config into a recipe: `python -m tools.import_config FILE --out RECIPE.yaml`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from horizonlm_base.errors import UserError, log, run_command
from tools.arguments import positive


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.import_config") -> int:
    parser = argparse.ArgumentParser(
        prog,
        description="Write a recipe from a config of TRL, transformers, Axolotl, LLaMA-Factory, ControlLLM, PandaLLM, "
        "EasyDeL or our own.",
    )
    parser.add_argument("file", type=Path, help="JSON or YAML; its format is told by its content")
    parser.add_argument("--out", type=Path, required=True, metavar="RECIPE.yaml")
    parser.add_argument(
        "--devices", type=positive, metavar="N", help="that the original ran on, where the file does not say"
    )
    parser.add_argument(
        "--rows", type=positive, metavar="N", help="of its training data, to work out the schedule's updates"
    )
    parser.add_argument(
        "--example-tokens", type=positive, metavar="N", help="an example's mean, to work out a packed batch's rows"
    )
    parser.add_argument(
        "--objective",
        choices=["sft", "dpo", "kto", "reward", "grpo", "distill"],
        help="that a file of TRL's is for, where its keys do not say",
    )
    parser.add_argument("--dataset-info", type=Path, metavar="FILE", help="LLaMA-Factory's dataset_info.json")
    parser.add_argument("--accept-unsupported", action="store_true", help="write the recipe without such settings")
    parser.add_argument("--overwrite", action="store_true", help="replace a recipe that this command wrote")
    options = parser.parse_args(arguments)
    return run_command(lambda: _import(options))


def _import(options: argparse.Namespace) -> None:
    from tools.importing.formats import translate
    from tools.importing.ledger import Ledger
    from tools.importing.reading import read_settings
    from tools.importing.recipe import account, is_imported, withhold_code, withhold_destinations, write_recipe
    from trainers.storage.guard import claim
    from trainers.storage.location import locate

    if options.out.suffix not in (".yaml", ".yml"):
        raise UserError(f"A recipe is YAML, so --out must end in .yaml, unlike {options.out}.")
    claim(locate(options.out), "--out", filter(None, (options.file, options.dataset_info)), is_imported)
    if options.out.exists() and not options.overwrite:
        raise UserError(f"{options.out} exists. Choose another name, or pass --overwrite to replace an older recipe.")
    told = options.devices, options.rows, options.example_tokens, options.objective, options.dataset_info
    values, references = read_settings(options.file)
    ledger = Ledger(values, *told, folder=options.file.parent, references=references)
    translate(ledger)
    withhold_destinations(ledger)
    withhold_code(ledger, options.out)
    log.info(account(ledger))
    if ledger.unsupported and not options.accept_unsupported:
        raise UserError(
            f"HorizonLM does not support {', '.join(ledger.unsupported)}, so the training would differ. "
            "No recipe was written; --accept-unsupported writes one without them."
        )
    log.info(write_recipe(ledger, options.out))


if __name__ == "__main__":
    sys.exit(main())
