"""The shapes at which PyTorch's own code was the faster on Hopper."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from torchext.attention.kernels.decode import MAX_QUERIES
from torchext.attention.limits import MAX_NARROW_DIM
from torchext.inductor.decisions import FasterAsItIs
from torchext.runtime.device import Gpu
from torchext.runtime.sizes import ceil_div

_TILE = 128
_LONG = 2048
_MOST_DIM_IN_TWO_PASSES = 192


def require_a_gain(
    gpu: Gpu, tensors: Sequence[Tensor], trains: bool, baseline: Literal["eager", "masked", "plain"]
) -> None:
    """Declines if the baseline is faster. Symbolic sizes may grow, and count as large."""
    (batch, heads, q_len, dim), (_, kv_heads, kv_len, _) = (each.shape for each in tensors[:2])
    if not all(isinstance(size, int) for size in (batch, heads, kv_heads, q_len, kv_len, dim)):
        return
    short = 16 if not trains else 64 if baseline == "plain" else 32
    if max(q_len, kv_len) <= short and batch * heads > 2 * gpu.sms:
        raise FasterAsItIs(f"{q_len} queries and {kv_len} keys would leave most of each tile empty")

    has_three_passes = trains and _MOST_DIM_IN_TWO_PASSES < dim <= MAX_NARROW_DIM
    is_brief = max(q_len, kv_len) <= 2 * _TILE and batch * heads * ceil_div(q_len, _TILE) <= gpu.sms
    if baseline == "plain" and has_three_passes and is_brief:
        raise FasterAsItIs(f"at dim {dim} its backward would be three launches of a few steps each")

    def require_enough_tiles(tiles: int, length: int) -> None:
        if 8 * tiles <= gpu.sms and length >= _LONG:
            raise FasterAsItIs(f"its {tiles} long tiles would leave most of the GPU idle")

    # A forward tile of queries goes through all keys, and a backward tile of keys all queries.
    if baseline == "eager" and q_len > MAX_QUERIES:
        require_enough_tiles(batch * heads * ceil_div(q_len, _TILE), length=kv_len)
    if baseline == "eager" and trains:
        require_enough_tiles(batch * kv_heads * ceil_div(kv_len, _TILE), length=q_len)
