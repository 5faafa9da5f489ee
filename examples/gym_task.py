"""A task from reasoning-gym as an environment for GRPO. It needs `pip install reasoning-gym`.

horizonlm train name=gym recipe=grpo initialization=HuggingFaceTB/SmolLM2-135M-Instruct \
  data.dataset.path=builtin:seeds trainer.environment=examples/gym_task.py:ChainSum \
  data.collator.max_completion_length=64 trainer.max_steps=20
"""

import re

import reasoning_gym


class ChainSum:
    def reset(self, seed: int, **row: object) -> str:
        self._task = reasoning_gym.create_dataset("chain_sum", size=1, seed=seed, max_terms=3, max_digits=2)
        self._entry = self._task[0]
        return str(self._entry["question"])

    def step(self, text: str) -> tuple[str, float, bool]:
        """Only a right answer counts. The task's partial credit would also pay for a wrong one."""
        numbers = re.findall(r"-?\d+", text)
        return "", float(bool(numbers) and self._task.score_answer(numbers[-1], self._entry) == 1), True
