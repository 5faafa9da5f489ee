"""A question as the tokens that a served model would be given."""

from typing import Any

from collators.chat.messages import Conversation
from collators.chat.template import ChatTemplate
from configs.errors import UserError


def encode_prompt(tokenizer: Any, template: ChatTemplate | None, text: str, system: str | None = None) -> list[int]:
    """Without a template, `text` is to be continued."""
    if template:
        turns = [("system", system)] * (system is not None) + [("user", text)]
        conversation = Conversation([{"role": role, "content": content} for role, content in turns])
        return tokenizer.encode(template.text(conversation, prompt=True), add_special_tokens=False)
    if system is not None:
        raise UserError("A system message needs a chat template, and none is in use. Put its text in the prompt.")
    if not (tokens := tokenizer.encode(text)):
        raise UserError("The prompt is empty, so there is nothing to continue. Give it text.")
    return tokens
