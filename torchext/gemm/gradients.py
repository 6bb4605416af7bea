"""The GEMMs' backward formulas. The gradient of a grouped GEMM is another grouped GEMM."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.gemm import reference
from torchext.gemm.grouped_args import RaggedMatmulArgs, RaggedOuterArgs, ragged_matmul_results
from torchext.gemm.integer_args import ScaledDotArgs
from torchext.runtime.checks import HALVES
from torchext.runtime.op import Autograd, Backward

_ops = torch.ops.ext


def _scaled_dot_backward(args: ScaledDotArgs[Tensor], given: Backward) -> dict[str, Tensor]:
    d_out = given.d_results[0].float()
    terms = {"bias": d_out}
    if "a_scale" in given.wanted or "b_scale" in given.wanted:
        one = d_out.new_ones(())
        unscaled = args.replace(a_scale=one, b_scale=one, bias=None, out_dtype=torch.float32)
        d_scales = d_out * _ops.i8_scaled_dot(*unscaled)
        terms |= {"a_scale": d_scales * args.b_scale, "b_scale": d_scales * args.a_scale}
    tensors = args.tensors()
    return {n: terms[n].sum_to_size(tensors[n].shape).to(tensors[n].dtype) for n in given.wanted}


def _offsets_like(w: Any, offs: Any) -> Tensor:
    """Shards the offsets as a DTensor w is, so that a rank sums only its experts' gradients."""
    if not hasattr(w, "device_mesh"):
        return offs
    from torch.distributed.tensor import DTensor, Replicate, Shard  # which is slow

    if not isinstance(offs, DTensor):
        offs = DTensor.from_local(offs, w.device_mesh, run_check=False)
    by_expert = [Shard(0) if each.is_shard(0) else Replicate() for each in w.placements]
    return offs.redistribute(placements=by_expert)


def has_x_first(w: Tensor) -> bool:
    """Whether x is the first operand of the GEMM in `weight_gradient`, or else the second."""
    return w.stride(2) == 1


def weight_gradient(
    w: Tensor, x: Tensor, d_out: Tensor, offs: Tensor, k_grouped_gemm: Callable[..., Tensor]
) -> Tensor:
    """Computes it in w's own layout, so that nothing has to copy it."""
    offs = _offsets_like(w, offs)
    if has_x_first(w):
        return k_grouped_gemm(x.T, d_out, offs)
    return k_grouped_gemm(d_out.T, x, offs).mT


def bias_gradient(d_out: Tensor, offs: Tensor, factors: Tensor | None = None) -> Tensor:
    """Sums each group's rows in fp32, with a factor for each row if they are given."""
    column = d_out.new_ones(len(d_out), 8)  # so wide for aligned columns
    if factors is not None:
        column = column * factors[:, None].to(column.dtype)
    return _ops.ragged_outer(column[:, :1].T, d_out, offs, out_dtype=torch.float32)[:, 0]


def _ragged_matmul_forward(
    args: RaggedMatmulArgs[Tensor], record: Callable[..., Sequence[Tensor]]
) -> Sequence[Tensor]:
    operands = [
        each
        for each in (args.x, args.w, args.x_scale, args.w_scale, args.row_scale)
        if each is not None
    ]
    learns_mx_data = any(each.requires_grad and each.dtype not in HALVES for each in operands)
    if learns_mx_data or (args.x_scale is not None and args.w.requires_grad):
        raise NotImplementedError(
            "ext::ragged_matmul has no gradient for MX data, nor for w beside an MX x; "
            "torchext.mx_grouped_mm trains with 16-bit tensors and quantises them itself"
        )
    if args.swiglu is None:
        return record(args)
    # The backward needs the activation's input, which the fused epilogue does not store.
    (result,) = ragged_matmul_results(args.described())
    (gate_up,) = record(args.replace(out_dtype=torch.float32, swiglu=None))
    return [reference.swiglu(gate_up, *args.swiglu).to(result.dtype)]


def _ragged_matmul_backward(args: RaggedMatmulArgs[Tensor], given: Backward) -> dict[str, Tensor]:
    x, w, offs, gradients = args.x, args.w, args.offs, {}
    d_out = given.d_results[0].to(x.dtype if x.dtype in HALVES else torch.bfloat16)
    if "x" in given.wanted:
        weights = w.mT
        if args.format:
            weights = _ops.dequantize_weights(*args.scaled_weights())
        elif args.w_scale is not None:
            weights = _ops.mx_dequantize(weights, args.w_scale, x.dtype, swizzled=True)
        gradients["x"] = _ops.ragged_matmul(d_out, weights, offs)
    if "w" in given.wanted:
        gradients["w"] = weight_gradient(w, x, d_out, offs, _ops.ragged_outer)
    if "bias" in given.wanted:
        gradients["bias"] = bias_gradient(d_out, offs)
    return gradients


def _ragged_outer_forward(
    args: RaggedOuterArgs[Tensor], record: Callable[..., Sequence[Tensor]]
) -> Sequence[Tensor]:
    if args.a_scale is not None or args.b_scale is not None:
        raise NotImplementedError("ext::ragged_outer has no gradients beside MX data")
    return record(args)


def _ragged_outer_backward(args: RaggedOuterArgs[Tensor], given: Backward) -> dict[str, Tensor]:
    d_out, gradients = given.d_results[0].to(args.a.dtype), {}
    if "a" in given.wanted:
        gradients["a"] = _ops.ragged_matmul(args.b, d_out.mT, args.offs).T
    if "b" in given.wanted:
        gradients["b"] = _ops.ragged_matmul(args.a.T, d_out, args.offs)
    return gradients


SCALED_DOT = Autograd(backward=_scaled_dot_backward)
RAGGED_MATMUL = Autograd(forward=_ragged_matmul_forward, backward=_ragged_matmul_backward)
RAGGED_OUTER = Autograd(forward=_ragged_outer_forward, backward=_ragged_outer_backward)
