"""Trains a mixture-of-experts layer and its router, with fp32 weights under autocast."""

import torch
from torch import Tensor, nn

import torchext


class Experts(nn.Module):
    def __init__(self, experts: int = 8, hidden: int = 64, inner: int = 32) -> None:
        super().__init__()
        self.router = nn.Linear(hidden, experts, bias=False)
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * inner, hidden) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, inner) / inner**0.5)

    def forward(self, x: Tensor) -> Tensor:
        logits, ids = self.router(x).topk(2)
        return torchext.moe(x, self.gate_up, self.down, ids, logits.softmax(1))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layer, x = Experts().to(device), torch.randn(256, 64, device=device)
optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
losses = []
for _ in range(30):
    with torch.autocast(device, torch.bfloat16):
        loss = nn.functional.mse_loss(layer(x), x.abs())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
assert losses[-1] < losses[0] / 2
