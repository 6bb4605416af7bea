"""Programs that are made of others."""

from dataclasses import replace

from torchext.attention.mods.program import Op, Program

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


def with_offsets(program: Program, first_int: int) -> Program:
    """Adds the two ints from `first_int` on to the batch and the head, for a shard of those."""
    ops: list[Op] = []
    moved: list[int] = []
    for op in program.ops:
        ops.append(replace(op, operands=tuple(moved[operand] for operand in op.operands)))
        if op.code in ("batch", "head"):
            ops.append(Op("int", "i64", slot=first_int + (op.code == "head")))
            ops.append(Op("add", "i64", (len(ops) - 2, len(ops) - 1)))
        moved.append(len(ops) - 1)
    return Program(tuple(ops), moved[program.result])
