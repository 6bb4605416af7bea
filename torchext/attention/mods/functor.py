"""Writes a program as a C++ functor, with each value computed as rarely as it can be.

csrc/attention/apply_mods.cuh says when the kernel calls each part.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from torchext.attention.mods.derivative import differentiate
from torchext.attention.mods.lowering import (
    COLUMN,
    HEAD,
    ROW,
    SCORE,
    Expression,
    Indices,
    lower,
    lower_derivative,
)
from torchext.attention.mods.program import Program
from torchext.runtime.kernel import CPP_TYPES

# How many 32-bit words each part may keep. Head and row values hold registers for a whole tile.
# What does not fit is computed again where it is used.
_WORDS = {HEAD: 12, ROW: 6, COLUMN: 4}
# Keeping a value that is cheaper than this would cost more than it saves.
_WORTH_KEEPING = 4
# Above this cost, a copy for each score is slow to compile and overflows the instruction cache.
_MOST_UNROLLED = 64

_UNCHANGED = Expression("f32", "logit", depends=SCORE)
_NAMES = {HEAD: "head", ROW: "row", COLUMN: "column"}
_SIGNATURES = {
    HEAD: "Head head(const ModArgs& args, i32 batch_index, i32 head_index)",
    ROW: "Row row(const ModArgs& args, const Head& head, i32 {row})",
    COLUMN: "Column column(const ModArgs& args, const Head& head, i32 {column})",
    SCORE: "{function}(const ModArgs& args, const Head& head, const Row& row, "
    "const Column& column, f32 logit, Position at)",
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
    """Lists all that the roots need, operands first, without entering `stop`."""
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


def _choose_kept(results: Sequence[Expression]) -> dict[int, list[Expression]]:
    """Chooses the values that each part hands on. Users are decided before their operands."""
    order = _in_order(results, set())
    total_cost: dict[Expression, int] = {}
    for value in order:
        total_cost[value] = value.cost + sum(total_cost[operand] for operand in value.operands)
    kept: dict[int, list[Expression]] = {HEAD: [], ROW: [], COLUMN: []}
    wanted_in: dict[Expression, set[int]] = {value: set() for value in order}
    for result in results:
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
    """Returns the statements that compute `roots`, the roots' names, and the cost."""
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


def _write(
    name: str,
    results: Sequence[Expression],
    function: str,
    returning: Callable[[list[str]], str],
    active: bool,
    kv_stationary: bool,
    members: Sequence[str] = (),
) -> Functor:
    """Writes a functor. `function` is the type and name of the part that runs for each score."""
    kept = _choose_kept(results)
    row, column = ("kv", "q") if kv_stationary else ("q", "kv")
    lines = list(members)
    for part, values in kept.items():
        # Booleans are kept as words, since bytes would have to be unpacked.
        fields = "".join(
            f" {'i32' if value.type == 'bool' else value.type} v{i};"
            for i, value in enumerate(values)
        )
        lines.append(f"struct {_NAMES[part].title()} {{{fields} }};")
    costs = {}
    for part, roots in (*kept.items(), (SCORE, results)):
        statements, names, costs[part] = _body(part, roots, kept)
        returned = returning(names) if part == SCORE else f"{{{', '.join(names)}}}"
        signature = _SIGNATURES[part].format(row=row, column=column, function=function)
        lines.append(f"static EXT_DEVICE {signature} {{")
        if part == SCORE:
            statements.insert(
                0, "[[maybe_unused]] const auto [q, kv, distance, real_distance, streamed] = at;"
            )
        lines += [f"  {line}" for line in (*statements, f"return {returned};")]
        lines.append("}")
    streamed = next((value for value in _in_order(results, set()) if value.streams), None)
    if streamed:
        table, offset = streamed.streams, kept[ROW].index(streamed.operands[0])
        lines += [
            "static EXT_DEVICE auto streamed_row(const ModArgs& args, const Row& row) {",
            f"  return last_dimension({table}, row.v{offset});",
            "}",
        ]
    flags = {
        "kStreams": bool(streamed),
        "kActive": active,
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
        active=active,
        column_bytes=4 * (words[COLUMN] + -words[COLUMN] % alignment),
        kept_registers=words[HEAD] + 2 * words[ROW],
        cost=costs[SCORE],
    )


@functools.lru_cache(maxsize=256)
def generate(
    name: str,
    program: Program | None,
    indices: Indices,
    streamable: frozenset[int] = frozenset(),
    kv_stationary: bool = False,
) -> Functor:
    """Writes a forward mod. With `kv_stationary`, the kernel's rows are the keys."""
    result = lower(program, indices, streamable, kv_stationary) if program else _UNCHANGED
    written = _write(name, [result], "f32 apply", "".join, program is not None, kv_stationary)
    if streamable and written.cost > _MOST_UNROLLED:  # a loop cannot index the stream's registers
        return generate(name, program, indices)
    return written


def _reach(offset: Expression) -> str:
    if offset.depends != ROW | COLUMN:
        return {HEAD: "kByHead", ROW: "kByRow", COLUMN: "kByColumn"}.get(offset.depends, "kByScore")
    varying = [x for x in _in_order([offset], set()) if x.depends != HEAD and not x.operands]
    return "kByDistance" if all("distance" in x.template for x in varying) else "kByScore"


@functools.lru_cache(maxsize=256)
def generate_derivative(
    program: Program | None,
    indices: Indices,
    kv_stationary: bool,
    gradient_tables: tuple[tuple[int, int], ...],
) -> Functor:
    """Writes a backward ScoreMod. Each pair is a learned table's slot, and its gradient's."""
    results, tables = [_UNCHANGED, Expression("f32", "1.f")], []
    if program:
        slots = dict(gradient_tables)
        derivative = differentiate(program, tuple(slots))
        results = lower_derivative(derivative, indices, kv_stationary, slots)
        tables = [slots[derivative.ops[each.load].slot] for each in derivative.gathers]

    def returning(names: list[str]) -> str:
        entries = [
            f"{{f32({partial}), const_cast<f32*>(args.table{table}.data) + {offset}}}"
            for table, partial, offset in zip(tables, names[2::2], names[3::2], strict=True)
        ]
        return f"{{f32({names[0]}), f32({names[1]}), {{{', '.join(entries)}}}}}"

    reaches = "".join(f"g == {g} ? {_reach(offset)} : " for g, offset in enumerate(results[3::2]))
    need_score = any(value.depends & SCORE for value in results[1:])
    members = [
        f"static constexpr bool kDerivativesNeedScore = {str(need_score).lower()};",
        f"static constexpr int kGradientTables = {len(tables)};",
        f"static EXT_DEVICE constexpr Reach reach(int g) {{ return {reaches}kByScore; }}",
    ]
    function = "Derivatives<kGradientTables> differentiate"
    return _write(
        "ScoreMod", results, function, returning, program is not None, kv_stationary, members
    )


def arguments_struct(tables: Sequence[tuple[torch.dtype, int]], ints: int, floats: int) -> str:
    """Writes `ModArgs`, given each captured tensor's type and rank, and the counts of numbers."""
    fields = [
        f"Table<{CPP_TYPES[dtype]}, {rank}> table{i};" for i, (dtype, rank) in enumerate(tables)
    ]
    if ints:
        fields.append(f"i64 ints[{ints}];")
    if floats:
        fields.append(f"f64 floats[{floats}];")
    return "\n".join(["struct ModArgs {", *(f"  {f}" for f in [*fields, "f32 scale;"]), "};", ""])
