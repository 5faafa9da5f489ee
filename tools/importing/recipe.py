"""What the user gets from a ledger: the account of every key, and the commented recipe."""

import json
import math
import shlex
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from horizonlm_base.errors import UserError, redact
from configs.keys import all_keys, flatten, overlaps
from configs.loading import load_config
from configs.overrides import escape_interpolation
from configs.schema import RunConfig
from configs.stored_run import DESTINATIONS
from tools.importing.ledger import CARRIED, FATES, OPEN, SAME, UNSUPPORTED, WITHHELD, Ledger
from trainers.step.schedule import resolve_schedule
from trainers.storage.guard import begins_with
from trainers.storage.location import locate

_ORDER = ("name", "notes", "seed", "initialization", "model", "data", "trainer", "mesh", "distributed")
_PLACEHOLDERS = {"trainer.rewards": "[math]"}
_FIRST_WORDS = "Imported from "
is_imported = begins_with(f"# {_FIRST_WORDS}".encode())


def account(ledger: Ledger) -> str:
    """Keys alone: a value may be a credential."""
    lines = [f"Read as {ledger.format_name}."]
    for fate in FATES:
        by_reason: dict[str, list[str]] = {}
        for key, (own, reason) in ledger.fates.items():
            if own == fate:
                by_reason.setdefault(reason, []).append(_one_line(key))
        lines += [f"\n{fate}:"] * bool(by_reason)
        for reason, keys in by_reason.items():
            text = f"{', '.join(keys)} -> {reason}" if fate in (CARRIED, WITHHELD) else f"({reason}) {', '.join(keys)}"
            lines.append(
                textwrap.fill(text, 120, initial_indent="  ", subsequent_indent="      ", break_long_words=False)
            )
    return "\n".join(lines)


def withhold_destinations(ledger: Ledger) -> None:
    """Where results go and what is deleted is for the user to say, and the file may be someone else's."""
    settings, ledger.recipe = flatten(ledger.recipe), {}
    for key, value in settings.items():
        if not overlaps(key, DESTINATIONS):
            ledger.recipe[key] = value
        elif key not in all_keys() or value != all_keys()[key].default:
            ledger.withheld[key] = value
    for key, (fate, target) in ledger.fates.items():
        if fate == CARRIED and overlaps(target, DESTINATIONS):
            is_default = target in settings and target not in ledger.withheld
            ledger.fates[key] = (SAME, "it is the default here") if is_default else (WITHHELD, target)


def withhold_code(ledger: Ledger, out: Path) -> None:
    """A recipe is the user's own word, so code that only the imported file names must stay out of it."""
    try:
        named = _checked(ledger, out).trainer.named_code()
    except UserError:
        return  # `write_recipe` then refuses the same values, after the account of the keys
    for name, code in named.items():
        if not code:
            continue
        section = f"trainer.{name}."
        ledger.recipe = {key: value for key, value in ledger.recipe.items() if not f"{key}.".startswith(section)}
        ledger.leave_open(f"trainer.{name}", f"the original's, whose code was {', '.join(code)}")
        for key, (fate, target) in ledger.fates.items():
            if fate == CARRIED and f"{target}.".startswith(section):
                ledger.fates[key] = UNSUPPORTED, f"it names code, which runs only if you name it in trainer.{name}"


def write_recipe(ledger: Ledger, out: Path) -> str:
    """Writes it only if it loads. Gives what the user should know."""
    values, config = {"name": out.stem} | ledger.recipe, _checked(ledger, out)
    notes = [*_describe_length(config, ledger.rows)] if values.get("trainer.global_batch_size") != OPEN else []
    notes += ledger.notes
    notes += [f"Left out, as not supported: {', '.join(ledger.unsupported)}."] * bool(ledger.unsupported)
    notes += ["The original's uploads, folders and deletions are off: see the recipe's end."] * bool(ledger.withheld)
    locate(out).write(_render(values, ledger, notes).encode())
    to_fill = [f"  {key}: {_one_line(ledger.comments.get(key, ''))}" for key in _open_keys(values)]
    command = shlex.join(["python", "-m", "trainers.run", f"recipe={out}"])
    command += "".join(f" {key}=…" for key in _open_keys(values))
    return "\n".join(
        ["", *notes, *["Still to fill in:"] * bool(to_fill), *to_fill, f"Wrote {out}. To train: {command}"]
    )


def _open_keys(values: dict[str, Any]) -> list[str]:
    return [key for key, value in values.items() if value == OPEN]


def _takes_a_path(key: str) -> bool:
    return key.endswith(("initialization", ".path", "tokenizer_url"))


def _checked(ledger: Ledger, out: Path) -> RunConfig:
    values = {"name": out.stem} | ledger.recipe
    text = _render(values, ledger, [])
    overrides = [f"{key}={_PLACEHOLDERS.get(key, 2)}" for key in _open_keys(values) if not _takes_a_path(key)]
    with tempfile.TemporaryDirectory(prefix="horizonlm-") as scratch:
        (file := Path(scratch, "recipe.yaml")).write_text(text, encoding="utf-8")
        try:
            return load_config([f"recipe={file}", *overrides], {"": "unused"})
        except UserError as error:
            raise UserError(f"The file's values make no valid recipe, so none was written. {error}") from error


def _describe_length(config: RunConfig, rows: int | None) -> Iterator[str]:
    trainer = config.trainer
    rounding = math.floor if config.data.last_batch == "drop" else math.ceil
    batches = rounding(rows / trainer.global_batch_size) * trainer.epochs if rows and trainer.epochs else 0
    in_epochs = batches * trainer.updates_per_batch
    if (updates := min(filter(None, (in_epochs, trainer.max_steps)), default=None)) is None:
        yield f"{trainer.global_batch_size:,} rows an update. The schedule follows the data's length (--rows N)."
        return
    warmup = max(resolve_schedule(name, group, updates).warmup for name, group in trainer.groups.items())
    yield f"{trainer.global_batch_size:,} rows an update, {updates:,} updates, {warmup:,} of warm-up."


def _render(values: dict[str, Any], ledger: Ledger, notes: list[str]) -> str:
    tree: dict[str, Any] = {}
    for key in sorted(values, key=lambda key: [*(key.startswith(start) for start in _ORDER), True].index(True)):
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = values[key]
    header = [f"# {_one_line(line)}" for line in (f"{_FIRST_WORDS}{ledger.format_name}.", *notes)]
    base = [] if "sharding" in tree.get("model", {}) else ["defaults: [parts/sharding, _self_]"]
    off = [_one_line(f"# {_scalar(key)}: {_scalar(value)}") for key, value in ledger.withheld.items()]
    footer = ["", "# Where the original's results went, and what it deleted. Uncomment the lines that you want.", *off]
    return redact("\n".join([*header, *base, *_lines(tree, ledger.comments, ""), *footer * bool(off)]) + "\n")


def _lines(tree: dict[str, Any], comments: dict[str, str], prefix: str) -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{_scalar(name)}:"
            yield from _lines(value, comments, f"{prefix}{name}.")
        else:
            comment = comments.get(prefix + name)
            yield f"{indent}{_scalar(name)}: {_scalar(value)}" + (f"  # {_one_line(comment)}" if comment else "")


def _scalar(value: Any) -> str:
    """On one line, with any `${…}` as plain text."""
    plain = json.loads(json.dumps(escape_interpolation(value), default=str))
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    dumped = yaml.safe_dump(
        [plain], default_flow_style=True, default_style=style, allow_unicode=True, width=math.inf, sort_keys=False
    )
    return OPEN if value == OPEN else dumped.strip()[1:-1]


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
