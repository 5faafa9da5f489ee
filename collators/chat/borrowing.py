"""Giving a tokenizer another's chat template, defaults for its arguments, and a chosen token to end a turn.

The tokenizer itself is changed, so that checkpoints and exports render and stop as training did.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, first_line, log, suggest
from horizonlm_base.limits import TEMPLATE_BYTES, check_size
from collators.chat.arguments import set_defaults
from collators.chat.template import closing_and_header
from collators.chat.tokenizer import load_tokenizer
from configs.schema import CollatorConfig

_MARKER = re.compile(r"<[^<>\s]+>")


def adapt_tokenizer(tokenizer: Any, config: CollatorConfig, find_tokenizer: Callable[[str], Path]) -> None:
    """`find_tokenizer` gives the local folder of a Hub id or a model."""
    if config.chat_template is not None:
        tokenizer.chat_template = _read_template(config.chat_template, find_tokenizer)
    set_defaults(tokenizer, config.template_arguments)
    if config.end_of_turn is not None:
        _set_end_of_sequence(tokenizer, config.end_of_turn)
    if not tokenizer.chat_template or (config.chat_template is None and config.end_of_turn is None):
        return
    origin = str(config.chat_template or config.tokenizer_url)
    closing, header = closing_and_header(tokenizer, config.template_date, origin)
    if config.end_of_turn is not None and not closing.lstrip().startswith(config.end_of_turn):
        _replace_end_of_turn(tokenizer, closing, config.end_of_turn)
        closing, header = closing_and_header(tokenizer, config.template_date, origin)
        if config.end_of_turn not in closing:
            raise UserError(
                f"The chat template of {origin} ends an answer with {closing!r}, where {config.end_of_turn} cannot be "
                "put. Give data.collator.chat_template a .jinja file that writes {{ eos_token }} after each answer."
            )
    if spelt := sorted(set(_MARKER.findall(header)) - tokenizer.get_vocab().keys()):
        log.warning(f"The tokenizer has no token for the chat template's {', '.join(spelt)}, which is spelt out.")


def _read_template(reference: str, find_tokenizer: Callable[[str], Path]) -> Any:
    if reference == "none":
        return None
    file = Path(reference).expanduser()
    try:
        if file.suffix == ".jinja" or file.is_file():
            check_size(file.stat().st_size, file, TEMPLATE_BYTES)
            template = file.read_text(encoding="utf-8-sig")
        else:
            template = load_tokenizer(find_tokenizer(reference), reference).chat_template
    except (OSError, UnicodeDecodeError, UserError) as error:
        cause = str(error).replace("tokenizer_url", "chat_template") if type(error) is UserError else first_line(error)
        raise UserError(f"Cannot take data.collator.chat_template from {reference}: {cause}") from error
    if not template:
        raise UserError(f"{reference} has no chat template to borrow. Set data.collator.chat_template to one that has.")
    return template


def _set_end_of_sequence(tokenizer: Any, token: str) -> None:
    if token not in tokenizer.get_vocab():
        added = [each.content for each in tokenizer.added_tokens_decoder.values()]
        raise UserError(
            f"data.collator.end_of_turn={token} is not one token of the tokenizer.{suggest(token, added)} "
            f"Choose one that is, such as {tokenizer.eos_token or 'a special token'}."
        )
    tokenizer.add_special_tokens({"eos_token": token})


def _replace_end_of_turn(tokenizer: Any, closing: str, token: str) -> None:
    if own := _MARKER.match(closing.lstrip()):
        templates = tokenizer.chat_template  # one, or several by name
        if isinstance(templates, str):
            tokenizer.chat_template = templates.replace(own.group(), token)
        else:
            tokenizer.chat_template = {name: text.replace(own.group(), token) for name, text in templates.items()}
