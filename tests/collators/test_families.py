"""Published chat templates give the ids of `apply_chat_template`, and the targets that are spelt out here."""

import itertools
import json
import re
import subprocess
import sys
from collections import Counter

import pytest

from horizonlm_base.errors import UserError
from collators.chat.compatibility import LOST_REASONING
from collators.chat.template import OTHER_START
from collators.horizon import HorizonCollator
from collators.preference import PreferenceCollator
from collators.prompts import PromptCollator
from collators.sft import SFTCollator
from collators.sources.base import Record
from collators.unused import FIELD, unused_notice
from horizonlm_store.model_files import generation_settings
from tests.support.templates import R1_END, published, tokenizer_for

END, EOS, EMPTY = "<|im_end|>", "<|endoftext|>", "<think>\n\n</think>\n\n"
GEMMA4 = ["gemma4", *(f"gemma4_v{n}" for n in range(2, 11))]
QWEN3 = ["qwen3", "qwen3_v2"]  # the MoE models have the same
QWEN3_5 = ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_6_v2"]
OLMO3_INSTRUCT = ["olmo3_instruct", "olmo3_instruct_v2", "olmo3_instruct_v3"]
OLMO3_THINK = ["olmo3_think", "olmo3_think_v2", "olmo3_think_v3"]
PHI = ["phi3", "phi3_5", "phi4_mini", "phi4_mini_reasoning"]
TARGETS = {
    "gemma3": ["<b>one<end_of_turn>", "two<end_of_turn>"],
    **{name: ["<b>one<turn|>", "two<turn|>"] for name in GEMMA4},
    **{name: [f"<b>one{END}", f"{EMPTY}two{END}"] for name in [*QWEN3, "qwen3_instruct_2507_v2"]},
    # The prompt ends with `<think>\n`, and one token holds both line breaks.
    **{name: [f"<b>one{END}", f"\n\n</think>\n\ntwo{END}"] for name in [*QWEN3_5, "qwen3_thinking_2507"]},
    **{name: [f"\n\n</think>\n\n{text}{END}" for text in ("<b>one", "two")] for name in ("qwen3_8", "qwen3_8_v2")},
    **{name: [f"<b>one{END}", f"two{END}"] for name in ("qwen3_5_nothink", "qwen3_instruct_2507", "phi4")},
    **{name: [f"<b>one{END}", f"two{EOS}"] for name in OLMO3_INSTRUCT + OLMO3_THINK},
    **{name: ["<b>one<|end|>", "two<|end|>"] for name in PHI},
    "mistral": [" <b>one</s>", " two</s>"],  # these two are Mixtral's
    **{name: ["<b>one</s>", "two</s>"] for name in ("mistral_v3", "ministral3")},
    "granite3": ["<b>one<|end_of_text|>", "two<|end_of_text|>"],
    "qwen3_coder_next": [f"<b>one{END}", f"two{END}"],
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "lookup",
            "description": "Finds.",
            "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "What."}}},
        },
    }
]


def user(text):
    return {"role": "user", "content": text}


def answer(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def tool_chat(text="", **fields):
    calls = [{"id": f"c{x}", "type": "function", "function": {"name": "lookup", "arguments": {"x": x}}} for x in (1, 2)]
    replies = [{"role": "tool", "tool_call_id": f"c{x}", "content": f"reply {x}"} for x in (1, 2)]
    return [user("q"), answer(text, tool_calls=calls, **fields), *replies, answer("done", **fields)]


def system_for(name):
    return [{"role": "system", "content": "Be brief."}] * (name != "mistral_v3")  # which refuses one


def collate(tokenizer, row, kind=SFTCollator, **keys):
    notices = Counter()
    examples = kind(kind.Keys(max_length=9000, **keys), tokenizer)([Record("row", row.copy)], notices)
    del notices[unused_notice(FIELD, "tool_call_id")]  # bookkeeping, which few templates write
    return examples, notices


def ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def whole(tokenizer, messages, tools=None, **arguments):
    """The text of each run of targets, and the notices."""
    row = {"messages": messages, "tools": tools}
    (example,), notices = collate(tokenizer, row, example_per_turn=False, template_arguments=arguments)
    assert example.tokens.tolist() == ids(tokenizer, messages, tools=tools, **arguments)
    places = enumerate(example.targets.sources + 1)
    runs = itertools.groupby(places, lambda pair: pair[1] - pair[0])
    return [tokenizer.decode([example.tokens[place] for _, place in run]) for _, run in runs], notices


def per_turn(tokenizer, messages, tools=None, served=None, **arguments):
    """The targets of each example. What is before them must be the prompt for the `served` messages."""
    row = {"messages": messages, "tools": tools}
    examples, notices = collate(tokenizer, row, example_per_turn=True, template_arguments=arguments)
    turns = [n for n, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight", 1)]
    for turn, example in zip(turns, examples, strict=True):
        prompt = ids(tokenizer, (served or messages)[:turn], tools=tools, add_generation_prompt=True, **arguments)
        assert example.tokens.tolist() == prompt + example.targets.ids.tolist()
    assert not notices
    return [tokenizer.decode(example.targets.ids) for example in examples]


def check_pair_and_prompt(tokenizer, messages, **arguments):
    row = {"prompt": messages, "chosen": "yes", "rejected": "no"}
    (pair,), _ = collate(tokenizer, row, PreferenceCollator, template_arguments=arguments)
    for side, text in enumerate(("yes", "no")):
        tokens = pair.tokens[(pair.branches == 0) | (pair.branches == side + 1)].tolist()
        scored = pair.targets.ids[pair.targets.groups == side].tolist()
        served = ids(tokenizer, messages, add_generation_prompt=True, **arguments) + scored
        assert tokens in (served, ids(tokenizer, [*messages, answer(text)], **arguments)[: len(tokens)])
        assert tokenizer.decode(tokens).startswith(tokenizer.decode(served[: -len(scored)]))
        assert re.fullmatch(rf"[\s<>/think]*{text}<[^<]+>", tokenizer.decode(scored))
    (prompt,), _ = collate(tokenizer, {"prompt": messages}, PromptCollator, template_arguments=arguments)
    assert prompt.tokens.tolist() == ids(tokenizer, messages, add_generation_prompt=True, **arguments)


def stops(tokenizer):
    end = SFTCollator(SFTCollator.Keys(), tokenizer).template.end_of_turn
    return set(tokenizer.convert_ids_to_tokens(generation_settings([], tokenizer, end)["eos_token_id"]))


@pytest.mark.parametrize("name", TARGETS)
def test_a_chat_a_pair_and_a_prompt(name):
    tokenizer, chat = tokenizer_for(name), [user("q"), answer("<b>one"), user("r"), answer("two")]
    assert whole(tokenizer, chat)[0] == whole(tokenizer, system_for(name) + chat)[0] == TARGETS[name]
    check_pair_and_prompt(tokenizer, system_for(name) + chat[:3])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma3", {"<eos>", "<end_of_turn>"}),
        *((name, {"<eos>", "<turn|>", "<|tool_response>"}) for name in ("gemma4", "gemma4_v5", "gemma4_v10")),
        *((name, {END}) for name in ("qwen3", "qwen3_5_think", "phi4")),
        *((name, {END, EOS}) for name in ("olmo3_instruct", "olmo3_think")),
        *((name, {"<|end|>", EOS}) for name in PHI),
        ("mistral", {"</s>"}),
    ],
)
def test_stop_tokens(name, expected):
    assert stops(tokenizer_for(name)) == expected


@pytest.mark.parametrize("name", QWEN3 + QWEN3_5)
def test_qwen_with_thinking_on_and_off(name):
    tokenizer, opening = tokenizer_for(name), "<think>\n" if name in QWEN3 else ""
    plain = [user("q"), answer("one"), user("r"), answer("two")]
    assert whole(tokenizer, plain, enable_thinking=False) == ([f"one{END}", f"two{END}"], {OTHER_START: 1})
    assert per_turn(tokenizer, plain, enable_thinking=False) == [f"one{END}", f"two{END}"]
    assert per_turn(tokenizer, plain[:2], enable_thinking=True) == [f"{opening}\n</think>\n\none{END}"]
    check_pair_and_prompt(tokenizer, plain[:3], enable_thinking=False)

    chat = [user("q"), answer("<think>\nhm\n</think>\n\none"), user("r"), answer("two", reasoning_content="hm")]
    targets = [f"{opening}hm\n</think>\n\n{text}{END}" for text in ("one", "two")]
    marked, notices = whole(tokenizer, chat, enable_thinking=True)
    assert (marked, notices[LOST_REASONING]) == ([f"one{END}", targets[1]], 1)
    assert per_turn(tokenizer, chat, enable_thinking=True) == targets
    assert whole(tokenizer, chat[2:], enable_thinking=False)[1] == {OTHER_START: 1}
    with pytest.raises(UserError, match=r"message 2 has reasoning.*enable_thinking=true"):
        per_turn(tokenizer, chat, enable_thinking=False)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_moved_to_where_the_template_reads_it(field):
    chat = [user("q"), answer("one", **{field: "hm"}), user("r"), answer("two", **{field: "ah"})]
    assert per_turn(tokenizer_for("qwen3_5_think"), chat) == [f"hm\n</think>\n\none{END}", f"ah\n</think>\n\ntwo{END}"]
    served = [user("q"), answer("<think>\nhm\n</think>\n\none"), user("r")]
    assert per_turn(tokenizer_for("olmo3_think"), chat, served=served)[1] == f"\nah\n</think>\n\ntwo{EOS}"
    assert whole(tokenizer_for("olmo3_think"), chat)[1][LOST_REASONING] == 2


def test_a_block_in_content_that_the_template_takes_for_the_answer_is_reported_or_moved():
    tokenizer, chat = tokenizer_for("qwen3_8"), [user("q"), answer("<think>hm</think>one")]
    assert whole(tokenizer, chat)[1] == {OTHER_START: 1}
    assert per_turn(tokenizer, chat) == [f"hm\n</think>\n\none{END}"]


def test_only_the_selected_turns_become_examples():
    tokenizer = tokenizer_for("qwen3_instruct_2507")
    chat = [user("q"), answer("one"), user("r"), answer("two", weight=0), user("s"), answer("three"), user("bye")]
    assert per_turn(tokenizer, chat) == [f"one{END}", f"three{END}"]
    (last,), _ = collate(tokenizer, {"messages": chat}, example_per_turn=True, loss_on="last_turn")
    assert tokenizer.decode(last.targets.ids) == f"three{END}"
    with pytest.raises(ValueError, match="many times"):
        SFTCollator.Keys(example_per_turn=True, loss_on="all")


@pytest.mark.parametrize("name", GEMMA4)
def test_gemma4_with_thinking_on_and_off(name):
    tokenizer = tokenizer_for(name)
    plain = [user("q"), answer("one"), user("r"), answer("two")]
    assert (
        per_turn(tokenizer, plain) == whole(tokenizer, plain, enable_thinking=True)[0] == ["one<turn|>", "two<turn|>"]
    )
    assert whole(tokenizer, plain)[1] == ({OTHER_START: 2} if name in GEMMA4[5:] else {})
    check_pair_and_prompt(tokenizer, plain[:3], enable_thinking=True)

    chat = [user("q"), answer("<|channel>thought\nhm\n<channel|>one"), user("r"), answer("two", reasoning="hm")]
    if name in ("gemma4_v5", "gemma4_v10"):
        targets = [f"<|channel>thought\nhm\n<channel|>{text}<turn|>" for text in ("one", "two")]
        assert whole(tokenizer, chat, enable_thinking=True) == (["one<turn|>", targets[1]], {LOST_REASONING: 1})
        assert per_turn(tokenizer, chat, enable_thinking=True) == targets
    else:
        assert whole(tokenizer, chat, enable_thinking=True)[1][LOST_REASONING] == 2
        with pytest.raises(UserError, match="does not write the reasoning of message 2"):
            per_turn(tokenizer, chat, enable_thinking=True)


@pytest.mark.parametrize("name", OLMO3_THINK)
def test_olmo3_think_is_given_the_start_of_its_reasoning(name):
    tokenizer = tokenizer_for(name)
    chat = [user("q"), answer("<think>hm</think>one"), user("r"), answer("<think>ah</think>two")]
    assert whole(tokenizer, chat) == ([f"hm</think>one{END}", f"ah</think>two{EOS}"], {})
    chat += [user("s"), answer("three")]
    assert per_turn(tokenizer, chat) == [f"hm</think>one{EOS}", f"ah</think>two{EOS}", f"</think>three{EOS}"]


QWEN_CALLS = "\n".join(f'<tool_call>\n{{"name": "lookup", "arguments": {{"x": {x}}}}}\n</tool_call>' for x in (1, 2))
XML_CALLS = "\n".join(
    f"<tool_call>\n<function=lookup>\n<parameter=x>\n{x}\n</parameter>\n</function>\n</tool_call>" for x in (1, 2)
)
GEMMA_CALLS = "".join(f"<|tool_call>call:lookup{{x:{x}}}<tool_call|>" for x in (1, 2))


@pytest.mark.parametrize("name", QWEN3 + QWEN3_5)
def test_qwen_tool_calls(name):
    tokenizer, chat = tokenizer_for(name), tool_chat(reasoning_content="hm")
    opening, calls = ("<think>\n", QWEN_CALLS) if name in QWEN3 else ("", XML_CALLS)
    targets = [f"{opening}hm\n</think>\n\n{text}{END}" for text in (calls, "done")]
    assert whole(tokenizer, chat, TOOLS, enable_thinking=True) == (targets, {})
    assert per_turn(tokenizer, chat, TOOLS, enable_thinking=True) == targets
    later = whole(tokenizer, [*chat, user("r"), answer("two")], TOOLS, enable_thinking=False)[0]
    assert later == [calls + END, f"done{END}", f"two{END}"]


@pytest.mark.parametrize("name", GEMMA4)
def test_gemma4_tool_calls(name):
    tokenizer, chat = tokenizer_for(name), [*tool_chat(), user("r"), answer("two")]
    end = "<turn|>" if name in ("gemma4_v2", "gemma4_v6") else "<|tool_response>"
    targets = [GEMMA_CALLS + end, "done<turn|>", "two<turn|>"]
    assert whole(tokenizer, chat, TOOLS)[0] == per_turn(tokenizer, chat, TOOLS) == targets


@pytest.mark.parametrize("name", ["gemma4_v5", "gemma4_v10"])
def test_gemma4_reasons_between_calls(name):
    tokenizer, chat = tokenizer_for(name), tool_chat(reasoning_content="hm")
    targets = [f"<|channel>thought\nhm\n<channel|>{GEMMA_CALLS}<|tool_response>", "hm\n<channel|>done<turn|>"]
    assert whole(tokenizer, chat, TOOLS, enable_thinking=True) == (targets, {})
    assert per_turn(tokenizer, chat, TOOLS, enable_thinking=True) == targets
    with pytest.raises(UserError, match="message 2 has text beside its tool calls"):
        per_turn(tokenizer, tool_chat("Let me see."), TOOLS)


@pytest.mark.parametrize("name", OLMO3_INSTRUCT)
def test_olmo3_tool_calls(name):
    calls = "<function_calls>lookup(x=1)\nlookup(x=2)</function_calls>"
    assert whole(tokenizer_for(name), tool_chat(), TOOLS) == ([calls + END, f"done{EOS}"], {})


@pytest.mark.parametrize("name", ["ministral3", "ministral_medium"])
def test_ministral_reasons_between_its_own_tokens_and_calls_tools(name):
    tokenizer = tokenizer_for(name, published("mistral_medium_3_5") if name == "ministral_medium" else None)
    calls = "".join(f'[TOOL_CALLS]lookup[ARGS]{{"x": {x}}}' for x in (1, 2))
    assert whole(tokenizer, tool_chat(), TOOLS) == ([f"{calls}</s>", "done</s>"], {})
    for chat in (tool_chat(reasoning_content="hm"), [*tool_chat(thinking="hm")[:-1], answer("<think>hm</think>done")]):
        examples, _ = collate(tokenizer, {"messages": chat, "tools": TOOLS})
        learnt = "".join(tokenizer.decode(each.targets.ids) for each in examples)
        assert learnt == f"[THINK]hm[/THINK]{calls}</s>[THINK]hm[/THINK]done</s>"


@pytest.mark.parametrize("name", ["phi3", "phi4", "olmo3_think", "granite3"])
def test_calls_that_a_template_lacks_stop_the_run(name):
    with pytest.raises(UserError, match=r"does not render the row's tool calls.*data.collator.chat_template"):
        collate(tokenizer_for(name), {"messages": tool_chat()})


@pytest.mark.parametrize(
    ("name", "opening", "end"),
    [
        ("qwen3", "<think>\n", END),
        ("qwen3_5_think", "", END),
        ("smollm2", "<think>\n", END),
        ("deepseek_r1_distill", "", R1_END),
        ("deepseek_r1_distill_v2", "<think>\n", R1_END),
    ],
)
@pytest.mark.parametrize("in_a_field", [True, False])
def test_by_default_all_reasoning_is_trained_after_the_prompt_that_a_server_builds(name, opening, end, in_a_field):
    tokenizer, chat, inline = tokenizer_for(name), [], []
    for question, thought, text in (("q", "hm", "one"), ("r", "ah", "two")):
        inline += [user(question), answer(f"<think>\n{thought}\n</think>\n\n{text}")]
        chat += [user(question), answer(text, reasoning_content=thought) if in_a_field else inline[-1]]
    examples, _ = collate(tokenizer, {"messages": chat})
    learnt = "".join(tokenizer.decode(example.targets.ids) for example in examples)
    assert learnt == f"{opening}hm\n</think>\n\none{end}{opening}ah\n</think>\n\ntwo{end}"
    prompt = ids(tokenizer, inline[:3], add_generation_prompt=True)
    assert examples[-1].tokens.tolist()[: len(prompt)] == prompt
    (pair,), _ = collate(tokenizer, {"prompt": chat[:1], "chosen": chat[1:2], "rejected": chat[3:]}, PreferenceCollator)
    assert tokenizer.decode(pair.targets.ids) == learnt


def test_an_episode_with_reasoning_learns_each_answer_and_each_other_token_once():
    tokenizer, chat = tokenizer_for("qwen3"), [user("q"), answer("one", thinking="hm"), user("r"), answer("two")]
    examples = HorizonCollator(HorizonCollator.Keys(), tokenizer, 0.5)(
        [Record("row", {"messages": chat}.copy)], Counter()
    )

    def learnt(weight):
        return "".join(tokenizer.decode(each.targets.ids[each.targets.weights == weight]) for each in examples)

    assert learnt(1) == f"<think>\nhm\n</think>\n\none{END}{EMPTY}two{END}"
    assert (learnt(0.5).count("\nq<"), learnt(0.5).count("\nr<")) == (1, 1)


def test_a_system_message_that_only_a_prompt_has_is_trained_with():
    tokenizer = tokenizer_for("mistral_with_tools")
    chat = [{"role": "system", "content": "zebra"}, user("q"), answer("one"), user("r"), answer("two")]
    examples, _ = collate(tokenizer, {"messages": chat})
    assert ["zebra" in tokenizer.decode(each.tokens) for each in examples] == [True, True]
    deaf = tokenizer_for("smollm2", "{% for m in messages[1:] %}{{ m.content }}<|im_end|>{% endfor %}")
    with pytest.raises(UserError, match="does not render message 1, of the system"):
        collate(deaf, {"messages": chat})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((name, "") for name in GEMMA4 if name not in ("gemma4_v2", "gemma4_v6")),
        ("gemma4_v5", "So."),
        ("gemma4_v10", "So."),
    ],
)
def test_gemma4_has_the_mask_of_trls_generation_tags(name, text):
    chat = [*tool_chat(text), user("r"), answer("two")]
    (example,), _ = collate(
        tokenizer_for(name),
        {"messages": chat, "tools": TOOLS},
        example_per_turn=False,
        template_arguments={"enable_thinking": True},
    )
    tagged = tokenizer_for(f"{name}_training")
    expected = tagged.apply_chat_template(chat, TOOLS, enable_thinking=True, return_assistant_tokens_mask=True)
    tokens, mask = expected["input_ids"], expected["assistant_masks"]
    assert example.tokens.tolist() == tokens
    # TRL also trains on the line break after a turn, which a model that has stopped never writes.
    end = tagged.convert_tokens_to_ids("<turn|>")
    assert example.targets.sources.tolist() == [n for n in range(len(mask) - 1) if mask[n + 1] and tokens[n] != end]


def from_the_hub(user_env, model, file):
    script = f"from huggingface_hub import hf_hub_download as get; print(open(get({model!r}, {file!r})).read(), end='')"
    return subprocess.check_output([sys.executable, "-c", script], env=user_env, text=True)


@pytest.mark.peer
def test_olmo2(user_env):
    config = json.loads(from_the_hub(user_env, "allenai/OLMo-2-0425-1B-Instruct", "tokenizer_config.json"))
    tokenizer = tokenizer_for("olmo2", config["chat_template"])
    chat = [*system_for("olmo2"), user("q"), answer("one"), user("r"), answer("two")]
    assert whole(tokenizer, chat)[0] == per_turn(tokenizer, chat) == [f"one{EOS}", f"two{EOS}"]
    assert stops(tokenizer) == {EOS}
    check_pair_and_prompt(tokenizer, chat[:-1])


@pytest.mark.peer
def test_granite_4(user_env):
    tokenizer = tokenizer_for("granite4", from_the_hub(user_env, "ibm-granite/granite-4.0-350m", "chat_template.jinja"))
    chat, end = [*tool_chat(), user("r"), answer("two")], "<|end_of_text|>"
    targets = [QWEN_CALLS + end, f"done{end}", f"two{end}"]
    assert whole(tokenizer, chat, TOOLS)[0] == per_turn(tokenizer, chat, TOOLS) == targets
    assert stops(tokenizer) == {end}
    check_pair_and_prompt(tokenizer, chat[-2:-1])


@pytest.mark.peer
def test_smollm3(user_env):
    template = from_the_hub(user_env, "HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")
    tokenizer = tokenizer_for("smollm3", template.replace('strftime_now("%d %B %Y")', '"26 July 2024"'))
    plain = [*system_for("smollm3"), user("q"), answer("one"), user("r"), answer("two")]
    targets = [f"one{END}", f"two{END}"]
    assert whole(tokenizer, plain, TOOLS, enable_thinking=False) == (targets, {})
    assert per_turn(tokenizer, plain, enable_thinking=False) == targets
    chat = [user("q"), answer("<think>\nhm\n</think>\none"), user("r"), answer("<think>\nah\n</think>\ntwo")]
    assert whole(tokenizer, chat)[0] == per_turn(tokenizer, chat) == [each["content"] + END for each in chat[1::2]]
    with pytest.raises(UserError, match="message 2 has reasoning"):
        per_turn(tokenizer, chat, enable_thinking=False)
    assert whole(tokenizer, chat, enable_thinking=False)[1] == {OTHER_START: 2}
    with pytest.raises(UserError, match="does not render the row's tool calls"):
        whole(tokenizer, tool_chat("so"), TOOLS)
    assert stops(tokenizer) == {END}
    for thinks in (True, False):
        check_pair_and_prompt(tokenizer, plain[:-1], enable_thinking=thinks)
