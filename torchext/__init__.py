"""Hand-written CUDA kernels as `torch.ops.ext.*`, and `torch.compile(backend="ext")`."""

from typing import TYPE_CHECKING, Any

from torchext.attention.api import flex_attention
from torchext.attention.block_mask import create_block_mask
from torchext.attention.varlen import varlen_attention
from torchext.gemm.api import mx_grouped_mm
from torchext.integrations import register_when_imported as _register_when_imported
from torchext.moe.experts import MXExperts
from torchext.quant.api import mx_fold

if TYPE_CHECKING:
    from torchext.inductor.explain import explain

__version__ = "0.1.0"
__all__ = [
    "MXExperts",
    "create_block_mask",
    "explain",
    "flex_attention",
    "mx_fold",
    "mx_grouped_mm",
    "varlen_attention",
]


def __getattr__(name: str) -> Any:
    """Imports the backend when it is first asked for, since it needs PyTorch's compiler."""
    if name not in ("explain", "inductor"):
        raise AttributeError(f"module 'torchext' has no attribute {name!r}")
    from torchext.inductor.explain import explain

    return explain if name == "explain" else globals()[name]


_register_when_imported()
