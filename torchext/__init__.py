"""Hand-written CUDA kernels as `torch.ops.ext.*`, and `torch.compile(backend="ext")`."""

import torchext.integer.op  # noqa: F401
from torchext.attention.block_mask import create_block_mask
from torchext.attention.flex import flex_attention

__all__ = ["create_block_mask", "flex_attention"]
