"""What an evaluation adds to the held-out loss: the scores of tasks, and sample answers."""

import itertools
from typing import NamedTuple

from horizonlm_base.errors import UserError, first_few, log
from collators.chat.prompts import encode_prompt
from collators.chat.template import BORROW
from models.sampling.generator import Sampling
from trainers.inputs.opening import Inputs
from trainers.inspection.querying import QueriedModel
from trainers.inspection.questions import held_out_questions
from trainers.inspection.tasks import TASK_METRICS, open_tasks
from trainers.objective import Objective
from trainers.tracking.trackers import Samples

_SCORES_SHOWN = 12


class _Prompt(NamedTuple):
    text: str
    tokens: list[int]
    expected: str | None = None


class Examiner:
    """It checks its tasks and prompts when it is made, before anything is compiled."""

    def __init__(self, objective: Objective, inputs: Inputs) -> None:
        keys = self._keys = objective.config.trainer
        self._tokenizer, self._template, self._stop_ids = inputs.tokenizer, inputs.collator.template, inputs.stop_ids
        if keys.tasks and keys.tasks.apply_chat_template and not self._template:
            raise UserError(f"trainer.tasks.apply_chat_template needs a chat template, and the run has none. {BORROW}")
        self._suite = open_tasks(keys.tasks) if keys.tasks else None
        own = [_Prompt(text, encode_prompt(self._tokenizer, self._template, text)) for text in keys.sample_prompts]
        self.prompts = own + (self._held_out_prompts(objective, inputs) if keys.sample_held_out else [])
        self._newest: dict[int, Samples] = {}

    def score_tasks(self, model: QueriedModel, when: str) -> dict[str, float]:
        if self._suite is None:
            return {}
        metrics = self._suite.score(model, self._tokenizer, self._template).metrics
        shown = first_few([f"{name} {value:.4g}" for name, value in metrics.items()], _SCORES_SHOWN, ", ")
        log.info(f"Tasks {when}: {shown}")
        return {TASK_METRICS + name: value for name, value in metrics.items()}

    def answer_prompts(self, model: QueriedModel, step: int) -> Samples:
        """A line of the file of samples for each."""
        answers = model.answers([prompt.tokens for prompt in self.prompts], Sampling(self._keys.sample_tokens))
        samples = [
            {
                "prompt": prompt.text,
                "completion": self._text(answer),
                "stopped": answer[-1] in self._stop_ids,
                "expected": prompt.expected,
            }
            for prompt, answer in zip(self.prompts, answers, strict=True)
        ]
        self._newest = {step: samples}
        return samples

    def show_samples(self, when: str, step: int) -> None:
        """That step's answers to the user's own prompts, on the terminal."""
        for line in self._newest.get(step, [])[: len(self._keys.sample_prompts)]:
            shown = line["completion"] + ("" if line["stopped"] else " […]")
            log.info(f"Sample {when}:\n  > {line['prompt']}\n  " + shown.strip().replace("\n", "\n  "))

    def _held_out_prompts(self, objective: Objective, inputs: Inputs) -> list[_Prompt]:
        wanted = self._keys.sample_held_out
        if not (questions := list(itertools.islice(held_out_questions(objective, inputs), wanted))):
            raise UserError(
                "trainer.sample_held_out needs rows with a prompt, and the held-out ones mark none. Give texts to "
                "continue in trainer.sample_prompts instead."
            )
        if len(questions) < wanted:
            log.warning(
                f"trainer.sample_held_out is {wanted:,}, and the held-out rows have {len(questions):,} prompts."
            )
        return [
            _Prompt(self._tokenizer.decode(prompt), prompt, self._text(answer) if answer else None)
            for prompt, answer in questions
        ]

    def _text(self, answer: list[int]) -> str:
        return self._tokenizer.decode(answer, skip_special_tokens=True)
