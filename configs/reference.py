"""The manual's table of keys, from the schema: `python -m configs.reference > docs/keys.md`."""

import itertools
import json
import typing

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from configs.keys import all_keys, leaf_types

_HEADER = """# Config keys

Generated from the schema by `python -m configs.reference > docs/keys.md`. The defaults are the schema's, and a recipe
may set others; `--cfg job` shows what a command resolves to. `*` stands for a group's name or a list index.
"""


def key_reference() -> str:
    def section(key: str) -> str:
        return key.partition(".")[0] if "." in key else ""

    documented = sorted(
        ((key, field) for key, field in all_keys().items() if field.description), key=lambda item: section(item[0])
    )
    parts = [_HEADER]
    for name, entries in itertools.groupby(documented, lambda item: section(item[0])):
        rows = "".join(f"| `{key}` | {_default(field)} | {_meaning(field)} |\n" for key, field in entries)
        parts.append(f"## {name or 'Top level'}\n\n| Key | Default | Meaning |\n| --- | --- | --- |\n{rows}")
    return "\n".join(parts)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "none"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    return f"`{value if isinstance(value, str) else json.dumps(value)}`".replace("|", "\\|")


def _meaning(field: FieldInfo) -> str:
    choices = [choice for leaf in leaf_types(field.annotation) for choice in typing.get_args(leaf)]
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
    return " ".join(f"{field.description}{listed}".split())


if __name__ == "__main__":
    print(key_reference(), end="")
