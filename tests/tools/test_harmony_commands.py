"""The commands on a tiny model that has learnt a few turns in gpt-oss's chat format by heart."""

import inspect
import json

import pytest
from transformers.utils import get_json_schema

import tools.evaluate
import tools.generate
from horizonlm import Sampler, Sampling, open_model
from tests.collators.test_dialogue import call_message, repeat, result
from tests.collators.test_families import answer, ids, user
from tests.collators.test_harmony import REPLY, dated, encode
from tests.support import tiny
from tests.support.rollouts import GrpoRun, read_lines
from tests.support.runs import SftRun, call, export
from tests.support.templates import tokenizer_for
from tests.tools.test_generate import chat
from trainers.inference.conversation import Conversation

pytestmark = pytest.mark.long

SIZES = "data.collator.max_length=1024", "trainer.micro_batch_tokens=1024"
PLAIN = [user("a"), answer("<think>Is it 5?</think>4"), user("b"), answer("6", reasoning_content="Now 7")]
CALLING = [user("c"), call_message({"text": "R"}) | {"thinking": "Ask"}, result("R"), answer("8", thinking="Got 9")]


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("harmony"), tokenizer_for("gptoss")
    tiny.write_model(folder / "model", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(folder / "model")
    (folder / "code.py").write_text(f"{inspect.getsource(repeat)}\nrepeat.calls = []\n")
    rows = [{"messages": PLAIN}, {"messages": CALLING, "tools": [get_json_schema(repeat)]}]
    run = SftRun(folder / "run", folder / "model", tiny.write_rows(folder / "rows.jsonl", rows))
    keys = "trainer.global_batch_size=2", "trainer.max_steps=250", "trainer.groups.slow.lr=5e-3"
    run.train(*SIZES, *keys, "trainer.sample_prompts=[a]").succeeded()
    return run


def test_samples_generate_and_chat_show_a_thought_and_the_answer(learnt, monkeypatch):
    assert read_lines(learnt.folder / "eval_samples.jsonl")[-1]["completion"] == "<think>Is it 5?</think>4"
    assert call(tools.generate.main, [learnt.folder, "a"]).succeeded().out == "<think>Is it 5?</think>4\n"
    assert chat(monkeypatch, b"a\nb\n", learnt.folder).out == "<think>Is it 5?</think>4\n\n<think>Now 7</think>6\n\n"
    shown = chat(monkeypatch, b"c\n", learnt.folder, "--tool", f"{learnt.data.with_name('code.py')}:repeat").out
    assert shown == '<think>Ask</think> to=functions.repeat {"text": "R"}\n\n[repeat] R\n\n<think>Got 9</think>8\n\n'


@pytest.mark.parametrize(("limit", "said"), [(64, "4"), (14, "")])
def test_the_history_of_a_chat_has_only_the_final_channel(learnt, limit, said):
    conversation = Conversation(Sampler(open_model(learnt.folder)), Sampling(limit))
    for text in "ab":
        *_, request = conversation.reply(text)
    expected = ids(dated(), [user("a"), answer(said), user("b")], add_generation_prompt=True)
    assert request.text[: -len(request.tokens)] == expected


def test_exact_match_and_an_export_stop_where_the_turn_ends(learnt, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": text} for text in "45"])
    arguments = [learnt.folder, f"data.eval_dataset.path={rows}", "--exact-match", "--max-tokens", 64, "--json"]
    assert json.loads(call(tools.evaluate.main, arguments).succeeded().out)["exact_match"] == 1 / 2
    export(learnt.folder, tmp_path / "out").succeeded()
    stops = json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"]
    assert dated().convert_ids_to_tokens(stops) == ["<|return|>", "<|call|>"]


@pytest.mark.parametrize(("prompt", "right"), [("a", "4"), ("c", "8")])
def test_grpo_rewards_the_final_channel_of_an_answer_and_of_an_episode(learnt, tmp_path, prompt, right):
    rows = [{"prompt": [user(prompt)], "answer": text} for text in (right, str(int(right) + 1))]
    run = GrpoRun(tmp_path / "run", learnt.folder, tiny.write_rows(tmp_path / "rows.jsonl", rows))
    run.rewards.write_text("def place(completions, **_):\n    return [n % 4 / 4 for n in range(len(completions))]\n")
    keys = [f"trainer.rewards=[math,exact,{run.rewards}:place]", "data.collator.max_completion_length=256"]
    keys += [f"trainer.tools=[{learnt.data.with_name('code.py')}:repeat]"] * (prompt == "c")
    run.train(
        *SIZES, *keys, "trainer.temperature=0.05", "trainer.global_batch_size=2", "trainer.max_steps=1"
    ).succeeded()
    lines = run.rollouts()
    assert sorted(int(line["reward"]) for line in lines) == [0] * 4 + [2] * 4
    if prompt == "c":
        given = [
            token for token, own in zip(lines[0]["completion_ids"], lines[0]["completion_mask"], strict=True) if not own
        ]
        assert given == encode(REPLY)
