"""Divides the backward into passes whose accumulators fit in registers.

One pass gives all three gradients in five MMAs, but adds dQ in an order that varies. Giving dV a
pass of its own takes six MMAs, giving dQ one takes seven, and giving both one takes eight.
"""

from typing import NamedTuple


class Pass(NamedTuple):
    """The gradients that one launch computes."""

    dq: bool = False
    dk: bool = False
    dv: bool = False

    @property
    def name(self) -> str:
        return "".join(name for name in self._fields if getattr(self, name))

    @property
    def kv_stationary(self) -> bool:
        """Whether a tile of keys stays resident, and queries stream past it."""
        return self.dk or self.dv

    @property
    def has_qk_gradient(self) -> bool:
        """Whether it accumulates dK, or else dQ, in registers."""
        return self.dk or self.dq

    @property
    def fuses_dq(self) -> bool:
        """Whether it adds dQ to an accumulator in global memory."""
        return self.dq and self.dk


class Division(NamedTuple):
    passes: tuple[Pass, ...]
    least_columns: int = 64  # narrower steps would be slower than another pass


DQ, DK, DV = Pass(dq=True), Pass(dk=True), Pass(dv=True)
ONE_PASS = Division((Pass(dq=True, dk=True, dv=True),))
SEPARATE_DV = Division((Pass(dq=True, dk=True), DV))
SEPARATE_DQ = Division((Pass(dk=True, dv=True), DQ))
# Passes overlap, so the shortest comes last.
ALL_SEPARATE = Division((DK, DQ, DV), least_columns=32)
