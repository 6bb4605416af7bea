"""Random programs mean the same after the swap. TORCHEXT_TEST_PROGRAMS sets how many there are."""

import math
import os
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.inductor.random_programs import random_inputs, random_program
from tests.inductor.swapping import Swapped, with_gradients
from torchext.attention import reference

pytestmark = [
    pytest.mark.filterwarnings("error:torchext"),
    pytest.mark.filterwarnings("ignore:An output with one or more elements was resized"),
]


def results_of(function, seed, trains):
    """On inputs of its own, which it may change."""
    torch.manual_seed(seed)
    inputs = random_inputs(trains)
    # The backward of SDPA's fused kernels is wrong in rows that a finite number hides.
    with sdpa_kernel(SDPBackend.MATH):
        return with_gradients(function, *inputs) + ([] if trains else inputs)


def check_program(seed):
    """Returns whether its attention was swapped."""
    function, source, trains = random_program(seed)
    swapped = Swapped(function, strict=False, fullgraph=False)
    with mock.patch.object(reference, "attend", wraps=reference.attend) as runs:
        found, expected = (results_of(each, seed, trains) for each in (swapped, function))
    tables = [table for run in runs.call_args_list for table in run.args[0].captures or ()]
    if not all((table < math.inf).all() for table in tables):
        # A score that minus infinity hides is not looked at, so infinity there gives no NaN.
        found[0] = found[0].masked_fill(expected[0].isnan(), math.nan)
    # Beside a NaN, which gradients are NaN depends on the blocks that are skipped.
    is_finite = all(each.isfinite().all() for each in expected)
    for ours, right in list(zip(found, expected, strict=True))[: None if is_finite else 1]:
        tolerance = 2e-4 * (1 + right.double().nan_to_num(0, 0, 0).abs().max().item())
        torch.testing.assert_close(
            ours, right, atol=tolerance, rtol=0, equal_nan=True, msg=lambda m: f"{m}\n{source}"
        )
    return bool(swapped.calls())


@pytest.mark.parametrize("first", range(0, int(os.environ.get("TORCHEXT_TEST_PROGRAMS", 200)), 50))
def test_random_programs(first):
    swaps = 0
    for seed in range(first, first + 50):
        torch.compiler.reset()
        swaps += check_program(seed)
    assert swaps >= 30
