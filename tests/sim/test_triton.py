"""Calibration on PTX that we did not write: Triton's kernels must give eager's results."""

import struct

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.attention.accuracy import assert_accurate, causal
from tests.sim import machine
from tests.sim.driver import COMPLETIONS

TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int8: "i8",
    torch.int32: "i32",
}


@triton.jit
def matmul(a, b, out, depth, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros((TILE, TILE), out.dtype.element_ty)
    for first in range(0, depth, 64):
        k = first + tl.arange(0, 64)
        left = tl.load(a + rows[:, None] * K + k[None, :], k[None, :] < K, 0)
        right = tl.load(b + columns[None, :] * K + k[:, None], k[:, None] < K, 0)
        sums = tl.dot(left, right, sums, out_dtype=sums.dtype)
    tl.store(out + rows[:, None] * N + columns[None, :], sums)


@triton.jit
def matmul_tma(a, b, out, depth, STEP: tl.constexpr, TILE: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    sums = tl.zeros((TILE, TILE), out.dtype)
    for first in range(0, depth, STEP):
        sums = tl.dot(a.load([row, first]), b.load([column, first]).T, sums, out_dtype=sums.dtype)
    out.store([row, column], sums)


@triton.jit
def read_rows(source, first, DIM: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        return source.load([first, 0])
    else:
        return tl.load(source + (first + tl.arange(0, 64))[:, None] * DIM + tl.arange(0, DIM))


@triton.jit
def attention(q, k, v, out, DIM: tl.constexpr, TMA: tl.constexpr):
    first_row = tl.program_id(0) * 64
    rows = first_row + tl.arange(0, 64)
    queries = read_rows(q, first_row, DIM, TMA)
    largest, total = tl.full((64,), -float("inf"), tl.float32), tl.zeros((64,), tl.float32)
    sums = tl.zeros((64, DIM), tl.float32)
    for first in range(0, first_row + 64, 64):
        scores = tl.dot(queries, read_rows(k, first, DIM, TMA).T) * DIM**-0.5
        scores = tl.where(rows[:, None] >= first + tl.arange(0, 64), scores, -float("inf"))
        larger = tl.maximum(largest, tl.max(scores, 1))
        weights, factors = tl.exp(scores - larger[:, None]), tl.exp(largest - larger)
        values = read_rows(v, first, DIM, TMA)
        sums = tl.dot(weights.to(values.dtype), values, sums * factors[:, None])
        largest, total = larger, total * factors + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * DIM + tl.arange(0, DIM), sums / total[:, None])


def _type(argument):
    if isinstance(argument, tuple):
        return f"tensordesc<{TYPES[argument[0].dtype]}{list(argument[1])}>"
    return "i32" if isinstance(argument, int) else f"*{TYPES[argument.dtype]}"


def _descriptor(tensor, layout):
    """A tensor map, then the shape and strides."""
    size = tensor.element_size()
    shape = tensor.shape[::-1], [tensor.stride(0) * size], layout["block_size"][::-1]
    encoded = machine.tensor_map(
        tensor.data_ptr(), size, *shape, [0, 32, 64, 128][layout["swizzle"]]
    )
    sizes = [struct.pack("i", n) for n in tensor.shape]
    return [encoded, *sizes, *(struct.pack("q", n) for n in tensor.stride())]


def results(function, capability, grid, arguments, out, **constants):
    """Runs it under each kind of completion. (tensor, block) stands for a tensor descriptor."""
    signature = dict(zip(function.arg_names, map(_type, arguments), strict=False))
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, t in enumerate(signature.values()) if "*" in t
    }
    source = ASTSource(
        function, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_stages": 3})
    layouts, parameters, regions = iter(kernel.metadata.tensordesc_meta or ()), [], []
    for argument in arguments:
        if isinstance(argument, int):
            parameters.append(struct.pack("i", argument))
            continue
        tensor = argument[0] if isinstance(argument, tuple) else argument
        regions.append(machine.region(tensor, writable=tensor is out))
        address = [struct.pack("Q", tensor.data_ptr())]
        parameters += address if tensor is argument else _descriptor(tensor, next(layouts))
    parameters += [bytes(8)] * 2  # no scratch memory
    for seed, completion in enumerate(COMPLETIONS):
        out.untyped_storage().fill_(0xFF)
        sizes = grid, 32 * kernel.metadata.num_warps, kernel.metadata.shared
        schedule = machine.Schedule(seed, completion, starved=(seed,))
        machine.run(kernel.asm["ptx"], kernel.name, *sizes, parameters, regions, schedule)
        yield kernel.asm["ptx"]


def whole_number_product(dtype, rows, columns, depth):
    a, b = (torch.randint(-8, 9, (n, depth)) for n in (rows, columns))
    expected = (a @ b.T).to(torch.float32 if dtype.is_floating_point else torch.int32)
    return a.to(dtype), b.to(dtype), torch.empty_like(expected), expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8], ids=str)
def test_matmul_on_sm80(dtype):
    a, b, out, expected = whole_number_product(dtype, 128, 192, 400)
    for ptx in results(matmul, 80, (2, 3), [a, b, out, 400], out, N=192, K=400, TILE=64):
        assert torch.equal(out, expected)
        assert all(name in ptx for name in ("mma.sync", "cp.async.cg", "ldmatrix"))


@pytest.mark.parametrize("step", [32, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8], ids=str)
def test_matmul_with_tma_on_sm90(dtype, step):
    a, b, out, expected = whole_number_product(dtype, 100, 152, 400)
    arguments = [(a, (64, step)), (b, (64, step)), (out, (64, 64)), 400]
    for ptx in results(matmul_tma, 90, (2, 3), arguments, out, STEP=step, TILE=64):
        assert torch.equal(out, expected)
        assert all(name in ptx for name in ("wgmma", "cp.async.bulk.tensor", "mbarrier"))


@pytest.mark.parametrize("dim", [32, 128])
@pytest.mark.parametrize("capability", [80, 90])
def test_attention(capability, dim, dtype):
    q, k, v, out = torch.randn(4, 1, 1, 320, dim).to(dtype).unbind()
    tma = capability == 90
    inputs = [(t[0, 0], (64, dim)) if tma else t for t in (q, k, v)]
    for ptx in results(attention, capability, (5,), [*inputs, out], out, DIM=dim, TMA=tma):
        assert_accurate(out, q, k, v, mask_mod=causal)
        assert ("wgmma" in ptx and "cp.async.bulk.tensor" in ptx) == tma
