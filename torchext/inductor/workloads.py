"""Names the classes of nodes and shapes that `python -m torchext tune` times.

A symbolic size may grow, and counts as large.
"""

from typing import Any, Literal

from torchext.attention.kernels.decode import MAX_QUERIES
from torchext.inductor.dynamo_graph import hint

AttentionNode = Literal["SDPA", "SDPA with a bias", "flex_attention"]
GemmNode = Literal["_int_mm", "_grouped_mm", "_scaled_mm", "_scaled_grouped_mm"]
HEAD_DIMS = 64, 128, 256, 512
FEW_ROWS = 128
# The major capabilities on which PyTorch has a fused kernel of its own.
_BASELINES = {"_grouped_mm": (10, 11), "_scaled_grouped_mm": (10, 11), "_scaled_mm": (10, 11, 12)}


def has_baseline(node: GemmNode, capability: tuple[int, int]) -> bool:
    return node not in _BASELINES or capability[0] in _BASELINES[node]


def _is_at_most(size: Any, limit: Any) -> bool:
    return isinstance(size, int) and size <= hint(limit)


def attention(node: AttentionNode, q_len: Any, dims: tuple[Any, Any], trains: bool) -> str:
    use = "training" if trains else "decoding" if _is_at_most(q_len, MAX_QUERIES) else "inference"
    widest = next(each for each in HEAD_DIMS if max(map(hint, dims)) <= each)
    return f"{node}, {use}, dim {widest}"


def gemm(node: GemmNode, rows: Any, groups: Any = 1) -> str:
    return f"{node}, {'few' if _is_at_most(rows, FEW_ROWS * groups) else 'many'} rows"


def weight_gradient(node: GemmNode) -> str:
    return f"{node}, weight gradient"
