"""Runs a call's generated functors on every score, without the attention kernel around them."""

import torch

from tests.attention.planning import H100
from tests.kernels import target_of
from torchext.attention.plans import forward, limits
from torchext.runtime import driver
from torchext.runtime.compiler import KernelSource
from torchext.runtime.launch import Launch, Pointer

_KERNEL = """
template <class Mod>
EXT_DEVICE float apply(const ModArgs& args, int b, int h, int q, int kv, float score) {
  const auto head = Mod::head(args, b, h);
  const Position at = {q, kv, kv - q, float(kv - q)};
  return Mod::apply(args, head, Mod::row(args, head, q), Mod::column(args, head, kv), score, at);
}

struct Params { const float* in; float* out; ModArgs args; };
extern "C" __global__ void functors(const __grid_constant__ Params p) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, kv = threadIdx.x;
  const int b = blockIdx.x / ROWS / HEADS, h = blockIdx.x / ROWS % HEADS, q = blockIdx.x % ROWS;
  p.out[i] = apply<MaskMod>(p.args, b, h, q, kv, apply<ScoreMod>(p.args, b, h, q, kv, p.in[i]));
}
"""


def functors_of(call, wide):
    """Their C++, and the Field of their arguments."""
    plan = forward.plan(H100, call.problem(), wide or limits.has_wide_ints(call.ints or ()))
    (launch,) = (each for each in plan.launches if "flex_attn" in each.kernel.name)
    code = launch.kernel.code
    prelude = '#include "common/mod_math.cuh"\nusing namespace ext;\n'
    return prelude + code[
        code.index("struct ModArgs") : code.index("struct Config")
    ], launch.parameter[-1]


def run_functor(call, products, wide):
    code, arguments = functors_of(call, wide)
    _, heads, rows, keys = products.shape
    source = KernelSource(
        "functors",
        f"{code}enum {{ HEADS = {heads}, ROWS = {rows} }};{_KERNEL}",
        target_of(products.device),
    )
    tables = [table.to(products.device) for table in call.captures or ()]
    _, (source_address, *table_addresses) = driver.signature([products, *tables])
    device = products.device.index
    out = driver.empty(tuple(products.shape), products.stride(), torch.float32, device)
    slots = [field[0].slot for field in arguments[: len(tables)]]
    addresses = [
        source_address,
        out.data_ptr(),
        *[0] * (min(slots, default=2) - 2),
        *table_addresses,
    ]
    launch = Launch(source, products.numel() // keys, keys, 0, (Pointer(0), Pointer(1), arguments))
    ready = driver.prepare(launch, device)
    ready.run(driver.current_stream(device), addresses, call.ints or (), call.floats or ())
    return out.cpu()
