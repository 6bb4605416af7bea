"""Sorts the router's choices, gathers the tokens, and sums the experts' rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from torchext.gemm.examples import training_example
from torchext.gemm.kernels.grouped import Gathered, row_tokens_params
from torchext.moe.args import CombineArgs, DispatchArgs, GatherArgs, GatheredProductArgs
from torchext.moe.kernels.rows import (
    a_thread_a_vector,
    a_warp_a_row,
    by_choice,
    dispatch_example,
    rows_config,
    vector_rows,
    vector_size,
)
from torchext.quant.groups import EVERY_GROUP, GroupFilter, groups_params
from torchext.runtime.device import Gpu
from torchext.runtime.kernel import CPP_TYPES, ROUNDED, Config, Example, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, minimum
from torchext.runtime.tensor_meta import TensorMeta

FEW_CHOICES = 512  # up to here, counting them again in each warp is quicker than two more launches
MAX_SORTED_EXPERTS = 1024  # their counts fill the static shared memory
_CHOICES_PER_TILE, _SORT_THREADS = 2048, 256
_GATHERED_ROWS, _GATHERING_WARPS = 8, 32  # by a warp at a time; on each SM


def _choices(args: DispatchArgs[TensorMeta]) -> Struct:
    ids = args.expert_ids
    count = math.prod(ids.shape)
    return {"ids": by_choice(ids, top_k=ids.shape[1]), "count": count, "experts": args.experts}


def _routes(routes: Sequence[TensorMeta]) -> Struct:
    return dict(zip(("offs", "row_of", "choice_of"), routes, strict=True))


@dataclass
class CountChoices(Kernel):
    name = "ext_moe_count_choices"
    summary = "Counts each expert's choices in each tile of many"
    header, struct = "moe/sort_choices.cuh", "moe::CountChoices"

    args: DispatchArgs[TensorMeta]
    counts: TensorMeta

    def config(self) -> Config:
        return {"Id": CPP_TYPES[self.args.expert_ids.dtype], "kKeys": self.counts.shape[1]}

    def params(self) -> Struct:
        return {"choices": _choices(self.args), "counts": self.counts}

    def grid(self) -> Grid:
        return Grid(ctas=self.counts.shape[0], threads=_SORT_THREADS)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield dispatch_example(tokens=1500)


@dataclass
class SortChoices(CountChoices):
    name = "ext_moe_sort_choices"
    summary = "Gives each of many choices its row, in a stable order"
    struct = "moe::SortChoices"

    routes: Sequence[TensorMeta]

    @classmethod
    def add_to(
        cls, plan: Plan, args: DispatchArgs[TensorMeta], routes: Sequence[TensorMeta]
    ) -> None:
        tiles = ceil_div(math.prod(args.expert_ids.shape), _CHOICES_PER_TILE)
        keys = 32 + next(most for most in (256, MAX_SORTED_EXPERTS) if args.experts <= most)
        counts = plan.workspace((tiles, keys), torch.int32)
        plan.launch(CountChoices(args, counts))
        plan.launch(cls(args, counts, routes))

    def params(self) -> Struct:
        return super().params() | {"routes": _routes(self.routes)}


@dataclass
class DispatchFew(Kernel):
    name = "ext_moe_dispatch_few"
    summary = "Sorts few choices and gathers their tokens"
    header, struct = "moe/move_rows.cuh", "moe::DispatchFew"

    args: DispatchArgs[TensorMeta]
    rows: TensorMeta
    routes: Sequence[TensorMeta]

    def __post_init__(self) -> None:
        self.vectors = self.rows.shape[1] // vector_size([self.args.x])

    def config(self) -> Config:
        return rows_config(self.args.x) | {"Id": CPP_TYPES[self.args.expert_ids.dtype]}

    def params(self) -> Struct:
        return {
            "choices": _choices(self.args),
            "routes": _routes(self.routes),
            "tokens": vector_rows(self.args.x),
            "rows": vector_rows(self.rows),
            "vectors": self.vectors,
        }

    def grid(self) -> Grid:
        return a_thread_a_vector(self.rows.shape[0], self.vectors)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield dispatch_example(tokens=9)


@dataclass
class GatherTokens(Kernel):
    name = "ext_moe_gather"
    summary = "Gathers a token for each sorted choice"
    header, struct = "moe/move_rows.cuh", "moe::GatherTokens"

    gpu: Gpu
    gathered: Gathered
    rows: TensorMeta
    offs: TensorMeta | None = None
    filter: GroupFilter = EVERY_GROUP  # it does nothing unless this takes a group of `offs`

    def __post_init__(self) -> None:
        self.vectors = self.rows.shape[1] // vector_size([self.gathered.tokens])

    def config(self) -> Config:
        return rows_config(self.gathered.tokens)

    def params(self) -> Struct:
        return {
            "tokens": vector_rows(self.gathered.tokens),
            "rows": vector_rows(self.rows),
            "of_rows": row_tokens_params(self.gathered),
            "vectors": self.vectors,
            "groups": groups_params(self.offs, self.rows.shape[0]),
            "filter": self.filter.params(),
        }

    def grid(self) -> Grid:
        items = ceil_div(self.rows.shape[0], _GATHERED_ROWS) * ceil_div(self.vectors, 32)
        return a_warp_a_row(minimum(items, _GATHERING_WARPS * self.gpu.sms))

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        args = GatherArgs(torch.randn(9, 72).bfloat16(), torch.randperm(27).int(), top_k=3)
        yield Example("9 tokens", "moe_gather", args)
        product = training_example(is_k_grouped=False)
        rows, w, offs, _ = product.args
        tokens, choice_of = rows[: len(rows) // 2], torch.randperm(len(rows)).int()
        gathered = GatheredProductArgs(tokens, w, offs, choice_of, gathers="a")
        yield Example("M-grouped", "moe_gathered_product", gathered, product.tolerance)


def add_dispatch(plan: Plan, args: DispatchArgs[TensorMeta], results: Sequence[TensorMeta]) -> None:
    """Takes the results of `moe_dispatch`."""
    rows, *routes = results
    if rows.shape[0] <= FEW_CHOICES:
        plan.launch(DispatchFew(args, rows, routes))
    else:
        SortChoices.add_to(plan, args, routes)
        plan.launch(GatherTokens(plan.gpu, Gathered(args.x, choice_of=routes[2]), rows))


@dataclass
class CombineRows(Kernel):
    name = "ext_moe_combine"
    summary = "Sums each token's rows with the router's weights"
    header, struct = "moe/move_rows.cuh", "moe::CombineRows"

    args: CombineArgs[TensorMeta]
    tokens: TensorMeta

    def __post_init__(self) -> None:
        self.vectors = self.tokens.shape[1] // vector_size([self.args.rows])

    def config(self) -> Config:
        weights = self.args.weights
        weight = CPP_TYPES[weights.dtype if weights else torch.float32]
        return rows_config(self.args.rows) | {"Weight": weight}

    def params(self) -> Struct:
        args = self.args
        return {
            "rows": vector_rows(args.rows),
            "tokens": vector_rows(self.tokens),
            "row_of": args.row_of,
            "weights": by_choice(args.weights, top_k=args.row_of.shape[1]),
            "count": args.rows.shape[0],
            "vectors": self.vectors,
        }

    def grid(self) -> Grid:
        return a_thread_a_vector(self.tokens.shape[0], self.vectors)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        row_of = torch.randperm(27).int().view(9, 3) - 1
        args = CombineArgs(torch.randn(27, 72).bfloat16(), row_of, torch.rand(9, 3))
        yield Example("9 tokens", "moe_combine", args, tolerance=ROUNDED)
