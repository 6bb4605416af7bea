"""Calibrates the model of tcgen05 on Triton's PTX, and shows that this pins each of its rules."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from tests.attention.accuracy import assert_accurate
from tests.quant import plain as mx_plain
from tests.sim import build, triton_pairs
from tests.sim.test_triton import matmul_tma, whole_number_product
from tests.sim.triton_runner import results
from torchext.quant.formats import FORMATS

HAS_INTEGERS_AND_REDUCTIONS = hasattr(blackwell.tensor_memory_descriptor, "load_max")
NAMES = {"mxfp8": "e4m3", "mxfp8_e5m2": "e5m2", "mxfp4": "e2m1"}


@triton.jit
def attention(q, k, v, out, length, DIM: tl.constexpr):
    first_row = tl.program_id(0) * 128
    queries = q.load([first_row, 0])
    largest, total = tl.full((128,), -float("inf"), tl.float32), tl.zeros((128,), tl.float32)
    sums = tl.zeros((128, DIM), tl.float32)
    for first in range(0, length, 128):
        scores = tl.dot(queries, k.load([first, 0]).T)
        larger = tl.maximum(largest, tl.max(scores, 1) * DIM**-0.5)
        weights, factors = tl.exp(scores * DIM**-0.5 - larger[:, None]), tl.exp(largest - larger)
        values = v.load([first, 0])
        sums = tl.dot(weights.to(values.dtype), values, sums * factors[:, None])
        largest, total = larger, total * factors + tl.sum(weights, 1)
    rows = first_row + tl.arange(0, 128)
    tl.store(out + rows[:, None] * DIM + tl.arange(0, DIM), sums / total[:, None])


@triton.jit
def transposed_matmul(a, b, out, depth, N: tl.constexpr, STEP: tl.constexpr):
    sums = tl.zeros((128, N), tl.float32)
    for first in range(0, depth, STEP):
        sums = tl.dot(a.load([first, 0]).T, b.load([first, 0]), sums)
    tl.store(out + tl.arange(0, 128)[:, None] * N + tl.arange(0, N), sums)


@triton.jit
def plain_scales(tiles, step, ROWS: tl.constexpr):
    swizzled = tiles.load([0, 0, step, 0, 0]).reshape(ROWS // 128, 1, 32, 4, 4)
    return swizzled.trans(0, 3, 2, 1, 4).reshape(ROWS, 4)


@triton.jit
def scaled_matmul(
    a, b, a_scales, b_scales, out, steps, A: tl.constexpr, B: tl.constexpr, TMA: tl.constexpr
):
    A_WIDTH: tl.constexpr = 64 if A == "e2m1" else 128
    WIDTH: tl.constexpr = 64 if B == "e2m1" else 128
    sums, columns = tl.zeros((128, 256), tl.float32), tl.arange(0, 256)
    for step in range(steps):
        if TMA:
            right = b.load([0, step * WIDTH])
        else:
            right = tl.load(b + (columns[:, None] * steps + step) * WIDTH + tl.arange(0, WIDTH))
        of_a, of_b = plain_scales(a_scales, step, 128), plain_scales(b_scales, step, 256)
        sums = tl.dot_scaled(a.load([0, step * A_WIDTH]), of_a, A, right.T, of_b, B, sums)
    tl.store(out + tl.arange(0, 128)[:, None] * 256 + columns, sums)


@gluon.jit
def places(layout: gl.constexpr):
    rows = gl.arange(0, 128, gl.SliceLayout(1, layout))
    return rows[:, None] * 64 + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def through_tensor_memory(x, out, HOW: gl.constexpr, ABS: gl.constexpr, NAN: gl.constexpr):
    cells = blackwell.allocate_tensor_memory(
        gl.float32, [128, 64], blackwell.TensorMemoryLayout((128, 64), 1)
    )
    by_rows: gl.constexpr = cells.get_reg_layout()
    source: gl.constexpr = cells.get_reg_layout(instr_variant=HOW) if HOW == "16x128b" else by_rows
    cells.store(gl.load(x + places(source)))
    if HOW == "16x128b":
        gl.store(out + places(by_rows), cells.load(by_rows))
    elif HOW == "16x256b":
        layout: gl.constexpr = cells.get_reg_layout(instr_variant=HOW)
        gl.store(out + places(layout), cells.load(layout))
    else:
        if HOW == "max":
            _, reduced = cells.load_max(abs=ABS, propagate_nan=NAN)
        else:
            _, reduced = cells.load_min(abs=ABS, propagate_nan=NAN)
        gl.store(out + gl.arange(0, 128, reduced.type.layout), reduced)


def check_matmul(dtype, kind, step=128):
    """A step of under 128 bytes makes the swizzle as narrow."""
    a, b, out, expected = whole_number_product(dtype, 100, 152, 400)
    arguments = [(a, (128, step)), (b, (128, step)), (out, (128, 128)), 400]
    for ptx in results(matmul_tma, 100, (1, 2), arguments, out, STEP=step, TILE=128):
        assert torch.equal(out, expected) and f"kind::{kind}" in ptx


def check_transposed_matmul(n, step):
    """M and N are contiguous, as for dQ."""
    a, b = (torch.randint(-4, 5, (256, width)).bfloat16() for width in (128, n))
    out = torch.empty(128, n)
    arguments = [(a, (step, 128)), (b, (step, n)), out, 256]
    for ptx in results(transposed_matmul, 100, (1,), arguments, out, N=n, STEP=step):
        assert torch.equal(out, a.float().T @ b.float()) and "tcgen05.mma" in ptx


def check_attention(capability, dtype, dim):
    """P comes from tensor memory, and V is transposed."""
    q, k, v = torch.randn(3, 1, 1, 384, dim).to(dtype).unbind()
    out = torch.empty(q.shape, dtype=dtype if dtype.itemsize == 2 else torch.bfloat16)
    inputs = [(t[0, 0], (128, dim)) for t in (q, k, v)]
    for ptx in results(attention, capability, (3,), [*inputs, out, 384], out, DIM=dim):
        assert "tcgen05.mma" in ptx and ("tcgen05.ld.red" in ptx) == (capability == 103)
        if dtype.itemsize == 2:
            assert_accurate(out, q, k, v)
        else:  # rounding the weights to FP8 costs 0.025
            exact = torch.nn.functional.scaled_dot_product_attention(
                q.double(), k.double(), v.double()
            )
            assert (out - exact).norm() < 0.03 * exact.norm()


def check_scaled_matmul(a_format, b_format, tma):
    operands, tiles, exact = [], [], []
    for rows, format in ((128, FORMATS[a_format]), (256, FORMATS[b_format])):
        values = torch.randint(-4, 5, (rows, 512)) * 2.0 ** torch.randint(
            3, (rows, 16)
        ).repeat_interleave(32, 1)
        data, scale = mx_plain.quantize(values, format, "rceil")
        swizzled = mx_plain.swizzle(scale.view(torch.uint8), None).view(1, -1, 4, 2, 256)
        operands.append((data, (rows, 128 // format.per_byte)) if tma or rows == 128 else data)
        tiles.append((swizzled, (1, rows // 128, 1, 2, 256)))
        exact.append(mx_plain.exact_values(data, scale))
    out, constants = torch.empty(128, 256), {"A": NAMES[a_format], "B": NAMES[b_format], "TMA": tma}
    for ptx in results(scaled_matmul, 100, (1,), [*operands, *tiles, out, 4], out, **constants):
        assert torch.equal(out.double(), exact[0] @ exact[1].T)
        assert "block_scale" in ptx and "tcgen05.cp" in ptx


def check_fragments(shape):
    x, out = torch.randn(128, 64), torch.empty(128, 64)
    for ptx in results(
        through_tensor_memory, 100, (1,), [x, out], out, HOW=shape, ABS=False, NAN=None
    ):
        assert torch.equal(out, x) and shape in ptx and "32x32b" in ptx


def check_reduction(how, is_absolute, keeps_nan):
    x, out, sign = torch.randn(128, 64), torch.empty(128), 1 if how == "max" else -1
    x[0, 0], x[1, 5] = 9 * sign, torch.nan
    signed = sign * (x.abs() if is_absolute else x)
    expected = sign * (signed if keeps_nan else signed.nan_to_num(-99)).amax(1)
    nan = tl.PropagateNan.ALL if keeps_nan else tl.PropagateNan.NONE
    for ptx in results(
        through_tensor_memory, 103, (1,), [x, out], out, HOW=how, ABS=is_absolute, NAN=nan
    ):
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
        assert "tcgen05.ld.red" in ptx


BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
CHECKS = [
    (check_matmul, BF16, "f16"),
    (check_matmul, BF16, "f16", 32),
    (check_matmul, BF16, "f16", 16),
    (check_matmul, E4M3, "f8f6f4"),
    (check_transposed_matmul, 128, 128),
    (check_transposed_matmul, 256, 64),
    (check_scaled_matmul, "mxfp8", "mxfp4", True),
    (check_scaled_matmul, "mxfp4", "mxfp8", True),
    (check_scaled_matmul, "mxfp8_e5m2", "mxfp8", True),
    (check_attention, 100, torch.float16, 64),
    (check_attention, 100, BF16, 128),
    (check_attention, 100, E4M3, 128),
]
NEWER_CHECKS = [
    (triton_pairs.check_matmul, 16, False, False),
    (triton_pairs.check_matmul, 256, True, False),
    (triton_pairs.check_matmul, 128, True, True),
    (triton_pairs.check_scaled_matmul, "mxf8f6f4"),
    (triton_pairs.check_scaled_matmul, "mxf4"),
    (triton_pairs.check_scaled_matmul, "mxf4nvf4"),
    (check_fragments, "16x256b"),
    (check_fragments, "16x128b"),
    (check_scaled_matmul, "mxfp8", "mxfp4", False),  # Triton 3.6 leaves out its proxy fence
    (check_reduction, "max", False, False),
    (check_reduction, "min", True, True),
    (check_matmul, torch.int8, "i8"),
    (check_attention, 103, BF16, 128),
]
newer = pytest.mark.skipif(
    not HAS_INTEGERS_AND_REDUCTIONS, reason="this Triton lacks kind::i8, ld.red and CTA pairs"
)


@pytest.mark.parametrize(
    "check",
    [*CHECKS, *(pytest.param(check, marks=newer) for check in NEWER_CHECKS)],
    ids=lambda check: "-".join([check[0].__name__, *map(str, check[1:])]),
)
def test_tritons_kernels_give_eagers_results(check):
    functools.partial(*check)()


def _fails(check):
    try:
        functools.partial(*check)()
    except AssertionError:
        return True
    return False


@newer
def test_a_mistake_in_any_rule_is_caught():
    rules, checks, survivors = build.core().rules(), NEWER_CHECKS + CHECKS, []
    assert rules and not any(map(_fails, checks))
    for name, rule in rules.items():
        rule.is_broken = True
        try:
            catcher = next(filter(_fails, checks), None)
        finally:
            rule.is_broken = False
        if catcher:  # it is likely to catch the next rule too
            checks.insert(0, checks.pop(checks.index(catcher)))
        else:
            survivors.append(name)
    assert not survivors
