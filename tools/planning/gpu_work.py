"""Counting the work in a program compiled for a GPU. A count is no time: no kernel's efficiency enters it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from models.layers.dispatch import EXPERT_LOOP
from tools.planning.hlo import Computation, Instruction, Module
from trainers.step.cross_entropy import LOGIT_LOOP

COUNTS = ("product_flops", "moved_bytes", "attention_forward_calls", "attention_backward_calls")
_WRITTEN_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}  # these change their first operand in place
_PARTIAL_READS = ("slice", "dynamic-slice", "gather")


def count_work(program: str, logit_chunks: float, expert_turns: float = 1) -> dict[str, float]:
    """The `COUNTS` of one call, in which each loop over the logits has `logit_chunks` turns, and each over the
    experts `expert_turns`.

    Products are cuBLAS's, and moved bytes are what all kernels but the products and cuDNN's attention read and write.
    Any other loop whose length depends on the data, such as `blockwise` attention's, counts once.
    """
    module, counts = Module(program), Counter[str]()
    turns = {LOGIT_LOOP: logit_chunks, EXPERT_LOOP: expert_turns}

    def add(computation: Computation, times: float) -> None:
        for each in computation.values():
            inside = module.callee(each)
            if each.opcode == "while":
                fixed = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.attributes)
                expected = next((n for name, n in turns.items() if name in each.attributes), 1)
                add(inside, times * (int(fixed[1]) if fixed else expected))
            elif each.opcode == "call" or any(inner.library_call for inner in inside.values()):
                add(inside, times)
            elif _is_product(each):
                counts["product_flops"] += round(times * _flops(each, computation))
            elif "fmha" in each.library_call:
                direction = "backward" if "Backward" in each.library_call else "forward"
                counts[f"attention_{direction}_calls"] += round(times)
            elif each.opcode in ("fusion", "fusion-start", "copy"):
                counts["moved_bytes"] += round(times * (_fused_bytes(inside) if inside else 2 * each.bytes))

    add(module.entry, 1)
    return {name: counts[name] for name in COUNTS}


def hidden_collectives(program: str) -> set[str]:
    """The names of the asynchronous starts between which and whose end a product runs."""
    module, hidden = Module(program), set()
    for computation in module.computations.values():
        under_way: set[str] = set()
        for each in computation.values():
            if each.opcode.endswith("-start") and '"is_sync":true' not in each.attributes:
                under_way.add(each.name)
            elif each.opcode.endswith("-done"):
                under_way -= set(each.operands)
            elif under_way and any(map(_is_product, module.within(each))):
                hidden |= under_way
    return hidden


def _is_product(instruction: Instruction) -> bool:
    return instruction.library_call.startswith("__cublas")


def _flops(product: Instruction, computation: Computation) -> int:
    left, (axes,) = (
        computation[product.operands[0]],
        re.findall(r'"lhs_contracting_dimensions":\[(.*?)\]', product.attributes),
    )
    depth = math.prod(left.shapes[0][int(axis)] for axis in re.findall(r"\d+", axes))
    return 2 * depth * math.prod(product.shapes[0])


def _fused_bytes(fusion: Computation) -> int:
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
