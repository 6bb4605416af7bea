"""Generated C++, compiled for the CPU, against the Python function it came from."""

import ctypes
import math
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.attention import catalogue
from tests.attention.accuracy import everywhere
from tests.attention.functor_kernel import functors_of
from tests.attention.planning import empty_call
from torchext.attention.mods import functor, program
from torchext.attention.mods.evaluate import evaluate
from torchext.attention.mods.lowering import Indices
from torchext.attention.reference import positions
from torchext.runtime import compiler
from torchext.runtime.params import lay_out
from torchext.runtime.sizes import Tape

DRIVER = """
template <class Mod>
float streamed(const ModArgs& args, const typename Mod::Row& row, int kv) {
  if constexpr (Mod::kStreams) return Mod::streamed_row(args, row).data[kv];
  return NAN;
}

extern "C" void run(const ModArgs& args, const int* shape, float* score) {
  for (int b = 0; b < shape[0]; ++b)
    for (int h = 0; h < shape[1]; ++h)
      for (int q = 0; q < shape[2]; ++q)
        for (int kv = 0; kv < shape[3]; ++kv, ++score) {
          const auto head = Mod::head(args, b, h);
          const auto row = Mod::row(args, head, q);
          const Position at = {q, kv, kv - q, float(kv - q), streamed<Mod>(args, row, kv)};
          *score = Mod::apply(args, head, row, Mod::column(args, head, kv), *score, at);
        }
}
"""


def run_on_host(folder, call, kind, products):
    functors, arguments = functors_of(call, wide=False)
    (folder / "common").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("host_ptx.h"), folder / "common/ptx.cuh")
    source = folder / "functor.cpp"
    source.write_text(f"{functors}using Mod = {kind.title()}Mod;{DRIVER}")
    library = source.with_suffix(".so")
    # Any overflow that the range analysis missed ends the test.
    flags = (
        "-std=c++20 -O1 -shared -fPIC -ffp-contract=off -fsanitize=undefined -fno-sanitize-recover"
    )
    subprocess.run(
        [
            "c++",
            *flags.split(),
            f"-I{folder}",
            f"-I{compiler.source_folder()}",
            source,
            "-o",
            library,
        ],
        check=True,
    )

    params = lay_out(arguments).compile(tape := Tape())
    values, _ = tape.compile().evaluate(b"", [])
    addresses = [table.data_ptr() for table in call.captures or ()]
    scores, shape = products.clone(), torch.tensor(products.shape, dtype=torch.int32)
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (shape, scores))
    ctypes.CDLL(library).run(params.filled(values, addresses, call.floats or ()), *pointers)
    return scores


def assert_same(result, expected):
    torch.testing.assert_close(result, expected.float(), rtol=1e-5, atol=1e-5, equal_nan=True)


@catalogue.every_mod
@pytest.mark.one_in(3)
def test_functor_equals_the_python_function(kind, name, tmp_path):
    mods = catalogue.make(kind, name, "cpu")
    (mod,) = mods.values()
    call = empty_call(catalogue.SHAPE, dim=16, block=128, **mods)
    products = torch.randn(catalogue.SHAPE) * 4
    if kind == "score":
        expected = everywhere(mod, products.shape, "cpu", products / 4)
    else:
        expected = products.masked_fill(~everywhere(mod, products.shape, "cpu"), -math.inf)
    assert_same(run_on_host(tmp_path, call, kind, products), expected)


EDGES = torch.tensor([0, 1, -1, 2, 7, -7, 63, 64, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63)])
INTEGER_OPERATIONS = {
    "floor_divide": torch.floor_divide,
    "remainder": torch.remainder,
    "fmod": torch.fmod,
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "left": torch.bitwise_left_shift,
    "right": torch.bitwise_right_shift,
    "pow": torch.pow,
    "sum_of_products": lambda a, b: a * b - a.abs() + -b,
}


@pytest.mark.parametrize("integer_type", [torch.int64, torch.int32, torch.uint8])
@pytest.mark.parametrize("operation", INTEGER_OPERATIONS)
@pytest.mark.one_in(2)
def test_functor_equals_the_reference_at_the_edges(operation, integer_type, tmp_path):
    """A program has a result for a zero divisor, and for an index outside a table."""
    values = EDGES.to(integer_type)

    def mod(s, b, h, q, kv):
        result = INTEGER_OPERATIONS[operation](values[q - 1], values[kv * 2 - 13]).long()
        return (result >> (h * 16)) & 65535

    call = empty_call((1, 4, 14, 14), dim=16, score_mod=mod)
    products = torch.zeros(1, 4, 14, 14)
    at = positions(products.shape, products.device)
    parsed = program.parse(call.score_program, "score")
    expected = evaluate(parsed, {"score": products, **at}, call.captures, call.ints, ())
    assert torch.equal(run_on_host(tmp_path, call, "score", products)[0], expected)


def generated(**mods):
    call = empty_call(**mods)
    parsed = program.parse(call.score_program, "score") or program.parse(call.mask_program, "mask")
    return functor.generate("Mod", parsed, Indices()).code


@pytest.mark.parametrize("name", ["documents", "gym_documents", "gym_natten", "gym_sta_3d"])
def test_row_and_column_work_is_not_repeated_for_each_score(name):
    for_each_score = generated(**catalogue.make("mask", name, "cpu")).partition(" apply(")[2]
    assert "read(" not in for_each_score
    assert "floor_div" not in for_each_score and "floor_mod" not in for_each_score
