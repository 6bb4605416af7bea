"""The program that carries a score_mod or a mask_mod through `ext::flex_attn`.

A program can arrive in an exported file, so parsing trusts nothing. docs/mods.md has the format.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

VERSION = 1
MAX_OPS = 4096
MAX_TEXT = 2**20  # characters, several times what the longest program needs
MAX_COSTLY_OPS = 512

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f32": torch.float32,
    "f64": torch.float64,
}
# 16-bit floats are widened when read, and never rounded again.
TYPE_OF_DTYPE = {dtype: name for name, dtype in DTYPES.items()} | {
    torch.float16: "f32",
    torch.bfloat16: "f32",
}

ANY = frozenset(DTYPES)
FLOATS = frozenset({"f32", "f64"})
NUMBERS = ANY - {"bool"}
INTEGERS = NUMBERS - FLOATS
BITS = ANY - FLOATS

INPUTS = {"score": "f32", "batch": "i64", "head": "i64", "q": "i64", "kv": "i64"}
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
ROUNDINGS = frozenset({"floor", "ceil", "trunc", "round"})
FUNCTIONS = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt"}
    | {"tanh", "sigmoid", "erf", "sin", "cos", "tan", "atan"}
)
NARROWINGS = {torch.bfloat16: "round_bf16", torch.float16: "round_f16"}
# On floats each is a hundred instructions, and the compile time grows faster than their number.
_COSTLY = frozenset({"sin", "cos", "tan", "pow", "floordiv", "mod", "fmod"})
# Operations whose operands and result have one type: the operand count, and the types allowed.
ARITHMETIC: dict[str, tuple[int, frozenset[str]]] = {
    **dict.fromkeys(FUNCTIONS | ROUNDINGS, (1, FLOATS)),
    **dict.fromkeys(("neg", "abs"), (1, NUMBERS)),
    **dict.fromkeys(("add", "sub", "mul", "pow", "min", "max"), (2, NUMBERS)),
    **dict.fromkeys(("floordiv", "mod", "fmod"), (2, NUMBERS)),
    **dict.fromkeys(("and", "or", "xor"), (2, BITS)),
    **dict.fromkeys(("shl", "shr", "truncdiv"), (2, INTEGERS)),
    **dict.fromkeys(("div", "clamp_min", "clamp_max"), (2, FLOATS)),
    **dict.fromkeys(NARROWINGS.values(), (1, frozenset({"f32"}))),
    "detach": (1, FLOATS),
    "not": (1, BITS),
}
# Operations whose first argument is a slot of the op's `ints`, `floats` or `captures`.
SLOTTED = {"int": frozenset({"i64"}), "float": FLOATS, "load": ANY}


@dataclass(frozen=True)
class Op:
    code: str
    type: str
    operands: tuple[int, ...] = ()  # positions of earlier ops
    slot: int = 0
    constant: bool | int | float = 0


def needed_for(ops: Sequence[Op], results: Sequence[int]) -> list[int]:
    """Returns the positions of the ops that the results depend on, in order."""
    needed = set(results)
    for position in range(max(results), -1, -1):
        if position in needed:
            needed.update(ops[position].operands)
    return sorted(needed)


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    result: int

    def live(self) -> list[int]:
        return needed_for(self.ops, [self.result])

    def reads(self, code: str) -> bool:
        return any(self.ops[position].code == code for position in self.live())


def serialize(rows: Sequence[Sequence[Any]], result: int) -> str:
    """Writes a program's text. A row is an op: the code, the type, then the arguments."""
    return json.dumps({"version": VERSION, "ops": rows, "result": result}, separators=(",", ":"))


def excess_cost(rows: Sequence[Sequence[Any]]) -> str | None:
    """Returns why these ops would take minutes to compile, or None."""
    count = sum(code in _COSTLY and type_name in FLOATS for code, type_name, *_ in rows)
    if count <= MAX_COSTLY_OPS:
        return None
    return f"{count} of {sorted(_COSTLY)} on floats are too many; the limit is {MAX_COSTLY_OPS}"


def text_of(program: Program) -> str:
    def arguments(op: Op) -> list[Any]:
        if op.code == "const":
            return [float(op.constant).hex() if op.type in FLOATS else op.constant]
        return [op.slot, *op.operands] if op.code in SLOTTED else [*op.operands]

    return serialize([(op.code, op.type, *arguments(op)) for op in program.ops], program.result)


def integer_range(type_name: str) -> tuple[int, int]:
    if type_name == "bool":
        return 0, 1
    info = torch.iinfo(DTYPES[type_name])
    return info.min, info.max


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _parse_constant(type_name: str, arguments: list[Any]) -> bool | int | float:
    _require(len(arguments) == 1, "a constant takes one value")
    (value,) = arguments
    if type_name in FLOATS:
        _require(type(value) is str, "a float constant is a hexadecimal string")
        return float.fromhex(value)
    low, high = integer_range(type_name)
    expected = bool if type_name == "bool" else int
    _require(type(value) is expected and low <= value <= high, f"the value is no {type_name}")
    return value


def _parse_op(row: Any, earlier: list[Op]) -> Op:
    _require(type(row) is list and len(row) >= 2, "expected [opcode, type, arguments...]")
    code, type_name, *arguments = row
    _require(type(code) is str, "the opcode is not a string")
    _require(type(type_name) is str and type_name in ANY, f"the type is not one of {list(DTYPES)}")
    if code == "const":
        return Op(code, type_name, constant=_parse_constant(type_name, arguments))
    _require(all(type(a) is int and a >= 0 for a in arguments), "arguments are whole numbers")
    slot = 0
    if code in SLOTTED:
        _require(bool(arguments), "the slot is missing")
        slot, *arguments = arguments
    _require(all(a < len(earlier) for a in arguments), "an operand is not an earlier op")
    types = [earlier[a].type for a in arguments]
    if code in INPUTS:
        fits = not types and type_name == INPUTS[code]
    elif code == "load":
        fits = all(t in INTEGERS for t in types)
    elif code in SLOTTED:
        fits = not types and type_name in SLOTTED[code]
    elif code == "cast":
        fits = len(types) == 1
    elif code == "where":
        fits = types == ["bool", type_name, type_name]
    elif code in COMPARISONS:
        fits = type_name == "bool" and len(types) == 2 and types[0] == types[1]
    else:
        _require(code in ARITHMETIC, "the opcode is unknown")
        count, allowed = ARITHMETIC[code]
        fits = type_name in allowed and types == [type_name] * count
    _require(fits, f"{code} cannot give {type_name} from operands of types {types}")
    return Op(code, type_name, tuple(arguments), slot)


def _parse(text: str, result_type: str) -> Program:
    _require(len(text) <= MAX_TEXT, f"it has {len(text)} characters, and the limit is {MAX_TEXT}")
    document = json.loads(text)
    _require(type(document) is dict and "version" in document, "it has no version")
    version = document["version"]
    _require(
        type(version) is int and version == VERSION,
        f"it has version {version!r:.40}, and this torchext reads version {VERSION}",
    )
    _require(set(document) == {"version", "ops", "result"}, "its keys are not version, ops, result")
    rows, result = document["ops"], document["result"]
    _require(type(rows) is list and len(rows) <= MAX_OPS, f"ops is no list of {MAX_OPS} or fewer")
    ops: list[Op] = []
    for row in rows:
        try:
            ops.append(_parse_op(row, ops))
        except (ValueError, OverflowError) as error:
            raise ValueError(f"op {len(ops)}, {str(row)[:80]}: {error}") from None
    if excess := excess_cost(rows):
        raise ValueError(excess)
    _require(type(result) is int and 0 <= result < len(ops), "the result is not one of the ops")
    _require(ops[result].type == result_type, f"it gives {ops[result].type}, not {result_type}")
    program = Program(tuple(ops), result)
    _require(result_type != "bool" or not program.reads("score"), "a mask cannot read the score")
    return program


@functools.lru_cache(maxsize=1024)
def parse(text: str, kind: str) -> Program | None:
    """Reads a "score" or a "mask" program. The empty string, which changes nothing, gives None."""
    if not text:
        return None
    try:
        return _parse(text, "bool" if kind == "mask" else "f32")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{kind}_program is malformed: {error}") from None
