"""Parses the PTX of one kernel into statements whose operands are register numbers.

Constants and the addresses of variables become registers too. Calls are inlined.
"""

import ctypes
import re
from dataclasses import dataclass, field
from typing import NamedTuple

FIRST_SHARED_ADDRESS = 1024
_SINK, _NO_GUARD = 0, -1

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.S)
_ITEM = re.compile(
    r"""\s*(?:
      (?P<brace>[{}])
    | (?P<label>[\w$]+)\s*:(?!:)
    | (?P<note>\.(?:loc|file|version|target|address_size)\b[^\n]*)
    | (?P<section>\.section[^{]*\{[^}]*\})
    | (?P<function>(?:\.\w+\s+)?\.(?:entry|func)\b[^{;]*)(?=[{;])
    | (?P<statement>[^;]*);
    )""",
    re.X,
)
_VARIABLE = re.compile(r"\.[busf](\d+)\s[^=]*?([\w$%]+)\s*(?:\[(\d*)\])?\s*(?:=(.*))?$", re.S)
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_NUMBER = re.compile(r"-?\d")


class UnknownPtx(Exception):
    pass


class Variable(NamedTuple):
    space: str
    address: int


@dataclass
class Kernel:
    statements: list = field(default_factory=list)  # (line, opcode, guard, negated, operands)
    registers: int = 1
    constants: dict = field(default_factory=dict)  # by register
    shared_addresses: dict = field(default_factory=dict)  # of variables, by register
    special_registers: dict = field(default_factory=dict)
    parameters: list = field(default_factory=list)  # (offset, size)
    sizes: dict = field(default_factory=lambda: {"param": 0, "local": 0})
    shared_end: int = FIRST_SHARED_ADDRESS  # of the static variables
    cluster_size: int = 1
    most_threads: int = 1024
    tables: list = field(default_factory=list)  # the module's global variables, as ctypes arrays


def _items(text):
    """(line, kind, text) for each label, brace, directive and statement."""
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text).rstrip()
    line = 1
    position = counted = 0
    while position < len(text):
        match = _ITEM.match(text, position)
        if not match:
            raise UnknownPtx(f"cannot parse what follows <line {line}>")
        start = match.start(match.lastgroup)
        line += text.count("\n", counted, start)
        position, counted = match.end(), start
        yield line, match.lastgroup, match[match.lastgroup].strip()


def _number(text):
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0)


def _declaration(text):
    """A variable's name, alignment, size, element size and initial values."""
    bits, name, count, values = _VARIABLE.search(text).groups()
    element = int(bits) // 8
    alignment = re.findall(r"\.align (\d+)", text.partition(".ptr")[0]) or [element]
    size = element * (1 if count is None else int(count or 0))
    return name, int(alignment[0]), size, element, re.findall(r"[-\w]+", values or "")


def _round_up(value, alignment):
    return value + -value % alignment


class _Scope:
    def __init__(self, outer=None):
        self.outer, self.names, self.ranges, self.labels = outer, {}, set(), {}

    def chain(self):
        scope = self
        while scope:
            yield scope
            scope = scope.outer


class _Parser:
    def __init__(self):
        self.kernel, self.module = Kernel(), _Scope()
        self.constants, self.functions, self.jumps = {}, {}, []
        self.dynamic_shared = []

    def new_register(self):
        self.kernel.registers += 1
        return self.kernel.registers - 1

    def constant(self, value):
        if value not in self.constants:
            self.constants[value] = self.new_register()
        return self.constants[value]

    def allocate(self, scope, space, text):
        name, alignment, size, element, values = _declaration(text)
        kernel = self.kernel
        if space in ("global", "const"):
            data = b"".join((_number(v) % 256**element).to_bytes(element, "little") for v in values)
            kernel.tables.append(ctypes.create_string_buffer(data, max(size, 17)))
            address = ctypes.addressof(kernel.tables[-1])
        elif space == "shared" and text.startswith(".extern"):
            self.dynamic_shared.append((name, alignment))
            scope.names[name] = self.new_register()  # set when the static ones are all known
            return
        elif space == "shared":
            address = _round_up(kernel.shared_end, alignment)
            kernel.shared_end = address + size
            scope.names[name] = self.new_register()
            kernel.shared_addresses[scope.names[name]] = address
            return
        else:
            address = _round_up(kernel.sizes[space], alignment)
            kernel.sizes[space] = address + size
            if space == "param":
                kernel.parameters.append((address, size))
        scope.names[name] = Variable(space, address)

    def declare(self, scope, text):
        space = next(w for w in re.findall(r"\.(\w+)", text) if w not in ("extern", "visible"))
        if space == "reg":
            for name in re.sub(r"^(\.\w+\s*)+", "", text).replace(" ", "").split(","):
                if name.endswith(">"):
                    scope.ranges.add(name.partition("<")[0])
                else:
                    scope.names[name] = self.new_register()
        elif space in ("global", "const", "shared", "local", "param"):
            self.allocate(scope, "local" if space == "param" else space, text)  # a call's argument
        elif space != "pragma":
            raise UnknownPtx(f"the directive {text} is not modelled")

    def find(self, scope, name):
        """A register's number, a Variable, or None."""
        for outer in scope.chain():
            if name in outer.names:
                return outer.names[name]
            if name.rstrip("0123456789") in outer.ranges:
                return outer.names.setdefault(name, self.new_register())
        if name.startswith("%"):
            register = self.module.names[name] = self.new_register()
            self.kernel.special_registers[register] = name
            return register
        return _SINK if name == "_" else None

    def register(self, scope, text):
        text = text.strip()
        if _NUMBER.match(text):
            return self.constant(_number(text))
        found = self.find(scope, text)
        if found is None:
            raise UnknownPtx(f"{text} is not declared")
        return self.constant(found.address) if isinstance(found, Variable) else found

    def operand(self, scope, text):
        if text[0] == "[":
            base, *coordinates = re.sub(r"[\[\]{}\s]", "", text).split(",")
            base, _, offset = base.partition("+")
            registers = [self.register(scope, name) for name in (base, *coordinates)]
            return "a", registers, _number(offset or "0")
        if text[0] == "{" or "|" in text:
            registers = [self.register(scope, name) for name in re.split("[,|]", text.strip("{}"))]
            return "v" if text[0] == "{" else "p", registers, 0
        if text[0] == "!":
            return "n", [self.register(scope, text[1:])], 0
        if _NUMBER.match(text):
            return "c", [self.register(scope, text)], ctypes.c_int64(_number(text)).value
        return "r", [self.register(scope, text)], 0

    def instruction(self, scope, line, text, return_label):
        negated, guard, opcode, rest = _INSTRUCTION.match(text).groups()
        texts = [operand.strip() for operand in _OPERAND.findall(rest)]
        if opcode.startswith("call") and not guard:
            return self.inline(scope, texts)
        if opcode == "ret" and return_label:
            opcode, texts = "bra", [return_label]
        label = texts.pop() if opcode.startswith(("bra", "brx")) else None
        operands = [self.operand(scope, operand) for operand in texts]
        if label:
            self.jumps.append((scope, label, operands))
        if opcode.startswith(("ld.param", "st.param")):
            base = self.find(scope, re.search(r"\[\s*([\w$%]+)", rest)[1])
            if isinstance(base, Variable):
                opcode = opcode.replace("param::func", "param").replace("param", base.space)
        guard = self.register(scope, guard) if guard else _NO_GUARD
        self.kernel.statements.append((line, opcode, guard, bool(negated), operands))

    def inline(self, scope, texts):
        (name,) = (text for text in texts if text[0] != "(")
        if name not in self.functions:
            raise UnknownPtx(f"the function {name} has no body")
        header, body = self.functions[name]
        actual = [
            argument for text in texts if text != name for argument in re.findall(r"\w+", text)
        ]
        inner = _Scope(self.module)
        for formal, argument in zip(re.findall(r"\.param[^,)]*", header), actual, strict=True):
            inner.names[_declaration(formal.strip())[0]] = self.find(scope, argument)
        self.body(inner, body, "the end")
        inner.labels["the end"] = len(self.kernel.statements)

    def body(self, scope, items, return_label=None):
        label = None
        for line, kind, text in items:
            try:
                if kind == "brace":
                    scope = _Scope(scope) if text == "{" else scope.outer
                elif kind == "label":
                    label, scope.labels[text] = text, len(self.kernel.statements)
                elif text.startswith(".branchtargets"):
                    scope.labels[label] = re.findall(r"[\w$]+", text)[1:]
                elif kind == "statement" and text.startswith("."):
                    self.declare(scope, text)
                elif kind == "statement" and text:
                    self.instruction(scope, line, text, return_label)
            except (UnknownPtx, ValueError) as error:
                raise UnknownPtx(f"<line {line}>: {error}") from None

    def targets(self, scope, label):
        found = next(outer.labels[label] for outer in scope.chain() if label in outer.labels)
        if isinstance(found, int):
            return [("l", [], found)]
        return [target for name in found for target in self.targets(scope, name)]

    def entry(self, header, body):
        kernel, scope = self.kernel, _Scope(self.module)
        for parameter in re.findall(r"\.param[^,)]*", header):
            self.allocate(scope, "param", parameter.strip())
        for threads in re.findall(r"\.(?:maxntid|reqntid) (\d+)", header):
            kernel.most_threads = int(threads)
        for blocks in re.findall(r"\.reqnctapercluster (\d+)", header):
            kernel.cluster_size = int(blocks)
        self.body(scope, body)
        for scope, label, operands in self.jumps:
            operands += self.targets(scope, label)
        kernel.constants = {register: value % 2**64 for value, register in self.constants.items()}
        for _, alignment in self.dynamic_shared:
            kernel.shared_end = _round_up(kernel.shared_end, alignment)
        for name, _ in self.dynamic_shared:
            kernel.shared_addresses[self.module.names[name]] = kernel.shared_end
        return kernel


def _take_block(items):
    depth, taken = 0, []
    for item in items:
        taken.append(item)
        depth += {"{": 1, "}": -1}.get(item[2], 0)
        if not depth:
            return taken


def parse(text, entry):
    parser, items = _Parser(), _items(text)
    for _, kind, item in items:
        if kind == "function" and len(body := _take_block(items)) > 1:
            name = re.search(r"\.(?:entry|func)\s*(?:\([^)]*\))?\s*([\w$]+)", item)[1]
            parser.functions[name] = item, body
        elif kind == "statement" and item:
            parser.declare(parser.module, item)
    return parser.entry(*parser.functions[entry])


def source_lines(text):
    """For each statement in order: its PTX line, its text, and where `.loc` says it came from.

    That is a tuple of (path, line), from the innermost inlined function outwards.
    """
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', text))
    chains, chain, found = {}, (), []
    for line, kind, item in _items(text):
        if kind == "note" and item.startswith(".loc"):
            here, caller, *_ = *re.findall(r"(?:loc|inlined_at)\s+(\d+) (\d+) (\d+)", item), None
            chains[here] = chain = ((files[here[0]], int(here[1])), *chains.get(caller, ()))
        elif kind == "statement":
            found.append((line, item, chain))
    return found
