"""Show examples as the model sees them: `python -m tools.preview CONFIG [--json] [--rows N]`."""

import argparse
import os
import sys
from collections.abc import Sequence

from horizonlm_base.errors import run_command
from tools.arguments import positive

_ROWS_SHOWN = 3
_ANY_CONTEXT = 2**24  # where only the tokenizer is opened


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.preview") -> int:
    parser = argparse.ArgumentParser(prog, description="Show a run's first examples, their lengths and packing fill.")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="what training takes")
    parser.add_argument("--json", action="store_true", help="one line an example, with input_ids and weights")
    parser.add_argument(
        "--rows", type=positive, metavar="N", help=f"rows to show (default: {_ROWS_SHOWN}, or an epoch with --json)"
    )
    options = parser.parse_intermixed_args(arguments)
    try:
        return run_command(lambda: _preview(options))
    except BrokenPipeError:  # `| head` has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _preview(options: argparse.Namespace) -> None:
    from configs.loading import load_config

    config = load_config(options.overrides)
    os.environ["JAX_PLATFORMS"] = "cpu"  # a run may be using the accelerator
    from collators.data_record import DataRecord
    from collators.preview import print_json, print_preview
    from configs.registry import objective_class
    from trainers.inputs.opening import open_architecture, open_pipelines, open_tokenizer
    from trainers.storage.stored_model import open_model

    origin, is_only_for_weights = None, config.data.collator.tokenizer_url not in (None, config.initialization)
    if config.initialization and (not is_only_for_weights or os.path.exists(config.initialization)):
        origin = open_model(*config.origin)
    tokenizer, _ = open_tokenizer(config, origin)
    context = config.model.max_position_embeddings or _ANY_CONTEXT
    if origin:
        context = open_architecture(config, origin, tokenizer).context_length
    config = config.with_collator(config.data.collator.within(context))
    collator = objective_class(config.trainer.target)(config).make_collator(tokenizer)
    record = DataRecord.following(origin.run_metadata if origin else None)
    pipeline, _, account = open_pipelines(config, collator, [origin], record)
    if options.json:
        print_json(pipeline, config, account, options.rows)
    else:
        print_preview(pipeline, config, account, options.rows or _ROWS_SHOWN, tokenizer)


if __name__ == "__main__":
    sys.exit(main())
