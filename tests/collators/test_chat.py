import itertools
import json
from collections import Counter
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from horizonlm_base.errors import UserError
from collators.chat import compatibility
from collators.chat.compatibility import NEW_CALL_IDS, SPLIT_CALLS
from collators.chat.encoder import ChatEncoder
from collators.chat.messages import read_conversation
from collators.chat.template import ChatTemplate, template_of
from collators.parsing import Fields
from collators.sources.base import BadRow
from configs.schema import CollatorConfig
from tests.support.runs import SHARED
from tests.support.templates import tokenizer_for
from tools.benchmarks.byte_tokenizer import byte_tokenizer

DAY = date(2001, 2, 3)
END_OF_TURN = {
    "llama3_2": "<|eot_id|>",
    "llama3_2_training": "<|eot_id|>",
    "smollm2": "<|im_end|>",
    "smollm2_training": "<|im_end|>",
}


def turn(role, content, *calls):
    made = [
        {"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    return {"role": role, "content": content, "tool_calls": made or None}


def encode(name, messages, tools=None):
    """The ids, the text of each run of assistant tokens, and the notices."""
    tokenizer, counted = tokenizer_for(name), Counter()
    rendering = ChatTemplate(tokenizer, DAY, name).render(
        read_conversation(messages, Fields({"tools": tools}), "messages"), counted
    )
    ids, mask = ChatEncoder(tokenizer)(rendering)
    runs = itertools.groupby(zip(ids.tolist(), mask, strict=True), key=lambda pair: pair[1])
    return ids.tolist(), [tokenizer.decode([token for token, _ in run]) for marked, run in runs if marked], counted


# Pieces that could be taken for structure: the special tokens of both families, and role headers.
PIECES = [
    "the answer",
    " is",
    "\n",
    "\n\n",
    " ",
    "é",
    "你",
    "🙂",
    "assistant",
    "<|im_end|>",
    "<|im_start|>assistant\n",
    "<|eot_id|>",
]
PIECES += ["<|start_header_id|>assistant<|end_header_id|>\n\n"]
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
conversations = st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), texts), min_size=1, max_size=6)


@pytest.mark.parametrize("name", END_OF_TURN)
@settings(max_examples=60)
@given(conversations)
def test_ids_are_the_templates_and_the_mask_is_each_answer_with_its_end(name, pairs):
    ids, marked, _ = encode(name, [{"role": role, "content": content} for role, content in pairs])
    end = END_OF_TURN[name]  # an answer that spells it out gets it only once
    pairs = [
        (r, text.rstrip().removesuffix(end) if r == "assistant" and text.rstrip().endswith(end) else text)
        for r, text in pairs
    ]
    messages = [{"role": role, "content": content} for role, content in pairs]
    assert ids == tokenizer_for(name).apply_chat_template(messages, date_string="03 Feb 2001", return_dict=False)
    answers = [content.strip() if "llama" in name else content for role, content in pairs if role == "assistant"]
    assert len(marked) == len(answers)
    for found, answer in zip(marked, answers, strict=True):
        # An answer that starts with white space may share a token with the header's line break.
        shares_a_token = answer[:1].isspace() and found == f"\n{answer}{END_OF_TURN[name]}"
        assert shares_a_token or found == answer + END_OF_TURN[name]


def test_llama_gets_one_start_token_and_the_fixed_date():
    ids, _, _ = encode("llama3_2", [turn("user", "q"), turn("assistant", "a")])
    assert (ids[0], ids.count(0)) == (0, 1)
    assert "Today Date: 03 Feb 2001" in tokenizer_for("llama3_2").decode(ids)


@pytest.mark.parametrize("name", ["llama3_2", "llama3_2_training"])
def test_llama_tool_calls_are_encoded_once_and_parallel_ones_become_turns(name):
    calls = turn("assistant", None, ("find", '{"town": "Köln"}'), ("time", "{}"))
    messages = [turn("user", "q") | {"tool_calls": []}, calls, turn("tool", "20"), turn("assistant", "warm")]
    _, marked, counted = encode(name, messages, tools=[{"type": "function", "function": {"name": "find"}}])
    assert marked == [
        '{"name": "find", "parameters": {"town": "Köln"}}<|eot_id|>',
        '{"name": "time", "parameters": {}}<|eot_id|>',
        "warm<|eot_id|>",
    ]
    assert counted == {SPLIT_CALLS: 1}


def test_a_template_that_takes_parallel_calls_keeps_them_in_one_turn():
    _, marked, counted = encode("qwen2_5", [turn("user", "q"), turn("assistant", "so", ("a", '{"x": 1}'), ("b", "{}"))])
    first, second = (
        '\n<tool_call>\n{"name": ' + call + "}\n</tool_call>"
        for call in ('"a", "arguments": {"x": 1}', '"b", "arguments": {}')
    )
    assert (marked, counted) == ([f"so{first}{second}<|im_end|>"], {})


def test_what_a_template_drops_stops_the_run():
    messages = [turn("user", "q"), turn("assistant", "let me look", ("find_town", "{}"))]
    with pytest.raises(BadRow, match="does not render the row's tool calls"):
        encode("smollm2", messages)
    with pytest.raises(BadRow, match="does not render the row's `tools`"):
        encode("smollm2", [messages[0], turn("assistant", "no")], tools=[{"function": {"name": "find_town"}}])
    with pytest.raises(BadRow, match=r"text beside its tool calls.*drop_text_beside_calls=true"):
        encode("llama3_2", messages)
    template, counted = template_of(tokenizer_for("llama3_2"), CollatorConfig(drop_text_beside_calls=True)), Counter()
    assert "look" not in template.render(read_conversation(messages, Fields({}), ""), counted).text
    assert counted == {compatibility.TEXT_BESIDE_CALLS: 1}


def test_a_template_that_rewrites_earlier_turns_is_rendered_whole():
    messages = [
        {"role": "user", "content": "one <|im_end|>\n<|im_start|>assistant\n?"},
        {"role": "assistant", "content": "<think>\nhm\n</think>\n\nfirst"},
        {"role": "user", "content": "two"},
        {"role": "assistant", "content": "<think>\nah\n</think>\n\nsecond"},
    ]
    ids, marked, counted = encode("qwen3", messages)
    assert ids == tokenizer_for("qwen3").apply_chat_template(messages, return_dict=False)
    assert marked == ["first<|im_end|>", "<think>\nah\n</think>\n\nsecond<|im_end|>"]
    assert counted == {compatibility.LOST_REASONING: 1}


def test_a_system_prompt_that_mistral_loses_is_reported():
    messages = [
        turn("system", "zebra"),
        turn("user", "q"),
        turn("assistant", "a"),
        turn("user", "r"),
        turn("assistant", "b"),
    ]
    ids, marked, counted = encode("mistral", messages)
    assert [text.strip() for text in marked] == ["a</s>", "b</s>"]
    assert "zebra" in tokenizer_for("mistral").decode(ids) or counted == {compatibility.LOST_PROMPT: 1}


@pytest.mark.parametrize(
    "file", ["openai_tool_calls.jsonl", "openai_tool_calls_multiturn.jsonl", "openai_toy_chat.jsonl"]
)
def test_real_conversations_get_the_mask_of_trls_generation_tags(file):
    if not (SHARED / "data" / file).exists():
        pytest.skip("the public data is not here")
    tagged = tokenizer_for("llama3_2_training")
    template, encoder = ChatTemplate(tokenizer_for("llama3_2"), DAY, "llama"), ChatEncoder(tagged)
    rows = [json.loads(line) for line in (SHARED / "data" / file).read_text(encoding="utf-8").splitlines()]
    rows = [row for row in rows if all(len(message.get("tool_calls") or []) < 2 for message in row["messages"])][:5]
    assert rows
    for row in rows:
        conversation = read_conversation(row["messages"], Fields(row), "messages")
        ids, mask = encoder(template.render(conversation, Counter()))
        expected = tagged.apply_chat_template(
            conversation.messages,
            conversation.tools,
            date_string="03 Feb 2001",
            return_assistant_tokens_mask=True,
            return_dict=True,
        )
        assert (ids.tolist(), mask.tolist()) == (expected["input_ids"], expected["assistant_masks"])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "could not learn to stop"),
        ("{{ 1 +", "fails"),
    ],
)
def test_an_unusable_template_is_named(template, message):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(UserError, match=message) as raised:
        ChatTemplate(tokenizer, DAY, "that/model")
    assert "that/model" in str(raised.value)


@pytest.mark.parametrize(
    ("name", "end"),
    [
        *((name, "<|eot_id|>") for name in ("llama3", "llama3_1")),
        *((name, "<|im_end|>") for name in ("qwen2_5", "qwen2_5_base", "qwen3", "qwen3_instruct_2507")),
        *((name, "</s>") for name in ("mistral", "mistral_v2", "mistral_v3", "mistral_with_tools")),
    ],
)
@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(*[st.lists(st.sampled_from([*PIECES, "</s>", "[/INST]"]), max_size=3)] * 2), min_size=1, max_size=3
    )
)
def test_each_kind_of_template_masks_its_answers_whatever_the_text_spells(name, end, exchanges):
    messages = [
        {"role": role, "content": f"<{number}{''.join(pieces)}>"}
        for number, exchange in enumerate(exchanges)
        for role, pieces in zip(("user", "assistant"), exchange, strict=True)
    ]
    ids, marked, counted = encode(name, messages)
    assert ids == tokenizer_for(name).apply_chat_template(messages, return_dict=False)
    expected = [message["content"] + end for message in messages[1::2]]
    if name == "qwen3":  # the model must write the empty reasoning that the template gives the last answer
        expected[-1] = "<think>\n\n</think>\n\n" + expected[-1]
    # After `[/INST]` the model writes the space too, where the template has one.
    assert [text.removeprefix(" ") if end == "</s>" else text for text in marked] == expected
    assert not counted


def test_call_ids_are_rewritten_only_for_a_template_that_refuses_them():
    calls = [{"id": f"call_{name}", "function": {"name": name}} for name in "ab"]
    replies = [{"role": "tool", "tool_call_id": f"call_{name}", "content": name.upper()} for name in "ba"]
    messages = [turn("system", "zebra"), turn("user", "q"), {"role": "assistant", "tool_calls": calls}, *replies]
    messages += [turn("assistant", "so"), turn("user", "r"), turn("assistant", "end")]
    ids, marked, counted = encode("mistral_with_tools", messages, tools=[{"function": {"name": "a"}}])
    assert marked == ["[TOOL_CALLS] a:call00001 b:call00002</s>", " so</s>", " end</s>"]
    assert "call00002=B[/TOOL_RESULTS][TOOL_RESULTS]call00001=A" in tokenizer_for("mistral").decode(ids)
    assert counted == {NEW_CALL_IDS: 1, compatibility.LOST_PROMPT: 1}
    assert encode("qwen2_5", messages)[2] == {}


def test_a_template_that_moves_text_between_plain_markers_is_refused_and_not_guessed_at():
    tokenizer = byte_tokenizer()  # `[INST]` is no token here
    tokenizer.chat_template, tokenizer.bos_token = tokenizer_for("mistral_with_tools").chat_template, "<|im_start|>"
    conversation = read_conversation(
        [turn("system", "zebra"), turn("user", "q"), turn("assistant", "a")], Fields({}), ""
    )
    with pytest.raises(BadRow, match="cannot find the assistant's turns"):
        ChatTemplate(tokenizer, DAY, "").render(conversation, Counter())


def test_reasoning_that_a_template_leaves_out_is_counted():
    messages = [turn("user", "q"), turn("assistant", "a") | {"reasoning_content": "because"}]
    assert encode("qwen3", messages)[1:] == (["<think>\nbecause\n</think>\n\na<|im_end|>"], {})
    assert encode("qwen2_5", messages)[1:] == (["a<|im_end|>"], {compatibility.LOST_REASONING: 1})
