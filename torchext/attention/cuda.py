"""Runs `ext::flex_attn` on a GPU. A repeated call only allocates its results and launches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext.attention import plan
from torchext.attention.call import Call
from torchext.attention.problem import Spec, check, has_heads_inside, output_strides, spec
from torchext.runtime import device as devices
from torchext.runtime import driver


class _Prepared(NamedTuple):
    device: int
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    launches: Sequence[driver.Ready] = ()
    workspace_bytes: Sequence[int] = ()
    copy_first: bool = False  # TMA cannot read one of q, k and v


def _spec(tensor: Tensor) -> Spec:
    return spec(tensor)._replace(aligned=tensor.data_ptr() % 16 == 0)


def _prepare(call: Call, wide_ints: bool) -> _Prepared:
    problem = call.problem(_spec)
    check(problem)
    q, k, v = problem[:3]
    device = q.device.index
    gpu = devices.gpu_of(q.device)
    assert gpu
    if reason := plan.limitation(gpu, q.dtype, q.shape[3], v.shape[3]):
        raise NotImplementedError(f"ext::flex_attn: {reason}")
    results = _Prepared(device, (*q.shape[:3], v.shape[3]), output_strides(q, v.shape[3]))
    if 0 in (*q.shape, k.shape[2]):
        return results
    if v.shape[3] == 0 or not all(map(plan.has_aligned_rows, (q, k, v))):
        return results._replace(copy_first=True)
    planned = plan.plan(gpu, problem, wide_ints)
    launches = [driver.prepare(launch, device) for launch in planned.launches]
    return results._replace(launches=launches, workspace_bytes=planned.workspace_bytes)


def _readable(tensor: Tensor, heads_inside: bool = False) -> Tensor:
    """The tensor itself if TMA can read it, otherwise a copy with padded rows."""
    if plan.has_aligned_rows(_spec(tensor)):
        return tensor
    if heads_inside:
        return _readable(tensor.transpose(1, 2)).transpose(1, 2)
    *outer, dim = tensor.shape
    return tensor.new_empty((*outer, dim + -dim % 8))[..., :dim].copy_(tensor)


def _run_on_copies(call: Call, prepared: _Prepared, with_lse: bool) -> tuple[Tensor, Any]:
    q, k = _readable(call.q, has_heads_inside(spec(call.q))), _readable(call.k)
    if call.v.shape[3] == 0:  # only lse is wanted, and any values will do
        _, lse = run(call._replace(q=q, k=k, v=k), with_lse)
        return q.new_empty_strided(prepared.out_shape, prepared.out_strides), lse
    out, lse = run(call._replace(q=q, k=k, v=_readable(call.v)), with_lse)
    # Only the strides of dimensions of size 1 can differ from those promised.
    return out.as_strided(prepared.out_shape, prepared.out_strides), lse


def run(call: Call, with_lse: bool = True) -> tuple[Tensor, Any]:
    """The output, and lse or None."""
    q, ints, floats = call.q, call.ints or (), call.floats or ()
    signature, addresses = driver.signature(
        [q, call.k, call.v, *call.lists, *(call.captures or ())]
    )
    wide = plan.has_wide_ints(ints)
    options = call.scale, call.causal, call.score_program, call.mask_program
    key = signature, options, call.q_block, call.kv_block, len(ints), len(floats), wide
    prepared = driver.prepared.get(key)
    if prepared is None:
        driver.remember(key, prepared := _prepare(call, wide))
    device, shape, strides, launches, workspace_bytes, copy_first = prepared
    if copy_first:
        return _run_on_copies(call, prepared, with_lse)
    out = driver.empty(shape, strides, q.dtype, device)
    lse = None
    if with_lse:
        lse = driver.empty(shape[:3], (shape[1] * shape[2], shape[2], 1), torch.float32, device)
    if not launches:
        return out.zero_(), None if lse is None else lse.fill_(-math.inf)
    stream = driver.current_stream(device)
    counter, _counter_owner = driver.work_counter(device, stream)
    addresses[:0] = out.data_ptr(), 0 if lse is None else lse.data_ptr(), counter
    if workspace_bytes:
        workspaces = [driver.empty((size,), (1,), torch.uint8, device) for size in workspace_bytes]
        addresses += [workspace.data_ptr() for workspace in workspaces]
    for launch in launches:
        launch.run(stream, addresses, ints, floats)
    return out, lse
