"""Hand-written CUDA kernels as `torch.ops.ext.*`, and `torch.compile(backend="ext")`."""

import importlib
from typing import TYPE_CHECKING, Any

from torchext.attention.api import flex_attention
from torchext.attention.block_mask import create_block_mask
from torchext.attention.merge import merge_attention
from torchext.attention.paged.api import append_kv, paged_attention
from torchext.attention.paged.sharing import shared_schedule
from torchext.attention.varlen import varlen_attention
from torchext.gemm.api import mx_grouped_mm
from torchext.gemm.quantized_linear import QuantizedLinear
from torchext.integrations import flash_registry as _flash_registry  # noqa: F401
from torchext.integrations import register_when_imported as _register_when_imported
from torchext.moe import composite as _composite  # noqa: F401
from torchext.moe.api import moe
from torchext.moe.experts import MXExperts
from torchext.moe.quantized_experts import QuantizedExperts
from torchext.quant.api import mx_fold

if TYPE_CHECKING:
    from torchext.checkpoints.convert import quantize
    from torchext.checkpoints.pretrained import from_pretrained
    from torchext.inductor.explain import explain
    from torchext.inductor.patch import patch_inductor

__version__ = "0.1.0"
__all__ = [
    "MXExperts",
    "QuantizedExperts",
    "QuantizedLinear",
    "append_kv",
    "create_block_mask",
    "explain",
    "flex_attention",
    "from_pretrained",
    "merge_attention",
    "moe",
    "mx_fold",
    "mx_grouped_mm",
    "paged_attention",
    "patch_inductor",
    "quantize",
    "shared_schedule",
    "varlen_attention",
]


# These need PyTorch's compiler or transformers, which take seconds to import.
_LAZY = {
    "explain": "inductor.explain",
    "from_pretrained": "checkpoints.pretrained",
    "patch_inductor": "inductor.patch",
    "quantize": "checkpoints.convert",
}


def __getattr__(name: str) -> Any:
    if name == "inductor":
        return importlib.import_module("torchext.inductor")
    if name not in _LAZY:
        raise AttributeError(f"module 'torchext' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torchext.{_LAZY[name]}"), name)


_register_when_imported()
