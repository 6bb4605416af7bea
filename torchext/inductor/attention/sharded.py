"""Swaps SDPA of DTensors. The op divides its own work, as integrations/dtensor.py says."""

import operator
from typing import Any

from torch import fx

from torchext.attention.op import FLEX_ATTN
from torchext.inductor import workloads
from torchext.inductor.attention import emit
from torchext.inductor.decisions import Declined, Swap, require_a_win, require_gpu
from torchext.inductor.dynamo_graph import argument, example, is_same
from torchext.inductor.rewrite import Rewrite
from torchext.inductor.settings import Settings


def has_sharded_result(node: fx.Node) -> bool:
    return hasattr(example(node), "device_mesh")


def swap_sdpa(rewrite: Rewrite, settings: Settings) -> Swap:
    node, result = rewrite.node, rewrite.result
    q, k, v = tensors = [rewrite.value(each) for each in emit.qkv_nodes(node)]
    if argument(node, 3, "attn_mask") is not None:
        raise Declined(
            "SDPA of DTensors has a mask", "call torchext.flex_attention with a mask_mod"
        )
    is_whole = is_same(tuple(q.shape[:2]), tuple(result.shape[:2])) and is_same(
        k.shape[1], v.shape[1]
    )
    if any(each.ndim != 4 for each in tensors) or not is_whole:
        raise Declined("its DTensors are not [batch, heads, length, dim], or q is broadcast")
    gpu, dims = require_gpu(result.device, settings), (q.shape[3], v.shape[3])
    emit.require_kernel(gpu, result.dtype, *dims)
    require_a_win(
        gpu, settings, workloads.attention("SDPA", q.shape[2], dims, result.requires_grad)
    )
    cast = [rewrite.method("to", each, result.dtype) for each in tensors]  # as autocast would
    options = emit.sdpa_options(rewrite)
    out = rewrite.call(operator.getitem, rewrite.call(FLEX_ATTN.overload, *cast, **options), 0)
    mesh, placements = result.device_mesh, result.placements  # type: ignore[attr-defined]

    def placed(tensor: Any) -> Any:  # a graph cannot hold a mesh
        return tensor.redistribute(mesh, placements)

    emit.replace(rewrite, node, rewrite.call(placed, out))
    shards = (*(each.to_local() for each in cast), options["scale"], options["causal"])
    return Swap(FLEX_ATTN.overload, shards, trains=result.requires_grad)
