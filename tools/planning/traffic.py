"""The collectives in a compiled program's text, and the bytes that they bring to each chip."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from tools.planning.gpu_work import hidden_collectives

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \(.*?\{\n(.*?)^\}(?:$|, exec)", re.MULTILINE | re.DOTALL)
_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf"= (.*?) ({_KINDS})(-start)?\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|to_apply)=%?([\w.-]+)")


class Collective(NamedTuple):
    kind: str
    shapes: list[tuple[int, ...]]
    """Of its results on one chip."""
    bytes: float
    """That one chip must receive, each time."""
    times: int
    """That it runs in one call of the program."""
    is_hidden: bool = False
    """Whether a GPU's product runs while it travels. It is not read from other platforms' programs."""


def find_collectives(program: str, chips: int) -> list[Collective]:
    found = _COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in found}
    channels: set[str] = set()
    hidden = hidden_collectives(program) if "__cublas" in program else set()

    def walk(name: str, times: int) -> Iterator[Collective]:
        for line in bodies[name].splitlines():
            if match := _COLLECTIVE.search(line):
                # The TPU's compiler spreads one exchange over several fusions, to overlap it with their arithmetic.
                chain = re.search(r'chain_id="(\d+)"', line)
                if not chain or chain[1] not in channels:
                    each = _collective(match, _group_size(line, chips), times, name.startswith("all-reduce-scatter"))
                    yield each._replace(is_hidden=line[: match.start()].strip(" %") in hidden)
                channels.update(chain.groups() if chain else ())
            for called in _CALLED.findall(line):
                yield from walk(called, times * (_trip_count(line, bodies) if " while(" in line else 1))

    return list(walk(next(name for is_entry, name, _ in found if is_entry), 1))


def _collective(match: re.Match[str], group: int, times: int, is_scattered: bool) -> Collective:
    """`is_scattered` marks the TPU's way of writing a reduce-scatter: an all-reduce, fused with a slice of it."""
    kind, arrays = match[2], _ARRAY.findall(match[1])
    if match[3] and kind != "all-reduce":  # the start of an asynchronous one lists its operands first
        arrays = [array for array in arrays if array[1]]
        arrays = arrays[len(arrays) // 2 :]
    shapes = [tuple(int(size) for size in sizes.split(",") if size) for _, sizes in arrays]
    size = sum(int(bits or 8) / 8 * math.prod(shape) for (bits, _), shape in zip(arrays, shapes, strict=True))
    others = (group - 1) / group
    if is_scattered:
        return Collective("reduce-scatter", shapes, size * others, times)
    share = {"all-reduce": 2 * others, "reduce-scatter": group - 1, "collective-permute": 1}.get(kind, others)
    return Collective(kind, shapes, size * share, times)


def _group_size(line: str, chips: int) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if shaped := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(shaped[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        return math.prod(int(sizes[axis]) for axis in re.findall(r"'(\w+)'", named[2]))
    return chips


def _trip_count(line: str, bodies: dict[str, str]) -> int:
    """Loops that hold collectives are scans, which count from 0 to a constant."""
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
        return int(known[1])
    condition = bodies[re.findall(r"condition=%?([\w.-]+)", line)[0]]
    return max(map(int, re.findall(r"s32\[\]\S* constant\((\d+)\)", condition)), default=1)
