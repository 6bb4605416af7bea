"""Rows that `offs` divides into groups, as csrc/common/groups.cuh has them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchext.runtime.checks import check_choice, check_rank
from torchext.runtime.params import I64, Struct
from torchext.runtime.tensor_meta import TensorMeta


def group_count(op: str, offs: TensorMeta) -> int:
    """Checks the offsets, and returns their number."""
    check_choice(op, "offs", offs.dtype, [torch.int32])
    check_rank(op, "offs", offs, "E")
    if offs.shape[0] == 0:
        raise ValueError(f"ext::{op}: offs is empty, but there must be at least one group")
    return offs.shape[0]


def group_bounds(offs: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Returns starts and ends. An offset counts as at least the one before, and at most `rows`."""
    ends = offs.long().clamp(0, rows).cummax(0).values
    return torch.cat([ends.new_zeros(1), ends[:-1]]), ends


def group_slices(offs: Tensor, rows: int) -> list[slice]:
    """Reads the bounds on the host."""
    starts, ends = group_bounds(offs, rows)
    return list(map(slice, starts.tolist(), ends.tolist()))


def groups_params(offs: TensorMeta | None, rows: int) -> Struct:
    return {
        "offsets": offs,
        "stride": I64(offs.broadcast_strides[0] if offs else 0),
        "count": offs.shape[0] if offs else 0,
        "rows": rows,
    }


class GroupFilter(NamedTuple):
    """Gives a launch the groups with `flags & mask == wanted`. An earlier launch sets the flags."""

    flags: TensorMeta | None = None
    mask: int = 0
    wanted: int = 0

    def params(self) -> Struct:
        return self._asdict()


EVERY_GROUP = GroupFilter()
