import ctypes
import dataclasses

import pytest
import torch

from tests import kernels
from tests.kernels import target_of
from tests.planning import meta, plan_of
from tests.sim import probes
from torchext.quant.args import Int8QuantizeArgs
from torchext.quant.kernels.int8_quantize import Int8Quantize
from torchext.runtime import driver
from torchext.runtime.compiler import KernelSource
from torchext.runtime.kernel import Grid
from torchext.runtime.params import I64, FloatArgument, Pointer, TensorMap, lay_out
from torchext.runtime.plan import Launch
from torchext.runtime.sizes import Tape


def tensor_map(element_bytes, sizes, byte_strides):
    return TensorMap(
        base=Pointer(0),
        element_bytes=element_bytes,
        sizes=sizes,
        byte_strides=byte_strides,
        box=sizes,
    )


def test_fields_are_laid_out_as_in_c():
    class Inner(ctypes.Structure):
        _fields_ = (("pointer", ctypes.c_void_p), ("count", ctypes.c_int))

    class Outer(ctypes.Structure):
        _fields_ = (
            ("first", ctypes.c_int),
            ("inner", Inner),
            ("empty", ctypes.c_char),
            ("last", ctypes.c_float),
        )

    inner = {"pointer": Pointer(1, offset=16), "count": -2}
    params = lay_out({"first": 5, "inner": inner, "empty": {}, "last": 1.5}).compile(tape := Tape())
    values, _ = tape.compile().evaluate(b"", [])
    assert params.filled(values, [0, 4096], []) == bytes(Outer(5, Inner(4112, -2), 0, 1.5))


def test_a_tensor_map_is_aligned_to_64_bytes():
    layout = lay_out([1, tensor_map(2, (8,), ()), 2])
    assert list(layout.tensor_maps) == [64] and layout.size == 256


MISTAKES = {
    "two members exchanged": lambda p: {n: p[n] for n in [*list(p)[:-2], "columns", "rows"]},
    "a member left out": lambda p: {n: p[n] for n in p if n != "columns"},
    "a float for an integer": lambda p: p | {"rows": 1.0},
    "an unknown name": lambda p: p | {"heads": 1},
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_params_that_do_not_match_the_struct_do_not_compile(mistake, monkeypatch):
    right = Int8Quantize.params
    monkeypatch.setattr(Int8Quantize, "params", lambda self: MISTAKES[mistake](right(self)))
    (launch,) = plan_of("i8_quantize", Int8QuantizeArgs(meta(torch.float32, 4, 8))).launches
    with pytest.raises(
        RuntimeError, match=r"static assertion failed|has no member|more elements than"
    ):
        kernels.ptx(launch.source)


@pytest.mark.parametrize(
    ("element_bytes", "sizes", "byte_strides", "is_small"),
    [
        (2, (64, 1023), (128,), True),
        (2, (64, 1024), (128,), False),
        (2, (64, 400), (384,), False),  # a view of a fused QKV counts with its gaps
        (2, (64, 100, 5000), (128, 0), True),  # and a broadcast only once
        (0, (256, 1023), (128,), True),  # nibbles
    ],
)
def test_which_tensor_maps_get_blackwells_workaround(element_bytes, sizes, byte_strides, is_small):
    assert (tensor_map(element_bytes, sizes, byte_strides).span < 128 * 1024) == is_small


def test_a_signature_tells_layouts_apart_but_not_addresses():
    tensor = torch.zeros(9, 8)[:8]
    shifted = tensor.as_strided((8, 8), (8, 1), 1)
    others = [tensor.T, tensor[:4], tensor.view(torch.int32), tensor[None], shifted, None]
    assert len({driver.signature([t])[:2] for t in (tensor, *others)}) == 1 + len(others)
    assert driver.signature([tensor.clone()])[:2] == driver.signature([tensor])[:2]
    assert driver.signature([tensor, None, shifted])[2] == [tensor.data_ptr(), shifted.data_ptr()]


KERNEL = """
struct Params { double* out; int fixed; long long whole; double real; };
extern "C" __global__ void sum(const __grid_constant__ Params p) {
  *p.out = p.fixed + p.whole + p.real;
}
"""
SOURCE = KernelSource("sum", KERNEL, "sm_90a")


def test_sizes_and_addresses_are_filled_in_on_each_run(kernel_device):
    tape, source = Tape([1]), dataclasses.replace(SOURCE, target=target_of(kernel_device))
    params = [Pointer(1), 100, I64(2 * tape.inputs[0]), FloatArgument(0)]
    ready = driver.prepare(Launch(source, Grid(ctas=1, threads=32), lay_out(params)), tape, 0)
    formulas = tape.compile()
    out = driver.empty((1,), (1,), torch.float64, torch.empty(0, device=kernel_device).device.index)
    for whole in (-(2**40), 7):
        values, _ = formulas.evaluate(b"", [whole])
        ready.run(driver.current_stream(0), values, [0, out.data_ptr()], [0.5])
        assert out.item() == 100.5 + 2 * whole


@pytest.mark.only_on("gpu")
def test_params_of_the_wrong_size_are_refused():
    with pytest.raises(RuntimeError, match="8 bytes of parameters, but its kernel takes 32"):
        probes.run_launch(SOURCE, Grid(ctas=1, threads=32), Pointer(0), [0], device=0)
