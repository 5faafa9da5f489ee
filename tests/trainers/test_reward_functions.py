"""Reward functions as TRL, verl, open-r1 and ms-swift write them, on given answers and so mostly without a model."""

import asyncio
import http.server
import json
import pickle
import signal
import socket
import sys
import threading
import urllib.request
from collections import Counter

import httpx2
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
import yaml

from collators.sources.base import TableRow, load_json
from configs.stored_run import public_config
from horizonlm import UserError, load_config
from tests.support import rollouts, tiny
from tests.support.rewards import ASKED, PATIENCE, VERL, prepared, score
from tests.support.rollouts import GrpoRun
from trainers.rollouts import calls
from trainers.rollouts import collator as rewarded


@pytest.fixture
def file(tmp_path):
    def write(code):
        (tmp_path / "mine.py").write_text(code)
        return str(tmp_path / "mine.py")

    return write


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(calls, "RETRY_WAITS", (0.001, 0.002))


@pytest.mark.parametrize(
    "code",
    [
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):\n"
        "    return (solution_str == ground_truth) * extra_info['index'] + bonus * (data_source == 'school/sums')",
        "async def compute_score(solution_str, ground_truth, /, ability, **others):\n"
        "    assert (ability, sorted(others)) == ('math', ['bonus', 'data_source', 'extra_info'])\n"
        "    return {'score': (solution_str == ground_truth) * 3 + others['bonus']}",
        "def compute_score(data_sources, solution_strs, ground_truths, extra_infos, bonus):\n"
        "    return [(a == b) * c['index'] + bonus for a, b, c in zip(solution_strs, ground_truths, extra_infos)]",
    ],
    ids=["each", "async", "batch"],
)
def test_verls_functions_get_verls_arguments(code, file):
    rows = VERL, VERL | {"reward_model": {"ground_truth": "18"}}
    assert score([{"file": file(code), "kwargs": {"bonus": 0.5}}], rows).totals.tolist() == [3.5, 0.5, 0.5, 3.5]


def test_a_column_does_not_replace_the_default_of_a_verl_function():
    def judge(solution_str, ground_truth, score=1.0, bonus=None):
        return score * (solution_str == ground_truth) + bonus

    assert score(rows=[VERL | {"score": 7, "bonus": 2}], functions=[judge]).totals.tolist() == [3, 2]


def test_the_rest_of_a_verl_functions_dict_is_logged():
    def judge(solution_str, ground_truth):
        return {"score": 2.0 * (solution_str == ground_truth) - 1, "acc": solution_str == ground_truth, "pred": "p"}

    scores = score(functions=[judge])
    assert scores.totals.tolist() == [1, -1]
    assert {name: total / count for name, (total, count) in scores.metrics.items()} == {"judge/acc": 0.5}
    assert scores.extras == [{"judge/acc": True, "judge/pred": "p"}, {"judge/acc": False, "judge/pred": "p"}]
    with pytest.raises(UserError, match=r"a dict without `score` \(reward\) for a, line 1"):
        score(functions=[lambda solution_str: {"reward": 1}])


@pytest.mark.parametrize("answer", [42, 42.0, "42", "42.0", " 42 ", load_json("42.00")], ids=repr)
def test_a_number_judges_alike_however_the_file_holds_it(answer):
    def verls(solution_str, ground_truth):
        return solution_str == ground_truth.strip()

    row = (TableRow if isinstance(answer, str) else dict)(prompt="Six sevens?", answer=answer)
    entries = ["math", "exact", {"name": "exact", "pattern": r"[\d.]+"}]
    found = score(entries, [row], ["42", "42.0", "420", "42.5"], [verls]).by_reward
    assert [each.tolist() for each in found.values()] == [[1, 1, 0, 0]] * 3 + [[1, 0, 0, 0]]


OPEN_R1 = """
from .helpers import same

def accuracy(completions, solution, **kwargs):
    return [same(each[0]["content"], own) if own else None for each, own in zip(completions, solution)]

def as_text(prompts, completions, **kwargs):
    assert all(isinstance(each, str) and each[-1]["role"] == "user" for each in prompts)
    return [len(each) + (each[:1] == each[0] == "1") for each in completions]

def get_length_reward(per_character, offset=1):
    def length_reward(completions, **kwargs):
        return [offset + per_character * len(each[-1].get("content")) for each in completions]
    return length_reward
"""


def test_open_r1s_functions_read_messages_although_its_rows_hold_text(file, tmp_path):
    (tmp_path / "helpers.py").write_text("def same(a, b): return float(a == b)")
    path, rows = file(OPEN_R1), [{"problem": "Add 5 and 4.", "solution": each} for each in ("9", "")]
    factory = {"file": path, "function": "get_length_reward", "kwargs": {"per_character": 10}}
    found = score([f"{path}:accuracy", f"{path}:as_text", factory], rows, ["9", "18", ""]).by_reward
    assert found["accuracy"].tolist() == pytest.approx([1, 0, 0, *[float("nan")] * 3], nan_ok=True)
    assert (found["as_text"].tolist(), found["get_length_reward"].tolist()) == ([1, 3, 0] * 2, [11, 21, 1] * 2)
    with pytest.raises(UserError, match=r"needs the argument `per_character`.*kwargs: \{per_character: …\}"):
        score([f"{path}:get_length_reward"], rows)


def test_a_text_leaves_trls_function_as_a_plain_one():
    texts = ["Nine.", "9", ""]

    def ends_well(completions):
        assert [type(each) for each in pickle.loads(pickle.dumps(completions))] == [str] * 3
        assert all(dump(completions) == dump(texts) for dump in (json.dumps, yaml.dump, yaml.safe_dump))
        return [each[-1] in ".!?" for each in completions]

    assert score(rows=[{"prompt": "Add 5 and 4."}], texts=texts, functions=[ends_well]).totals.tolist() == [1, 0, 0]


PLUGIN = """
from swift.plugin import ORM, orms
from swift.rewards import AsyncORM
from swift.utils import get_logger

logger = get_logger()

class Accuracy(ORM):
    def __call__(self, completions, solution, **kwargs):
        assert [each[-1]["content"] for each in kwargs["messages"]] == completions
        assert [each[0]["content"] for each in kwargs["messages"]] == ["Add 5 and 4."] * 2
        assert (kwargs["finish_reason"], kwargs["is_truncated"]) == (["stop", "length"], [False, True])
        return [float(each.strip() == own) for each, own in zip(completions, solution)]

class Length(AsyncORM):
    async def __call__(self, texts, response_token_ids, trainer_state, **kwargs):
        return [self.args.scale * len(ids) + trainer_state.global_step for ids in response_token_ids]

orms["my_accuracy"] = Accuracy
"""


def test_ms_swifts_plugins_run_without_ms_swift_and_get_texts(file):
    path, rows = file(PLUGIN), [{"messages": ASKED, "solution": "9"}]
    entries = [f"{path}:my_accuracy", f"{path}:Accuracy", {"file": path, "function": "Length", "kwargs": {"scale": 2}}]
    found = score(entries, rows, ["9", "18 "]).by_reward
    assert [each.tolist() for each in found.values()] == [[1, 0], [1, 0], [9, 13]]
    assert "swift" not in sys.modules
    with pytest.raises(UserError, match=r"no function compute_score.*It has Accuracy, Length, my_accuracy\."):
        score([path], rows)


@pytest.mark.parametrize(
    ("code", "entry", "message"),
    [
        ("def f(completions, gold, **_): ...", {}, "`gold`, and the data has no such column. Did you mean golds"),
        ("def f(prompt, completions): ...", {}, "`prompt`.*Did you mean prompts"),
        ("def f(completions, *, solution): ...", {}, r"columns=\{solution:NAME\}"),
        ("def f(solution_str, ground_truth): ...", {}, r"line 1: the reward f needs `ground_truth`.*\{answer:NAME\}"),
        ("def f(solution_str, method): ...", {}, "`method`.*It can take data_source, solution_str"),
        ("def f(completions, scale=1): ...", {"kwargs": {"scal": 2}}, "no parameter scal. Did you mean scale"),
        ("async def f(completions): ...", {"threads": 2}, "Leave out `threads`"),
        ("class f: ...", {}, "a class without `__call__`"),
        ("class f:\n def __init__(self, size): ...\n def __call__(self, completions): ...", {}, "size.*kwargs"),
    ],
)
def test_a_signature_that_cannot_be_served_is_refused_at_the_start(code, entry, message, file):
    with pytest.raises(UserError, match=message):
        prepared([{"file": file(code), "function": "f"} | entry], [{"prompt": "a", "golds": 1}])


def test_a_column_may_first_appear_in_a_late_row_or_in_another_source(monkeypatch):
    monkeypatch.setattr(rewarded, "_ROWS_SEARCHED_FOR_COLUMNS", 2)
    rows = [{"prompt": "a"}] * 3 + [{"prompt": "b", "hint": "h"}]
    _, prompts = prepared([], rows, [{"prompt": "c", "level": 1}], functions=[lambda completions, hint, level: 0])
    assert prompts[0].columns == {"prompt": "a", "hint": None, "level": None}


@pytest.mark.parametrize(
    ("entry", "prefill", "texts", "expected"),
    [
        ("math", "It is \\boxed{", ["9}. I checked 2 times.", "8}. I checked 9 times."], [1, 0]),
        ("math", "It is 1", ["9", "/(1/9)"], [0, 1]),
        ("math", "<think>\nFirst,", [" 8</think>9", " 9"], [1, 0]),
        ("exact", "Answer:", [" 9", " 8"], [1, 0]),
        ("exact", "<think>", ["8</think>9", "9"], [1, 0]),
        ({"name": "regex", "pattern": r"\A<a>\d</a>\Z"}, "<a>", ["9</a>", "9"], [1, 0]),
    ],
)
def test_a_built_in_reward_judges_the_answer_with_its_prefill(entry, prefill, texts, expected):
    row = {"prompt": [*ASKED, {"role": "assistant", "content": prefill}], "answer": "9"}
    assert score([entry], [row], texts).totals.tolist() == expected


def test_async_rewards_run_together_and_beside_a_blocking_one():
    """Each can return only once the others have begun."""
    meeting = threading.Barrier(4, timeout=PATIENCE)

    def blocking(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # Only the main thread may do this.
        meeting.wait()
        return [1, 2]

    async def trls(completions):
        await asyncio.to_thread(meeting.wait)
        return [10, 20]

    async def verls(solution_str):
        await asyncio.to_thread(meeting.wait)
        return 100 * len(solution_str)

    assert score(functions=[blocking, trls, verls]).totals.tolist() == [111, 222]


def test_blocking_rewards_run_together_in_threads(file):
    path = file(
        f"import threading\nmeeting = threading.Barrier(3, timeout={PATIENCE})\n"
        "def trls(completions): return meeting.wait() * [] + [1, 2]\n"
        "def compute_score(solution_str): return meeting.wait() * 0 + 10 * len(solution_str)"
    )
    entries = [{"file": path, "function": "trls", "threads": 1}, {"file": path, "threads": 2}]
    assert score(entries).totals.tolist() == [11, 22]


def test_a_failure_or_the_time_limit_cancels_the_rewards_that_still_wait():
    began, cancelled = asyncio.Event(), threading.Semaphore(0)

    async def endless(completions):
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            cancelled.release()

    async def faulty(solution_str):
        await began.wait()
        return 1 / 0

    with pytest.raises(UserError, match=r"faulty raised ZeroDivisionError in line \d+ of .*test_reward_functions"):
        score(functions=[endless, faulty])
    assert cancelled.acquire(timeout=PATIENCE)
    with pytest.raises(UserError, match=r"endless did not return within 0.05 s"):
        score(functions=[endless], timeout=0.05)


@pytest.mark.usefixtures("waits")
@pytest.mark.parametrize("is_async", [False, True])
def test_a_transient_failure_is_retried_on_fresh_copies_and_logs_once(is_async, caplog):
    errors = [ConnectionResetError("gone"), TimeoutError("slow")]

    def flaky(completions, log_metric):
        lengths = [len(each.pop()["content"]) for each in completions]
        log_metric("left", len(errors))
        if errors:
            raise errors.pop()
        return lengths

    async def awaited(completions, log_metric):
        return flaky(completions, log_metric)

    scores = score(functions=[awaited if is_async else flaky])
    assert (scores.totals.tolist(), scores.metrics["left"][0]) == ([1, 2], 0)
    assert [each.partition("; ")[2] for each in caplog.messages] == [f"trying again in {s} s." for s in (0.001, 0.002)]


@pytest.mark.usefixtures("waits")
def test_only_the_answer_that_failed_is_scored_again_and_a_bug_never():
    seen = []

    def flaky(solution_str):
        seen.append(solution_str)
        if seen == ["9", "18"]:
            raise ConnectionError
        return {"9": 1, "18": 0}[solution_str]

    with pytest.raises(UserError, match=r"raised KeyError .* for a, line 1\."):
        score(rows=[VERL] * 2, texts=["9", "18", "7"], functions=[flaky])
    assert seen == ["9", "18", "18", "7"]


@pytest.fixture(scope="module")
def judge():
    """This server answers with the status that the path names, and hangs up at any other path."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path[1:].isdigit():
                self.send_error(int(self.path[1:]))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield {"up": f"http://127.0.0.1:{server.server_port}", "down": f"http://127.0.0.1:{unheard.getsockname()[1]}"}
        server.shutdown()


@pytest.mark.usefixtures("waits")
@pytest.mark.parametrize("client", ["requests", "httpx", "urllib", "aiohttp"])
def test_real_clients_are_retried_unless_the_request_is_at_fault(client, judge, monkeypatch):
    import aiohttp

    monkeypatch.setenv("no_proxy", "*")

    async def with_aiohttp(url):
        async with aiohttp.ClientSession() as session:
            await session.get(url, raise_for_status=True)

    get = {
        "requests": lambda url: requests.get(url, timeout=PATIENCE).raise_for_status(),
        "httpx": lambda url: httpx2.get(url, verify=False).raise_for_status(),
        "urllib": urllib.request.build_opener(urllib.request.ProxyHandler({})).open,
        "aiohttp": with_aiohttp,
    }[client]
    attempts = Counter()

    def remote(completions, url):
        attempts[url[0].rpartition("/")[2]] += 1
        return get(url[0])

    for url in (*(f"{judge['up']}/{path}" for path in (503, 429, "drop")), f"{judge['down']}/refuse"):
        with pytest.raises(UserError, match=r"in 3 attempts\. Once it can reach its service"):
            score(rows=[{"prompt": "a", "url": url}] * 2, functions=[remote])
    with pytest.raises(UserError, match="Correct it"):
        score(rows=[{"prompt": "a", "url": f"{judge['up']}/401"}], functions=[remote])
    assert attempts == {"503": 3, "429": 3, "drop": 3, "refuse": 3, "401": 1}


@pytest.fixture
def grpo(tmp_path):
    return GrpoRun.within(tmp_path, rollouts.write_model(tmp_path / "policy"), count=4)


def test_a_run_trains_on_verls_file_with_verls_function_and_continues_a_prefill(grpo, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "not-a-real-key")
    grpo.data, prefilled = grpo.data.with_name("train.parquet"), [*ASKED, {"role": "assistant", "content": "So "}]
    pq.write_table(pa.Table.from_pylist([VERL, VERL | {"prompt": prefilled}] * 2), grpo.data)
    grpo.rewards.write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info, key):\n"
        "    return {'score': len(solution_str) + int(ground_truth), 'index': extra_info['index'], 'known': len(key)}"
    )
    refusal = grpo.train(f"trainer.rewards=[{grpo.rewards}]").failed_with("needs the argument `key`", "kwargs")
    assert "Compiling" not in refusal.out
    keys = f"trainer.rewards=[math,{{file:{grpo.rewards},kwargs:{{key:not-a-real-key}}}}]", "data.shuffle=false"
    grpo.train(*keys).succeeded()
    asked = [*tiny.spell_out(ASKED)[0], tiny.START, *b"assistant\n"]
    assert [line["prompt_ids"] for line in grpo.rollouts()[::4]] == [asked, [*asked, *b"So "]] * 2
    assert all(line["rewards"]["compute_score"] == len(line["completion"]) + 9 for line in grpo.rollouts())
    assert (grpo.column("logged/compute_score/index"), grpo.column("logged/compute_score/known")) == ([3], [14])
    assert "not-a-real-key" not in json.dumps(public_config(load_config(grpo.arguments(*keys))))
    assert "resuming after 1" in grpo.train(*keys, "trainer.epochs=2").succeeded().out
