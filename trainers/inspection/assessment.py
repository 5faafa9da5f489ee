"""A stored model's held-out metrics under a config's objective, and how often its answers match the data's."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from horizonlm_base.errors import UserError, log
from horizonlm_base.patterns import last_match
from horizonlm_base.watchdog import Watchdog
from collators.examples import Example
from configs.registry import objective_class
from configs.schema import ArchitectureConfig, CheckpointConfig, RunConfig
from models.weights import load_arrays
from trainers.inputs.companions import Models, load_companions
from trainers.inputs.held_out import Evaluator
from trainers.inputs.opening import open_inputs
from trainers.step.companion import Companion
from trainers.step.compilation import compile_run, memory_budget
from trainers.step.forward import ForwardPrograms
from trainers.step.layout import ModelLayout
from trainers.step.learner import Scorer
from trainers.step.policy import Policy, fit_generator
from trainers.step.state import TrainState
from trainers.storage.origins import INITIALIZATION, named_by, open_companion
from trainers.storage.stored_model import StoredModel, open_model

_ANSWERS_AT_A_TIME = 8


class Assessment:
    def __init__(self, named: str, model: StoredModel, config: RunConfig, given: Collection[str] = ()) -> None:
        """`named` is the user's name for `model`. The keys that were `given` win over what its run began with."""
        metadata = model.checkpoint.metadata if model.checkpoint else None
        objective = objective_class(config.trainer.target)(config := _for_any_model(config))
        declared = objective.companions()
        others = {name: _open(name, each, config, metadata, given, named) for name, each in declared.items()}
        fixed = {name: dataclasses.replace(each, following=None, precomputing=None) for name, each in declared.items()}
        models = Models(model, fixed, others)
        has_own_rows = metadata and _data_paths(metadata["config"]) == _data_paths(config.to_dict())
        lay_out = functools.partial(ModelLayout.from_config, config, companions=models.companions)
        inputs = open_inputs(objective, models, lay_out, Watchdog(None), metadata if has_own_rows else None)
        if inputs.held_out is None:
            log.warning("The config holds no rows out, so this is on data.dataset, up to its end.")
            once = dataclasses.replace(inputs.training.order, seed=None, window=None, epochs=1, last_batch="short")
            inputs = dataclasses.replace(inputs, held_out=dataclasses.replace(inputs.training, order=once))
        layout, extras = inputs.layout, objective.target_extras
        make_programs = functools.partial(ForwardPrograms, layout, objective.row_sums, target_extras=extras)
        programs, _ = compile_run(config, layout, make_programs, inputs.demand)
        state = TrainState(load_arrays(model.weights(), layout.params), {}, load_companions(layout, models, None))
        scorer, policy = Scorer(programs, state), None
        if answering := objective.answering():
            policy = Policy(fit_generator(layout, inputs.stop_ids, answering, memory_budget(layout))[0], scorer)
        self._label, self._evaluator = model.label, Evaluator(objective, inputs, scorer, policy)

    def held_out_metrics(self) -> dict[str, float]:
        if not (metrics := self._evaluator.evaluate(f"of {self._label}")):
            raise UserError("The rows give no finite loss. See the warnings above, and tools.preview.")
        return metrics

    def exact_match(self, max_tokens: int, pattern: str | None = None) -> dict[str, float]:
        """Of greedy answers with each example's last answer, or of what `pattern` last finds in both."""
        inputs, stops = self._evaluator.inputs, self._evaluator.inputs.stop_ids
        assert inputs.origin is not None
        inputs.origin.require_language_model("write answers")

        def essence(tokens: list[int]) -> str | None:
            text = inputs.tokenizer.decode(tokens[:-1] if tokens[-1] in stops else tokens).strip()
            return last_match(pattern, text) if pattern else text

        questions, counts = self._questions(), Counter[str]()
        while batch := list(itertools.islice(questions, _ANSWERS_AT_A_TIME)):
            answers = self._evaluator.greedy_answers([prompt for prompt, _ in batch], max_tokens)
            for answer, (_, expected) in zip(answers, batch, strict=True):
                if essence(expected) is None:
                    raise UserError(
                        f"--answer-pattern finds nothing in the answer {inputs.tokenizer.decode(expected)!r}."
                    )
                counts.update(right=essence(answer) == essence(expected), all=1, cut=answer[-1] not in stops)
        if not counts["all"]:
            raise UserError("Exact match needs examples with a prompt and an answer, and the data marks none.")
        return {"exact_match": counts["right"] / counts["all"], "answers": counts["all"], "answers_cut": counts["cut"]}

    def _questions(self) -> Iterator[tuple[list[int], list[int]]]:
        objective, inputs = self._evaluator.objective, self._evaluator.inputs
        config, pipeline = objective.config, inputs.held_out
        data = config.data.model_copy(update={"collator": config.data.collator.answers_only()})
        config = config.model_copy(update={"data": data, "trainer": config.trainer.answers_only()})
        collator = type(objective)(config).make_collator(inputs.tokenizer)
        assert pipeline is not None
        for batch in pipeline.order.batches():
            for first in range(0, len(batch.records), pipeline.records_per_row):
                examples = collator(batch.records[first : first + pipeline.records_per_row], Counter())
                yield from filter(None, map(_last_exchange, examples))


def _last_exchange(example: Example) -> tuple[list[int], list[int]] | None:
    """The prompt of the last answer, and that answer; of several, the first. `None` for plain text."""
    sources = (
        example.targets.sources[example.targets.groups == 0] if example.branches.any() else example.targets.sources
    )
    if len(sources) in (0, len(example.tokens) - 1):
        return None
    start = sources[np.flatnonzero(np.diff(sources, prepend=-2) > 1)[-1]] + 1
    return example.tokens[:start].tolist(), example.tokens[start : sources[-1] + 2].tolist()


def _for_any_model(config: RunConfig) -> RunConfig:
    """Without what the config says of the weights that it starts from, or of going on."""
    cleared = dict.fromkeys([*ArchitectureConfig.model_fields, "lora"]) | {"extend_vocabulary": False}
    trainer = config.trainer.model_copy(update={"checkpoint": CheckpointConfig()})
    return config.model_copy(update={"model": config.model.model_copy(update=cleared), "trainer": trainer})


def _data_paths(config: dict[str, Any]) -> list[tuple[str, str]]:
    data = config.get("data", {})
    sources = data.get("dataset"), *data.get("mixture", {}).values()
    return [(each["path"], each.get("split")) for each in sources if each]


def _open(
    name: str,
    companion: Companion,
    config: RunConfig,
    metadata: dict[str, Any] | None,
    given: Collection[str],
    assessed: str,
) -> StoredModel:
    """The one that the model's run had, unless the command or its recipe names another."""
    key = companion.key or name
    own = named_by(metadata, key) if metadata else None
    is_named = any(each.startswith((INITIALIZATION, key)) for each in given) or companion.model not in (None, own)
    if not is_named and metadata and (own or config.initialization == metadata["config"][INITIALIZATION]):
        if companion.following:
            log.warning(f"The run's {name} followed the model. These numbers are against the one that it began with.")
        try:
            return open_companion(metadata, name, key)
        except UserError as error:
            raise UserError(f"{error} Name a {name} with {key}=….") from error
    if companion.model:
        return open_model(companion.model)
    if config.initialization is None or (not is_named and config.initialization == assessed):
        raise UserError(f"The model does not say what its {name} was. Add {key}=….")
    return open_model(config.initialization, config.initialization_step, config.initialization_revision)
