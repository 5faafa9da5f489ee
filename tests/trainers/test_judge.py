"""The reward `judge`, against a stand-in for its server and against llama.cpp's."""

import contextlib
import http.server
import itertools
import json
import threading
import time

import numpy as np
import pytest
from tokenizers import pre_tokenizers

import tools.evaluate
from configs.schema.rewards import RewardConfig
from horizonlm import UserError
from tests.support import episodes, llama_cpp
from tests.support.buckets import free_port
from tests.support.gguf_models import CONFIGS, byte_level, export_gguf, write_model
from tests.support.rewards import score
from tests.support.rollouts import GrpoRun
from tests.support.runs import call
from tools.benchmarks.byte_tokenizer import CHATML
from trainers.rollouts import calls

KEY = "sk-not-a-real-one-123"


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(calls, "RETRY_WAITS", (0.01,) * 6)
    monkeypatch.setenv("JUDGE_AUTH", KEY + "\n")


@contextlib.contextmanager
def server(reply):
    """`reply` gets the answer to be judged. It gives a verdict, or a status with headers and a body, or `None`."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            case = json.loads(body["messages"][1]["content"])
            seen.append(
                {"at": time.monotonic(), "path": self.path, "key": self.headers["Authorization"], "case": case} | body
            )
            if (outcome := reply(case["conversation"][-1]["content"])) is None:
                return  # The connection breaks.
            if isinstance(outcome, str):
                choice = {"message": {"content": outcome}, "finish_reason": "length" if "…" in outcome else "stop"}
                outcome = 200, {}, json.dumps({"choices": [choice]})
            status, headers, text = outcome
            with contextlib.suppress(OSError):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(text.encode())}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield {"name": "judge", "url": f"http://127.0.0.1:{listening.server_port}/v1", "rubric": "Be {kind}."}, seen
        finally:
            listening.shutdown()


def test_the_judge_gets_the_rubric_and_the_answer_without_its_thought_and_no_key_unasked(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with server(lambda answer: f"Fine.\nScore: {answer}") as (entry, seen):
        given = {
            "model": "big",
            "column": "reward_model.ground_truth",
            "max_score": 5,
            "kwargs": {"temperature": None, "seed": 1},
        }
        assert score([entry | given], texts=["<think>5</think>4", "1.5"]).totals.tolist() == [0.8, 0.3]
    request = next(each for each in seen if each["case"]["conversation"][-1]["content"] == "4")
    assert (request["path"], request["key"], request["model"], request["seed"]) == (
        "/v1/chat/completions",
        None,
        "big",
        1,
    )
    assert "temperature" not in request
    assert request["case"]["reference_answer"] == "9"
    assert request["case"]["conversation"][0] == {"role": "user", "content": "Add 5 and 4."}
    assert "Be {kind}.\n" in request["messages"][0]["content"]


def test_an_unreadable_verdict_is_no_score_and_leaves_the_answer_out_of_its_group():
    readable = {
        "Score: 7": 0.7,
        "Score: 8 out of 10": 0.8,
        "Score: 9/10.0": 0.9,
        "a\n**Score:** 10/10.": 1,
        '{"score": 2.5}': 0.25,
        "Score: 10 it says. score = 0\n": 0,
    }
    unreadable = [
        "",
        "7",
        "Score: 11",
        "Score: -1",
        "Score: 3/5",
        "It says Score: 10, which is false",
        "… Score: 1",
        "Score: 7,5",
    ]
    with server(lambda answer: answer) as (entry, _):
        scores = score([entry, {"name": "regex", "pattern": ".?"}], texts=[*readable, *unreadable])
    np.testing.assert_allclose(scores.totals, [1 + each for each in readable.values()] + [np.nan] * len(unreadable))
    assert scores.metrics["judge/unreadable"].tolist() == pytest.approx([len(unreadable), len(scores.totals)])
    assert [each["judge/verdict"] for each in scores.extras] == [*readable, *unreadable]


def test_failures_stalls_and_broken_connections_are_tried_again_beyond_the_rewards_time_limit():
    released, outcomes = threading.Event(), [(500, {}, "oops"), None, "stall", (408, {}, ""), "Score: 6"]

    def reply(answer):
        outcome = "Score: 1" if answer == "b" else outcomes.pop(0)
        return released.wait(60) and None if outcome == "stall" else outcome

    with server(reply) as (entry, seen):
        assert score([entry | {"timeout": 1}], texts="ab", timeout=0.5).totals.tolist() == [0.6, 0.1]
        released.set()
    assert len(seen) == 6


def test_after_429_all_requests_wait_as_long_as_the_server_asks():
    outcomes = iter([(429, {"Retry-After": "0.5"}, "slow down")])
    with server(lambda answer: next(outcomes, "Score: 5")) as (entry, seen):
        assert score([entry | {"requests_per_minute": 300}], texts="abc").totals.tolist() == [0.5] * 3
    gaps = np.diff([each["at"] for each in seen])
    assert (len(seen), gaps[0] >= 0.5, gaps[1:].sum() >= 0.3) == (4, True, True)


def test_a_request_that_keeps_losing_to_others_does_not_give_up():
    counter, barrier = itertools.count(), threading.Barrier(2, timeout=60)

    def reply(answer):
        if answer == "unlucky" and next(counter) >= 9:
            return "Score: 0"
        barrier.wait()
        time.sleep(0.05 * (answer == "unlucky"))
        return (429, {}, "") if answer == "unlucky" else "Score: 10"

    with server(reply) as (entry, _):
        assert score([entry | {"concurrency": 2}], texts=["unlucky", *"123456789"]).totals.tolist() == [0] + [1] * 9


@pytest.mark.parametrize(
    ("outcome", "requests", "message"),
    [
        ((503, {}, "down"), 7, "got HTTP 503 (down) from http://127.0.0.1:"),
        ((429, {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}, "quota"), 1, "has given up"),
        ((401, {}, f"Wrong key: {KEY}"), 1, "(Wrong key: <hidden>). Its `api_key_env` must name"),
        ((307, {"Location": "/elsewhere"}, ""), 1, "Check its `model`, and its `url`"),
        ((400, {}, "too long"), 1, "HTTP 400 (too long) for a, line 1"),
        ((200, {}, "<html>"), 1, "no chat completion"),
    ],
)
def test_what_retries_cannot_mend_stops_the_run_with_its_cause(outcome, requests, message):
    with server(lambda answer: outcome) as (entry, seen), pytest.raises(UserError) as error:
        score([entry | {"api_key_env": "JUDGE_AUTH"}], texts="a")
    assert message in str(error.value)
    assert [each["key"] for each in seen] == [f"Bearer {KEY}"] * requests


def test_a_server_that_is_not_there_and_a_key_that_is_not_set_are_named():
    entry = {"name": "judge", "url": f"http://127.0.0.1:{free_port()}/v1", "rubric": "a"}
    with pytest.raises(UserError, match=r"met ConnectError.*the same command goes on"):
        score([entry])
    with pytest.raises(UserError, match="needs its key in the variable NOT_SET"):
        score([entry | {"api_key_env": "NOT_SET"}])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("", "needs a server and a rubric"),
        (",url:'localhost:8080'", "a whole address"),
        (f",url:'http://me:{KEY}@127.0.0.1/v1'", "no password and no query"),
        (f",url:'http://127.0.0.1/v1?key={KEY}'", "no password and no query"),
        (f",url:'http://127.0.0.1/v1',api_key_env:{KEY}", "not the key itself"),
        (f",url:'http://127.0.0.1/v1',kwargs:{{api_key:{KEY}}}", "may not hold api_key"),
        (f",url:'http://127.0.0.1/v1',api_key:{KEY}", "Unknown key"),
    ],
)
def test_a_key_in_the_wrong_place_is_refused_and_not_repeated(fields, message, tmp_path):
    outcome = GrpoRun.within(tmp_path, tmp_path).train(f"trainer.rewards=[{{name:judge,rubric:a{fields}}}]")
    assert KEY not in outcome.failed_with(message).err


def test_a_run_learns_from_whole_episodes_and_its_key_reaches_no_file(tmp_path):
    run, failing = episodes.EpisodeRun.within(tmp_path, episodes.write_model(tmp_path / "model")), [(500, {}, KEY)]
    with server(lambda answer: failing.pop() if failing else f"{KEY} Score: {len(answer) % 11}") as (entry, seen):
        judge = f"trainer.rewards=[{{name:judge,url:'{entry['url']}',model:org/big,rubric:a,api_key_env:JUDGE_AUTH}}]"
        outcome = run.train(judge, episodes.WITH_TOOLS[0], "trainer.max_steps=1", "trainer.report=true").succeeded()
        for line in run.rollouts():
            assert line["reward"] == len(line["messages"][-1]["content"]) % 11 / 10
            assert line["messages"] in [each["case"]["conversation"][1:] for each in seen]
        assert "<hidden>" in outcome.err
        assert KEY not in outcome.out + outcome.err
        assert not [file for file in run.folder.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
        seen.clear()
        call(tools.evaluate.main, [run.folder]).failed_with("trainer.rewards names code", entry["url"])
        assert not seen
    assert RewardConfig.model_validate(run.metadata(1)["config"]["trainer"]["rewards"][0]).api_key_env == "JUDGE_AUTH"


@pytest.mark.peer
def test_llama_cpps_server_judges_and_checks_the_key(tmp_path):
    (tokenizer := byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False))).chat_template = CHATML
    model = write_model(tmp_path / "model", CONFIGS["linear"] | {"max_position_embeddings": 1024}, tokenizer)
    export_gguf(model, tmp_path / "a.gguf").succeeded()
    with llama_cpp.llama_server(tmp_path / "a.gguf", "--api-key", KEY, "-c", 1024) as post:
        entry = {"name": "judge", "url": f"{post.address}/v1", "rubric": "Right.", "api_key_env": "JUDGE_AUTH"}
        # A random model gives a verdict only if a grammar makes it.
        scores = score([entry | {"kwargs": {"grammar": 'root ::= "Score: " [0-9]'}}], texts=["9", "18", "no"])
        assert [f"Score: {round(10 * each)}" for each in scores.totals] == [e["judge/verdict"] for e in scores.extras]
        assert np.isnan(score([entry | {"kwargs": {"max_tokens": 4, "grammar": "root ::= [a-z]+"}}]).totals).all()
        with pytest.raises(UserError, match="HTTP 401"):
            score([entry | {"api_key_env": None}])
        with pytest.raises(UserError, match=r"HTTP 400 .*context.* for a, line 1"):
            score([entry], texts=["x" * 5000])
