"""Gluon kernels for a pair of CTAs, and their checks, for test_triton_blackwell.py."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma

from tests.quant import plain as mx_plain
from tests.sim.triton_runner import results

STEPS = 3


@gluon.jit
def staged(source):
    return gl.allocate_shared_memory(source.dtype, source.block_type.shape, source.layout)


@gluon.jit
def barriers():
    loaded, multiplied = mbarrier.allocate_mbarrier(two_ctas=True), mbarrier.allocate_mbarrier()
    mbarrier.init(loaded, 1)
    mbarrier.init(multiplied, 1)
    return loaded, multiplied


@gluon.jit
def accumulator(N: gl.constexpr):
    layout: gl.constexpr = blackwell.TensorMemoryLayout(
        (128, N), 1, cga_layout=((1, 0),), two_ctas=True
    )
    return blackwell.allocate_tensor_memory(gl.float32, [256, N], layout)


@gluon.jit
def store(out, acc, N: gl.constexpr):
    sums = acc.load()
    rows = gl.arange(0, 256, gl.SliceLayout(1, sums.type.layout))
    columns = gl.arange(0, N, gl.SliceLayout(0, sums.type.layout))
    gl.store(out + rows[:, None] * N + columns[None, :], sums)


@gluon.jit
def load_step(source, step, loaded, stage, MN_MAJOR: gl.constexpr):
    """Returns the stage with K as its second dimension."""
    if MN_MAJOR:
        tma.async_load(source, [step * stage.shape[0], 0], loaded, stage)
        return stage.permute((1, 0))
    else:
        tma.async_load(source, [0, step * stage.shape[1]], loaded, stage)
        return stage


@gluon.jit
def matmul(a, b, out, steps, N: gl.constexpr, M_MAJOR: gl.constexpr, N_MAJOR: gl.constexpr):
    a_stage, b_stage, acc = staged(a), staged(b), accumulator(N)
    loaded, multiplied = barriers()
    for step in range(steps):
        mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta)
        left = load_step(a, step, loaded, a_stage, M_MAJOR)
        right = load_step(b, step, loaded, b_stage, N_MAJOR).permute((1, 0))
        mbarrier.wait(loaded, step % 2)
        blackwell.tcgen05_mma(left, right, acc, use_acc=step > 0, mbarriers=[multiplied])
        mbarrier.wait(multiplied, step % 2)
    store(out, acc, N)


@gluon.jit
def copied_scales(tiles, CGA: gl.constexpr):
    BLOCKS: gl.constexpr = 4 * tiles.shape[2]
    layout: gl.constexpr = blackwell.TensorMemoryScalesLayout(cga_layout=CGA)
    cells = blackwell.allocate_tensor_memory(tiles.dtype, [256, BLOCKS], layout)
    plain = tiles.reshape((2, BLOCKS // 4, 32, 4, 4)).permute((0, 3, 2, 1, 4))
    blackwell.tcgen05_copy(plain.reshape((256, BLOCKS)), cells)
    return cells


@gluon.jit
def scaled_matmul(a, b, a_scales, b_scales, out, steps, TYPE: gl.constexpr):
    a_stage, b_stage, acc = staged(a), staged(b), accumulator(256)
    a_tiles, b_tiles = staged(a_scales), staged(b_scales)
    loaded, multiplied = barriers()
    SCALE_BYTES: gl.constexpr = a_scales.nbytes_per_cta + b_scales.nbytes_per_cta
    for step in range(steps):
        mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta + SCALE_BYTES)
        left = load_step(a, step, loaded, a_stage, False)
        right = load_step(b, step, loaded, b_stage, False).permute((1, 0))
        tma.async_load(a_scales, [0, 0, step * a_tiles.shape[2], 0, 0], loaded, a_tiles)
        tma.async_load(b_scales, [0, 0, step * b_tiles.shape[2], 0, 0], loaded, b_tiles)
        mbarrier.wait(loaded, step % 2)
        of_a, of_b = copied_scales(a_tiles, ((1, 0),)), copied_scales(b_tiles, ((0, 0),))
        blackwell.tcgen05_mma_scaled(
            left, right, acc, of_a, of_b, TYPE, TYPE, use_acc=step > 0, mbarriers=[multiplied]
        )
        mbarrier.wait(multiplied, step % 2)
    store(out, acc, 256)


def _halved(rows, is_mn_major=False):
    """Describes a matrix of which each CTA loads half of the rows, 128 bytes of K a step."""
    bits, block = 8 * rows.element_size(), (len(rows), 128 // rows.element_size())
    if is_mn_major:
        return (
            rows.T.contiguous(),
            block[::-1],
            gl.NVMMASharedLayout(128, bits, cga_layout=[[0, 1]]),
        )
    return rows, block, gl.NVMMASharedLayout(128, bits, cga_layout=[[1, 0]])


def check_matmul(n, is_m_major, is_n_major):
    a, b = (torch.randint(-4, 5, (rows, 64 * STEPS)).bfloat16() for rows in (256, n))
    out = torch.empty(256, n)
    arguments = [_halved(a, is_m_major), _halved(b, is_n_major), out, STEPS]
    layouts = {"M_MAJOR": is_m_major, "N_MAJOR": is_n_major}
    for ptx in results(matmul, 100, (1,), arguments, out, ctas=2, N=n, **layouts):
        assert torch.equal(out, a.float() @ b.float().T) and "mma.cta_group::2" in ptx


def _scaled_operand(kind, is_halved):
    """Returns the descriptors of its data and of its scales, and its values."""
    if kind == "mxf8f6f4":
        values = torch.randint(-4, 5, (256, 128 * STEPS)).float()
        data = values.to(torch.float8_e4m3fn)
    else:
        codes = torch.randint(16, (256, 256 * STEPS), dtype=torch.uint8)
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values, data = (
            torch.cat([magnitudes, -magnitudes])[codes.long()],
            codes[:, ::2] | codes[:, 1::2] << 4,
        )
    block = 16 if kind == "mxf4nvf4" else 32
    choices = torch.randint(3, (256, values.shape[1] // block))
    if kind == "mxf4nvf4":
        factors = 1 + choices / 2
        scales = factors.to(torch.float8_e4m3fn)
    else:
        factors, scales = 2.0**choices, (127 + choices).to(torch.uint8)
    tiles = (
        mx_plain.swizzle(scales.view(torch.uint8), None).view(scales.dtype).view(1, 2, -1, 2, 256)
    )
    layout = gl.NVMMASharedLayout(0, 8, rank=5, cga_layout=[[0, int(is_halved), 0, 0, 0]])
    step = 1, 2, tiles.shape[2] // STEPS, 2, 256
    return _halved(data), (tiles, step, layout), values * factors.repeat_interleave(block, 1)


def check_scaled_matmul(kind):
    """Each CTA has the scales of its own rows of A, and of all of B."""
    a, a_scales, left = _scaled_operand(kind, is_halved=True)
    b, b_scales, right = _scaled_operand(kind, is_halved=False)
    out, element = torch.empty(256, 256), "e4m3" if kind == "mxf8f6f4" else "e2m1"
    arguments = [a, b, a_scales, b_scales, out, STEPS]
    for ptx in results(scaled_matmul, 100, (1,), arguments, out, ctas=2, TYPE=element):
        assert torch.equal(out, left @ right.T)
        assert f"cta_group::2.kind::{kind}." in ptx and "cp.cta_group::2" in ptx
