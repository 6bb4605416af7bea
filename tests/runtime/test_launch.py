import ctypes
import dataclasses

import pytest
import torch

from tests.kernels import target_of
from torchext.runtime import driver
from torchext.runtime.compiler import KernelSource, entry_point
from torchext.runtime.launch import (
    FloatArgument,
    IntArgument,
    Launch,
    Pointer,
    TensorMap,
    f32,
    i32,
    lay_out,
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

    layout = lay_out((*i32(5), (Pointer(3), *i32(-2)), (), f32(1.5)))
    assert bytes(layout.data) == bytes(Outer(5, Inner(None, -2), 0, 1.5))
    assert layout.slots == [(Outer.inner.offset, Pointer(3))]


def test_a_tensor_map_is_aligned_to_64_bytes():
    layout = lay_out((*i32(1), TensorMap(0, 2, (8,), (), (8,)), *i32(2)))
    assert layout.slots[0][0] == 64 and len(layout.data) == 256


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
    assert TensorMap(0, element_bytes, sizes, byte_strides, sizes).is_small == is_small


def test_a_signature_tells_layouts_apart_but_not_addresses():
    tensor = torch.zeros(9, 8)[:8]
    shifted = tensor.as_strided((8, 8), (8, 1), 1)
    others = [tensor.T, tensor[:4], tensor.view(torch.int32), tensor[None], shifted, None]
    assert len({driver.signature([t])[0] for t in (tensor, *others)}) == 1 + len(others)
    assert driver.signature([tensor.clone()])[0] == driver.signature([tensor])[0]
    assert driver.signature([tensor, None, shifted])[1] == [tensor.data_ptr(), shifted.data_ptr()]


KERNEL = """
struct Sum {
  struct Params { double* out; int fixed; long long whole; double real; };
  static __device__ void run(const Params& p) { *p.out = p.fixed + p.whole + p.real; }
};
"""
SOURCE = KernelSource("sum", KERNEL + entry_point("sum", "Sum", 32), "sm_90a")


def test_slots_are_filled_on_each_run(kernel_device):
    parameter = (Pointer(1), *i32(100), IntArgument(1), FloatArgument(0))
    ready = driver.prepare(
        Launch(dataclasses.replace(SOURCE, target=target_of(kernel_device)), 1, 32, 0, parameter), 0
    )
    out = driver.empty((1,), (1,), torch.float64, torch.empty(0, device=kernel_device).device.index)
    for whole in (-(2**40), 7):
        ready.run(driver.current_stream(0), [0, out.data_ptr()], [0, whole], [0.5])
        assert out.item() == 100.5 + whole


@pytest.mark.gpu
def test_a_parameter_of_the_wrong_size_is_refused():
    ready = driver.prepare(Launch(SOURCE, 1, 32, 0, (Pointer(0),)), 0)
    with pytest.raises(RuntimeError, match="8 bytes of parameters, but its kernel takes 32"):
        ready.run(0, [0], [], [])
