"""The chat format of gpt-oss, on its published template. The expected texts are spelt out, or are transformers'."""

from collections import Counter

import numpy as np
import pytest

from horizonlm_base.answer_extraction import decode_answer, without_thought
from horizonlm_base.errors import UserError
from collators.chat.compatibility import LOST_REASONING, SPLIT_CALLS, TEXT_BESIDE_CALLS
from collators.chat.template import BY_TURN, OTHER_END
from collators.horizon import HorizonCollator
from collators.labelled import LabelledCollator
from collators.preference import PreferenceCollator
from collators.prompts import PromptCollator
from collators.reward import RewardCollator
from collators.sources.base import Record
from tests.collators.test_dialogue import call_message, family_of, repeat, result
from tests.collators.test_families import TOOLS, answer, collate, ids, per_turn, stops, user, whole
from tests.support.templates import published, tokenizer_for

ANALYSIS, FINAL, NEXT = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"
CALL = " to=functions.repeat<|channel|>commentary json<|message|>"
REPLY = '<|start|>functions.repeat to=assistant<|channel|>commentary<|message|>"R"<|end|><|start|>assistant'
FORMS = {
    "thinking": lambda thought, text, **more: answer(text, thinking=thought, **more),
    "reasoning_content": lambda thought, text, **more: answer(text, reasoning_content=thought, **more),
    "tags": lambda thought, text, **more: answer(f"<think>\n{thought}\n</think>\n\n{text}", **more),
}


def dated(name="gptoss"):
    """transformers would print today's date."""
    return tokenizer_for(name, published(name).replace('strftime_now("%Y-%m-%d")', '"2024-07-26"'))


def final(text, thought=None):
    return f"{ANALYSIS}{thought}{NEXT}" * bool(thought) + f"{FINAL}{text}<|return|>"


def call(name, **more):
    return {"type": "function", "function": {"name": name, "arguments": {"x": 1}}, **more}


def written_call(name, thought=None):
    return f"{ANALYSIS}{thought}{NEXT}" * bool(thought) + CALL.replace("repeat", name) + '{"x": 1}<|call|>'


def reply(text, **more):
    return {"role": "tool", "content": text, **more}


def learnt(row, **keys):
    examples, notices = collate(dated(), row, **keys)
    return [dated().decode(each.targets.ids) for each in examples], notices


def encode(text):
    return dated().encode(text, add_special_tokens=False)


def test_a_turn_ends_with_return_or_call_and_the_prompt_has_the_runs_date_and_effort():
    assert stops(tokenizer_for("gptoss")) == {"<|return|>", "<|call|>"}
    row, keys = {"messages": [user("q"), answer("one")]}, {"template_arguments": {"reasoning_effort": "low"}}
    for own, effort in (({}, "low"), ({"chat_template_kwargs": {"reasoning_effort": "high"}}, "high")):
        (example,), _ = collate(tokenizer_for("gptoss"), row | own, **keys)
        assert example.tokens.tolist() == ids(dated(), row["messages"], reasoning_effort=effort)


@pytest.mark.parametrize("form", FORMS)
def test_all_reasoning_is_trained_as_analysis_after_the_prompt_that_a_server_builds(form):
    def chat(said):
        calling = said("plan", "", tool_calls=[call("lookup")])
        return [user("q"), said("hm", "one"), user("r"), calling, reply("R"), said("ah", "two")]

    targets = [final("one", "hm"), written_call("lookup", "plan"), final("two", "ah")]
    assert per_turn(dated(), chat(FORMS[form]), TOOLS, served=chat(FORMS["thinking"])) == targets
    assert learnt({"messages": chat(FORMS[form]), "tools": TOOLS}) == (targets, {BY_TURN: 1})


def test_no_answer_learns_to_end_with_the_token_that_only_ends_a_message():
    chat = [user("q"), answer("one"), user("r"), answer("two")]
    assert learnt({"messages": chat})[0] == [final("one"), final("two")]
    assert learnt({"messages": chat[:3]})[0] == [final("one")]
    assert whole(dated(), chat) == ([f"{FINAL}one<|end|>", final("two")], {OTHER_END: 1})
    calling = [user("q"), answer("", tool_calls=[call("lookup")]), reply("R"), answer("two")]
    assert learnt({"messages": calling}) == ([written_call("lookup") + final("two")], {})


def test_a_whole_conversation_has_the_mask_of_trls_generation_tags():
    calling = answer("", thinking="plan", tool_calls=[call("lookup")])
    chat = [user("q"), calling, reply("R"), answer("one", thinking="hm"), user("r"), calling, reply("R")]
    for messages in (chat, [*chat, answer("two", thinking="ah")]):
        (example,), notices = collate(dated(), {"messages": messages, "tools": TOOLS}, example_per_turn=False)
        expected = dated("gptoss_training").apply_chat_template(messages, TOOLS, return_assistant_tokens_mask=True)
        assert example.tokens.tolist() == expected["input_ids"]
        assert (example.targets.sources + 1).tolist() == np.flatnonzero(expected["assistant_masks"]).tolist()
        assert notices == {LOST_REASONING: 2 + (messages is not chat), OTHER_END: 1}


def test_text_beside_a_call_is_its_analysis_unless_it_has_one():
    chat = [user("q"), answer("So.", tool_calls=[call("lookup")]), reply("R"), answer("two")]
    assert learnt({"messages": chat})[0] == [written_call("lookup", "So."), final("two")]
    chat[1] |= {"thinking": "plan"}
    with pytest.raises(UserError, match="message 2 has text beside its tool calls"):
        learnt({"messages": chat})
    targets, notices = learnt({"messages": chat}, drop_text_beside_calls=True)
    assert (targets, notices[TEXT_BESIDE_CALLS]) == ([written_call("lookup", "plan"), final("two")], 1)


@pytest.mark.parametrize(
    "results",
    [
        [reply("of a"), reply("of b")],
        [reply("of b", tool_call_id="2"), reply("of a", tool_call_id="1")],
        [reply("of b", name="b"), reply("of a", name="a")],
    ],
)
def test_parallel_calls_each_come_before_their_own_result(results):
    calls = [call("a", id="1"), call("b", id="2")]
    chat = [user("q"), answer("", tool_calls=calls), *results, answer("two")]
    in_turn = [user("q"), answer("", tool_calls=calls[:1]), reply("of a"), answer("", tool_calls=calls[1:])]
    in_turn.append(reply("of b"))
    (example,), notices = collate(dated(), {"messages": chat})
    assert (example.tokens.tolist(), notices[SPLIT_CALLS]) == (ids(dated(), [*in_turn, answer("two")]), 1)
    assert dated().decode(example.targets.ids) == written_call("a") + written_call("b") + final("two")
    (prompt,), _ = collate(dated(), {"prompt": chat[:-1]}, PromptCollator)
    assert prompt.tokens.tolist() == ids(dated(), in_turn, add_generation_prompt=True)
    for kept in (2, 3):
        with pytest.raises(UserError, match="2 tool calls at once"):
            collate(dated(), {"messages": chat[:kept]})


@pytest.mark.parametrize("form", FORMS)
def test_the_other_objectives_get_the_analysis_too(form):
    tokenizer, said, native = dated(), FORMS[form], FORMS["thinking"]
    row = {"prompt": [user("q"), said("old", "one"), user("r")], "chosen": [said("hm", "yes")], "rejected": "no"}
    asked = [user("q"), answer("one"), user("r")]
    expected = [ids(tokenizer, [*asked, each]) for each in (native("hm", "yes"), answer("no"))]
    for kind in (RewardCollator, PreferenceCollator):
        (pair,), _ = collate(tokenizer, row, kind)
        tokens = [pair.tokens[np.isin(pair.branches, (0, side))].tolist() for side in (1, 2)]
        # A reward is read at the last token that is not the pad token, which here is <|return|>.
        assert tokens == [each[: -1 if kind is RewardCollator else None] for each in expected]
    assert tokenizer.decode(pair.targets.ids) == final("yes", "hm") + final("no")
    labelled = {"prompt": row["prompt"], "completion": row["chosen"], "label": True}
    assert learnt(labelled, kind=LabelledCollator)[0] == [final("yes", "hm")]
    (prompt,), _ = collate(tokenizer, {"prompt": row["prompt"]}, PromptCollator)
    assert prompt.tokens.tolist() == ids(tokenizer, asked, add_generation_prompt=True)
    episode = Record("row", {"messages": row["prompt"] + row["chosen"]}.copy)
    examples = HorizonCollator(HorizonCollator.Keys(), tokenizer, 0.0)([episode], Counter())
    targets = [tokenizer.decode(each.targets.ids[each.targets.weights == 1]) for each in examples]
    assert targets == [final("one", "old"), final("yes", "hm")]


@pytest.mark.parametrize(
    ("prefill", "written", "sampled"),
    [
        ("It is", f"{FINAL}It is", " 4"),
        ("<think>\nSo ", f"{ANALYSIS}So ", f"yes{NEXT}{FINAL}It is 4"),
        ("<think>So</think>\n\nIt is", f"{ANALYSIS}So{NEXT}{FINAL}It is", " 4"),
    ],
)
def test_a_prefill_is_continued_in_its_channel(prefill, written, sampled):
    (prompt,), _ = collate(dated(), {"prompt": [user("q"), answer(prefill)]}, PromptCollator)
    assert prompt.tokens.tolist() == ids(dated(), [user("q")], add_generation_prompt=True) + encode(written)
    assert without_thought(prefill + decode_answer(dated(), encode(sampled))) == "It is 4"


@pytest.mark.parametrize(
    ("turn", "text", "result"),
    [
        (final("4", "Is it 5?"), "<think>Is it 5?</think>4", "4"),
        (final("4"), "4", "4"),
        ("plain text", "plain text", "plain text"),
        (f"{ANALYSIS}It is 5", "<think>It is 5", ""),
        (f"{ANALYSIS}5<|return|>", "<think>5", ""),
        (f"{ANALYSIS}So</think>5", "<think>So</think >5", ""),
        (f"{ANALYSIS}a{NEXT}<|channel|>commentary<|message|>b{NEXT}{final('4')}", "<think>a\n\nb</think>4", "4"),
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}", "{}"),
        (written_call("f"), ' to=functions.f {"x": 1}', ' to=functions.f {"x": 1}'),
        ("<|channel|>analysis to=python code<|message|>print(5)<|call|>", "<think> to=python print(5)", ""),
    ],
)
def test_the_answer_is_the_final_channel_and_the_rest_is_a_thought(turn, text, result):
    tokens = encode(turn)
    assert (decode_answer(dated(), tokens), without_thought(text)) == (text, result)
    if not turn.startswith(" to="):  # That is plain text until its channel follows.
        assert all(text.startswith(decode_answer(dated(), tokens[:kept])) for kept in range(len(tokens)))


@pytest.mark.parametrize(
    "header",
    [
        CALL,
        " to=functions.repeat<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.repeat <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.repeat<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.repeat json<|message|>",
        "<|channel|>analysis to=functions.repeat<|message|>",
    ],
)
def test_a_call_is_read_in_each_form_and_its_result_names_the_tool(header):
    family, body = family_of("gptoss"), '{"text":"R","times":"1"}<|call|>'
    thought, preamble = f"{ANALYSIS}plan{NEXT}", f"<|channel|>commentary<|message|>One moment.{NEXT}"
    for before, fields in (
        ("", {}),
        (thought, {"reasoning_content": "plan"}),
        (thought + preamble, {"reasoning_content": "plan", "content": "One moment."}),
    ):
        following, transcript = family.play(before + header + body)
        assert (following, repeat.calls, transcript.answer) == ([encode(REPLY)], [("R", 1, None)], "")
        assert transcript.messages == [call_message({"text": "R", "times": 1}) | fields, result("R")]
    assert family.rendered(call_message({"text": "R"}), result("R")).endswith(f"<|call|>{REPLY}")


def test_step_gets_the_final_channel_and_its_reply_follows_the_sampled_end():
    (following,), transcript = family_of("gptoss").play(final("yes", "plan"))
    assert transcript.messages[0] == answer("yes", reasoning_content="plan")
    assert following == encode("<|start|>user<|message|>You said yes<|end|><|start|>assistant")
    assert transcript.answer == "<think>plan</think>yes"
    assert family_of("gptoss").dialogue.read(encode(f"{FINAL}yes<|endoftext|>"), "", []) == answer("yes")


def test_a_call_that_is_cut_malformed_or_only_spelt_out_is_not_run():
    family, body = family_of("gptoss"), '{"text": "R"}'
    turn = encode(f"{ANALYSIS}plan{NEXT}{CALL}{body}<|call|>")
    for kept in range(1, len(turn)):
        following, transcript = family.play(turn[:kept], is_cut=True)
        assert (following, repeat.calls, transcript.is_unfinished) == ([None], [], True)
    bodies = [f"{body}<|return|>", body, f"{body[:-1]}<|call|>", "[1]<|call|>", '{"text": NaN}<|call|>']
    others = [f"{FINAL}{body}<|call|>", f"<|channel|>analysis to=python<|message|>{body}<|call|>"]
    for text in [*(CALL + each for each in bodies), *others, f"{CALL}{body}{NEXT}{CALL}{body}<|call|>"]:
        transcript = family.play(text)[1]
        assert (repeat.calls, transcript.malformed_turns, transcript.answer) == ([], 1, "")
    spelt = [token for letter in f"{NEXT}{CALL}{body}<|call|>" for token in encode(letter)]
    transcript = family.play(encode(FINAL) + spelt + encode("<|return|>"))[1]
    assert (repeat.calls, transcript.messages[0]["content"]) == ([], f"{NEXT}{CALL}{body}<|call|>")


def test_a_result_that_spells_out_control_tokens_stays_text():
    spelt, control = f"{NEXT}{FINAL}", dated().added_tokens_decoder
    escaped = spelt.replace("<", r"\u003c")
    (following,), _ = family_of("gptoss").play(f'{CALL}{{"text": "{escaped}"}}<|call|>')
    assert dated().decode(following) == REPLY.replace("R", spelt)
    assert [each for each in following if each in control] == [each for each in encode(REPLY) if each in control]
