"""Write a Hugging Face model folder: `python -m tools.export MODEL --out DIR`."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Sequence

from horizonlm_base.errors import UserError, log, run_command
from tools.arguments import add_model, positive_number


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.export") -> int:
    parser = argparse.ArgumentParser(prog, description="Write a model as a folder that transformers loads.")
    add_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a folder, gs://… or s3://…")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: the type that the model came in, or float32 if the run computed in that",
    )
    part = parser.add_mutually_exclusive_group()
    part.add_argument(
        "--adapter", action="store_true", help="write a LoRA run's adapter for PEFT, not the merged model"
    )
    part.add_argument("--base", action="store_true", help="write the model that a LoRA run's adapter goes on")
    parser.add_argument("--tokenizer", metavar="SOURCE", help="a Hub id or folder, in place of the model's own")
    parser.add_argument(
        "--max-shard-gb", type=positive_number, default=5.0, metavar="GB", help="size of a weights file (default: 5)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the model in a folder that is not empty")
    parser.add_argument("--push", metavar="REPO", help="also upload the folder to this Hub repository")
    parser.add_argument("--public", action="store_true", help="with --push: allow a public repository")
    options = parser.parse_args(arguments)
    if options.public and not options.push:
        parser.error("--public needs --push")
    return run_command(lambda: _export(options))


def _export(options: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # a run may be using the accelerator
    from trainers.storage.export.adapter_folder import export_adapter, without_adapter
    from trainers.storage.export.hub_repo import HubRepo
    from trainers.storage.export.model_folder import export_model
    from trainers.storage.location import locate
    from trainers.storage.stored_model import find_tokenizer, open_model

    repo = HubRepo(options.push, private=not options.public) if options.push else None
    model, out = open_model(options.model, options.step), locate(options.out)
    if options.tokenizer:
        model = dataclasses.replace(model, tokenizer_folder=lambda: find_tokenizer(options.tokenizer))
    if options.base:
        model = without_adapter(model)
    if options.adapter:
        written = export_adapter(model, out, options.dtype, options.overwrite)
    else:
        written = export_model(model, out, options.dtype, options.overwrite, int(options.max_shard_gb * 1e9))
    if repo:
        try:
            repo.upload(out, written, "Export from HorizonLM")
        except UserError as error:
            raise UserError(f"The model is in {out}, but was not pushed. {error} (Add --overwrite then.)") from error
        log.info(f"Pushed it to {repo}.")


if __name__ == "__main__":
    sys.exit(main())
