"""Writes new keys and values into a paged cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.attention.args import FP8
from torchext.attention.paged.args import AppendArgs
from torchext.attention.paged.examples import append_example
from torchext.attention.problem import per_head
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.tensor_meta import TensorMeta

_VECTOR = 8


def _has_whole_vectors(tensor: TensorMeta) -> bool:
    return tensor.shape[-1] % _VECTOR == 0 and tensor.has_aligned_rows()


def _side(cache: TensorMeta, tokens: TensorMeta, scale: TensorMeta | None) -> Struct:
    return {
        "cache": cache,
        "tokens": tokens,
        "cache_strides": [*map(I64, cache.strides)],
        "token_strides": [*map(I64, tokens.strides)],
        "scale": per_head(scale),
        "heads": cache.shape[2],
        "dim": cache.shape[3],
    }


@dataclass
class AppendKv(Kernel):
    name = "ext_append_kv"
    summary = "Writes tokens into a paged cache, and quantises them for an FP8 one"
    header, struct = "attention/append_kv.cuh", "AppendKv"

    args: AppendArgs[TensorMeta]

    def config(self) -> Config:
        args = self.args
        quantizes, bits = args.k.dtype != args.k_cache.dtype, f"u{8 * args.k_cache.dtype.itemsize}"
        has_vectors = all(_has_whole_vectors(t) for side in args.sides() for t in side[:2] if t)
        return {
            "Source": CPP_TYPES[args.k.dtype] if quantizes else bits,
            "Target": bits,
            "Slot": CPP_TYPES[args.slots.dtype],
            "kVector": _VECTOR if has_vectors else 1,
            "kQuantizes": quantizes,
        }

    def params(self) -> Struct:
        args = self.args
        keys, *values = (_side(*each) for each in args.sides())
        pages, page_size, *_ = args.k_cache.shape
        return {
            "sides": [keys, values[0] if values else keys | {"heads": 0}],
            "slots": args.slots,
            "slot_stride": I64(args.slots.strides[0]),
            "capacity": I64(pages * page_size),
            "page_size": I64(page_size),
        }

    def grid(self) -> Grid:
        return Grid(ctas=self.args.slots.shape[0], threads=128)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield append_example(torch.bfloat16)
        yield append_example(FP8)
