"""Reads a GPU binary with the disassembler that Triton's wheel carries. It needs no GPU."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(@\S+ )?([A-Z][\w.]*)([^;]*);", re.MULTILINE)


class Instruction(NamedTuple):
    address: int
    predicated: bool
    opcode: str
    operands: str


class Kernel(NamedTuple):
    name: str
    registers: int
    code: list[Instruction]

    def count(self, family: str, modifier: str = "") -> int:
        return sum(i.opcode.startswith(family) and modifier in i.opcode for i in self.code)

    @property
    def spills(self) -> bool:
        return self.count("STL") + self.count("LDL") > 0

    @property
    def wide_loads(self) -> int:
        return self.count("LDG", ".128")

    @property
    def wide_stores(self) -> int:
        return self.count("STG", ".128")


def disassemble_kernels(binary: Path | str) -> list[Kernel]:
    """Each kernel in a cubin or a shared library, under its demangled name."""
    tools = triton.knobs.nvidia
    text = subprocess.check_output(
        [tools.cuobjdump.path, "-res-usage", "-sass", str(binary)],
        text=True,
        stderr=subprocess.STDOUT,
        env={"PATH": str(Path(tools.nvdisasm.path).parent)},
    )
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", text))
    parts = re.split(r"^\s+Function : (\S+)$", text, flags=re.MULTILINE)
    symbols, listings = parts[1::2], parts[2::2]
    names = subprocess.check_output(["c++filt"], input="\n".join(symbols), text=True).splitlines()
    return [
        Kernel(
            name,
            int(registers[symbol]),
            [
                Instruction(int(address, 16), bool(predicate), opcode, operands)
                for address, predicate, opcode, operands in _INSTRUCTION.findall(listing)
            ],
        )
        for symbol, name, listing in zip(symbols, names, listings, strict=True)
    ]
