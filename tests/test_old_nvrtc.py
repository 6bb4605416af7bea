"""Each kernel, with each NVRTC that a PyTorch which we accept may bring."""

import re
from unittest import mock

import pytest

from tests import kernels, old_nvrtc, sass
from tests.planning import A100, B200, B300, H100, RTX_5090
from tests.sim import simulate
from torchext.runtime import device, driver
from torchext.runtime.kernel import KERNELS
from torchext.runtime.op import OPS

VERSIONS = [(12, 6), (12, 8), (12, 9)]


def _cases():
    for kernel in KERNELS:
        for gpu in (H100, A100, B200, B300, RTX_5090):
            if gpu.generation in kernel.gpus:
                for version in VERSIONS[VERSIONS.index(device.oldest_nvrtc(gpu.capability)) :]:
                    name = f"{kernel.name}-{gpu.target}-{version[0]}.{version[1]}"
                    yield pytest.param(kernel, gpu, version, id=name)


def sources_of(kernel, gpu):
    """Those that its examples need. Nothing is compiled or run."""
    with (
        simulate(gpu.generation) as simulation,
        mock.patch.object(simulation, "gpu", gpu),
        mock.patch.object(driver, "prepare"),
        mock.patch.object(driver, "make_ready", wraps=driver.make_ready) as make_ready,
    ):
        for example in kernel.examples(gpu.sms):
            OPS[example.op](example.args)
    plans = [call.args[0] for call in make_ready.call_args_list]
    pairs = (pair for plan in plans for pair in zip(plan.kernels, plan.launches, strict=True))
    sources = {launch.source for kind, launch in pairs if kind is kernel}
    assert sources, f"no example reaches {kernel.name}"
    return sources


@pytest.mark.skipif(not old_nvrtc.FOLDER.exists(), reason="`make test` installs the old NVRTCs")
@pytest.mark.parametrize(("kernel", "gpu", "version"), list(_cases()))
@pytest.mark.one_in(24)
def test_it_compiles_with_no_serialised_wgmma(kernel, gpu, version):
    for source in sources_of(kernel, gpu):
        with old_nvrtc.using(version):
            compiled = kernels.compiled(source)
        assert f"release {version[0]}.{version[1]}" in compiled.ptx
        assert not re.search(r"C75\d\d", compiled.log), compiled.log
        if source.name.endswith(("_sm90", "_wide")):
            assert not sass.overwritten_wgmma_operands(sass.disassemble(compiled.cubin))
