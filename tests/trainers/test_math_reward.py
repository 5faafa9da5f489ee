"""The reward `math` judges a reply's final result."""

import json
import threading

import pytest

from tests.support.rollouts import built_in
from tests.support.runs import SHARED

# A right answer, replies that earn 1, and replies that earn 0.
NUMBERS = [
    (
        "45%",
        [r"\boxed{45\%}", "45 percent", "It is 0.45", "So 45.", r"$\boxed{45}\%$", "9/20"],
        ["4.5%", "0.45%", "4500"],
    ),
    ("12.5", ["That is 12.5%.", r"$12.5\%$", "25/2", "12 1/2", "12½", "12,5", "12.50"], ["125", "12", "5", "1/2"]),
    ("0.125", ["The answer is 12.5%.", r"\boxed{\dfrac18}", ".125", "0,125"], ["The answer is 13%.", "125"]),
    (
        "3e-07",
        [r"\boxed{0.0000003}", r"$3 \times 10^{-7}$", "It is 3 x 10^-7.", "3·10⁻⁷", "3E-7"],
        ["4e-07", "0", "3", "-7"],
    ),
    ("6.02e23", [r"\boxed{6.02 \times 10^{23}}", "About 6.02e+23 atoms."], ["6.02", "6.03e23", "23"]),
    (
        "1024",
        ["It is 2^10.", "It is 2**10", "It is 2¹⁰.", "It is **1024**.", "*1024*", "1,024"],
        ["It is 2^9.", "10", "24"],
    ),
    (
        "4",
        ["It is 2^2.", "The answer is four.", "4!", "It is 4!"],
        ["It is 4^2.", "It is 2^4.", "It is -4.", r"\boxed{4!}"],
    ),
    ("1/3", ["0.333333", r"\frac13", r"$x = \frac{1}{3} \approx 0.33$", r"\boxed{0.\overline{3}}"], ["0.3", "3", "1"]),
    ("2 3/4", ["2.75", r"$2\frac{3}{4}$", "It is 11/4 cups."], ["It is 3/4.", "1.5", "2"]),
    (
        "-12",
        ["It is -12.", "\N{MINUS SIGN}12", "negative 12", "She has -$12.", "x=-12"],
        ["12", "- 12 eggs", "A top-12 list"],
    ),
    ("6", [r"\boxed{2(3)}", "06", "6.0", "the 6th"], [r"\boxed{2(4)}", "66", "6.6", "6x", "CO6"]),
    (
        "2,500",
        ["2500", "2 500", r"$2{,}500$", r"\boxed{2,\!500}", r"$2\,500$", "2'500", "$2,500.00"],
        ["500", "2.5", "2"],
    ),
    ("7 300", ["7300", "It is 7\N{NARROW NO-BREAK SPACE}300."], ["300", "7"]),
    ("7 300,5", ["7300.5", "7.300,5", "7,300.5", "7300,5"], ["300.5", "5", "73005"]),
    ("0,05", ["0.05", "5%", "0,05"], ["5", "0"]),
    ("1.250.000", ["1,250,000", "1.25 million", "12,50,000"], ["1.25", "1.25 billion"]),
    (r"\$18.90", ["It costs 18.90", "$18.9", "18,90 €", "€18.90", r"\boxed{\$18.90}", "18.90 dollars"], ["$18", "$90"]),
    ("$8", ["$5 + $3 = $8", "He had $5 and now has $8.", "8$", "USD 8"], ["He had $8 and now has $5."]),
    ("5 km", ["5", "5km", "It is 5 kilometres.", "5000 m", r"\boxed{5\text{ km}}", r"$5$ km"], ["5 m", "5 kg", "5000"]),
    (
        "36",
        ["It is 36 cm^2.", "36 m²", r"\boxed{36\,\mathrm{cm}^2}", "36 m/s", "36°C", r"$36^\circ$", "36m"],
        ["2", "36t"],
    ),
    ("2", ["It takes 120 minutes, or 2 hours."], ["It is 36 cm^2.", "2 million"]),
    ("3:45", ["At 3:45 pm.", "03:45"], ["At 1:15.", "45"]),
    ("123456789012345678901", ["123456789012345678901"], ["123456789012345678902"]),
]
FORMULAS = [
    ("3*sqrt(5)", [r"\boxed{3\sqrt5}", r"$\sqrt{45}$", "It is 3√5.", "It is 3 sqrt(5)."], ["3", "5", "It is sqrt(5)."]),
    ("sqrt(2)/2", [r"$\frac{1}{\sqrt{2}}$", "0.707107", "It is 1/sqrt(2)."], ["1", "2", "0.7"]),
    ("sqrt((1+2)*3)", ["3"], ["9"]),
    ("2*pi", [r"\boxed{2\pi}", "It is 2π.", "It is 2 pi.", r"$2\pi$ cm"], ["2", r"$\pi$"]),
    ("x**2 + 2*x + 1", ["$(x+1)^2$", "It is x^2 + 2x + 1.", "The answer is (x + 1)²."], ["1", "$x^2$"]),
    ("5!", ["5!", "120"], ["5"]),
    ("2t", ["$t + t$"], ["2"]),
    ("a + b + c", [r"\boxed{c+b+a}"], [r"\boxed{a+b}"]),
    ("log(8)/log(2)", ["3"], ["4"]),
    ("x = 5", ["5", "So $x = 5$.", r"\[ \begin{aligned} 2x &= 10 \\ x &= 5 \end{aligned} \]"], ["x = 6"]),
    ("y = 2x + 1", ["The line is y = 1 + 2x.", "$2x - y + 1 = 0$"], ["1", "$y = 2x$"]),
    (
        "2, 7",
        [r"\boxed{7, 2}", r"$x = \boxed{2}$ and $y = \boxed{7}$", "They are 2 and 7.", "x = 2 or x = 7"],
        ["7", "2.7"],
    ),
    (r"\pm 3", ["The roots are 3 and -3.", "±3"], ["3"]),
    ("(1,250)", ["The point is (1, 250).", r"$\left(1,250\right)$"], ["1250", "(250, 1)"]),
    (r"[0, \infty)", [r"$x \ge 0$", "It is [0, ∞)."], [r"$(0, \infty)$", "0"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"So $\begin{pmatrix} 1 \\ 4/2 \end{pmatrix}$"], ["2"]),
    ("B", [r"\boxed{B}", "The answer is (B).", r"\boxed{\text{(B) } 12}", "Answer: B"], ["The answer is C."]),
    (r"\text{Evelyn}", [r"So \boxed{\text{Evelyn}}", "Evelyn"], [r"\boxed{\text{Carla}}"]),
    (r"Add 2 and 3 to get $\boxed{5}$, as in 1.", ["It is 5"], ["1"]),
    ("He has 3 bags of 4. So he has 12 apples.", ["12"], ["4"]),
    ("<think>Is it 9?</think>\n\nThe answer is 11.", ["11"], ["9"]),
]
FINAL = [
    r"First \boxed{21}. Doubling it gives \boxed{42}.",
    r"\boxed{42} Check: 42 / 2 = 21.",
    r"\boxed{21}. Wait, that is wrong. It is 42.",
    r"\boxed{42}. Wait, let me check: 42 / 2 = 21. There is no mistake in step 3.",
    r"\boxed{21} is half, so the answer is 42.",
    r"I put it in \boxed{}: 42",
    r"\boxed{42} or $\boxed{42.0}$",
    r"$$\boxed{21 \times 2 = 42}$$",
    r"\boxed 42",
    "<answer>42</answer> That took 3 steps.",
    "<answer>21</answer> <answer>\nThere are 42 eggs.\n</answer>",
    r"Half is \boxed{21}. <answer>42</answer>",
    "The answer is 21.\n#### 42",
    "#### 42\nI used 2 sums.",
    "#### 1. Halve it\n21\n#### 2. Double it\nThat gives 42.",
    "#### Final Answer\n42, from 2 halves",
    "The answer is 42 because 21 is half of it.",
    "The answer is 21 + 21 = 42, from 2 halves.",
    "The answer is 41.6, which rounds up to 42.",
    "The answer is 21. Actually, it is 42.",
    "The answer is 21. No, the answer is 42.",
    "**Final answer:** $42$ (from 2 halves)",
    "Answer: 10 + 11 = 21 in May.\nIn all 21 + 21 = 42.",
    "The answer to the first part is 21. Doubled, that is 42.",
    "The answer is a number near 21 * 2, namely 42.",
    "Half of it is $x = 21$, so there are 42.",
    "It is 42, not 21.",
    "It is 42 (21 + 21).",
    "It is 42 eggs (see the 2 sums).",
    "There are 42 ways to choose $n$. I hope that's a help!",
    "Ann has 42 eggs after 3 days.",
    "1/2 of 84 is 42.",
    "It's 42.",
    "There are 40 + 2 = 42 shells.\n####",
    "Halving both sides gives 42 = x.",
    "It is 6 * 7m = 42m long.",
    '{"answer": 42, "steps": 2}',
    "42\n\nExplanation: there are 2 halves of 21.",
    r"\boxed{42} With 4 days, the answer would be 56.",
    "答案是42。",
    "<think>It is 21.</think>42",
    r"Is it \boxed{21}?</think>It is 42.",
    "<|channel>thought\nThe answer is 21.<channel|>It is 42.",
]
NOT_FINAL = [
    "",
    r"First \boxed{42}. Halving it gives \boxed{21}.",
    r"\boxed{42}. Oops, I meant 21.",
    r"\boxed{21} or \boxed{42}",
    r"$\boxed{42}$, $\boxed{21}$",
    r"\boxed{21, 42}",
    r"\boxed{21}, since 42 / 2 is half of 42.",
    r"It is 42, so \boxed{\frac{1}{",
    "The answer is 42 or 21.",
    "It is 21 or 42.",
    "21,42",
    "The answer is not 42.",
    "The answer is 42. No, that's wrong.",
    "The answer is 42.\n#### 21",
    "It is 42.\n#### unknown",
    "#### 42\n21",
    "It is 42. <answer>none</answer>",
    "<answer>21</answer> Not 42.",
    "42 and 1 make 43",
    "42 minus 39 is 3.",
    "21 + 21",
    "So we need 21 + 21 =",
    "It is 1/42.",
    "It is 0.42.",
    "<think>It is 42.</think>",
    r"<think>\boxed{42}</think>It is 21.",
    r"<think>The answer is 42. But",
    "<think>Hm.</think>42<think>Or",
    "<|channel>thought\nThe answer is 42.",
    r"\boxed{9^{9^{9^{9}}}}",
    "It is 9**9**9**9.",
    r"\boxed{(10^{9})!}",
    r"\boxed{\binom{1000000000}{100000000}}",
    r"\boxed{\gcd(10^{10^{10}}, 42)}",
    "1e999999999",
    r"\boxed{\frac{1}{0}}",
    "(" * 300 + "9" * 5000,
    "40 2",
    "The answer is 42.\nSo it is 43.",
    "It is between 41 and 42.",
    "The answer is 42. Hmm, that forgets one, so it is 43.",
    "<reasoning>It is 42, but",
]


@pytest.mark.parametrize(("answer", "right", "wrong"), NUMBERS + FORMULAS, ids=lambda each: str(each)[:20])
def test_a_result_counts_in_any_spelling_and_no_other_does(answer, right, wrong):
    rewards = {reply: built_in("math", reply, answer) for reply in right + wrong}
    assert rewards == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_only_the_final_result_counts():
    question = "Ann gets 14 eggs a day. How many has she after 3 days?"
    assert [reply for reply in FINAL if built_in("math", reply, "42", question) != 1] == []
    assert [reply for reply in NOT_FINAL if built_in("math", reply, "42", question) != 0] == []


@pytest.mark.parametrize(
    ("decimal_comma", "answer", "right", "wrong"),
    [
        (True, "2,5", "2.5", "2 and 5"),
        (True, "1,250", "1.25", "1250"),
        (True, "1.250", "Es sind 1250.", "1,25"),
        (False, "2,5", "5 and 2", "2.5"),
    ],
)
def test_the_key_says_what_a_comma_means(decimal_comma, answer, right, wrong):
    entry = {"name": "math", "decimal_comma": decimal_comma}
    assert (built_in(entry, right, answer), built_in(entry, wrong, answer)) == (1, 0)


def test_it_works_outside_the_main_thread():
    found, replies = [], [r"It is $\sqrt{144}$.", r"\boxed{8^{8^{8^{8}}}}"]
    thread = threading.Thread(target=lambda: found.extend(built_in("math", reply, "12") for reply in replies))
    thread.start()
    thread.join()
    assert found == [1, 0]


def read_shared(name):
    if not (file := SHARED / name).exists():
        pytest.skip(f"{name} is not here")
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_gsm8ks_solutions_are_right_and_with_another_last_line_wrong():
    for solution in (row["answer"] for row in read_shared("data/gsm8k_train.jsonl")[::10]):
        working, _, result = solution.rpartition("#### ")
        other = int(result.replace(",", "")) + 1
        replies = solution, f"{working}The answer is {result}.", f"{working}#### {other}", f"{working}It is {other}."
        assert [built_in("math", reply, solution) for reply in replies] == [1, 1, 0, 0], solution
