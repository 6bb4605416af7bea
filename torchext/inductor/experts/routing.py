"""Recognises the indices that sort an expert layer's choices, and those that undo it.

A choice is token * top_k + rank, and a row is a choice's place once they are sorted by expert.
"""

from typing import Any

from torch import fx

from torchext.inductor.dynamo_graph import argument, example, is_same, name_of, source_of
from torchext.inductor.experts.steps import OnlyTheGemms, Steps, is_along, number

_EMPTY = {"empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros"}
_ONES = {"ones", "ones_like", "new_ones"}


def _part_of_sort(node: Any, index: int, name: str) -> fx.Node | None:
    """Returns the sort, if the node is that one of its results."""
    is_part = (name_of(node) == "getitem" and node.args[1] == index) or name_of(node) == name
    return node.args[0] if is_part and name_of(node.args[0]) == "sort" else None


def _sort_of(order: Any) -> fx.Node | None:
    """Returns the rising sort of a vector, if the node is its indices."""
    sort = order if name_of(order) == "argsort" else _part_of_sort(order, 1, "indices")
    if sort and example(source_of(sort)).ndim == 1 and not argument(sort, 2, "descending"):
        return sort
    return None


def _is_range(node: Any, count: Any, start: int = 0) -> bool:
    if name_of(node) != "arange" or {"start", "step"} & node.kwargs.keys() or len(node.args) > 2:
        return False
    first = number(node.args[0]) if len(node.args) + ("end" in node.kwargs) == 2 else 0
    return first == start and example(node).itemsize >= 4 and is_same(example(node).numel(), count)


class Routing:
    def __init__(self, steps: Steps, experts: Any) -> None:
        self.steps, self.experts = steps, experts
        self.sort: Any = None  # found with the tokens, which come first
        self.top_k: Any = None

    @property
    def choices(self) -> Any:
        return example(source_of(self.sort)).numel()

    def is_order(self, node: Any) -> bool:
        """Whether it gives each row's choice. Another sort might order equal ids differently."""
        sort = _sort_of(node)
        self.sort = self.sort or sort
        return sort is not None and sort is self.sort

    def in_sorted_order(self, node: Any) -> fx.Node | None:
        """Returns what it gathers by each row's choice, if it does so."""
        found = self.steps.gathered(node)
        return found[0] if found and self.is_order(found[1]) else None

    def _has_top_k(self, top_k: Any) -> bool:
        self.top_k = self.top_k or top_k
        return isinstance(top_k, int) and top_k == self.top_k

    def _repeated(self, node: Any) -> Any:
        """Returns the tensor whose rows it repeats top_k times each, or None."""
        if name_of(node) != "repeat_interleave":
            return None
        is_by_row = is_along(node, 2, 0) or example(source_of(node)).ndim == 1
        is_repeated = is_by_row and self._has_top_k(number(argument(node, 1, "repeats")))
        return source_of(node) if is_repeated else None

    def _is_token_of_choice(self, node: Any) -> bool:
        steps = self.steps
        if name_of(node) == "expand" and example(node).ndim == 2:
            tokens, top_k = example(node).shape
            is_column = is_same(example(source_of(node)).shape, (tokens, 1))
            return (
                is_column
                and self._has_top_k(number(top_k))
                and _is_range(steps.source(node), tokens)
            )
        tokens = self._repeated(node)
        return bool(tokens) and _is_range(steps.source(node), example(tokens).shape[0])

    def is_token_of_row(self, node: Any) -> bool:
        steps, name = self.steps, name_of(node)
        is_rounded = name == "div" and node.kwargs.get("rounding_mode")
        if name in ("floordiv", "floor_divide") or is_rounded:
            top_k = number(argument(node, 1, "other"))
            return self.is_order(steps.source(node)) and self._has_top_k(top_k)
        table = self.in_sorted_order(node)
        return bool(table) and self._is_token_of_choice(steps.origin(table, node))

    def is_token_of_each_element(self, index: Any, reader: fx.Node) -> bool:
        """For the index of a gather or a scatter, which has a whole row for each."""
        node = self.steps.latest(index, reader)
        if name_of(node) not in ("expand", "expand_as") or example(node).ndim != 2:
            return False
        is_column = is_same(example(source_of(node)).shape, (example(node).shape[0], 1))
        return is_column and self.is_token_of_row(self.steps.source(node))

    def tokens_of(self, rows: Any) -> fx.Node:
        """Returns x, given the rows of the first GEMM."""
        steps, x, reader = self.steps, None, rows
        if name_of(rows) == "gather" and is_along(rows, 1, 0):
            is_whole = is_same(example(rows).shape[1:], example(source_of(rows)).shape[1:])
            if is_whole and self.is_token_of_each_element(argument(rows, 2, "index"), rows):
                x = source_of(rows)
        elif (found := steps.gathered(rows)) and self.is_token_of_row(found[1]):
            x = found[0]
        elif table := self.in_sorted_order(rows):
            reader = steps.latest(table, rows)
            x = self._repeated(reader)
        is_matrix = x is not None and example(x).ndim == 2
        if not (is_matrix and is_same(example(x).shape[0] * self.top_k, self.choices)):
            raise OnlyTheGemms("its rows are not the tokens, gathered in the order of a sort")
        return steps.take(x, reader)

    def _is_ids(self, node: Any) -> bool:
        return node is self.steps.source(self.sort)

    def _is_sorted_ids(self, node: Any) -> bool:
        table = self.in_sorted_order(node)
        is_gathered = bool(table) and self._is_ids(self.steps.origin(table, node))
        return is_gathered or _part_of_sort(node, 0, "values") is self.sort

    def is_expert_of_row(self, node: Any) -> bool:
        """Ids that name no expert may be clamped, since no GEMM defines their rows."""
        if name_of(node) == "clamp" and argument(node, 1, "min") in (None, 0):
            is_last = is_same(example(argument(node, 2, "max", default=-1)), self.experts - 1)
            return is_last and self._is_sorted_ids(self.steps.source(node))
        return self._is_sorted_ids(node)

    def zeroes_only_rows_without_an_expert(self, node: Any) -> bool:
        if name_of(node) != "masked_fill" or number(argument(node, 2, "value")) != 0:
            return False
        given = argument(node, 1, "mask")
        mask = self.steps.origin(given, node)
        return (
            name_of(mask) == "ge"
            and is_same(example(given).shape, (example(node).shape[0], 1))
            and number(argument(mask, 1, "other")) == number(self.experts)
            and self._is_sorted_ids(self.steps.source(mask))
        )

    def _are_ids_in_range(self) -> bool:
        """Whether they are the indices of a top-k over the experts."""
        ids = self.steps.source(self.sort)
        is_indices = name_of(ids) == "indices" or (name_of(ids) == "getitem" and ids.args[1] == 1)
        if not is_indices or name_of(top := ids.args[0]) != "topk":
            return False
        dim = argument(top, 2, "dim", default=-1)
        return is_same(example(source_of(top)).shape[dim], self.experts)

    def _has_a_bin_for_each_id(self, histc: fx.Node) -> bool:
        """The last bin takes `max` too, and equal limits stand for those of the data."""
        least = number(argument(histc, 2, "min", default=0))
        most = number(argument(histc, 3, "max"))
        last = number(self.experts) - 1
        return least == 0 and (most == last > 0 or (most == last + 1 and self._are_ids_in_range()))

    def _is_counts(self, node: Any) -> bool:
        steps, name = self.steps, name_of(node)
        if name == "histc":
            ids, is_counted = steps.source(node), self._has_a_bin_for_each_id(node)
        elif name in ("scatter_add", "index_add") and "alpha" not in node.kwargs:
            ids, ones = steps.operand(node, 2, "index"), steps.operand(node, 3, "src", "source")
            is_counted = "zeros" in name_of(steps.source(node)) and name_of(ones) in _ONES
        else:
            return False
        is_vector = is_same(example(node).shape, (self.experts,)) and example(node).itemsize >= 4
        return is_counted and is_vector and (self._is_ids(ids) or self._is_sorted_ids(ids))

    def require_offsets(self, node: Any) -> None:
        steps, name = self.steps, name_of(node)
        if name == "searchsorted" and "sorter" not in node.kwargs:
            from_the_right = node.kwargs.get("right") or node.kwargs.get("side") == "right"
            ends = _is_range(
                steps.operand(node, 1, "input"), self.experts, start=0 if from_the_right else 1
            )
            is_known = ends and self._is_sorted_ids(steps.operand(node, 0, "sorted_sequence"))
        else:
            is_vector = name == "cumsum" and example(node).ndim == 1
            is_known = is_vector and self._is_counts(steps.source(node))
        if not is_known:
            raise OnlyTheGemms("its offsets are not the running count of the ids that it sorts")

    def _placed(self, node: Any) -> Any:
        """Returns what it writes to each row's choice in a new tensor, as it is, or None."""
        name = name_of(node)
        if name == "setitem":
            index, values = node.args[1:]
        elif name in ("index_copy", "scatter") and is_along(node, 1, 0):
            index, values = argument(node, 2, "index"), argument(node, 3, "source", "src")
        else:
            return None
        if (
            not all(isinstance(each, fx.Node) for each in (index, values))
            or "reduce" in node.kwargs
        ):
            return None
        is_whole = is_same(example(values).shape, example(source_of(node)).shape)
        is_by_row = example(index).ndim == 1 and self.is_order(self.steps.origin(index, node))
        return (
            values
            if is_whole and is_by_row and name_of(self.steps.source(node)) in _EMPTY
            else None
        )

    def _is_row_of_choice(self, node: Any) -> bool:
        if sort := _sort_of(node):
            return self.is_order(self.steps.source(sort))
        places = self._placed(node)
        return bool(places) and _is_range(self.steps.origin(places, node), self.choices)

    def unsorted(self, node: Any) -> Any:
        """Returns the rows, as they are, if it puts them back in the choices' order."""
        found = self.steps.gathered(node)
        if found and self._is_row_of_choice(found[1]):
            return found[0]
        return self._placed(node)
