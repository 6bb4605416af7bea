"""Turns a program into C++ expressions, each knowing what it depends on and what it costs."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchext.attention.mods import ranges
from torchext.attention.mods.derivative import Derivative
from torchext.attention.mods.program import (
    COMPARISONS,
    FLOATS,
    FUNCTIONS,
    INTEGERS,
    Op,
    Program,
    integer_range,
    needed_for,
)

# What an expression depends on, as bits. HEAD is none of them: the batch, the head and arguments.
HEAD, ROW, COLUMN, SCORE = 0, 1, 2, 4

# A launch is narrow when every length, table size and integer argument is below this, and every
# table spans fewer than 2^31 elements. Sums of a few such numbers then fit in 32 bits.
NARROW_LIMIT = 2**24
_PAST_THE_END = 512  # mods also run on the rest of a tile
_I32 = integer_range("i32")


class Indices(NamedTuple):
    """What a launch promises of a mod's integers."""

    wide: bool = False  # it is not narrow
    signed_queries: bool = False  # as in a packed sequence that has more queries than keys


@dataclass(frozen=True, eq=False)
class Expression:
    type: str  # in C++; an integer is i32 where its range allows, otherwise i64
    template: str  # with {0}, {1}... for the operands
    operands: tuple["Expression", ...] = ()
    depends: int = HEAD
    cost: int = 0  # a rough count of instructions, without the operands'
    range: ranges.Range = (0, 1)
    streams: str = ""  # the table whose row, at the operand's offset, the kernel reads ahead


_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INTEGER_CALLS = {
    "min": ("minimum", 1),
    "max": ("maximum", 1),
    "floordiv": ("floor_div", 20),
    "truncdiv": ("trunc_div", 16),
    "mod": ("floor_mod", 16),
    "fmod": ("trunc_mod", 14),
    "shl": ("shift_left", 2),
    "shr": ("shift_right", 2),
}
_FLOAT_FORMS = {
    **{code: (f"{code}({{0}})", 16) for code in FUNCTIONS},
    **{code: (f"{code}({{0}})", 4) for code in ("floor", "ceil", "trunc")},
    **{code: (f"{code}({{0}})", 100) for code in ("sin", "cos", "tan")},
    **{code: (f"{{0}} {_INFIX[code]} {{1}}", 1) for code in ("add", "sub")},
    "mul": ("exact_mul({0}, {1})", 1),
    "div": ("{0} / {1}", 12),
    "neg": ("-{0}", 0),
    "abs": ("fabs({0})", 0),
    "round": ("rint({0})", 4),
    "sigmoid": ("1 / (1 + exp(-{0}))", 28),
    **dict.fromkeys(("min", "clamp_max"), ("minimum({0}, {1})", 2)),
    **dict.fromkeys(("max", "clamp_min"), ("maximum({0}, {1})", 2)),
    "round_bf16": ("rounded_to<bf16>({0})", 2),
    "round_f16": ("rounded_to<f16>({0})", 2),
    "pow": ("pow({0}, {1})", 100),
    "floordiv": ("real_floor_div({0}, {1})", 100),
    "mod": ("real_floor_mod({0}, {1})", 100),
    "fmod": ("fmod({0}, {1})", 100),
}
# For f32 work on every score, where a last-bit error stays a last-bit error.
_FAST_FORMS = {
    "div": ("{0} * fast_reciprocal({1})", 5),
    "exp": ("fast_exp2({0} * kLog2E)", 5),
    "exp2": ("fast_exp2({0})", 4),
    "log": ("fast_log2({0}) * kLn2", 5),
    "log2": ("fast_log2({0})", 4),
    "tanh": ("fast_tanh({0})", 4),
    "sigmoid": ("fast_reciprocal(1 + fast_exp2({0} * -kLog2E))", 10),
}
_PRODUCT = "{0} * {1}"
_CONTINUOUS = FUNCTIONS | {"add", "sub", "mul", "div", "neg", "abs", "min", "max", "where"}
_CONTINUOUS |= {"detach", "clamp_min", "clamp_max"}


def _make(
    type_name: str,
    template: str,
    operands: Sequence[Expression],
    cost: int,
    bounds: ranges.Range = (0, 1),
) -> Expression:
    depends = 0
    for operand in operands:
        depends |= operand.depends
    return Expression(type_name, template, tuple(operands), depends, cost, bounds)


def _storage(bounds: ranges.Range) -> str:
    return "i32" if ranges.contains(_I32, bounds) else "i64"


def _integer(
    template: str, operands: Sequence[Expression], cost: int, bounds: ranges.Range
) -> Expression:
    return _make(_storage(bounds), template, operands, cost, bounds)


def _constant(op: Op) -> Expression:
    value = op.constant
    if op.type == "bool":
        return Expression("bool", "true" if value else "false")
    if op.type in INTEGERS:
        bounds = (int(value), int(value))
        text = f"{_storage(bounds)}({int(value) % 2**64}ull)" if value < 0 else str(value)
        return _integer(text, (), 0, bounds)
    if math.isfinite(value):
        return Expression(op.type, f"{op.type}({value!r})")
    (bits,) = struct.unpack("Q", struct.pack("d", value))
    return Expression(op.type, f"{op.type}(__longlong_as_double({bits:#x}ull))")


def _cast(source: Expression, type_name: str) -> Expression:
    if type_name not in INTEGERS:
        return _make(type_name, f"{type_name}({{0}})", [source], 1)
    limits = integer_range(type_name)
    if source.type in FLOATS:
        return _integer(f"{type_name}(i64({{0}}))", [source], 4, limits)
    if not ranges.contains(limits, source.range):
        return _integer(f"{type_name}({{0}})", [source], 1, limits)
    return _integer("{0}", [source], 1, source.range) if source.type == "bool" else source


def _integer_arithmetic(op: Op, operands: list[Expression]) -> Expression:
    limits = integer_range(op.type)
    bounds = ranges.bound(op.code, [operand.range for operand in operands])
    wraps = bounds is None or not ranges.contains(limits, bounds)
    bounds = limits if wraps or bounds is None else bounds
    work = _storage(ranges.union(bounds, *(operand.range for operand in operands)))
    if op.code in ("shl", "shr"):
        work = op.type
    exact = f"u{work[1:]}" if wraps else work  # unsigned arithmetic wraps without being undefined
    cost = 1
    if op.code in _INTEGER_CALLS:
        function, cost = _INTEGER_CALLS[op.code]
        template = f"{function}<{work}>({{0}}, {{1}})"
    elif op.code in _INFIX:
        template = f"{exact}({{0}}) {_INFIX[op.code]} {exact}({{1}})"
    elif op.code == "pow":
        template, cost = "int_pow({0}, {1})", 100
    else:
        negated = f"-{exact}({{0}})"
        absolute = f"{{0}} < 0 ? {negated} : {exact}({{0}})"
        template = {"neg": negated, "abs": absolute, "not": "~{0}"}[op.code]
    if wraps:
        template = f"{op.type}({template})"
    return _integer(template, operands, cost * (3 if work == "i64" else 1), bounds)


def _product(a: Expression, b: Expression) -> Expression:
    """Multiplies, and gathers the factors that are the same for a whole head into one."""
    if a.depends == HEAD:
        a, b = b, a
    if b.depends == HEAD and a.template == _PRODUCT and a.operands[1].depends == HEAD:
        a, b = a.operands[0], _make("f32", _PRODUCT, [a.operands[1], b], 1)
    return _make("f32", _PRODUCT, [a, b], 1)


def _float_arithmetic(op: Op, operands: list[Expression], smooth: bool) -> Expression:
    template, cost = _FLOAT_FORMS[op.code]
    exact = _make(op.type, template, operands, cost * (4 if op.type == "f64" else 1))
    if not smooth or op.type != "f32" or exact.depends in (HEAD, ROW, COLUMN):
        return exact
    if op.code == "mul":
        return _product(*operands)
    if op.code == "div" and operands[1].depends in (HEAD, ROW, COLUMN):
        return _product(operands[0], _make("f32", "1 / {0}", operands[1:], 12))
    template, cost = _FAST_FORMS.get(op.code, (template, cost))
    return _make("f32", template, operands, cost)


def _smooth_ops(program: Program) -> set[int]:
    """Finds the ops whose values are never compared, rounded or used as an index."""
    rough: set[int] = set()
    for position in reversed(program.live()):
        op = program.ops[position]
        if position in rough or op.code not in _CONTINUOUS:
            rough.update(op.operands)
    return set(program.live()) - rough


class _Lowering:
    def __init__(self, indices: Indices, streamable: frozenset[int], kv_stationary: bool) -> None:
        self.row_input = "kv" if kv_stationary else "q"
        self.streamable = streamable
        self.wide = indices.wide
        largest = _I32[1] if self.wide else NARROW_LIMIT + _PAST_THE_END
        self.positions = (0, largest)
        self.queries = (-largest if indices.signed_queries else 0, largest)
        self.known: dict[tuple[object, ...], Expression] = {}

    def shared(self, new: Expression) -> Expression:
        """Gives equal expressions one object, so that each is computed, and kept, once."""
        return self.known.setdefault((new.type, new.template, *map(id, new.operands)), new)

    def leaf(self, op: Op) -> Expression:
        if op.code == "score":
            logit = Expression("f32", "logit", depends=SCORE)
            return _product(logit, Expression("f32", "args.scale"))
        if op.code in ("q", "kv"):
            depends = ROW if op.code == self.row_input else COLUMN
            bounds = self.queries if op.code == "q" else self.positions
            return Expression("i32", op.code, depends=depends, range=bounds)
        if op.code in ("batch", "head"):
            return Expression("i32", f"{op.code}_index", cost=1, range=self.positions)
        if op.code == "float":
            return Expression(op.type, f"args.floats[{op.slot}]", cost=4)
        if op.code == "const":
            return _constant(op)
        bounds = integer_range("i64") if self.wide else (-NARROW_LIMIT, NARROW_LIMIT)
        return _integer(f"{_storage(bounds)}(args.ints[{op.slot}])", (), 0, bounds)

    def offset_terms(self, table: str, indices: list[Expression]) -> list[Expression]:
        offsets = (0, integer_range("i64" if self.wide else "i32")[1])
        offset = _storage(offsets)
        terms = []
        for dim, index in enumerate(indices):
            work = "i64" if "i64" in (offset, index.type) else "i32"
            size = f"{table}.sizes[{dim}]"
            if index.range[0] >= 0:
                bounded = f"minimum<{work}>({{0}}, {work}({size}) - 1)"
            else:
                bounded = f"bound_index<{work}>({{0}}, {size})"
            template = f"{offset}({bounded}) * {offset}({table}.strides[{dim}])"
            terms.append(
                self.shared(_integer(template, [index], 3 if work == "i32" else 12, offsets))
            )
        return terms

    def summed(self, terms: list[Expression]) -> list[Expression]:
        """Adds from the least varying term up, so that the partial sums can be hoisted too."""
        terms = sorted(terms, key=lambda term: term.depends)
        while len(terms) > 1:
            terms[:2] = [self.shared(_integer("{0} + {1}", terms[:2], 1, terms[0].range))]
        return terms

    def load(self, op: Op, indices: list[Expression]) -> Expression:
        table = f"args.table{op.slot}"
        terms = self.offset_terms(table, indices)
        by_row = {term.depends for term in terms[:-1]} - {HEAD} == {ROW}
        streams = op.slot in self.streamable and by_row and indices[-1].template == "kv"
        if streams:
            self.streamable = frozenset()  # there are registers for one
            del terms[-1]
        terms = self.summed(terms)
        if streams:
            return Expression("f32", "streamed", (terms[0],), ROW | COLUMN, 2, streams=table)
        template = f"read({table}.data + {{0}})" if terms else f"read({table}.data)"
        if op.type in INTEGERS:
            return _integer(template, terms, 6, integer_range(op.type))
        return _make(op.type, template, terms, 6)

    def by_distance(self, op: Op, operands: list[Expression], smooth: bool) -> Expression | None:
        """Forms that use the kernel's own kv - q, which is cheaper than subtracting."""
        forms = tuple(operand.template for operand in operands)
        if forms in (("kv", "q"), ("q", "kv")):
            sign = "" if forms[0] == "kv" else "-"
            if op.code == "sub":
                bounds = (-self.positions[1], self.positions[1])
                return Expression("i32", f"({sign}distance)", depends=ROW | COLUMN, range=bounds)
            if op.code in COMPARISONS:
                template = f"{sign}distance {_INFIX[op.code]} 0"
                return Expression("bool", template, depends=ROW | COLUMN, cost=1)
        if op.code == "cast" and op.type == "f32" and smooth and forms[0].endswith("distance)"):
            return Expression("f32", forms[0].replace("dist", "real_dist"), depends=ROW | COLUMN)
        return None

    def lower(self, op: Op, operands: list[Expression], smooth: bool) -> Expression:
        if op.code == "load":
            return self.load(op, operands)
        if not operands:
            return self.leaf(op)
        if op.code == "detach":
            return operands[0]
        if on_diagonals := self.by_distance(op, operands, smooth):
            return on_diagonals
        if op.code == "cast":
            return _cast(operands[0], op.type)
        if op.code == "where":
            bounds = ranges.union(operands[1].range, operands[2].range)
            type_name = _storage(bounds) if op.type in INTEGERS else op.type
            return _make(type_name, "{0} ? {1} : {2}", operands, 1, bounds)
        if op.code in COMPARISONS or op.type == "bool":
            template = "!{0}" if op.code == "not" else f"{{0}} {_INFIX[op.code]} {{1}}"
            return _make("bool", template, operands, 1)
        if op.type in INTEGERS:
            return _integer_arithmetic(op, operands)
        return _float_arithmetic(op, operands, smooth)

    def lower_all(
        self, ops: Sequence[Op], results: Sequence[int], smooth: set[int]
    ) -> dict[int, Expression]:
        values: dict[int, Expression] = {}
        for position in needed_for(ops, results):
            operands = [values[operand] for operand in ops[position].operands]
            values[position] = self.shared(self.lower(ops[position], operands, position in smooth))
        return values


def lower_derivative(
    derivative: Derivative, indices: Indices, kv_stationary: bool, gradient_tables: dict[int, int]
) -> list[Expression]:
    """Returns the new score and its partial; then each gather's partial and gradient offset.

    `gradient_tables` has the slot of the gradient for each learned table's slot.
    """
    lowering, ops = _Lowering(indices, frozenset(), kv_stationary), derivative.ops
    # The score has to come out as it did in the forward pass.
    smooth = _smooth_ops(derivative.original) | set(range(len(derivative.original.ops), len(ops)))
    values = lowering.lower_all(ops, derivative.results, smooth)
    results = [values[derivative.original.result], values[derivative.partial]]
    for load, partial in derivative.gathers:
        table = f"args.table{gradient_tables[ops[load].slot]}"
        terms = lowering.offset_terms(table, [values[index] for index in ops[load].operands])
        results += [values[partial], *(lowering.summed(terms) or [Expression("i32", "0")])]
    return results


def lower(
    program: Program, indices: Indices, streamable: frozenset[int], kv_stationary: bool
) -> Expression:
    """Returns the new score. A mask gives the old score or minus infinity.

    `streamable` holds the slots of the captured tensors whose layout suits streaming.
    """
    lowering = _Lowering(indices, streamable, kv_stationary)
    values = lowering.lower_all(program.ops, [program.result], _smooth_ops(program))
    result = values[program.result]
    if result.type != "bool":
        return result
    logit = Expression("f32", "logit", depends=SCORE)
    return _make("f32", "{0} ? {1} : -infinity()", [result, logit], 1)
