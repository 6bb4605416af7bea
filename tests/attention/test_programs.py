import contextlib
import json
import math
import random
import re

import pytest
import torch

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import random_qkv
from tests.attention.planning import empty_call, planned
from torchext.attention.mods import functor, program
from torchext.attention.mods.lowering import Indices


def text(*ops, **fields):
    return json.dumps({"version": 1, "ops": ops, "result": len(ops) - 1} | fields)


Q, SCORE = ["q", "i64"], ["score", "f32"]
MALFORMED = {
    "Expecting value": "score + 1",
    "no version": "[]",
    "version 2": text(SCORE, version=2),
    "keys are not": text(SCORE, name="x"),
    "opcode is unknown": text(SCORE, ["system", "f32", 0]),
    "type is not one of": text(["score", "float; exit(1)"]),
    "not an earlier op": text(["neg", "f32", 0]),
    "whole numbers": text(SCORE, ["neg", "f32", "0"]),
    "add cannot give f32": text(SCORE, Q, ["add", "f32", 0, 1]),
    "load cannot give": text(SCORE, ["load", "f32", 0, 0]),
    "hexadecimal": text(["const", "f32", "1; }"]),
    "no u8": text(["const", "u8", 256]),
    "gives i64, not f32": text(Q),
    "result is not": text(SCORE, result=1),
    "recursion": "[" * 100_000,
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_program_is_refused(cause, device):
    with pytest.raises(ValueError, match=f"score_program is malformed: .*{cause}"):
        torch.ops.ext.flex_attn(*random_qkv(device, 8), score_program=MALFORMED[cause])


def test_a_mask_cannot_read_the_score():
    with pytest.raises(ValueError, match="a mask cannot read the score"):
        program.parse(text(SCORE, ["lt", "bool", 0, 0]), "mask")


def test_a_damaged_program_is_refused_or_still_a_program():
    whole = empty_call(**catalogue.make("score", "log_buckets", "cpu")).score_program
    pieces = re.findall(r'"[^"]*"|\d+|.', whole)
    choose, refused = random.Random(0), 0
    for _ in range(2000):
        damaged = list(pieces)
        damaged[choose.randrange(len(pieces))] = choose.choice([*pieces, "", "null", "-1", "1e9"])
        try:
            parsed = program.parse("".join(damaged), "score")
        except ValueError:
            refused += 1
        else:
            assert "f32 apply(" in functor.generate("Mod", parsed, Indices()).code
    assert refused > 1500


def test_a_stored_version_1_program_still_runs(device):
    stored = (
        '{"version":1,"ops":[["score","f32"],["kv","i64"],["int","i64",0],["lt","bool",1,2],'
        '["const","f32","-inf"],["where","f32",3,0,4]],"result":5}'
    )
    q, k, v = random_qkv(device, 20)
    out, _ = torch.ops.ext.flex_attn(q, k, v, score_program=stored, ints=[1])
    assert torch.equal(out, v[:, :, :1].expand_as(out))


def test_new_numbers_tables_and_lengths_need_no_new_kernel():
    def kernels(window, cap, table, length):
        call = empty_call(
            (2, 4, length, length),
            score_mod=lambda s, b, h, q, kv: cap * torch.tanh(s / cap) + table[h, q - kv],
            mask_mod=lambda b, h, q, kv: (q - kv) % window == 0,
        )
        return [launch.source for launch in planned(call).launches]

    first = kernels(64, 50, torch.zeros(4, 100), 1000)
    assert first == kernels(-333, 0.25, torch.zeros(77, 9).T, 4321)


def calls_cumsum(s, b, h, q, kv):
    return torch.cumsum(s, 0)


def calls_a_method(s, b, h, q, kv):
    return s.lgamma()


def branches(s, b, h, q, kv):
    return s if q > kv else -s


def calls_math(s, b, h, q, kv):
    return s + math.log(q)


def masks_bits_of_a_float(s, b, h, q, kv):
    return s & 1


def uses_a_matrix(s, b, h, q, kv):
    return s + torch.ones(3, 3)


@pytest.mark.parametrize(
    ("mod", "named"),
    [
        (calls_cumsum, "`cumsum`"),
        (calls_a_method, "`lgamma`"),
        (branches, "`if`"),
        (calls_math, "Python number"),
        (masks_bits_of_a_float, "`and` is not supported on torch.float32"),
        (uses_a_matrix, r"shape \[3, 3\]"),
    ],
)
def test_an_unsupported_operation_is_named_with_its_line(mod, named):
    line = mod.__code__.co_firstlineno + 1
    with (
        pytest.warns(UserWarning, match=rf'{named}.*test_programs.py", line {line}'),
        contextlib.suppress(RuntimeError),  # PyTorch's route refuses some of them too
    ):
        torchext.flex_attention(*random_qkv("cpu", 8), mod)


def test_a_mask_must_return_a_boolean():
    with (
        pytest.warns(UserWarning, match="mask_mod, a boolean must be returned"),
        pytest.raises(RuntimeError, match="boolean masks"),
    ):
        torchext.flex_attention(*random_qkv("cpu", 8), mask_mod=lambda b, h, q, kv: q - kv)
