"""Runs an op on each rank's shards, given which of its tensors' dimensions belong together."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torchext.runtime.args import OpArgs, signature_of
from torchext.runtime.op import Op
from torchext.runtime.sizes import ceil_div
from torchext.runtime.torch_private import tree_map_only

# For a tensor's last dimensions, or its first if they end in an ellipsis. "." is never split.
Labels = Sequence[Hashable]
Ranges = dict[Hashable, range]  # a rank's share of each label that is split


class Rule(NamedTuple):
    inputs: dict[str, Labels]  # by argument; the first that is sharded decides
    outputs: Sequence[Labels]  # of as many results as the op may have
    splittable: Labels
    run: Callable[[Op[Any], Any, Ranges], Sequence[Tensor]] = lambda op, local, ranges: op(local)


def declared_labels(
    args: OpArgs[Tensor], first: Sequence[str] = (), leading_dims: int = 0
) -> dict[str, Labels]:
    """Returns the labels of the record's TensorArgs. Leading dimensions get numbers."""
    declared = signature_of(type(args)).tensor_args
    special: dict[str, Labels] = {"*": range(leading_dims), "+": [...]}
    return {
        name: [label for letter in declared[name].dims for label in special.get(letter, [letter])]
        for name in (*first, *declared)
    }


def _dim(tensor: Tensor, labels: Labels, label: Hashable) -> int | None:
    """Returns the dimension with that label, or None if the tensor is broadcast over it."""
    if label not in (labels := list(labels)):
        return None
    dim = labels.index(label) + (0 if labels[-1] is ... else tensor.ndim - len(labels))
    return dim if dim >= 0 and tensor.shape[dim] != 1 else None


def _splits(mesh: Any, args: OpArgs[Tensor], rule: Rule) -> list[tuple[Hashable, int] | None]:
    """Returns, for each dimension of the mesh, the label that it splits and that label's size."""
    found: list[tuple[Hashable, int] | None] = [None] * mesh.ndim
    for name, labels in reversed(rule.inputs.items()):
        tensor: Any = getattr(args, name, None)
        for at, placement in enumerate(getattr(tensor, "placements", ())):
            for label in rule.splittable:
                if type(placement) is Shard and _dim(tensor, labels, label) == placement.dim:
                    found[at] = label, tensor.shape[placement.dim]
    return found


def _own_ranges(mesh: Any, splits: list[Any]) -> Ranges:
    ranges: Ranges = {}
    for at, split in enumerate(splits):
        if split:
            whole = ranges.get(split[0], range(split[1]))
            chunk, rank = ceil_div(len(whole), mesh.size(at)), mesh.get_local_rank(at)
            ranges[split[0]] = whole[rank * chunk : (rank + 1) * chunk]
    return ranges


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _mesh_of(op: Op[Any], args: OpArgs[Tensor]) -> Any:
    mesh, *others = [x.device_mesh for x in args.tensors().values() if isinstance(x, DTensor)]
    if any(other != mesh for other in others):
        raise ValueError(f"ext::{op.name}: the tensors are on different meshes, {[mesh, *others]}")
    return mesh


def run_on_shards(op: Op[Any], args: OpArgs[Tensor], rule: Rule) -> list[DTensor]:
    """Redistributes the tensors by the rule, and runs the op. A plain one counts as replicated."""
    mesh = _mesh_of(op, args)
    whole = op(args.map_tensors(_on_meta))
    splits = _splits(mesh, args, rule)

    def placements(tensor: Tensor, labels: Labels, otherwise: Any) -> list[Any]:
        dims = [split and _dim(tensor, labels, split[0]) for split in splits]
        return [
            Replicate() if not split else otherwise if dim is None else Shard(dim)
            for split, dim in zip(splits, dims, strict=True)
        ]

    def local(tensor: Any, labels: Labels) -> Tensor:
        tensor = tensor.detach()  # autograd has already recorded the op
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, run_check=False)
        return tensor.redistribute(mesh, placements(tensor, labels, Replicate())).to_local()

    with torch.no_grad():
        shards = {
            name: tree_map_only(
                Tensor, functools.partial(local, labels=rule.inputs.get(name, "")), x
            )
            for name, x in vars(args).items()
        }
        found = rule.run(op, args.replace(**shards), _own_ranges(mesh, splits))
        return [
            DTensor.from_local(
                shard, mesh, placements(t, labels, Partial()), shape=t.shape, stride=t.stride()
            )
            for shard, t, labels in zip(found, whole, rule.outputs[: len(whole)], strict=True)
        ]
