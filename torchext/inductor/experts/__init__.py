"""Swaps whole expert layers in Dynamo's graph, before autograd takes them apart, for `ext::moe`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torchext.inductor import workloads
from torchext.inductor.decisions import (
    Declined,
    Swap,
    declining_what_ops_refuse,
    report_swap,
    require_a_win,
    require_gpu,
)
from torchext.inductor.dynamo_graph import Site, example, is_in_place, walk
from torchext.inductor.experts.layer import (
    Layer,
    is_grouped_gemm,
    next_gemms,
    read_layer,
    weights_of,
)
from torchext.inductor.experts.steps import OnlyTheGemms, Steps
from torchext.inductor.rewrite import Edits, Rewrite, has_plain_inputs, reporting_failure
from torchext.inductor.settings import Settings
from torchext.moe.composite import MOE, LayerArgs
from torchext.runtime.checks import HALVES


def _would_swap_its_gemms(gemm: fx.Node, settings: Settings) -> bool:
    """If not, the pass over the GEMMs gives the reason."""
    try:
        gpu = require_gpu(example(gemm).device, settings)
        if gpu and workloads.has_baseline("_grouped_mm", gpu.capability):
            rows, experts = example(gemm).shape[0], weights_of(gemm).shape[0]
            require_a_win(gpu, settings, workloads.gemm("_grouped_mm", rows, experts))
    except Declined:
        return False
    return has_plain_inputs(gemm)


def _require_one_state(steps: Steps, rewrite: Rewrite) -> None:
    """The op reads all its inputs where the sum was, and in the modes of that place."""
    order = steps.writes.order
    in_floats = (reader for node, reader in steps.inputs if example(node).is_floating_point())
    start = min(order[each] for each in in_floats)
    if any(start < time < rewrite.time for time in rewrite.edits.mode_changes):
        raise OnlyTheGemms("autocast or grad mode changes within it")
    for node, reader in steps.inputs:
        if not has_plain_inputs(reader):
            raise OnlyTheGemms(f"`{reader.name}` takes a tensor subclass")
        if not rewrite.keeps_its_value(node, reader):
            raise OnlyTheGemms(f"`{node.name}` is changed in place after the layer has read it")


def _emit(rewrite: Rewrite, layer: Layer) -> Swap:
    def value(node: fx.Node | None) -> Any:
        return node and rewrite.value(node)

    ids, weights = (
        rewrite.method("reshape", value(each), -1, layer.top_k)
        for each in (layer.expert_ids, layer.expert_weights)
    )
    gate_up, down = (
        rewrite.method("transpose", value(each.weights), 1, 2)
        for each in (layer.gate_up, layer.down)
    )
    args = LayerArgs(
        x=value(layer.x),
        gate_up=gate_up,
        down=down,
        expert_ids=ids,
        expert_weights=weights,
        gate_up_bias=value(layer.gate_up.bias),
        down_bias=value(layer.down.bias),
        **layer.activation._asdict(),
        out_dtype=rewrite.result.dtype,
    )
    out = rewrite.call(MOE, *args)
    if layer.added_to:
        add = "add_" if is_in_place(layer.result) else "add"
        out = rewrite.method(add, value(layer.added_to), out)
    elif rewrite.result.ndim > 2:
        out = rewrite.method("view", out, *map(rewrite.size, rewrite.result.shape))
    rewrite.replace(layer.result, out)
    return Swap(MOE, list(args), trains=rewrite.result.requires_grad)


def _swap(first: fx.Node, second: fx.Node, sites: dict[fx.Node, Site], edits: Edits) -> Swap:
    weights = weights_of(first)
    if weights.dtype != weights_of(second).dtype or not (
        weights.dtype in HALVES or sites[first].autocast.get(weights.device.type)
    ):
        raise OnlyTheGemms("its weights are neither both bf16 or fp16, nor under autocast")
    steps = Steps(edits.writes, weights.dtype)
    layer = read_layer(steps, first, second)
    rewrite = Rewrite(sites[layer.result], edits)
    with rewrite.undone_unless_it_works(), rewrite.modes_of_the_node():
        _require_one_state(steps, rewrite)
        return _emit(rewrite, layer)


@contextlib.contextmanager
def _leaving_the_gemms() -> Iterator[None]:
    """Whatever keeps a layer from being swapped, `ext.strict` is content with its GEMMs."""
    try:
        with declining_what_ops_refuse():
            yield
    except GuardOnDataDependentSymNode:
        raise OnlyTheGemms("it depends on a size that the data decides") from None
    except Declined as reason:
        raise reason if reason.is_harmless else OnlyTheGemms(str(reason)) from None


def swap_expert_layers(module: fx.GraphModule, settings: Settings) -> None:
    sites = {site.node: site for site in walk(module)}
    firsts = {
        second: first for first in filter(is_grouped_gemm, sites) for second in next_gemms(first)
    }
    if not firsts:
        return
    edits = Edits(list(sites))
    for second, first in reversed(firsts.items()):  # so that no layer reads a node of ours
        if _would_swap_its_gemms(first, settings):
            with reporting_failure(second, settings), _leaving_the_gemms():
                report_swap(second, _swap(first, second, sites, edits))
    edits.recompile()
