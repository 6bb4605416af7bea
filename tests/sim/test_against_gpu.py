"""The same launches on the GPU and in the simulator."""

import pytest
import torch

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import assert_accurate, random_qkv
from tests.kernels import target_of
from tests.sim import SimulationError, probes, simulate
from tests.sim.probes import scalar_forms
from torchext.runtime.compiler import KernelSource
from torchext.runtime.params import Pointer, TensorMap


def on_both(function, *tensors):
    real = function(*(tensor.cuda() for tensor in tensors))
    with simulate("sm90") as simulation:
        simulated = function(*tensors)
    assert simulation.launches
    return simulated, real


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("name", probes.EXPECTED)
def test_features(name):
    assert torch.equal(*on_both(lambda words: probes.run(name, words), probes.random_words(name)))


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("option", range(16))
def test_wgmma_layouts(option):
    words = probes.random_words("wgmma")
    assert torch.equal(*on_both(lambda words: probes.run("wgmma_layouts", words, option), words))


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("kind", probes.FP8_DATA)
def test_the_fp8_accumulator(kind):
    words = probes.fp8_words(kind)
    assert torch.equal(*on_both(lambda words: probes.run("wgmma_in_fp8", words), words))


@pytest.mark.only_on("gpu")
def test_scalar_forms():
    inputs = scalar_forms.random_inputs()
    results = on_both(scalar_forms.run, inputs)
    report = []
    for form, sources, ours, theirs in zip(scalar_forms.FORMS, inputs, *results, strict=True):
        for i in scalar_forms.differences(*form, ours, theirs).nonzero()[:2, 0]:
            values = [
                f"{x % 2**64:x}" for x in (*sources[:, i].tolist(), *map(int, (ours[i], theirs[i])))
            ]
            report.append(f"{form[0]} of {values[:4]}: {values[4]}, and on the GPU {values[5]}")
    assert not report, "\n".join(report)


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", ["alibi", "softcap"])
def test_attention(name, dim, dtype):
    def mods(device):
        torch.manual_seed(1)
        return catalogue.make("score", name, device) | catalogue.make("mask", "documents", device)

    def attend(q, k, v):
        return torchext.flex_attention(q, k, v, **mods(q.device), return_lse=True)

    tensors = random_qkv("cpu", catalogue.LENGTH, dim=dim, heads=catalogue.HEADS, dtype=dtype)
    for out, lse in on_both(attend, *tensors):
        assert_accurate((out.cpu(), lse.cpu()), *tensors, **mods("cpu"), tanh=name == "softcap")


@pytest.mark.only_on("gpu")
def test_attention_on_whole_numbers():
    """Equal weights on 256 keys make every step exact."""
    q, k, v = random_qkv("cpu", 300, 256, 128)
    tensors = q * 0, k, v.mul(20).round()
    simulated, real = on_both(lambda *t: torchext.flex_attention(*t).cpu(), *tensors)
    assert torch.equal(simulated, real)


GOOD_MAP = {"element_bytes": 2, "sizes": (64, 8), "byte_strides": (128,), "box": (64, 8)}
BAD_MAPS = {
    "a stride must be a multiple of 16": {"byte_strides": (136,)},
    "below 2\\^40": {"byte_strides": (2**40,)},
    "a size must be 1 to": {"sizes": (64, 0)},
    "a box's side must be 1 to 256": {"box": (64, 257)},
    "must be a multiple of 16 bytes": {"box": (60, 8)},
    "the rank must be 1 to 5": {"sizes": (64,) * 6, "byte_strides": (128,) * 5, "box": (8,) * 6},
}


@pytest.mark.parametrize("rule", BAD_MAPS)
def test_tensor_maps_that_the_driver_refuses(kernel_device, rule):
    code = """
        #include "sm90/ptx.cuh"
        extern "C" __global__ void nothing(ext::sm90::TensorMap) {}"""
    source = KernelSource("nothing", code, target_of(kernel_device))
    words = torch.zeros(256, dtype=torch.int32, device=kernel_device)
    probes.launch(source, TensorMap(base=Pointer(0), **GOOD_MAP), words, (1,))
    kind, message = (RuntimeError, "encode") if words.is_cuda else (SimulationError, rule)
    with pytest.raises(kind, match=message):
        probes.launch(source, TensorMap(base=Pointer(0), **GOOD_MAP | BAD_MAPS[rule]), words, (1,))
