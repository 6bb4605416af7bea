"""Calibration on PTX that we did not write: Triton's kernels must give eager's results."""

import pytest
import torch
import triton
import triton.language as tl

from tests.attention.accuracy import assert_accurate, causal
from tests.sim.triton_runner import results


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
