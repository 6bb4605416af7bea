"""Compiles the ragged products' tiles, and reads the compiler's reports."""

import json
import re

import pytest
import torch

from tests import kernels
from tests.planning import A100, H100, L4, meta, plan_of
from torchext.gemm.grouped_args import QuantizedGemmArgs, RaggedMatmulArgs, RaggedOuterArgs
from torchext.quant.formats import FORMATS, SCALED_FORMATS
from torchext.quant.swizzle import padded_rows

BF16, U8 = torch.bfloat16, torch.uint8
E, N, K = 8, 1024, 1024


def planned(gpu, mean, x_kind, w_kind, fast=False):
    """With the options of test_ragged_matmul.py, whose kernels these share."""
    m, x_scale, w_scale, w = E * mean, None, None, meta(BF16, E, N, K)
    if format := FORMATS.get(x_kind):
        x, x_scale = meta(format.dtype, m, K // format.per_byte), meta(U8, m + 128 * E, K // 32)
    else:
        x = meta(x_kind, m, K)
    if format := FORMATS.get(w_kind):
        w, w_scale = meta(format.dtype, E, N, K // format.per_byte), meta(U8, E, N * K // 32)
    bias = None if fast or mean > 100 else meta(BF16, E, N)
    call = RaggedMatmulArgs(x, w.mT, meta(torch.int32, E), x_scale, w_scale, bias, fast=fast)
    return plan_of("ragged_matmul", call.replace(out_dtype=torch.float32 if fast else None), gpu)


def assert_compiles_cleanly(plan, gpu):
    """A loader that is down to 32 registers may keep two values in memory."""
    for launch in plan.launches:
        log = kernels.compiled(launch.source).log
        assert not re.search(r"C75\d\d|warning", log), log
        assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 8, log
        assert launch.grid.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("gpu", "mean"),
    [(H100, 4), (H100, 64), (H100, 512), (A100, 4), (L4, 64)],
    ids=lambda x: getattr(x, "name", x),
)
@pytest.mark.parametrize("kinds", [(BF16, "mxfp4"), ("mxfp8", "mxfp8"), (BF16, BF16)], ids=str)
def test_the_exact_route(gpu, mean, kinds):
    assert_compiles_cleanly(planned(gpu, mean, *kinds), gpu)


@pytest.mark.parametrize("mean", [64, 512])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_the_fast_route(format, mean):
    assert_compiles_cleanly(planned(H100, mean, "mxfp8", format, fast=True), H100)


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
def test_the_weight_gradient(gpu):
    call = RaggedOuterArgs(meta(BF16, 999, K).T, meta(BF16, 999, N), meta(torch.int32, E))
    assert_compiles_cleanly(plan_of("ragged_outer", call, gpu), gpu)


@pytest.mark.parametrize("is_k_grouped", [False, True])
def test_the_gemms_of_training(is_k_grouped):
    x = meta(BF16, 999, K)
    a, b = (x.T, x) if is_k_grouped else (x, meta(BF16, E, K, N))
    call = QuantizedGemmArgs(a, b, meta(torch.int32, E), fast=True)
    assert_compiles_cleanly(plan_of("mx_quantized_product", call), H100)


def dense_layer(format, rows, n, k):
    kind = (FORMATS | SCALED_FORMATS)[format]
    w = meta(kind.dtype, 1, n, k // kind.per_byte)
    scales = meta(U8, 1, padded_rows(n) * k // 32 * kind.scale_words)
    call = RaggedMatmulArgs(meta(BF16, rows, k), w.mT, meta(torch.int32, 1), w_scale=scales)
    if format in SCALED_FORMATS:
        call = call.replace(format=format, row_scale=meta(torch.float32, 1, n))
    return plan_of("ragged_matmul", call)


@pytest.mark.parametrize("rows", [32, 64, 128])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int4_g128"])
def test_a_large_layer_by_reordered_tokens(format, rows):
    plan = dense_layer(format, rows, 14336, 4096)
    assert plan.launches[0].source.name == "ext_mx_reorder_tokens"
    assert_compiles_cleanly(plan, H100)


@pytest.mark.parametrize(
    ("rows", "n", "tokens"), [(4096, 4096, 256), (600, 14336, 256), (3550, 2440, 192)]
)
def test_smaller_tiles_only_where_they_fill_the_last_wave(rows, n, tokens):
    (launch,) = dense_layer("mxfp4", rows, n, 4096).launches
    assert json.loads(launch.source.config)["kTokens"] == tokens
