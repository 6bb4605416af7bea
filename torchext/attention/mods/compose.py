"""Programs that are made of others."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchext.attention.mods.program import Op, Program, text_of

SCALED_SCORE = Program((Op("score", "f32"),), 0)

_PARTIAL, _FULL = 1, 2  # as in csrc/attention/block_iterator.cuh


def within_blocks(mask: Program | None, table_slot: int, first_int: int) -> Program:
    """Makes a mask that obeys a table of blocks: true in full ones, `mask` in partial ones.

    The two ints from `first_int` on are the block sizes.
    """
    ops = list(mask.ops) if mask else []

    def emit(op: Op) -> int:
        ops.append(op)
        return len(ops) - 1

    batch, head, *positions = (emit(Op(code, "i64")) for code in ("batch", "head", "q", "kv"))
    blocks = [
        emit(Op("truncdiv", "i64", (position, emit(Op("int", "i64", slot=slot)))))
        for slot, position in enumerate(positions, first_int)
    ]
    state = emit(Op("load", "u8", (batch, head, *blocks), slot=table_slot))
    partial, full = (
        emit(Op("eq", "bool", (state, emit(Op("const", "u8", constant=value)))))
        for value in (_PARTIAL, _FULL)
    )
    if mask:
        partial = emit(Op("and", "bool", (partial, mask.result)))
    result = emit(Op("or", "bool", (full, partial)))
    return Program(tuple(ops), result)


def _with_offsets(program: Program, slots: Mapping[str, int]) -> Program:
    ops: list[Op] = []
    moved: list[int] = []
    for op in program.ops:
        ops.append(replace(op, operands=tuple(moved[operand] for operand in op.operands)))
        if op.code in slots:
            ops.append(Op("int", "i64", slot=slots[op.code]))
            ops.append(Op("add", "i64", (len(ops) - 2, len(ops) - 1)))
        moved.append(len(ops) - 1)
    return Program(tuple(ops), moved[program.result])


def shifted(args: Any, offsets: Mapping[str, int]) -> Any:
    """Makes a shard's mods see global indices. `offsets` is by input, such as "head" or "kv"."""
    ints = [*(args.ints or ())]
    slots = {code: slot for slot, code in enumerate(offsets, len(ints))}
    programs = {"score_program": args.score, "mask_program": args.mask}
    texts = {name: text_of(_with_offsets(each, slots)) for name, each in programs.items() if each}
    return args.replace(ints=[*ints, *offsets.values()], **texts)
