"""Writing a chat's layout as the Go template that Ollama takes.

The code here is that of Go's actions without their braces, with a semicolon or a line break between them.
"""

from collections.abc import Callable, Mapping

from horizonlm_store.export.chat_layout import Layout

_GAP_DEPENDS_ON = ("$last", "$recent", "$tools", "$quiet")
_WHITESPACE = r'" " "\n" "\t" "\r"'
_DEEPEST_INDENT = 10
"""A Go template cannot be given a depth beside its value, so each depth has its own. Deeper values take one line."""
# Go's JSON escapes <, > and &, which Python's does not. A string that has any such character goes byte by byte.
_STRING = r"""define "string"; if eq (json .) (printf "%q" .); json .; else; "\""; range $n := len .
$byte := slice (slice $ $n) 0 1; if or (lt $byte " ") (eq $byte "\"" "\\")
$escaped := slice (json $byte) 1; slice $escaped 0 (len (slice $escaped 1)); else; $byte; end; end; "\""; end; end"""
_NO_TOOLS = 'template "the Modelfile cannot write calls of tools or their results" .'
"""No template has this name, so Ollama answers with an error that quotes it."""


def go_template(layout: Layout) -> str:
    """Return the template for a layout. It knows the slots in the same order as `chat_layout._slots`."""
    writer = _JsonWriter()
    texts = {
        "system": f"if $system; {_slot(layout, 'system', '$system')}; end",
        "tool": f"range $.Tools; {_slot(layout, 'tool', writer.call('tool', '.', layout.indent))}; end"
        if layout.call
        else "",
    }
    late = texts | {"system": f"if eq (len (slice $.Messages $n)) 1; {texts['system']}; end"}
    trimmed = " ".join(map(_quote, layout.trimmed_roles))
    lines = [
        '$last := "start"; $recent := false; $question := 0; $system := $.System',
        "$tools := not (not $.Tools); $quiet := and $.IsThinkSet (not $.Think)" * bool(layout.call),
        _trim("$system") * ("system" in layout.trimmed_roles),
        'range $n, $_ := $.Messages; if eq .Role "user"; $question = $n; end; end',
        *(texts[slot] for slot in layout.opening),
        "range $n, $message := $.Messages; $recent = gt $n $question; $text := .Content",
        f"if eq .Role {trimmed}; {_trim('$text')}; end" * bool(trimmed),
        *(f"if eq $n $question; {late[slot]}; end" for slot in layout.before_last_question),
        f'if eq .Role "user"; {_slot(layout, "user", "$text")}',
        f'else if eq .Role "assistant"; {_answer(layout, writer)}',
        f'else if eq .Role "tool"; {_result(layout)}',
        "end; end; $recent = true",
        f'if ne $last "assistant"; {_slot(layout, "end", "")}; end',  # Otherwise, Ollama continues that answer.
        *([_STRING, *writer.definitions.values()] if layout.call else []),
    ]
    actions = ([each for each in map(str.strip, line.split(";")) if each] for line in "\n".join(lines).split("\n"))
    return "\n".join("{{- " + " }}{{ ".join(line) + " }}" for line in actions if line)


def refusing_tools(template: str) -> str:
    """Make a template without tools fail on a request with some, where Ollama would otherwise leave them out."""
    return f"{{{{- if .Tools }}}}{{{{ {_NO_TOOLS} }}}}{{{{ end }}}}\n{template}"


def is_quotable(text: str) -> bool:
    """Tell whether `text` is safe in quotes. A Modelfile has no escapes, so other text could start a command."""
    return text.isprintable() and '"' not in text


def _answer(layout: Layout, writer: "_JsonWriter") -> str:
    text = _slot(layout, "assistant", "$text")
    if not layout.call:
        return f"if $message.ToolCalls; {_NO_TOOLS}; end; {text}"
    thought = f"$thought := $message.Thinking; {_trim('$thought')}\n{_slot(layout, 'thought', '$thought')}"
    is_kept = "true" if layout.keeps_thoughts[False] else "$recent"
    argument = f"{_slot(layout, 'key', '$name')}\n{_slot(layout, 'value', _value(layout, writer))}"
    parts = {
        "name": _slot(layout, "name", "$call.Function.Name"),
        "id": _slot(layout, "id", "$call.ID"),
        "arguments": "$required := 0; range $.Tools; if eq .Function.Name $call.Function.Name\n"
        "$required = .Function.Parameters.Required; end; end\n"
        + _required_first("$call.Function.Arguments", "$required", argument),
    }
    return "\n".join(
        [
            f"if and {is_kept} $message.Thinking; {thought}; end" * any(layout.keeps_thoughts),
            f"if or (not $message.ToolCalls) {'$text' if layout.has_text_beside_calls else 'false'}; {text}; end",
            "range $call := $message.ToolCalls",
            *(parts[slot] for slot in layout.call),
            "end",
        ]
    )


def _value(layout: Layout, writer: "_JsonWriter") -> str:
    cases = {'eq (printf "%T" $value) "string"': "$value"} if layout.values != "json" else {}
    if layout.values == "python":
        words = {"true": "True", "false": "False", "null": "None"}
        cases |= {f'eq (json $value) "{theirs}"': _quote(word) for theirs, word in words.items()}
    return _choose(cases, writer.call("value", "$value"))


def _result(layout: Layout) -> str:
    texts = {"result": 'template "string" $text' if layout.quotes_results else "$text", "result_id": ".ToolCallID"}
    return "\n".join(_slot(layout, slot, texts[slot]) for slot in layout.result) or _NO_TOOLS


def _slot(layout: Layout, slot: str, code: str) -> str:
    """Write the gap before a slot, and then what `code` prints."""
    gaps = {gap[1:]: text for gap, text in layout.gaps.items() if gap.slot == slot}
    return f'{_look_up(gaps, 0)}; {code}; $last = "{slot}"' if gaps else ""


def _look_up(gaps: Mapping[tuple, str], level: int) -> str:
    """Branch on what the gaps depend on, as far as they differ. A case that no probe had gets the first one's text."""
    if len(texts := set(gaps.values())) == 1:
        return _quote(*texts)
    branches: dict[str, list[str]] = {}
    for value in dict.fromkeys(key[level] for key in gaps):
        code = _look_up({key: text for key, text in gaps.items() if key[level] == value}, level + 1)
        branches.setdefault(code, []).append(_quote(value) if isinstance(value, str) else str(value).lower())
    usual, *others = branches
    return _choose({f"eq {_GAP_DEPENDS_ON[level]} {' '.join(branches[code])}": code for code in others}, usual)


def _choose(cases: Mapping[str, str], otherwise: str) -> str:
    branches = "\nelse ".join(f"if {condition}; {code}" for condition, code in cases.items())
    return f"{branches}\nelse; {otherwise}; end" if cases else otherwise


def _trim(name: str) -> str:
    """Strip a variable's outer whitespace, for which Ollama has no function."""
    return (
        f"range len {name}; if eq (slice {name} 0 1) {_WHITESPACE}; {name} = slice {name} 1; else; break; end; end\n"
        f"range len {name}; $end := len (slice {name} 1)\n"
        f"if eq (slice {name} $end) {_WHITESPACE}; {name} = slice {name} 0 $end; else; break; end; end"
    )


def _required_first(mapping: str, required: str, code: str) -> str:
    """Run `code` for each `$name` and `$value`. Ollama forgets a map's order, but the `required` list shows most."""
    each = f"range $name, $value := {mapping}"
    return (
        f"range $first := {required}; {each}; if eq $name $first\n{code}\nend; end; end\n"
        f"{each}; $optional := true; range {required}; if eq . $name; $optional = false; end; end; if $optional\n"
        f"{code}\nend; end"
    )


def _quote(text: str) -> str:
    """Quote text as a Go string, so that no semicolon, quote or line break in it is read as a command."""
    plain = (
        each if is_quotable(each) and each not in "\\;" else "\\n" if each == "\n" else f"\\U{ord(each):08x}"
        for each in text
    )
    return f'"{"".join(plain)}"'


class _JsonWriter:
    """Defines the templates that print JSON as Python does, with a schema's keys in transformers' order.

    Ollama's own JSON has no spaces, and the order of its structs.
    """

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def call(self, kind: str, argument: str, indent: int | None = None, depth: int = 0) -> str:
        """Return the action that prints `argument`, and define the template of that `kind` if it is new."""
        indent, depth = (indent, depth) if indent and depth <= _DEEPEST_INDENT else (None, 0)
        if (name := kind + f" {depth}" * bool(indent)) not in self.definitions:
            self.definitions[name] = ""  # The body may call this very template.
            body = _BODIES[kind](_Level(self, indent, depth))
            self.definitions[name] = f'define "{name}"; {body}; end'
        return f'template "{name}" {argument}'


class _Level:
    """Writes the brackets and separators of one depth."""

    def __init__(self, writer: _JsonWriter, indent: int | None, depth: int) -> None:
        self._writer, self._indent, self._depth = writer, indent, depth
        self._outer, self._inner = ("\n" + " " * indent * n if indent else "" for n in (depth, depth + 1))

    def same(self, kind: str, argument: str) -> str:
        return self._writer.call(kind, argument, self._indent, self._depth)

    def item(self, kind: str, argument: str, key: str = "") -> str:
        """Print the next item of a list, or with the code of a `key`, of an object."""
        value = self._writer.call(kind, argument, self._indent, self._depth + 1)
        separator = f"if $any; {_quote(',' + (self._inner or ' '))}; else; {_quote(self._inner)}; end; $any = true"
        return f"{separator}; " + f'template "string" {key}; ": "; ' * bool(key) + value

    def fields(self, *fields: tuple[str, str, str]) -> str:
        """Print each `(key, kind, argument)` that the request had, which Ollama otherwise leaves null or empty."""
        lines = []
        for key, kind, argument in fields:
            given = "$" if key == "properties" else argument  # Their order needs `required`, which lies beside them.
            lines.append(f'if not (eq (json {argument}) "null" (json "")); {self.item(kind, given, _quote(key))}; end')
        return "\n".join(lines)

    def within(self, brackets: str, items: str) -> str:
        return f'$any := false; "{brackets[0]}"\n{items}\nif $any; {_quote(self._outer)}; end; "{brackets[1]}"'


def _any_value(at: _Level) -> str:
    cases = {
        'eq $start "\\""': 'template "string" .',
        'eq $start "["': at.within("[]", f"range .; {at.item('value', '.')}; end"),
        'eq $start "{"': at.within("{}", f"range $name, $value := .; {at.item('value', '$value', '$name')}; end"),
    }
    return f"$start := slice (json .) 0 1; {_choose(cases, 'json .')}"


def _function(at: _Level) -> str:
    texts = at.fields(("name", "value", ".Name"), ("description", "value", ".Description"))
    parameters = at.item("parameters", ".Parameters", '"parameters"')
    return at.within("{}", f"{texts}\nif or .Parameters.Type .Parameters.Properties; {parameters}; end")


def _schema(at: _Level) -> str:
    """Print a schema that Ollama has left as a map, as it does with `items`."""
    kinds = {"type": "value", "items": "schema", "enum": "value", "description": "value", "properties": "schemas"}
    known = at.fields(*((key, kind, f"$.{key}") for key, kind in kinds.items()))
    is_other = f"not (eq $name {' '.join(map(_quote, kinds))})"
    others = f"range $name, $value := .; if {is_other}; {at.item('value', '$value', '$name')}; end; end"
    return _choose({'eq (slice (json .) 0 1) "{"': at.within("{}", f"{known}\n{others}")}, at.same("value", "."))


_BODIES: dict[str, Callable[[_Level], str]] = {
    "value": _any_value,
    "tool": lambda at: at.within("{}", at.fields(("type", "value", ".Type"), ("function", "function", ".Function"))),
    "function": _function,
    "parameters": lambda at: at.within(
        "{}",
        at.fields(
            ("type", "value", ".Type"),
            ("properties", "properties", ".Properties"),
            ("required", "value", ".Required"),
            ("$defs", "value", ".Defs"),
        ),
    ),
    "properties": lambda at: at.within(
        "{}", _required_first("$.Properties", "$.Required", at.item("property", "$value", "$name"))
    ),
    "property": lambda at: at.within(
        "{}",
        at.fields(
            ("anyOf", "choices", ".AnyOf"),
            ("type", "types", ".Type"),
            ("items", "schema", ".Items"),
            ("enum", "value", ".Enum"),
            ("description", "value", ".Description"),
            ("properties", "inner properties", ".Properties"),
            ("required", "value", ".Required"),
        ),
    ),
    "inner properties": lambda at: at.within(
        "{}", f"range $name, $value := .Properties.All; {at.item('property', '$value', '$name')}; end"
    ),
    "choices": lambda at: at.within("[]", f"range .; {at.item('property', '.')}; end"),
    "types": lambda at: _choose({"eq (len .) 1": 'template "string" (index . 0)'}, at.same("value", ".")),
    "schema": _schema,
    "schemas": lambda at: at.within(
        "{}", _required_first("$.properties", "$.required", at.item("schema", "$value", "$name"))
    ),
}
