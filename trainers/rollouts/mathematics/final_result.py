"""Extracting the final result from a normalised text. docs/grpo.md has the rules."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from trainers.rollouts.mathematics.spelling import FUNCTIONS

# The patterns below are built from these parts.
# Within a sentence, a formula has spaces only around operators and inside brackets.
_GRAMMAR = r"""(?sx)(?(DEFINE)
    (?P<number>    (?: \d+(?:\.\d+)? | (?<![\w.])\.\d+ ) (?:[eE][-+]?\d+)? (?:\.(?=\\overline))? )
    (?P<variable>  (?: [xyz]{2,3} | abc|ab|ac|bc | [A-Za-z] ) (?![A-Za-z']) )
    (?P<function>  FUNCTIONS (?![A-Za-z]) )
    (?P<symbol>    (?&number) | \\(?!boxed|fbox|end)[A-Za-z]+ | (?&function)(?=\(|_|\ [a-z\d]\b) | (?&variable) )
    (?P<braces>    \{ (?:[^{}]|(?&braces))*+ \} )
    (?P<brackets>  [(\[] (?![(\[]{8}) (?: (?&symbol) | (?&brackets) | [-+*/^!,.\ {}] )++ [)\]]
                   | \\\{ [^\n]{0,200}? \\\} )
    (?P<factor>    (?&symbol) | (?&brackets) | (?<=[\w}^\]])(?&braces) )
    (?P<glue>      [%°_] | !(?=\ ?[-+*/=]) | [,:](?=-?\d) | (?<=FUNCTIONS)[ ]
                   | (?<=\d)\ (?=\d+/\d|\\pi|\\sqrt|\\frac|sqrt) )
    (?P<term>      -? (?:\\?\p{Sc}\ ?-?(?=[\d.]))? (?&factor) (?:(?&factor)|(?&glue))*+ )
    (?P<operator>  \ ? (?: [-+*/^=≈] | [<>]=? | \\(?:times|cdot|div|pm|cup|in|[lg]eq?)(?![a-z]) ) \ ? )
    (?P<noun>      (?!(?:and|or)\b|(?&function)|(?&variable)) \p{L}++ )
    (?P<power>     \^(?:\{-?\d\}|-?\d) )
    (?P<measure>   \ ?\\?\p{Sc}(?![\d.]*\d) | (?<=°)\ ?[CF]\b
                   | (?: \ ?(?&noun) | \ [mgshlLNJKWV]\b ) (?&power)? (?: (?:\ (?&noun)|/\p{L}+) (?&power)? ){0,4} )
    (?P<word>      (?<![\\A-Za-z]|\\(?:begin|end)\{)
                   (?: (?=\p{L}{3})(?&noun) | \b(?&noun)(?=\ -?[\w$\\(]|[,!]) | \p{L}+'\p{L}
                     | [^\P{L}\p{Latin}\p{Greek}] ) )
)""".replace("FUNCTIONS", FUNCTIONS)


def _compiled(pattern: str) -> regex.Pattern:
    return regex.compile(_GRAMMAR + pattern)


_FORMULA = _compiled(r"""(?:
    \\(?:boxed|fbox)\ * (?: (?P<boxed>(?&braces)) | (?P<boxed>(?&term)) | (?P<boxed>)\{.* )
  | \$\$(?P<set>.+?)\$\$ | \\\[(?P<set>.+?)\\\] | \\\((?P<set>.+?)\\\)
  # Two dollar signs with words between them are prices, unless there is LaTeX too.
  | (?<![\\\d])\$ (?P<set> (?:\\.|(?!(?&word))[^$\n])++ | \p{L}+ | [^$\n]*\\[a-z][^$\n]*(?<!\ ) ) \$(?!\d)
  | (?P<plain> \\begin\{\w*matrix\} .+? \\end\{\w+\} )
  | (?<![A-Za-z\d]|[A-Za-z]') (?P<plain> (?&term) (?:(?&operator)(?&term))*+ )
) (?P<unit> (?: (?<=[\d%°})$]|\\pi) %? (?&measure)? )? )""")
_WITH_UNIT = _compiled(r"""(?P<value>.*?(?:[\d%°})]|\\pi)) (?P<unit>(?&measure))
  | (?P<value>-?(?&number)) (?P<unit>[mgshlLNJKWV](?:/\p{L}+)?)""")
_PROSE = _compiled(r"""(?&word) | [.?:]\s | [$\#"] | \\(?:boxed|fbox|[(\[]) | ^(?!.*\\begin).*\n | ^[-*][ ]
  | (?<!_\d*)\d\ \d++(?!/) | ^(?i:\W*|n/a|[a-w]{2})\Z""")
_SEPARATOR = regex.compile(
    r"(?P<group>[(\[{](?![(\[{]{8})(?:[^()\[\]{}]|(?&group))*+[)\]}])(*SKIP)(*FAIL)|(?:[,;] ?|\b(?:and|or)\b ?)+"
)

_SECTION = regex.compile(
    r"(?is)<(?P<tag>answer|solution)>(?P<content>(?:(?!<(?P=tag)>).)*?)(?:</(?P=tag)>|\Z)|####\s*(?P<content>[^\n]+)"
)
_CONTINUATION = regex.compile(
    r"(?i),? ?(?:=|≈|(?:which |that |and )?(?:rounds|rounded|simplifies|reduces)(?: up| down| off)? to|which is) ?"
)
_EXPLANATION = regex.compile(r"(?i)\.?\s+(?:explanation|reason)\b|[.,]\s+(?:because|since|this is because)")
_CORRECTION = regex.compile(
    r"(?i)\b(?:(?<!\b(?:no|not|any|the) )(?:wrong|incorrect|mistake|error)|actually|correction|oops|sorry|wait|hmm|"
    r"I meant?|I forgot|on second thought|scratch that|no(?=[,.!])|but(?= it is| it's))\b"
    r"(?![^\n]{0,40}\b(?:check|verify|confirm))"
)
_LAST_LINE = regex.compile(r"(?i)\n(?:so,? )?(?:it is |it's )?\$?(-?\d+(?:\.\d+)?)\$?\Z")
_WITHDRAWAL = regex.compile(r"(?i)[\s$.,?!]*(?:\w+[,.!] )*(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not right)")

# These patterns match what may stand just before a formula, and are matched backwards.
_CLAIM = regex.compile(
    r"(?ir)(?:\b(?:answer|final (?:result|value))(?: to (?:the|this|your) \w+)?"
    r"(?: is|'s| (?:should|must|will|(?P<tentative>would)) be|\"?:| ?=|(?=\n))|答案[是为]?)[\s:\"'#]*"
    r"(?:(?:actually|then|therefore|just|exactly|equal to|option|(?P<tentative>about|approximately|roughly|≈)),? )*"
)
_NO_RESULT = regex.compile(
    r"(?ir)(?:\b(?:not|step|equation|instead of|rather than|between(?: \S+ and)?)|n't) (?:be |equal to )?"
)
_STATES = regex.compile(r"(?ir)(?:\b(?:is|are|be|was|equals|gives|makes?|get)|[=:]) ?")
_PREPOSITION = regex.compile(r"(?ir)\b(?:in|for|after|over|of|on|at|from|with|per|among|across|by|all)(?: the)? ")

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_SPELT_OUT = regex.compile(rf"(?i)(?<=^|<answer>|answer is |answer: |\{{)({'|'.join(_NUMBER_WORDS)})(?=$|[.}}<\n])")


class Result(NamedTuple):
    formula: str
    """It includes its unit. Several values have commas between them."""
    is_marked: bool = True
    """A box, a tag or words such as `the answer is` mark it as the result."""
    is_a_guess: bool = False
    """It is a guess if it is only the last of several numbers in a sentence."""


class _Formula(NamedTuple):
    text: str
    start: int
    end: int
    is_boxed: bool


def split_list(formula: str) -> list[str]:
    return [item.strip() for item in _SEPARATOR.sub("\0", formula).split("\0") if item.strip()]


def split_unit(formula: str) -> tuple[str, str]:
    found = _WITH_UNIT.fullmatch(formula)
    return (found["value"], found["unit"].strip()) if found else (formula, "")


def final_result(text: str, question: str = "", values: int = 1) -> Result | None:
    """Find the result, given how many `values` the right answer has. Numbers from the `question` are less likely."""
    text = regex.sub(r"\.\Z", "", text.strip())
    if _is_formula(text):
        return Result(text, is_marked=False)
    text = _SPELT_OUT.sub(lambda word: str(_NUMBER_WORDS.index(word[1].lower())), text)
    formulas = list(_formulas_in(text))
    marked = _last_marked(text, formulas)
    sections = [each for each in _SECTION.finditer(text) if not _is_heading(each)]
    if sections and (marked is None or formulas[marked].start < sections[-1].end()):
        result, end = _marked(sections[-1]["content"], question, values), sections[-1].end()
    elif marked is not None:
        result, end = Result(_with_neighbours(text, formulas, marked, values)), formulas[marked].end
    else:
        return _last_unmarked(text, formulas, question, values)
    correction = _CORRECTION.search(text, end)
    if correction and (better := final_result(text[correction.end() :], question, values)):
        return better
    if last_line := _LAST_LINE.search(text, end):
        return Result(last_line[1])
    return None if _WITHDRAWAL.match(text, end) else result


def _is_formula(text: str) -> bool:
    items = [regex.sub(r"^-?\\?\p{Sc}(?!.*\$)", "", split_unit(item)[0]) for item in split_list(text)]
    return bool(items) and not any(map(_PROSE.search, items))


def _marked(content: str, question: str = "", values: int = 1) -> Result:
    found = final_result(content, question, values)
    return found._replace(is_marked=True) if found else Result(content.strip())


def _is_heading(section: regex.Match) -> bool:
    """A Markdown heading also begins with `####`, and marks no result."""
    has_text_below = bool(section.string[section.end() :].strip())
    return not section["tag"] and has_text_below and not _is_formula(section["content"].strip().removesuffix("."))


def _formulas_in(text: str, start: int = 0, end: int | None = None) -> Iterator[_Formula]:
    for found in _FORMULA.finditer(text, start, end):
        unit, is_boxed = found["unit"], found["boxed"] is not None
        if is_boxed and found["boxed"] != "{}":
            content = regex.sub(r"(?s)^\{(.*)\}$", r"\1", found["boxed"])
            yield _Formula(_marked(content).formula + unit, found.start(), found.end(), True)
        elif regex.search(r"\\boxed|\\fbox", found["set"] or ""):
            boxes = [each for each in _formulas_in(text, *found.span("set")) if each.is_boxed]
            yield from boxes[:-1]
            yield from (last._replace(text=last.text + unit, end=found.end()) for last in boxes[-1:])
        elif found["set"]:
            # Of several rows the last counts, unless they are a matrix's.
            layout = r"(?s)^(?!.*matrix).*\\\\(?=\s*[^\s\\]|\s*\\(?!end))|\\\w+\{(?:align|equation)\w*\*?\}|\n"
            content = regex.sub(layout if "matrix" in found["set"] else rf"{layout}|&|\\\\", " ", found["set"])
            yield _Formula(_marked(content).formula + unit, found.start(), found.end(), False)
        elif found["plain"]:
            yield _Formula(found[0], found.start(), found.end(), False)


def _before(pattern: regex.Pattern, text: str, formula: _Formula) -> regex.Match | None:
    return pattern.match(text, 0, formula.start)


def _last_marked(text: str, formulas: list[_Formula]) -> int | None:
    marked = None
    for index, formula in enumerate(formulas):
        claim = _before(_CLAIM, text, formula)
        is_a_word = formula.text in ("a", "A", "I") and regex.match(r" (?!because|since)\p{L}", text, pos=formula.end)
        # As a heading, `Answer:` may stand before all of the working.
        is_working = "=" in formula.text and not text[formula.start].isalpha() and "=" in text[formula.end :]
        is_claimed = claim and not (is_a_word or is_working or (claim["tentative"] and marked is not None))
        comes_first = formula.start == 0 and _EXPLANATION.match(text, formula.end)
        follows_claim = marked == index - 1 and not formulas[index - 1].is_boxed
        continues = follows_claim and _CONTINUATION.fullmatch(text, formulas[index - 1].end, formula.start)
        if formula.is_boxed or is_claimed or comes_first or continues:
            marked = index
    return marked


def _with_neighbours(text: str, formulas: list[_Formula], index: int, values: int) -> str:
    """Join the formulas that are listed together into one result, so that naming several earns nothing."""

    def are_listed(left: _Formula, right: _Formula) -> bool:
        gap = regex.sub(r"\$|\\[()\[\]]|\b[a-z] ?= ?", "", text[left.end : right.start]).strip()
        if left.is_boxed and right.is_boxed:
            return values > 1 or bool(regex.fullmatch(r"[,;]? ?(and|or)?(?<!^)", gap))
        return bool(regex.fullmatch(r"[,;]? ?(and|or)?(?<!^)" if values > 1 else r",? ?or( maybe| perhaps)?", gap))

    first = last = index
    while first and are_listed(formulas[first - 1], formulas[first]) and not 1 < values <= last - first + 1:
        first -= 1
    while last + 1 < len(formulas) and are_listed(formulas[last], formulas[last + 1]):
        last += 1
    listed = [each.text for each in formulas[first : last + 1]]
    return listed[index - first] if values > 1 and "," in listed[index - first] else ", ".join(listed)


def _last_unmarked(text: str, formulas: list[_Formula], question: str, values: int) -> Result | None:
    """Where nothing is marked, take the last formula that is neither negated nor an aside."""
    formulas = [each for each in formulas if not _before(_NO_RESULT, text, each) and not _is_a_letter(text, each)]
    if not formulas:
        return None
    start = max((stop.end() for stop in regex.finditer(r"[.?!]\s|\n", text, endpos=formulas[-1].start)), default=0)
    sentence = [index for index, each in enumerate(formulas) if each.start >= start]
    given = regex.findall(r"\d+(?:\.\d+)?", question)

    def is_an_aside(index: int) -> bool:
        formula, gap = formulas[index], text[formulas[index - 1].end : formulas[index].start]
        if _before(_STATES, text, formula):
            return False
        is_given = split_unit(formula.text)[0].lstrip("$") in given and _before(_PREPOSITION, text, formula)
        is_in_brackets = regex.search(r"\([^)]*$|^ $", gap) and "(" in gap + text[formula.start]
        return bool(is_given or is_in_brackets or regex.fullmatch(r"(?:[A-Za-z]|\\pi)(?: [a-z]{2}.*)?", formula.text))

    index = next((each for each in reversed(sentence[1:]) if not is_an_aside(each)), sentence[0])
    is_stated = "=" in formulas[index].text or _before(_STATES, text, formulas[index])
    return Result(_with_neighbours(text, formulas, index, values), False, index > sentence[0] and not is_stated)


def _is_a_letter(text: str, formula: _Formula) -> bool:
    """Tell whether the match is a word such as `I` or `a`, which only looks like a variable."""
    is_plain = text.startswith(formula.text, formula.start)
    return (
        is_plain
        and not regex.search(r"[\d\\+*^=]", formula.text)
        and not regex.match(r"(?<=is )\S+$", text, pos=formula.start)
    )
