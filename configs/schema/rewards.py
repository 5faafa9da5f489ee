"""The schema of one entry of `trainer.rewards`."""

import re
from pathlib import Path
from typing import Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import JsonValue, PositiveFloat, PositiveInt, model_validator

from horizonlm_base.errors import suggest
from configs.schema.base import Harmless, NamesInput, Regex, Section
from configs.schema.trainer import Duration

BuiltIn = Literal["math", "exact", "regex", "judge"]
VERL_FUNCTION = "compute_score"
_JUDGE_KEYS = ("url", "rubric", "max_score", "api_key_env", "concurrency", "requests_per_minute", "timeout")
_FORMS = f"one of {', '.join(get_args(BuiltIn))}, FILE.py:function, or a reward model"


class RewardConfig(Section):
    name: BuiltIn | None = None
    """This selects a built-in reward."""
    column: str | None = None
    """`math` and `exact` find the right answer in this column or dotted path. By default it is `answer` or the like.
    `judge` is shown it as a reference, if it is set."""
    pattern: Regex | None = None
    """`regex` searches for this pattern. With `exact`, only its last match in an answer is compared."""
    decimal_comma: bool | None = None
    """With `math`, true takes a right answer `3,5` as 3.5, and false as a list. By default that stops the run."""
    file: Harmless[NamesInput[str | None]] = None
    """This Python file has a reward function of your own."""
    function: str | None = None
    """The function, class or factory in `file` has this name. By default it is verl's `compute_score`."""
    kwargs: dict[str, JsonValue] | None = None
    """The function gets these further arguments in every call. A class or a factory gets them once. With `judge`, they
    are further fields of a request, such as `max_tokens`."""
    threads: Harmless[PositiveInt | None] = None
    """Call a blocking function in threads, beside the other rewards. verl's scores this many answers at once."""
    by_group: Harmless[bool] = False
    """Call the function on each prompt's answers as soon as they are sampled, and not once on the whole update's."""
    model: NamesInput[str | None] = None
    """This reward model scores the answers. With `judge`, it is the model's name at its server."""
    url: Harmless[str | None] = None
    """`judge` asks the OpenAI-compatible server at this address, such as `http://localhost:8080/v1`."""
    rubric: str | None = None
    """This tells the judge what earns which score."""
    max_score: PositiveFloat = 10.0
    """The judge scores from 0 to this, and the reward is the share of it."""
    api_key_env: Harmless[str | None] = None
    """This variable of the environment holds the judge's key. Without it, no key is sent."""
    concurrency: Harmless[PositiveInt] = 16
    """All hosts together have this many requests to the judge open at once, but each at least one."""
    requests_per_minute: Harmless[PositiveFloat | None] = None
    """All hosts together send the judge at most this many requests a minute."""
    timeout: Harmless[Duration] = 120.0
    """A request to the judge that takes longer than this is sent again."""

    @model_validator(mode="before")
    @classmethod
    def _parse_short_form(cls, entry: Any) -> Any:
        if isinstance(entry, dict) and entry.get("file") and not entry.get("function"):
            return entry | {"function": VERL_FUNCTION}
        if not isinstance(entry, str):
            return entry
        if entry in get_args(BuiltIn):
            return {"name": entry}
        if code := re.fullmatch(r"(.+\.py)(?::(.*))?", entry, re.DOTALL):
            return {"file": code[1], "function": code[2] or VERL_FUNCTION}
        if "/" not in entry and not Path(entry).is_dir():
            raise ValueError(f"give {_FORMS}.{suggest(entry, get_args(BuiltIn))}".removesuffix("."))
        return {"model": entry}

    @model_validator(mode="after")
    def _check_it_is_of_one_kind(self) -> Self:
        if self.name == "judge":
            return self._check_judge()
        self.refuse_changed(_JUDGE_KEYS, "without name: judge")
        if sum(each is not None for each in (self.name, self.file or self.function, self.model)) != 1:
            raise ValueError(f"an entry is {_FORMS}. Write arguments as in {{name: regex, pattern: …}}")
        if (self.file is None) != (self.function is None):
            raise ValueError("a reward of your own needs its file and its function, as in rewards.py:my_reward")
        if self.file is None:
            self.refuse_changed(("kwargs", "threads", "by_group"), "without a function of your own")
        if self.name == "regex" and self.pattern is None:
            raise ValueError("regex needs a pattern: write {name: regex, pattern: '…'}")
        if self.pattern is not None and self.name not in ("regex", "exact"):
            raise ValueError("pattern has an effect only with regex and exact; leave it out")
        if self.column is not None and not self.needs_reference:
            raise ValueError("column has an effect only with math, exact and judge; leave it out")
        if self.decimal_comma is not None and self.name != "math":
            raise ValueError("decimal_comma has an effect only with math; leave it out")
        return self

    def _check_judge(self) -> Self:
        """No message repeats a value, since that may be a key in the wrong place."""
        self.refuse_changed(("pattern", "decimal_comma", "file", "function", "threads", "by_group"), "with judge")
        if not (self.url and (self.rubric or "").strip()):
            raise ValueError("judge needs a server and a rubric: write {name: judge, url: '…', model: …, rubric: '…'}")
        address = urlsplit(self.url)
        if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
            raise ValueError("url must be a whole address, such as http://localhost:8080/v1")
        if "@" in address.netloc or address.query:
            raise ValueError("url is stored with the run, so it may hold no password and no query; use api_key_env")
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", self.api_key_env):
            raise ValueError("api_key_env is the name of a variable, such as OPENAI_API_KEY, and not the key itself")
        if secret := next((name for name in self.kwargs or () if re.search("(?i)api.?key|authorization", name)), None):
            raise ValueError(f"kwargs are stored with the run, so they may not hold {secret}; use api_key_env")
        return self

    @property
    def needs_reference(self) -> bool:
        return self.name in ("math", "exact") or (self.name == "judge" and self.column is not None)

    @property
    def label(self) -> str:
        """The metrics call the reward by this name."""
        return self.name or self.function or Path(str(self.model)).name
