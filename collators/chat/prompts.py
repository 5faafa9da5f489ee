"""A question as the tokens that a served model would be given."""

from typing import Any

from horizonlm_base.errors import UserError
from collators.chat.messages import Message, read_conversation
from collators.chat.template import ChatTemplate
from collators.fields import Fields
from collators.sources.base import blamed


def encode_prompt(
    tokenizer: Any, template: ChatTemplate | None, text: str | list[Message], system: str | None = None
) -> list[int]:
    """`text` is a user's message or a conversation. Without a template, it is text to be continued."""
    if template:
        turns = [{"role": "system", "content": system}] * (system is not None)
        turns += [{"role": "user", "content": text}] if isinstance(text, str) else text
        with blamed("the prompt"):
            rendered = template.text(read_conversation(turns, Fields({}), "messages"), prompt=True)
        return tokenizer.encode(rendered, add_special_tokens=False)
    if system is not None or not isinstance(text, str):
        raise UserError("A system message or a conversation needs a chat template, and none is in use. Give one text.")
    if not (tokens := tokenizer.encode(text)):
        raise UserError("The prompt is empty, so there is nothing to continue. Give it text.")
    return tokens
