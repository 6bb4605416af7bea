"""How paged decoding divides its work, and how a step's layers share that schedule."""

import collections
import heapq
import random

import pytest
import torch

import torchext
from tests.attention.packing import offsets_of
from tests.attention.paged.pool import Paged
from torchext.attention.kernels.paged_splits import PagedSplits, SplitShape
from torchext.attention.paged import op
from torchext.attention.paged.args import PagedArgs, SharingArgs
from torchext.attention.paged.problem import SharingProblem
from torchext.runtime import driver
from torchext.runtime.runner import Runner

Entry = collections.namedtuple("Entry", "sequence tile split splits first_block end_block")
CTAS, BLOCK_KEYS, GROUP = 264, 64, 4


def entries_of(device, q_lengths, kv_lengths, kv_heads):
    """Runs the kernel that makes the table, and no other."""

    def planner(plan, args):
        problem = SharingProblem(plan, args, is_view=False, wanted="out")
        PagedSplits(problem, takes_prefills=True, shape=SplitShape(16, BLOCK_KEYS, CTAS))
        return problem.paged_results

    q = torch.empty(sum(q_lengths), GROUP * kv_heads, 8, dtype=torch.bfloat16, device=device)
    cache = q.new_empty(1, 1, kv_heads, 8).expand(1, 2**24, -1, -1)
    lengths = torch.tensor(kv_lengths, device=device)
    offsets = offsets_of(q_lengths, device=device)
    args = SharingArgs(q, cache, cache, lengths[:, None], lengths, offsets)
    *rows, (count, *_) = Runner("paged_attn", SharingArgs, planner)(args)[-1].tolist()
    assert count <= len(rows)
    return [Entry(row[4], row[6], row[8] % 2**16, row[8] >> 16, *row[9:11]) for row in rows[:count]]


def efficiency(entries, kv_lengths, kv_heads):
    """Lets the CTAs claim the entries in order. A split's start costs as much as a block."""
    ends, total = [0] * CTAS, 0
    for each in entries:
        blocks = min(each.end_block, -(-kv_lengths[each.sequence] // BLOCK_KEYS)) - each.first_block
        total += kv_heads * (blocks + (each.split == 0))
        for _ in range(kv_heads):
            heapq.heapreplace(ends, ends[0] + blocks + 1)
    return total / CTAS / max(ends)


@pytest.mark.only_on("sm80", "sm90")
@pytest.mark.parametrize("sequences", [1, 2, 7, 33, 64, 300, 1500])
def test_the_splits_cover_the_keys_and_end_together(kernel_device, sequences):
    draw = random.Random(sequences)
    for kv_heads, spread in ((1, 0.7), (8, 0.0), (8, 0.7), (3, 2.0), (40, 0.7)):
        weights = [draw.lognormvariate(0, spread) for _ in range(sequences)]
        kv_lengths = [1 + int(2**21 / kv_heads * each / sum(weights)) for each in weights]
        q_lengths = draw.choices([1, 1, 1, 9] if kv_heads == 3 else [1], k=sequences)
        entries = entries_of(kernel_device, q_lengths, kv_lengths, kv_heads)
        by_tile = collections.defaultdict(list)
        for each in sorted(entries):
            by_tile[each.sequence, each.tile].append(each)
        assert len(by_tile) == sum(-(-GROUP * n // 16) for n in q_lengths)
        for (sequence, _), splits in by_tile.items():
            assert [(e.split, e.splits) for e in splits] == [
                (i, len(splits)) for i in range(len(splits))
            ]
            assert [e.first_block for e in splits] == [0, *(e.end_block for e in splits[:-1])]
            assert (
                splits[-1].first_block < kv_lengths[sequence] / BLOCK_KEYS <= splits[-1].end_block
            )
        # The two sides of a cut fit together only where their sequences have equally many tiles.
        least = 0.85 if len(set(q_lengths)) == 1 else 0.75
        assert efficiency(entries, kv_lengths, kv_heads) > least


def attend(paged):
    """The public function reaches the simulator through the dispatcher, which shares nothing."""
    if paged.lengths.is_cuda:
        return torchext.paged_attention(*paged)
    return op.attend_eagerly(PagedArgs(*paged), wanted="out")[0]


def count_tables(names):
    return sum(name.endswith("_table") for name in names)


@pytest.mark.parametrize("sizes", [{"dim": 64}, {"dim": 320, "v_dim": 128}], ids=["narrow", "wide"])
def test_layers_share_a_schedule(kernel_device, sizes):
    layers = [Paged(kernel_device, [1, 30, 2], [900, 70, 40], **sizes) for _ in range(3)]
    for layer in layers:
        layer.lengths, layer.offsets = layers[0].lengths, layers[0].offsets
    with driver.watching() as alone:
        expected = [attend(layer) for layer in layers]
    with driver.watching() as names, torchext.shared_schedule():
        found = [attend(layer) for layer in layers]
    assert count_tables(names) == count_tables(alone) / 3
    assert all(map(torch.equal, found, expected))


def test_other_lengths_get_a_schedule_of_their_own(kernel_device):
    first, second = (Paged(kernel_device, [1, 1], n, dim=64) for n in ([300, 20], [20, 300]))
    with torchext.shared_schedule():
        for each in (first, second):
            each.assert_accurate(attend(each), causal=True)
        second.lengths = first.lengths.copy_(second.lengths)
        second.assert_accurate(attend(second), causal=True)


def test_a_schedule_ends_with_its_block(kernel_device):
    with torch.inference_mode(), driver.watching() as names:
        paged = Paged(kernel_device, [1], [50], dim=64)
        for _ in range(2):
            with torchext.shared_schedule():
                attend(paged), attend(paged)
        attend(paged)
    assert count_tables(names) == 3


@pytest.mark.only_on("gpu")
def test_each_graph_makes_its_own_schedule():
    first, second = Paged("cuda", [1, 99], [400, 208]), Paged("cuda", [96, 4], [400, 208])
    with torchext.shared_schedule():
        for _ in range(2):
            attend(first)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                outs = [attend(first), attend(first)]
    for captured, new in zip(first, second, strict=True):
        captured.copy_(new)
    graph.replay()
    for out in outs:
        second.assert_accurate(out, causal=True)


def test_it_compiles_without_a_graph_break():
    def step(*arguments):
        with torchext.shared_schedule():
            return torchext.paged_attention(*arguments)

    paged = Paged("cpu", [2, 1], [40, 9], dim=16)
    paged.assert_accurate(torch.compile(step, backend="eager", fullgraph=True)(*paged), causal=True)
