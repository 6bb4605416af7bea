"""Finds score programs that ignore the position, and only rise or only fall with the logit.

The largest new score of a row then follows from its largest or its least logit.
"""

from typing import NamedTuple

from torchext.attention.mods.program import FLOATS, ROUNDINGS, Op, Program

_RISING = ROUNDINGS | {"exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "sigmoid"}
_RISING |= {"erf", "detach", "cast", "add", "min", "max", "clamp_min", "clamp_max", "atan"}


class _Direction(NamedTuple):
    falls: bool
    factors: frozenset[int] = frozenset()  # ops that turn it round if they are negative

    def turned(self) -> "_Direction":
        return self._replace(falls=not self.falls)


def _direction(op: Op, known: dict[int, _Direction]) -> _Direction | None:
    """Finds the direction of an op with an operand in `known`, and others constant for a head."""
    of_operands = [known.get(operand) for operand in op.operands]
    if op.code in ("neg", "sub") and (last := of_operands[-1]):
        of_operands[-1] = last.turned()
    found = [each for each in of_operands if each]
    if op.type not in FLOATS or len(set(found)) > 1:
        return None
    if op.code in (*_RISING, "neg", "sub"):
        return found[0]
    if len(found) == 1 and (op.code == "mul" or (op.code == "div" and of_operands[0])):
        factor = op.operands[of_operands.index(None)]
        return found[0]._replace(factors=found[0].factors ^ {factor})
    return None


def rises(program: Program, scale: float) -> Program | None:
    """Returns a mask program that is true where `program` rises; None if it may also fall."""
    if program.reads("q") or program.reads("kv"):
        return None
    known: dict[int, _Direction] = {}
    for position in program.live():
        op = program.ops[position]
        if op.code == "score":
            known[position] = _Direction(falls=scale < 0)
        elif known.keys() & op.operands:
            if (direction := _direction(op, known)) is None:
                return None
            known[position] = direction
    falls, factors = known.get(program.result, _Direction(False))
    ops = [*program.ops, Op("const", "bool", constant=not falls)]
    for factor in sorted(factors):
        so_far = len(ops) - 1
        ops.append(Op("const", ops[factor].type, constant=0.0))
        ops.append(Op("lt", "bool", (factor, so_far + 1)))
        ops.append(Op("xor", "bool", (so_far, so_far + 2)))
    return Program(tuple(ops), len(ops) - 1)
