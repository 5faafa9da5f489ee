"""Rows in the forms that verl, open-r1 and ms-swift publish give what the same rows give in our own form."""

import json
import re
from collections import Counter
from datetime import date

import pytest

from horizonlm_base.errors import UserError
from collators.chat.encoder import encode_prompt
from collators.chat.template import ChatTemplate
from collators.held_out import example_key
from collators.labelled import LabelledCollator
from collators.preference import PreferenceCollator
from collators.prompts import PromptCollator
from collators.reward import MARGIN, RewardCollator
from collators.rows import as_configured
from collators.sft import PretrainCollator, SFTCollator
from collators.sources.base import Record, TableRow, source_of
from collators.unused import COLUMN, unused_notice
from configs.schema import DatasetConfig
from tests.support import tiny
from tests.support.templates import tokenizer_for
from tools.benchmarks.byte_tokenizer import byte_tokenizer

TOKENIZER = byte_tokenizer()


def message(role):
    return lambda content, **fields: {"role": role, "content": content, **fields}


system, user, assistant, tool, tool_call = map(message, ("system", "user", "assistant", "tool", "tool_call"))
ASKED = [*tiny.spell_out([user("Add 5 and 4.")])[0], tiny.START, *b"assistant\n"]
VERL = {
    "data_source": "school/sums",
    "prompt": [user("Add 5 and 4.")],
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "9"},
    "extra_info": {"index": 3, "question": "Add 5 and 4.", "answer": "Five and four make nine.\n#### 9"},
}
CHAT = [system("Be brief."), user("a"), assistant("b"), user("c"), assistant("d")]


def rows_of(row, columns=None, ignore=()):
    config = DatasetConfig(path="a", columns=columns or {}, ignore_columns=list(ignore))
    return list(as_configured(source_of([Record("a, line 1", lambda: row)], ""), config))


def collate(row, collator=SFTCollator, tokenizer=TOKENIZER, notices=None, **reading):
    examples = collator(collator.Keys(), tokenizer)(rows_of(row, **reading), Counter() if notices is None else notices)
    return [[each.tolist() for each in (e.tokens, e.branches, e.targets.sources, e.targets.groups)] for e in examples]


def prompt_of(row, column=None, tokenizer=TOKENIZER, **reading):
    (prompt,) = PromptCollator(PromptCollator.Keys(), tokenizer, [column]).prompts(rows_of(row, **reading), Counter())
    return prompt


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (VERL, {}),
        (VERL, {"column": "reward_model"}),
        (VERL, {"column": "Reward_Model.ground_truth"}),
        (VERL, {"columns": {"answer": "reward_model.ground_truth"}}),
        (VERL, {"columns": {"prompt": "prompt.0.content"}, "ignore": ["prompt"]}),
        (VERL | {"prompt": "Add 5 and 4."}, {}),
        (VERL | {"reward_model": {"ground_truth": [9.0]}}, {}),
        (VERL | {"reward_model": {"ground_truth": {"sums": [5, 9]}}}, {"column": "reward_model.ground_truth.sums.-1"}),
        (TableRow({name: str(value) for name, value in VERL.items()}), {}),  # as pandas saves it
        ({"prompt": "Add 5 and 4.", "reward_model.ground_truth": 9}, {}),
        (VERL | {"prompt": "Add 5 and 4.", "solution": "9", "source_prompt": [user("Go slowly. Add 5 and 4.")]}, {}),
        (
            {
                "problem": "Add 5 and 4.",
                "solution": "We count on from five.",
                "answer": "9",
                "question_type": "math-word-problem",
                "generations": ["<think>\nIt must be nine.\n</think>9"],
                "correctness_math_verify": [True],
                "messages": [user("Add 5 and 4."), assistant("It must be nine.")],
            },
            {},
        ),
        (
            {
                "problem_statement": "Add 5 and 4.",
                "gold_standard_solution": "```python\nprint(5 + 4)\n```",
                "verification_info": {"language": "python", "test_cases": [{"input": "5\n4\n", "output": "9"}]},
            },
            {"column": "verification_info.test_cases.0.output"},
        ),
        ({"messages": [user("Add 5 and 4.")], "solution": "9"}, {}),
        ({"messages": [user("Add 5 and 4."), assistant("Nine, I think.")], "solution": "9"}, {}),
        ({"query": "Add 5 and 4.", "response": "9", "history": []}, {}),
    ],
)
def test_a_published_row_gives_its_prompt_and_its_right_answer(row, settings):
    prompt = prompt_of(row, **settings)
    assert (prompt.tokens, list(prompt.references.values()), prompt.prefill) == (ASKED, ["9"], "")


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"prompt": "a", "grading": {"gold": 9}}, r"The row has prompt, ([\w.]+)\. Name"),
        (VERL | {"reward_model": {"ground_truth": {"target": 9, "numbers": [5, 4]}}}, r"column: ([\w.]+)}"),
        ({"prompt": "a", "answer": [9, 10]}, r"column: ([\w.]+)}"),
    ],
)
def test_the_column_that_an_error_advises_is_accepted(row, advice):
    with pytest.raises(UserError, match=advice) as caught:
        prompt_of(row)
    column = re.search(advice, str(caught.value))[1]
    assert prompt_of(row, column).references == {column: "9"}


def test_dotted_paths_map_and_ignore_nested_fields():
    row = {"item": {"Q": "Who sails?", "A": "Per", "id": 7, "notes": {"long": "Per sails from Bergen."}}}
    columns, notices = {"prompt": "item.q", "completion": "item.a"}, Counter()
    with pytest.raises(UserError, match=r"\{context:item.notes.long\}.*ignore_columns=\[item.notes.long\]"):
        collate(row, columns=columns)
    plain = {"prompt": "Who sails?", "completion": "Per"}
    assert collate(row, columns=columns, ignore=["item.notes.long"]) == collate(plain)
    assert collate(row, columns=columns, ignore=["Item"]) == collate(plain)
    with_context = collate(row, columns=columns | {"context": "item.notes.long"}, notices=notices)
    assert with_context == collate(plain | {"prompt": "Who sails?\n\nPer sails from Bergen."})
    assert list(notices) == [unused_notice(COLUMN, "item.id")]
    with pytest.raises(UserError, match=r"name `item.notes.lng`.*Did you mean item.notes.long\?"):
        collate(row, columns={"text": "item.notes.lng"})
    noted = {"messages": [user("a", note="It was said in haste."), assistant("b")]}
    assert collate(noted, ignore=["messages.note"]) == collate({"prompt": "a", "completion": "b"})


@pytest.mark.parametrize("name", ["prompt", "question", "instruction", "query"])
def test_a_mapped_completion_answers_any_question(name):
    row = {name: "Who sails?", "context": "Per sails.", "answers": {"text": ["Per"], "answer_start": [0]}}
    expected = collate({"prompt": "Who sails?\n\nPer sails.", "completion": "Per"})
    assert collate(row, columns={"completion": "answers.text.0"}) == expected


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "a", "completion": "b", "answer": "c"}, {}),
        ({"query": "a", "completion": "b", "answer": "c"}, {}),
        ({"prompt": "a", "reply": "b", "target": "c"}, {"completion": "reply"}),
        ({"ask": "a", "completion": "b", "target": "c"}, {"prompt": "ask"}),
        ({"question": "a", "answer": "b", "response": "c"}, {}),
        ({"query": "a", "input": None, "output": "b", "answer": "c"}, {}),
    ],
)
def test_no_other_column_stands_in_for_a_blank_answer(row, columns):
    assert collate(row, columns=columns) == collate({"prompt": "a", "completion": "b"})
    blank = {name: None if value == "b" else value for name, value in row.items()}
    source = source_of([Record("a, line 1", lambda: row), Record("a, line 2", lambda: blank)], "")
    _, second = as_configured(source, DatasetConfig(path="a", columns=columns))
    with pytest.raises(UserError, match="line 2: a column is missing or null"):
        SFTCollator(SFTCollator.Keys(), TOKENIZER)([second], Counter())


def test_a_column_that_a_mapping_hides_is_named():
    with pytest.raises(UserError, match="found prompt, and the mapping of columns leaves out answer"):
        collate({"ask": "a", "answer": "b"}, columns={"prompt": "ask"})


def test_held_out_copies_are_told_by_a_query_and_not_by_an_index():
    def key(row):
        return example_key(*rows_of(row))

    assert key({"query": "a", "response": "yes"}) == key({"prompt": "a", "completion": "yes"})
    assert key({"query": "a", "response": "yes"}) != key({"query": "b", "response": "yes"})
    assert key(VERL) == key(VERL | {"extra_info": {"index": 4}}) != key(VERL | {"prompt": [user("Add 6 and 3.")]})


@pytest.mark.parametrize("name", ["llama3_2", "qwen2_5", "qwen3", "gemma3", "deepseek_r1_distill"])
def test_a_prefilled_answer_is_continued_as_in_transformers(name):
    tokenizer, messages = tokenizer_for(name), [user("a"), assistant("b"), user("c"), assistant("So the answer\n")]
    text = tokenizer.apply_chat_template(
        messages, continue_final_message=True, date_string="26 Jul 2024", tokenize=False
    )
    prompt = prompt_of({"prompt": messages, "answer": 1}, tokenizer=tokenizer)
    assert prompt.tokens == tokenizer.encode(text, add_special_tokens=False)
    assert prompt.tokens == encode_prompt(tokenizer, ChatTemplate(tokenizer, date(2024, 7, 26), name), messages)
    assert (prompt.content, prompt.messages, prompt.prefill) == (messages, messages[:-1], "So the answer\n")


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_a_prefilled_thought_is_opened_once_and_stays_open(name):
    tokenizer, row = tokenizer_for(name), {"prompt": [user("a"), assistant("<think>\nFirst,")], "answer": 1}
    served = tokenizer.apply_chat_template([user("a")], add_generation_prompt=True, tokenize=False)
    expected = served.removesuffix("<think>\n") + "<think>\nFirst,"
    assert tokenizer.decode(prompt_of(row, tokenizer=tokenizer).tokens) == expected


def test_the_key_for_columns_says_whether_a_last_answer_is_finished():
    messages = [user("Add 5 and 4."), assistant("9")]
    finished = prompt_of({"prompt": messages}, columns={"messages": "prompt"})
    assert (finished.tokens, finished.references) == (ASKED, {None: "9"})
    assert prompt_of({"messages": messages, "answer": 9}, columns={"prompt": "messages"}).tokens == [*ASKED, *b"9"]


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "conversation": [{"human": "a", "assistant": "b"}, {"assistant": "d", "human": "c"}]},
        {"system": "Be brief.", "query": "c", "response": "d", "history": [["a", "b"]]},
        {"system_prompt": "Be brief.", "problem": "c", "solution": "d", "history": "[['a', 'b']]"},
        {"system": "Be brief.", "prompt": "c", "response": "d", "history": [["a", "b"]]},
        {"system": "Be brief.", "instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
        {"messages": [*CHAT[:-1], assistant("d", loss=True)], "channel": "general", "images": []},
    ],
)
def test_ms_swifts_conversations_serve_every_objective(row):
    ((tokens, *_),) = examples = collate(row)
    assert tokens == tiny.spell_out(CHAT)[0]
    assert examples == collate({"messages": CHAT})
    pair = {"prompt": CHAT[:-1], "chosen": "d", "rejected": "e"}
    assert collate(row | {"rejected_response": "e"}, PreferenceCollator) == collate(pair, PreferenceCollator)
    assert collate(row | {"rejected_response": "e"}, LabelledCollator) == collate(pair, LabelledCollator)
    labelled = {"prompt": CHAT[:-1], "completion": "d", "label": False}
    assert collate(row | {"label": False}, LabelledCollator) == collate(labelled, LabelledCollator)
    prompt = prompt_of(row)
    assert (prompt.messages, prompt.references) == (CHAT[:-1], {None: "d"})


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "rejected_response": ["e"]},
        {"messages": CHAT, "rejected_response": [assistant("e")]},
        {"messages": CHAT, "rejected_messages": [*CHAT[:-1], assistant("e")]},
        TableRow(messages=str(CHAT), rejected_messages=str([*CHAT[:-1], assistant("e")])),
        {"messages": CHAT[:-1], "chosen_response": [assistant("d")], "rejected_response": "e"},
        {"system": "Be brief.", "query": "c", "history": [["a", "b"]], "chosen": "d", "rejected": "e"},
    ],
)
def test_each_form_of_rejected_answer_gives_the_pair(row):
    pair = {"prompt": CHAT[:-1], "chosen": "d", "rejected": "e"}
    assert collate(row, PreferenceCollator) == collate(pair, PreferenceCollator)
    (example,) = RewardCollator(RewardCollator.Keys(), TOKENIZER)(rows_of(type(row)(row | {"margin": 2})), Counter())
    assert example.tokens.tolist() == collate(pair, RewardCollator)[0][0]
    assert example.targets.extras[MARGIN].tolist() == [2, 2]


def test_ms_swifts_tool_calls_are_one_turn_with_the_text_before_them():
    tokenizer, function = tokenizer_for("qwen2_5"), {"name": "tide", "parameters": {"type": "object"}}
    calls = [{"name": "tide", "arguments": {"port": port}} for port in ("Bergen", "Bodø")]
    replies = [message("tool_response")("high"), tool("low")]
    turns = [user("Tides?"), assistant("I look."), *(tool_call(json.dumps(each)) for each in calls), *replies]
    row = {"tools": json.dumps([function]), "messages": [*turns, assistant("It differs.")]}
    calling = assistant("I look.", tool_calls=[{"type": "function", "function": each} for each in calls])
    own = [user("Tides?"), calling, tool("high"), tool("low"), assistant("It differs.")]
    tools = [{"type": "function", "function": function}]
    ((tokens, *_),) = examples = collate(row, tokenizer=tokenizer)
    assert tokenizer.decode(tokens) == tokenizer.apply_chat_template(own, tools=tools, tokenize=False)
    assert examples == collate({"messages": own, "tools": tools}, tokenizer=tokenizer)
    for rejected, start in (("No.", 4), ([assistant("No.")], 1)):
        pair = {"prompt": own[:start], "chosen": own[start:], "rejected": "No.", "tools": tools}
        found = collate(row | {"rejected_response": rejected}, PreferenceCollator, tokenizer)
        assert found == collate(pair, PreferenceCollator, tokenizer)


def test_a_lone_message_of_the_assistant_is_plain_text_in_pretraining():
    ((tokens, *_),) = collate({"messages": [assistant("Rain falls.")]}, PretrainCollator)
    assert tokens == [*b"Rain falls.", TOKENIZER.eos_token_id]


CALL = '{"name": "f", "arguments": {}}'


@pytest.mark.parametrize(
    ("row", "collator", "cause"),
    [
        ({"messages": [user("<image>What?"), assistant("b")], "images": ["a.png"]}, SFTCollator, "text alone"),
        ({"prompt": [user("<video>What?")], "videos": ["a.mp4"]}, PromptCollator, r"ignore_columns=\[videos\]"),
        ({"messages": [user("a"), assistant("b", loss=False), tool_call(CALL)]}, SFTCollator, "the same `loss`"),
        ({"messages": [user("a"), tool_call("f()")]}, SFTCollator, "not valid JSON"),
        ({"prompt": [user("a"), tool_call(CALL)]}, PromptCollator, "cannot be continued"),
        ({"prompt": [assistant("a")]}, PromptCollator, "must end with a message for the assistant"),
        ({"messages": CHAT[:-1], "rejected_response": "e"}, PreferenceCollator, "the chosen answer"),
        ({"messages": CHAT, "rejected_response": ["e", "f"]}, PreferenceCollator, "has 2 texts"),
        ({"messages": CHAT, "rejected_response": CHAT}, PreferenceCollator, "`rejected_messages`"),
        ({"messages": CHAT, "rejected_messages": CHAT[1:]}, PreferenceCollator, "must share a prompt"),
        ({"messages": CHAT, "rejected_messages": CHAT, "rejected_tools": f"[{CALL}]"}, PreferenceCollator, "differ"),
    ],
)
def test_what_cannot_be_expressed_is_refused_with_its_cause(row, collator, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        collate(row, collator)
