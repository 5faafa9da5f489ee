"""lm-eval-harness's tasks, from `tools.evaluate` and during training."""

import json
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tools.evaluate
import tools.report
import trainers.run
from configs.schema.trainer import TasksConfig
from horizonlm_store.stored_model import open_model
from models.sampling.settings import Sampling
from tests.collators.test_harmony import final
from tests.support import jobs, tasks, templates, tiny
from tests.support.runs import SftRun, call, export
from tests.trainers.test_peft_adapters import write_adapter
from trainers.evaluation.tasks import open_tasks
from trainers.inference import model as inference
from trainers.inference.sampler import Sampler


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tasks.write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tasks.write_model(tmp_path_factory.mktemp("model"))


def evaluate(model, folder, names, *options):
    return call(tools.evaluate.main, [model, "--tasks", names, "--include-path", folder, "--json", *options])


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.long_except("stored-plain", "stored-chat", "stored-short", "live-chat")
@pytest.mark.parametrize("case", tasks.CASES)
@pytest.mark.parametrize("source", ["stored", pytest.param("live", marks=pytest.mark.peer)])
def test_scores_and_responses_are_those_of_the_hf_back_end(source, case, model, folder, tmp_path):
    theirs = tasks.scores_of_hf(model, folder, case) if source == "live" else json.loads(tasks.STORED.read_text())[case]
    file = tmp_path / "lines.jsonl"
    outcome = evaluate(model, folder, ",".join(tasks.NAMES), "--generations", file, *tasks.CASES[case][0]).succeeded()
    assert json.loads(outcome.out) == pytest.approx(theirs["metrics"], rel=1e-4)
    ours = {task: [line["filtered"] for line in read_lines(file) if line["task"] == task] for task in tasks.NAMES}
    assert ours["echo"] == theirs["responses"]["echo"]
    for task in ("colours", "prose"):
        np.testing.assert_allclose(ours[task], theirs["responses"][task], rtol=1e-4)
    assert ("lost their start" in outcome.err) == (case == "short")
    assert ("prose gets no examples" in outcome.err) == (case != "plain")


def test_a_peft_adapter_is_scored_on_the_base_that_the_command_names(model, folder, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", model, base_model_name_or_path=None)
    export(adapter, tmp_path / "merged", "--base-model", model).succeeded()
    found = evaluate(adapter, folder, "prose", "--base-model", model).succeeded()
    expected = evaluate(tmp_path / "merged", folder, "prose").succeeded()
    assert json.loads(found.out) == pytest.approx(json.loads(expected.out))


def test_a_context_is_computed_once_and_the_greedy_continuation_is_known(model, monkeypatch):
    inference_model, packed, pack = Sampler(open_model(str(model))).model, [], inference.pack
    monkeypatch.setattr(inference, "pack", lambda examples, *sizes: packed.extend(examples) or pack(examples, *sizes))
    context = list(b"red green blue")
    (greedy,) = inference_model.answers([context], Sampling(3))
    found = inference_model.likelihoods([(context, greedy), ([1], [2]), (context, [*greedy[:2], greedy[2] ^ 1])])
    assert [each.is_greedy for each in found] == [True, False, False]
    assert sorted(len(each.tokens) for each in packed) == [1, len(context) + 2 + 2]


def test_repeats_are_sampled_apart_and_repeatably(model, tmp_path):
    keys = {"doc_to_text": "q", "doc_to_target": "q", "output_type": "generate_until", "repeats": 3}
    tasks.write_task(tmp_path, "hot", [{"q": "a"}], generation_kwargs={"until": [], "temperature": 2}, **keys)

    def answers():
        evaluate(model, tmp_path, "hot", "--max-tokens", 6, "--generations", tmp_path / "out").succeeded()
        return read_lines(tmp_path / "out")[0]["responses"][0]

    first = answers()
    assert (len(set(first)), answers()) == (3, first)
    assert max(map(len, first)) <= 6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"generation_kwargs": {"num_beams": 4}}, "the sampler has no num_beams"),
        ({"doc_to_text": "{{absent}}"}, "'absent' is undefined"),
        ({"unsafe_code": True}, "--confirm-run-unsafe-code"),
        ({"dataset_kwargs": {"data_files": "/nowhere/rows.jsonl"}}, "/nowhere/rows.jsonl"),
        ({"include": "absent.yaml"}, "odd.yaml"),
    ],
)
def test_a_faulty_task_stops_a_run_before_it_starts(keys, message, sft, tmp_path):
    usual = {"doc_to_text": "q", "doc_to_target": "q", "output_type": "generate_until"}
    own = tasks.write_task(tmp_path / "own", "odd", [{"q": "a"}], **usual | keys)
    sft.train("trainer.tasks.names=odd", f"trainer.tasks.include_path={own}").failed_with(message)
    assert not sft.folder.exists()


def test_a_prompt_loses_its_start_only_if_a_length_is_given(folder, tmp_path):
    short = tiny.write_model(tmp_path / "short", max_position_embeddings=24)
    for name in ("colours", "echo"):
        evaluate(short, folder, name, "--num-fewshot", 2).failed_with("pass the 24 tokens", "--context-length")
    evaluate(short, folder, "colours", "--num-fewshot", 2, "--context-length", 99).failed_with("24 positions")


@pytest.mark.parametrize(
    ("prompt", "written", "settings", "expected"),
    [
        ("q", "<think>Is it 7?\n\nNo.</think>\n\n8\n\n9", {"until": ["\n\n"]}, "8"),
        ("q <think>\n", "7\n\nNo.</think>8\n\n9", {"until": ["\n\n"]}, "8"),
        ("q", "<|channel>thought\n7\n\n<channel|>8", {"until": ["\n\n"]}, "8"),
        ("q", "<think>" + "7 " * 200 + "</think>8", {"until": ["\n\n"]}, "8"),
        ("q", "<think>" + "7 " * 200 + "</think>8", None, "8"),
        ("q <think>\n", "7 " * 20 + "</think>8", {"until": [], "max_gen_toks": 20}, ""),
        ("q", "7" * 300, {"until": []}, "7" * 256),
        ("q", final("8\n\n9", "Is it 7?\n\nNo. " * 30), {"until": ["\n\n"]}, "8"),
        ("q", final("8"), {"until": ["\n\n"]}, "8"),
    ],
    ids=["thought", "opened", "marks", "long", "no settings", "the task's limit", "no thought", "analysis", "final"],
)
def test_a_task_judges_what_follows_a_thought(prompt, written, settings, expected, tmp_path):
    tokenizer = templates.tokenizer_for("gptoss" if "<|message|>" in written else "gemma4")
    tokens = [*tokenizer.encode(written, add_special_tokens=False), tokenizer.eos_token_id]

    def answers(prompts, sampling, is_whole):
        ends = range(1, min(len(tokens), sampling.max_tokens) + 1)
        return [tokens[: next((end for end in ends if is_whole(tokens[:end])), ends[-1])] for _ in prompts]

    layout = SimpleNamespace(architecture=SimpleNamespace(max_position_embeddings=2048, context_length=2048))
    scripted = SimpleNamespace(layout=layout, stop_ids=[tokenizer.eos_token_id], answers=answers)
    keys = {"doc_to_text": "q", "doc_to_target": "a", "output_type": "generate_until", "generation_kwargs": settings}
    tasks.write_task(tmp_path, "sums", [{"q": prompt, "a": "8"}], **keys)
    scores = open_tasks(TasksConfig(names=["sums"], include_path=[str(tmp_path)])).score(
        scripted, tokenizer, None, True
    )
    assert (scores.documents[0]["filtered"], scores.metrics["sums/exact_match"]) == ([expected], expected == "8")


def test_mistakes_on_the_command_line(model, folder, monkeypatch, capsys):
    evaluate(model, folder / "absent", "colours").failed_with("is no folder")
    evaluate(model, folder, "colours", "--max-tokens", 4).failed_with("none of the tasks generates")
    evaluate(model, folder, "echo", "--context-length", 10).failed_with("leaves a prompt no room")
    evaluate(model, folder, "colours", "--base-model", model).failed_with("is no PEFT adapter")
    for options in (["--limit", "2"], ["--tasks", "a", "--exact-match"], ["--tasks", "a", "seed=1"]):
        with pytest.raises(SystemExit):
            tools.evaluate.main([str(model), *options])
        assert "has no effect" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    evaluate(model, folder, "colours").failed_with("the extra `eval`", "pip install 'lm-eval")


@pytest.mark.long
@pytest.mark.slow
def test_an_unknown_task_is_looked_for_among_the_harnesss_own_before_a_run_starts(sft):
    sft.train("trainer.tasks.names=[arc_esy]").failed_with("no task arc_esy", "Did you mean arc_easy?")
    assert not sft.folder.exists()


def during_training(folder):
    names = "trainer.tasks.names=[colours,prose,echo]"
    return names, f"trainer.tasks.include_path={folder}", "trainer.tasks.num_fewshot=1", "trainer.eval_interval=2"


def scores_in(line, prefix="eval_tasks/"):
    return {name.removeprefix(prefix): value for name, value in line.items() if name.startswith(prefix)}


def test_training_scores_its_current_weights_and_trains_as_without(sft, model, folder, tmp_path):
    sft.model, before = model, random.getstate()
    outcome = sft.train(*during_training(folder), "trainer.progress=json", "trainer.log_interval=100").succeeded()
    assert random.getstate() == before
    assert [json.loads(line)["step"] for line in outcome.out.splitlines()] == [1, 2, 3]
    first, second, last = sft.metrics()
    assert (scores_in(first), scores_in(second).keys()) == ({}, scores_in(last).keys())
    stored = json.loads(tasks.STORED.read_text())["plain"]["metrics"]
    assert first["initial_eval_tasks/prose/bits_per_byte"] == pytest.approx(stored["prose/bits_per_byte"], rel=1e-4)
    saved = json.loads(evaluate(sft.folder, folder, "colours,prose,echo", "--num-fewshot", 1).succeeded().out)
    assert scores_in(last) == pytest.approx({name: saved[name] for name in saved if "stderr" not in name}, rel=1e-4)

    call(tools.report.main, [sft.folder, "--out", tmp_path / "report.html"]).succeeded()
    assert "<figcaption>colours/acc_norm<" in (tmp_path / "report.html").read_text()
    call(tools.evaluate.main, [sft.folder]).succeeded()
    again = [f"recipe={sft.saved(3)}/metadata.json", f"trainer.run_dir={tmp_path / 'again'}"]
    call(trainers.run.main, again).failed_with("trainer.tasks.include_path names code")

    plain = SftRun(tmp_path / "plain", model, sft.data)
    plain.train().succeeded()
    sft.assert_same_as(plain)
    sft.train("trainer.epochs=2").succeeded()  # the keys may change on resume


def test_tasks_leave_a_companion_out_and_see_the_adapters(model, folder, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "red", "rejected": "up"}] * 4)
    held = tiny.write_rows(tmp_path / "held.jsonl", [{"prompt": "b", "chosen": "red", "rejected": "up"}])
    run = SftRun(tmp_path / "run", model, pairs)
    keys = "trainer.tasks.names=prose", f"trainer.tasks.include_path={folder}", "trainer.sample_held_out=1"
    own = "recipe=dpo", "model.lora.rank=2", "trainer.micro_batch_tokens=256", f"data.eval_dataset.path={held}"
    run.train(*keys, *own, "trainer.sample_tokens=2", devices=2).succeeded()
    (line,), name = run.metrics(), "prose/bits_per_byte"
    saved = json.loads(evaluate(run.folder, folder, "prose").succeeded().out)[name]
    assert line[f"eval_tasks/{name}"] == pytest.approx(saved, rel=1e-5) != line[f"initial_eval_tasks/{name}"]
    assert [each["expected"] for each in read_lines(run.folder / "eval_samples.jsonl")] == ["red", "red"]


@pytest.mark.long
@pytest.mark.slow
def test_two_hosts_get_the_scores_and_samples_of_one(sft, folder, tmp_path):
    keys = *during_training(folder), "trainer.sample_prompts=[red]", "trainer.sample_tokens=4"
    jobs.train(sft, 2, *keys)
    alone = SftRun(tmp_path / "alone", sft.model, sft.data)
    alone.train(*keys).succeeded()
    assert scores_in(sft.metrics()[-1]) == pytest.approx(scores_in(alone.metrics()[-1]), rel=1e-3)
    assert len(scores_in(sft.metrics()[-1])) == 6
    assert read_lines(sft.folder / "eval_samples.jsonl") == read_lines(alone.folder / "eval_samples.jsonl")
