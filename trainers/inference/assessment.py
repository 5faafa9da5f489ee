"""A stored model's held-out metrics under a config's objective, and how often its answers match the data's."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from hydra.utils import get_class

from collators.examples import Example
from configs.errors import UserError, log
from configs.loading import parse_config
from configs.schema import ArchitectureConfig, RunConfig
from configs.schema.preference import PreferenceKeys
from models.generation import Sampling, generate
from models.llama import LlamaForCausalLM
from trainers.checkpoints.resume import load_state
from trainers.preference.reference import load_reference
from trainers.running.evaluation import Evaluator
from trainers.running.watchdog import Watchdog
from trainers.startup.inputs import Inputs, open_inputs
from trainers.step.compilation import compile_run
from trainers.step.learner import Learner
from trainers.stored_model import StoredModel, open_model

_ANSWERS_AT_A_TIME = 8
_UNUSED_KEYS = (
    "sync_ref_model",
    "ref_model_mixup_alpha",
    "ref_model_sync_steps",
    "precompute_ref_log_probs",
    "ref_cache_dir",
)


class Assessment:
    def __init__(
        self,
        model: str,
        config: RunConfig,
        step: int | None = None,
        reference: StoredModel | None = None,
        trained: dict[str, Any] | None = None,
    ) -> None:
        """DPO's `reference` is by default the config's. With a run's metadata in `trained`, its rows are taken."""
        if config.trainer.has_reference and not (reference or config.trainer.ref_model) and config.initialization:
            reference = open_model(config.initialization, config.initialization_step, config.initialization_revision)
        config = _for_assessment(config, model, step)
        objective = get_class(config.trainer.target)(config)
        inputs = open_inputs(objective, [], Watchdog(None), earlier=trained, other=reference)
        if inputs.held_out is None:
            log.warning("The config holds no rows out, so this is on data.dataset, up to its end.")
            once = dataclasses.replace(inputs.training.order, seed=None, window=None, epochs=1, last_batch="short")
            inputs = dataclasses.replace(inputs, held_out=dataclasses.replace(inputs.training, order=once))
        self._evaluator = Evaluator(objective, inputs, _load(objective, inputs))

    def held_out_metrics(self) -> dict[str, float]:
        if not (metrics := self._evaluator.evaluate(f"of {self._evaluator.inputs.config.initialization}")):
            raise UserError("The rows give no finite loss. See the warnings above, and tools.preview.")
        return metrics

    def exact_match(self, max_tokens: int, pattern: str | None = None) -> dict[str, float]:
        """Of greedy answers with each example's last answer, or of what `pattern` last finds in both."""
        inputs, learner = self._evaluator.inputs, self._evaluator.learner
        model = LlamaForCausalLM(inputs.layout.architecture, inputs.layout.compute_dtype)
        params, stops = learner.compute_params(), inputs.generation.get("eos_token_id", [])

        def essence(tokens: list[int]) -> str | None:
            text = inputs.tokenizer.decode(tokens[:-1] if tokens[-1] in stops else tokens).strip()
            found = [match[min(1, match.re.groups)] for match in re.finditer(pattern, text)] if pattern else [text]
            return (found[-1] or "").strip() if found else None

        questions, counts = self._questions(), Counter[str]()
        while batch := list(itertools.islice(questions, _ANSWERS_AT_A_TIME)):
            answers = generate(model, params, [prompt for prompt, _ in batch], stops, Sampling(max_tokens))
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
        values = objective.config.to_dict()
        # Whole examples, with weight on the answers alone.
        values["trainer"] |= {"aux_loss_weight": 0, "micro_batch_tokens": "auto"}
        values["data"]["collator"] |= {"max_length": 2**24, "max_completion_length": None}
        if values["data"]["collator"]["loss_on"] == "all":
            values["data"]["collator"]["loss_on"] = "auto"
        collator, pipeline = type(objective)(parse_config(values)).make_collator(inputs.tokenizer), inputs.held_out
        assert pipeline is not None
        for batch in pipeline.order.batches():
            for first in range(0, len(batch.records), pipeline.records_per_row):
                examples = collator(batch.records[first : first + pipeline.records_per_row], Counter())
                yield from filter(None, map(_last_exchange, examples))


def _last_exchange(example: Example) -> tuple[list[int], list[int]] | None:
    """The prompt of the last answer, and that answer; of a pair, the chosen one. `None` for plain text."""
    sources = (
        example.targets.sources[example.targets.groups == 0] if example.branches.any() else example.targets.sources
    )
    if len(sources) in (0, len(example.tokens) - 1):
        return None
    start = sources[np.flatnonzero(np.diff(sources, prepend=-2) > 1)[-1]] + 1
    return example.tokens[:start].tolist(), example.tokens[start : sources[-1] + 2].tolist()


def _for_assessment(config: RunConfig, model: str, step: int | None) -> RunConfig:
    """`model` takes the place of `initialization`, which stays DPO's reference."""
    values = config.to_dict()
    trainer, collator = values["trainer"], values["data"]["collator"]
    if config.trainer.has_reference and config.trainer.ref_model is None:
        trainer["ref_model"] = config.initialization
    if collator["tokenizer_url"] == config.initialization:
        collator["tokenizer_url"] = model
    values |= {"initialization": model, "initialization_step": step, "initialization_revision": None}
    values["model"] |= dict.fromkeys([*ArchitectureConfig.model_fields, "lora"]) | {"extend_vocabulary": False}
    trainer |= {key: PreferenceKeys.model_fields[key].default for key in _UNUSED_KEYS}
    # With only the last norm trainable, the step holds no gradients and no optimizer state to speak of.
    trainer |= {
        "frozen": ["^(?!norm/)"],
        "trained_layers": None,
        "groups": {"none": {"_target_": "optax.sgd", "lr": 0}},
    }
    trainer |= {"weight_stats": None, "checkpoint": {}}
    return parse_config(values)


def _load(objective: Any, inputs: Inputs) -> Learner:
    assert inputs.origin is not None
    config, weights = inputs.config, inputs.origin.weights()
    layout = dataclasses.replace(
        inputs.layout, stored_dtypes={path: each.dtype for path, each in weights.types.items()}
    )
    programs, _ = compile_run(objective, layout, inputs.demand)
    reference = load_reference(layout, config, inputs.other_reference, weights, None)
    return Learner(programs, load_state(layout, weights, None)._replace(reference=reference))
