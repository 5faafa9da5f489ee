"""What a checkpoint keeps of its run's data, and of that of the stages before it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from collators.held_out import Choice
from collators.sources.base import Source
from configs.schema import DatasetConfig

READING = 4
"""Raised whenever the same rows may give other tokens. CHANGELOG.md says how."""
_ANY_LENGTH = 10**12
_SELECTION = ("name", "data_files", "split")


@dataclass
class DataRecord:
    reading: int = READING
    """The one that the run began under. Rows are always read as today."""
    held_out: dict[str, Any] = field(default_factory=dict)
    """A `Choice` for each source, by its name in the mixture."""
    held_out_keys: str = ""
    """The `example_key` of each held-out row, with spaces between."""
    evaluated: str | None = None
    """A hash of those that are evaluated."""
    training_keys: str = ""
    """The same keys for the first rows of each source, by which a later stage knows the data after an edit."""
    earlier_stages: list[dict[str, Any]] = field(default_factory=list)
    """What the runs that led to `initialization` trained on and held out, the oldest first."""
    sizes: tuple[int, ...] = ()
    """Those that the programs are made for, where they follow the data."""
    so_far: dict[str, Any] | None = None
    """The run itself as a stage, where it goes on. It is not stored."""

    @classmethod
    def going_on(cls, metadata: Mapping[str, Any]) -> "DataRecord":
        own = {key: metadata[key] for key in ("held_out", "held_out_keys", "earlier_stages") if key in metadata}
        sizes = tuple(metadata.get("sizes", ()))
        return cls(metadata.get("reading", 1), **own, sizes=sizes, so_far=_stage_of(metadata))

    @classmethod
    def following(cls, metadata: Mapping[str, Any] | None) -> "DataRecord":
        """For a new run from the checkpoint that has this `metadata`."""
        return cls(earlier_stages=[*metadata.get("earlier_stages", ()), _stage_of(metadata)] if metadata else [])

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "so_far"}

    @property
    def earlier_keys(self) -> frozenset[str]:
        return frozenset(key for stage in self.earlier_stages for key in stage["held_out_keys"].split())


def _stage_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    data, choices = metadata["config"].get("data", {}), metadata.get("held_out", {})
    sources = data.get("mixture") or {"dataset": data.get("dataset") or {}}
    return {
        "name": metadata["config"].get("name"),
        "fingerprint": metadata.get("fingerprints", {}).get("data", ""),
        "sources": [
            {key: source.get(key) for key in _SELECTION} | {"held_out": choices.get(name)}
            for name, source in sources.items()
        ],
        "held_out_keys": metadata.get("held_out_keys", ""),
        "training_keys": metadata.get("training_keys", ""),
        "asked": data.get("held_out"),
    }


def find_in_stage(stage: Mapping[str, Any], config: DatasetConfig, source: Source) -> tuple[bool, Choice | None]:
    """Whether the stage trained on this very source, and what it held out of it."""
    for each in stage["sources"] if source.fingerprint in stage["fingerprint"] else ():
        if (each["name"], each["data_files"]) == (config.name, config.data_files) and _overlap(
            each["split"], config.split
        ):
            return True, Choice(**each["held_out"]) if each["held_out"] else None
    return False, None


def _overlap(first: str, second: str) -> bool:
    """Whether two splits, which may be sliced, share rows."""
    from datasets import ReadInstruction

    if first == second or (name := first.partition("[")[0]) != second.partition("[")[0]:
        return first == second
    parts = [ReadInstruction.from_spec(each).to_absolute({name: _ANY_LENGTH})[0] for each in (first, second)]
    return max(part.from_ for part in parts) < min(part.to for part in parts)
