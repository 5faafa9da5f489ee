"""A recipe in the making, and what has become of each key of its source."""

import contextlib
import fnmatch
import glob
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError
from horizonlm_base.hub import looks_like_hub_id

CARRIED = "Carried over"
WITHHELD = "Written as comments, for you to turn on"
SAME = "Switched off, or the same here by itself"
OTHERWISE = "Done otherwise here, in every run"
UNNEEDED = "Not needed here: only for speed, memory, hardware, saving, logging or evaluation in the original"
DEAD = "Without effect in the original"
"""Only for a key that its trainer ignores beside the file's other keys, whatever its own value."""
UNSUPPORTED = "Not supported"
FATES = CARRIED, WITHHELD, SAME, OTHERWISE, UNNEEDED, DEAD, UNSUPPORTED

OFF = "off, or at its neutral value"
PRECISION = "trained weights and sums are float32, and products in the compute type"
GROUP = "trainer.groups.slow"
OPEN = "???"
UNKNOWN = "the importer does not know this key"
_OFF: tuple = (None, False, "", [], {})
_CACHE_PATH = re.compile(r"models--([^/]+?)--([^/]+)(?:/snapshots/([0-9a-f]{40}))?/?$")


@dataclass
class Ledger:
    """A key's first fate stands. Several keys are given as one string of names or shell patterns."""

    source: dict[str, Any]
    devices: int | None
    rows: int | None
    example_tokens: int | None = None
    objective: str | None = None
    dataset_info: Path | None = None
    folder: Path = Path()
    """Of the source's file."""
    format_name: str = ""
    recipe: dict[str, Any] = field(default_factory=dict)
    fates: dict[str, tuple[str, str]] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    withheld: dict[str, Any] = field(default_factory=dict)
    """Our keys that are written only as comments."""
    references: dict[str, list[str]] = field(default_factory=dict)
    """For a key of the source, those that it takes its value from by `${…}`."""
    prefix: str = ""
    """Of the section that is being read."""
    spelling: dict[str, str] = field(default_factory=dict)
    """The source's own names for keys of transformers and TRL, so that one reader serves all trainers built on them."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Where the source's trainer has others than those two, by their names for the keys."""

    @property
    def unsupported(self) -> list[str]:
        return [key for key, (fate, _) in self.fates.items() if fate == UNSUPPORTED]

    @property
    def updates_in_an_epoch(self) -> int | None:
        if not self.rows or (batch := self.recipe["trainer.global_batch_size"]) == OPEN:
            return None
        batches = self.rows // batch if self.recipe.get("data.last_batch") == "drop" else -(-self.rows // batch)
        return batches * self.recipe.get("trainer.num_iterations", 1)

    @contextlib.contextmanager
    def within(self, section: str) -> Iterator[None]:
        outer, self.prefix = self.prefix, f"{self.prefix}{section}."
        yield
        self.prefix = outer

    def name(self, key: str) -> str:
        """As the source has it."""
        return self.spelling.get(self.prefix + key, self.prefix + key)

    def has(self, keys: str) -> bool:
        return bool(self._matching(keys))

    def get(self, key: str, default: Any = None) -> Any:
        value = self.source.get(self.name(key))
        return self.defaults.get(self.prefix + key, default) if value in (None, "") else value

    def number(self, key: str, default: float | None = None) -> Any:
        if type(value := self.get(key, default)) not in (int, float) or not math.isfinite(value):
            raise UserError(f"{self.name(key)} is {value!r}, and should be a number. Correct the file.")
        return int(value) if value == int(value) else value

    def count(self, key: str, default: int | None = None) -> int:
        if not isinstance(value := self.number(key, default), int) or value < 1:
            raise UserError(f"{self.name(key)} is {value!r}, and should be a whole number from 1 on. Correct the file.")
        return value

    def switch(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (True, False):
            raise UserError(f"{self.name(key)} is {value!r}, and should be true or false. Correct the file.")
        return bool(value)

    def words(self, key: str, default: str = "") -> list[str]:
        """A list, or a text with commas or spaces between its entries."""
        value = self.get(key, default)
        return list(map(str, value)) if isinstance(value, list) else str(value).replace(",", " ").split()

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        """For what decides the kind of run, so that no recipe can do without it."""
        if (value := str(self.get(key, default))) not in choices:
            raise UserError(
                f"{self.name(key)} is {value}, and only {', '.join(choices)} can be imported. No recipe was written."
            )
        return value

    def set(self, target: str, value: Any, keys: str = "", comment: str = "") -> None:
        """A value that was worked out from `keys`."""
        self.recipe[target] = value
        self.comments |= {target: comment} if comment else {}
        self.mark(keys, CARRIED, target)

    def carry(self, key: str, target: str, default: Any = None) -> None:
        if (value := self.get(key, default)) is not None:
            self.set(target, value, key)

    def leave_open(self, target: str, hint: str, keys: str = "") -> None:
        self.set(target, OPEN, keys, hint)

    def mark(self, keys: str, fate: str, reason: str) -> None:
        for key in self._matching(keys):
            self.fates.setdefault(key, (fate, reason))

    def mark_each(self, table: Mapping[tuple[str, str], str]) -> None:
        """The table gives the keys for each fate and reason."""
        for (fate, reason), keys in table.items():
            self.mark(keys, fate, reason)

    def belong_to(self, keys: str, feature: str, is_on: bool) -> None:
        """The settings of a feature that we lack."""
        self.mark(keys, *((UNSUPPORTED, f"it belongs to {feature}") if is_on else (DEAD, f"{feature} is off")))

    def lack(self, key: str, reason: str) -> None:
        """Also where the file leaves the key at a default that we lack."""
        self.fates[self.name(key)] = UNSUPPORTED, reason

    def must_be(self, keys: str, reason: str, *harmless: Any) -> None:
        """What we lack: fine where it is off or has a `harmless` value."""
        self.must_equal(keys, reason, *_OFF, *harmless)

    def must_equal(self, keys: str, reason: str, *harmless: Any) -> None:
        """For keys where 0 or false is a choice like any other."""
        for key in self._matching(keys):
            is_harmless = self.source[key] in (None, *harmless)
            self.fates.setdefault(key, (SAME, OFF) if is_harmless else (UNSUPPORTED, reason))

    def find_file(self, name: str) -> Path | None:
        """Trainers look from the working folder, which is usually one that the config lies under."""
        beside = self.folder.absolute()
        return next(filter(os.path.isfile, (root / name for root in (Path(), beside, *beside.parents))), None)

    def set_batch(self, per_device: str, default: int, rows_each: int = 1) -> None:
        if self.devices is None:
            raise UserError(
                "The file does not say how many devices the run had, and its batch depends on that. Add --devices N."
            )
        rows, steps = self.count(per_device, default), self.count("gradient_accumulation_steps", 1)
        method = f"{self.devices} devices x {rows} rows x {steps} micro-batches" + f" x {rows_each} texts" * (
            rows_each > 1
        )
        self.set(
            "trainer.global_batch_size",
            self.devices * rows * steps * rows_each,
            f"{per_device} gradient_accumulation_steps",
            method,
        )

    def set_model(self, *keys: str) -> None:
        """From the first of `keys` that is set."""
        given, names = next(filter(None, map(self.get, keys)), None), " ".join(keys)
        if cached := _CACHE_PATH.search(str(given).replace("\\", "/")):
            self.set("initialization", f"{cached[1]}/{cached[2]}", names)
            self.recipe |= {"initialization_revision": cached[3]} if cached[3] else {}
        else:
            self.set_place("initialization", given, names, "the model")

    def set_place(self, target: str, given: Any, keys: str, what: str) -> None:
        """A path of the other machine is left for the user to fill in."""
        if given and ("://" in str(given) or looks_like_hub_id(str(given)) or os.path.exists(str(given))):
            self.set(target, given, keys)
        else:
            self.leave_open(
                target, f"{what}, which was {given}" if given else f"{what}, which the file does not name", keys
            )

    def set_name(self, key: str) -> None:
        if name := self.get(key):
            self.set("name", str(name).rstrip("/").rpartition("/")[2], key)

    def _matching(self, keys: str) -> list[str]:
        section = glob.escape(self.prefix)  # a data set's name may be part of it
        names = [self.spelling.get(self.prefix + key, section + key) for key in keys.split()]
        patterns = [name + ending for name in names for ending in ("", ".*")]
        within = (key for key in self.source if key.startswith(self.prefix))
        return [key for key in within if any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)]
