"""Registers and plans `torch.ops.ext.paged_attn` and `torch.ops.ext.append_kv`."""

import functools
import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.attention import limits
from torchext.attention.args import FP8, Wanted
from torchext.attention.kernels.append_kv import AppendKv
from torchext.attention.kernels.forward import ForwardKernel
from torchext.attention.kernels.forward_sm80 import PagedForwardSm80
from torchext.attention.kernels.forward_sm90 import ForwardSm90
from torchext.attention.kernels.forward_sm100 import ForwardSm100
from torchext.attention.kernels.paged_decode import PagedDecode
from torchext.attention.kernels.wide_paged import WidePaged
from torchext.attention.paged import reference, sharing
from torchext.attention.paged.args import (
    AppendArgs,
    PagedArgs,
    SharingArgs,
    check_append,
    paged_results,
)
from torchext.attention.paged.problem import PagedProblem, SharingProblem
from torchext.runtime.copies import Copies, unless_aligned_rows
from torchext.runtime.kernel import choose_kernel
from torchext.runtime.op import Autograd, Backward, Op
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome, Runner
from torchext.runtime.tensor_meta import TensorMeta

_PREFILL_KERNELS: list[type[ForwardKernel]] = [ForwardSm100, ForwardSm90, PagedForwardSm80]


def _limitation(args: PagedArgs[TensorMeta]) -> str | None:
    qk_dim, v_dim = int(args.k.shape[3]), int(args.v.shape[3])
    if args.q.dtype not in (torch.bfloat16, torch.float16):
        return f"the kernels take a q of torch.bfloat16 or torch.float16, not {args.q.dtype}"
    if qk_dim > limits.MAX_PAGED_DIM or (v_dim > limits.MAX_NARROW_DIM and v_dim not in (384, 512)):
        return (
            f"the kernels take a dim up to {limits.MAX_PAGED_DIM} for q and k, and for v one up to "
            f"{limits.MAX_NARROW_DIM}, or 384 or 512; not {qk_dim} and {v_dim}"
        )
    if args.k.dtype == FP8 and (qk_dim % 16 or v_dim % 16):
        return f"an FP8 cache's dims must be multiples of 16, but are {qk_dim} and {v_dim}"
    return None


def _plan(plan: Plan, args: PagedArgs[TensorMeta], is_view: bool, wanted: Wanted) -> Outcome:
    paged_results(args)
    if reason := _limitation(args):
        raise NotImplementedError(f"ext::paged_attn: {reason}")
    sizes = *args.q.shape, *args.k.shape, *args.page_table.shape
    if any(size == 0 for size in (*sizes, *(args.indices.shape if args.indices else ()))):
        return reference.attend_to_nothing
    if copies := Copies(**{name: unless_aligned_rows(getattr(args, name)) for name in "qkv"}):
        return lambda args: _attend(copies.apply(args), wanted)
    kind = SharingProblem if isinstance(args, SharingArgs) else PagedProblem
    problem = kind(plan, args, is_view, wanted)
    has_wide_kernel = limits.has_wide_kernels(plan.gpu, problem.qk_dim, problem.v_dim)
    if has_wide_kernel and not problem.has_fp8_cache and problem.v_dim % 8 == 0:
        WidePaged.add_to(problem)
        return problem.paged_results
    has_tiled_kernel = not (problem.is_wide or args.indices)
    PagedDecode.add_to(problem, takes_prefills=not has_tiled_kernel)
    if has_tiled_kernel and args.cu_seqlens_q and problem.q_len >= problem.least_tiled_queries:
        choose_kernel("paged_attn", _PREFILL_KERNELS, plan.gpu, problem).add_to(problem)
    return problem.paged_results


RUNNERS: dict[tuple[type, bool, Wanted], Runner[Any]] = {
    (record, flag, last): Runner(
        "paged_attn", record, functools.partial(_plan, is_view=flag, wanted=last)
    )
    for record in (PagedArgs, SharingArgs)
    for flag in (False, True)
    for last in typing.get_args(Wanted)
}


def _attend(args: PagedArgs[Tensor], wanted: Wanted = "lse") -> Sequence[Tensor]:
    k, v = args.k, args.v
    is_view = k.data_ptr() == v.data_ptr() and k.stride() == v.stride()
    return RUNNERS[type(args), is_view, wanted](args)


def attend_eagerly(args: PagedArgs[Tensor], wanted: Wanted) -> Sequence[Tensor]:
    """For plain tensors on a GPU. Compiled code shares no schedule, since it reuses its buffers."""
    schedules = sharing.SCHEDULES.get()
    return _attend(args, wanted) if schedules is None else schedules.attend(args, _attend)


def _refuse_gradients(args: PagedArgs[Tensor], given: Backward) -> dict[str, Tensor]:
    raise NotImplementedError("ext::paged_attn has no gradients; train with varlen_attention")


def _plan_append(plan: Plan, args: AppendArgs[TensorMeta]) -> Outcome:
    check_append(args)
    if args.slots.shape[0] > 0 and args.k_cache.shape[0] * args.k_cache.shape[1] > 0:
        plan.launch(AppendKv(args))
    return []


PAGED_ATTN: Op[PagedArgs[Tensor]] = Op(
    name="paged_attn",
    args=PagedArgs,
    returns="(Tensor out, Tensor lse)",
    results=paged_results,
    reference=lambda args: reference.attend(args),
    on_gpu=_attend,
    autograd=Autograd(backward=_refuse_gradients),
)
APPEND_KV: Op[AppendArgs[Tensor]] = Op(
    name="append_kv",
    args=AppendArgs,
    returns="()",
    results=check_append,
    reference=reference.append,
    on_gpu=Runner("append_kv", AppendArgs, _plan_append),
)
