"""The optional part of a run's evaluations: the scores of lm-eval's tasks, and answers to sample prompts."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

from horizonlm_base.answer_extraction import decode_answer
from horizonlm_base.errors import UserError, first_few, log
from horizonlm_base.pictures import Picture
from collators.chat.encoder import encode_prompt
from collators.chat.template import TEMPLATE_ADVICE
from collators.images.showing import text_with_images, thumbnails
from horizonlm_store.metrics_file import EVAL_SAMPLES_FILE, TASK_METRICS
from models.decoder import Params
from models.sampling.settings import Sampling
from trainers.evaluation.held_out import held_out_questions
from trainers.evaluation.tasks import open_tasks
from trainers.inference.model import InferenceModel
from trainers.loading.inputs import Inputs
from trainers.step.layout import ModelLayout
from trainers.step.planning import PlanRequest
from trainers.tracking.trackers import Samples

_SCORES_SHOWN = 12


class _Prompt(NamedTuple):
    text: str
    tokens: list[int]
    expected: str | None = None
    pictures: tuple[Picture, ...] = ()


class TaskAndSampleEvaluator:
    """This evaluator checks its tasks and prompts before anything is compiled, and gets the weights later."""

    def __init__(self, inputs: Inputs) -> None:
        self._config = inputs.config
        keys = self._keys = inputs.config.trainer
        self._tokenizer, self._template, self._stop_ids = inputs.tokenizer, inputs.collator.template, inputs.stop_ids
        if keys.tasks and keys.tasks.apply_chat_template and not self._template:
            raise UserError(
                f"trainer.tasks.apply_chat_template needs a chat template, and the run has none. {TEMPLATE_ADVICE}"
            )
        self._suite = open_tasks(keys.tasks) if keys.tasks else None
        own = [_Prompt(text, encode_prompt(self._tokenizer, self._template, text)) for text in keys.sample_prompts]
        self.prompts = own + (self._held_out_prompts(inputs) if keys.sample_held_out else [])
        self.record_files = [EVAL_SAMPLES_FILE] if self.prompts else []
        self._newest: dict[int, Samples] = {}

    def use_weights(self, layout: ModelLayout, weights: Callable[[], Params]) -> None:
        layout = dataclasses.replace(layout, is_float8=False)  # The scores should be those of the exported model.
        self._model = InferenceModel(
            layout, weights, self._stop_ids, PlanRequest.of(self._config), self._keys.sampling_slots
        )

    def score_tasks(self, when: str, on_progress: Callable[[], None]) -> dict[str, float]:
        if self._suite is None:
            return {}
        model = dataclasses.replace(self._model, on_progress=on_progress)  # The copy shares the compiled programs.
        metrics = self._suite.score(model, self._tokenizer, self._template).metrics
        shown = first_few([f"{name} {value:.4g}" for name, value in metrics.items()], _SCORES_SHOWN, ", ")
        log.info(f"Tasks {when}: {shown}")
        return {TASK_METRICS + name: value for name, value in metrics.items()}

    def answer_prompts(self, step: int, on_progress: Callable[[], None]) -> Samples:
        """Return a line of `eval_samples.jsonl` for each prompt."""
        model = dataclasses.replace(self._model, on_progress=on_progress)
        tokens, pictures = [each.tokens for each in self.prompts], [each.pictures for each in self.prompts]
        answers = model.answers(tokens, Sampling(self._keys.sample_tokens), pictures=pictures)
        samples = [
            {
                "prompt": prompt.text,
                "completion": self._text(answer),
                "stopped": answer[-1] in self._stop_ids,
                "expected": prompt.expected,
                **thumbnails(prompt.pictures),
            }
            for prompt, answer in zip(self.prompts, answers, strict=True)
        ]
        self._newest = {step: samples}
        return samples

    def show_samples(self, when: str, step: int) -> None:
        """Print the answers to `trainer.sample_prompts`, if they were sampled at this step."""
        for line in self._newest.get(step, [])[: len(self._keys.sample_prompts)]:
            shown = line["completion"] + ("" if line["stopped"] else " […]")
            log.info(f"Sample {when}:\n  > {line['prompt']}\n  " + shown.strip().replace("\n", "\n  "))

    def _held_out_prompts(self, inputs: Inputs) -> list[_Prompt]:
        wanted = self._keys.sample_held_out
        if not (questions := list(itertools.islice(held_out_questions(inputs), wanted))):
            raise UserError(
                "trainer.sample_held_out needs rows with a prompt, and the held-out ones mark none. Give texts to "
                "continue in trainer.sample_prompts instead."
            )
        if len(questions) < wanted:
            log.warning(
                f"trainer.sample_held_out is {wanted:,}, and the held-out rows have {len(questions):,} prompts."
            )
        return [
            _Prompt(
                text_with_images(self._tokenizer, prompt, pictures),
                prompt,
                self._text(answer) if answer else None,
                pictures,
            )
            for prompt, answer, pictures in questions
        ]

    def _text(self, answer: list[int]) -> str:
        return decode_answer(self._tokenizer, answer, skip_special_tokens=True)
