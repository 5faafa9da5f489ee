"""A game for GRPO whose environment answers plain text, so it needs no tools and works with any chat template.

horizonlm train name=guessing recipe=grpo initialization=HuggingFaceTB/SmolLM2-135M-Instruct \
  data.dataset.path=builtin:seeds trainer.environment=examples/guessing_game.py:GuessingGame \
  data.collator.max_completion_length=160 trainer.max_turns=4 trainer.global_batch_size=4 trainer.max_steps=20
"""

import random
import re

HIGHEST = 8


class GuessingGame:
    def reset(self, seed: int, **row: object) -> str:
        # A group's episodes share their row, so they face the same number, and so does a resumed run.
        self._secret, self._guesses = random.Random(seed).randint(1, HIGHEST), 0
        return f"Pick a number from 1 to {HIGHEST}."

    def step(self, text: str) -> tuple[str, float, bool]:
        """Return the next message, the reward for this turn, and whether the game is over."""
        self._guesses += 1
        if not (numbers := re.findall(r"\d{1,9}", text)):
            return "Write a number in digits.", 0.0, False
        if (guess := int(numbers[-1])) == self._secret:
            return "", 1 / self._guesses, True
        return f"Pick a {'higher' if guess < self._secret else 'lower'} number.", 0.0, False
