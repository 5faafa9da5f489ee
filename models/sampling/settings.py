"""What a user asks of the sampler."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from horizonlm_base.errors import UserError
from models.sampling.drawing import Filters
from models.sampling.scheduler import BURST


class Sampling(NamedTuple):
    max_tokens: int = 256
    temperature: float = 0.0
    """At 0, the likeliest token is taken."""
    top_p: float = 1.0
    """Sample from the fewest likeliest tokens that together have this probability."""
    seed: int = 0
    top_k: int = 0
    """Sample from this many of the likeliest tokens. At 0 there is no such limit."""
    min_p: float = 0.0
    """Leave out the tokens whose probability is under this share of the likeliest one's."""
    stop: str | Sequence[str] = ()
    """An answer ends once it has one of these texts."""
    n: int = 1
    """Each prompt gets this many answers."""

    @property
    def filters(self) -> Filters:
        return Filters(self.temperature, self.top_k, self.top_p, self.min_p) if self.temperature else Filters()

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    def check(self) -> None:
        rules: dict[str, tuple[type, Callable[[Any], bool], str]] = {
            "max_tokens": (numbers.Integral, lambda value: value >= 1, "a whole number of 1 or more"),
            "temperature": (numbers.Real, lambda value: 0 <= value < math.inf, "0 or more"),
            "top_p": (numbers.Real, lambda value: 0 < value <= 1, "above 0 and at most 1"),
            "top_k": (numbers.Integral, lambda value: value >= 0, "a whole number, or 0 for no limit"),
            "min_p": (numbers.Real, lambda value: 0 <= value <= 1, "from 0 to 1"),
            "n": (numbers.Integral, lambda value: value >= 1, "a whole number of 1 or more"),
            "stop": (
                Sequence,
                lambda _: all(each and isinstance(each, str) for each in self.stop_strings),
                "texts, none of them empty",
            ),
        }
        for name, (kind, is_valid, rule) in rules.items():
            if not (isinstance(value := getattr(self, name), kind) and is_valid(value)):
                raise UserError(f"Sampling's {name} must be {rule}, not {value!r:.60}.")

    def stop_test(self, tokenizer: Any) -> Callable[[list[int]], bool] | None:
        """Returns a request's `is_whole`. It sees every burst, so it needs to decode only the latest tokens."""
        if not (strings := self.stop_strings):
            return None
        recent = 1 + BURST + max(len(each.encode()) for each in strings)  # A token has at least a byte.

        def has_stop_string(tokens: list[int]) -> bool:
            text = tokenizer.decode(tokens[-recent:])
            return any(each in text for each in strings)

        return has_stop_string

    def before_stop(self, text: str, is_complete: bool = True) -> str:
        """Cuts a text at its first stop string. Of an incomplete one, it holds back what may be the start of one."""
        ends = [text.index(each) for each in self.stop_strings if each in text]
        for each in () if is_complete else self.stop_strings:
            ends += [len(text) - size for size in range(1, len(each)) if text.endswith(each[:size])]
        return text[: min(ends, default=None)]
