"""Expert layers as people write them around `_grouped_mm`. Each step has several spellings."""

import torch
import torch.nn.functional as F


def grouped_mm(rows, weights, offs):
    return torch._grouped_mm(rows, weights.transpose(1, 2), offs=offs)


def _argsort(ids):
    order = ids.argsort(stable=True)
    return ids[order], order


def _named_sort(ids):
    found = ids.sort(dim=0)
    return found.values, found.indices


def _tokens(x, top_k):
    return torch.arange(len(x))[:, None].expand(-1, top_k).flatten()


def _scattered_counts(ids, experts):
    zeros = torch.zeros(experts, dtype=torch.int64)
    return zeros.scatter_add_(0, ids, torch.ones_like(ids)).cumsum(0).int()


def _gated(function):
    def activate(inputs):
        gate, up = inputs.chunk(2, dim=-1)
        return function(gate) * up

    return activate


def _sliced(inputs):
    half = inputs.shape[1] // 2
    return inputs[:, half:] * F.gelu(inputs[:, :half].float()).to(inputs.dtype)


def _gpt_oss(inputs):
    gate, up = inputs[..., ::2].clamp(min=None, max=3.0), inputs[..., 1::2].clamp(-3.0, 3.0)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def _clamped_halves(inputs):
    gate, up = inputs.unflatten(1, (2, -1)).unbind(1)
    return F.silu(gate.clamp(max=2)).mul_(up.clamp(min=-2, max=2))


def _by_inverse(rows, order, weights, x):
    rows = rows * weights.flatten()[order].unsqueeze(-1)
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(order.size(0), device=order.device)
    return rows[inverse].view(*weights.shape, -1).sum(dim=1)


def _by_index_copy(rows, order, weights, x):
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(*weights.shape, -1)
    return (rows * weights.unsqueeze(-1)).sum(dim=1)


def _by_setitem_and_bmm(rows, order, weights, x):
    unsorted = torch.zeros_like(rows)
    unsorted[order] = rows
    return torch.bmm(weights[:, None], unsorted.reshape(*weights.shape, -1).float()).squeeze(1)


def _by_argsort(rows, order, weights, x):
    rows = rows.index_select(0, order.argsort()) * weights.view(-1, 1)
    return rows.unflatten(0, weights.shape).sum(-2)


def _by_index_add(rows, order, weights, x):
    out = torch.zeros_like(x, dtype=torch.float32)
    out.index_add_(0, order // weights.shape[1], rows * weights.view(-1)[order][:, None])
    return out


def _onto_a_shared_expert(rows, order, weights, x):
    index = (order // weights.shape[1]).reshape(-1, 1).expand(-1, x.shape[1])
    rows = rows.float() * weights.flatten()[order].reshape(-1, 1)
    return x.float().tanh().scatter_add(dim=0, index=index, src=rows)


SPELLINGS = {
    "sort": {"sort": torch.sort, "argsort": _argsort, "by name": _named_sort},
    "gather": {
        "divided": lambda x, order, k: x[order // k],
        "index_select": lambda x, order, k: x.index_select(0, order.div(k, rounding_mode="floor")),
        "repeated": lambda x, order, k: x.repeat_interleave(k, dim=0)[order],
        "expanded": lambda x, order, k: x[_tokens(x, k)[order], :],
        "repeated range": lambda x, order, k: x[torch.arange(len(x)).repeat_interleave(k)[order]],
        "gather": lambda x, order, k: x.gather(0, (order // k)[:, None].expand(-1, x.shape[1])),
    },
    "offsets": {
        "histc": lambda ids, n: ids.float().histc(n, min=0, max=n - 1).cumsum(0, dtype=torch.int32),
        "scatter_add": _scattered_counts,
        "searchsorted": lambda ids, n: torch.searchsorted(ids, torch.arange(n), right=True).int(),
        "from the left": lambda ids, n: torch.searchsorted(ids, torch.arange(1, n + 1)).int(),
    },
    "activate": {
        "silu": _gated(F.silu),
        "sigmoid": _gated(lambda gate: gate.sigmoid() * gate),
        "gelu_tanh": _gated(lambda gate: F.gelu(gate, approximate="tanh")),
        "sliced gelu": _sliced,
        "gpt-oss": _gpt_oss,
        "clamped halves": _clamped_halves,
        "ungated relu2": lambda inputs: inputs.relu() ** 2,
    },
    "combine": {
        "inverse": _by_inverse,
        "index_copy": _by_index_copy,
        "setitem and bmm": _by_setitem_and_bmm,
        "argsort": _by_argsort,
        "index_add": _by_index_add,
        "scatter_add": _onto_a_shared_expert,
    },
}


def written_layer(multiply=grouped_mm, **steps):
    """Takes functions in place of each step's first spelling."""
    sort, gather, offsets, activate, combine = (
        steps.get(name) or next(iter(spellings.values())) for name, spellings in SPELLINGS.items()
    )

    def layer(x, gate_up, down, expert_ids, expert_weights, gate_up_bias=None, down_bias=None):
        ids, order = sort(expert_ids.flatten())
        offs = offsets(ids, len(down))

        def project(rows, weights, bias):
            results = multiply(rows, weights, offs)
            return results if bias is None else results + bias[ids]

        inputs = project(gather(x, order, expert_ids.shape[1]), gate_up, gate_up_bias)
        rows = project(activate(inputs), down, down_bias)
        return combine(rows, order, expert_weights, x).to(x.dtype)

    return layer
