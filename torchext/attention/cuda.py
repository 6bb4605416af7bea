"""Runs `ext::flex_attn` on a GPU. A repeated call only allocates its results and launches."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext.attention import plan
from torchext.attention.call import Call
from torchext.attention.problem import Problem, Spec, check, output_strides, spec
from torchext.runtime import device as devices
from torchext.runtime import driver


class _Prepared(NamedTuple):
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    lse_shape: tuple[int, ...]
    launches: Sequence[driver.Ready] = ()
    workspace_bytes: Sequence[int] = ()
    copy_first: bool = False  # TMA cannot read one of q, k and v


@functools.lru_cache(maxsize=4096)
def _prepare(
    tensors: tuple[Any, ...], has_list: tuple[bool, ...], options: tuple[Any, ...]
) -> _Prepared:
    """Takes the problem as plain tuples, which are quicker to make on each call than a Problem."""
    specs = (Spec(*fields) for fields in tensors)
    q, k, v = next(specs), next(specs), next(specs)
    lists = tuple(next(specs) if present else None for present in has_list)
    scale, causal, score, mask, int_count, float_count, q_block, kv_block, wide_ints = options
    mods = (score, mask, tuple(specs), int_count, float_count)
    problem = Problem(q, k, v, scale, causal, *mods, lists, q_block, kv_block)
    check(problem)
    gpu = devices.describe(q.device.index)
    if reason := plan.limitation(gpu, q.dtype, q.shape[3], v.shape[3]):
        raise NotImplementedError(f"ext::flex_attn: {reason}")
    rows = tuple(q.shape[:3])
    results = _Prepared((*rows, v.shape[3]), output_strides(q, v.shape[3]), rows)
    if 0 in rows or k.shape[2] == 0:
        return results
    if v.shape[3] == 0 or not all(map(plan.tma_can_read, (q, k, v))):
        return results._replace(copy_first=True)
    planned = plan.plan(gpu, problem, wide_ints)
    launches = [driver.prepare(launch, q.device.index) for launch in planned.launches]
    return results._replace(launches=launches, workspace_bytes=planned.workspace_bytes)


def _readable(tensor: Tensor, heads_inside: bool = False) -> Tensor:
    """The tensor itself if TMA can read it, otherwise a copy with padded rows."""
    if plan.tma_can_read(spec(tensor)) and tensor.data_ptr() % 16 == 0:
        return tensor
    if heads_inside:
        return _readable(tensor.transpose(1, 2)).transpose(1, 2)
    *outer, dim = tensor.shape
    return tensor.new_empty((*outer, dim + -dim % 8))[..., :dim].copy_(tensor)


def _attend_copies(call: Call, prepared: _Prepared) -> tuple[Tensor, Tensor]:
    q, k = _readable(call.q, 0 < call.q.stride(1) < call.q.stride(2)), _readable(call.k)
    if call.v.shape[3] == 0:  # only lse is wanted, and any values will do
        _, lse = attend(*call._replace(q=q, k=k, v=k))
        return q.new_empty_strided(prepared.out_shape, prepared.out_strides), lse
    out, lse = attend(*call._replace(q=q, k=k, v=_readable(call.v)))
    # Only the strides of dimensions of size 1 can differ from those promised.
    return out.as_strided(prepared.out_shape, prepared.out_strides), lse


def attend(*args: Any) -> tuple[Tensor, Tensor]:
    call = Call(*args)
    q, k, v, scale, causal, score, mask, captures, ints, floats, *lists, q_block, kv_block = call
    ints, floats = ints or (), floats or ()
    inputs = [q, k, v, *[tensor for tensor in lists if tensor is not None], *(captures or ())]
    wide_ints = plan.has_wide_ints(ints)
    prepared = _prepare(
        tuple([(t.shape, t.stride(), t.dtype, t.device) for t in inputs]),
        tuple([tensor is not None for tensor in lists]),
        (scale, causal, score, mask, len(ints), len(floats), q_block, kv_block, wide_ints),
    )
    addresses = [tensor.data_ptr() for tensor in inputs]
    if prepared.copy_first or (prepared.launches and (addresses[0] | addresses[1] | addresses[2]) % 16):
        return _attend_copies(call, prepared)
    out = q.new_empty_strided(prepared.out_shape, prepared.out_strides)
    lse = q.new_empty(prepared.lse_shape, dtype=torch.float32)
    if not prepared.launches:
        return out.zero_(), lse.fill_(-math.inf)
    device = q.get_device()
    stream = driver.current_stream(device)
    counter, _counter_owner = driver.work_counter(device, stream)
    addresses[:0] = out.data_ptr(), lse.data_ptr(), counter
    if prepared.workspace_bytes:
        workspaces = [q.new_empty(size, dtype=torch.uint8) for size in prepared.workspace_bytes]
        addresses += [workspace.data_ptr() for workspace in workspaces]
    for launch in prepared.launches:
        launch.run(stream, addresses, ints, floats)
    return out, lse
