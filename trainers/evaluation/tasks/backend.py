"""Our decoder as a model of lm-eval-harness. It tokenises, cuts and stops where the `hf` back end does."""

import bisect
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from horizonlm_base.answer_extraction import (
    begins_with_thought,
    decode_answer,
    decode_with_thought_marks,
    opening_of_thought,
    without_thought,
)
from horizonlm_base.errors import UserError, log
from collators.chat.messages import Conversation, Message
from collators.chat.template import ChatTemplate
from collators.sources.base import errors_at
from models.sampling.settings import Sampling
from sharding import hosts
from trainers.inference.model import InferenceModel, Likelihood

_NEUTRAL_VALUES = {"num_beams": 1, "repetition_penalty": 1}
_END_MARK = "\ue000"  # No template writes this private-use character.
_LENGTH_KEYS = "--context-length or trainer.tasks.context_length"
_RAISE_LENGTH = f"{_LENGTH_KEYS} sets that"
_LIMITS = {"max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"}
_TOKENS_WITH_A_THOUGHT = 8192
"""A reasoning model gets this limit, since lm-eval's default is too short for its thinking."""


def read_generation_settings(settings: dict[str, Any]) -> tuple[Sampling, tuple[str, ...]]:
    """Turn a task's `generation_kwargs` into sampling settings and stop strings."""
    rest = dict(normalize_gen_kwargs(settings))
    until, max_tokens, _ = rest.pop("until"), rest.pop("max_gen_toks"), rest.pop("do_sample")
    temperature, top_p = float(rest.pop("temperature", 0)), float(rest.pop("top_p", 1))
    top_k, min_p = max(0, int(rest.pop("top_k", None) or 0)), float(rest.pop("min_p", None) or 0)  # vLLM's "all" is -1.
    if unknown := sorted(name for name in rest if rest[name] not in (None, _NEUTRAL_VALUES.get(name))):
        raise UserError(f"the sampler has no {', '.join(unknown)}. Remove that from the task's generation_kwargs")
    if not temperature:  # The likeliest token passes every filter.
        top_p, top_k, min_p = 1.0, 0, 0.0
    if max_tokens < 1 or temperature < 0 or not (0 < top_p <= 1 and 0 <= min_p <= 1):
        raise UserError("max_gen_toks must be at least 1, temperature at least 0, top_p in (0, 1], and min_p in [0, 1]")
    return Sampling(max_tokens, temperature, top_p, top_k=top_k, min_p=min_p), tuple(filter(None, until))


class Backend(TemplateLM):
    """Every host runs lm-eval by itself, with all requests. `max_length` is the most tokens that the model reads."""

    def __init__(
        self, model: InferenceModel, tokenizer: Any, template: ChatTemplate | None = None, max_length: int | None = None
    ) -> None:
        super().__init__()
        self._model, self.tokenizer, self._template = model, tokenizer, template
        self.max_length = max_length or model.layout.architecture.max_position_embeddings
        self._may_cut_prompts = max_length is not None

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """Return the token from which a text without a context is predicted."""
        if (token := self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id) is None:
            raise UserError("The task needs a token to start a text with. Give the tokenizer a bos_token or eos_token.")
        return token

    @property
    def tokenizer_name(self) -> str:
        return "horizonlm"  # It only names lm-eval's cache of requests, which is off.

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:  # A chat template may have written the start token already.
            start = self.tokenizer.bos_token or self.tokenizer.eos_token
            add_special_tokens = not (start and string.startswith(start))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is the start of the answer, and stays open."""
        assert self._template is not None
        with errors_at("A task's prompt"):
            if add_generation_prompt:
                return self._template.text(Conversation(chat_history), prompt=True)
            marked = chat_history[-1] | {"content": f"{chat_history[-1]['content']}{_END_MARK} "}
            text, _, closing = self._template.text(Conversation([*chat_history[:-1], marked])).rpartition(_END_MARK)
        return text if closing.startswith(" ") else text.rstrip()  # The template may trim its messages.

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[Likelihood]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[Likelihood]:
        pairs, cut = [], 0
        for texts, context, continuation in requests:
            if not context or not continuation:
                raise UserError(f"A context or its choice has no token of its own: {texts!r:.200}. Correct the task.")
            if (room := self.max_length + 1 - len(continuation)) < 1:  # The last token is predicted, not read.
                raise UserError(
                    f"A choice has {len(continuation):,} tokens, and the model reads {self.max_length:,}. "
                    f"{_RAISE_LENGTH}."
                )
            pairs.append((context[-room:], continuation))
            cut += len(context) > room
        self._check_lengths(cut, [len(context) + len(continuation) - 1 for context, continuation in pairs])
        _check_hosts_agree(pairs)
        return self._model.likelihoods(pairs)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        windows = [
            list(get_rolling_token_windows(self.tok_encode(each.args[0]), self.prefix_token_id, self.max_length, 1))
            for each in requests
        ]
        pairs = (make_disjoint_window(window) for own in windows for window in own)
        scores = iter(self._loglikelihood_tokens([(None, context, continuation) for context, continuation in pairs]))
        return [sum(score.log_prob for score in itertools.islice(scores, len(own))) for own in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        by_settings, answers = defaultdict(list), dict[int, str]()
        for number, (text, settings) in enumerate(request.args for request in requests):
            has_limit = bool(_LIMITS & settings.keys())
            by_settings[*read_generation_settings(settings), opening_of_thought(text), has_limit].append(number)
        prompts = {
            settings: self._prompts([requests[number].args[0] for number in numbers], settings[0].max_tokens)
            for settings, numbers in by_settings.items()
        }
        for settings, numbers in by_settings.items():
            answers.update(zip(numbers, self._generate(prompts[settings], *settings), strict=True))
        return [answers[number] for number in range(len(requests))]

    def _prompts(self, texts: list[str], max_tokens: int) -> list[list[int]]:
        if (room := self.max_length - max_tokens) < 1:
            raise UserError(
                f"An answer of {max_tokens:,} tokens leaves a prompt no room in the {self.max_length:,} that "
                f"the model reads. {_RAISE_LENGTH}, and --max-tokens or the task's max_gen_toks the answer's length."
            )
        prompts = [self.tok_encode(text) or [self.prefix_token_id] for text in texts]
        self._check_lengths(sum(len(each) > room for each in prompts), [min(len(each), room) for each in prompts])
        return [prompt[-room:] for prompt in prompts]

    def _generate(
        self, prompts: list[list[int]], sampling: Sampling, until: Sequence[str], opening: str, has_limit: bool
    ) -> list[str]:
        """`opening` is any tag, such as `<think>`, that the prompts end with. `until` applies only after a thought."""
        _check_hosts_agree([prompts, sampling, until])
        until = [*until, *filter(None, [self.tokenizer.eos_token])]

        def answer_in(text: str) -> str:
            return without_thought(text, opening) if begins_with_thought(opening + text) else text

        def has_ended(tokens: list[int]) -> bool:
            text = answer_in(decode_answer(self.tokenizer, tokens))  # Special tokens stay, as a task may stop at one.
            return any(end in text for end in until)

        def is_cut(tokens: list[int]) -> bool:
            return tokens[-1] not in self._model.stop_ids and not has_ended(tokens)

        def thinks(tokens: list[int]) -> bool:
            return begins_with_thought(opening + decode_with_thought_marks(self.tokenizer, tokens))

        def text_of(tokens: list[int]) -> str:
            tokens = tokens[: bisect.bisect_left(range(len(tokens)), True, key=lambda n: has_ended(tokens[:n]))]
            if thinks(tokens):
                text = without_thought(decode_with_thought_marks(self.tokenizer, tokens), opening)
            else:
                text = decode_answer(self.tokenizer, tokens, skip_special_tokens=True)
            return postprocess_generated_text(text, until, None)

        answers = self._model.answers(prompts, sampling, has_ended)
        thinking = [index for index, answer in enumerate(answers) if thinks(answer)]
        if not has_limit and any(is_cut(answers[index]) for index in thinking):
            # All are sampled again, since sampling only the cut ones would favour short thoughts.
            again = [prompts[index] for index in thinking]
            sampling = sampling._replace(max_tokens=min(_TOKENS_WITH_A_THOUGHT, self.max_length - max(map(len, again))))
            for index, answer in zip(thinking, self._model.answers(again, sampling, has_ended), strict=True):
                answers[index] = answer
        if cut := [len(answer) for answer in answers if is_cut(answer)]:
            log.warning(
                f"{len(cut):,} of {len(answers):,} answers were cut at their limit of {max(cut):,} tokens. "
                "--max-tokens or the task's max_gen_toks sets it."
            )
        return list(map(text_of, answers))

    def _check_lengths(self, cut: int, lengths: list[int]) -> None:
        """`cut` counts the prompts that are too long, and `lengths` are what the model would read of each."""
        if cut and not self._may_cut_prompts:
            raise UserError(
                f"{cut:,} of {len(lengths):,} prompts with their answers pass the {self.max_length:,} tokens that the "
                f"model reads. Ask with fewer examples, or set {_LENGTH_KEYS} to {self.max_length} to have them lose "
                "their start, as in lm-eval's hf back end"
            )
        if max(lengths, default=0) > (positions := self._model.layout.architecture.context_length):
            raise UserError(f"A text passes the model's {positions:,} positions. Lower {_LENGTH_KEYS} to that")
        if cut:
            log.warning(
                f"{cut:,} of {len(lengths):,} prompts lost their start, since {_LENGTH_KEYS} is {self.max_length:,}."
            )


def _check_hosts_agree(work: Any) -> None:
    if hosts.count() > 1:
        digests = hosts.exchange("the tasks' requests", hashlib.sha256(json.dumps(work).encode()).hexdigest())
        if len(set(digests)) > 1:
            raise hosts.SharedError("The tasks ask other things on some hosts. Give all the same task files and data.")
