"""A small language model learns English text, on our attention and on PyTorch's."""

import math
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchext

BATCH, LENGTH, HEADS, WIDTH, STEPS = 8, 512, 4, 256, 200


def ours(q, k, v, table, documents):
    def same_document(b, h, q, kv):
        return (documents[b, q] == documents[b, kv]) & (q >= kv)

    mask = torchext.create_block_mask(same_document, BATCH, None, LENGTH, LENGTH)
    return torchext.flex_attention(q, k, v, lambda s, b, h, q, kv: s + table[h, q - kv], mask)


def pytorchs(q, k, v, table, documents):
    distance = torch.arange(LENGTH, device="cuda")[:, None] - torch.arange(LENGTH, device="cuda")
    visible = (documents[:, None, :, None] == documents[:, None, None]) & (distance >= 0)
    return F.scaled_dot_product_attention(
        q, k, v, torch.where(visible, table[:, distance], -math.inf)
    )


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(HEADS, LENGTH))  # the only sense of position
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, attend, documents):
        qkv = self.qkv(x).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(*qkv, 50 * self.table, documents).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def train(attend):
    """Returns the losses, and the first layer's table. A paragraph is a document."""
    paragraphs = [p.encode() for text in topics.values() for p in text.split("\n\n") if p]
    text = torch.tensor(list(b"".join(paragraphs)), device="cuda")
    documents = torch.repeat_interleave(torch.tensor(list(map(len, paragraphs)))).cuda()
    torch.manual_seed(0)
    model = nn.ModuleList(
        [nn.Embedding(256, WIDTH), Layer(), Layer(), nn.Linear(WIDTH, 256)]
    ).cuda()
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(STEPS):
        at = (torch.randint(len(text) - LENGTH - 1, (BATCH, 1)) + torch.arange(LENGTH)).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            x = model[0](text[at])
            for layer in model[1:3]:
                x = layer(x, attend, documents[at])
            loss = F.cross_entropy(model[3](x).flatten(0, 1), text[at + 1].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), model[1].table.detach()


@pytest.mark.only_on("gpu")
def test_the_loss_follows_pytorchs(kernel_device, op_runs):
    (losses, table), (expected, expected_table) = train(ours), train(pytorchs)
    assert len(op_runs) == STEPS * 2 * 3  # in each layer a mask, a forward and a backward
    print(f"last losses {losses[-10:].mean():.4f} and {expected[-10:].mean():.4f}", end=", ")
    print(f"largest difference {(losses - expected).abs().max():.4f}")
    assert expected[-10:].mean() < 0.5 * expected[0]
    torch.testing.assert_close(losses, expected, rtol=0.01, atol=0)
    assert (table - expected_table)[:, :32].norm() < 0.1 * expected_table[:, :32].norm()
