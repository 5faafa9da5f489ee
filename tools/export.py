"""Write a model as a Hugging Face folder (--out), or as a GGUF file for llama.cpp and Ollama (--gguf).

LoRA adapters are merged into the weights unless --adapter is given. The export is read back and verified.
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Sequence

from horizonlm_base.errors import UserError, log, run_command
from tools.arguments import add_model, positive_number

_QUANTISED = ("q8_0", "q4_0")


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.export") -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    add_model(parser)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--out", metavar="DIR", help="write a model folder here, on a disk or at gs://… or s3://…")
    target.add_argument("--gguf", metavar="FILE", help="write one file for llama.cpp, and a Modelfile for Ollama")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--adapter", action="store_true", help="write a LoRA run's adapter for PEFT, not the merged model")
    add("--base", action="store_true", help="write a LoRA run's frozen base model")
    add(
        "--merge-into",
        choices=["quantized", "original"],
        help="after model.quantize, merge into the base that training saw (the default) or into the original weights",
    )
    add = parser.add_argument
    add(
        "--dtype",
        choices=["bfloat16", "float16", "float32", *_QUANTISED],
        help="the weights' type; q8_0 and q4_0 need --gguf (default: the initial model's, or float32 if that would "
        "round the training away)",
    )
    add("--text-only", action="store_true", help="leave out a vision-language model's towers")
    add("--no-modelfile", action="store_true", help="with --gguf, write no Modelfile for Ollama")
    add("--round-yarn", action="store_true", help="with --gguf, accept that llama.cpp rounds gpt-oss's YaRN bounds")
    add("--tokenizer", metavar="SOURCE", help="take the tokenizer from this Hub id or folder")
    add("--max-shard-gb", type=positive_number, metavar="GB", help="the largest size of a weights file (default: 5)")
    add("--overwrite", action="store_true", help="replace the GGUF file, or the model in the folder")
    add("--push", metavar="REPO", help="also upload the export to this Hub repository")
    add("--public", action="store_true", help="with --push, allow a public repository")
    options = parser.parse_args(arguments)
    if options.public and not options.push:
        parser.error("--public needs --push")
    if options.dtype in _QUANTISED and options.gguf is None:
        parser.error(f"--dtype {options.dtype} needs --gguf")
    if (options.no_modelfile or options.round_yarn) and options.gguf is None:
        parser.error(f"{'--no-modelfile' if options.no_modelfile else '--round-yarn'} needs --gguf")
    if options.gguf is not None and (options.adapter or options.max_shard_gb):
        parser.error("--gguf writes the merged model as one file, so --adapter and --max-shard-gb need --out")
    return run_command(lambda: _export(options))


def _export(options: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # A run may be using the accelerator.
    from horizonlm_base.location import locate
    from horizonlm_store.export.adapter_folder import export_adapter, merged_into, without_adapter
    from horizonlm_store.export.gguf_file import claim_gguf, export_gguf, folder_of
    from horizonlm_store.export.model_folder import export_model
    from horizonlm_store.hub_repo import HubRepo
    from horizonlm_store.lineage import inputs_of_model
    from horizonlm_store.model_files import claim_model_folder
    from horizonlm_store.stored_model import find_tokenizer, open_model

    repo = HubRepo(options.push, private=not options.public) if options.push else None
    model = open_model(options.model, options.step, base=options.base_model)
    # --tokenizer and --base hide some of the model's inputs from the exporters, so the guard is called here too.
    inputs = list(inputs_of_model(model))
    if options.tokenizer:
        inputs += [options.tokenizer, find_tokenizer(options.tokenizer)]
    if options.gguf is None:
        claim_model_folder(out := locate(options.out), "--out", inputs, options.overwrite)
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
        for_ollama = not options.no_modelfile
        written = export_gguf(
            model, options.gguf, options.dtype, options.overwrite, for_ollama, options.round_yarn, options.text_only
        )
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
