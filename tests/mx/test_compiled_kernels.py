"""Compiles the ragged products' tiles, and reads the compiler's reports."""

import re

import pytest
import torch

from tests import kernels
from tests.attention.planning import A100, H100, L4
from tests.kernels import meta
from torchext.mx import grouped_plan, product_plan, training_plan
from torchext.mx.formats import FORMATS
from torchext.mx.problem import Ragged

BF16, U8 = torch.bfloat16, torch.uint8
E, N, K = 8, 1024, 1024


def planned(gpu, mean, x_kind, w_kind, fast=False):
    """With the options of test_ragged_matmul.py, whose kernels these share."""
    m, x_scale, w_scale, w = E * mean, None, None, meta(BF16, E, N, K)
    x = meta(FORMATS[x_kind].dtype if x_kind in FORMATS else x_kind, m, K)
    if x_kind in FORMATS:
        x_scale = meta(U8, m + 128 * E, K // 32)
    if format := FORMATS.get(w_kind):
        w, w_scale = meta(format.dtype, E, N, K // format.per_byte), meta(U8, E, N * K // 32)
    w = w._replace(shape=(E, w.shape[2], N), strides=(w.strides[0], 1, w.strides[1]))
    bias = None if fast or mean > 100 else meta(BF16, E, N)
    call = Ragged(
        x, w, meta(torch.int32, E), x_scale, w_scale, bias, torch.float32 if fast else None, fast
    )
    return product_plan.plan(gpu, call)


def assert_compiles_cleanly(plan, gpu):
    """A loader that is down to 32 registers may keep two values in memory."""
    for launch in plan.launches:
        log = kernels.compiled(launch.kernel).log
        assert not re.search(r"C75\d\d|warning", log), log
        assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 8, log
        assert launch.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("gpu", "mean"),
    [(H100, 4), (H100, 64), (H100, 512), (A100, 4), (L4, 64)],
    ids=lambda x: getattr(x, "name", x),
)
@pytest.mark.parametrize("kinds", [(BF16, "mxfp4"), ("mxfp8", "mxfp8"), (BF16, BF16)], ids=str)
@pytest.mark.one_in(5)
def test_the_exact_route(gpu, mean, kinds):
    assert_compiles_cleanly(planned(gpu, mean, *kinds), gpu)


@pytest.mark.parametrize("mean", [64, 512])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
@pytest.mark.one_in(4)
def test_the_fast_route(format, mean):
    assert_compiles_cleanly(planned(H100, mean, "mxfp8", format, fast=True), H100)


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
def test_the_weight_gradient(gpu):
    a, b = meta(BF16, K, 999)._replace(strides=(1, K)), meta(BF16, 999, N)
    assert_compiles_cleanly(grouped_plan.outer(gpu, a, b, meta(torch.int32, E), BF16), gpu)


def test_the_products_of_training():
    x, offs = meta(BF16, 999, K), meta(torch.int32, E)
    for a, b in ((x, meta(BF16, E, K, N)), (x._replace(shape=(K, 999), strides=(1, K)), x)):
        assert_compiles_cleanly(training_plan.plan(H100, a, b, offs), H100)
