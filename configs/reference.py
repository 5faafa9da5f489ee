"""Generates the manual's page of keys from the schema: `python -m configs.reference > docs/keys.md`."""

import json
import typing

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from configs import registry
from configs.keys import keys_of, leaf_types, walk
from configs.schema import RunConfig

_HEADER = """# Config keys

Generated from the schema by `python -m configs.reference > docs/keys.md`. The defaults are the schema's, and a recipe
may set others; `--cfg job` shows what a command resolves to. `*` stands for a group's name or a list index. The
last tables have the keys that only one objective takes.
"""


def key_reference() -> str:
    def section(key: str) -> str:
        return key.partition(".")[0] if "." in key else ""

    common = dict(walk(RunConfig, ""))
    tables: dict[str, dict[str, FieldInfo]] = {}
    for key, field in sorted(common.items(), key=lambda item: section(item[0])):
        tables.setdefault(section(key) or "Top level", {})[key] = field
    for trainer in map(registry.objective_class, registry.OBJECTIVES):
        own = keys_of(trainer).items()
        tables[trainer.__name__] = {k: f for k, f in own if k not in common or f.description != common[k].description}
    parts = [_HEADER]
    for name, fields in tables.items():
        rows = "".join(f"| `{key}` | {_default(f)} | {_meaning(f)} |\n" for key, f in fields.items() if f.description)
        parts.append(f"## {name}\n\n| Key | Default | Meaning |\n| --- | --- | --- |\n{rows}")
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
