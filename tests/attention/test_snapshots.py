"""Programs are a stored format, so a change to one of these must be meant."""

import pytest
import torch

from tests.attention import catalogue
from tests.attention.planning import empty_call
from tests.attention.test_functors import generated

expecttest = pytest.importorskip("expecttest")


def test_window_program():
    call = empty_call(**catalogue.make("mask", "window", "cpu"))
    expecttest.assert_expected_inline(
        call.mask_program,
        """{"version":1,"ops":[["batch","i64"],["head","i64"],["q","i64"],["kv","i64"],["ge","bool",2,3],["sub","i64",2,3],["int","i64",0],["le","bool",5,6],["and","bool",4,7]],"result":8}""",
    )
    assert call.ints == [70]


def test_alibi_program():
    call = empty_call(**catalogue.make("score", "alibi", "cpu"))
    expecttest.assert_expected_inline(
        call.score_program,
        """{"version":1,"ops":[["score","f32"],["batch","i64"],["head","i64"],["q","i64"],["kv","i64"],["load","f32",0,2],["sub","i64",4,3],["cast","f32",6],["mul","f32",5,7],["add","f32",0,8]],"result":9}""",
    )


def test_softcap_functor():
    code = generated(score_mod=lambda s, b, h, q, kv: 50 * torch.tanh(s / 50))
    expecttest.assert_expected_inline(
        code,
        """\
struct Mod {
  static constexpr bool kStreams = false, kActive = true, kHasColumns = false, kRolled = false, kRolledColumns = false;
  struct Head { f32 v0; f32 v1; };
  struct Row { };
  struct Column { };
  static EXT_DEVICE Head head(const ModArgs& args, i32 batch_index, i32 head_index) {
    const f32 t0 = args.floats[1];
    const f32 t1 = args.floats[0];
    const f32 t2 = 1 / t1;
    const f32 t3 = args.scale * t2;
    return {t0, t3};
  }
  static EXT_DEVICE Row row(const ModArgs& args, const Head& head, i32 q) {
    return {};
  }
  static EXT_DEVICE Column column(const ModArgs& args, const Head& head, i32 kv) {
    return {};
  }
  static EXT_DEVICE f32 apply(const ModArgs& args, const Head& head, const Row& row, const Column& column, f32 logit, Position at) {
    [[maybe_unused]] const auto [q, kv, distance, real_distance, streamed] = at;
    const f32 t0 = logit * head.v1;
    const f32 t1 = fast_tanh(t0);
    const f32 t2 = t1 * head.v0;
    return t2;
  }
};
""",
    )


def test_alibi_functor():
    expecttest.assert_expected_inline(
        generated(**catalogue.make("score", "alibi", "cpu")),
        """\
struct Mod {
  static constexpr bool kStreams = false, kActive = true, kHasColumns = false, kRolled = false, kRolledColumns = false;
  struct Head { f32 v0; };
  struct Row { };
  struct Column { };
  static EXT_DEVICE Head head(const ModArgs& args, i32 batch_index, i32 head_index) {
    const i32 t0 = head_index;
    const i32 t1 = i32(minimum<i32>(t0, i32(args.table0.sizes[0]) - 1)) * i32(args.table0.strides[0]);
    const f32 t2 = read(args.table0.data + t1);
    return {t2};
  }
  static EXT_DEVICE Row row(const ModArgs& args, const Head& head, i32 q) {
    return {};
  }
  static EXT_DEVICE Column column(const ModArgs& args, const Head& head, i32 kv) {
    return {};
  }
  static EXT_DEVICE f32 apply(const ModArgs& args, const Head& head, const Row& row, const Column& column, f32 logit, Position at) {
    [[maybe_unused]] const auto [q, kv, distance, real_distance, streamed] = at;
    const f32 t0 = logit * args.scale;
    const f32 t1 = (real_distance) * head.v0;
    const f32 t2 = t0 + t1;
    return t2;
  }
};
""",
    )


def test_document_functor():
    code = generated(**catalogue.make("mask", "documents", "cpu"))
    expecttest.assert_expected_inline(
        code,
        """\
struct Mod {
  static constexpr bool kStreams = false, kActive = true, kHasColumns = true, kRolled = false, kRolledColumns = false;
  struct Head { i32 v0; };
  struct Row { i64 v0; };
  struct Column { i64 v0; };
  static EXT_DEVICE Head head(const ModArgs& args, i32 batch_index, i32 head_index) {
    const i32 t0 = batch_index;
    const i32 t1 = i32(minimum<i32>(t0, i32(args.table0.sizes[0]) - 1)) * i32(args.table0.strides[0]);
    return {t1};
  }
  static EXT_DEVICE Row row(const ModArgs& args, const Head& head, i32 q) {
    const i32 t0 = i32(minimum<i32>(q, i32(args.table0.sizes[1]) - 1)) * i32(args.table0.strides[1]);
    const i32 t1 = head.v0 + t0;
    const i64 t2 = read(args.table0.data + t1);
    return {t2};
  }
  static EXT_DEVICE Column column(const ModArgs& args, const Head& head, i32 kv) {
    const i32 t0 = i32(minimum<i32>(kv, i32(args.table0.sizes[1]) - 1)) * i32(args.table0.strides[1]);
    const i32 t1 = head.v0 + t0;
    const i64 t2 = read(args.table0.data + t1);
    return {t2};
  }
  static EXT_DEVICE f32 apply(const ModArgs& args, const Head& head, const Row& row, const Column& column, f32 logit, Position at) {
    [[maybe_unused]] const auto [q, kv, distance, real_distance, streamed] = at;
    const bool t0 = row.v0 == column.v0;
    const bool t1 = -distance >= 0;
    const bool t2 = t0 & t1;
    const f32 t3 = t2 ? logit : -infinity();
    return t3;
  }
};
""",
    )
