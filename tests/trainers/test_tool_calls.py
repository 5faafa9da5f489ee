"""How tools and environments are called, without a model. Barriers show what runs together, so nothing is timed."""

import asyncio
import json
import runpy
import sqlite3
import sys
import threading
from datetime import date
from typing import NamedTuple

import math_verify
import pytest

from collators.chat.dialogue import Dialogue
from collators.chat.template import ChatTemplate
from horizonlm import UserError
from tests.support.episodes import TEMPLATE
from tools.benchmarks.byte_tokenizer import byte_tokenizer
from trainers.episodes.calling import Caller
from trainers.episodes.episode import Episode
from trainers.episodes.toolbox import Toolbox
from trainers.user_code import UserFiles

PATIENCE = 60  # Only a test that fails waits this long.
TOKENIZER = byte_tokenizer()
TOKENIZER.chat_template = TEMPLATE


def tool(function):
    function.__doc__ = "A tool."
    return function


def play(turns, tools=(), factory=None, limit=8, seconds=PATIENCE, episodes=1, toolbox=None):
    """A turn is a text, or the names that it calls. Returns the first episode's replies and its transcript."""
    toolbox = toolbox or Toolbox(tools, {None: factory} if factory else {}, Caller(limit, seconds))
    dialogue = Dialogue(TOKENIZER, ChatTemplate(TOKENIZER, date.today(), "a"), (), toolbox.all_schemas)

    async def one():
        await (episode := Episode(toolbox, dialogue, None, "a, line 3")).reset({"Size ": 1, "other": 2})
        for turn in turns:
            calls = (f"<tool_call>{json.dumps({'name': name})}</tool_call>" for name in turn)
            text = turn if isinstance(turn, str) else "".join(calls)
            await episode.answer([], TOKENIZER.encode(f"{text}<|im_end|>"), False, 999)
        transcript = await episode.finish()
        episode.release()
        return transcript

    async def together():
        return await asyncio.gather(*(one() for _ in range(episodes)))

    transcript = toolbox.caller.wait_for(together())[0]
    return [each["content"] for each in transcript.messages if each["role"] != "assistant"], transcript


def test_plain_and_async_calls_run_together_up_to_the_limit():
    barrier, running, most = threading.Barrier(4, timeout=PATIENCE), [], []

    @tool
    def plain():
        running.append(1)
        most.append(len(running))
        barrier.wait()
        return running.pop()

    @tool
    async def awaited():
        return await asyncio.to_thread(plain) + 1

    replies, transcript = play([["awaited", "plain"]], [plain, awaited], limit=4, episodes=6)
    assert (replies, max(most), len(most), transcript.failed_calls) == (["2", "1"], 4, 12, 0)


@pytest.mark.parametrize("limit", [1, 8])
def test_a_tools_failure_is_its_result(limit, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "a-long-secret")
    errors = [ValueError("no such page with a-long-secret"), TimeoutError("socket"), StopIteration(), KeyError()]

    @tool
    def raising():
        raise errors.pop(0)

    @tool
    async def leaving():
        sys.exit("bye")

    @tool
    def needy(page: int):
        pass

    needy.__doc__ = "A tool.\n\nArgs:\n    page: Which."
    turns = [*[["raising"]] * 4, ["leaving"], ["other"], ["needy"]]
    replies, transcript = play(turns, [raising, leaving, needy], limit=limit)
    causes = [
        "no such page with <hidden>",
        "socket",
        "StopIteration()",
        "KeyError",
        "bye",
        "There is no tool called other.",
    ]
    assert replies[:-1] == [str({"error": cause}) for cause in causes]
    assert "required positional argument: 'page'" in replies[-1]
    assert transcript.calls == transcript.failed_calls == 7


@pytest.mark.parametrize("limit", [1, 8])
def test_a_call_that_hangs_is_ended_and_its_environment_is_not_used_again(limit):
    unwound, made = threading.Event(), []

    class Spinning:
        def __init__(self):
            made.append(self)

        def reset(self):
            self.thread = threading.get_ident()

        @tool
        def spin(self):
            try:
                while True:
                    pass
            finally:
                unwound.set()

        @tool
        async def sleep(self):
            await asyncio.sleep(PATIENCE)

        @tool
        def quick(self):
            return "done" if self.thread == threading.get_ident() else "moved"

    toolbox = Toolbox([], {None: Spinning}, Caller(limit, 0.5))
    late = "{'error': 'The tool did not return within 0.5 s.'}"
    assert play([["spin", "sleep"], ["quick"]], toolbox=toolbox)[0] == [late, late, "done"]
    assert unwound.wait(PATIENCE)
    play([], toolbox=toolbox), play([], toolbox=toolbox)
    assert len(made) == 2


def test_a_call_that_is_stuck_outside_python_does_not_hold_up_its_environment():
    released = threading.Event()

    class Stuck:
        def reset(self):
            pass

        @tool
        def wait(self):
            released.wait(PATIENCE)

        def get_reward(self):
            return 1

    transcript = play([["wait"]], factory=Stuck, seconds=0.5)[1]
    released.set()
    assert (transcript.failed_calls, transcript.reward) == (1, 1)


def test_an_environment_keeps_its_thread_and_the_order_of_its_calls():
    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def reset(self, size):
            self.connection.executescript(f"drop table if exists t; create table t as select {size} as n")

        @tool
        async def double(self):
            await asyncio.sleep(0.05)
            self.factor = 2

        @tool
        def read(self):
            return self.connection.execute("select n from t").fetchone()[0] * self.factor

        async def get_reward(self):
            return 0.5

    replies, transcript = play([["double", "read"]], factory=Database, episodes=3)
    assert (replies, transcript.reward, transcript.environment) == (["None", "2"], 0.5, "Database")


def test_a_tool_that_sets_an_alarm_gets_the_main_thread_and_others_that_need_it_stop_the_run(tmp_path):
    code = (
        'import signal\ndef limited():\n    "A tool."\n    signal.signal(signal.NAME, signal.SIG_DFL)\n    return 1\n'
    )
    (tmp_path / "own.py").write_text(code.replace("NAME", "SIG" + "ALRM"))
    assert play([["limited"]], [UserFiles().find(str(tmp_path / "own.py"), "limited", "")])[0] == ["1"]
    (tmp_path / "other.py").write_text(code.replace("NAME", "SIGUSR2"))
    limited = runpy.run_path(str(tmp_path / "other.py"))["limited"]
    with pytest.raises(UserError, match=r"limited raised ValueError in line 4.*tool_concurrency=1"):
        play([["limited"]], [limited])
    assert play([["limited"]], [limited], limit=1)[0] == ["1"]


def test_tools_that_capture_what_is_printed_get_their_own_output(tmp_path):
    (tmp_path / "own.py").write_text(
        'import contextlib, io, time\ndef capture():\n    "A tool."\n'
        f"    with contextlib.{'redirect'}_stdout(io.StringIO()) as out:\n"
        "        time.sleep(0.02)\n        print(1)\n    return out.getvalue()\n"
    )
    assert play([["capture"] * 3], [UserFiles().find(str(tmp_path / "own.py"), "capture", "")])[0] == ["1\n"] * 3


def test_math_verify_stops_the_run_in_a_thread_and_works_in_the_main_one():
    @tool
    def check():
        return math_verify.parse("$1$")[0]

    with pytest.raises(UserError, match="tool_concurrency=1"):
        play([["check"]], [check])
    assert play([["check"]], [check], limit=1)[0] == ["1"]


def test_an_exit_in_a_task_a_cancelled_one_and_a_result_that_cannot_be_written_are_failures():
    @tool
    async def leaving():
        await asyncio.create_task(asyncio.to_thread(sys.exit, "bye"))

    @tool
    async def cancelled():
        (task := asyncio.create_task(asyncio.sleep(PATIENCE))).cancel()
        await task

    @tool
    def huge():
        return 10**9000

    replies, _ = play([["leaving", "cancelled", "huge"]], [leaving, cancelled, huge])
    assert [each[:21] for each in replies] == ["{'error': 'bye'}", "{'error': 'something ", "{'error': 'Exceeds th"]


def test_results_become_text():
    results = [
        [{"type": "text", "text": "a"}] * 2,
        [1, "b"],
        {"c": None},
        "half \ud800",
        [{"type": "image", "image": b""}],
    ]

    @tool
    def anything():
        return results.pop(0)

    assert play([["anything"]] * 4, [anything])[0] == ["aa", "[1, 'b']", "{'c': None}", "half ?"]
    with pytest.raises(UserError, match=r"The tool anything returned an image.*for a, line 3"):
        play([["anything"]], [anything])


class Outcome(NamedTuple):
    reply: str
    reward: float
    done: bool


@pytest.mark.parametrize(
    ("returns", "is_tool"),
    [(str, True), ("str", True), (tuple[str, float, bool], False), (Outcome, False), ("Outcome", False)],
)
def test_step_is_trls_tool_if_it_declares_a_result_that_is_no_tuple(returns, is_tool):
    class Game:
        def reset(self):
            pass

        def step(self, action: str):
            """Move.

            Args:
                action: Where to.
            """

    Game.step.__annotations__["return"] = returns
    kind = Toolbox([], {None: Game}, Caller(1, PATIENCE)).kinds[None]
    assert (kind.methods, kind.answers_text, kind.has_reward) == (["step"] * is_tool, not is_tool, not is_tool)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda text: "reply", "returned 'reply', and not (reply, reward, done), for a, line 3"),
        (lambda text: ("a", float("nan"), False), "the reward nan, which is neither"),
        (lambda text: (None, 0, False), "no reply although it is not done"),
        (lambda text: 1 / 0, "Game.step raised ZeroDivisionError in line"),
        (lambda text: threading.Event().wait(2), "did not return within 0.5 s for a, line 3"),
    ],
)
def test_a_step_that_breaks_names_its_row(step, message):
    game = type("Game", (), {"reset": lambda self: None, "step": lambda self, text: step(text)})
    with pytest.raises(UserError) as error:
        play(["hello"], factory=game, seconds=0.5)
    assert message in str(error.value)
