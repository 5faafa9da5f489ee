import json
import threading

import numpy as np
import pytest

import tools.import_config
import tools.preview
from collators.prompts import Prompt
from configs.schema.rewards import RewardConfig
from horizonlm import GRPOTrainer, UserError, load_config
from tests.support import jobs, rollouts, tiny
from tests.support.rollouts import GROUP, GrpoRun
from tests.support.runs import call
from tools.tpu.files import relocate_inputs
from trainers.rollouts.answers import Answer
from trainers.rollouts.built_in_rewards import score_built_in

FAULTY = """
import os, time

def faulty(completions, fault, **_):
    if "raise" in fault and not os.path.exists(__file__ + ".mended"):
        return [1 / 0]
    while "hang" in fault:
        try:
            time.sleep(10)
        except Exception:
            pass
    odd = {"nan": float("nan"), "text": "1"}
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


@pytest.mark.slow
def test_a_reward_that_fails_on_one_host_stops_both_saved(grpo):
    with jobs.job(grpo, 2, *with_fault(grpo, "raise")) as processes:
        outcomes = jobs.outcomes(processes)
    assert [each.status for each in outcomes] == [1, 1]
    outcomes[0].failed_with("On host 1", "line 7.", "saved at step 1")
    assert grpo.steps("resume") == [1]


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


def built_in(entry, text, reference):
    answer = Answer(Prompt([], "", {}, {None: reference}, ""), [], [], text, False)
    return score_built_in(RewardConfig.model_validate(entry), [answer])[0]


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
        ("math", "Paris", "Paris, of course", None),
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


def test_math_works_outside_the_main_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(built_in("math", "It is 12.", "12")))
    thread.start()
    thread.join()
    assert found == [1]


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
