"""Runs an op on each rank's shards, given which of its tensors' dimensions belong together."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torchext.runtime.specs import ceil_div

# For a tensor's last dimensions, or its first if they end in an ellipsis. "." is never split.
Labels = Sequence[Hashable]


class Rule(NamedTuple):
    inputs: dict[str, Labels]  # by argument; the first that is sharded decides
    outputs: Sequence[Labels]
    splittable: Labels
    # Takes the local arguments and each split label's range. Calls the op.
    run: Callable[[dict[str, Any], dict[Hashable, range]], Any] | None = None


def _dim(tensor: Tensor, labels: Labels, label: Hashable) -> int | None:
    """None if the tensor is broadcast over it."""
    if label not in (labels := list(labels)):
        return None
    dim = labels.index(label) + (0 if labels[-1] is ... else tensor.ndim - len(labels))
    return dim if dim >= 0 and tensor.shape[dim] != 1 else None


def _splits(mesh: Any, arguments: dict[str, Any], rule: Rule) -> list[tuple[Hashable, int] | None]:
    """For each dimension of the mesh, the label that it splits and that label's size."""
    found: list[tuple[Hashable, int] | None] = [None] * mesh.ndim
    for name, labels in reversed(rule.inputs.items()):
        tensor = arguments[name]
        for at, placement in enumerate(getattr(tensor, "placements", ())):
            for label in labels if type(placement) is Shard else ():
                if label in list(rule.splittable) and _dim(tensor, labels, label) == placement.dim:
                    found[at] = label, tensor.shape[placement.dim]
    return found


def _own_ranges(mesh: Any, splits: list[Any]) -> dict[Hashable, range]:
    ranges: dict[Hashable, range] = {}
    for at, split in enumerate(splits):
        if split:
            whole = ranges.get(split[0], range(split[1]))
            chunk, rank = ceil_div(len(whole), mesh.size(at)), mesh.get_local_rank(at)
            ranges[split[0]] = whole[rank * chunk : (rank + 1) * chunk]
    return ranges


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _mesh_of(op: Any, arguments: dict[str, Any]) -> Any:
    mesh, *others = [x.device_mesh for x in tree_leaves(arguments) if isinstance(x, DTensor)]
    if any(other != mesh for other in others):
        raise ValueError(f"{op.name()}: the tensors are on different meshes, {[mesh, *others]}")
    return mesh


def run_on_shards(op: Any, arguments: dict[str, Any], rule: Rule) -> Any:
    """A plain tensor counts as replicated."""
    mesh = _mesh_of(op, arguments)
    whole = op(*tree_map_only(Tensor, _on_meta, list(arguments.values())))
    splits = _splits(mesh, arguments, rule)

    def placements(tensor: Tensor, labels: Labels, otherwise: Any) -> list[Any]:
        dims = [split and _dim(tensor, labels, split[0]) for split in splits]
        return [
            Replicate() if not split else otherwise if dim is None else Shard(dim)
            for split, dim in zip(splits, dims, strict=True)
        ]

    def local(tensor: Any, labels: Labels) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        tensor = tensor.detach()  # autograd has already recorded the op
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, run_check=False)
        return tensor.redistribute(mesh, placements(tensor, labels, Replicate())).to_local()

    with torch.no_grad():
        shards = {
            name: tree_map(lambda x, name=name: local(x, rule.inputs.get(name, "")), value)  # type: ignore[misc]
            for name, value in arguments.items()
        }
        found = rule.run(shards, _own_ranges(mesh, splits)) if rule.run else op(*shards.values())
        results = [
            DTensor.from_local(
                shard, mesh, placements(t, labels, Partial()), shape=t.shape, stride=t.stride()
            )
            for shard, t, labels in zip(
                *map(tree_leaves, (found, whole)), rule.outputs, strict=True
            )
        ]
    return results[0] if isinstance(whole, Tensor) else type(whole)(results)
