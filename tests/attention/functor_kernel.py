"""Runs a call's generated functors on every score, without the attention kernel around them."""

import torch

from tests.kernels import target_of
from tests.planning import H100, on_one_device
from tests.sim import probes
from torchext.attention.problem import Problem
from torchext.runtime import driver
from torchext.runtime.compiler import KernelSource
from torchext.runtime.kernel import Grid
from torchext.runtime.params import Pointer
from torchext.runtime.plan import Plan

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
    """Returns their C++ and their ModArgs, whose tables take the slots from 0 on."""
    tables = [on_one_device(t)._replace(slot=i) for i, t in enumerate(call.captures or ())]
    args = call.map_tensors(on_one_device).replace(captures=tables)
    problem = Problem(Plan(H100, args.q.device, first_buffer_slot=len(tables)), args)
    if wide:
        problem.needs_wide_indices = lambda: True
    prelude = '#include "attention/mod_math.cuh"\nusing namespace ext;\n'
    return prelude + problem.mod_definitions(
        *problem.forward_mods(streams=True)
    ), problem.mod_args()


def run_functor(call, logits, wide):
    code, mod_args = functors_of(call, wide)
    _, heads, rows, keys = logits.shape
    source = KernelSource(
        "functors",
        f"{code}enum {{ HEADS = {heads}, ROWS = {rows} }};{_KERNEL}",
        target_of(logits.device),
    )
    tables, device = [table.to(logits.device) for table in call.captures or ()], logits.device.index
    *_, addresses = driver.signature([*tables, logits])
    out = driver.empty(tuple(logits.shape), logits.stride(), torch.float32, device)
    params = {"in": Pointer(len(tables)), "out": Pointer(len(tables) + 1), "args": mod_args}
    grid = Grid(ctas=logits.numel() // keys, threads=keys)
    probes.run_launch(source, grid, params, [*addresses, out.data_ptr()], device, call.floats or ())
    return out.cpu()
