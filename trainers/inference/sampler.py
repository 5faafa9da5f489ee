"""The sampler that users see: it loads a stored model with its tokenizer, and answers prompts given as text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from horizonlm_base.answer_extraction import decode_answer
from horizonlm_base.errors import UserError
from collators.chat.encoder import encode_prompt
from collators.chat.jinja import check_arguments
from collators.chat.messages import Message
from collators.chat.template import ChatTemplate
from collators.chat.tokenizer import load_tokenizer
from collators.prompt_files import read_prompts
from collators.prompts import Prompt
from horizonlm_store.model_files import generation_settings
from horizonlm_store.stored_model import StoredModel
from models.sampling.settings import Sampling
from models.weights import load_arrays
from trainers.inference.model import InferenceModel, room_for_answer
from trainers.step.layout import ModelLayout
from trainers.step.out_of_memory import explaining_out_of_memory


class Sampler:
    """The model runs on this host's devices. `dtype` is by default float32 on a CPU, and else the card's best.

    With `raw`, or without a chat template, a prompt is text to continue. `template_arguments` override those
    that the model was trained with.
    """

    def __init__(
        self,
        stored: StoredModel,
        dtype: Any = None,
        raw: bool = False,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        stored.require_language_model("write answers")
        stored.warn_of_unread_files()
        folder = stored.tokenizer_folder()
        self.tokenizer = load_tokenizer(folder, stored.label)
        check_arguments(self.tokenizer, template_arguments or {}, "The request")
        if raw and template_arguments:
            raise UserError("Template arguments have no effect on a raw prompt. Leave out one of the two.")
        self._today, self._template_arguments = stored.template_date, template_arguments
        self.template = (
            ChatTemplate(self.tokenizer, self._today, stored.label, template_arguments)
            if self.tokenizer.chat_template and not raw
            else None
        )
        end_of_turn = self.template.end_of_turn if self.template else None
        settings = generation_settings([*stored.settings_folders(), folder], self.tokenizer, end_of_turn)
        self.stop_ids: list[int] = settings.get("eos_token_id", [])
        stored = stored.as_trained()
        layout = ModelLayout.on_this_host(stored.architecture, dtype)
        with explaining_out_of_memory("loading the weights", "Use more devices, or a smaller model."):
            params = load_arrays(stored.weights(), layout.params)
        self.model = InferenceModel(layout, lambda: params, self.stop_ids)
        """It takes and gives token ids."""

    def read(self, file: str, system: str | None = None) -> list[Prompt]:
        prompts = read_prompts(
            file, self.tokenizer, self._today if self.template else None, system, self._template_arguments
        )
        for prompt in prompts:
            try:
                room_for_answer(self.model.layout.architecture, prompt.tokens)
            except UserError as error:
                raise UserError(f"{prompt.origin}: {error}") from None
        return prompts

    def encode(self, text: str | list[Message], system: str | None = None) -> list[int]:
        tokens = encode_prompt(self.tokenizer, self.template, text, system)
        room_for_answer(self.model.layout.architecture, tokens)  # A long prompt is refused before any is answered.
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        tokens = tokens[:-1] if tokens and tokens[-1] in self.stop_ids else tokens
        return decode_answer(self.tokenizer, tokens) if self.template else self.tokenizer.decode(tokens)

    def answer(self, questions: str | Iterable[Any], sampling: Sampling | None = None) -> list[str]:
        """Answer each question, which is a text or a list of messages. A single question needs no list around it.

        With `sampling.n`, each question's answers follow one another.
        """
        several: list[Any] = [questions] if isinstance(questions, str | dict) else list(questions)
        if several and all(isinstance(each, dict) for each in several):
            several = [several]
        if odd := [each for each in several if not isinstance(each, str | list)]:
            raise UserError(f"A question must be text or a list of {{role, content}} messages, not {odd[0]!r:.80}.")
        (sampling := sampling or Sampling()).check()
        answers = self.model.answers(list(map(self.encode, several)), sampling, sampling.stop_test(self.tokenizer))
        return [sampling.before_stop(self.decode(tokens)) for tokens in answers]
