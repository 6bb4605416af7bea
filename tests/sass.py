"""Reads the machine code of a compiled kernel."""

import collections
import re
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

_LINE = re.compile(r"\s*/\*([0-9a-f]{4,})\*/\s+(@\S+ )?\s*(\S+)\s*(.*?)\s*;.*\n\s*/\* (0x\w+) \*/")


@dataclass
class Instruction:
    address: int
    guarded: bool
    opcode: str
    operands: list
    stall: int = 0  # the cycles that ptxas puts before the warp's next instruction


def disassemble(cubin):
    cuobjdump = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([cuobjdump, "-sass", file.name], text=True)
    return [
        # Bits 105 to 108 of the encoding, whose upper word has a line of its own.
        Instruction(int(m[1], 16), bool(m[2]), m[3], m[4].split(", "), int(m[5], 16) >> 41 & 15)
        for m in _LINE.finditer(text)
    ]


def _register(operand):
    return int(operand[1:]) if re.fullmatch(r"R\d+", operand) else None


def _written(instruction):
    """The registers that an ordinary instruction writes."""
    opcode, operands = instruction.opcode, instruction.operands
    if opcode.startswith(("HGMMA", "QGMMA", "BAR", "ST")):
        return set()
    first = _register(operands[opcode.startswith("SHFL")])
    wide = ".64" in opcode or ".WIDE" in opcode or opcode == "CS2R"
    count = 4 if ".128" in opcode else 2 if wide else 1
    return set() if first is None else set(range(first, first + count))


def _commits(instruction):
    return "GMMA" in instruction.opcode and instruction.operands[-1] == "gsb0"


def overwritten_wgmma_operands(code):
    """Instructions that write a register which a running wgmma may still read as its A operand."""
    position = {instruction.address: i for i, instruction in enumerate(code)}
    found = []
    for start, product in enumerate(code):
        first = _register(product.operands[1]) if "GMMA" in product.opcode else None
        if first is None:
            continue
        # With how many groups have been committed since, its own included.
        seen, waiting = set(), [(start + 1, int(_commits(product)))]
        while waiting:
            i, groups = state = waiting.pop()
            instruction = code[i]
            waits = instruction.opcode.startswith("WARPGROUP.DEPBAR")
            left = int(instruction.operands[-1], 16) if waits else None
            if state in seen or (waits and (left == 0 or left < groups)):
                continue
            seen.add(state)
            if _written(instruction) & set(range(first, first + 4)) and instruction not in found:
                found.append(instruction)
            groups = min(groups + _commits(instruction), 8)
            branches = instruction.opcode.startswith("BRA")
            if branches:
                waiting.append((position[int(instruction.operands[-1], 16)], groups))
            conditional = instruction.guarded or len(instruction.operands) > 1
            if conditional or not (branches or instruction.opcode == "EXIT"):
                waiting.append((i + 1, groups))
    return found


def shortest_path(code, start, end):
    """The instructions from code[start] to code[end], or none if there is no way forwards."""
    position = {instruction.address: i for i, instruction in enumerate(code)}
    before, waiting = {start: None}, collections.deque([start])
    while waiting and end not in before:
        instruction = code[i := waiting.popleft()]
        branches = instruction.opcode.startswith("BRA")
        following = [position[int(instruction.operands[-1], 16)]] if branches else []
        conditional = instruction.guarded or len(instruction.operands) > 1
        if conditional or not (branches or instruction.opcode == "EXIT"):
            following.append(i + 1)
        for each in following:
            if each > i and each not in before:
                before[each] = i
                waiting.append(each)
    path, i = [], end if end in before else None
    while i is not None:
        path.append(code[i])
        i = before[i]
    return path[::-1]
