"""i8_dot and int_dot against PyTorch's matmul on the CPU."""

import dataclasses
import itertools
import random

import pytest
import torch

from tests.conftest import SEED
from tests.gemm.integer.accuracy import (
    SIGNED,
    assert_equal,
    assert_i8_dot_is_exact,
    assert_int_dot_is_exact,
    assert_scaled_is_accurate,
    ops,
    random_integers,
    random_layer,
)
from tests.sim import simulate
from torchext.gemm.kernels import integer_sm80, integer_sm90
from torchext.gemm.kernels.integer import IntegerGemm
from torchext.runtime import device as devices

pytestmark = pytest.mark.usefixtures("guard_bands")
I8, U8 = torch.int8, torch.uint8


def test_few_rows(device, op_runs):
    ones = torch.ones(32, 32, dtype=I8, device=device)
    assert ops.i8_dot(ones[:1], ones[:, :8]).tolist() == [[32] * 8] and len(op_runs) == 1


def test_layouts(device):
    rows, columns = torch.arange(17) - 8, torch.arange(16) - 8
    a, b = rows[:, None].repeat(1, 16).to(device, I8), columns.repeat(16, 1).to(device, I8)
    for left, right in itertools.product(*((x, x.T.contiguous().T) for x in (a, b))):
        assert_equal(ops.i8_dot(left, right), (16 * rows[:, None] * columns).int())


def test_exactness_and_wrapping(device):
    def dot(a, b, dtype=torch.int64):
        return ops.int_dot(*(torch.tensor(x, dtype=dtype, device=device) for x in (a, b))).item()

    assert dot([2**53 + 1, 1], [1, 0]) == 9007199254740993
    assert dot([2**62, 2**62], [3, 2]) == 2**62
    assert dot([2**31 - 1], [2], torch.int32) == -2


@pytest.mark.parametrize("k", [16513, 40000])
def test_limb_sums_do_not_overflow(device, k):
    a = torch.full((k,), -1, device=device)
    assert ops.int_dot(a, a).item() == k
    a[0] = 2**63 - 1  # now every limb is in use, and all but the highest are 255
    assert_int_dot_is_exact(a, a)


def test_int32_sums_wrap_and_int64_sums_do_not(device):
    a = torch.full((1, 40000), 255, dtype=U8, device=device)
    assert ops.i8_dot(a, a.T).item() == 255 * 255 * 40000 - 2**32
    assert ops.int_dot(a, a.T, None, torch.int64).item() == 255 * 255 * 40000


@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product((I8, U8), repeat=2)))
def test_pairings(device, a_type, b_type):
    a, b = random_integers(device, a_type, 20, 200), random_integers(device, b_type, 200, 44)
    assert_i8_dot_is_exact(a, b)


@pytest.mark.parametrize("dtype", [I8, torch.int32])
def test_sizes_of_zero_and_one(device, dtype):
    for m, n, k in itertools.product((0, 1, 5), repeat=3):
        a, b, acc = (random_integers(device, dtype, *s) for s in ((m, k), (k, n), (m, n)))
        assert_int_dot_is_exact(a, b, acc)


SHAPES = {
    "both batched": ((3, 9, 48), (3, 48, 7)),
    "b shared": ((2, 3, 9, 48), (48, 7)),
    "a shared": ((9, 48), (2, 3, 48, 7)),
    "crossed": ((2, 1, 3, 9, 48), (4, 1, 48, 7)),
    "single rows": ((5, 1, 48), (5, 48, 7)),
    "single rows, b shared": ((5, 1, 48), (48, 7)),
    "one result each": ((5, 1, 48), (5, 48, 1)),
    "vector by matrices": ((48,), (3, 48, 7)),
    "matrices by vector": ((3, 9, 48), (48,)),
    "no batch": ((0, 9, 48), (48, 7)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_broadcasting(device, name):
    a, b = (random_integers(device, I8, *shape) for shape in SHAPES[name])
    assert_i8_dot_is_exact(a, b)
    assert_i8_dot_is_exact(a, b.mT.contiguous().mT if b.dim() > 1 else b)
    assert_int_dot_is_exact(a.short() * 99, b.short() * 77)


VIEWS = {
    "in place": lambda x: x[:2, :9, :48],
    "part of a piece": lambda x: x[:2, :9, :41],
    "unaligned": lambda x: x[:2, :9, 1:49],
    "every other": lambda x: x[::2, :18:2, ::2],
    "batches inside rows": lambda x: x.transpose(0, 1)[:2, :3, :48],
    "rows contiguous": lambda x: x.mT[:2, :9],
    "one row": lambda x: x[:2, :1, :48].expand(2, 9, 48),
    "one column": lambda x: x[:2, :9, :1].expand(2, 9, 48),
    "overlapping": lambda x: x.as_strided((2, 9, 48), (32, 16, 1)),
}


@pytest.mark.parametrize("dtype", [I8, torch.int16])
@pytest.mark.parametrize("name", VIEWS)
def test_views(device, name, dtype):
    a, b = (VIEWS[name](random_integers(device, dtype, 3, 40, 96)) for _ in range(2))
    assert_int_dot_is_exact(a, b.mT, None, torch.int32)


@pytest.mark.parametrize("dtype", SIGNED)
def test_acc(device, dtype):
    a, b = random_integers(device, dtype, 2, 9, 50), random_integers(device, dtype, 50, 27)
    for shape in ((2, 9, 27), (27,)):
        acc = random_integers(device, dtype, *shape)
        before = acc.clone()
        assert_int_dot_is_exact(a, b, acc)
        assert torch.equal(acc, before)


@pytest.mark.parametrize(
    "names",
    [
        ("int8", "int8", "int16"),
        ("uint8", "int16", "int16"),
        ("int16", "uint16", "int64"),
        ("int32", "int32", "int64"),
        ("uint32", "int8", "uint64"),
        ("uint64", "uint64", "uint64"),
    ],
    ids="-".join,
)
def test_widening(device, names):
    a_type, b_type, dtype = (getattr(torch, name) for name in names)
    a, b = random_integers(device, a_type, 20, 70), random_integers(device, b_type, 70, 16)
    assert_int_dot_is_exact(a, b, None, dtype)


@pytest.mark.parametrize("bits", [7, 15, 23, 31, 39, 55])
def test_one_value_at_the_edge_of_a_limb(device, bits):
    a, b = (random_integers(device, I8, *shape).long() for shape in ((70, 300), (300, 9)))
    for edge in (2**bits - 1, 2**bits, -(2**bits), -(2**bits) - 1):
        a[-1, -1] = b[0, 0] = edge
        assert_int_dot_is_exact(a, b)


@pytest.mark.parametrize("architecture", ["sm90", "sm80"])
def test_unused_limbs_are_skipped(architecture):
    def instructions(operand):
        with simulate(architecture) as simulation:
            assert_int_dot_is_exact(operand, operand.T)
        return simulation.launches[-1].counts.instructions

    full = random_integers("cpu", torch.int64, 9, 4096)
    assert instructions(full >> 56) < instructions(full) / 15


HOPPER_TILES = [
    (128, 256, 2, 1),
    (128, 256, 1, 1),
    (128, 128, 2, 1),
    (128, 64, 1, 1),
    (128, 16, 1, 1),
    (64, 32, 1, 1),
    (64, 64, 1, 2),
    (64, 16, 1, 8),
]
SM80_TILES = [((64, 64), (2, 2)), ((32, 64), (4, 2)), ((32, 32), (2, 2)), ((16, 64), (4, 1))]


def force_tile(monkeypatch, tile):
    """On two SMs, so that each CTA has several tiles."""
    capable_gpu = devices.capable_gpu
    monkeypatch.setattr(
        devices, "capable_gpu", lambda *a: dataclasses.replace(capable_gpu(*a), sms=2)
    )
    make = (integer_sm90 if len(tile) == 4 else integer_sm80).make_tile
    forced = classmethod(lambda kernel, problem: kernel(problem, make(problem, *tile)))
    monkeypatch.setattr(IntegerGemm, "for_problem", forced)
    if len(tile) == 4:
        return tile[0] * tile[2], tile[1]
    return tile[0][0] * tile[1][0], tile[0][1] * tile[1][1]


every_tile = pytest.mark.parametrize(
    "tile",
    [
        pytest.param(tile, marks=pytest.mark.only_on(place), id=str(tile))
        for place, group in (("sm90", HOPPER_TILES), ("sm80", SM80_TILES))
        for tile in group
    ],
)


@every_tile
def test_the_edges_of_every_tile(kernel_device, tile, monkeypatch):
    rows, columns = force_tile(monkeypatch, tile)
    for m, n, k in (
        (2 * rows + 1, 2 * columns + 8, 1025),
        (2 * rows - 1, 2 * columns - 8, 1023),
        (65, columns, 4608),
    ):
        layer = random_layer(kernel_device, m, n, k)
        assert_scaled_is_accurate(ops.i8_scaled_dot(*layer), *layer)
    a, b, *_ = random_layer(kernel_device, 2 * rows + 1, 2 * columns - 1, 1030)
    assert_i8_dot_is_exact(a, b, random_integers(kernel_device, torch.int32, len(a), b.shape[1]))


@pytest.mark.parametrize("dtype", SIGNED[1:])
@pytest.mark.only_on("sm90", "sm80")
def test_limbs_in_the_largest_tile(kernel_device, dtype, monkeypatch):
    is_hopper = devices.gpu_of(torch.empty(0, device=kernel_device).device).generation == "sm90"
    force_tile(monkeypatch, HOPPER_TILES[0] if is_hopper else SM80_TILES[1])
    a, b = (random_integers(kernel_device, dtype, *shape) for shape in ((260, 130), (130, 264)))
    assert_int_dot_is_exact(a, b)


@pytest.mark.one_in(30)
@pytest.mark.parametrize("seed", range(40))
def test_random_problems(device, seed):
    choices = random.Random(seed + 1000 * SEED)
    m, n, k = (int(2 ** choices.uniform(0, most)) for most in (8.5, 8.5, 10))
    dtype = choices.choice([I8, I8, U8, *SIGNED])
    wide = choices.choice([t for t in SIGNED if t.itemsize >= dtype.itemsize])

    def operand(*shape):
        batch = choices.choice([(), (), (2,), (2, 1)])
        values = random_integers(device, dtype, *batch, *shape) >> choices.randrange(
            8 * dtype.itemsize
        )
        return values.mT.contiguous().mT if choices.random() < 0.5 else values

    acc = random_integers(device, wide, m, n) if choices.random() < 0.3 else None
    assert_int_dot_is_exact(operand(m, k), operand(k, n), acc, wide)


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize(
    "shape", [(4100, 5000, 2064), (256, 14336, 4096), (7, 14336, 4096), (32, 512, 16384)]
)
def test_large_problems(kernel_device, shape):
    layer = a, b, *_ = random_layer("cuda", *shape)
    assert_equal(ops.i8_dot(a, b), (a.double() @ b.double()).int())
    assert_equal(
        ops.int_dot(a.long() << 20, b.long() * 999), (a.double() @ b.double()).long() * 999 << 20
    )
    assert_scaled_is_accurate(ops.i8_scaled_dot(*layer), *layer)
