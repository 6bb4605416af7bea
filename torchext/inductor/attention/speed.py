"""The shapes at which PyTorch's own code was the faster on an H200."""

from collections.abc import Sequence

from torch import Tensor

from torchext.attention.plans import decode
from torchext.inductor.decisions import FasterAsItIs
from torchext.runtime.device import Gpu
from torchext.runtime.specs import ceil_div

_TILE = 128
_LONG = 2048


def require_a_gain(gpu: Gpu, tensors: Sequence[Tensor], trains: bool, rival: str) -> None:
    """`rival` is "written", "masked" or "plain". Symbolic sizes may grow, and count as large."""
    (batch, heads, q_len, _), (_, kv_heads, kv_len, _) = (each.shape for each in tensors[:2])
    if not all(isinstance(size, int) for size in (batch, heads, kv_heads, q_len, kv_len)):
        return
    short = 16 if not trains else 64 if rival == "plain" else 32
    if max(q_len, kv_len) <= short and batch * heads > 2 * gpu.multiprocessors:
        raise FasterAsItIs(f"{q_len} queries and {kv_len} keys would leave most of each tile empty")
    # A forward tile of queries walks all keys, and a backward tile of keys all queries.
    walks = [(heads, q_len, kv_len)] * (q_len > decode.MOST_QUERIES)
    walks += [(kv_heads, kv_len, q_len)] * trains
    for count, rows, length in walks if rival == "written" else ():
        tiles = batch * count * ceil_div(rows, _TILE)
        if 8 * tiles <= gpu.multiprocessors and length >= _LONG:
            raise FasterAsItIs(f"its {tiles} long tiles would leave most of the GPU idle")
