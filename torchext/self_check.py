"""Compares a family's kernels with its definition: `python -m torchext.self_check FAMILY GPU`.

runtime/verdicts.py runs this before the first use of Blackwell's own kernels.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import torchext
from torchext.attention import op as attention_op
from torchext.attention import reference as attention_reference
from torchext.attention.call import Call
from torchext.attention.mods.recorder import Arguments
from torchext.attention.request import Request
from torchext.integer import reference as integer_reference
from torchext.mx import reference
from torchext.mx.formats import FORMATS
from torchext.runtime import device as devices
from torchext.runtime import driver, verdicts
from torchext.runtime.specs import ceil_div

_ops = torch.ops.ext
TILES_PER_BLOCK = 3  # the blocks are persistent, and their pipelines run on from tile to tile


class Case(NamedTuple):
    name: str
    run: Callable[..., Tensor]
    arguments: Sequence[Any]  # with tensors on the CPU
    expected: Tensor
    tolerance: float  # for each row, in proportion to its norm

    def error_on(self, device: Any) -> float:
        arguments = tree_map_only(Tensor, lambda each: each.to(device), list(self.arguments))
        found, expected = self.run(*arguments).cpu().double(), self.expected.double()
        return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def _attention_case(name: str, call: Call) -> Case:
    results = attention_op.allocate(2, *call)
    attention_reference.attend_into(call, results)
    tolerance = 0.1 if call.q.dtype.itemsize == 1 else 0.01
    name = f"{name}, {call.q.dtype}, dim {call.q.shape[3]}"
    return Case(name, lambda *call: _ops.flex_attn(*call)[0], call, results[0], tolerance)


def _attention(multiprocessors: int) -> Iterator[Case]:
    """Later keys come first, so that the maxima grow and the sums are rescaled."""
    batch, q_len, kv_len = 2, 400, 560
    heads = ceil_div(TILES_PER_BLOCK * multiprocessors, batch * ceil_div(q_len, 256))

    def call(dtype: torch.dtype, dim: int, scale: float, **options: Any) -> Call:
        q = torch.randn(batch, heads, q_len, dim)
        k, v = (torch.randn(batch, 1, kv_len, dim) for _ in "kv")
        q[..., 0], k[..., 0] = 8, torch.arange(kv_len) // 128 * -scale * 80
        request = Request(q.to(dtype), k.to(dtype), v.to(dtype), scale, **options)
        return request.traced(Arguments(q.device))

    bias, documents = torch.randn(kv_len), torch.arange(kv_len) // 300
    mods = {
        "score_mod": lambda score, b, h, q, kv: score + bias[kv],
        "mask_mod": lambda b, h, q, kv: (documents[q] == documents[kv]) & (kv % 7 > 0),
    }
    yield _attention_case("plain", call(torch.bfloat16, 128, 0.1))
    yield _attention_case("causal", call(torch.float8_e4m3fn, 128, 0.1, causal=True))
    yield _attention_case(
        "lengths", call(torch.float16, 64, -0.1)._replace(kv_lengths=torch.tensor([kv_len, 150]))
    )
    yield _attention_case(
        "mods and dropout",
        call(torch.bfloat16, 128, 0.1, **mods)._replace(dropout_p=0.2, seed=torch.tensor([1])),
    )


def _integer(multiprocessors: int) -> Iterator[Case]:
    """Tiles of 256 columns, plain and scaled, then narrow ones, and those of limbs."""

    def operands(dtype: torch.dtype, rows: int, columns: int, depth: int) -> tuple[Tensor, Tensor]:
        limits = torch.iinfo(dtype)
        a, b = (torch.randint(limits.min, limits.max, (n, depth)) for n in (rows, columns))
        return a.to(dtype), b.to(dtype).T

    tiles = TILES_PER_BLOCK * multiprocessors
    exact = functools.partial(integer_reference.dot, acc=None, dtype=torch.int32)
    a, b = operands(torch.int8, rows=128 * ceil_div(tiles, 2) - 20, columns=400, depth=640)
    sums = exact(a, b)
    yield Case("int8", _ops.i8_dot, (a, b), sums, 0)
    a_scale, b_scale, bias = torch.rand(len(a), 1) + 1, torch.rand(1, 400) / 2**17, torch.randn(400)
    scaled = sums * a_scale * b_scale + bias
    yield Case("scaled int8", _ops.i8_scaled_dot, (a, b, a_scale, b_scale, bias), scaled, 2**-8)
    a, b = operands(torch.int8, rows=3, columns=128 * tiles, depth=640)
    yield Case("int8, 3 rows", _ops.i8_dot, (a, b), exact(a, b), 0)
    a, b = operands(torch.int32, rows=128 * ceil_div(tiles, 2) - 20, columns=200, depth=256)
    yield Case("int32", _ops.int_dot, (a, b), exact(a, b), 0)


def _mx(multiprocessors: int) -> Iterator[Case]:
    """An expert has three tiles, and K ends in half a chunk."""
    sizes = [200, 0, *[1] * ceil_div(TILES_PER_BLOCK * multiprocessors, 3)]
    offs = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32)
    x, x_scale = reference.quantize(torch.randn(sum(sizes), 192), FORMATS["mxfp8"], "rceil")
    for format in ("mxfp8", "mxfp4"):
        w, w_scale = reference.quantize(torch.randn(len(sizes), 384, 192), FORMATS[format], "rceil")
        tensors = [
            x,
            w.mT,
            offs,
            reference.swizzle(x_scale, offs),
            reference.swizzle(w_scale, None),
        ]
        expected = reference.ragged_matmul([*tensors, None], torch.float64, None)
        yield Case(format, _ops.ragged_matmul, tensors, expected, 2**-8)


FAMILIES = {"attention": _attention, "integer": _integer, "mx": _mx}


def _compare(family: str, device: Any) -> int:
    torch.manual_seed(0)
    gpu = devices.capable_gpu("self_check", torch.zeros(1, device=device).device)
    verdicts.failures[family, gpu] = ""
    print(f"{gpu}, PyTorch {torch.__version__}, {torchext.__file__}", flush=True)
    for case in FAMILIES[family](gpu.multiprocessors):
        with driver.before_launches(lambda names: print(verdicts.STARTED, flush=True)):
            name, tolerance, error = case.name, case.tolerance, case.error_on(device)
        print(f"{name}: error {error:.2g}", flush=True)
        if not error <= tolerance:
            print(f"{name}: error {error:.2g}, above {tolerance:.2g}", file=sys.stderr)
            return verdicts.WRONG
    return 0


def check(family: str, device: Any) -> int:
    """Returns the exit code."""
    try:
        return _compare(family, device)
    except (MemoryError, RuntimeError) as error:
        # Only the GPU's allocator has a type of its own for this; the driver and the CPU's do not.
        words = "out of memory", "out_of_memory", "can't allocate memory"
        is_typed = isinstance(error, (MemoryError, torch.OutOfMemoryError))
        if not (is_typed or any(each in str(error).lower() for each in words)):
            raise
        print(repr(error), file=sys.stderr)
        return verdicts.OUT_OF_MEMORY


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("gpu", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    sys.exit(check(arguments.family, torch.device("cuda", arguments.gpu)))
