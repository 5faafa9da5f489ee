"""`horizonlm generate` and `horizonlm evaluate`, on a tiny model that has learnt its rows by heart."""

import io
import json
import sys
import time
from datetime import date

import pytest

import tools.chat
import tools.evaluate
import tools.generate
from collators.prompt_files import read_prompts
from horizonlm import Sampler, Sampling, open_model
from models.sampling.engine import Engine
from tests.support import tiny
from tests.support.runs import SftRun, call
from tools.benchmarks.byte_tokenizer import byte_tokenizer
from trainers.inference.conversation import Conversation

ANSWERS = {"a": "one = 1", "bb": "é = 2", "ccc": "no = 3"}
OTHER_ANSWERS = {"a": "uno = 1", "ccc": "no = 4"}


def write(file, answers):
    return tiny.write_rows(file, [{"question": question, "answer": answer} for question, answer in answers.items()])


@pytest.fixture(scope="module")
def learnt(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learnt")
    run = SftRun(folder / "run", tiny_model, write(folder / "rows.jsonl", ANSWERS))
    held_out = write(folder / "held_out.jsonl", OTHER_ANSWERS)
    run.train("trainer.max_steps=150", "trainer.groups.slow.lr=1e-2", f"data.eval_dataset.path={held_out}").succeeded()
    return run


def test_answers_stream_in_the_order_of_their_prompts(learnt):
    outcome = call(tools.generate.main, [learnt.folder, *ANSWERS, "--batch-size", 2]).succeeded()
    assert outcome.out == "\n\n".join(ANSWERS.values()) + "\n"
    assert "cut at --max-tokens 2" in call(tools.generate.main, [learnt.folder, "a", "--max-tokens", 2]).succeeded().err


def test_samples_follow_the_seed_and_not_the_batches(learnt):
    def sample(*options):
        hot = "--temperature", 5, "--top-p", 0.9, "--max-tokens", 6, "--json"
        lines = call(tools.generate.main, [learnt.folder, "a", "a", "bb", *hot, *options]).succeeded().out.splitlines()
        return [json.loads(line)["token_ids"] for line in lines]

    samples = sample()
    assert samples == sample("--batch-size", 2) != sample("--seed", 1)
    assert samples[0] != samples[1]


def test_evaluate_gives_the_runs_held_out_loss_and_counts_matches(learnt):
    def evaluate(*options):
        return json.loads(
            call(tools.evaluate.main, [learnt.folder, "--json", "--max-tokens", 16, *options]).succeeded().out
        )

    metrics = evaluate("--exact-match")
    assert metrics["eval_loss"] == pytest.approx(learnt.metrics()[-1]["eval_loss"], rel=1e-5)
    assert (metrics["exact_match"], metrics["answers"]) == (0, 2)
    assert evaluate(f"data.dataset.path={learnt.data}")["train_loss"] < 0.1 < metrics["eval_loss"]
    assert evaluate("--answer-pattern", "= (.*)")["exact_match"] == 1 / 2
    assert (
        evaluate("name=horizon", f"data.dataset.path={learnt.data}", "data.collator.max_length=64", "--exact-match")[
            "exact_match"
        ]
        == 1
    )


def test_evaluate_writes_its_generations(learnt, tmp_path):
    rows = f"data.dataset.path={write(tmp_path / 'rows.jsonl', ANSWERS | OTHER_ANSWERS)}"
    call(tools.evaluate.main, [learnt.folder, rows, "--max-tokens", 16, "--generations", tmp_path / "out"]).succeeded()
    lines = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [(line["completion"], line["expected"], line["matches"]) for line in lines] == [
        ("one = 1", "uno = 1", False),
        ("é = 2", "é = 2", True),
        ("no = 3", "no = 4", False),
    ]


FILES = {
    "lines.txt": "a\r\n\r\nbb\r\nccc",
    "table.csv": "Question,answer\na,x\nbb,x\nccc,x\n",
    "forms.jsonl": '{"prompt": "a"}\n{"instruction": "bb", "input": ""}\n'
    '{"messages": [{"role": "user", "content": "ccc"}, {"role": "assistant", "content": "x"}]}\n',
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_prompts_is_answered_row_by_row(name, learnt, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    outcome = call(tools.generate.main, [learnt.folder, "--file", tmp_path / name, "--batch-size", 2]).succeeded()
    assert (outcome.out, outcome.err) == ("\n\n".join(ANSWERS.values()) + "\n", "")


def test_a_files_prompts_have_their_template_their_system_message_or_neither(tiny_model, tmp_path):
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    file = str(tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": chat[1:]}, {"text": "u"}]))
    asking = [tiny.START, *b"assistant\n"]
    assert [each.tokens for each in read_prompts(file, byte_tokenizer(), date.today(), "s")] == [
        tiny.spell_out(messages)[0] + asking for messages in (chat, chat[:2])
    ]
    call(tools.generate.main, [tiny_model, "--file", file, "--raw"]).failed_with("rows.jsonl", "needs a chat template")
    tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "up"}])
    assert read_prompts(file, byte_tokenizer(), None)[0].tokens == list(b"up")
    tiny.write_rows(tmp_path / "rows.jsonl", [{"ask": "up"}])
    call(tools.generate.main, [tiny_model, "--file", file]).failed_with("the row has ask", "prompt, question")


def test_an_answer_ends_before_a_stop_string_of_which_no_part_is_shown(learnt):
    stops = "--stop", "e = ", "--stop", "é = 3", "--stop", "= 3"
    assert call(tools.generate.main, [learnt.folder, *ANSWERS, *stops]).succeeded().out == "on\n\né = 2\n\nno \n"
    line = json.loads(call(tools.generate.main, [learnt.folder, "a", *stops, "--json"]).succeeded().out)
    assert (line["text"], line["token_ids"], line["stopped"]) == ("on", list(b"one = "), True)
    assert Sampler(open_model(learnt.folder)).answer(["a", "bb"], Sampling(stop="é")) == ["one = 1", ""]


def test_a_prompt_gets_n_answers_of_which_the_first_is_its_only_one_otherwise(learnt):
    def sample(*options):
        arguments = learnt.folder, "a", "bb", "--temperature", 5, "--max-tokens", 6, "--json", *options
        return list(map(json.loads, call(tools.generate.main, arguments).succeeded().out.splitlines()))

    lines = sample("-n", 3)
    assert [line["prompt"] for line in lines] == ["a"] * 3 + ["bb"] * 3
    assert len({line["text"] for line in lines}) == 6
    assert lines[::3] == sample()
    assert [line["text"] for line in sample("--top-k", 1)] == ["one = ", "é = 2"]
    assert Sampler(open_model(learnt.folder)).answer("a", Sampling(9, 5.0, min_p=1.0, n=2)) == ["one = 1"] * 2


@pytest.mark.parametrize("flags", [["-n", "2"], ["--top-k", "5"], ["--min-p", "0.1"], ["--min-p", "2"], ["--stop", ""]])
def test_flags_that_could_have_no_effect_are_refused(flags, capsys):
    with pytest.raises(SystemExit):
        tools.generate.main(["model", "hello", *flags])
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


def chat(monkeypatch, typed, *arguments):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), newline="\n"))
    return call(tools.chat.main, arguments)


def test_chat_answers_each_message_and_starts_afresh_when_told(learnt, monkeypatch):
    outcome = chat(
        monkeypatch, b"\xef\xbb\xbfa\r\n\n/clear\nbb\n/exit\nccc\n", learnt.folder, "--max-tokens", 12
    ).succeeded()
    assert (outcome.out, outcome.err) == ("one = 1\n\né = 2\n\n", "")


def test_a_conversation_computes_its_past_once_and_answers_as_if_it_were_read_anew(learnt):
    sampler, sampling = Sampler(open_model(learnt.folder)), Sampling(12)
    conversation = Conversation(sampler, sampling)
    for text in ("a", "bb", "ccc"):
        *_, request = conversation.reply(text)
        assert request.tokens == sampler.model.answers([sampler.encode(conversation.messages[:-1])], sampling)[0]
        if text == "bb":
            assert conversation._engine.scheduler.counts.prefilled_tokens == len(sampler.encode("a"))
    assert [each["content"] for each in conversation.messages[:3]] == ["a", "one = 1", "bb"]


def test_chat_says_when_a_conversation_is_too_long_or_the_model_has_no_template(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, max_position_embeddings=12)
    chat(monkeypatch, b"caf\xe9\n", folder).failed_with("not utf-8 text")
    chat(monkeypatch, b"a\\\nb\n", folder).failed_with("A prompt has 22 tokens, and the model reads 12")
    (folder / "chat_template.jinja").unlink()
    chat(monkeypatch, b"a\n", folder).failed_with("no chat template", "horizonlm generate")


def test_a_terminal_shows_a_bar_while_answers_are_sampled(learnt, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(Engine, "run", lambda *given, run=Engine.run: (time.sleep(0.3) or each for each in run(*given)))
    assert tools.generate.main([str(learnt.folder), *ANSWERS, "--json"]) == 0
    shown = capsys.readouterr()
    assert "sampling (0 of 3 answers)" in shown.err
    assert len(list(map(json.loads, shown.out.splitlines()))) == 3
