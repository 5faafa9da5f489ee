"""The text of a program that XLA has compiled for a GPU, as instructions in the order in which they run."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMMENT = re.compile(r"/\*[^*]*\*/")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALL = re.compile(r" ([a-z][a-z-]*)\(([^()]*)\)(?=,|$)")
_CALLEE = re.compile(r"\b(?:body|calls|to_apply)=%([\w.-]+)")


class Instruction(NamedTuple):
    name: str
    result: str
    """Its type, such as `bf16[4096,2048]{1,0}`, or a tuple of them."""
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(map(int, filter(None, sizes.split(",")))) for _, sizes in _ARRAY.findall(self.result)]

    @property
    def bytes(self) -> int:
        widths = (int(bits or 8) for bits, _ in _ARRAY.findall(self.result))
        return sum(bits * math.prod(shape) // 8 for bits, shape in zip(widths, self.shapes, strict=True))

    @property
    def library_call(self) -> str:
        target = re.search(r'custom_call_target="([^"]*)"', self.attributes)
        return target[1] if target else ""


Computation = dict[str, Instruction]


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        current: Computation = {}
        for line in _COMMENT.sub("", text).splitlines():
            name, _, rest = line.strip().removeprefix("ROOT ").partition(" = ")
            if line.startswith(("%", "ENTRY ")):
                current = self.computations[line.partition("%")[2].split()[0]] = {}
                if line.startswith("ENTRY "):
                    self.entry = current
            elif name.startswith("%") and (call := _CALL.search(rest)):
                operands = re.findall(r"%([\w.-]+)", call[2])
                current[name[1:]] = Instruction(name[1:], rest[: call.start()], call[1], operands, rest[call.end() :])

    def callee(self, instruction: Instruction) -> Computation:
        """A loop's body or a fusion's contents. Empty for a plain instruction."""
        named = _CALLEE.search(instruction.attributes)
        return self.computations[named[1]] if named else {}

    def within(self, instruction: Instruction) -> Iterator[Instruction]:
        """It, and all that it runs."""
        yield instruction
        for inner in self.callee(instruction).values():
            yield from self.within(inner)
