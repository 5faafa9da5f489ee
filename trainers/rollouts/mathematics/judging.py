"""Comparing a reply's final result with the right answer. math-verify parses and compares the formulas."""

import contextlib
import functools
import itertools
import math
import threading
from fractions import Fraction
from typing import Any, NamedTuple

import math_verify
import regex
import sympy

from collators.sources.base import BadRow
from trainers.rollouts.mathematics.final_result import Result, final_result, split_list, split_unit
from trainers.rollouts.mathematics.spelling import after_reasoning, as_latex, normalize, pairs_as_decimals

_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = r"[-+]?(?:\d{1,1000}(?:\.\d{1,1000})?|\.\d{1,1000})(?:[eE][-+]?\d{1,3})?"
_DATE = r"\d{4}-\d\d-\d\d|\d\d?([/-])\d\d?\1\d{4}|\d\.\d+\.\d"
_SPREADSHEET_ERROR = r"#\S+/0!|Err:\d+"  # The other errors have no digit, and are refused as words.
_ACCOUNTANTS_NEGATIVE = r"\p{Sc}? ?\(\p{Sc}?(\d+(?:\.\d+)?|[1-9]\d{0,2}(?:,\d{3})+\.\d+)\)"
_CLOCK = r"\d\d?:[0-5]\d(?::[0-5]\d)?"
_ARITHMETIC = r"[\d.$() ]+(?:(?:[-+*]|\\times|\\cdot)[\d.$() ]+)+"
_EQUALS = r"(?<![<>!])="
_OPTION = r"\(?([A-E])(?:\)[.:]?|[.:]) (?![-+*/=] )(.+)"
_COSTLY = r"(?:gcd|lcm|binom|choose|[Gg]amma).*(?:\d{5}|\^\{(?!\w{1,3}\}))|\^(?:\{\d+\}?\^){2}"
"""These are too slow even to parse, since the parser evaluates those functions and the ends of an interval."""
_LONGEST_FORMULA, _LARGEST_EXPONENT, _COST_OF_A_VARIABLE = 1000, 10**5, 1000
_DECIMALS, _SIGNIFICANT_DIGITS = 6, 5
# math-verify's own removal of units would take the `t` out of `2t`.
_LATEX = math_verify.LatexNormalizationConfig(malformed_operators=True, nits=True, boxed="none")
_parser_lock = threading.Lock()  # Rows are checked ahead in another thread.
math_verify.parser.TIMEOUT_WARNING_SHOWN = math_verify.grader.TIMEOUT_WARNING_SHOWN = True  # The caller has a timeout.


class _Value(NamedTuple):
    formula: str
    """It has no unit, currency or percent sign."""
    unit: str = ""
    is_percentage: bool = False


@functools.lru_cache(1024)
def parse_right_answer(text: str, decimal_comma: bool | None = None) -> list[list[_Value]]:
    """Return each interpretation as a list of values. Raise `BadRow` if the text is ambiguous or not mathematics."""
    if regex.fullmatch(_SPREADSHEET_ERROR, text.strip()):
        raise BadRow(f"the right answer {_shown(text)} is a spreadsheet's error. Correct the cell")
    if amount := regex.fullmatch(_ACCOUNTANTS_NEGATIVE, text.strip()):
        raise BadRow(f"the right answer {_shown(text)} may be negative. Write it as `-{amount[1]}` or `{amount[1]}`")
    normalized = normalize(text, bool(decimal_comma))
    is_latex = regex.search(r"\\[A-Za-z(\[]|\$.+\$", after_reasoning(text))
    result = final_result(normalized) or Result(normalized.strip() if is_latex else "")
    if result.is_a_guess and (listed := final_result(normalized, values=len(normalized))) and listed != result:
        result = listed._replace(is_a_guess=False)
    candidates = [_values(result.formula)]
    # What is set as LaTeX is meant as a result, even if it is a word.
    is_words = not is_latex and (
        regex.fullmatch(r"[A-Za-w ]{4,}|[A-Za-w][a-w]+(?<!^abc?|^[ab]c)", result.formula)
        or any(isinstance(_parsed(each.formula), str) for each in candidates[0])
    )
    if not candidates[0] or is_words or regex.search(_DATE, result.formula):
        raise BadRow(
            f"the right answer {_shown(text)} has no number or formula for the reward math. Correct it, or judge "
            "words with the reward exact"
        )
    if result.is_a_guess:
        raise BadRow(f"the right answer {_shown(text)} ends with several numbers. Put its result after ####")
    if decimal_comma is None and (as_decimal := pairs_as_decimals(result.formula)) != result.formula:
        if not is_latex:
            raise BadRow(
                f"the right answer {_shown(result.formula)} may be a decimal or a list. Write it as `{as_decimal}` or "
                f"`{result.formula.replace(',', ', ')}`, or set {{name: math, decimal_comma: true}} or false"
            )
        candidates.append(_values(as_decimal))
    return candidates + list(filter(None, map(_values, _other_forms(result.formula))))


def is_right(reply: str, right_answer: str, question: str = "", decimal_comma: bool | None = None) -> bool:
    """Judge a reply. It may write decimals with a point or a comma, whatever the data does."""
    candidates = parse_right_answer(right_answer, decimal_comma)
    normalized, question = normalize(reply), normalize(question)
    spellings = dict.fromkeys([normalized, normalize(reply, True) if decimal_comma else pairs_as_decimals(normalized)])
    for expected, text in itertools.product(candidates, spellings):
        single_word = text.strip() if text.strip().isalpha() else ""
        result = final_result(text, question, _count(expected)) or Result(single_word)
        exclaims = result.formula == text.strip() and "!" not in expected[0].formula
        formula = result.formula.rstrip("!") if exclaims else result.formula
        is_unfinished = not result.is_marked and regex.fullmatch(_ARITHMETIC, split_unit(formula)[0])
        if is_unfinished and regex.fullmatch(_NUMBER, expected[0].formula):
            continue  # The reply may only be repeating the question.
        # A question that counts in millions may want the count of them.
        unscaled = [formula.replace(f" {scale}", "") for scale in _SCALES if scale in question]
        with contextlib.suppress(Exception):  # SymPy raises many kinds of error on nonsense, which is simply wrong.
            if any(_are_the_same(expected, _values(each)) for each in (formula, *_other_forms(formula), *unscaled)):
                return True
    return False


def _shown(text: str) -> str:
    return f"`{'…' * (len(text) > 60)}{' '.join(text[-60:].split())}`"


def _other_forms(formula: str) -> list[str]:
    """List what else a formula stands for: `B` and `12` for `(B) 12`, and `1/3` for `1/3 ≈ 0.33`."""
    if option := regex.fullmatch(_OPTION, formula):
        return list(option.groups())
    exact = formula.rpartition("≈")[0].strip()
    return [exact] if exact and not regex.fullmatch(_NUMBER, exact.rpartition("=")[2].strip()) else []


def _values(formula: str) -> list[_Value]:
    values = []
    for item in split_list(formula):
        value, unit = split_unit(item.rpartition("≈")[2].strip())
        value = regex.sub(r"\\?\p{Sc} ?|°$", "", value)
        is_percentage = bool(regex.fullmatch(r"(?:.*=)?[^%]*%", value))
        value = value.removesuffix("%") if is_percentage else value
        *before, outcome = regex.split(_EQUALS, value)
        if len(before) != 1 or not regex.search(r"(?<!\\[a-z]*)[A-Za-z]", before[0]):
            is_a_name = before and regex.fullmatch(r" ?[A-Za-z]", outcome)
            value = (before[-1] if is_a_name else outcome).strip()  # This is a calculation, not an equation.
        if (scale := unit.partition(" ")[0].lower()) in _SCALES:
            value, unit = rf"({value})\cdot{_SCALES[scale]}", unit.partition(" ")[2]
        values.append(_Value(value, unit, is_percentage))
    return values


def _count(values: list[_Value]) -> int:
    return len(values) + sum(r"\pm" in each.formula for each in values)


def _are_the_same(expected: list[_Value], found: list[_Value]) -> bool:
    if not found:
        return False
    if _count(expected) > 1 or (len(found) > 1 and "," in expected[0].formula):
        return _are_equal(*(_parsed(", ".join(each.formula for each in side)) for side in (expected, found)))
    # As in `120 minutes, or 2 hours`, all must say the same.
    return any(_is_value(expected[0], each) and all(_is_value(each, other) for other in found) for each in found)


def _is_value(expected: _Value, found: _Value) -> bool:
    if expected == found:
        return True
    if regex.fullmatch(_CLOCK, expected.formula) and regex.fullmatch(_CLOCK, found.formula):
        halves = {each.unit.lower() for each in (expected, found)} & {"am", "pm"}
        return expected.formula.lstrip("0") == found.formula.lstrip("0") and len(halves) < 2
    if len(sides := regex.split(_EQUALS, found.formula)) == 2 and not regex.search("[=<>]", expected.formula):
        outcome = f"{sides[1]}{'%' * found.is_percentage} {found.unit}"
        return _are_the_same([expected], _values(outcome))
    first, second = _parsed(expected.formula), _parsed(found.formula)
    if isinstance(first, sympy.Expr) and isinstance(second, sympy.Expr):
        if expected.is_percentage != found.is_percentage:  # 35% answers both "what percent" and "what share"
            hundredth = sympy.Rational(1, 100) ** (1 if found.is_percentage else -1)
            return _are_equal(first, second) or _are_equal(first, second * hundredth)
        if (factor := _conversion(found.unit, expected.unit)) != 1:
            return bool(factor.is_number) and _are_equal(first, second * factor)
    return _are_equal(first, second)


def _conversion(given: str, wanted: str) -> Any:
    """Return the factor between units. It is 1 if SymPy lacks one, and symbolic if their dimensions differ."""
    if not (given and wanted) or given == wanted or regex.search(r"[/^]|\bper\b", f"{given} {wanted}"):
        return 1
    from sympy.physics import units

    known = [getattr(units, each.split()[0].replace("tre", "ter"), None) for each in (given, wanted)]
    return units.convert_to(*known) / known[1] if all(isinstance(each, units.Quantity) for each in known) else 1


def _are_equal(expected: Any, found: Any) -> bool:
    if isinstance(expected, str) or isinstance(found, str):
        return str(expected).lower() == str(found).lower()
    if _is_too_large(expected) or _is_too_large(found):
        return bool(expected == found)
    decimals = _DECIMALS
    if all(isinstance(each, sympy.Expr) and each.is_number for each in (expected, found)):
        exact = [
            each.xreplace({n: sympy.Rational(str(n)) for n in each.atoms(sympy.Float)}) for each in (expected, found)
        ]
        first, second = (each.doit() for each in exact)
        if first == second:
            return True
        if first.is_Rational and second.is_Rational and not (expected.has(sympy.Float) or found.has(sympy.Float)):
            return False
        if 0 < (size := abs(complex(first or second))) < 1:  # Otherwise all tiny numbers would round to the same value.
            decimals = max(_DECIMALS, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(size)))
    return math_verify.verify(expected, found, decimals, allow_set_relation_comp=True, timeout_seconds=None)


@functools.lru_cache(1024)
def _parsed(formula: str) -> Any:
    """Parse a formula into SymPy. What math-verify cannot parse stays text, and equals only itself."""
    if regex.fullmatch(_NUMBER, formula):
        number = Fraction(formula)
        return sympy.Integer(number.numerator) if number.denominator == 1 else sympy.Float(formula)
    latex, found = as_latex(formula), []
    if len(latex) <= _LONGEST_FORMULA and not regex.search(_COSTLY, latex):
        with _parser_lock:
            targets = [math_verify.LatexExtractionConfig(normalization_config=_LATEX)]
            found = math_verify.parse(f"$${latex}$$", targets, "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else "".join(latex.split())


def _is_too_large(expression: Any) -> bool:
    """Tell whether evaluating it would take all memory, as a tower of powers does. Inner parts are sized first."""
    for part in sympy.postorder_traversal(expression.as_immutable() if hasattr(expression, "rows") else expression):
        if isinstance(part, sympy.Pow):
            base = _size(part.base)
            if _size(part.exp) * (abs(sympy.log(base, 10)) if base else _COST_OF_A_VARIABLE) > _LARGEST_EXPONENT:
                return True
        elif isinstance(part, sympy.factorial | sympy.binomial | sympy.exp) and _size(part.args[0]) > 10**4:
            return True
    return False


def _size(expression: Any) -> Any:
    """Return the absolute value, or 0 for anything that is not a finite number."""
    size = abs(expression.evalf(5)) if expression.is_number else sympy.S.Zero
    return size if size.is_Float else 0
