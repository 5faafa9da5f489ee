"""Held-out loss and the objective's metrics: `python -m tools.evaluate MODEL CONFIG`."""

import argparse
import contextlib
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, log, run_command
from horizonlm_base.watchdog import exit_soon
from tools.arguments import add_model, positive

_HELD_OUT_KEYS = (
    "data.eval_dataset",
    "data.held_out",
    "data.max_eval_rows",
    "trainer.eval_interval",
    "trainer.checkpoint.keep_best",
)


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.evaluate") -> int:
    parser = argparse.ArgumentParser(prog, description="Evaluate a model on a config's held-out rows.")
    add_model(parser)
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="what training takes; without name= or recipe=, the run's own"
    )
    parser.add_argument("--exact-match", action="store_true", help="also generate answers and compare them")
    parser.add_argument(
        "--answer-pattern", type=_regex, metavar="REGEX", help="compare only its last match, such as '#### (.*)'"
    )
    parser.add_argument("--max-tokens", type=positive, default=256, metavar="N", help="of an answer (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)
    return run_command(lambda: _print_metrics(options))


def _regex(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression ({error})") from error


def _print_metrics(options: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        metrics = _evaluate(options)
    print(
        json.dumps(metrics) if options.json else "\n".join(f"{name:<26}{value:.6g}" for name, value in metrics.items())
    )


def _config(options: argparse.Namespace, trained: dict[str, Any], given: set[str]) -> Any:
    """`trained` is the model's own config, and `given` the keys on the command line."""
    from configs.loading import load_config

    overrides = options.overrides
    with tempfile.TemporaryDirectory(prefix="horizonlm-") as scratch:
        if not given & {"name", "recipe"}:
            if not trained:
                raise UserError(f"{options.model} has no config of its own. Add one: name=sft data.dataset.path=….")
            (recipe := Path(scratch, "metadata.json")).write_text(json.dumps({"config": trained}))
            has_other_data = any(key.startswith("data.dataset") for key in given)
            cleared = [
                f"{key}=null"
                for key in _HELD_OUT_KEYS
                if has_other_data and not any(each.startswith(_HELD_OUT_KEYS[:2]) for each in given)
            ]
            overrides = [f"recipe={recipe}", "~mesh", *cleared, *overrides]
        return load_config(overrides, {"initialization": trained.get("initialization") or options.model})


def _evaluate(options: argparse.Namespace) -> dict[str, float]:
    from configs.recipe_files import without_own_keys
    from trainers.inspection.assessment import Assessment
    from trainers.step.compilation import enable_compilation_cache
    from trainers.storage.stored_model import open_model

    model = open_model(options.model, options.step)
    metadata = model.checkpoint.metadata if model.checkpoint else {"config": {}}
    given = {override.lstrip("+~").partition("=")[0] for override in options.overrides}
    config = _config(options, without_own_keys(metadata), given)
    if metadata["config"].get("trainer", {}).get("_target_") == config.trainer.target:
        shipped = config.trainer.target.rpartition(".")[2]
        if (own := metadata.get("trainer_class", shipped)) != shipped:
            log.warning(f"The run was trained by the subclass {own}. These are the metrics of {shipped}, not its own.")
    enable_compilation_cache()
    assessment = Assessment(options.model, model, config, given)
    metrics = assessment.held_out_metrics()
    if options.exact_match or options.answer_pattern:
        metrics |= assessment.exact_match(options.max_tokens, options.answer_pattern)
    return metrics


if __name__ == "__main__":
    sys.exit(exit_soon(main()))
