"""The rule must catch the faults that kernels really have."""

import pytest
import torch

from tests.attention.accuracy import assert_accurate, causal, random_qkv

FAULTS = {
    "one key too many": lambda q, k, v: (q, k, v, lambda b, h, q, kv: q + 1 >= kv, None),
    "scale 2% off": lambda q, k, v: (q, k, v, causal, 1.02 / 8),
    "two values swapped": lambda q, k, v: (q, k, v[:, :, [1, 0, *range(2, 200)]], causal, None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_the_rule(fault):
    q, k, v = random_qkv("cpu", 200)
    *tensors, mask, scale = FAULTS[fault](q, k, v)
    visible = mask(0, 0, torch.arange(200)[:, None], torch.arange(200))
    wrong = torch.nn.functional.scaled_dot_product_attention(*tensors, visible, scale=scale)
    with pytest.raises(AssertionError):
        assert_accurate(wrong, q, k, v, mask_mod=causal)
