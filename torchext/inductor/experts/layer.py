"""Recognises a whole expert layer: sort, GEMM, activation, GEMM and weighted sum."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torchext.inductor.dynamo_graph import argument, example, is_same, name_of, source_of
from torchext.inductor.experts.activation import read_activation
from torchext.inductor.experts.routing import Routing
from torchext.inductor.experts.steps import OnlyTheGemms, Steps, is_along
from torchext.moe.routing import Activation

_TRANSFORMERS_GEMM = "transformers.grouped_mm_fallback"  # which it takes for fp16 and fp32
_ADDING = ("index_add", "scatter_add")
_SUMS = ("sum", "bmm", "matmul", *_ADDING)
_MOST_STEPS = 16  # between the GEMMs, and from the second to the sum
_NO_SUM = "its results do not go straight into a sum that the router weights"


class Projection(NamedTuple):
    weights: fx.Node  # [E, K, N]
    bias: fx.Node | None


class Layer(NamedTuple):
    x: fx.Node
    expert_ids: fx.Node  # this and the next have one for each choice, in any shape
    expert_weights: fx.Node
    top_k: int
    gate_up: Projection
    down: Projection
    activation: Activation
    result: fx.Node
    added_to: fx.Node | None  # by a result that scatters its rows


def is_grouped_gemm(node: fx.Node) -> bool:
    """Whether it is one of a matrix by a stack."""
    is_fallback = _TRANSFORMERS_GEMM in str(node.target)
    if not (is_fallback or name_of(node) == "grouped_mm"):
        return False
    return [getattr(example(each), "ndim", None) for each in _gemm_operands(node)[:2]] == [2, 3]


def _gemm_operands(node: fx.Node) -> tuple[Any, Any, Any]:
    rows = argument(node, 0, "input", "self", "mat_a")
    return rows, argument(node, 1, "mat2", "mat_b", "weight"), argument(node, 2, "offs")


def weights_of(gemm: fx.Node) -> Tensor:
    return example(_gemm_operands(gemm)[1])


def _after(node: fx.Node) -> Iterator[fx.Node]:
    """Yields what follows from a node within a few steps, up to a GEMM or a sum."""
    found, seen = [node], {node}
    for _ in range(_MOST_STEPS):
        # What is written into a tensor reaches that tensor's users.
        written = [source_of(each) for each in found if name_of(each) in ("setitem", "index_copy")]
        users = dict.fromkeys(user for each in found + written for user in each.users)
        found = [each for each in users if each not in seen]
        seen.update(found)
        yield from found
        found = [each for each in found if not is_grouped_gemm(each) and name_of(each) not in _SUMS]


def next_gemms(first: fx.Node) -> list[fx.Node]:
    """Returns the GEMMs with its offsets that its result reaches."""
    offs = _gemm_operands(first)[2]
    return [
        each for each in _after(first) if is_grouped_gemm(each) and _gemm_operands(each)[2] is offs
    ]


class _Reader:
    def __init__(self, steps: Steps, first: fx.Node) -> None:
        self.steps, self.routing = steps, Routing(steps, experts=weights_of(first).shape[0])
        self.expert_weights: Any = None

    def unmasked(self, node: Any) -> Any:
        while self.routing.zeroes_only_rows_without_an_expert(node):
            node = self.steps.source(node, last_dim=True)
        return node

    def tokens(self, first: fx.Node) -> fx.Node:
        """The tokens reveal the sort, which is needed to read their masks."""
        masked = rows = self.steps.origin(_gemm_operands(first)[0], first, last_dim=True)
        while name_of(rows) == "masked_fill":
            rows = self.steps.source(rows, last_dim=True)
        x = self.routing.tokens_of(rows)
        if self.unmasked(masked) is not rows:
            raise OnlyTheGemms("it masks rows that have an expert")
        return x

    def _is_bias(self, term: Any, weights: fx.Node) -> bool:
        table, index = self.steps.gathered(term) or (None, None)
        fits = bool(table) and is_same(example(table).shape, example(weights).shape[::2])
        return fits and self.routing.is_expert_of_row(index)

    def projection(self, node: Any, gemm: fx.Node) -> Projection:
        """Takes the GEMM's result, after any bias and mask."""
        steps, node, bias = self.steps, self.unmasked(node), None
        _, weights, offs = _gemm_operands(gemm)
        if name_of(node) == "add" and "alpha" not in node.kwargs:
            terms = steps.both_operands(node)
            for product, term in (terms, terms[::-1]):
                if self._is_bias(term, weights):
                    node, bias = self.unmasked(product), steps.take(source_of(term), term)
        if node is not gemm or argument(gemm, 3, "bias") is not None:
            raise OnlyTheGemms("more than each expert's bias is applied to a GEMM's result")
        self.routing.require_offsets(steps.origin(offs, gemm))
        return Projection(steps.take(weights, gemm), bias)

    def _take_weights(self, factor: Any, reader: fx.Node, are_sorted: bool) -> None:
        if are_sorted:
            reader = self.steps.origin(factor, reader)
            factor = self.routing.in_sorted_order(reader)
        fits = bool(factor) and is_same(example(factor).numel(), self.routing.choices)
        if self.expert_weights or not fits:
            raise OnlyTheGemms(_NO_SUM)
        self.expert_weights = self.steps.take(factor, reader)

    def _unweighted(self, node: fx.Node, are_sorted: bool) -> Any:
        shape, operands = example(node).shape, (source_of(node), argument(node, 1, "other"))
        if all(isinstance(example(each), Tensor) for each in operands):
            for rows, factor in (operands, operands[::-1]):
                is_column = is_same(example(factor).shape, (*shape[:-1], 1))
                if is_column and is_same(example(rows).shape, shape):
                    self._take_weights(factor, node, are_sorted)
                    return rows
        raise OnlyTheGemms(_NO_SUM)

    def _scattered_rows(self, result: fx.Node) -> fx.Node:
        """Returns the rows that it adds to their tokens, in the experts' order."""
        index, rows = argument(result, 2, "index"), argument(result, 3, "source", "src")
        if name_of(result) == "index_add":
            is_by_token = self.routing.is_token_of_row(self.steps.origin(index, result))
        else:
            is_whole = is_same(example(index).shape, example(rows).shape)
            is_by_token = is_whole and self.routing.is_token_of_each_element(index, result)
        is_plain = is_along(result, 1, 0) and "alpha" not in result.kwargs
        if not (is_by_token and is_plain and example(rows).ndim == 2):
            raise OnlyTheGemms(_NO_SUM)
        return rows

    def _reduced_rows(self, result: fx.Node) -> fx.Node:
        """Returns the rows that it sums over top_k, in the choices' order."""
        is_sum, first = name_of(result) == "sum", source_of(result)
        rows = first if is_sum else argument(result, 1, "mat2", "other")
        shape = example(rows).shape
        if len(shape) >= 3 and is_same(shape[-2], self.routing.top_k):
            if is_sum and is_along(result, 1, len(shape) - 2):
                return rows
            if not is_sum and is_same(example(first).shape, (*shape[:-2], 1, shape[-2])):
                self._take_weights(first, result, are_sorted=False)
                return rows
        raise OnlyTheGemms(_NO_SUM)

    def before_the_sum(self, result: fx.Node) -> Any:
        """Returns the second GEMM's result, with its bias."""
        are_sorted, reader = name_of(result) in _ADDING, result
        node: Any = self._scattered_rows(result) if are_sorted else self._reduced_rows(result)
        while True:
            reader = self.steps.origin(node, reader, last_dim=True)
            if name_of(reader) == "mul":
                node = self._unweighted(reader, are_sorted)
            elif not are_sorted and (node := self.routing.unsorted(reader)):
                are_sorted = True
            elif are_sorted and self.routing.zeroes_only_rows_without_an_expert(reader):
                node = source_of(reader)
            elif are_sorted and self.expert_weights:
                return reader
            else:
                raise OnlyTheGemms(_NO_SUM)


def _require_no_other_use(steps: Steps, first: fx.Node, result: fx.Node) -> None:
    """Or else the GEMMs would run twice."""
    pending, seen = [first], {first, result}
    while pending:
        for user in pending.pop().users.keys() - seen:
            seen.add(user)
            if user in steps.passed:
                pending.append(user)
            elif user.op == "output" or (user.users and isinstance(example(user), Tensor)):
                raise OnlyTheGemms(f"`{user.name}` uses a result from within it")


def read_layer(steps: Steps, first: fx.Node, second: fx.Node) -> Layer:
    """Raises OnlyTheGemms unless those two are a layer's."""
    reader = _Reader(steps, first)
    x = reader.tokens(first)
    inner = steps.origin(_gemm_operands(second)[0], second, last_dim=True)
    activation, pre_activation = read_activation(steps, reader.unmasked(inner))
    gate_up = reader.projection(pre_activation, first)
    result = next((each for each in _after(second) if name_of(each) in _SUMS), None)
    if result is None or "out" in result.kwargs or not example(result).is_floating_point():
        raise OnlyTheGemms(_NO_SUM)
    down = reader.projection(reader.before_the_sum(result), second)
    added_to = source_of(result) if name_of(result) in _ADDING else None
    is_like_x = is_same(weights_of(second).shape[2], example(x).shape[1])
    if not is_like_x or (added_to and not is_same(example(added_to).shape, example(x).shape)):
        raise OnlyTheGemms("its result is not of the tokens' shape")
    _require_no_other_use(steps, first, result)
    routing = reader.routing
    ids = steps.take(source_of(routing.sort), routing.sort)
    if example(ids).dtype not in (torch.int32, torch.int64):
        raise OnlyTheGemms(f"its ids are {example(ids).dtype}")
    return Layer(
        x=x,
        expert_ids=ids,
        expert_weights=reader.expert_weights,
        top_k=routing.top_k,
        gate_up=gate_up,
        down=down,
        activation=activation,
        result=result,
        added_to=added_to,
    )
