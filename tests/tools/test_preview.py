import json
import re

import pytest

import tools.preview
from tests.support import tiny
from tests.support.runs import SHARED, call
from tests.support.templates import published

ROWS = [{"question": "q" * n, "answer": "a[b]\x1b"} for n in (1, 11, 21)]
PUBLIC_FILES = [
    "alpaca_identity.json",
    "gsm8k_train.jsonl",
    "openai_tool_calls.jsonl",
    "openai_tool_calls_multiturn.jsonl",
    "openai_toy_chat.jsonl",
    "self_instruct_seed_tasks.jsonl",
    "sharegpt_identity.json",
    "tinyshakespeare.txt",
]


@pytest.fixture
def preview(tiny_model, tmp_path):
    file = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    common = "name=x", "recipe=sft", f"initialization={tiny_model}", f"data.dataset.path={file}"
    return lambda *arguments: call(tools.preview.main, [*common, *arguments])


def examples(outcome):
    return [json.loads(line) for line in outcome.succeeded().out.splitlines()]


def test_json_gives_the_ids_and_weights_of_horizons(preview, tiny_data):
    horizon = "recipe=horizon", f"data.dataset.path={tiny_data}", "data.collator.cluster_length=2"
    found = examples(preview(*horizon, "data.shuffle=false", "trainer.aux_loss_weight=0.25", "--json", "--rows", 3))
    episodes = [tiny.spell_out(row[f"episode_0{e}"]) for row in tiny.horizons(3) for e in range(2)]
    assert [(each["input_ids"], each["weights"]) for each in found] == [
        (tokens, [0, *(1 if own else 0.25 for own in is_assistant[1:])]) for tokens, is_assistant in episodes
    ]


def test_the_text_shows_weights_lengths_fill_and_what_was_dropped(preview):
    options = "data.shuffle=false", "data.collator.max_length=40", "data.collator.overlong=drop"
    out = preview(*options, "trainer.micro_batch_tokens=100").succeeded().out
    assert "q<|im_end|>\n<|im_start|>assistant\n⟦1|a[b]\\x1b<|im_end|>⟧\n" in out
    assert "line 3: no example" in out
    # ChatML adds 21 tokens to the 6 and 16 of the first two rows, and each answer has 6 with its end.
    assert "64, of which 12 (18.8%) carry loss" in out
    assert re.search("shortest 27; .* longest 37", out)
    assert "64.0% fill" in out
    assert "1 examples were dropped" in out


def test_a_terminal_gets_colours(preview, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[32ma[b]\\x1b<|im_end|>\x1b[0m" in preview().succeeded().out


def test_bad_data_gives_one_message(preview, tmp_path):
    (tmp_path / "bad.csv").write_text("question;answer\nq;a\nq;\n")
    preview(f"data.dataset.path={tmp_path / 'bad.csv'}").failed_with("bad.csv, line 3", "missing or null")


@pytest.mark.parametrize("recipe", ["sft", "pretrain"])
@pytest.mark.parametrize("name", PUBLIC_FILES)
def test_every_public_file_gives_examples_from_its_path_alone(name, recipe, preview, tmp_path):
    if not (file := SHARED / "data" / name).exists():
        pytest.skip("the public data is not here")
    (template := tmp_path / "tools.jinja").write_text(published("qwen2_5"))
    keys = f"recipe={recipe}", f"data.dataset.path={file}", f"data.collator.chat_template={template}"
    found = examples(preview(*keys, "--json", "--rows", 5))
    assert len({each["origin"] for each in found}) == 5
    assert all(sum(each["weights"]) > 0 for each in found)


def test_a_text_file_comes_out_whole_and_ends_once(preview, tmp_path):
    text = "".join(f"Line {n} of größe.\n" * (n % 3) + "\n" for n in range(40))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    options = f"data.dataset.path={tmp_path / 'a.txt'}", "data.shuffle=false", "data.collator.max_length=20"
    tokens, origin = [], None
    for each in examples(preview("recipe=pretrain", *options, "--json")):
        tokens += each["input_ids"][each["origin"] == origin :]  # a split repeats one token as context
        origin = each["origin"]
    assert tokens == [*text.encode(), 256]
