"""Launches the kernels of features.cu, and gives what each of them must produce."""

import functools
from pathlib import Path

import torch

from torchext.runtime import driver
from torchext.runtime.compiler import KernelSource
from torchext.runtime.kernel import Grid
from torchext.runtime.params import Pointer, TensorMap, lay_out
from torchext.runtime.plan import Launch
from torchext.runtime.sizes import Tape

WORDS = 8192


def code(*files):
    """Each file keeps its own name and line numbers in reports."""
    texts = (f'#line 1 "{name}"\n{Path(__file__).with_name(name).read_text()}' for name in files)
    return "".join(texts)


def run_launch(source, grid, params, addresses, device, floats=()):
    """Launches with sizes that are all constants."""
    tape = Tape()
    ready = driver.prepare(Launch(source, grid, lay_out(params)), tape, device)
    values, _ = tape.compile().evaluate(b"", [])
    ready.run(driver.current_stream(device), values, addresses, floats)


def launch(source, params, inputs, out_shape, ctas=1, threads=128, shared_bytes=0):
    """Slot 0 is the input, and slot 1 the result, which starts as zeros."""
    device = inputs.device.index
    *_, addresses = driver.signature([inputs])
    out = driver.empty(out_shape, torch.empty(out_shape).stride(), inputs.dtype, device).zero_()
    run_launch(
        source, Grid(ctas, threads, shared_bytes), params, [*addresses, out.data_ptr()], device
    )
    return out.cpu()


def run(name, words, option=0, files=("features.cu",)):
    shape = {"sizes": (40, 12, 1, 1), "byte_strides": (160, 0, 0), "box": (32, 16, 1, 1)}
    maps = [TensorMap(base=Pointer(slot), element_bytes=4, **shape) for slot in (0, 1)]
    ctas, threads = (2, 32) if name in ("multicast", "st_async") else (1, 128)
    source = KernelSource(name, code(*files), "sm_90a")
    params = [*maps, Pointer(0), Pointer(1), option]
    return launch(source, params, words, (2048,), ctas, threads, 4 * WORDS + 8)


def _swizzled(box):
    rows, pieces = torch.arange(16)[:, None], torch.arange(8)
    return box.view(16, 8, 4)[rows, pieces ^ rows % 8].view(16, 32)


def tma_swizzle_and_zero_fill(words):
    box = words.new_zeros(16, 32)
    box[3:15, :24] = words[:480].view(12, 40)[:, 16:]
    return _swizzled(box)


def tma_store_clips(words):
    out = words.new_zeros(12, 40)
    out[5:, 16:] = _swizzled(words[:512])[:7, :24]
    return out


def bulk_copy_and_reduce(words):
    return words[:512].view(torch.float32).view(2, 256).sum(0).view(torch.int32)


def multicast(words):
    return torch.stack([tma_swizzle_and_zero_fill(words) + theirs for theirs in (1000, 0)])


def cp_async_arrives(words):
    return words[:512].view(128, 4) * (torch.arange(128)[:, None] % 3 > 0)


def st_async(words):
    return words[:256].view(2, 128).flip(0)


def cp_async_zero_fill(words):
    return words[:512].view(128, 4) * (torch.arange(4) < torch.arange(128)[:, None] % 5)


def matrix_moves(words):
    transposed = words[:128].view(torch.int16).view(4, 8, 8).mT.contiguous().view(torch.int32)
    return torch.stack([transposed, transposed])


def divergence_and_shuffles(words):
    x, lane = (words[:128] % 8).view(4, 32), torch.arange(32)
    odd = x % 2 == 1
    columns = [
        torch.tensor([0, 1, 7, 2, 5, 8, 16, 3])[x],
        torch.where(odd, (x * odd).sum(1, keepdim=True), (x * ~odd).amax(1, keepdim=True)),
        x[:, torch.where(lane % 8 >= 3, lane - 3, lane)],
        x[:, torch.where(lane % 16 < 11, lane + 5, lane)],
        x[:, lane // 4 * 4 + lane * 7 % 4],
        (x > 2).sum().expand(4, 32),
    ]
    return torch.stack(columns, -1).int()


def atomics(words):
    x = words[:128].long() % 2**32
    sums = torch.zeros(4, dtype=torch.int64).index_add(0, x % 4, x)
    either = functools.reduce(torch.bitwise_or, x)
    return torch.tensor([*sums, x.max(), either, 28, torch.tensor(64.0).view(torch.int32)]).int()


def mma_sync(words):
    # Words by [warp, lane // 4, lane % 4, register].
    held = words[:768].view(4, 8, 4, 6)
    a = held[..., :4].unflatten(-1, (2, 2)).permute(0, 4, 1, 3, 2).reshape(4, 16, 8)
    b = held[..., 4:].permute(0, 1, 3, 2).reshape(4, 8, 8)
    real = a.view(torch.bfloat16).float() @ b.view(torch.bfloat16).float().mT + 3
    whole = a.view(torch.int8).int() @ b.view(torch.uint8).int().mT + 3
    both = torch.stack([real.view(torch.int32), whole], 1).view(4, 2, 2, 8, 4, 2)
    return both.permute(0, 3, 4, 1, 2, 5)


EXPECTED = {
    function.__name__: function
    for function in (
        *(tma_swizzle_and_zero_fill, tma_store_clips, bulk_copy_and_reduce, multicast),
        *(cp_async_arrives, st_async),
        *(cp_async_zero_fill, matrix_moves, divergence_and_shuffles, atomics, mma_sync),
    )
}


def random_words(name):
    """Products get small whole numbers, whose sums are exact in any order."""
    if "mma" in name:
        return torch.randint(-8, 9, (2 * WORDS,)).bfloat16().view(torch.int32)
    return torch.randn(WORDS).view(torch.int32)


# Each gives the values of 4 x WORDS elements.
FP8_DATA = {
    "gaussian": lambda count: torch.randn(count),
    "positive": lambda count: torch.rand(count),
    "every magnitude": lambda count: torch.randn(count).mul(3).exp().clamp(max=448),
    "subnormal": lambda count: torch.randn(count) / 2 ** torch.randint(9, (count,)),
    "zeros": lambda count: (
        torch.randn(count).mul(99).clamp(-448, 448) * (torch.rand(count) < 0.1)
        + torch.randn(count) / 64 * (torch.rand(count) < 0.5)
    ),
}


def fp8_words(kind):
    return FP8_DATA[kind](4 * WORDS).to(torch.float8_e4m3fn).view(torch.int32)
