"""Show a run's first examples as the model will see them, with their loss weights, lengths and packing fill."""

import argparse
import os
import sys
from collections.abc import Sequence

from horizonlm_base.errors import run_command
from tools.arguments import positive

_ROWS_SHOWN = 3
_ANY_CONTEXT = 2**24  # This stands in for the model's context length when only the tokenizer is opened.


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.preview") -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="the config, as for `horizonlm train`")
    parser.add_argument("--json", action="store_true", help="print each example's input_ids and weights as JSON")
    parser.add_argument(
        "--rows", type=positive, metavar="N", help=f"rows to show (default: {_ROWS_SHOWN}, or an epoch with --json)"
    )
    options = parser.parse_intermixed_args(arguments)
    try:
        return run_command(lambda: _preview(options))
    except BrokenPipeError:  # A reader such as `head` has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _preview(options: argparse.Namespace) -> None:
    from configs.loading import load_config

    config = load_config(options.overrides)
    os.environ["JAX_PLATFORMS"] = "cpu"  # A run may be using the accelerator.
    from collators.held_out import DataRecord
    from collators.preview import print_json, print_preview
    from configs.registry import objective_class
    from horizonlm_store.stored_model import open_model
    from trainers.loading.data import open_pipelines
    from trainers.loading.images import Images
    from trainers.loading.inputs import open_architecture, open_tokenizer
    from trainers.loading.models import Models
    from trainers.loading.paths import check_paths

    check_paths(config, with_models=False)
    origin, has_other_tokenizer = None, config.data.collator.tokenizer_url not in (None, config.initialization)
    if config.initialization and (not has_other_tokenizer or os.path.exists(config.initialization)):
        origin = open_model(*config.origin)
    tokenizer, _ = open_tokenizer(config, origin)
    context = config.model.max_position_embeddings or _ANY_CONTEXT
    if origin:
        context = open_architecture(config, origin, tokenizer).context_length
    config = config.with_collator(config.data.collator.within(context))
    objective = objective_class(config.trainer.target)(config)
    collator = objective.make_collator(tokenizer)
    record = DataRecord.for_new_run(origin.run_metadata if origin else None)
    models = Models(origin, {}, {})
    images = Images.open(objective, models, collator, tokenizer, record)
    pipeline, _, unused_inputs = open_pipelines(config, collator, [origin], record, images=images.rows)
    images.as_needed(objective, models, collator)
    if options.json:
        print_json(pipeline, config, unused_inputs, options.rows)
    else:
        print_preview(pipeline, config, unused_inputs, options.rows or _ROWS_SHOWN, tokenizer)


if __name__ == "__main__":
    sys.exit(main())
