"""Hand-written CUDA kernels as `torch.ops.ext.*`, and `torch.compile(backend="ext")`."""

import torchext.integer.op  # noqa: F401
from torchext.attention.block_mask import create_block_mask
from torchext.attention.flex import flex_attention
from torchext.inductor.explain import explain
from torchext.integrations import register_when_imported as _register_when_imported
from torchext.mx.experts import MXExperts
from torchext.mx.folding import mx_fold
from torchext.mx.training import mx_grouped_mm

__all__ = [
    "MXExperts",
    "create_block_mask",
    "explain",
    "flex_attention",
    "mx_fold",
    "mx_grouped_mm",
]

_register_when_imported()
