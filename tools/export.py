"""Write a Hugging Face model folder or a GGUF file: `python -m tools.export MODEL --out DIR | --gguf FILE`."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Sequence

from horizonlm_base.errors import UserError, log, run_command
from tools.arguments import add_model, positive_number

_QUANTISED = ("q8_0", "q4_0")


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.export") -> int:
    parser = argparse.ArgumentParser(prog, description="Write a model for transformers, or for llama.cpp and Ollama.")
    add_model(parser)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--out", metavar="DIR", help="a folder, gs://… or s3://…")
    target.add_argument("--gguf", metavar="FILE", help="one file for llama.cpp, with a Modelfile for Ollama beside it")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32", *_QUANTISED],
        help="q8_0 and q4_0 need --gguf. Default: the type that the model came in, or float32 if training needs it",
    )
    part = parser.add_mutually_exclusive_group()
    part.add_argument(
        "--adapter", action="store_true", help="write a LoRA run's adapter for PEFT, not the merged model"
    )
    part.add_argument("--base", action="store_true", help="write the model that a LoRA run's adapter goes on")
    part.add_argument(
        "--merge-into",
        choices=["quantized", "original"],
        help="for a run with model.quantize: the widened base that training saw (default), or the original weights",
    )
    parser.add_argument("--text-only", action="store_true", help="leave out a vision-language model's towers")
    parser.add_argument("--no-modelfile", action="store_true", help="with --gguf: write nothing for Ollama")
    parser.add_argument("--tokenizer", metavar="SOURCE", help="a Hub id or folder, in place of the model's own")
    parser.add_argument(
        "--max-shard-gb", type=positive_number, metavar="GB", help="size of a weights file (default: 5)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file, or the model in a folder")
    parser.add_argument("--push", metavar="REPO", help="also upload the export to this Hub repository")
    parser.add_argument("--public", action="store_true", help="with --push: allow a public repository")
    options = parser.parse_args(arguments)
    if options.public and not options.push:
        parser.error("--public needs --push")
    if options.dtype in _QUANTISED and options.gguf is None:
        parser.error(f"--dtype {options.dtype} needs --gguf")
    if options.no_modelfile and options.gguf is None:
        parser.error("--no-modelfile needs --gguf")
    if options.gguf is not None and (options.adapter or options.max_shard_gb):
        parser.error("--gguf writes the merged model as one file, so --adapter and --max-shard-gb need --out")
    return run_command(lambda: _export(options))


def _export(options: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # a run may be using the accelerator
    from trainers.storage.export.adapter_folder import export_adapter, merged_into, without_adapter
    from trainers.storage.export.gguf_file import claim_gguf, export_gguf, folder_of
    from trainers.storage.export.hub_repo import HubRepo
    from trainers.storage.export.model_folder import export_model
    from trainers.storage.export.staging import claim_folder
    from trainers.storage.input_places import inputs_of_model
    from trainers.storage.location import locate
    from trainers.storage.stored_model import find_tokenizer, open_model

    repo = HubRepo(options.push, private=not options.public) if options.push else None
    model = open_model(options.model, options.step, base=options.base_model)
    # --tokenizer and --base change what the model says of its inputs, so the guard is asked here too.
    inputs = list(inputs_of_model(model))
    if options.tokenizer:
        inputs += [options.tokenizer, find_tokenizer(options.tokenizer)]
    if options.gguf is None:
        claim_folder(out := locate(options.out), "--out", inputs, options.overwrite)
    else:
        out = folder_of(file := locate(options.gguf))
        claim_gguf(file, inputs, options.overwrite)
    if repo:
        if repo.repo_id.lower() in (str(each).lower() for each in inputs):
            raise UserError(f"--push would write over {repo}, an input of this export. Name another repository.")
        repo.check_privacy()
    if options.tokenizer:
        model = dataclasses.replace(model, tokenizer_folder=lambda: find_tokenizer(options.tokenizer))
    if options.merge_into:
        model = merged_into(model, options.merge_into)
    if options.base:
        model = without_adapter(model)
    if options.gguf is not None:
        written = export_gguf(model, options.gguf, options.dtype, options.overwrite, not options.no_modelfile)
    elif options.adapter:
        written = export_adapter(model, out, options.dtype, options.overwrite, options.text_only)
    else:
        shard_bytes = int((options.max_shard_gb or 5) * 1e9)
        written = export_model(model, out, options.dtype, options.overwrite, shard_bytes, options.text_only)
    if repo:
        try:
            repo.upload(out, written, "Export from HorizonLM")
        except UserError as error:
            raise UserError(f"The model is in {out}, but was not pushed. {error} (Add --overwrite then.)") from error
        log.info(f"Pushed it to {repo}.")


if __name__ == "__main__":
    sys.exit(main())
