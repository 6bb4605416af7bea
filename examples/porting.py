"""One causal, windowed attention, as written for `flash_attn`, SDPA and FlexAttention."""

import torch
import torch.nn.functional as F

import torchext
from torchext.flash_attn import flash_attn_func  # was: from flash_attn import flash_attn_func

device = "cuda" if torch.cuda.is_available() else "cpu"
length, window = 256, 64
by_token = torch.randn(3, 2, length, 4, 64, device=device, dtype=torch.bfloat16)
q, k, v = by_token.transpose(2, 3)


def visible(b, h, i, j):
    return (j <= i) & (i - j <= window)


# SDPA's code stays as it is, and `torch.compile(model, backend="ext")` swaps it.
positions = torch.arange(length, device=device)
expected = F.scaled_dot_product_attention(q, k, v, visible(0, 0, positions[:, None], positions))

block_mask = torchext.create_block_mask(visible, None, None, length, length, device)
results = {
    "flash_attn": flash_attn_func(*by_token, causal=True, window_size=(window, 0)).transpose(1, 2),
    "FlexAttention": torchext.flex_attention(q, k, v, block_mask=block_mask),
    "a native window": torchext.flex_attention(q, k, v, window=(window, 0)),
}
for name, found in results.items():
    difference = (found - expected).norm() / expected.norm()
    print(f"{name}: differs from SDPA by {difference:.2g}")
    assert difference < 0.01
