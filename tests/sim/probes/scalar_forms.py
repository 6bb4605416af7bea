"""One kernel that applies many forms of the scalar instructions to awkward values."""

import itertools
import math
import re

import torch

from tests.sim import probes
from torchext.runtime.compiler import KernelSource
from torchext.runtime.params import Pointer

CASES = 4096


def _expand(pattern):
    """`a.{b,c}` gives `a.b` and `a.c`."""
    parts = [part.split(",") for part in re.split("[{}]", pattern)]
    return ["".join(choice) for choice in itertools.product(*parts)]


# The operands' types, result first, with T for the opcode's last type and S for the one before.
_PATTERNS = {
    "T T": "{neg,abs}.{s16,s32,s64,f32,f64,f16x2,bf16x2} not.b{16,32,64} brev.b{32,64} "
    "{rcp,sqrt}.{rn,rz}.{f32,f64} {rcp,sqrt,rsqrt,ex2,lg2}.approx{,.ftz}.f32 tanh.approx.f32",
    "u32 T": "{popc,clz}.b{32,64} bfind{,.shiftamt}.{u32,s32,u64,s64}",
    "T T T": "{add,sub,min,max,mul.lo,mul.hi,div,rem}.{s,u}{16,32,64} {and,or,xor}.b{16,32,64} "
    "{add,sub,mul,div}.{rn,rz,rm,rp}.{f32,f64} {add,mul}.rn{.ftz,.sat}.f32 copysign.{f32,f64} "
    "{add,sub,mul}.rn.{f16,f16x2,bf16,bf16x2} {min,max}.{f32,f64,f16x2,bf16x2,NaN.f32} "
    "max.NaN.{f16x2,bf16x2} {min,max}.relu.s32",
    "T T T T": "mad.{lo,hi}.{s,u}{32,64} fma.{rn,rz,rm,rp}.{f32,f64} prmt.b32 "
    "fma.rn.{ftz.f32,sat.f32,f16x2,bf16x2} shf.{l,r}.{wrap,clamp}.b32",
    "b64 T T": "mul.wide.{s,u}32",
    "b32 T T": "mul.wide.{s,u}16",
    "b64 T T b64": "mad.wide.{s,u}32",
    "T T u32": "shl.b{16,32,64} shr.{s,u}{16,32,64}",
    "T T field field": "bfe.{s,u}{32,64}",
    "T T T field field": "bfi.b{32,64}",
    "pred T T": "setp.{eq,ne,lt,le,gt,ge}.{s16,u32,s64,f32,f64} "
    "setp.{equ,neu,ltu,leu,gtu,geu,num,nan,lt.ftz}.f32",
    "S T": "cvt.{s,u}{16,32,64}.{s,u}{8,16,32,64} cvt.{rn,rz}.{f32,f64}.{s,u}{16,32,64} "
    "cvt.{rni,rzi,rmi,rpi}.{s16,s32,u32,s64,u64}.{f32,f64} cvt.{rni,rzi,rmi,rpi,sat}.f32.f32 "
    "cvt.{rn,rz}.{f16,bf16}.f32 cvt.{rn,rm}.f32.f64 cvt.{f64.f32,f32.f16,f32.bf16,rzi.f64.f64} "
    "cvt.rn.f16x2.{e4m3x2,e5m2x2}",
    "S T T": "cvt.rn.{f16x2,bf16x2,satfinite.e4m3x2,satfinite.e5m2x2}.f32",
}
_FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}


def _forms():
    for operands, patterns in _PATTERNS.items():
        for opcode in itertools.chain(*map(_expand, patterns.split())):
            names = dict(zip("ST", opcode.split(".")[-2:], strict=True))
            yield opcode, [names.get(operand, operand) for operand in operands.split()]


FORMS = list(_forms())


def _bits(type_name):
    if type_name in ("pred", "field"):
        return 32
    element = 8 if type_name[0] == "e" else int(re.search(r"\d+", type_name)[0])
    return max(16, element * (2 if type_name.endswith("x2") else 1))


def _statement(index, opcode, types):
    letters = [{16: "h", 32: "r", 64: "l"}[_bits(name)] for name in types]
    sources = ", ".join(f"%{i}" for i in range(1, len(types)))
    text = f"{opcode} %0, {sources};"
    if types[0] == "pred":
        text = f"{{ .reg .pred p; {opcode} p, {sources}; selp.u32 %0, 1, 0, p; }}"
    inputs = ", ".join(
        f'"{letter}"(u{_bits(name)}(in[{(4 * index + i) * CASES}]))'
        for i, (letter, name) in enumerate(zip(letters[1:], types[1:], strict=True))
    )
    assembly = f'asm("{text}" : "={letters[0]}"(x) : {inputs});'
    return f"{{ u{_bits(types[0])} x; {assembly} out[{index * CASES}] = x; }}"


def _values(type_name):
    if type_name == "field":
        return torch.randint(70, (CASES,))
    special = torch.rand(CASES * 2) < 0.3
    if dtype := _FLOATS.get(type_name.removesuffix("x2")):
        info = torch.finfo(dtype)
        edges = [0, 0.5, 1, 1.5, 2.5, 448, 480, 2**31, 2**63, math.inf, math.nan]
        edges = torch.tensor([*edges, info.max, info.tiny, info.tiny / 4], dtype=torch.float64)
        spread = torch.randn(CASES * 2).double().mul(6).exp()
        values = torch.where(special, edges[torch.randint(len(edges), special.shape)], spread)
        values = (values * (torch.randint(2, special.shape) * 2 - 1)).to(dtype)
        return values.view(torch.int64 if dtype.itemsize == 8 else torch.int32)[:CASES].long()
    anything = torch.randint(-(2**63), 2**63 - 1, (CASES,)) >> torch.randint(64, (CASES,))
    edges = 2 ** torch.randint(64, (CASES,)) - torch.randint(3, (CASES,))
    return torch.where(special[:CASES], edges, anything)


def random_inputs():
    inputs = torch.zeros(len(FORMS), 4, CASES, dtype=torch.int64)
    for row, (_, types) in zip(inputs, FORMS, strict=True):
        row[: len(types) - 1] = torch.stack([_values(name) for name in types[1:]])
    return inputs


def run(inputs):
    code = f"""
        #include "common/ptx.cuh"
        using namespace ext;
        struct Params {{ const u64* in; u64* out; }};
        extern "C" __global__ void forms(Params p) {{
          const u64* in = p.in + blockIdx.x * 128 + threadIdx.x;
          u64* out = p.out + blockIdx.x * 128 + threadIdx.x;
          {chr(10).join(_statement(i, *form) for i, form in enumerate(FORMS))}
        }}"""
    source, parameter = KernelSource("forms", code, "sm_90a"), [Pointer(0), Pointer(1)]
    return probes.launch(source, parameter, inputs, (len(FORMS), CASES), CASES // 128)


def differences(opcode, types, ours, theirs):
    """Where the results differ by more than a NaN's bits, or an approximation's error."""
    dtype = _FLOATS.get(types[0].removesuffix("x2"))
    if dtype is None:
        return ours != theirs
    a, b = (x.view(dtype).view(CASES, -1).double() for x in (ours, theirs))
    same = (a.isnan() & b.isnan()) | ((a == b) & (a.signbit() == b.signbit()))
    if "approx" in opcode:
        same |= a.isclose(
            b, 2**-10 if "tanh" in opcode else 2**-21, 2**-22 * ("lg2" in opcode) + 2**-148
        )
    return ~same.all(1)
