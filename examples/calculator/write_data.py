"""Writes word problems into a folder: demonstrations for SFT, and other problems for GRPO and for testing.

A quarter of the demonstrations call the calculator. The rest just state the result, which a small model cannot imitate.
So SFT teaches the form of a call, and GRPO has to find out that calling pays.
"""

import json
import random
import sys
from pathlib import Path

from calculator import calculator
from transformers.utils import get_json_schema

PROBLEMS = (
    ("A crate holds {a} {things}. How many are in {b} crates?", "{a} * {b}"),
    ("A shop sells {a} {things} a day. How many does it sell in {b} days?", "{a} * {b}"),
    ("We had {big} {things} and gave away {a}. How many are left?", "{big} - {a}"),
    ("There are {b} boxes of {a} {things}, and {big} loose ones. How many are there in all?", "{b} * {a} + {big}"),
)
THINGS = ("apples", "books", "coins", "eggs", "pens", "shells", "stamps", "marbles")
SIZES = {"demonstrations": 192, "train": 256, "test": 64}


def problem(chance: random.Random) -> tuple[str, str]:
    values = {"a": chance.randint(112, 989), "b": chance.randint(12, 98), "big": chance.randint(1001, 9999)}
    question, expression = chance.choice(PROBLEMS)
    return question.format(things=chance.choice(THINGS), **values), expression.format(**values)


def demonstration(question: str, expression: str, calls: bool) -> dict[str, object]:
    result, call = calculator(expression), {"name": "calculator", "arguments": {"expression": expression}}
    working = [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": result},
    ]
    answer = {"role": "assistant", "content": f"The answer is {result}."}
    messages = [{"role": "user", "content": question}, *(working if calls else []), answer]
    return {"messages": messages, "tools": [get_json_schema(calculator)]}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    for name, size in SIZES.items():
        rows = [
            demonstration(question, expression, calls=number % 4 == 0)
            if name == "demonstrations"
            else {"prompt": question, "answer": calculator(expression)}
            for number, (question, expression) in enumerate(problem(chance) for _ in range(size))
        ]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
