import json
import re

import numpy as np
import pytest

from horizonlm_base import answer_extraction
import collators.sft
import tools.import_config
import tools.preview
from collators.prompts import Prompt
from configs.schema.rewards import RewardConfig
from horizonlm import GRPOTrainer, UserError, load_config
from models.sampling.scheduler import Request
from tests.support import jobs, rollouts, templates, tiny
from tests.support.rollouts import GROUP, GrpoRun, built_in
from tests.support.runs import call
from tests.trainers.test_reward import write_classifier
from tools.tpu.bundle import relocate_inputs
from trainers.rollouts.rewards import score_built_in
from trainers.rollouts.sampling import completion_of

FAULTY = """
import os, time

def faulty(completions, fault, **_):
    if "raise" in fault and not os.path.exists(__file__ + ".mended"):
        return [1 / 0]
    while "hang" in fault:
        try:
            time.sleep(10)
        except:
            pass
    odd = {"nan": float("nan"), "text": "1", "vast": 1e200}
    found = [odd.get(own, len(each[0]["content"])) for each, own in zip(completions, fault)]
    return found[:-1] if "count" in fault else None if "nothing" in fault else found
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return rollouts.write_model(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def grpo(model, tmp_path):
    return GrpoRun.within(tmp_path, model, count=4)


def with_fault(run, fault):
    """It is in the second update's third row."""
    run.rewards.write_text(FAULTY)
    tiny.write_rows(run.data, [row | {"fault": fault if n == 6 else ""} for n, row in enumerate(rollouts.rows(8))])
    return f"trainer.rewards=[{run.rewards}:faulty]", "trainer.reward_timeout=0.3", "data.shuffle=false"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "raised ZeroDivisionError in line 6 of "),
        ("hang", "did not return within 0.3 s"),
        ("count", "returned 15 values for 16 answers"),
        ("nan", "returned NaN"),
        ("vast", "gave 1e+200 with its weight, which would overflow"),
        ("text", "returned '1'"),
        ("nothing", "returned NoneType, and not a list"),
    ],
)
def test_a_failing_reward_stops_the_run_saved_with_its_row_named(fault, message, grpo):
    grpo.train(*with_fault(grpo, fault)).failed_with("reward faulty", message, "jsonl, line 7.", "saved at step 1")
    assert grpo.steps("resume") == [1]


def test_once_the_reward_is_mended_the_run_goes_on_as_if_unbroken(grpo):
    settings, whole = with_fault(grpo, "raise"), grpo.sibling("whole")
    grpo.train(*settings).failed_with("saved at step 1")
    grpo.rewards.with_name("rewards.py.mended").touch()
    grpo.train(*settings, f"trainer.rewards=[{grpo.rewards.parent}/./rewards.py:faulty]").succeeded()
    whole.train(*settings).succeeded()
    grpo.assert_same_as(whole)


@pytest.mark.long
@pytest.mark.slow
def test_a_reward_that_fails_on_one_host_stops_both_saved(grpo):
    with jobs.job(grpo, 2, *with_fault(grpo, "raise")) as processes:
        outcomes = jobs.outcomes(processes)
    assert [each.status for each in outcomes] == [1, 1]
    outcomes[0].failed_with("On host 1", "line 7.", "saved at step 1")
    assert grpo.steps("resume") == [1]


@pytest.mark.long
@pytest.mark.slow
def test_the_process_ends_although_the_threads_of_a_reward_hang(grpo):
    pool = "concurrent.futures.ThreadPoolExecutor()"
    grpo.rewards.write_text(f"import concurrent.futures, time\ndef even(): {pool}.submit(time.sleep, 999).result()")
    with grpo.process("trainer.reward_timeout=0.2", AFRESH="1") as process:
        jobs.outcomes([process])[0].failed_with("did not return within 0.2 s")


@pytest.mark.usefixtures("one_device")
def test_functions_get_trls_arguments_and_their_rewards_are_weighted(grpo):
    rows, seen = [{"prompt": f"say {n}", "Level": n} | ({"hint": "h"} if n else {}) for n in range(4)], {}

    def plain(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
        seen.update(
            prompts=prompts, completions=completions, ids=completion_ids, step=trainer_state.global_step, **columns
        )
        log_metric("mine", 3)
        log_extra("first", [ids[0] for ids in completion_ids])
        return np.array([len(ids) for ids in completion_ids])

    async def awaited(Level):
        return [level or None for level in Level]

    tiny.write_rows(grpo.data, rows)
    keys = "trainer.rewards=[{name:regex,pattern:'.'}]", "trainer.reward_weights=[10,1,-0.5]", "data.shuffle=false"
    result = GRPOTrainer(load_config(grpo.arguments(*keys)), rewards=[plain, awaited]).train()
    lines, levels = grpo.rollouts(), np.repeat(range(4), GROUP).tolist()
    texts = [
        bytes(token for token in line["completion_ids"][: None if line["truncated"] else -1] if token < 256)
        for line in lines
    ]
    assert seen == {
        "prompts": [f"say {level}" for level in levels],
        "completions": [text.decode(errors="replace") for text in texts],
        "ids": [line["completion_ids"] for line in lines],
        "step": 0,
        "Level": levels,
        "hint": ["h" if level else None for level in levels],
    }
    for line, text, level in zip(lines, texts, levels, strict=True):
        assert line["reward"] == 10 * bool(text.strip(b"\n")) + len(line["completion_ids"]) - level / 2
        assert line["logged"] == {"first": line["completion_ids"][0]}
    with pytest.raises(UserError, match=r"trainer\.rewards"):  # another function is another training
        GRPOTrainer(load_config(grpo.arguments(*keys)), rewards=[plain, plain]).train()
    assert (result.metrics["rewards/awaited/mean"], result.metrics["logged/mine"]) == (2, 3)


@pytest.mark.parametrize(
    ("entry", "text", "reference", "expected"),
    [
        ("math", "3 + 4 is 7.", "7", 1),
        ("math", "7 and 1 make 8", "7", 0),
        ("math", r"So \boxed{0.5}", r"\frac{1}{2}", 1),
        ("math", r"$2\sqrt{2}$", r"\sqrt{8}", 1),
        ("math", "She earns $1,200.", "48 * 25 = 1200\n#### 1,200", 1),
        ("math", "It is 5", r"Add 2 and 3 to get $\boxed{5}$.", 1),
        ("math", "", "7", 0),
        ("math", r"$\begin{pmatrix} 1 \\ 2 \end{pmatrix}$", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", 1),
        ("math", "2", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", 0),
        ("math", "It costs 18.90", r"\$18.90", 1),
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "paris", "Paris", 0),
        ({"name": "exact", "pattern": r"is (\w+)"}, "It is Rome, no, it is Paris.", "Paris", 1),
        ({"name": "exact", "pattern": r"is (\w+)"}, "Paris", "Paris", 0),
        ({"name": "regex", "pattern": r"^<a>.*</a>$"}, "<a>b</a>", "", 1),
        ({"name": "regex", "pattern": r"^<a>.*</a>$"}, "<a>b</a>c", "", 0),
    ],
)
def test_the_built_in_rewards(entry, text, reference, expected):
    assert built_in(entry, text, reference) == expected


@pytest.mark.parametrize(
    ("entry", "opening", "text", "expected"),
    [
        ("exact", "", "<think>Rome?</think>\n\nParis", 1),
        ("exact", "", "[THINK]Paris[/THINK]Rome", 0),
        ("exact", "<think>\n", "Rome?</think>Paris", 1),
        ("exact", "<think>\n", "Paris", 0),
        ({"name": "exact", "pattern": r"is (\w+)"}, "", "<think>It is Paris.</think>No idea.", 0),
        ({"name": "exact", "pattern": r"</think>(\w+)"}, "", "<think>Hm.</think>Paris", 1),
        ({"name": "regex", "pattern": "Paris"}, "", "<think>Paris</think>Rome", 0),
        ({"name": "regex", "pattern": r"\A.{0,9}\Z"}, "<think>\n", "Paris", 0),
        ({"name": "regex", "pattern": r"\AParis\Z"}, "", "<think>Rome</think> Paris", 1),
        ({"name": "regex", "pattern": r"(?s)\A<think>.*</think>"}, "", "<think>Hm.</think>Paris", 1),
        ({"name": "regex", "pattern": r"(?s)\A<think>.*</think>"}, "<think>\n", "Hm.</think>Paris", 1),
        ({"name": "regex", "pattern": r"(?s)\A<think>.*</think>"}, "", "Hm.</think>Paris", 0),
    ],
)
def test_a_thought_is_no_answer_except_to_a_pattern_that_names_it(entry, opening, text, expected):
    assert (
        built_in(entry, text, "<think>Not Rome.</think>Paris" if entry == "exact" else "Paris", "", opening) == expected
    )


@pytest.mark.parametrize(
    ("template", "written", "expected"),
    [
        (
            "gemma4",
            ["<|channel>thought\n7<channel|>8", "<|channel>thought\n8<channel|>7", "<|channel>thought\n8"],
            [1, 0, 0],
        ),
        ("deepseek_r1_distill", ["7</think>8", "8</think>7", "8"], [1, 0, 0]),
        ("qwen3", ["<think>7</think>8", "<think>8", "8"], [1, 0, 1]),
    ],
)
def test_thoughts_are_told_apart_under_published_templates(template, written, expected):
    tokenizer = templates.tokenizer_for(template)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Say <think>"}], add_generation_prompt=True, tokenize=False
    )
    prompt = Prompt(tokenizer.encode(text), "", {}, {None: "8"}, "")
    ids = [[*tokenizer.encode(each, add_special_tokens=False), tokenizer.eos_token_id] for each in written]
    requests = [Request(prompt.tokens + each, None, 99, log_probs=[0.0] * len(each)) for each in ids]
    answers = [completion_of(each, prompt, tokenizer, [tokenizer.eos_token_id]) for each in requests]
    assert [each.text for each in answers] == written
    for name in ("math", "exact"):
        assert score_built_in(RewardConfig(name=name), answers) == expected


def test_a_pattern_that_backtracks_without_end_is_given_up(monkeypatch):
    monkeypatch.setattr(answer_extraction, "_MATCH_SECONDS", 0.05)
    with pytest.raises(UserError, match="Simplify its repetitions"):
        built_in({"name": "regex", "pattern": r"^(\w+\s?\w*)+(?<!!)\1$"}, "ab " * 60 + "!", "")


def write_table(run, answers):
    run.data = run.data.with_name("sums.csv")
    run.data.write_text("prompt;answer\n" + "".join(f"sum {n};{each}\n" for n, each in enumerate(answers)))


@pytest.mark.parametrize(
    ("answers", "messages"),
    [
        (["4", "2,75"], ["line 3", "`2.75`", "decimal_comma"]),
        (["4", "4,500", "0,05"], ["line 3", "decimals or thousands", "line 4 has a decimal comma"]),
        (["4.500", "1 200,5"], ["line 2", "decimals or thousands"]),
        (["4.5", "4,500", "Oslo"], ["line 4", "no number or formula", "exact", "skip_bad_rows"]),
        (["Yes"], ["line 2", "no number or formula"]),
        (["2031-05-04"], ["line 2", "no number or formula"]),
        (["4", "#DIV/0!"], ["line 3", "spreadsheet's error"]),
        (["(1, 2)", "(5)"], ["line 3", "may be negative", "`-5`"]),
        (["$(1,200.50)"], ["line 2", "`-1,200.50`"]),
        (["Perhaps 4 hens near 5 trees"], ["line 2", "several numbers"]),
        (["<think>It is 4"], ["line 2", "only a thought"]),
    ],
)
def test_a_right_answer_that_cannot_be_judged_stops_the_run_before_it_compiles(answers, messages, grpo):
    write_table(grpo, answers)
    assert "Compiling" not in grpo.train("trainer.rewards=[math]").failed_with("sums.csv", *messages).out


def test_such_rows_can_be_explained_or_skipped(grpo):
    write_table(grpo, ["4", "2,75", "4,500"])
    call(tools.preview.main, grpo.arguments("trainer.rewards=[{name:math,decimal_comma:true}]")).succeeded()
    skipping = grpo.arguments("trainer.rewards=[math]", "data.collator.skip_bad_rows=true")
    assert re.findall(r"Skipping .*?line (\d)", call(tools.preview.main, skipping).succeeded().err) == ["3", "4"]


def test_a_later_such_row_stops_the_run_saved(grpo, monkeypatch):
    monkeypatch.setattr(collators.sft, "ROWS_CHECKED", 4)
    write_table(grpo, ["4"] * 70 + ["Oslo", "4"])
    keys = "trainer.rewards=[math]", "data.shuffle=false", "data.skip_batches=16"
    grpo.train(*keys).failed_with("sums.csv, line 72", "no number or formula", "saved at step 1")


@pytest.mark.usefixtures("one_device")
def test_each_reward_gets_its_own_copy_and_every_column_in_every_update(grpo):
    rows = [{"prompt": [{"role": "user", "content": f"say {n}"}], "tests": [1, {"deep": [2]}]} for n in range(8)]
    tiny.write_rows(grpo.data, [*rows[:7], rows[7] | {"hint": "h"}])
    seen = []

    def vandal(prompts, completions, completion_ids, tests, trainer_state, **_):
        rewards = [len(ids) + own.pop()["deep"].pop() for ids, own in zip(completion_ids, tests, strict=True)]
        for each in (*prompts, *completions, *completion_ids):
            each.clear()
        trainer_state.max_steps = -1
        return rewards

    def witness(prompts, completions, tests, hint, trainer_state):
        seen.append((prompts, tests, hint, trainer_state.global_step, trainer_state.max_steps))
        return [len(each) for each in completions]

    keys = "trainer.rewards=[]", "data.shuffle=false", "trainer.max_steps=2"
    GRPOTrainer(load_config(grpo.arguments(*keys)), rewards=[vandal, witness]).train()
    asked = [row["prompt"] for row in rows for _ in range(GROUP)]
    assert seen == [
        (asked[:16], [[1, {"deep": [2]}]] * 16, [None] * 16, 0, 2),
        (asked[16:], [[1, {"deep": [2]}]] * 16, [None] * 12 + ["h"] * 4, 1, 2),
    ]
    assert [line["prompt"] for line in grpo.rollouts()] == asked
    assert all(line["reward"] == len(line["completion_ids"]) + 3 > 3 for line in grpo.rollouts())


@pytest.mark.usefixtures("one_device")
def test_a_reward_knows_the_length_of_a_run_of_epochs(grpo):
    seen = set()

    def length(completion_ids, trainer_state):
        seen.add(trainer_state.max_steps)
        return list(map(len, completion_ids))

    keys = (
        "trainer.epochs=2",
        f"data.eval_dataset.path={tiny.write_rows(grpo.data.with_name('b.jsonl'), [{'prompt': 'b'}])}",
    )
    GRPOTrainer(load_config(grpo.arguments("trainer.rewards=[]", *keys)), rewards=[length]).train()
    assert seen == {2}


@pytest.mark.usefixtures("one_device")
def test_a_logged_metric_of_held_out_rows_weighs_every_answer_alike(grpo):
    levels = [0, 0, 0, 0, 10]
    held_out = tiny.write_rows(
        grpo.data.with_name("b.jsonl"), [{"prompt": f"b{n}", "level": each} for n, each in enumerate(levels)]
    )

    def length(completion_ids, level, log_metric):
        log_metric("once", np.mean([each or 0 for each in level]))
        for each in level:
            log_metric("each", each or 0)
        return list(map(len, completion_ids))

    GRPOTrainer(
        load_config(grpo.arguments("trainer.rewards=[]", f"data.eval_dataset.path={held_out}")), rewards=[length]
    ).train()
    assert grpo.column("eval_logged/once") == grpo.column("eval_logged/each") == [np.mean(levels)]


def test_a_reward_model_must_read_a_whole_answer(grpo, tmp_path):
    judge = write_classifier(tmp_path / "judge", max_position_embeddings=rollouts.LONGEST)
    assert "Compiling" not in grpo.train(f"trainer.rewards=[{judge}]").failed_with("reads 12 tokens").out
    judge = write_classifier(tmp_path / "longer", max_position_embeddings=rollouts.LONGEST + 1)
    grpo.train(f"trainer.rewards=[{judge}]").failed_with("prompts.jsonl, line", "reads 13", "max_completion_length")


def test_code_that_only_a_checkpoint_names_is_never_run(grpo, tmp_path):
    grpo.rewards.write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef even(): ...")
    stored = load_config(grpo.arguments()).to_dict()
    for rewards in (stored["trainer"]["rewards"], [f"{grpo.rewards}:even"], f"{grpo.rewards}:even"):
        stored["trainer"]["rewards"] = rewards
        (recipe := tmp_path / "metadata.json").write_text(json.dumps({"config": stored}))
        call(tools.preview.main, [f"recipe={recipe}"]).failed_with("only if you name it")
        imported = call(tools.import_config.main, [recipe, "--out", tmp_path / "new.yaml"])
        assert "it names code" in imported.out + imported.err
        assert not (tmp_path / "new.yaml").exists()
    assert not (tmp_path / "ran").exists()
    call(tools.preview.main, [f"recipe={recipe}", f"trainer.rewards=[{grpo.rewards}:even]"]).succeeded()
    assert (tmp_path / "ran").exists()


def test_a_launcher_takes_the_file_of_rewards_along(grpo):
    values = load_config(grpo.arguments()).to_dict()
    files = relocate_inputs(values, None)
    assert files[values["trainer"]["rewards"][0]["file"]] == grpo.rewards


@pytest.mark.peer
def test_a_reward_model_scores_the_whole_conversation_as_in_transformers(grpo, tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(grpo.model)
    torch.manual_seed(0)
    judge = AutoModelForSequenceClassification.from_pretrained(grpo.model, num_labels=1, pad_token_id=256)
    for each in (judge, tokenizer):
        each.save_pretrained(tmp_path / "judge")
    tiny.write_rows(grpo.data, [*rollouts.rows(2), {"prompt": "red"}, {"prompt": "up"}])
    named = f"trainer.rewards=[{tmp_path / 'judge'}]"
    assert "reward models" in grpo.train(named).succeeded().out
    for line in grpo.rollouts():
        asked = [{"role": "user", "content": line["prompt"]}] if isinstance(line["prompt"], str) else line["prompt"]
        chat = [*asked, {"role": "assistant", "content": line["completion"]}]
        expected = judge(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert line["rewards"] == {"judge": pytest.approx(expected, abs=1e-4)}
    judge.score.weight.data += 1
    judge.save_pretrained(tmp_path / "judge")
    grpo.train(named, "trainer.epochs=2").failed_with("the reward model judge")


def test_a_secret_that_a_reward_logs_reaches_no_file(grpo, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "not-a-real-key")
    grpo.rewards.write_text(
        "import os\n"
        "def even(completions, log_extra, **_):\n"
        "    log_extra('request', [{'key': os.environ['JUDGE_KEY']}] * len(completions))\n"
        "    return list(range(len(completions)))\n"
    )
    grpo.train("trainer.max_steps=1").succeeded()
    assert ["<hidden>" in str(line["logged"]) for line in grpo.rollouts()] == [True] * 16
    assert not [file for file in grpo.folder.rglob("*.json*") if "not-a-real-key" in file.read_text()]
