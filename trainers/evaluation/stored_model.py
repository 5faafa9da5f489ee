"""Evaluating a stored model outside a run: an objective's held-out metrics, and the exact match of its answers."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

from horizonlm_base.answer_extraction import decode_answer, last_match, without_thought
from horizonlm_base.errors import UserError, log
from horizonlm_base.watchdog import Watchdog
from collators.held_out import DataRecord, find_in_stage
from collators.images.showing import text_with_images
from collators.order import Mixture
from collators.sources.base import Source
from configs.registry import objective_class
from configs.schema import ArchitectureConfig, CheckpointConfig, RunConfig
from horizonlm_store.lineage import INITIALIZATION, open_companion, quantized_as_in_run, recorded_model_name
from horizonlm_store.stored_model import StoredModel, open_model
from models.architecture import Architecture
from models.sampling.settings import Sampling
from models.weights import load_arrays
from trainers.evaluation.held_out import Evaluator, held_out_questions
from trainers.inference.model import InferenceModel
from trainers.loading.data import fit_lengths_to_data
from trainers.loading.inputs import Inputs, open_inputs
from trainers.loading.models import Models, load_companions
from trainers.step.engine_sizing import fit_engine
from trainers.step.layout import ModelLayout
from trainers.step.learner import Scorer
from trainers.step.out_of_memory import explaining_out_of_memory
from trainers.step.planning import PlanRequest, compile_run, memory_budget
from trainers.step.policy import Policy
from trainers.step.predictions import Companion
from trainers.step.programs import ForwardPrograms
from trainers.step.state import TrainState

_LEAST_ANSWER_TOKENS = 256


class StoredModelEvaluator:
    @explaining_out_of_memory("loading the weights", "Use more devices, or a smaller model.")
    def __init__(self, named: str, model: StoredModel, config: RunConfig, given: Collection[str] = ()) -> None:
        """`named` is what the user called `model`. Keys that were `given` on the command line override its run's."""
        metadata = model.checkpoint.metadata if model.checkpoint else None
        objective = objective_class(config.trainer.target)(config := _for_any_model(config))
        declared = objective.companions()
        model = model.as_trained()
        others = {
            name: _open_companion_model(name, each, config, metadata, given, named).as_trained()
            for name, each in declared.items()
        }
        fixed = {name: dataclasses.replace(each, following=None, precomputing=None) for name, each in declared.items()}
        models = Models(model, fixed, others)
        run = model.run_metadata
        has_own_rows = run and _data_paths(run["config"]) == _data_paths(config.to_dict())

        def lay_out(architecture: Architecture, models: Models) -> ModelLayout:
            return ModelLayout.from_config(objective.config, architecture, companions=models.companions)

        record = DataRecord.for_resumed_run(run) if run and has_own_rows else DataRecord.for_new_run(run)
        stages = DataRecord.for_new_run(run).earlier_stages
        if not (has_own_rows or config.data.held_out or config.data.eval_dataset):
            record = DataRecord()  # All rows are evaluated, including any that the run held out.
        inputs, is_training_data = open_inputs(objective, models, lay_out, Watchdog(None), record), False
        if inputs.held_out is None:
            is_training_data = _has_trained_on(stages, config, inputs.training.order.source)
            inputs = _on_all_rows(inputs)
        config = inputs.config
        layout, extras = inputs.layout, objective.target_extras
        make_programs = functools.partial(ForwardPrograms, layout, objective.row_sums, target_extras=extras)
        programs, choice = compile_run(PlanRequest.of(config), layout, make_programs, inputs.demand)
        params = load_arrays(inputs.models.with_tower(model.weights()), layout.params)
        state = TrainState(params, {}, load_companions(layout, inputs.models, None))
        scorer, policy = Scorer(programs, state), None
        if answering := objective.answering():
            kernels = choice.for_sampling(programs.plan)
            policy = Policy(fit_engine(layout, inputs.stop_ids, answering, memory_budget(layout), kernels).spec, scorer)
        self._label, self.scored_answers = model.label, list[dict[str, Any]]()
        """`held_out_metrics` adds GRPO's answers, with their rewards."""
        self._evaluator = Evaluator(
            inputs, scorer, policy, is_training_data=is_training_data, answers=self.scored_answers
        )

    @explaining_out_of_memory("evaluating", "Set a lower trainer.micro_batch_tokens, or use more devices.")
    def held_out_metrics(self) -> dict[str, float]:
        if not (metrics := self._evaluator.evaluate(f"of {self._label}")):
            raise UserError("The rows give no finite loss. See the warnings above, and `horizonlm preview`.")
        return metrics

    def exact_match(
        self, max_tokens: int | None, pattern: str | None = None
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Compare greedy answers with each example's last answer, and return the metrics and a record of each answer.

        With `pattern`, only its last match in each is compared. Without `max_tokens`, an answer has room for twice the
        longest right one.
        """
        inputs, scorer = self._evaluator.inputs, self._evaluator.scorer
        assert inputs.origin is not None
        inputs.origin.require_language_model("write answers")

        def text_of(tokens: list[int]) -> str:
            return decode_answer(inputs.tokenizer, tokens[:-1] if tokens[-1] in inputs.stop_ids else tokens)

        def final_answer(tokens: list[int], prompt: list[int]) -> str | None:
            text = without_thought(text_of(tokens), inputs.tokenizer.decode(prompt), pattern).strip()
            return last_match(pattern, text) if pattern else text

        if not (questions := [each for each in held_out_questions(inputs) if each.answer]):
            raise UserError("Exact match needs examples with a prompt and an answer, and the data marks none.")
        if unmatched := next(
            (each.answer for each in questions if final_answer(each.answer, each.prompt) is None), None
        ):
            raise UserError(f"--answer-pattern finds nothing in the answer {inputs.tokenizer.decode(unmatched)!r}.")
        model = InferenceModel(
            inputs.layout,
            scorer.compute_params,
            inputs.stop_ids,
            PlanRequest.of(inputs.config),
            inputs.config.trainer.sampling_slots,
            images=scorer.images,
        )
        room = inputs.layout.architecture.context_length - max(len(each.prompt) for each in questions)
        longest = max(len(each.answer) for each in questions)
        max_tokens = max_tokens or max(longest, min(room, max(_LEAST_ANSWER_TOKENS, 2 * longest)))
        answers = model.answers(
            [each.prompt for each in questions], Sampling(max_tokens), pictures=[each.pictures for each in questions]
        )
        lines: list[dict[str, Any]] = [
            {
                "prompt": text_with_images(inputs.tokenizer, prompt, pictures),
                "completion": text_of(answer),
                "stopped": answer[-1] in inputs.stop_ids,
                "expected": text_of(expected),
                "matches": final_answer(answer, prompt) == final_answer(expected, prompt)
                and bool(answer[-1] in inputs.stop_ids or final_answer(answer, prompt)),
            }
            for (prompt, expected, pictures), answer in zip(questions, answers, strict=True)
        ]
        right, stopped = (sum(line[name] for line in lines) for name in ("matches", "stopped"))
        return {"exact_match": right / len(lines), "answers": len(lines), "answers_cut": len(lines) - stopped}, lines


def _on_all_rows(inputs: Inputs) -> Inputs:
    """Return the inputs with the training rows, unshuffled, in the place of held-out ones."""
    order = dataclasses.replace(inputs.training.order, seed=None, window=None, epochs=1, last_batch="short")
    rows, config = dataclasses.replace(inputs.training, order=order, sized=None), inputs.config
    if (keys := config.data.collator).follows_data:
        keys = fit_lengths_to_data(inputs.objective, rows, rows, keys.sizes, ())
        config = inputs.objective.config = config.with_collator(keys)
    return dataclasses.replace(inputs, config=config, held_out=rows)


def _has_trained_on(stages: list[dict[str, Any]], config: RunConfig, source: Source | Mixture) -> bool:
    sources = zip(config.data.sources, source.sources if isinstance(source, Mixture) else [source], strict=True)
    return any(find_in_stage(stage, *each)[0] for each in sources for stage in stages)


def _for_any_model(config: RunConfig) -> RunConfig:
    """Clear the keys that describe one particular model or its checkpoints, so that the config suits any model."""
    cleared = dict.fromkeys([*ArchitectureConfig.model_fields, "lora", "quantize"]) | {"extend_vocabulary": False}
    # The settings of a run's images are no mistake if it is evaluated on text.
    cleared |= {"train_vision": "none", "images": bool(config.data.collator.image_processor) or config.model.images}
    trainer = config.trainer.model_copy(update={"checkpoint": CheckpointConfig()})
    return config.model_copy(update={"model": config.model.model_copy(update=cleared), "trainer": trainer})


def _data_paths(config: dict[str, Any]) -> list[tuple[str, str]]:
    data = config.get("data", {})
    sources = data.get("dataset"), *data.get("mixture", {}).values()
    return [(each["path"], each.get("split")) for each in sources if each]


def _open_companion_model(
    name: str,
    companion: Companion,
    config: RunConfig,
    metadata: dict[str, Any] | None,
    given: Collection[str],
    evaluated: str,
) -> StoredModel:
    """Open the companion that the model's run had, unless the command or its recipe names another."""
    key = companion.key or name
    own = recorded_model_name(metadata, key) if metadata else None
    is_named = any(each.startswith((INITIALIZATION, key)) for each in given) or companion.model not in (None, own)
    if not is_named and metadata and (own or config.initialization == metadata["config"][INITIALIZATION]):
        if companion.following:
            log.warning(f"The run's {name} followed the model. These numbers are against the one that it began with.")
        try:
            first = open_companion(metadata, name, key)
            return first if own else quantized_as_in_run(first, metadata)
        except UserError as error:
            raise UserError(f"{error} Name a {name} with {key}=….") from error
    if companion.model:
        return open_model(companion.model)
    if config.initialization is None or (not is_named and config.initialization == evaluated):
        raise UserError(f"The model does not say what its {name} was. Add {key}=….")
    return open_model(*config.origin)
