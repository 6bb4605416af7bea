"""Swaps attention in Dynamo's graph, where it is still a few nodes, for `ext::flex_attn`."""

from torch import fx

from torchext.inductor.attention import fused, packed, sharded, spellings, written
from torchext.inductor.attention.span import Span, find_span
from torchext.inductor.decisions import Declined, Swap, report_swap
from torchext.inductor.dynamo_graph import Site, walk
from torchext.inductor.rewrite import Edits, Rewrite, has_plain_inputs, reporting_failure
from torchext.inductor.settings import Settings
from torchext.runtime import torch_private


def _require_plain_tensors(*nodes: fx.Node) -> None:
    if not all(map(has_plain_inputs, nodes)):
        raise Declined(
            "an input is a tensor subclass, or is inside a torch.func transform",
            "give it plain tensors, such as a DTensor's local ones",
        )


def _is_one_call(node: fx.Node) -> bool:
    return node.target in fused.TARGETS or fused.is_flash(node) or packed.is_varlen_attn(node)


def _swap(rewrite: Rewrite, span: Span | None, settings: Settings) -> Swap:
    node = rewrite.node
    if node.target in fused.SDPA and packed.has_jagged_query(node):
        return packed.swap_jagged_sdpa(rewrite, settings)
    if node.target in fused.SDPA and sharded.has_sharded_result(node):
        return sharded.swap_sdpa(rewrite, settings)
    _require_plain_tensors(*(span or [node]))
    if span:
        return written.swap(rewrite, span, settings)
    swap = packed.swap_varlen_attn if packed.is_varlen_attn(node) else fused.swap
    return swap(rewrite, settings)


def _respell(sites: list[Site], settings: Settings) -> None:
    edits = Edits([site.node for site in sites])
    for site in sites:
        if not torch_private.is_erased(site.node) and (
            respell := spellings.respelling_of(site.node)
        ):
            rewrite = Rewrite(site, edits)
            with (
                reporting_failure(site.node, settings),
                rewrite.undone_unless_it_works(),
                rewrite.modes_of_the_node(),
            ):
                _require_plain_tensors(site.node)
                respell(rewrite, settings)


def swap_attention(module: fx.GraphModule, settings: Settings) -> list[Swap]:
    found = list(walk(module))
    if any(spellings.respelling_of(site.node) for site in found):
        _respell(found, settings)
        found = list(walk(module))
    elif not any(_is_one_call(site.node) or find_span(site.node) for site in found):
        return []
    sites = {site.node: site for site in found}
    edits = Edits(list(sites))
    edits.writes.follow_in_place_results()
    swaps = []
    for node in sites:
        span = None if torch_private.is_erased(node) else find_span(node)
        if not (span or _is_one_call(node)) or spellings.respelling_of(node):  # that was declined
            continue
        rewrite = Rewrite(sites[span.second if span else node], edits)
        with reporting_failure(node, settings), rewrite.undone_unless_it_works():
            swaps.append(_swap(rewrite, span, settings))
            report_swap(node, swaps[-1])
    edits.recompile()
    return swaps
