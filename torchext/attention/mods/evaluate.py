"""What a program means, in PyTorch. The generated C++ must agree with this."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.attention.mods.program import DTYPES, INTEGERS, Op, Program, needed_for

_RENAMED: dict[str, Callable[..., Tensor]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "round_bf16": Tensor.bfloat16,
    "round_f16": Tensor.half,
    "floordiv": torch.floor_divide,
    "truncdiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "mod": torch.remainder,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
}


def bounded_indices(table: Tensor, indices: list[Tensor]) -> list[Tensor]:
    bounded = []
    for index, size in zip(indices, table.shape, strict=True):
        index = index.long()
        bounded.append(torch.where(index < 0, index + size, index).clamp(0, size - 1))
    return bounded


def _load(table: Tensor, indices: list[Tensor]) -> Tensor:
    return table[tuple(bounded_indices(table, indices))] if indices else table.reshape(1)


def _compute(op: Op, operands: list[Tensor]) -> Tensor:
    function = _RENAMED.get(op.code) or getattr(torch, op.code)
    if op.type in INTEGERS and op.code in ("floordiv", "truncdiv", "mod", "fmod"):
        a, b = operands
        quotient = op.code.endswith("div")
        # The CPU traps on the most negative number over -1.
        minus_one = (b == -1) & (b < 0)
        result = function(a, b.masked_fill((b == 0) | minus_one, 1))
        return (
            torch.where(minus_one, -result, result).masked_fill(b == 0, 0) if quotient else result
        )
    return function(*operands)


def evaluate_ops(
    ops: Sequence[Op],
    results: Sequence[int],
    inputs: dict[str, Tensor],
    captures: Sequence[Tensor],
    ints: Sequence[int],
    floats: Sequence[float],
) -> dict[int, Tensor]:
    """Evaluates what the results need, on inputs that broadcast. A float64 score upcasts f32."""
    device = inputs["q"].device
    dtypes = DTYPES | {"f32": inputs["score"].dtype} if "score" in inputs else DTYPES
    values: dict[int, Tensor] = {}
    for position in needed_for(ops, results):
        op = ops[position]
        operands = [values[operand] for operand in op.operands]
        dtype = dtypes[op.type]
        if op.code in inputs:
            value = inputs[op.code]
        elif op.code == "const":
            value = torch.full((1,), op.constant, dtype=dtype, device=device)
        elif op.code == "int":
            value = torch.full((1,), ints[op.slot], dtype=dtype, device=device)
        elif op.code == "float":
            value = torch.full((1,), floats[op.slot], dtype=torch.float64, device=device)
        elif op.code == "load":
            value = _load(captures[op.slot], operands)
        elif op.code == "cast":
            (value,) = operands
        else:
            value = _compute(op, operands)
        values[position] = value.to(dtype)
    return values


def evaluate(program: Program, *arguments: Any) -> Tensor:
    """Takes the arguments of `evaluate_ops`, from `inputs` on."""
    return evaluate_ops(program.ops, [program.result], *arguments)[program.result]
