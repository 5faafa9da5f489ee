"""The sampler that users see: it loads a stored model with its tokenizer, and answers prompts given as text."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from horizonlm_base.answer_extraction import decode_answer
from horizonlm_base.errors import UserError
from horizonlm_base.pictures import Picture
from collators.chat.encoder import encode_prompt
from collators.chat.jinja import check_arguments
from collators.chat.messages import Message, read_conversation
from collators.chat.template import ChatTemplate, Rendering
from collators.chat.tokenizer import load_tokenizer
from collators.images.processing import ImageProcessor
from collators.images.rows import with_images
from collators.parsing import Fields
from collators.prompt_files import read_prompts
from collators.prompts import Prompt
from collators.rows import IMAGES
from collators.sources.base import errors_at
from horizonlm_store.lineage import find_tower, has_towers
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
        self._stored = stored = stored.as_trained()
        layout = ModelLayout.on_this_host(stored.architecture, dtype)
        with explaining_out_of_memory("loading the weights", "Use more devices, or a smaller model."):
            params = load_arrays(stored.weights(), layout.params)
        self.model = InferenceModel(layout, lambda: params, self.stop_ids)
        """It takes and gives token ids."""

    def read(self, file: str, system: str | None = None) -> list[Prompt]:
        prompts = read_prompts(
            file,
            self.tokenizer,
            self._today if self.template else None,
            system,
            self._template_arguments,
            (lambda: self._images) if has_towers(self._stored) else None,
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

    def prompt(
        self, text: str | list[Message], system: str | None = None, images: Sequence[Any] = ()
    ) -> tuple[list[int], tuple[Picture, ...]]:
        """Return a prompt's tokens and pictures. Its images are parts of its messages, or else given as `images`."""
        turns = [{"role": "user", "content": text}] if isinstance(text, str) else text
        with errors_at("the prompt"):
            if IMAGES not in (row := with_images({"messages": turns, "images": list(images), "system": system or ""})):
                return self.encode(text, system), ()
            if self.template is None:
                raise UserError("An image needs a chat template, and none is in use.")
            rendered = self.template.prompt_or_prefill(read_conversation(row["messages"], Fields(row), "messages"))
            self._images.check_places(rendered, len(row[IMAGES]))
            pictures = tuple(self._images.picture(file).decoded() for file in row[IMAGES])
        expanded = self._images.expanded(Rendering(rendered, []), pictures).text
        tokens = self.tokenizer.encode(expanded, add_special_tokens=False)
        room_for_answer(self.model.layout.architecture, tokens)
        return tokens, pictures

    @functools.cached_property
    def _images(self) -> ImageProcessor:
        """The vision tower is loaded at the first image, and `model` is then replaced by one that has it."""
        if (tower := find_tower(self._stored)) is None:
            raise UserError(f"{self._stored.label} has no vision tower, so it cannot read images. Give it text alone.")
        (processor := tower.processor(self.tokenizer)).start()
        layout = self.model.layout.with_tower(tower.spec)
        with explaining_out_of_memory("loading the vision tower", "Use more devices, or a smaller model."):
            own = load_arrays(
                tower.weights(), {path: layout.params[path] for path in layout.architecture.vision_parameters}
            )
        params = self.model.weights() | own
        self.model = InferenceModel(layout, lambda: params, self.stop_ids)
        return processor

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
        prompts = list(map(self.prompt, several))
        tokens, pictures = [each for each, _ in prompts], [each for _, each in prompts]
        answers = self.model.answers(tokens, sampling, sampling.stop_test(self.tokenizer), pictures)
        return [sampling.before_stop(self.decode(tokens)) for tokens in answers]
