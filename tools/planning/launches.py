"""The kernels that one call of a compiled GPU program launches, with each loop at its real length."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from models.kernels.block_sparse import FORWARD_SCOPE, KEY_SCOPE, QUERY_SCOPE
from models.kernels.grouped import GROUPED_PRODUCT
from models.kernels.paged import PAGED_ATTENTION
from tools.planning.hlo import Computation, Instruction, Module

_WITHOUT_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency")
_WRITTEN_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}  # These update their first operand in place.
_PARTIAL_READS = ("slice", "dynamic-slice", "gather")

Kind = Literal["product", "grouped product", "attention", "collective", "other", "host turn"]


class Launch(NamedTuple):
    """A kernel, or a turn of the host, which waits for the GPU to learn what to launch next."""

    kind: Kind
    scope: str
    times: float
    """It runs this often in one call of the program. The FLOPs and bytes are those of one run."""
    flops: int = 0
    bytes: int = 0
    dtype: str = ""
    """A product multiplies in this type: `float8`, `bfloat16`, `tensorfloat32` or `float32`."""
    forward_calls: int = 0
    backward_calls: int = 0
    """Of the fused attention kernels of one layer and one pass, one counts as the call."""
    is_guess: bool = False
    """This marks the host's turn in a loop of unknown length, whose body is counted once."""


class DataSizes(NamedTuple):
    """What a program leaves to its data."""

    loops: Mapping[str, float]
    """By the name of a scope, the iterations of its outermost loops that have no fixed length."""
    grouped_rows: float = 0
    groups: int = 0
    """A grouped product multiplies that many rows, by this many matrices of its stack."""


def list_launches(program: str, sizes: DataSizes) -> list[Launch]:
    """List what one call of a program launches. Of a conditional's branches, the one with most kernels counts."""
    module = Module(program)

    def walk(computation: Computation, times: float, lengths: Mapping[str, float]) -> Iterator[Launch]:
        for each in computation.values():
            inside = module.callee(each)
            if each.opcode == "while" and each.trip_count is not None:
                yield from walk(inside, times * each.trip_count, lengths)
            elif each.opcode == "while":
                name = max((name for name in lengths if name in each.scope), key=each.scope.rfind, default="")
                turns = times * lengths.get(name, 1)
                yield Launch("host turn", each.scope, turns, is_guess=not name)
                yield from walk(inside, turns, {other: n for other, n in lengths.items() if other != name})
            elif each.opcode == "conditional":
                yield Launch("host turn", each.scope, times)
                branches = (list(walk(branch, times, lengths)) for branch in module.branches(each))
                yield from max(branches, key=lambda launches: sum(launch.times for launch in launches))
            elif each.opcode in ("call", "call-start", "async-start"):
                yield from walk(inside, times, lengths)
            elif calls := [inner for inner in inside.values() if inner.library_call]:
                # The slices that are fused with a library's call only move its pointers.
                yield from (_launch(call, inside, {}, times, sizes) for call in calls)
            elif _has_kernel(each):
                yield _launch(each, computation, inside, times, sizes)

    return list(walk(module.entry, 1, sizes.loops))


def count_work(launches: list[Launch]) -> dict[str, float]:
    """Total the launches. Moved bytes are what all kernels read and write, except products and fused attention."""
    totals = {
        "product_flops": sum(each.times * each.flops for each in launches),
        "moved_bytes": sum(each.times * each.bytes for each in launches if each.kind == "other"),
        "attention_forward_calls": sum(each.times * each.forward_calls for each in launches),
        "attention_backward_calls": sum(each.times * each.backward_calls for each in launches),
        "kernels": sum(each.times for each in launches if each.kind != "host turn"),
        "host_turns": sum(each.times for each in launches if each.kind == "host turn"),
    }
    return {name: round(total) for name, total in totals.items()}


def unsized_loops(launches: list[Launch]) -> list[str]:
    return sorted({each.scope for each in launches if each.is_guess})


def _has_kernel(instruction: Instruction) -> bool:
    is_free = instruction.opcode in _WITHOUT_KERNEL or instruction.opcode.endswith("-done")
    return not is_free and instruction.library_call != "AllocateBuffer"


def _launch(
    kernel: Instruction, computation: Computation, fused: Computation, times: float, sizes: DataSizes
) -> Launch:
    scope, operands = kernel.scope, [computation[name] for name in kernel.operands]
    is_mosaic, moved = kernel.library_call.startswith("mosaic_gpu"), sum(each.bytes for each in operands)
    if kernel.is_matmul:
        moved += kernel.array_bytes[0]  # The last result is cuBLAS's workspace.
        return Launch("product", scope, times, _flops(kernel, operands[0]), moved, _product_type(kernel, operands[0]))
    if is_mosaic and GROUPED_PRODUCT in scope:
        return Launch("grouped product", scope, times, *_grouped_work([*operands, kernel], sizes), "bfloat16")
    if "fmha" in kernel.library_call:
        is_backward = "Backward" in kernel.library_call
        return Launch("attention", scope, times, forward_calls=not is_backward, backward_calls=is_backward)
    if is_mosaic and any(name in scope for name in (FORWARD_SCOPE, QUERY_SCOPE, KEY_SCOPE)):
        return Launch(
            "attention", scope, times, forward_calls=FORWARD_SCOPE in scope, backward_calls=QUERY_SCOPE in scope
        )
    if is_mosaic and PAGED_ATTENTION in scope:
        return Launch("attention", scope, times, forward_calls=1)
    if kernel.is_collective:
        return Launch("collective", scope, times)
    if kernel.opcode in ("fusion", "fusion-start"):
        return Launch("other", scope, times, bytes=_fused_bytes(fused))
    return Launch("other", scope, times, bytes=moved + (moved if kernel.opcode == "copy-start" else kernel.bytes))


def _flops(matmul: Instruction, left: Instruction) -> int:
    (axes,) = re.findall(r'"lhs_contracting_dimensions":\[(.*?)\]', matmul.attributes)
    depth = math.prod(left.shapes[0][int(axis)] for axis in re.findall(r"\d+", axes))
    return 2 * depth * math.prod(matmul.shapes[0])


def _grouped_work(arrays: list[Instruction], sizes: DataSizes) -> tuple[int, int]:
    """Count FLOPs and bytes. The matrices are an operand, the result, or both where a gradient joins its total."""
    typed = (pair for each in arrays for pair in zip(each.shapes, each.array_bytes, strict=True))
    stacks = [(shape, size) for shape, size in typed if len(shape) == 3]
    sides = stacks[0][0][1:]
    moved = 2 * sizes.grouped_rows * sum(sides) + sum(sizes.groups * size / shape[0] for shape, size in stacks)
    return round(2 * sizes.grouped_rows * math.prod(sides)), round(moved)


def _product_type(matmul: Instruction, left: Instruction) -> str:
    if left.result.startswith("f32"):
        return "float32" if "HIGHEST" in matmul.attributes else "tensorfloat32"
    return "float8" if left.result.startswith("f8") else "bfloat16"


def _fused_bytes(fusion: Computation) -> int:
    """Count the bytes that a fused kernel reads and writes."""
    users: dict[str, list[Instruction]] = defaultdict(list)
    for each in fusion.values():
        for operand in set(each.operands):
            users[operand].append(each)

    def reads(array: Instruction) -> Iterator[int]:
        for user in users[array.name]:
            is_first = user.operands[0] == array.name
            if user.opcode == "bitcast":
                yield from reads(user)
            elif not (is_first and user.opcode in _WRITTEN_OPERAND):
                yield user.bytes if is_first and user.opcode in _PARTIAL_READS else array.bytes

    def writes(array: Instruction) -> int:
        if array.opcode in _WRITTEN_OPERAND:
            return fusion[array.operands[_WRITTEN_OPERAND[array.opcode]]].bytes
        is_wrapper = array.opcode in ("tuple", "bitcast")
        return sum(writes(fusion[name]) for name in array.operands) if is_wrapper else array.bytes

    *_, root = fusion.values()
    return writes(root) + sum(
        min(each.bytes, sum(reads(each))) for each in fusion.values() if each.opcode == "parameter"
    )
