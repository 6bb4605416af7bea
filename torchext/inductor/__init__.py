"""`torch.compile(backend="ext")`: swaps in our ops, and leaves the rest to Inductor."""

from torchext.inductor.compile import backend

__all__ = ["backend"]
