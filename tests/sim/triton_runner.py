"""Compiles a Triton kernel without a GPU, and runs its PTX in the simulator."""

import struct

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from tests.sim import machine
from tests.sim.driver import COMPLETIONS

TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
}


def _type(argument):
    if isinstance(argument, tuple):
        tensor, block, *layout = argument
        return (
            f"tensordesc<{','.join([f'{TYPES[tensor.dtype]}{list(block)}', *map(repr, layout)])}>"
        )
    return "i32" if isinstance(argument, int) else f"*{TYPES[argument.dtype]}"


def _descriptor(tensor, layout):
    """A tensor map, then the shape and strides."""
    size, sizes = tensor.element_size(), list(tensor.shape[::-1])
    strides = [stride * size for stride in tensor.stride()[-2::-1]]
    if layout["fp4_padded"]:
        size, sizes[0] = 0, 2 * sizes[0]
    box, swizzle = layout["block_size"][::-1], [0, 32, 64, 128][layout["swizzle"]]
    encoded = machine.tensor_map(tensor.data_ptr(), size, sizes, strides, box, swizzle)
    sizes = [struct.pack("i", n) for n in tensor.shape]
    return [encoded, *sizes, *(struct.pack("q", n) for n in tensor.stride())]


def results(function, capability, grid, arguments, out, ctas=1, **constants):
    """Runs it under each kind of completion, with clusters of `ctas`.

    (tensor, block) stands for a tensor descriptor, and for Gluon (tensor, block, layout).
    """
    signature = dict(zip(function.arg_names, map(_type, arguments), strict=False))
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, t in enumerate(signature.values()) if "*" in t
    }
    source = (GluonASTSource if function.is_gluon() else ASTSource)(
        function, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    options = {"num_stages": 3, "num_ctas": ctas}
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    layouts, parameters, regions = iter(kernel.metadata.tensordesc_meta or ()), [], []
    for argument in arguments:
        if isinstance(argument, int):
            parameters.append(struct.pack("i", argument))
            continue
        tensor = argument[0] if isinstance(argument, tuple) else argument
        regions.append(machine.region(tensor, writable=tensor is out))
        address = [struct.pack("Q", tensor.data_ptr())]
        parameters += address if tensor is argument else _descriptor(tensor, next(layouts))
    parameters += [bytes(8)] * 2  # no scratch memory
    for seed, completion in enumerate(COMPLETIONS):
        out.untyped_storage().fill_(0xFF)
        sizes = (ctas * grid[0], *grid[1:]), 32 * kernel.metadata.num_warps, kernel.metadata.shared
        schedule = machine.Schedule(seed, completion, starved=(seed,), strict_order=False)
        machine.run(kernel.asm["ptx"], kernel.name, *sizes, parameters, regions, schedule)
        yield kernel.asm["ptx"]
