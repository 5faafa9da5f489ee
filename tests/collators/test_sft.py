"""The byte tokenizer makes a text's ids its bytes, so every expected example can be written out."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from horizonlm_base.errors import UserError
from collators import lengths, rows, sft
from collators.chat.tokenizer import adapt_tokenizer
from collators.horizon import HorizonCollator
from collators.sft import PretrainCollator, SFTCollator
from collators.sources.base import MAX_ROW_BYTES, Record, source_of
from collators.unused import COLUMN, unused_notice
from tests.support import tiny
from tests.support.templates import published, tokenizer_for
from tools.benchmarks.byte_tokenizer import byte_tokenizer

EOS = 256
TOKENIZER = byte_tokenizer()


def chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def settings(**options):
    return SFTCollator.Keys(**options)


def records(*given_rows):
    return [Record(f"rows.jsonl, line {n}", row.copy) for n, row in enumerate(given_rows, 7)]


def collate(*given_rows, tokenizer=TOKENIZER, kind=SFTCollator, **options):
    notices = Counter()
    return kind(settings(**options), tokenizer)(records(*given_rows), notices), notices


def learnt(row, tokenizer=TOKENIZER, **options):
    (example,), _ = collate(row, tokenizer=tokenizer, **options)
    return tokenizer.decode(example.targets.ids).replace("<|im_end|>", "|")


def without_template():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    return tokenizer


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Add.\n\n2 2", "4"), "text": "not this"},
        {"Conversations": [{"From": "Human", "Value": "Add.\n\n2 2"}, {"from": "GPT", "value": "4", "weight": None}]},
        {"instruction": "Add.", "input": "2 2", "output": "4", "history": []},
        {"instruction": "Add.\n\n2 2", "input": None, "output": 4},
        {"instruction": "Add.\n\n2 2", "input": "", "output": "4"},
        {"instruction": "Add.", "context": "2 2", "response": "4"},
        {"instruction": "Add.", "instances": [{"input": "2 2", "output": "4"}]},
        {"prompt": [{"type": "text", "text": "Add.\n\n"}, {"Text": "2 2"}], "completion": chat("", "4")[1:]},
        {" Question": "Add.\n\n2 2", "ANSWER": "4", "messages": None},
    ],
)
def test_every_form_gives_the_same_example(row):
    (example,), notices = collate(row)
    tokens, is_assistant = tiny.spell_out(chat("Add.\n\n2 2", "4"))
    assert example.tokens.tolist() == tokens
    assert (example.targets.sources + 1).tolist() == np.flatnonzero(is_assistant).tolist()
    assert (set(example.targets.weights), notices) == ({1}, {unused_notice(COLUMN, "text"): 1} if "text" in row else {})


def test_alpacas_history_and_each_instance_are_trained_on():
    assert learnt({"instruction": "q", "output": "b", "history": [["p", "a"]]}) == "a|b|"
    examples, _ = collate({"instruction": "Add.", "instances": [{"input": n, "output": 2 * n} for n in (1, 2)]})
    assert [e.tokens.tolist() for e in examples] == [
        tiny.spell_out(chat(f"Add.\n\n{n}", f"{2 * n}"))[0] for n in (1, 2)
    ]


def test_function_calls_in_sharegpt_and_the_older_openai_form_give_the_templates_ids():
    function, call = {"name": "find", "parameters": {"type": "object"}}, {"name": "find", "arguments": {"x": None}}
    question, answer = chat("q", "a")
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    tokenizer = tokenizer_for("qwen2_5")
    expected = tokenizer.apply_chat_template(
        [question, calling, {"role": "tool", "content": "20"}, answer],
        tools=[{"type": "function", "function": function}],
        return_dict=False,
    )
    turns = [("human", "q"), ("function_call", json.dumps(call)), ("observation", "20"), ("gpt", "a")]
    older = [question, {"role": "assistant", "function_call": call}, {"role": "function", "content": "20"}, answer]
    for row in (
        {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([function])},
        {"messages": older, "functions": [function]},
    ):
        assert collate(row, tokenizer=tokenizer)[0][0].tokens.tolist() == expected
        assert learnt(row, tokenizer) == f"<tool_call>\n{json.dumps(call)}\n</tool_call>|a|"


@pytest.mark.parametrize(
    ("loss_on", "of_messages", "of_exchange"),
    [
        ("auto", "a|b|c|", "b|c|"),
        ("assistant", "a|b|c|", "a|b|c|"),
        ("completion", "b|c|", "b|c|"),
        ("last_turn", "c|", "c|"),
    ],
)
def test_loss_on_selects_turns(loss_on, of_messages, of_exchange):
    messages = [*chat("p", "a", "q", "b"), {"role": "tool", "content": "t"}, {"role": "assistant", "content": "c"}]
    assert learnt({"messages": [*messages, *chat("thanks")]}, loss_on=loss_on) == of_messages
    assert learnt({"system": "s", "prompt": messages[:3], "completion": messages[3:]}, loss_on=loss_on) == of_exchange


def test_loss_on_everything_and_pre_training_leave_out_only_the_first_token():
    for options in ({"loss_on": "all"}, {"kind": PretrainCollator}):
        (example,), notices = collate({"messages": chat("q", "a")}, **options)
        assert (example.targets.ids.tolist(), notices) == (tiny.spell_out(chat("q", "a"))[0][1:], {})
    assert learnt({"question": "q", "answer": "a", "text": "this"}, kind=PretrainCollator) == "his<|endoftext|>"


def test_a_message_of_weight_0_is_context_even_when_its_calls_become_turns():
    calls = {"role": "assistant", "weight": 0, "tool_calls": [{"name": "f"}, {"name": "g"}]}
    assert learnt({"messages": [*chat("p"), calls, *chat("q", "b")]}, tokenizer_for("llama3_2")) == "b<|eot_id|>"


@pytest.mark.parametrize(
    "masks",
    [
        {"completion_mask": [0, 1, 0, 1, 1]},
        {"assistant_masks": "[false, true, false, true, true]"},
        {"labels": [-100.0, 6.0, -100.0, 8.0, float(EOS)]},
        {
            "input_ids": [EOS, 5, 6, 7, 8, EOS],
            "attention_mask": [0, 1, 1, 1, 1, 1],
            "completion_mask": [1, 0, 1, 0, 1, 1],
        },
    ],
)
def test_token_ids_are_taken_as_they_are(masks):
    row = {"input_ids": [5, 6, 7, 8, EOS], "text": "not this"} | masks
    for loss_on, targets in [("auto", [6, 8, EOS]), ("last_turn", [8, EOS]), ("all", [6, 7, 8, EOS])]:
        (example,), _ = collate(row, tokenizer=without_template(), loss_on=loss_on)
        assert (example.tokens.tolist(), example.targets.ids.tolist()) == ([5, 6, 7, 8, EOS], targets)


def test_a_text_gets_one_start_token_if_its_tokenizer_has_that_and_one_end_token():
    (example,), notices = collate({"text": "hi"}, tokenizer=without_template())
    assert (example.tokens.tolist(), notices) == ([*b"hi", EOS], {sft.UNMASKED: 1})
    llama = tokenizer_for("llama3_2")
    for text in ("the answer", "<|begin_of_text|>the answer<|eot_id|>"):
        (example,), _ = collate({"text": text}, tokenizer=llama)
        assert example.tokens.tolist() == [*llama.encode("the answer"), llama.eos_token_id]
    assert collate({"text": "hi", "text_continues": True})[0][0].tokens.tolist() == [*b"hi"]


def test_without_a_template_a_completion_goes_on_from_its_prompt_and_a_chat_is_refused():
    (example,), _ = collate({"prompt": "a<|endoftext|>", "completion": " b"}, tokenizer=without_template())
    assert (example.tokens.tolist(), example.targets.ids.tolist()) == ([97, EOS, *b" b", EOS], [*b" b", EOS])
    with pytest.raises(UserError, match=r"line 7: .* no chat template\. Set data\.collator\.chat_template"):
        collate({"question": "q", "answer": "a"}, tokenizer=without_template())


@pytest.mark.parametrize(
    ("overlong", "mask", "kept", "counts"),
    [
        ("keep_start", "001111", [[0, 1, 2, 3]], {lengths.KEPT_START: 1, lengths.LOST_TARGETS: 2}),
        ("auto", "001111", [[0, 1, 2, 3]], {lengths.KEPT_START: 1, lengths.LOST_TARGETS: 2}),
        ("keep_end", "001111", [[2, 3, 4, 5]], {lengths.KEPT_END: 1, lengths.LOST_TARGETS: 1}),
        ("auto", "000011", [[2, 3, 4, 5]], {lengths.KEPT_END: 1}),
        ("keep_start", "000011", [], {lengths.KEPT_START: 1, lengths.LOST_TARGETS: 2, lengths.NO_TARGET: 1}),
        ("drop", "00111", [], {lengths.DROPPED: 1}),
        ("drop", "0011", [[0, 1, 2, 3]], {}),
        ("auto", "111111", [[0, 1, 2, 3], [3, 4, 5]], {lengths.SPLIT: 1}),
        ("auto", "100", [], {lengths.NO_TARGET: 1}),
        ("auto", "", [], {lengths.NO_TARGET: 1}),
    ],
)
def test_long_and_empty_examples_are_counted(overlong, mask, kept, counts):
    row = {"input_ids": list(range(len(mask))), "completion_mask": list(map(int, mask))}
    examples, notices = collate(row, max_length=4, overlong=overlong)
    assert ([example.tokens.tolist() for example in examples], notices) == (kept, counts)


@given(st.lists(st.booleans(), max_size=30), st.integers(2, 9))
def test_a_split_keeps_every_target_once(mask, max_length):
    parts = lengths.fit(np.array(mask, bool), SFTCollator.Keys(max_length=max_length), "split", Counter())
    places = [range(len(mask))[part] for part in parts]
    assert all(len(each) <= max_length for each in places)
    assert [n for each in places for n in each[1:] if mask[n]] == [n for n in range(1, len(mask)) if mask[n]]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "q", "reply": "a"}, "found query, reply. .*data.dataset.columns"),
        ({"instruction": "q", "instances": []}, "`instances` must be"),
        ({"instruction": "q", "output": "a", "history": ["x"]}, "`history` must be"),
        ({"prompt": "q", "completion": []}, "empty list"),
        ({"conversations": [{"from": "function_call", "value": "find()"}]}, "not valid JSON"),
        ({"messages": [chat("", "a")[1] | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"text": {"a": 1}}, "must be text"),
        ({"text": "\ud83d"}, "surrogate"),
        ({"input_ids": [1, 259]}, "holds 259"),
        ({"input_ids": [1, None]}, "whole numbers"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 10**30]}, "whole numbers"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, "1 entries"),
        ({"input_ids": [1, 2], "completion_mask": [0, 2]}, "only 0 and 1"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not shifted"),
        ({"text": "x", "meta": nested(64)}, "limit is 64 levels"),
        ({"messages": "[" * 100_000}, "limit is 64 levels"),
        ({"text": "x" * MAX_ROW_BYTES}, "limit of 16 MiB"),
        ({"messages": chat(*"x" * 1001)}, "limit is 1,000"),
    ],
)
def test_a_bad_row_is_named_or_skipped_and_counted(row, message):
    good = {"messages": chat("q", "a"), "meta": nested(63)}
    with pytest.raises(UserError, match=rf"^rows\.jsonl, line 8: .*{message}"):
        collate(good, row)
    examples, notices = collate(good, row, good, skip_bad_rows=True)
    assert (len(examples), notices) == (2, {rows.SKIPPED: 1, unused_notice(COLUMN, "meta"): 2})


def test_a_choice_of_targets_that_cannot_apply_is_refused():
    with pytest.raises(UserError, match="loss_on=assistant cannot apply"):
        collate({"text": "hi"}, loss_on="assistant")


def test_the_start_of_a_source_is_checked(caplog):
    def inspect(*given_rows, **options):
        return SFTCollator(settings(**options), TOKENIZER).inspect(source_of(records(*given_rows), ""), "rows")

    assert inspect({"oops": 1}, {"text": "hi"}, skip_bad_rows=True) == 1
    assert "Skipping rows.jsonl, line 7: a column is missing" in caplog.text
    for given_rows, options, message in [
        ([], {}, "has no rows"),
        ([{"text": "hi"}, {"oops": 1}], {}, "line 8"),
        ([{"oops": 1}] * 2, {"skip_bad_rows": True}, "All of the first 2 rows"),
        ([{"messages": chat("q")}], {}, "nothing to learn .* no target token"),
        ([{"text": "long"}], {"max_length": 2, "overlong": "drop"}, "nothing to learn .* dropped"),
    ]:
        with pytest.raises(UserError, match=message):
            inspect(*given_rows, **options)


def test_a_horizon_goes_on_without_a_skipped_conversation():
    collator, notices = (
        HorizonCollator(HorizonCollator.Keys(cluster_length=3, skip_bad_rows=True), TOKENIZER, 0),
        Counter(),
    )
    given_rows = records({"oops": 1}, *[{"instruction": "q", "output": "a"}] * 2)
    assert collator.inspect(source_of(given_rows, ""), "rows") == 3
    assert [example.targets.groups.tolist() for example in collator(given_rows, notices)] == [[0, 0], [2, 2]]
    assert notices == {rows.SKIPPED: 1}


def borrowed(tmp_path, template, **options):
    tokenizer, file = without_template(), tmp_path / "template.jinja"
    file.write_text(template)
    adapt_tokenizer(tokenizer, settings(**{"chat_template": str(file)} | options), lambda reference: tmp_path)
    return tokenizer


def test_a_borrowed_template_ends_turns_with_the_chosen_token(tmp_path, caplog):
    row = {"messages": chat("q", "a", "r", "b")}
    assert learnt(row, borrowed(tmp_path, published("qwen2_5"))) == "a|b|"
    assert not caplog.text
    with pytest.raises(UserError, match=r"Choose one of this tokenizer's with data\.collator\.end_of_turn"):
        learnt(row, borrowed(tmp_path, published("phi3_5").replace("eos_token", "''")))
    for name, space in [("qwen2_5", ""), ("phi3_5", ""), ("mistral_v3", "")]:
        tokenizer = borrowed(tmp_path, published(name), end_of_turn="<|endoftext|>")
        assert learnt(row, tokenizer) == f"{space}a<|endoftext|>{space}b<|endoftext|>"
    assert "no token for the chat template's <|assistant|>" in caplog.text


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("{{ messages }}", {"end_of_turn": "<|im_end|"}, r"not one token .* Did you mean <\|im_end\|>"),
        ("{% for m in messages %}{{ m.content }}.{% endfor %}", {"end_of_turn": "<|im_end|>"}, "cannot be put"),
        ("", {}, "no chat template to borrow"),
        ("", {"chat_template": "absent.jinja"}, "Cannot take data.collator.chat_template from absent.jinja"),
        ("", {"chat_template": "some/model"}, "some/model has no tokenizer. Set data.collator.chat_template"),
    ],
)
def test_what_cannot_be_borrowed_is_named(template, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        borrowed(tmp_path, template, **options)
