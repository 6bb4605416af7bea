"""Runs ring attention inside an op, since its route depends on values that no tracer has."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchext.attention.args import (
    AttentionArgs,
    BackwardArgs,
    Wanted,
    backward_results,
    forward_results,
)
from torchext.attention.operands import conformed
from torchext.integrations.ring_attention import Ring, RingAttention
from torchext.runtime import torch_private
from torchext.runtime.args import signature_of
from torchext.runtime.op import OPS, Op
from torchext.runtime.tensor_meta import TensorMeta, allocate


def _results(name: str, shards: Any) -> Sequence[TensorMeta]:
    if isinstance(shards, BackwardArgs):
        return backward_results(shards.described())
    wanted: Wanted = "max_scores" if name == "flex_attn_with_max" else "lse"
    return forward_results(shards.described(), wanted)


def _run(name: str, group_name: str, q_len: int, kv_len: int, *values: Any) -> list[Tensor]:
    op, group = OPS[name], torch_private.resolve_process_group(group_name)
    shards = op.args(*values)
    attention = RingAttention(Ring(group, group.size(), group.rank()), q_len, kv_len, shards)
    found = attention.backward(op) if isinstance(shards, BackwardArgs) else attention.forward(op)
    return conformed(found, _results(name, shards))


def _fake(name: str, group_name: str, q_len: int, kv_len: int, *values: Any) -> list[Tensor]:
    return [allocate(each) for each in _results(name, OPS[name].args(*values))]


def _define(name: str, record: type[Any]) -> Any:
    arguments = f"str op, str group, SymInt q_len, SymInt kv_len, {signature_of(record)}"
    op = torch.library.custom_op(
        f"ext::{name}",
        _run,
        mutates_args=(),
        schema=f"({arguments}) -> Tensor[]",
        tags=[torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides],
    )
    op.register_fake(_fake)
    return op


_RING_OPS = {
    AttentionArgs: _define("_ring_attn", AttentionArgs),
    BackwardArgs: _define("_ring_attn_backward", BackwardArgs),
}


def run_in_ring(
    op: Op[Any], shards: AttentionArgs[Tensor], group: dist.ProcessGroup, q_len: int, kv_len: int
) -> list[Tensor]:
    """Returns this rank's share of the op's results. The lengths are the whole call's."""
    return _RING_OPS[op.args](op.name, group.group_name, q_len, kv_len, *shards)
