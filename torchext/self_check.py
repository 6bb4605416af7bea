"""Compares a family's kernels with its definition: `python -m torchext.self_check FAMILY GPU`.

runtime/verdicts.py runs this before the first use of Blackwell's own kernels.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchext
from torchext.mx import reference
from torchext.mx.formats import FORMATS
from torchext.runtime import device as devices
from torchext.runtime import verdicts

_ops = torch.ops.ext


class Case(NamedTuple):
    name: str
    run: Callable[..., Tensor]
    tensors: list[Tensor]  # on the CPU
    expected: Tensor
    tolerance: float  # for each row, in proportion to its norm

    def error_on(self, device: Any) -> float:
        found = self.run(*(each.to(device) for each in self.tensors)).cpu().double()
        expected = self.expected.double()
        return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def _attention() -> Iterator[Case]:
    """Later keys come first, so that the maxima grow and the sums are rescaled."""
    for dtype, dim, scale in (
        (torch.bfloat16, 128, 0.1),
        (torch.float16, 64, -0.1),
        (torch.float8_e4m3fn, 128, 0.1),
    ):
        q, k, v = (torch.randn(1, 2, length, dim) for length in (640, 700, 700))
        q[..., 0], k[..., 0] = 8, torch.arange(700) // 128 * -scale * 80
        q, k, v = (each.to(dtype) for each in (q, k, v))
        scores = (q.double() @ k.double().mT * scale).where(
            torch.ones(640, 700).tril() > 0, -torch.inf
        )

        def run(*tensors: Tensor, scale: float = scale) -> Tensor:
            return _ops.flex_attn(*tensors, scale, True)[0]

        tolerance = 0.1 if dtype.itemsize == 1 else 0.01
        yield Case(f"{dtype}, dim {dim}", run, [q, k, v], scores.softmax(3) @ v.double(), tolerance)


def _integer() -> Iterator[Case]:
    for dtype, rows in ((torch.int8, 300), (torch.int8, 3), (torch.int32, 130)):
        limits = torch.iinfo(dtype)
        a, b = (torch.randint(limits.min, limits.max, (n, 1280), dtype=dtype) for n in (rows, 400))
        op = _ops.i8_dot if dtype == torch.int8 else _ops.int_dot
        yield Case(f"{dtype}, {rows} rows", op, [a, b.T], a.int() @ b.T.int(), 0)


def _mx() -> Iterator[Case]:
    """It has more tiles than any GPU has multiprocessors, and K ends in half a chunk."""
    sizes = [200, 0, *[1] * 98]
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


def check(family: str, device: Any) -> int:
    """Returns the exit code."""
    torch.manual_seed(0)
    gpu = devices.capable_gpu("self_check", torch.zeros(1, device=device).device)
    verdicts.failures[family, gpu] = ""
    print(
        f"{verdicts.STARTED}: {gpu}, PyTorch {torch.__version__}, {torchext.__file__}", flush=True
    )
    for case in FAMILIES[family]():
        name, tolerance, error = case.name, case.tolerance, case.error_on(device)
        print(f"{name}: error {error:.2g}", flush=True)
        if not error <= tolerance:
            print(f"{name}: error {error:.2g}, above {tolerance:.2g}", file=sys.stderr)
            return verdicts.WRONG
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("gpu", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    sys.exit(check(arguments.family, torch.device("cuda", arguments.gpu)))
