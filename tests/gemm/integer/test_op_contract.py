"""What the integer ops promise beyond their values."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.gemm.integer.accuracy import assert_equal, matmul, ops, random_integers, random_layer
from tests.planning import meta, plan_of
from torchext.gemm.integer_args import I8DotArgs, IntDotArgs, ScaledDotArgs

both_ways = pytest.mark.only_on("reference", "sm90")


def calls(device):
    a, b, *vectors = random_layer(device, 5, 136, 144)
    acc, x = random_integers(device, torch.int32, 136), torch.randn(3, 8, device=device)
    return [
        (ops.i8_dot, (a, b, acc)),
        (ops.i8_scaled_dot, (a, b, *vectors)),
        (ops.i8_quantize, (x,)),
        (ops.int_dot, (a.short(), b.short(), acc, torch.int32)),
    ]


@both_ways
def test_opcheck(device):
    for op, args in calls(device):
        if op is ops.i8_scaled_dot:
            args[2].requires_grad_(), args[4].requires_grad_()
        torch.library.opcheck(op, args)


def test_the_released_schemas_still_hold():
    for schema in (
        "ext::i8_dot(Tensor a, Tensor b, Tensor? acc=None) -> Tensor",
        "ext::i8_scaled_dot(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor? bias=None, "
        "Tensor? a_zero_point=None, ScalarType? out_dtype=None, Tensor? b_sums=None) -> Tensor",
        "ext::i8_quantize(Tensor x, Tensor? scale=None) -> (Tensor q, Tensor scale)",
        "ext::int_dot(Tensor a, Tensor b, Tensor? acc=None, ScalarType? out_dtype=None) -> Tensor",
    ):
        old = torch._C.parse_schema(schema)
        assert getattr(ops, old.name[5:]).default._schema.is_backward_compatible_with(old)


# Each takes a [5, 16], b [16, 7], and scales of [5, 1] and [7].
BAD_CALLS = {
    "their K, 16 and 15, must match": lambda a, b, r, c: ops.i8_dot(a, b[1:]),
    "a must be torch.int8 or torch.uint8, but is torch.float32": lambda a, b, r, c: ops.i8_dot(
        a.float(), b
    ),
    "b must be torch.int8 or torch.uint8, but is torch.int16": lambda a, b, r, c: ops.i8_dot(
        a, b.short()
    ),
    "or torch.uint64, but is torch.bool": lambda a, b, r, c: ops.int_dot(a.bool(), b.bool()),
    "give them one type, or give out_dtype": lambda a, b, r, c: ops.int_dot(a, b.int()),
    "out_dtype must be torch.int64 or": lambda a, b, r, c: ops.int_dot(
        a.long(), b, None, torch.int32
    ),
    "batch dimensions do not broadcast": lambda a, b, r, c: ops.i8_dot(
        a.expand(2, 5, 16), b.expand(3, 16, 7)
    ),
    "a has shape [], but must have at least 1": lambda a, b, r, c: ops.int_dot(a[0, 0], b),
    "acc must be torch.int32, but is torch.int8": lambda a, b, r, c: ops.i8_dot(a, b, b[0]),
    "acc has shape [16, 7], but must broadcast to [5, 7]": lambda a, b, r, c: ops.i8_dot(
        a, b, b.int()
    ),
    "a_scale has shape [5], but must broadcast to [5, 1]": lambda a, b, r, c: ops.i8_scaled_dot(
        a, b, r[:, 0], c
    ),
    "b_scale has shape [7, 1], but must broadcast to [1, 7]": lambda a, b, r, c: ops.i8_scaled_dot(
        a, b, r, c[:, None]
    ),
    "bias has shape [5, 7]": lambda a, b, r, c: ops.i8_scaled_dot(a, b, r, c, r * c),
    "b_scale must be torch.bfloat16": lambda a, b, r, c: ops.i8_scaled_dot(a, b, r, c.double()),
    "a_zero_point must be torch.int8": lambda a, b, r, c: ops.i8_scaled_dot(a, b, r, c, None, r),
    "out_dtype must be torch.bfloat16": lambda a, b, r, c: ops.i8_scaled_dot(
        a, b, r, c, out_dtype=torch.int32
    ),
    "b_sums is given, but a_zero_point": lambda a, b, r, c: ops.i8_scaled_dot(
        a, b, r, c, b_sums=c.int()
    ),
    "x must be torch.bfloat16": lambda a, b, r, c: ops.i8_quantize(a),
    "x has shape []": lambda a, b, r, c: ops.i8_quantize(c[0]),
    "scale has shape [7], but must broadcast to [5, 1]": lambda a, b, r, c: ops.i8_quantize(
        r * c, c
    ),
}


@both_ways
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_raises_before_any_work(device, message, op_runs):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        BAD_CALLS[message](*random_layer(device, 5, 7, 16)[:4])
    assert not op_runs


def test_a_dimension_that_is_too_long_raises():
    vector = meta(torch.int8, 2**31)
    with pytest.raises(ValueError, match="K is 2147483648, but must be at most"):
        plan_of("i8_dot", I8DotArgs(vector, vector))


def test_a_new_row_count_compiles_only_a_few_kernels():
    b = meta(torch.int8, 4096, 4096).T
    calls = (I8DotArgs(meta(torch.int8, m, 4096), b) for m in range(1, 5000, 3))
    assert len({plan_of("i8_dot", each).launches[0].source for each in calls}) <= 10


def test_workspaces():
    def extra_bytes(args):
        _, *workspaces = plan_of(args.op, args).buffers
        return sum(torch.Size(each.meta.shape).numel() for each in workspaces)

    a, scale = meta(torch.int8, 4096, 4096), meta(torch.float32)
    assert extra_bytes(ScaledDotArgs(a, a.T, scale, scale)) == 0
    wide = meta(torch.int64, 4096, 4096)
    assert extra_bytes(IntDotArgs(wide, wide.expand(5, -1, -1))) == 2 * (8 * 4096**2 + 1024)


@both_ways
def test_export_with_dynamic_rows(device, tmp_path):
    _, b, _, *vectors = random_layer(device, 5, 136, 144)

    class Layer(torch.nn.Module):
        def forward(self, x):
            q, scale = ops.i8_quantize(x)
            return ops.i8_scaled_dot(q, b, scale, *vectors), ops.int_dot(q, b, None, torch.int32)

    x = torch.randn(2, 9, 144, device=device)
    program = torch.export.export(
        Layer(), (x[:, :4].clone(),), dynamic_shapes=[{1: torch.export.Dim("m")}]
    )
    torch.export.save(program, tmp_path / "layer.pt2")
    found = torch.export.load(tmp_path / "layer.pt2").module()(x)
    assert all(map(torch.equal, found, Layer()(x)))


@pytest.mark.only_on("gpu")
def test_tensors_on_two_devices_raise():
    a, b, *_ = random_layer("cuda", 5, 7, 16)
    for operands in ((a, b.cpu()), (a.cpu(), b)):
        with pytest.raises(ValueError, match=r"b is on \S+, but must be with a on"):
            ops.i8_dot(*operands)


@pytest.mark.only_on("gpu")
def test_a_graph_replays_with_values_that_need_more_limbs():
    a, b = (random_integers("cuda", torch.int8, 200, 200).long() for _ in range(2))
    ops.int_dot(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.int_dot(a, b)
    for _ in range(3):
        a *= 70001
        graph.replay()
        assert_equal(out, matmul(a, b))


@pytest.mark.only_on("gpu")
def test_threads_on_their_own_streams():
    def work(size):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = random_integers("cuda", torch.int32, size, 300)
            results = [ops.int_dot(a, a.T) for _ in range(20)]
            return all(torch.equal(each.cpu(), matmul(a, a.T)) for each in results[::19])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, (100, 200, 200, 300)))


@pytest.mark.only_on("gpu")
def test_a_call_never_waits_for_the_device():
    prepared = calls("cuda")
    for op, args in prepared:
        op(*args)
    torch.cuda._sleep(2 * 10**9)
    for op, args in prepared:
        op(*args)
    assert not torch.cuda.current_stream().query()


@pytest.mark.only_on("gpu")
def test_more_than_2_to_the_31_elements(kernel_device):
    ones, one = (
        torch.ones(65536, 16, dtype=torch.int8, device="cuda"),
        torch.ones((), device="cuda"),
    )
    out = ops.i8_dot(ones[:32769], ones.T)
    assert out[-1].eq(16).all() and out.min() == 16
    out = ops.i8_scaled_dot(ones[:32769], ones.T, one, one)
    assert out.min() == 16
    q, _ = ops.i8_quantize(out)
    assert q.min() == 127
    q[-1, -1] = 1
    assert ops.i8_dot(q, q[0])[-2:].tolist() == [127 * 127 * 65536, 127 * (127 * 65535 + 1)]
    assert ops.i8_dot(q.T, q[:, 0])[-1] == 127 * (127 * 32768 + 1)
