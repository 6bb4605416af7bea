"""How several launches share out a call's groups, by marks that a kernel has set (groups.cuh)."""

from typing import NamedTuple

import torch

from torchext.runtime.launch import Field, i32
from torchext.runtime.planning import Placed, PlanBuilder, pointer

_DAMAGED, _UNFOLDED = 0x1, 0x100


class Route(NamedTuple):
    marks: Placed | None = None
    mask: int = 0
    wanted: int = 0

    def field(self) -> Field:
        return (pointer(self.marks), *i32(self.mask, self.wanted))


EVERY_GROUP = Route()


class Folded(NamedTuple):
    """The factors of folded operands, and the marks that folding leaves."""

    row_factors: Placed
    column_factors: Placed
    marks: Placed

    @classmethod
    def of(cls, builder: PlanBuilder, rows: int, padded_columns: int) -> "Folded":
        """A tile may read the factors of 128 more columns."""
        groups = builder.inputs["offs"].spec.shape[0]
        return cls(
            builder.workspace([rows], torch.float32),
            builder.workspace([groups * padded_columns + 128], torch.float32),
            builder.workspace([groups + 1], torch.int16, zeroed=True),
        )

    def damaged(self) -> Route:
        return Route(self.marks, _DAMAGED, _DAMAGED)

    def unharmed(self, has_unfolded_weights: bool = False) -> Route:
        return Route(self.marks, _DAMAGED | _UNFOLDED, _UNFOLDED * has_unfolded_weights)


def factor_fields(folded: Folded | None) -> tuple[Field, Field]:
    return pointer(folded and folded.row_factors), pointer(folded and folded.column_factors)
