"""Programs that the launch plan makes for itself."""

from torchext.attention.mods.program import Op, Program

SCALED_SCORE = Program((Op("score", "f32"),), 0)

_PARTIAL, _FULL = 1, 2  # Coverage, in csrc/common/block_walk.cuh


def within_blocks(mask: Program | None, table_slot: int, first_int: int) -> Program:
    """A mask that obeys a table of blocks: true in full ones, `mask` in partial ones.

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
    coverage = emit(Op("load", "u8", (batch, head, *blocks), slot=table_slot))
    partial, full = (
        emit(Op("eq", "bool", (coverage, emit(Op("const", "u8", constant=value)))))
        for value in (_PARTIAL, _FULL)
    )
    if mask:
        partial = emit(Op("and", "bool", (partial, mask.result)))
    result = emit(Op("or", "bool", (full, partial)))
    return Program(tuple(ops), result)
