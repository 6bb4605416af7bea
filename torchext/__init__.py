"""Hand-written CUDA kernels as `torch.ops.ext.*`, and `torch.compile(backend="ext")`."""

from torchext.attention.flex import flex_attention

__all__ = ["flex_attention"]
