"""Packed batches, and their meaning as one long sequence with a mask."""

import itertools
import math

import torch

from tests.attention.accuracy import assert_accurate


def offsets_of(lengths, first=0, device="cpu", dtype=torch.int32):
    return torch.tensor([*itertools.accumulate(lengths, initial=first)], dtype=dtype, device=device)


def _labels(lengths, ends, first, tokens, spare_label):
    """Gives each token its sequence, and a position that counts up to that sequence's end."""
    sequences, positions = [spare_label] * first, [0] * first
    for index, (length, end) in enumerate(zip(lengths, ends, strict=True)):
        sequences += [index] * length
        positions += range(end - length, end)
    spare = tokens - len(sequences)
    return torch.tensor(sequences + [spare_label] * spare), torch.tensor(positions + [0] * spare)


class Packed:
    """Random operands. `spare` counts the tokens before the first offset, and after the last."""

    def __init__(
        self,
        device,
        q_lengths,
        kv_lengths=None,
        *,
        dim=128,
        v_dim=None,
        heads=2,
        kv_heads=None,
        dtype=torch.bfloat16,
        spare=(0, 0),
    ):
        self.offsets = [offsets_of(q_lengths, spare[0], device)]
        if kv_lengths is not None:
            self.offsets.append(offsets_of(kv_lengths, spare[0], device))
        kv_lengths = q_lengths if kv_lengths is None else kv_lengths
        tokens, kv_tokens = sum(q_lengths) + sum(spare), sum(kv_lengths) + sum(spare)
        shapes = [
            (tokens, heads, dim),
            (kv_tokens, kv_heads or heads, dim),
            (kv_tokens, kv_heads or heads, v_dim or dim),
        ]
        self.tensors = [torch.randn(each).to(device, dtype) for each in shapes]
        if dtype.itemsize > 1:
            self.tensors = [each.requires_grad_() for each in self.tensors]
        self.q_sequence, self.q_position = (
            each.to(device) for each in _labels(q_lengths, kv_lengths, spare[0], tokens, -1)
        )
        self.kv_sequence, self.kv_position = (
            each.to(device) for each in _labels(kv_lengths, kv_lengths, spare[0], kv_tokens, -2)
        )

    def __iter__(self):
        """Yields the leading arguments of `varlen_attention`."""
        return iter([*self.tensors, *self.offsets])

    def visible(self, causal=False, window=None):
        left, right = (math.inf if side is None else side for side in window or (None, None))
        distance = self.kv_position - self.q_position[:, None]
        in_window = (distance >= -left) & (distance <= (0 if causal else right))
        return (self.q_sequence[:, None] == self.kv_sequence) & in_window

    def by_token(self, mod):
        """Turns a mod of positions into one of tokens."""

        def wrapped(*arguments):
            *score, _, h, q, kv = arguments
            sequence = self.q_sequence[q].clamp(min=0)
            return mod(*score, sequence, h, self.q_position[q], self.kv_position[kv])

        return wrapped

    def assert_accurate(
        self, results, causal=False, window=None, score_mod=None, mask_mod=None, **rule
    ):
        visible = self.visible(causal, window)
        mask = self.by_token(mask_mod or (lambda b, h, q, kv: h >= 0))
        if rule.get("tables"):
            rule["score_mod"] = lambda *tables: self.by_token(score_mod(*tables))
        elif score_mod:
            rule["score_mod"] = self.by_token(score_mod)
        assert_accurate(
            results,
            *self.tensors,
            mask_mod=lambda b, h, q, kv: visible[q, kv] & mask(b, h, q, kv),
            is_packed=True,
            **rule,
        )
