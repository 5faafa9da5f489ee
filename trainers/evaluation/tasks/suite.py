"""A suite of lm-eval tasks, which is loaded and checked once and can then be scored on any weights."""

import contextlib
import functools
import json
import math
import numbers
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import lm_eval.api.task
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED, default_gen_kwargs
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from lm_eval.utils import handle_non_serializable

from horizonlm_base.errors import UserError, first_line, log, suggest
from collators.chat.template import ChatTemplate
from configs.schema.trainer import TasksConfig
from sharding import hosts
from trainers.evaluation.tasks.backend import Backend, read_generation_settings
from trainers.inference.model import InferenceModel

_RESAMPLINGS = 1000
# lm-eval has no switch for each task's progress bar, which would garble ours.
lm_eval.api.task.tqdm = functools.partial(lm_eval.api.task.tqdm, disable=True)


class Scores(NamedTuple):
    metrics: dict[str, float]
    """The keys are `task/metric`, or `task/metric/filter` where the task names a filter."""
    documents: list[dict[str, Any]]
    """These are each document's requests and responses, if details were asked for."""


class Suite:
    def __init__(self, keys: TasksConfig, max_tokens: int | None = None, allow_unsafe_code: bool = False) -> None:
        """`max_tokens` replaces the tasks' own limits. An unsafe task is one that runs code written by the model."""
        self._keys, self._allow_unsafe_code = keys, allow_unsafe_code
        names, manager = list(dict.fromkeys(keys.names)), _task_manager(keys.names, keys.include_path)
        seeded = random.Random(DEFAULT_RANDOM_SEED).getstate(), np.random.RandomState(DEFAULT_OTHER_SEED).get_state()
        with _global_randomness(seeded):
            with _reporting_errors(f"Cannot load the tasks {', '.join(names)}"):
                self._loaded = manager.load(names)
            self._randomness = random.getstate(), np.random.get_state()
            for name, task in self._loaded["tasks"].items():
                with _reporting_errors(f"Cannot use the task {name}"):
                    self._prepare(name, task, max_tokens)
        if max_tokens and not any(map(_generates, self._loaded["tasks"].values())):
            raise UserError("--max-tokens has no effect, since none of the tasks generates. Leave it out.")

    def score(
        self, model: InferenceModel, tokenizer: Any, template: ChatTemplate | None, details: bool = False
    ) -> Scores:
        """Score the same documents each time. `details` adds standard errors, and each document's results."""
        keys = self._keys
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # lm-eval would fork, which is unsafe with JAX's threads.
        with _global_randomness(self._randomness), _reporting_errors("The tasks failed"):
            results = evaluate(
                lm=Backend(model, tokenizer, template, keys.context_length),
                task_dict=self._loaded,
                limit=keys.limit,
                bootstrap_iters=_RESAMPLINGS if details else 0,
                log_samples=details,
                system_instruction=keys.system,
                apply_chat_template=keys.apply_chat_template,
                fewshot_as_multiturn=keys.apply_chat_template,
                confirm_run_unsafe_code=self._allow_unsafe_code,
            )
        documents = [_document(task, each) for task, own in results.get("samples", {}).items() for each in own]
        return Scores(dict(_metrics(results["results"])), documents)

    def _prepare(self, name: str, task: Any, max_tokens: int | None) -> None:
        if getattr(task, "UNSAFE_CODE", False) and not self._allow_unsafe_code:
            raise UserError(
                "it runs code that the model writes. Only `horizonlm evaluate --confirm-run-unsafe-code` allows that"
            )
        if getattr(task, "MULTIMODAL", False):
            raise UserError("it has images or sound, and the model reads only text")
        own, asked = task.get_config("num_fewshot"), self._keys.num_fewshot
        if own == 0 and asked:
            log.warning(f"{name} gets no examples, since its file fixes num_fewshot at 0.")
        task.set_config("num_fewshot", (own or 0) if asked is None or own == 0 else asked)
        if _generates(task):
            if (settings := task.get_config("generation_kwargs")) == default_gen_kwargs(task.config.fewshot_delimiter):
                del settings["max_gen_toks"]  # This limit is lm-eval's default, and not the task's own.
            if max_tokens:
                task.set_config("generation_kwargs", {"max_gen_toks": max_tokens}, update=True)
            read_generation_settings(task.get_config("generation_kwargs") or {})
        task.build_all_requests(limit=1)  # A fault in its templates shows now, and not after hours of training.


def _generates(task: Any) -> bool:
    return task.get_config("output_type") == "generate_until"


def _task_manager(names: list[str], include_path: list[str]) -> TaskManager:
    folders = [Path(each).expanduser() for each in include_path]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise UserError(f"The include path {missing[0]} is no folder. Name one that holds tasks' .yaml files.")
    for file in (file for folder in folders for file in sorted(folder.rglob("*.yaml"))):
        try:
            load_yaml(file, resolve_func=False)
        except Exception as error:  # lm-eval would silently skip the file, and might use its own task of that name.
            raise UserError(f"Cannot read {file}: {' '.join(str(error).split())[:300]}. Correct or move it.") from error
    # Listing lm-eval's own thousands of files takes seconds, so they are left out where nothing can name them.
    manager = TaskManager(include_path=folders, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=folders)
    if unknown := [name for name in names if name not in manager.all_tasks]:
        raise UserError(
            f"There is no task {unknown[0]}.{suggest(unknown[0], manager.all_tasks)} `lm-eval ls tasks` lists the "
            "harness's own, and --include-path or trainer.tasks.include_path adds a folder of .yaml files."
        )
    return manager


@contextlib.contextmanager
def _global_randomness(states: tuple[Any, Any]) -> Iterator[None]:
    """Some tasks draw from Python's and NumPy's shared generators. So may a user's code, which must not notice."""
    before = random.getstate(), np.random.get_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


@contextlib.contextmanager
def _reporting_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (hosts.SharedError, jax.errors.JaxRuntimeError):
        raise
    except UserError as error:
        raise UserError(f"{what}: {str(error).rstrip('.')}.") from error
    except Exception as error:  # A task's templates, data and code may raise anything.
        cause = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        raise UserError(f"{what}: {cause}. Check the task's file and its data.") from error


def _metrics(results: dict[str, dict[str, Any]]) -> Iterator[tuple[str, float]]:
    for task, values in results.items():
        for key, value in values.items():
            metric, _, answer_filter = key.partition(",")
            if answer_filter and value != "N/A":  # The other keys are labels and counts.
                name = f"{task}/{metric}" + f"/{answer_filter}" * (answer_filter != "none")
                if isinstance(value, numbers.Real) and math.isfinite(value):
                    yield name, float(value)
                else:
                    log.warning(f"{name} is left out, since {value!r:.80} is no finite number.")


def _document(task: str, sample: dict[str, Any]) -> dict[str, Any]:
    line = {
        "task": task,
        "doc_id": sample["doc_id"],
        "requests": sample["arguments"],
        "responses": sample["resps"],
        "filter": sample["filter"],
        "filtered": sample["filtered_resps"],
        "target": sample["target"],
        "metrics": {name: sample[name] for name in sample["metrics"]},
    }
    return json.loads(json.dumps(line, default=handle_non_serializable))
