"""Expert parallelism for weights that are DTensors, sharded by expert."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    x: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


def on_local_experts(operands: Operands, run: Callable[[Operands], Tensor]) -> Tensor:
    """Each rank runs its own experts on all tokens, and the ranks' results are summed.

    A plain tensor counts as replicated. The result is plain if x is, and otherwise still partial.
    """
    sharded: Any = next((each for each in operands if hasattr(each, "device_mesh")), None)
    if sharded is None:
        return run(operands)
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard  # which is slow

    mesh = sharded.device_mesh
    whole = [Replicate()] * mesh.ndim
    splits = [each.is_shard(0) for each in getattr(operands.down, "placements", whole)]
    by_expert = [Shard(0) if is_split else Replicate() for is_split in splits]
    summed = [Partial() if is_split else Replicate() for is_split in splits]

    def local(tensor: Any, placements: Any, of_gradient: Any = None) -> Any:
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, whole, run_check=False)
        return tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient)

    x, expert_ids, expert_weights = (local(each, whole, summed) for each in operands[:3])
    own_experts = local(expert_ids.new_ones(len(operands.down)).cumsum(0) - 1, by_expert)
    weights = (local(each, by_expert) for each in operands[3:])
    out = run(Operands(x, expert_ids - own_experts[:1].sum(), expert_weights, *weights))
    result = DTensor.from_local(out, mesh, summed, run_check=False)
    return result if isinstance(operands.x, DTensor) else result.full_tensor()
