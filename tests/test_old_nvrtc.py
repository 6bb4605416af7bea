"""One kernel of each kind, with each NVRTC that a PyTorch which we accept may bring."""

import re

import pytest
import torch

from tests import kernels, old_nvrtc, sass
from tests.attention import catalogue
from tests.attention.planning import A100, B200, B300, H100, empty_call, planned, planned_backward
from tests.attention.test_compiled_kernels import OPTIONS
from tests.integer.test_compiled_kernels import product
from tests.kernels import meta
from tests.mx import test_compiled_kernels as mx
from torchext.integer import product_plan, quantize_plan
from torchext.mx import grouped_plan, rows_plan, training_plan
from torchext.runtime import compiler, device

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
RTX_5090 = device.Gpu("RTX 5090", (12, 0), 170, 99 * 1024)
VERSIONS = [(12, 6), (12, 8), (12, 9)]
X, OFFS = meta(BF16, 999, 1024), meta(torch.int32, 8)
TRANSPOSED = X._replace(shape=(1024, 999), strides=(1, 1024))


def with_everything():
    mods = catalogue.make("score", "alibi", "cpu") | catalogue.make("mask", "documents", "cpu")
    options = {name: value for each in OPTIONS.values() for name, value in each.items()}
    return empty_call(dim=64, **mods)._replace(**options)


# The GPUs for which each differs, and its plan.
KINDS = {
    "forward": ([H100, A100, B200, B300, RTX_5090], lambda gpu: planned(empty_call(), gpu)),
    "forward with mods": ([H100, B200], lambda gpu: planned(with_everything(), gpu)),
    "forward in FP8": ([H100, B200], lambda gpu: planned(empty_call(dtype=FP8), gpu)),
    "wide forward in FP8": ([H100], lambda gpu: planned(empty_call(dim=256, dtype=FP8), gpu)),
    "decoding": ([H100, RTX_5090], lambda gpu: planned(empty_call((1, 4, 1, 9999)), gpu)),
    "backward": ([H100, A100], lambda gpu: planned_backward(empty_call(), gpu)),
    "int8": ([H100, A100, B200], lambda gpu: product_plan.plan(gpu, product("scaled", 4096))),
    "limbs": ([H100], lambda gpu: product_plan.plan(gpu, product("int16", 4096))),
    "int8 quantising": ([H100], lambda gpu: quantize_plan.plan(gpu, X, None)),
    "MX": ([H100, A100, B200, B300], lambda gpu: mx.planned(gpu, 4, "mxfp8", "mxfp4")),
    "fast MX": ([H100], lambda gpu: mx.planned(gpu, 64, "mxfp8", "mxfp8", fast=True)),
    "grouped": ([H100, A100], lambda gpu: grouped_plan.outer(gpu, TRANSPOSED, X, OFFS, BF16)),
    "MX training": ([H100], lambda gpu: training_plan.plan(gpu, X, meta(BF16, 8, 1024, 64), OFFS)),
    "MX quantising": (
        [H100, B200],
        lambda gpu: rows_plan.quantize(gpu, X, None, "mxfp4", "rceil", True),
    ),
    "MX columns": ([H100], lambda gpu: rows_plan.round_columns(gpu, X, OFFS)),
}


def _cases():
    for kind, (gpus, _) in KINDS.items():
        for gpu in gpus:
            oldest = device.oldest_nvrtc(gpu.capability)
            for version in VERSIONS[VERSIONS.index(oldest) :]:
                marks = [pytest.mark.gpu_or_every_case] * (version != oldest)
                name = f"{kind}-{gpu.target}-{version[0]}.{version[1]}"
                yield pytest.param(kind, gpu, version, marks=marks, id=name)


@pytest.mark.skipif(not old_nvrtc.FOLDER.exists(), reason="`make test` installs the old NVRTCs")
@pytest.mark.parametrize(("kind", "gpu", "version"), list(_cases()))
def test_it_compiles_with_no_serialised_product(kind, gpu, version):
    for launch in KINDS[kind][1](gpu).launches:
        with old_nvrtc.using(version):
            compiled = kernels.compiled(launch.kernel)
        assert f"release {version[0]}.{version[1]}" in compiled.ptx
        assert not re.search(r"C75\d\d", compiled.log), compiled.log
        if launch.kernel.name.endswith("_sm90"):
            assert not sass.overwritten_wgmma_operands(sass.disassemble(compiled.cubin))


def test_every_tensor_core_kernel_has_a_kind():
    plans = (plan(gpu) for gpus, plan in KINDS.values() for gpu in gpus)
    code = "".join(launch.kernel.code for plan in plans for launch in plan.launches)
    for path, text in compiler.headers().items():
        if path.startswith("sm") and b"void run(const Params&" in text:
            assert f'"{path}"' in code, path
