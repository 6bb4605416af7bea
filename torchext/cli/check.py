"""Describes the installation, and compares each op with plain PyTorch."""

import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from torchext.attention.mods.recorder import Arguments
from torchext.attention.mods.tracing import trace
from torchext.runtime import compiler, driver
from torchext.runtime import device as devices
from torchext.self_check import Case

_ops = torch.ops.ext
_ROUNDED, _QUANTISED = 0.02, 0.08


def _attention() -> Iterator[Case]:
    q, k, v, d_out = torch.randn(4, 1, 2, 300, 64).bfloat16()
    exact = [each.double().requires_grad_() for each in (q, k, v)]
    scores = exact[0] @ exact[1].mT / 8
    out = scores.softmax(3) @ exact[2]
    d_qkv = torch.cat(torch.autograd.grad(out, exact, d_out.double()))

    def backward(d_out: Tensor, *qkv: Tensor) -> Tensor:
        return torch.cat(_ops.flex_attn_backward(d_out, None, *_ops.flex_attn(*qkv), [], *qkv))

    def with_mod(op: Any, kind: str, mod: Callable[..., Any]) -> Callable[[Tensor], Any]:
        def run(x: Tensor) -> Any:
            program = trace(mod, kind, arguments := Arguments(x.device))
            return op([1, 1, 300, 300], x.device, program, None, arguments.ints, arguments.floats)

        return run

    lists = with_mod(_ops.mask_blocks, "mask", lambda b, h, q, kv: kv <= q)
    fills = with_mod(_ops.hidden_row_fills, "score", lambda s, b, h, q, kv: s - 1e6 * (kv >= q))
    out, first_row = out.detach(), -1e6 * torch.eye(300)[0]
    yield Case("flex_attn", lambda *t: _ops.flex_attn(*t)[0], [q, k, v], out, _ROUNDED)
    yield Case(
        "flex_attn, decoding",
        lambda *t: _ops.flex_attn(*t)[0],
        [q[:, :, :1], k, v],
        out[:, :, :1],
        _ROUNDED,
    )
    yield Case(
        "flex_attn_with_max",
        lambda *t: _ops.flex_attn_with_max(*t)[2],
        [q, k, v],
        scores.detach().amax(3),
        1e-4,
    )
    yield Case("flex_attn_backward", backward, [d_out, q, k, v], d_qkv, _ROUNDED)

    def mean_and_spread(x: Tensor) -> Tensor:
        seed, ones = _ops.dropout_seed(x.device), torch.ones_like(x)
        out, _ = _ops.flex_attn(x * 0, x, ones, dropout_p=0.5, seed=seed)
        return torch.stack([out.float().mean(), out.float().std() * 300**0.5])

    yield Case("dropout_seed", mean_and_spread, [q], torch.ones(2), 0.15)
    yield Case("mask_blocks", lambda x: lists(x)[2], [q], torch.tensor([0, 1, 2, 0]), 0)
    yield Case("hidden_row_fills", fills, [q], first_row, 0)


def _integer() -> Iterator[Case]:
    a, b = (torch.randint(-128, 128, (n, 256), dtype=torch.int8) for n in (130, 200))
    wide = [
        torch.randint(-(2**31), 2**31, shape, dtype=torch.int32) for shape in ((70, 96), (96, 40))
    ]
    sums, rows, columns, x = (
        a.int() @ b.T.int(),
        torch.rand(130, 1),
        torch.rand(200),
        torch.randn(9, 256),
    )
    yield Case("i8_dot", _ops.i8_dot, [a, b.T], sums, 0)
    yield Case(
        "i8_scaled_dot",
        _ops.i8_scaled_dot,
        [a, b.T, rows, columns],
        sums * rows * columns,
        _ROUNDED,
    )
    yield Case("i8_quantize", lambda x: torch.mul(*_ops.i8_quantize(x)), [x], x, _ROUNDED)
    yield Case("int_dot", _ops.int_dot, wide, wide[0] @ wide[1], 0)


def _mx() -> Iterator[Case]:
    x, w = torch.randn(192, 128).bfloat16(), torch.randn(2, 256, 128).bfloat16()
    offs, groups = torch.tensor([64, 192], dtype=torch.int32), x.double().split([64, 128])
    product = torch.cat([rows @ each.T for rows, each in zip(groups, w.double(), strict=True)])
    scales = torch.randint(1, 250, (128, 4), dtype=torch.uint8)
    swizzled = scales.view(4, 32, 4).transpose(0, 1).flatten()

    def round_trip(x: Tensor) -> Tensor:
        return _ops.mx_dequantize(*_ops.mx_quantize(x, "mxfp8"), torch.float32)

    def with_mx_weights(x: Tensor, w: Tensor, offs: Tensor) -> Tensor:
        data, scale = _ops.mx_quantize(w, "mxfp8", swizzle=True)
        return _ops.ragged_matmul(x, data.mT, offs, None, scale)

    yield Case("mx_quantize, mx_dequantize", round_trip, [x], x, _QUANTISED)
    yield Case(
        "swizzle_scales",
        lambda s: _ops.swizzle_scales(s).view(torch.uint8).flatten(),
        [scales],
        swizzled,
        0,
    )
    yield Case("mx_round_columns", _ops.mx_round_columns, [x, offs], x, _QUANTISED)
    yield Case("ragged_matmul", _ops.ragged_matmul, [x, w.mT, offs], product, _ROUNDED)
    yield Case("ragged_matmul, MXFP8", with_mx_weights, [x, w, offs], product, _QUANTISED)
    yield Case(
        "ragged_outer",
        _ops.ragged_outer,
        [x.T, x, offs],
        torch.stack([g.T @ g for g in groups]),
        _ROUNDED,
    )
    yield Case(
        "mx_quantized_product", _ops.mx_quantized_product, [x, w.mT, offs], product, _QUANTISED
    )


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    for family in (_attention, _integer, _mx):
        yield from family()


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _nvrtc() -> str:
    try:
        return ".".join(map(str, compiler.compiler_version()))
    except (ImportError, RuntimeError) as error:
        return f"cannot be loaded ({error})"


def _passes(case: Case, device: torch.device) -> bool:
    with driver.watching() as kernels:
        try:
            error = case.error_on(device)
            passed, result = error <= case.tolerance, f"error {error:<8.2g}"
        except (RuntimeError, OSError, ImportError) as failure:
            passed, result = False, str(failure)
    names = ", ".join(dict.fromkeys(kernels))
    print(f"{'ok' if passed else 'FAILED':6} {case.name:27} {result} {names}".rstrip(), flush=True)
    return passed


def run(index: int | None) -> int:
    """Returns the exit code."""
    count = torch.cuda.device_count()
    if index is not None and not 0 <= index < count:
        raise ValueError(f"--gpu is {index}, but PyTorch sees {count} GPUs")
    device = torch.device("cuda", index or 0) if count else torch.device("cpu")
    gpu = devices.gpu_of(device)
    facts = {"torchext": _version("torchext"), "Python": platform.python_version()}
    facts |= {"PyTorch": torch.__version__, "NVRTC": _nvrtc()}
    facts |= {name: _version(name) for name in ("triton", "transformers")}
    facts |= {"GPU": "none", "Kernels": "none, so only the ops' definitions are tested"}
    if gpu:
        facts["GPU"] = f"{gpu.name}, {gpu.target}, {gpu.multiprocessors} multiprocessors"
        own = "sm100 and " * gpu.has_tensor_memory
        facts["Kernels"] = gpu.limitation or f"{own}{gpu.architecture}"
    print(*(f"{name:13} {value}" for name, value in facts.items()), "", sep="\n", flush=True)
    results = [_passes(case, device) for case in cases()]
    print(f"\n{sum(results)} of {len(results)} passed.")
    return int(not all(results))
