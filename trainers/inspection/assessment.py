"""A stored model's held-out metrics under a config's objective, and how often its answers match the data's."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

from horizonlm_base.errors import UserError, log
from horizonlm_base.patterns import last_match, without_thought
from horizonlm_base.watchdog import Watchdog
from collators.data_record import DataRecord, find_in_stage
from collators.sources.base import Source
from collators.sources.mixture import Mixture
from configs.registry import objective_class
from configs.schema import ArchitectureConfig, CheckpointConfig, RunConfig
from models.sampling.generator import Sampling
from models.weights import load_arrays
from trainers.inputs.companions import Models, load_companions
from trainers.inputs.held_out import Evaluator
from trainers.inputs.opening import Inputs, open_inputs
from trainers.inputs.sizes import size_keys
from trainers.inspection.querying import QueriedModel
from trainers.inspection.questions import held_out_questions
from trainers.objective import Objective
from trainers.step.companion import Companion
from trainers.step.compilation import compile_run, memory_budget
from trainers.step.forward import ForwardPrograms
from trainers.step.layout import ModelLayout
from trainers.step.learner import Scorer
from trainers.step.policy import Policy, fit_generator
from trainers.step.state import TrainState
from trainers.storage.adapters import as_the_run_held
from trainers.storage.origins import INITIALIZATION, named_by, open_companion
from trainers.storage.stored_model import StoredModel, open_model

_LEAST_ANSWER_TOKENS = 256


class Assessment:
    def __init__(self, named: str, model: StoredModel, config: RunConfig, given: Collection[str] = ()) -> None:
        """`named` is the user's name for `model`. The keys that were `given` win over what its run began with."""
        metadata = model.checkpoint.metadata if model.checkpoint else None
        objective = objective_class(config.trainer.target)(config := _for_any_model(config))
        declared = objective.companions()
        model = model.compact()
        others = {name: _open(name, each, config, metadata, given, named).compact() for name, each in declared.items()}
        fixed = {name: dataclasses.replace(each, following=None, precomputing=None) for name, each in declared.items()}
        models = Models(model, fixed, others)
        run = model.run_metadata
        has_own_rows = run and _data_paths(run["config"]) == _data_paths(config.to_dict())
        lay_out = functools.partial(ModelLayout.from_config, config, companions=models.companions)
        record = DataRecord.going_on(run) if run and has_own_rows else DataRecord.following(run)
        stages = DataRecord.following(run).earlier_stages
        if not (has_own_rows or config.data.held_out or config.data.eval_dataset):
            record = DataRecord()  # the data is evaluated whole, also where the run held it out
        inputs, is_learnt = open_inputs(objective, models, lay_out, Watchdog(None), record), False
        if inputs.held_out is None:
            is_learnt = _has_trained_on(stages, config, inputs.training.order.source)
            inputs = _on_all_rows(objective, inputs)
        config = inputs.config
        layout, extras = inputs.layout, objective.target_extras
        make_programs = functools.partial(ForwardPrograms, layout, objective.row_sums, target_extras=extras)
        programs, _ = compile_run(config, layout, make_programs, inputs.demand)
        state = TrainState(load_arrays(model.weights(), layout.params), {}, load_companions(layout, models, None))
        scorer, policy = Scorer(programs, state), None
        if answering := objective.answering():
            policy = Policy(fit_generator(layout, inputs.stop_ids, answering, memory_budget(layout))[0], scorer)
        self._label, self._evaluator = (
            model.label,
            Evaluator(objective, inputs, scorer, policy, is_training_data=is_learnt),
        )

    def held_out_metrics(self) -> dict[str, float]:
        if not (metrics := self._evaluator.evaluate(f"of {self._label}")):
            raise UserError("The rows give no finite loss. See the warnings above, and tools.preview.")
        return metrics

    def exact_match(
        self, max_tokens: int | None, pattern: str | None = None
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Of greedy answers with each example's last answer, or of what `pattern` last finds in both.

        Also gives a line for each answer. Without `max_tokens`, an answer has room for twice the longest right one.
        """
        inputs, scorer = self._evaluator.inputs, self._evaluator.scorer
        assert inputs.origin is not None
        inputs.origin.require_language_model("write answers")

        def text_of(tokens: list[int]) -> str:
            return inputs.tokenizer.decode(tokens[:-1] if tokens[-1] in inputs.stop_ids else tokens)

        def essence(tokens: list[int], prompt: list[int]) -> str | None:
            text = without_thought(text_of(tokens), inputs.tokenizer.decode(prompt), pattern).strip()
            return last_match(pattern, text) if pattern else text

        if not (questions := [each for each in held_out_questions(self._evaluator.objective, inputs) if each.answer]):
            raise UserError("Exact match needs examples with a prompt and an answer, and the data marks none.")
        if unmatched := next((each.answer for each in questions if essence(each.answer, each.prompt) is None), None):
            raise UserError(f"--answer-pattern finds nothing in the answer {inputs.tokenizer.decode(unmatched)!r}.")
        model = QueriedModel(inputs.layout, scorer.compute_params, inputs.stop_ids)
        room = inputs.layout.architecture.context_length - max(len(each.prompt) for each in questions)
        longest = max(len(each.answer) for each in questions)
        max_tokens = max_tokens or max(longest, min(room, max(_LEAST_ANSWER_TOKENS, 2 * longest)))
        answers = model.answers([each.prompt for each in questions], Sampling(max_tokens))
        lines = [
            {
                "prompt": inputs.tokenizer.decode(prompt),
                "completion": text_of(answer),
                "stopped": answer[-1] in inputs.stop_ids,
                "expected": text_of(expected),
                "matches": essence(answer, prompt) == essence(expected, prompt)
                and bool(answer[-1] in inputs.stop_ids or essence(answer, prompt)),
            }
            for (prompt, expected), answer in zip(questions, answers, strict=True)
        ]
        right, stopped = (sum(line[name] for line in lines) for name in ("matches", "stopped"))
        return {"exact_match": right / len(lines), "answers": len(lines), "answers_cut": len(lines) - stopped}, lines


def _on_all_rows(objective: Objective, inputs: Inputs) -> Inputs:
    """With the training rows in the place of held-out ones, in their own order."""
    order = dataclasses.replace(inputs.training.order, seed=None, window=None, epochs=1, last_batch="short")
    rows, config = dataclasses.replace(inputs.training, order=order, sized=None), inputs.config
    if (keys := config.data.collator).follows_data:
        answer = answering.sampling.max_tokens if (answering := objective.answering()) else 0
        config = objective.config = config.with_collator(size_keys(config, (rows, rows), keys.sizes, (), answer))
    return dataclasses.replace(inputs, config=config, held_out=rows)


def _has_trained_on(stages: list[dict[str, Any]], config: RunConfig, source: Source | Mixture) -> bool:
    sources = zip(config.data.sources, source.sources if isinstance(source, Mixture) else [source], strict=True)
    return any(find_in_stage(stage, *each)[0] for each in sources for stage in stages)


def _for_any_model(config: RunConfig) -> RunConfig:
    """Without what the config says of the weights that it starts from, or of going on."""
    cleared = dict.fromkeys([*ArchitectureConfig.model_fields, "lora", "quantize"]) | {"extend_vocabulary": False}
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
            first = open_companion(metadata, name, key)
            return first if own else as_the_run_held(first, metadata)
        except UserError as error:
            raise UserError(f"{error} Name a {name} with {key}=….") from error
    if companion.model:
        return open_model(companion.model)
    if config.initialization is None or (not is_named and config.initialization == assessed):
        raise UserError(f"The model does not say what its {name} was. Add {key}=….")
    return open_model(*config.origin)
