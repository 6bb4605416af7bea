"""Random integer problems, and the rules that their results must meet."""

import torch

ops = torch.ops.ext
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]


def random_integers(device, dtype, *shape):
    """Of the type's whole range."""
    raw = torch.randint(256, (torch.Size(shape).numel() * 8 + 8,), dtype=torch.uint8)
    return raw.view(dtype)[: torch.Size(shape).numel()].view(shape).clone().to(device)


def random_layer(device, m, n, k):
    """The arguments of i8_scaled_dot up to the bias, with the weights stored [N, K]."""
    a, b = (random_integers(device, torch.int8, rows, k) for rows in (m, n))
    scales = (torch.rand(shape, device=device) / 64 for shape in ((m, 1), (n,)))
    return a, b.T, *scales, torch.randn(n, device=device).bfloat16()


def matmul(a, b, acc=None, dtype=None):
    """PyTorch's on the CPU, which has none for unsigned types wider than a byte."""
    dtype = dtype or a.dtype
    working = dtype if dtype in (*SIGNED, torch.uint8) else torch.int64
    product = a.cpu().to(working) @ b.cpu().to(working)
    return (product if acc is None else product + acc.cpu().to(working)).to(dtype)


def assert_equal(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape) and found.is_contiguous()
    assert torch.equal(found.cpu(), expected.cpu())


def assert_int_dot_is_exact(a, b, acc=None, dtype=None):
    assert_equal(ops.int_dot(a, b, acc, dtype), matmul(a, b, acc, dtype))


def assert_i8_dot_is_exact(a, b, acc=None):
    assert_equal(ops.i8_dot(a, b, acc), matmul(a, b, acc, torch.int32))


def assert_scaled_is_accurate(found, a, b, a_scale, b_scale, bias=None, a_zero_point=None):
    left = a.double() if a_zero_point is None else a.double() - a_zero_point.double()
    scaled = left @ b.double() * a_scale.double() * b_scale.double()
    bias = torch.zeros_like(scaled) if bias is None else bias.double()
    exact, kind = scaled + bias, torch.finfo(found.dtype)
    bound = kind.eps / 2 * exact.abs() + 2**-21 * (scaled.abs() + bias.abs()) + kind.tiny * kind.eps
    assert found.shape == exact.shape and found.is_contiguous()
    assert ((found.double() - exact).abs() <= bound).all()
