"""Evaluate a model on held-out rows, or score it on lm-eval-harness's tasks (--tasks).

A run is evaluated with its own objective and data, unless key=value arguments name others.
"""

import argparse
import contextlib
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, log, redact_within, run_command
from horizonlm_base.watchdog import exit_soon
from tools.arguments import add_model, non_negative, positive

_Results = tuple[dict[str, float], list[dict[str, Any]]]  # the metrics, and the lines for --generations
_HELD_OUT_KEYS = ("data.eval_dataset", "data.held_out", "data.max_eval_rows")
_START_OF_GENERATIONS = rb'\{"(prompt": .*"stopped": .*"matches"|task": .*"doc_id"|origin": .*"prompt": )'


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.evaluate") -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    add_model(parser)
    add = parser.add_argument
    add("--max-tokens", type=positive, metavar="N", help="the longest answer (default: set by the data or the task)")
    add("--generations", type=Path, metavar="FILE", help="write each answer here, as a line of JSON")
    add("--json", action="store_true", help="print one JSON object instead of a table")
    add = parser.add_argument_group("held-out rows").add_argument
    for_rows = [
        add("overrides", nargs="*", metavar="key=value", help="change the run's config; name= or recipe= replaces it"),
        add("--exact-match", action="store_true", help="also generate answers, and compare them with the data's"),
        add("--answer-pattern", type=_regex, metavar="REGEX", help="compare only the last match, as of '#### (.*)'"),
    ]
    add = parser.add_argument_group("lm-eval-harness's tasks").add_argument
    for_tasks = [
        add("--tasks", type=_names, action="extend", metavar="A,B", help="the tasks, groups or tags to score"),
        add("--include-path", action="append", metavar="DIR", help="a folder with task files of your own"),
        add("--limit", type=positive, metavar="N", help="score only the first N documents of each task"),
        add("--num-fewshot", type=non_negative, metavar="N", help="solved examples in a prompt (default: the task's)"),
        add("--apply-chat-template", action="store_true", help="put each question in the model's chat template"),
        add("--system", metavar="TEXT", help="put this system message before each question"),
        add("--context-length", type=positive, metavar="N", help="the longest input in tokens (default: the model's)"),
        add("--dtype", choices=["float32", "bfloat16"], help="the compute type (default: the best for the device)"),
        add("--confirm-run-unsafe-code", action="store_true", help="allow tasks that run code which the model writes"),
    ]
    options = parser.parse_intermixed_args(arguments)
    for action in for_rows if options.tasks else for_tasks:
        if getattr(options, action.dest) not in (action.default, []):
            name = next(iter(action.option_strings), action.metavar)
            parser.error(f"{name} has no effect {'with' if options.tasks else 'without'} --tasks")
    return run_command(lambda: _print_metrics(options))


def _names(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("must name a task")
    return names


def _regex(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression ({error})") from error


def _print_metrics(options: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        metrics, lines = _score_tasks(options) if options.tasks else _score_held_out(options)
    width = max([24, *map(len, metrics)]) + 2
    table = "\n".join(f"{name:<{width}}{value:.6g}" for name, value in metrics.items())
    print(json.dumps(metrics) if options.json else table)
    if options.generations:
        try:
            options.generations.write_text("".join(json.dumps(line) + "\n" for line in lines))
        except OSError as error:
            raise UserError(f"Cannot write {options.generations}: {error.strerror}. Name another file.") from error


def _claim_generations(options: argparse.Namespace, model: Any, inputs: list[str]) -> None:
    """Check that --generations overwrites none of `inputs`, and none of the model's own."""
    from horizonlm_store.guard import claim_file
    from horizonlm_store.lineage import inputs_of_model

    if options.generations:
        claim_file(options.generations, "--generations", [*inputs_of_model(model), *inputs], _START_OF_GENERATIONS)


def _score_tasks(options: argparse.Namespace) -> _Results:
    from configs.schema.trainer import TasksConfig
    from horizonlm_store.stored_model import open_model
    from trainers.evaluation.tasks import open_tasks
    from trainers.inference.sampler import Sampler
    from trainers.step.planning import enable_compilation_cache

    given = {
        name: value for name, value in vars(options).items() if name in TasksConfig.model_fields and value is not None
    }
    keys = TasksConfig(names=options.tasks, **given)
    suite = open_tasks(keys, max_tokens=options.max_tokens, allow_unsafe_code=options.confirm_run_unsafe_code)
    model = open_model(options.model, options.step, base=options.base_model)
    _claim_generations(options, model, [])
    enable_compilation_cache()
    sampler = Sampler(model, options.dtype, raw=not keys.apply_chat_template)
    if keys.apply_chat_template and not sampler.template:
        raise UserError(f"{model.label} has no chat template. Leave out --apply-chat-template.")
    return suite.score(sampler.model, sampler.tokenizer, sampler.template, details=True)


def _evaluation_config(options: argparse.Namespace, trained: dict[str, Any], given: set[str]) -> Any:
    """Apply the overrides to the model's own config `trained`, unless their keys, `given`, select another recipe."""
    from configs.keys import without_keys
    from configs.loading import load_config
    from configs.stored_run import DESTINATIONS

    overrides = options.overrides
    with tempfile.TemporaryDirectory(prefix="horizonlm-") as scratch:
        if not given & {"name", "recipe"}:
            if not trained:
                raise UserError(f"{options.model} has no config of its own. Add one: name=sft data.dataset.path=….")
            trained = without_keys(trained, DESTINATIONS)
            (recipe := Path(scratch, "metadata.json")).write_text(json.dumps({"config": trained}))
            has_other_data = any(key.startswith("data.dataset") for key in given)
            names_held_out = any(key.startswith(("data.eval_dataset", "data.held_out")) for key in given)
            cleared = [f"{key}=null" for key in _HELD_OUT_KEYS if has_other_data and not names_held_out]
            cleared += [
                "trainer.tasks=null",
                "trainer.sample_held_out=0",
                "trainer.eval_interval=null",
                "trainer.early_stopping_patience=null",
            ]
            overrides = [f"recipe={recipe}", "~mesh", *cleared, *overrides]
        return load_config(overrides, {"initialization": trained.get("initialization") or options.model})


def _score_held_out(options: argparse.Namespace) -> _Results:
    from configs.stored_run import stored_values
    from horizonlm_store.guard import inputs_of_config
    from horizonlm_store.stored_model import open_model
    from trainers.evaluation.stored_model import StoredModelEvaluator
    from trainers.loading.paths import check_paths
    from trainers.step.planning import enable_compilation_cache

    model = open_model(options.model, options.step, base=options.base_model)
    metadata = model.checkpoint.metadata if model.checkpoint else {"config": {}}
    given = {override.lstrip("+~").partition("=")[0] for override in options.overrides}
    config = _evaluation_config(options, stored_values(metadata), given)
    check_paths(config, with_models=False)
    if metadata["config"].get("trainer", {}).get("_target_") == config.trainer.target:
        shipped = config.trainer.target.rpartition(".")[2]
        if (own := metadata.get("trainer_class") or shipped) != shipped:
            log.warning(f"The run was trained by the subclass {own}. These are the metrics of {shipped}, not its own.")
    if config.trainer.tasks:
        log.warning("trainer.tasks is scored only in training. Here, name the tasks with --tasks.")
    _claim_generations(options, model, inputs_of_config(config.to_dict()))
    enable_compilation_cache()
    evaluator = StoredModelEvaluator(options.model, model, config, given)
    metrics = evaluator.held_out_metrics()
    if not (options.exact_match or options.answer_pattern) and (evaluator.scored_answers or not options.generations):
        return metrics, redact_within(evaluator.scored_answers) if options.generations else []
    matches, lines = evaluator.exact_match(options.max_tokens, options.answer_pattern)
    return metrics | matches, lines


if __name__ == "__main__":
    sys.exit(exit_soon(main()))
