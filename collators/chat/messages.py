"""Parsing the conversation in a row, and normalising it to the messages that chat templates expect."""

import itertools
from typing import Any, NamedTuple

from collators.chat.flags import flags_as_weight, refuse_bad_answer, refuse_flagged_parts
from collators.parsing import Fields, with_verbatim_numbers
from collators.rows import EXCHANGES, IMAGE_MARK, IMAGES, INSTRUCTIONS, MESSAGE_LISTS, QUERIES, lower_keys, parsed
from collators.sources.base import BadRow
from collators.unused import is_copy_of, repeats

Message = dict[str, Any]
ARGUMENTS = "chat_template_kwargs"
"""The column with a row's own arguments for the chat template."""
MAX_MESSAGES = 1000
"""The limit exists because finding the assistant's turns takes quadratic time."""

_ROLES = ("system", "user", "assistant", "tool", "ipython")
_STANDARD_FIELDS = {"role", "content", "tool_calls", "weight"}
_OTHER_ROLE_NAMES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "observations", "function", "function_response", "tool_response"), "tool"),
}
_QUESTIONS = ("prompt", "instruction", "question", "problem", *QUERIES, "input")
_ANSWERS = ("completion", "response", "output", "answer", "solution", "target", "targets")
"""ms-swift pairs any name of a question with any name of an answer."""


class Conversation(NamedTuple):
    messages: list[Message]
    """An assistant's message with `weight` 0 is only context, and carries no loss."""
    tools: list[dict[str, Any]] | None = None
    completion_start: int | None = None
    """The index of the completion's first message, if the row separates a completion from its prompt."""
    is_text: bool = False
    """Whether the row gives the prompt and the answer as strings, which may have a template applied already."""
    is_rendered: bool = False
    """Whether the prompt does have the chat template applied already."""
    arguments: dict[str, Any] | None = None
    """The row's own arguments for the chat template."""
    has_images: bool = False
    """Whether each `<image>` in the user's messages stands for an image."""


def find_conversations(row: Fields) -> list[Conversation]:
    """Parse the row's conversations. The list is empty if its columns are of no known form."""
    if conversations := _conversations(row):
        refuse_bad_answer(row, conversations[-1].messages[-1]["content"])
    return conversations


def _conversations(row: Fields) -> list[Conversation]:
    for column in MESSAGE_LISTS:
        if column in row:
            return [read_conversation(row[column], row, column)]
    if "instruction" in row and "instances" in row:
        return [_read_instruction(each, "output") for each in instances_of(row)]
    for instruction, answer in INSTRUCTIONS:
        if instruction in row and answer in row:
            return [_read_instruction(row, answer)]
    for question, answer in (*EXCHANGES, *_other_exchange(row)):
        if question in row and answer in row:
            prompt, columns = with_context(row[question], row), f"{question}/{answer}"
            if isinstance(prompt, str) and has_history(row):
                turns = [*history_turns(row), {"role": "user", "content": prompt}, *_as_turns(row[answer], "assistant")]
                return [_with_reasoning(read_conversation(turns, row, columns), row)]
            return [_with_reasoning(read_exchange(prompt, row[answer], row, columns), row)]
    return []


def _other_exchange(row: Fields) -> list[tuple[str, str]]:
    """Pair the source's first column for a question with its first for an answer, whether or not this row fills them.

    Otherwise a blank `completion` would be replaced by the right `answer` beside it, in that row alone.
    """
    if "text" in row:  # Such a row is plain text, unless it has one of the usual pairs.
        return []
    columns = {*row, *row.nulls} - ({"input"} - row.keys())  # A blank `input` is usual beside another question.
    return [pair for pair in (*EXCHANGES, *itertools.product(_QUESTIONS, _ANSWERS)) if columns.issuperset(pair)][:1]


def has_history(row: Fields) -> bool:
    """Tell whether `history` holds earlier rounds. Outside Alpaca's rows, a column of that name may hold anything."""
    history = row.peek("history")
    return isinstance(history, list) and any(isinstance(each, list) for each in history)


def history_turns(row: Fields) -> list[Message]:
    history = parsed(row.get("history") or [], "`history`")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("`history` must be a list of [question, answer] pairs.")
    return [{"role": role, "content": pair[n]} for pair in history for n, role in enumerate(("user", "assistant"))]


def instances_of(row: Fields) -> list[Fields]:
    """Turn a Self-Instruct row into one Alpaca row for each of its instances."""
    instances = parsed(row["instances"], "`instances`")
    cases = [lower_keys(c) if isinstance(c, dict) else {} for c in instances] if isinstance(instances, list) else []
    if not cases or not all("output" in case for case in cases):
        raise BadRow("`instances` must be a list of one or more {input, output} objects.")
    return [row.overlaid(with_verbatim_numbers(case)) for case in cases]


def _with_reasoning(conversation: Conversation, row: Fields) -> Conversation:
    """Add the column `reasoning_content` to the last answer."""
    if "reasoning_content" not in row:
        return conversation
    *before, answer = conversation.messages
    reasoning = read_content(row["reasoning_content"], "`reasoning_content`")
    return conversation._replace(messages=[*before, {"reasoning_content": reasoning} | answer])


def read_exchange(prompt: Any, completion: Any, row: Fields, columns: str) -> Conversation:
    """Parse a prompt and a completion, each of which is text or a list of messages."""
    if not (answers := _as_turns(completion, "assistant")):
        raise BadRow(f"the second of `{columns}` is an empty list. Give it an answer.")
    conversation = read_conversation(_as_turns(prompt, "user") + answers, row, columns)
    is_text = isinstance(prompt, str) and isinstance(completion, str)
    return conversation._replace(completion_start=len(conversation.messages) - len(answers), is_text=is_text)


def read_conversation(messages: Any, row: Fields, column: str) -> Conversation:
    """Check and normalise the messages of the row's `column`, and add its `system`, `tools` and template arguments."""
    messages, tools = parsed(messages, column), parsed(row.get("tools") or row.get("functions") or [], "tools")
    if not isinstance(messages, list) or not messages:
        raise BadRow(f"`{column}` must be a list of one or more {{role, content}} messages.")
    if len(messages) > MAX_MESSAGES:
        raise BadRow(f"`{column}` has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}. Split the row.")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("`tools` must be a list of objects.")
    checked = [_read_message(message, row, f"message {n} of `{column}`") for n, message in enumerate(messages, 1)]
    if any(is_call := [_role_name(lower_keys(message)) == "tool_call" for message in messages]):
        checked = _with_calls_joined(checked, is_call, column)
    if system := read_content(row.get("system", ""), "`system`"):
        if checked[0]["role"] != "system":
            checked.insert(0, {"role": "system", "content": system})
        elif checked[0]["content"] != system:
            raise BadRow(f"the column `system` and the first message of `{column}` differ. Keep one of them.")
    if not row.get("tools") or "from" in lower_keys(messages[0]) or any(is_call):
        # ShareGPT, ms-swift and OpenAI's older `functions` list bare functions, and a served model gets them wrapped.
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if images := row.peek(IMAGES):
        checked = _with_image_marks(checked, len(images))
    return Conversation(checked, tools or None, arguments=_read_arguments(row), has_images=bool(images))


def _with_image_marks(messages: list[Message], count: int) -> list[Message]:
    """Check that the text has a place for each image. If it marks none, they begin the first question, as in TRL."""
    if any(IMAGE_MARK in each["content"] for each in messages if each["role"] != "user"):
        raise BadRow("only the user's messages can have images. Move the image, or take out the `<image>`.")
    if (first := next((n for n, each in enumerate(messages) if each["role"] == "user"), None)) is None:
        return messages
    if (marks := sum(each["content"].count(IMAGE_MARK) for each in messages)) not in (0, count):
        raise BadRow(f"the text has places for {marks} image(s), and the row has {count}. Correct the row.")
    opening = messages[first] | {"content": IMAGE_MARK * (count - marks) + messages[first]["content"]}
    return [*messages[:first], opening, *messages[first + 1 :]]


def _with_calls_joined(messages: list[Message], is_call: list[bool], column: str) -> list[Message]:
    """ms-swift makes a message of each tool call. Neighbouring calls, and the text before them, are one turn."""
    turns: list[Message] = []
    for number, (message, joins) in enumerate(zip(messages, is_call, strict=True), 1):
        if not (joins and turns and turns[-1]["role"] == "assistant"):
            turns.append(message)
        elif message.get("weight", 1) == turns[-1].get("weight", 1):
            turns[-1] = message | turns[-1] | {"tool_calls": turns[-1].get("tool_calls", []) + message["tool_calls"]}
        else:
            raise BadRow(
                f"messages {number - 1} and {number} of `{column}` are one turn of the assistant, and only whole "
                "turns can be left out. Give both the same `loss`."
            )
    return turns


def _role_name(message: Message) -> str:
    return str(message.get("role", message.get("from"))).strip().lower().replace("-", "_")


def _read_arguments(row: Fields) -> dict[str, Any] | None:
    arguments = parsed(row.get(ARGUMENTS) or {}, f"`{ARGUMENTS}`")
    if not isinstance(arguments, dict):
        raise BadRow(f'`{ARGUMENTS}` must be an object, such as {{"enable_thinking": false}}.')
    # A table gives every row the fields of all rows, with null for those that it lacks.
    return {name: value for name, value in arguments.items() if value is not None} or None


def with_context(prompt: Any, row: Fields) -> Any:
    """Append the columns `input` and `context` to a text prompt, unless it contains them already."""
    for column in ("input", "context") if isinstance(prompt, str) else ():
        if isinstance(part := row.peek(column), str) and not (column == "input" and is_copy_of(part, [prompt])):
            prompt = prompt if repeats(prompt, row[column]) else "\n\n".join(filter(str.strip, (prompt, part)))
    return prompt


def instruction_text(row: Fields) -> str:
    given = [read_content(row.get(column, ""), f"`{column}`") for column in ("instruction", "input", "context")]
    return "\n\n".join(filter(str.strip, given))


def _read_instruction(row: Fields, answer: str) -> Conversation:
    """Parse an Alpaca row. The answers in `history` are trained on too, so no completion is marked."""
    history = history_turns(row)
    turns = [
        *history,
        {"role": "user", "content": instruction_text(row)},
        {"role": "assistant", "content": row[answer]},
    ]
    return _with_reasoning(read_conversation(turns, row, f"instruction/{answer}")._replace(is_text=not history), row)


def _as_turns(value: Any, role: str) -> list[Any]:
    is_content = not isinstance(value, list) or (value and all(map(_is_text_part, value)))
    return [{"role": role, "content": value}] if is_content else value


def _read_message(raw: Any, row: Fields, place: str) -> Message:
    """Normalise one message of OpenAI's or ShareGPT's form, and note its further fields in `row`."""
    if not isinstance(raw, dict):
        raise BadRow(f"{place} must be an object with `role` and `content`.")
    message = with_verbatim_numbers(lower_keys(raw))
    for ours, sharegpts in (("role", "from"), ("content", "value")):
        if ours not in message and sharegpts in message:
            message[ours] = message.pop(sharegpts)
    name = _role_name(message)
    if (role := _OTHER_ROLE_NAMES.get(name, name)) not in _ROLES:
        raise BadRow(f"{place} has the role {message.get('role')!r}. Use one of {', '.join(_ROLES)}.")
    if name in ("function_call", "tool_call") and "content" in message:
        message["function_call"] = message.pop("content")
    if older := parsed(message.pop("function_call", None) or [], f"the function call in {place}"):
        message["tool_calls"] = message.get("tool_calls") or (older if isinstance(older, list) else [older])
    # Llama 3's template takes any message with this key, even an empty one, for a call.
    if calls := parsed(message.pop("tool_calls", None) or [], f"`tool_calls` in {place}"):
        if role != "assistant" or not isinstance(calls, list):
            raise BadRow(f"{place} has `tool_calls`, which must be a list in an assistant's message.")
        message["tool_calls"] = [_read_call(call, place) for call in calls]
    elif "content" not in message:
        raise BadRow(f"{place} has no `content`. Give it text, or remove the message.")
    content = read_content(message.get("content", ""), place)
    parts = list(map(lower_keys, message["content"])) if isinstance(message.get("content"), list) else []
    flags_as_weight(message, role, place)
    refuse_flagged_parts(parts, place)
    row.message_fields += [(role, name, value) for name, value in message.items() if name not in _STANDARD_FIELDS]
    row.message_fields += [
        (role, f"content.{name}", part[name]) for part in parts for name in part.keys() - {"type", "text"}
    ]
    if message.get("weight", 0) not in (0, 1):
        raise BadRow(f"{place} has the `weight` {message['weight']!r}. It must be 0 or 1.")
    return message | {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(lower_keys(part).get("text"), str)


def read_content(content: Any, place: str) -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(lower_keys(part)["text"] for part in content)
    if not isinstance(content, str | int | float) or isinstance(content, bool):
        raise BadRow(f"the content of {place} must be text or a list of text parts.{_media_advice(content)}")
    return str(content)


def _media_advice(content: Any) -> str:
    has_image = isinstance(content, list) and any(
        isinstance(p, dict) and "image" in str(p.get("type")) for p in content
    )
    return " It has an image, which needs a vision-language model and its tower." * has_image


def _read_call(call: Any, place: str) -> dict[str, Any]:
    call = lower_keys(call) if isinstance(call, dict) else {}
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance((function := lower_keys(function)).get("name"), str):
        raise BadRow(f"a tool call in {place} must have the form {{type, function: {{name, arguments}}}}.")
    # Templates encode the arguments themselves, so a JSON string would be encoded twice.
    arguments = parsed(
        function.get("arguments") or function.get("parameters") or {}, f"`arguments` of a call in {place}"
    )
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
