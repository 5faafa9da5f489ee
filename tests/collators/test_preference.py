import json
from collections import Counter

import pytest

from horizonlm_base.errors import UserError
import tools.preview
from collators.preference import CUT_ANSWER, CUT_PROMPT, EMPTY, IDENTICAL, PreferenceCollator
from collators.sources.base import Record
from collators.unused import COLUMN, unused_notice
from tests.support import tiny
from tests.support.runs import call
from tests.support.templates import tokenizer_for
from tools.benchmarks.byte_tokenizer import byte_tokenizer

QUESTION, YES, NO = (
    {"role": role, "content": text} for role, text in [("user", "Q\n\nx"), ("assistant", "yes"), ("assistant", "no")]
)
PROMPT = [tiny.START, *b"user\nQ\n\nx", tiny.END, *b"\n", tiny.START, *b"assistant\n"]
PLAIN = {"prompt": "Q\n\nx", "chosen": "yes", "rejected": "no"}


def collate(row, tokenizer=None, **keys):
    config, notices = PreferenceCollator.Keys(**keys), Counter()
    (example,) = PreferenceCollator(config, tokenizer or byte_tokenizer())([Record("a, line 3", row.copy)], notices)
    return example, [example.tokens[example.branches == branch].tolist() for branch in range(3)], notices


@pytest.mark.parametrize(
    "row",
    [
        PLAIN,
        {"Instruction": "Q", "input": "x", "output": "other", "Chosen": "yes", "rejected": "no"},
        {"prompt": [QUESTION], "chosen": [YES], "rejected": [NO]},
        {"chosen": [QUESTION, YES], "rejected": [QUESTION, NO]},
        {"chosen": json.dumps([QUESTION, YES]), "rejected": json.dumps([QUESTION, NO])},
        {"prompt": "Q\n\nx", "chosen": [QUESTION, YES], "rejected": [QUESTION, NO], "messages": [QUESTION, YES]},
        {"conversations": [QUESTION], "chosen": {"from": "gpt", "value": "yes"}, "rejected": NO},
        {"input": "Q\n\nx", "output_1": "no", "output_2": "yes", "label": 2},
        {"input": "Q\n\nx", "output_1": "yes", "output_2": "no", "label": "1"},
    ],
)
def test_every_form_gives_one_prompt_and_two_whole_answers(row):
    example, parts, notices = collate(row)
    assert parts == [PROMPT, [*b"yes", tiny.END], [*b"no", tiny.END]]
    assert notices == {unused_notice(COLUMN, name): 1 for name in row.keys() & {"output", "messages"}}
    end = len(PROMPT)
    assert example.positions.tolist() == [*range(end + 4), *range(end, end + 3)]
    assert example.targets.sources.tolist() == [end - 1, end, end + 1, end + 2, end - 1, end + 4, end + 5]
    assert example.targets.ids.tolist() == parts[1] + parts[2]
    assert example.targets.groups.tolist() == [0] * 4 + [1] * 3


@pytest.mark.parametrize(("template", "starts"), [("llama3_2", 1), ("qwen2_5", 0)])
def test_published_templates_give_the_served_prompt_with_its_start_tokens(template, starts):
    tokenizer = tokenizer_for(template)
    _, (prompt, chosen, _), _ = collate(PLAIN, tokenizer)
    served = tokenizer.apply_chat_template(
        [QUESTION], add_generation_prompt=True, date_string="26 Jul 2024", tokenize=False
    )
    assert (tokenizer.decode(prompt), prompt.count(tokenizer.bos_token_id)) == (served, starts)
    assert tokenizer.decode(chosen) == "yes" + tokenizer.eos_token


def test_earlier_answers_belong_to_the_prompt():
    example, parts, _ = collate({"chosen": [QUESTION, NO, QUESTION, YES], "rejected": [QUESTION, NO, QUESTION, NO]})
    assert parts[0] == tiny.spell_out([QUESTION, NO])[0] + PROMPT
    assert example.targets.ids.tolist() == [*b"yes", tiny.END, *b"no", tiny.END]


def test_two_whole_texts_share_their_start_up_to_a_word():
    _, parts, _ = collate({"chosen": "A: yes", "rejected": "A: yo"})
    assert parts == [[*b"A:"], [*b" yes", 256], [*b" yo", 256]]


def test_a_token_across_the_start_of_one_answer_leaves_both_the_same_prompt():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["\nye"])
    _, parts, _ = collate(PLAIN, tokenizer)
    assert parts == [PROMPT[:-1], [len(tokenizer) - 1, *b"s", tiny.END], [*b"\nno", tiny.END]]


@pytest.mark.parametrize(
    ("limits", "prompt", "chosen", "cut"),
    [
        ({"max_prompt_length": 5}, 5, 4, {CUT_PROMPT: 1}),
        ({"max_completion_length": 3}, len(PROMPT), 3, {CUT_ANSWER: 1}),
        ({"max_length": 10}, 6, 4, {CUT_PROMPT: 1}),
        ({"max_length": 6, "max_prompt_length": 3}, 3, 3, {CUT_PROMPT: 1, CUT_ANSWER: 1}),
        ({"max_length": 4}, 1, 3, {CUT_PROMPT: 1, CUT_ANSWER: 1}),
    ],
)
def test_a_prompt_keeps_its_end_and_an_answer_its_start(limits, prompt, chosen, cut):
    _, parts, notices = collate(PLAIN, **limits)
    assert (parts, notices) == ([PROMPT[-prompt:], [*b"yes", tiny.END][:chosen], [*b"no", tiny.END]], cut)


def test_identical_and_empty_answers_are_reported():
    assert collate(PLAIN | {"rejected": "yes"})[2] == {IDENTICAL: 1}
    assert collate(PLAIN | {"rejected": ""})[2] == {EMPTY: 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "chosen": "a"}, "`chosen` and `rejected`"),
        ({"input": "q", "output_1": "a", "output_2": "b", "label": 0}, "must be 1 or 2"),
        ({"chosen": [QUESTION, YES], "rejected": [QUESTION | {"content": "other"}, NO]}, "must share a prompt"),
        ({"chosen": "yes", "rejected": "no"}, "no `prompt`"),
    ],
)
def test_a_bad_pair_is_named(row, message):
    with pytest.raises(UserError, match=f"a, line 3.*{message}"):
        collate(row)


def test_preview_shows_pairs(tiny_model, tmp_path):
    config = (
        "name=dpo",
        f"initialization={tiny_model}",
        f"data.dataset.path={tiny.write_rows(tmp_path / 'a.jsonl', [PLAIN])}",
    )
    assert (
        "┄ chosen\n⟦1|yes<|im_end|>⟧\n┄ rejected\n⟦1|no<|im_end|>⟧" in call(tools.preview.main, config).succeeded().out
    )
    line = json.loads(call(tools.preview.main, [*config, "--json"]).succeeded().out)
    assert line["weights"] == [0] * len(PROMPT) + [1] * 7
