"""A stored reward model that scores texts, on all devices of a run's mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from horizonlm_base.errors import UserError
from collators.chat.encoder import ChatEncoder
from collators.chat.messages import read_exchange
from collators.chat.template import ChatTemplate
from collators.chat.tokenizer import has_tokenizer, load_tokenizer
from collators.examples import Example, Targets
from collators.packing import Demand, pack
from collators.parsing import Fields
from collators.reward import NO_TOKEN, strip_padding
from collators.sources.base import BadRow, errors_at
from configs.schema import RunConfig, ShardingRule
from horizonlm_store.stored_model import StoredModel, open_model
from models.parameters import REWARD_HEAD
from models.weights import load_arrays
from sharding.mesh import count_rows
from trainers.step.layout import ModelLayout
from trainers.step.learner import Scorer
from trainers.step.planning import PlanRequest, compile_run
from trainers.step.predictions import Predictions, Sums
from trainers.step.programs import ForwardPrograms
from trainers.step.state import TrainState
from trainers.updates import host_rows

Text = str | list[dict[str, Any]]
"""A text is either plain or a list of messages."""

_TEXTS_AT_A_TIME = 2**14
_SHORTEST_ROW, _LONGEST_USEFUL_ROW = 256, 2048


class RewardModel:
    """The model uses its own tokenizer and chat template. Every host makes the same calls and gets all results."""

    def __init__(self, model: str | StoredModel, config: RunConfig, mesh: Mesh) -> None:
        stored = model if isinstance(model, StoredModel) else open_model(model)
        self.label, self.layout, self._config = stored.label, reward_model_layout(stored, config, mesh), config
        stored.warn_of_unread_files()
        self._tokenizer = _own_tokenizer(stored)
        self._encoder = ChatEncoder(self._tokenizer)
        self._state = TrainState(load_arrays(stored.weights(), self.layout.params), {}, {})
        self._scorer = functools.cache(self._compile)

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], names: Sequence[str] = ()) -> list[float]:
        """Return the reward of each prompt with its completion. Messages go through the chat template.

        Two plain texts are simply joined. An error names a text by its entry in `names`, or by its number.
        """
        if len(prompts) != len(completions):
            raise UserError(f"There are {len(prompts)} prompts and {len(completions)} completions. Give one for each.")
        texts = []
        for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True), 1):
            with errors_at(f"{names[number - 1] if names else f'Text {number}'} for the reward model {self.label}"):
                texts.append(self._encode(prompt, completion))
        groups = (texts[first : first + _TEXTS_AT_A_TIME] for first in range(0, len(texts), _TEXTS_AT_A_TIME))
        return [reward for group in groups for reward in self._score_tokens(group)]

    def _encode(self, prompt: Text, completion: Text) -> np.ndarray:
        if isinstance(prompt, str) and isinstance(completion, str):
            text = prompt + completion
        else:
            text = self._template.text(read_exchange(prompt, completion, Fields({}), "prompt/completion"))
        if not len(tokens := self._encoder.ids(text)):
            raise BadRow("it is empty, so there is no token to read a reward at. Give the prompt text.")
        if len(tokens) > (positions := self.layout.architecture.context_length):
            raise BadRow(
                f"it has {len(tokens):,} tokens, and that model reads {positions:,}. Shorten it, in GRPO with "
                "data.collator.max_completion_length, or take a reward model with more positions."
            )
        return strip_padding(tokens, self.layout.architecture.pad_token_id)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not self._tokenizer.chat_template:
            raise UserError(f"The reward model {self.label} has no chat template. Give it plain texts, not messages.")
        return ChatTemplate(self._tokenizer, self._config.data.collator.template_date, self.label)

    def _score_tokens(self, texts: list[np.ndarray]) -> list[float]:
        rows = count_rows(self.layout.mesh)
        scorer = self._scorer(_row_tokens(list(map(len, texts)), rows))
        plan = scorer.programs.plan
        batches = pack([_example(*each) for each in enumerate(texts)], rows, plan.row_tokens, plan.lanes)
        sums = scorer.evaluate(host_rows(batches, scorer.programs))
        if not np.isfinite(rewards := sums["rewards"][: len(texts)]).all():
            raise UserError(
                f"The reward model {self.label} gives rewards that are not finite. Take an earlier checkpoint of it."
            )
        return rewards.tolist()

    def _compile(self, row_tokens: int) -> Scorer:
        request = PlanRequest.of(self._config)._replace(longest_example=row_tokens, row_tokens=row_tokens)
        make_programs = functools.partial(ForwardPrograms, self.layout, _rewards_by_text)
        programs, _ = compile_run(request, self.layout, make_programs, Demand([row_tokens], 1))
        return Scorer(programs, self._state)


def reward_model_layout(model: str | StoredModel, config: RunConfig, mesh: Mesh) -> ModelLayout:
    """Return how a `RewardModel` would be sharded over the mesh, without reading its weights."""
    stored = model if isinstance(model, StoredModel) else open_model(model)
    if not stored.architecture.has_reward_head:
        raise UserError(
            f"{stored.label} is a language model and gives no rewards. Name a …ForSequenceClassification with one "
            "label, or train one with recipe=reward."
        )
    # The run's rules are written for its own model, so some may match nothing here, and none knows this head.
    rules = [rule.model_copy(update={"optional": True}) for rule in config.model.sharding.rules]
    sharding = config.model.sharding.model_copy(update={"rules": [ShardingRule(pattern=REWARD_HEAD, spec=[]), *rules]})
    config = config.model_copy(update={"model": config.model.model_copy(update={"sharding": sharding})})
    try:
        return ModelLayout.from_config(config, stored.architecture, mesh)
    except UserError as error:
        raise UserError(f"The reward model {stored.label} does not suit the run's mesh: {error}") from error


def _own_tokenizer(stored: StoredModel) -> Any:
    if not has_tokenizer(folder := stored.tokenizer_folder()):
        raise UserError(f"The reward model {stored.label} has no tokenizer. Put its tokenizer's files beside it.")
    tokenizer = load_tokenizer(folder, stored.label)
    if (needed := stored.architecture.rows_needed(tokenizer.get_vocab())) > stored.architecture.vocab_size:
        raise UserError(
            f"The tokenizer of the reward model {stored.label} has {needed} tokens, and its vocabulary only "
            f"{stored.architecture.vocab_size}. Check that the files belong together."
        )
    return tokenizer


def _row_tokens(lengths: list[int], rows: int) -> int:
    """The length is a power of two, so that few programs are compiled. Earlier calls have no effect on it."""
    needed = max(_SHORTEST_ROW, *lengths, min(sum(lengths) // rows, _LONGEST_USEFUL_ROW))
    return 1 << (needed - 1).bit_length()


def _example(number: int, tokens: np.ndarray) -> Example:
    """The example's only target is at its last token, and has the text's number as its group."""
    targets = Targets(*(np.array([value]) for value in (len(tokens) - 1, NO_TOKEN, 1.0, number)))
    return Example(tokens, np.arange(len(tokens)), np.zeros_like(tokens), targets)


def _rewards_by_text(predictions: Predictions) -> Sums:
    """`rewards` is `[texts]`, with 0 for the texts of other rows, so that the sum over rows has every reward."""
    rewards = predictions.map_logits(lambda logits: logits[:, 0])
    return {"loss": 0.0, "rewards": jax.ops.segment_sum(rewards, predictions.targets.groups, _TEXTS_AT_A_TIME)}
