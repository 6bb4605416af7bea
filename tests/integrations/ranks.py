"""What each process checks against the result of one. They run the ops' definitions."""

import copy
import datetime
import json
import sys
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.debugging import aot_eager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import torchext
from torchext.attention import reference
from torchext.inductor import decisions
from torchext.inductor.attention import swap_attention
from torchext.inductor.settings import Settings

ops = torch.ops.ext
R, S = Replicate(), Shard
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def compare(mesh, function, tensors, placements, result, gradients=None, tolerance=1e-5):
    """A placement of None leaves a tensor plain. Checks where results and gradients lie, too."""

    def run(tensors):
        out = function(*tensors)
        leaves = [x for x in tensors if x.requires_grad]
        if not leaves:
            return [out]
        d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
        if isinstance(out, DTensor):
            d_out = distribute_tensor(d_out, mesh, [R] * mesh.ndim)
        return [out, *torch.autograd.grad(out, leaves, d_out)]

    def placed(x, placement):
        if placement is None:
            return x
        placement = placement if isinstance(placement, list) else [placement]
        return distribute_tensor(x.detach(), mesh, placement, src_data_rank=None).requires_grad_(
            x.requires_grad
        )

    found = run(list(map(placed, tensors, placements)))
    for ours, expected in zip(found, run(tensors), strict=True):
        assert (
            whole(ours).double() - expected.double()
        ).norm() <= tolerance * expected.double().norm()
    for tensor, placement in zip(found, [result, *(gradients or ())], strict=False):
        assert getattr(tensor, "placements", [None])[-1] == placement, (tensor, placement)


def attention_inputs(batch=3, kv_heads=2):
    shapes = [(batch, 4, 20, 8), *[(batch, kv_heads, 20, 8)] * 2, (batch, 4, 20), (4,)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def with_mods(q, k, v, table, sinks):
    def mask_mod(b, h, i, j):
        return i - j < 3 + 2 * b + 4 * h

    mask = torchext.create_block_mask(mask_mod, len(q), 4, 20, 20, "cpu", 4)
    return torchext.flex_attention(
        q,
        k,
        v,
        lambda s, b, h, i, j: s + table[b, h, j],
        mask,
        enable_gqa=True,
        sinks=sinks,
        kv_lengths=torch.arange(len(q)) + 15,
    )


@check
def attention_by_batch(mesh):
    given = [S(0)] * 3 + [None, None]
    compare(mesh, with_mods, attention_inputs(), given, S(0), given)


@check
def attention_by_head(mesh):
    given = [S(1)] * 3 + [R, S(0)]
    compare(mesh, with_mods, attention_inputs(), given, S(1), [*given[:3], Partial(), S(0)])


@check
def attention_with_one_key_head(mesh):
    compare(
        mesh, with_mods, attention_inputs(kv_heads=1), [S(1), R, R, R, R], S(1), [S(1), Partial()]
    )


@check
def attention_gathers_keys_for_queries_that_are_whole(mesh):
    compare(mesh, with_mods, attention_inputs(), [R, S(2), S(2), None, None], R)


@check
def sequence_with_mods(mesh):
    given = [S(2)] * 3 + [R, R]
    compare(mesh, with_mods, attention_inputs(), given, S(2), [S(2)] * 3 + [Partial()] * 2)


def sequence_inputs(q_len, kv_len):
    shapes = (2, 4, q_len, 8), (2, 2, kv_len, 8), (2, 2, kv_len, 6)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@check
def sequence_with_diagonals_and_uneven_shards(mesh):
    for lengths in ((32, 32), (21, 37), (37, 21), (3, 5)):
        for options in (
            {},
            {"causal": "top_left"},
            {"causal": "bottom_right", "window": (6, None)},
            {"window": (2, 9)},
        ):

            def attend(*tensors, options=options):
                out, lse = torchext.flex_attention(
                    *tensors, enable_gqa=True, return_lse=True, **options
                )
                return out + lse.clamp(min=-9)[..., None]

            compare(mesh, attend, sequence_inputs(*lengths), [S(2)] * 3, S(2), [S(2)] * 3)


@check
def sequence_largest_scores(mesh):
    tensors = [each.detach() for each in sequence_inputs(21, 37)]
    compare(mesh, lambda *t: ops.flex_attn_with_max(*t)[2], tensors, [S(2)] * 3, S(2))


@check
def sequence_work_is_balanced_and_no_call_has_all_keys(mesh):
    tensors = [distribute_tensor(each.detach(), mesh, [S(2)]) for each in sequence_inputs(64, 64)]
    with mock.patch.object(reference, "attend", wraps=reference.attend) as attend:
        torchext.flex_attention(*tensors, enable_gqa=True, causal="top_left")
    calls = [each.args[0] for each in attend.call_args_list]
    assert len(calls) == 2 * mesh.size() + 1
    assert {(each.q.shape[2], each.k.shape[2]) for each in calls} == {(32 // mesh.size(),) * 2}


@check
def sequence_dropout_has_one_mask_forward_and_backward(mesh):
    for score_mod in (None, lambda s, b, h, i, j: s - 1e9):
        q, v = torch.zeros(1, 1, 32, 32), torch.eye(32)[None, None]
        q, v = (distribute_tensor(each, mesh, [S(2)]).requires_grad_() for each in (q, v))
        out = torchext.flex_attention(q, q, v, score_mod, dropout_p=0.5)
        out.sum().backward()
        weights = out.full_tensor()[0, 0]
        torch.testing.assert_close(v.grad.full_tensor()[0, 0, :, 0], weights.sum(0))
        assert 0.35 < ((weights[:16] > 0) == (weights[16:] > 0)).float().mean() < 0.65


@check
def sequence_under_compile(mesh):
    def attend(q, k, v):
        return torchext.flex_attention(q, k, v, enable_gqa=True, causal="top_left")

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    compare(mesh, compiled, sequence_inputs(24, 24), [S(2)] * 3, S(2))


def hiding_the_first_keys(**options):
    """As in a batch that is padded on the left, the first rows then see only finfo.min."""

    def attend(q, k, v, table):
        def score_mod(s, b, h, i, j):
            return s + table[h, j] + torch.where(j < 13, torch.finfo(torch.float32).min, 0.0)

        return torchext.flex_attention(q, k, v, score_mod, enable_gqa=True, **options)

    return attend


@check
def sequence_with_rows_that_finfo_min_hides(mesh):
    for lengths in ((32, 32), (21, 37), (37, 21), (3, 5)):
        tensors = [*sequence_inputs(*lengths), torch.randn(4, 37, requires_grad=True)]
        for options in ({"causal": "top_left"}, {"causal": "bottom_right", "window": (20, None)}):
            given = [S(2)] * 3 + [R]
            compare(mesh, hiding_the_first_keys(**options), tensors, given, S(2), given[:3])


@check
def sequence_with_huge_scores_and_sinks(mesh):
    """Only the last row is huge, so only one rank can tell."""

    def attend(q, k, v, sinks):
        def score_mod(s, b, h, i, j):
            return torch.where(i == 19, s + 1e9, s)

        return torchext.flex_attention(q, k, v, score_mod, enable_gqa=True, sinks=sinks)

    tensors = [*sequence_inputs(20, 37), torch.randn(4, requires_grad=True)]
    compare(mesh, attend, tensors, [S(2)] * 3 + [R], S(2))


@check
def sequence_with_hidden_rows_under_compile(mesh):
    compiled = torch.compile(hiding_the_first_keys(causal="top_left"), fullgraph=True)
    tensors = [*sequence_inputs(24, 24), torch.randn(4, 24)]
    compare(mesh, compiled, tensors, [S(2)] * 3 + [None], S(2))


@check
def sequence_results_are_laid_out_as_they_claim(mesh):
    def attend(*tensors):
        out = torchext.flex_attention(*(each.transpose(1, 2) for each in tensors))
        return out.transpose(1, 2).view(2, 24, 32)

    tensors = [torch.randn(2, 24, 4, 8, requires_grad=True) for _ in "qkv"]
    compare(mesh, attend, tensors, [S(1)] * 3, S(1))


@check
def the_backend_swaps_sdpa_of_dtensors(mesh):
    def attend(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.4) * 2

    for placement in (S(1), S(2)):
        torch.compiler.reset()
        compiled = torch.compile(
            attend, backend="ext", options={"ext.force": True, "ext.strict": True}
        )
        # With V's own dim, eager takes the one route that has a rule for DTensors on a CPU.
        tensors = [torch.randn(2, 4, 20, dim, requires_grad=True) for dim in (8, 8, 6)]
        placed = [distribute_tensor(each.detach(), mesh, [placement]) for each in tensors]
        (result,) = attend(*placed).placements

        def run(*tensors, compiled=compiled):
            return (compiled if isinstance(tensors[0], DTensor) else attend)(*tensors)

        with decisions.listening() as made:
            compare(mesh, run, tensors, [placement] * 3, result)
        assert made and all(isinstance(each.outcome, decisions.Swap) for each in made)


@check
def attention_on_a_mesh_of_two_dimensions(_):
    for shape in ((1, 2), (2, 1)):
        given = [[S(0), S(1)]] * 3 + [None, None]
        compare(init_device_mesh("cpu", shape), with_mods, attention_inputs(), given, S(1))


@check
def attention_under_compile(mesh):
    def attend(q, k, v, table, _):
        return torchext.flex_attention(
            q, k, v, lambda s, b, h, i, j: s + table[b, h, j], enable_gqa=True
        )

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    tensors = attention_inputs()
    tensors[4].requires_grad_(False)
    compare(mesh, compiled, tensors, [S(1)] * 3 + [None, None], S(1))


@check
def shards_drop_different_weights(mesh):
    q = distribute_tensor(torch.zeros(2, 1, 32, 32), mesh, [S(0)])
    v = distribute_tensor(torch.eye(32).repeat(2, 1, 1, 1), mesh, [S(0)])
    first, second = torchext.flex_attention(q, q, v, dropout_p=0.5).full_tensor() > 0
    assert 0.4 < (first == second).float().mean() < 0.6


@check
def integer_products(mesh):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((2, 7, 64), (64, 10)))
    acc = torch.randint(99, (10,), dtype=torch.int32)
    scaled = [a, b, torch.rand(2, 7, 1), torch.rand(10, requires_grad=True), torch.randn(10) * 1e4]
    scaled += [torch.randint(9, (2, 7, 1), dtype=torch.int32)]
    for of_a, of_b, result in (
        (S(0), R, S(0)),
        (S(1), R, S(1)),
        (R, S(1), S(2)),
        (S(2), S(0), Partial()),
    ):
        compare(mesh, ops.i8_dot, [a, b, acc], [of_a, of_b, None], result, tolerance=0)
        compare(mesh, ops.int_dot, [a.long() << 30, b.long()], [of_a, of_b], result, tolerance=0)
        compare(
            mesh,
            lambda *t: ops.i8_scaled_dot(*t, torch.float32),
            scaled,
            [of_a, of_b, R, R, R, R],
            result,
        )
    for given, result in ((S(0), S(0)), (S(1), R)):
        compare(
            mesh,
            lambda x: ops.i8_quantize(x)[0],
            [torch.randn(5, 64)],
            [given],
            result,
            tolerance=0,
        )


def expert_inputs():
    x, w, bias = (
        torch.randn(s).bfloat16().requires_grad_() for s in ((300, 64), (4, 64, 32), (4, 32))
    )
    return [x, w, torch.tensor([130, 137, 137, 280], dtype=torch.int32), bias]


@check
def experts_by_expert_row_and_column(mesh):
    def product(x, w, offs, bias):
        return ops.ragged_matmul(x, w, offs, None, None, bias)

    for of_w, result, d_x in (
        (S(0), Partial(), Partial()),
        (S(1), Partial(), S(1)),
        (S(2), S(1), Partial()),
    ):
        gradients = [d_x, of_w] if of_w == S(0) else [d_x]
        compare(mesh, product, expert_inputs(), [R, of_w, None, R], result, gradients, 0.005)
    compare(
        mesh,
        torchext.mx_grouped_mm,
        expert_inputs()[:3],
        [R, S(0), R],
        Partial(),
        [Partial(), S(0)],
        0,
    )


@check
def a_whole_expert_layer(mesh):
    """The ranks get three experts and two."""
    shapes = [(30, 16), (5, 16, 16), (5, 16, 8), (30, 2), (5, 16)]
    tensors = [(torch.randn(each) / 2).bfloat16().requires_grad_() for each in shapes]
    ids = torch.randint(-1, 6, (30, 2))

    def layer(x, gate_up, down, weights, bias):
        return torchext.moe(x, gate_up, down, ids, weights, down_bias=bias)

    for of_tokens, result in ((None, None), (R, Partial()), (S(0), Partial())):
        placements = [of_tokens, S(0), S(0), of_tokens, None]
        gradients = [S(0) if of_tokens == S(0) else None, S(0), S(0)] if of_tokens != R else None
        compare(mesh, layer, tensors, placements, result, gradients, tolerance=0.01)


@check
def mx_experts_by_expert(mesh):
    def product(x, w, offs):
        data, x_scale = ops.mx_quantize(x, "mxfp8", "rceil", True, offs)
        weights, w_scale = ops.mx_quantize(w.mT, "mxfp4", "rceil", True)
        return ops.ragged_matmul(data, weights.mT, offs, x_scale, w_scale)

    x, w, offs, _ = (each.detach() for each in expert_inputs())
    x *= 2.0 ** torch.randint(-4, 4, (300, 1))
    compare(mesh, product, [x, w, offs], [R, S(0), None], Partial(), tolerance=0)


@check
def a_plain_tensor_that_needs_a_gradient_is_refused(mesh):
    x, w, offs, _ = expert_inputs()
    with pytest.raises(TypeError, match="x needs a gradient, so it must be a DTensor"):
        ops.ragged_matmul(x, distribute_tensor(w.detach(), mesh, [S(0)]), offs)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(32, 96)
        self.ballast = torch.nn.Parameter(torch.zeros(2**18 + 1))  # fills a bucket

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return (
            x
            + self.ballast.mean()
            + ((q @ k.mT / 4 + mask).softmax(-1) @ v).transpose(1, 2).flatten(2)
        )


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, real):
        at = torch.arange(x.shape[1])
        mask = torch.where((at <= at[:, None]) & real[:, None, None], 0.0, torch.finfo(x.dtype).min)
        for block in self.blocks:
            x = block(x, mask)
        return x.square().mean()


def assert_same_gradients(model, parallelise):
    x, real = torch.randn(4, 20, 32), torch.arange(20) >= torch.arange(4)[:, None] * 3
    alone, rank = copy.deepcopy(model), dist.get_rank()
    alone(x, real).backward()
    with decisions.listening() as made:
        parallel = parallelise(model)
        parallel(x.chunk(2)[rank], real.chunk(2)[rank]).backward()
    assert made and all(isinstance(each.outcome, decisions.Swap) for each in made)
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), expected.grad)


@check
def data_parallel(_):
    """Dynamo cuts the graph at each bucket, and so between the layers."""

    def parallelise(model):
        wrapped = DistributedDataParallel(model, bucket_cap_mb=1)
        return torch.compile(wrapped, backend="ext", options={"ext.force": True})

    assert_same_gradients(Model(), parallelise)


@check
def fully_sharded(mesh):
    def backend(module, example_inputs):
        swap_attention(module, Settings(force=True))
        return aot_eager(module, example_inputs)

    def parallelise(model):
        for block in model.blocks:
            block.compile(backend=backend)
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    assert_same_gradients(Model(), parallelise)


def checks_for(ranks):
    return {name: each for name, each in CHECKS.items() if ranks == 2 or "sequence" in name}


def main(rank, ranks, folder):
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=ranks, rank=rank)
    mesh, failures = init_device_mesh("cpu", (ranks,)), {}
    for name, function in checks_for(ranks).items():
        torch.manual_seed(0)
        try:
            function(mesh)
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(failures, file)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
