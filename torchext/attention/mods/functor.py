"""Writes a program as a C++ functor, with each value computed as rarely as it can be.

csrc/common/apply_mods.cuh says when the kernel calls each part.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torchext.attention.mods.lowering import COLUMN, HEAD, ROW, SCORE, Expression, lower
from torchext.attention.mods.program import DTYPES, Program

# How many 32-bit words each part may keep. Head and row values hold registers for a whole tile.
# What does not fit is computed again where it is used.
_WORDS = {HEAD: 12, ROW: 6, COLUMN: 4}
# Keeping a value that is cheaper than this would cost more than it saves.
_WORTH_KEEPING = 4
# Above this cost, a copy for each score is slow to compile and overflows the instruction cache.
_MOST_UNROLLED = 64

_NAMES = {HEAD: "head", ROW: "row", COLUMN: "column"}
_SIGNATURES = {
    HEAD: "Head head(const ModArgs& args, i32 batch_index, i32 head_index)",
    ROW: "Row row(const ModArgs& args, const Head& head, i32 q)",
    COLUMN: "Column column(const ModArgs& args, const Head& head, i32 kv)",
    SCORE: "f32 apply(const ModArgs& args, const Head& head, const Row& row, "
    "const Column& column, f32 product, Position at)",
}
_ELEMENTS = {dtype: name for name, dtype in DTYPES.items()} | {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
}


@dataclass(frozen=True)
class Functor:
    code: str
    active: bool
    column_bytes: int  # for each key, in shared memory
    kept_registers: int
    cost: int  # for each score


def _words(value: Expression) -> int:
    return 2 if value.type in ("i64", "f64") else 1


def _in_order(roots: Sequence[Expression], stop: set[Expression]) -> list[Expression]:
    """Everything that the roots need, operands first, without entering `stop`."""
    order: list[Expression] = []
    seen = set(stop)
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        value, ready = stack.pop()
        if ready:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            stack += [(value, True), *((operand, False) for operand in reversed(value.operands))]
    return order


def _is_free(value: Expression) -> bool:
    return not value.operands and value.cost == 0


def _choose_kept(result: Expression) -> dict[int, list[Expression]]:
    """For each part, the values that it hands on. Users are decided before their operands."""
    order = _in_order([result], set())
    total_cost: dict[Expression, int] = {}
    for value in order:
        total_cost[value] = value.cost + sum(total_cost[operand] for operand in value.operands)
    kept: dict[int, list[Expression]] = {HEAD: [], ROW: [], COLUMN: []}
    wanted_in: dict[Expression, set[int]] = {value: set() for value in order}
    wanted_in[result].add(SCORE)
    row_offsets = {value.operands[0] for value in order if value.streams}
    for value in reversed(order):
        parts, home = wanted_in[value], value.depends
        if home in kept and parts - {home} and not _is_free(value):
            fits = sum(map(_words, [*kept[home], value])) <= _WORDS[home]
            worth_it = home == HEAD or total_cost[value] >= _WORTH_KEEPING
            required = value.template in ("batch_index", "head_index") or value in row_offsets
            if (fits and worth_it) or required:
                kept[home].append(value)
                parts = {home}
        for operand in value.operands:
            wanted_in[operand] |= parts
    for values in kept.values():
        values.sort(key=_words, reverse=True)  # so that the struct has no holes
    return kept


def _body(
    part: int, roots: Sequence[Expression], kept: dict[int, list[Expression]]
) -> tuple[list[str], list[str], int]:
    """The statements that compute `roots`, the roots' names, and the cost."""
    names = {
        value: f"{_NAMES[home]}.v{i}"
        for home, values in kept.items()
        if home != part
        for i, value in enumerate(values)
    }
    statements: list[str] = []
    cost = 0
    for value in _in_order(roots, set(names)):
        text = value.template.format(*(names[operand] for operand in value.operands))
        cost += value.cost
        if _is_free(value):
            names[value] = text
        else:
            names[value] = f"t{len(statements)}"
            statements.append(f"const {value.type} {names[value]} = {text};")
    return statements, [names[root] for root in roots], cost


@functools.lru_cache(maxsize=256)
def generate(
    name: str, program: Program | None, wide: bool, streamable: frozenset[int] = frozenset()
) -> Functor:
    result = (
        lower(program, wide, streamable) if program else Expression("f32", "product", depends=SCORE)
    )
    kept = _choose_kept(result)
    lines = []
    for part, values in kept.items():
        # Booleans are kept as words, since bytes would have to be unpacked.
        fields = "".join(
            f" {'i32' if value.type == 'bool' else value.type} v{i};"
            for i, value in enumerate(values)
        )
        lines.append(f"struct {_NAMES[part].title()} {{{fields} }};")
    costs = {}
    for part, roots in (*kept.items(), (SCORE, [result])):
        statements, results, costs[part] = _body(part, roots, kept)
        returned = results[0] if part == SCORE else f"{{{', '.join(results)}}}"
        lines.append(f"static EXT_DEVICE {_SIGNATURES[part]} {{")
        if part == SCORE:
            statements.insert(
                0, "[[maybe_unused]] const auto [q, kv, distance, real_distance, streamed] = at;"
            )
        lines += [f"  {line}" for line in (*statements, f"return {returned};")]
        lines.append("}")
    streamed = next((value for value in _in_order([result], set()) if value.streams), None)
    if streamed and costs[SCORE] > _MOST_UNROLLED:  # a loop cannot index the stream's registers
        return generate(name, program, wide)
    if streamed:
        table, offset = streamed.streams, kept[ROW].index(streamed.operands[0])
        lines += [
            "static EXT_DEVICE auto streamed_row(const ModArgs& args, const Row& row) {",
            f"  return last_dimension({table}, row.v{offset});",
            "}",
        ]
    flags = {
        "kStreams": bool(streamed),
        "kActive": program is not None,
        "kHasColumns": bool(kept[COLUMN]),
        "kRolled": costs[SCORE] > _MOST_UNROLLED,
        "kRolledColumns": costs[COLUMN] > 16,  # the warp that runs it has few registers
    }
    assignments = ", ".join(f"{flag} = {str(value).lower()}" for flag, value in flags.items())
    lines.insert(0, f"static constexpr bool {assignments};")
    words = {part: sum(map(_words, values)) for part, values in kept.items()}
    alignment = max(map(_words, kept[COLUMN]), default=1)
    return Functor(
        code="\n".join([f"struct {name} {{", *(f"  {line}" for line in lines), "};", ""]),
        active=program is not None,
        column_bytes=4 * (words[COLUMN] + -words[COLUMN] % alignment),
        kept_registers=words[HEAD] + 2 * words[ROW],
        cost=costs[SCORE],
    )


def arguments_struct(tables: Sequence[tuple[torch.dtype, int]], ints: int, floats: int) -> str:
    """`ModArgs`, given each captured tensor's type and rank, and the counts of numbers."""
    fields = [
        f"Table<{_ELEMENTS[dtype]}, {rank}> table{i};" for i, (dtype, rank) in enumerate(tables)
    ]
    fields += [f"i64 ints[{ints}];"] * bool(ints) + [f"f64 floats[{floats}];"] * bool(floats)
    return "\n".join(["struct ModArgs {", *(f"  {f}" for f in [*fields, "f32 scale;"]), "};", ""])
