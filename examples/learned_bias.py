"""Trains a relative position bias inside attention, until each query reads the third key back."""

import torch

import torchext

device = "cuda" if torch.cuda.is_available() else "cpu"
heads, length, window = 2, 256, 8
bias = torch.zeros(heads, window, device=device, requires_grad=True)
optimizer = torch.optim.Adam([bias], lr=0.3)


def in_window(b, h, q, kv):
    return (q >= kv) & (q - kv < window)


def with_bias(score, b, h, q, kv):
    return score + bias[h, q - kv]


mask = torchext.create_block_mask(in_window, None, None, length, length, device)
for step in range(40):
    q, k, v = torch.randn(3, 4, heads, length, 64, device=device, dtype=torch.bfloat16)
    out = torchext.flex_attention(q, k, v, with_bias, mask)
    loss = (out[:, :, 3:] - v[:, :, :-3]).float().square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        print(f"step {step + 1}: loss {loss.item():.4f}")
assert bias.argmax(1).tolist() == [3] * heads
