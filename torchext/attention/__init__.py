"""Programmable attention: `torch.ops.ext.flex_attn` and `torchext.flex_attention`."""
