"""The released names of what is in torchext/moe/experts.py."""

from torchext.moe.experts import GPT_OSS, SILU, MXExperts, _Projection

__all__ = ["GPT_OSS", "SILU", "MXExperts", "_Projection"]
