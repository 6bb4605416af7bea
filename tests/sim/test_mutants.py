"""Breaks each kernel on purpose. The simulator, or the accuracy rule, has to notice."""

import functools
import re
from pathlib import Path

import pytest
import torch

import torchext
from tests import kernels
from tests.attention.accuracy import assert_accurate, causal, random_qkv
from tests.sim import ptx, simulate
from torchext.attention.mods.recorder import Arguments
from torchext.attention.request import Request
from torchext.runtime import compiler

_ORDERING = re.compile(
    r"(?:@\S+\s+)?(?:mbarrier\.try_wait|bar(?:rier)?\.(?:cta\.)?(?:sync|red)|barrier\.cluster\.wait"
    r"|\S*wait_(?:group|all)|\S*fence|membar|ld\.acquire)"
)
SCHEDULES = [
    {"completion": "late", "starved": ()},
    {"completion": "immediate", "starved": (8, 9, 10, 11)},
    {"completion": "random", "starved": (0,)},
    {"completion": "immediate", "starved": (1,)},
    {"completion": "late", "starved": (4, 5, 6, 7)},
]


def causal_attention():
    q, k, v = random_qkv("cpu", 300, 290, 128, batch=1)
    assert_accurate(torch.ops.ext.flex_attn(q, k, v, causal=True), q, k, v, mask_mod=causal)


def banded_attention():
    """Tiles of one step, tiles of more steps than any ring has stages, and scores that jump."""
    q, k, v = random_qkv("cpu", 1500, 1000, 128, batch=1, heads=1)
    k[:, :, 100:600:99] *= 30

    def band(b, h, q, kv):
        return ((kv > q - 128) & (kv < q + 700) & (q < 384)) | (kv < 9)

    assert_accurate(torchext.flex_attention(q, k, v, mask_mod=band), q, k, v, mask_mod=band)


def attention_with_tables():
    tensors, bias = random_qkv("cpu", 1500, 1000, batch=1, heads=1), torch.randn(1000) * 4
    last, ids = torch.where(torch.arange(1500) < 256, 950, 70), torch.arange(1000)
    mods = {
        "score_mod": lambda s, b, h, q, kv: s + bias[kv],
        "mask_mod": lambda b, h, q, kv: ids[kv] <= last[q],
    }
    assert_accurate(torchext.flex_attention(*tensors, **mods), *tensors, **mods)


def attention_in_odd_blocks():
    """A block that is in both lists is full."""
    tensors = random_qkv("cpu", 64, 640, batch=1, heads=1)
    indices = torch.arange(160, dtype=torch.int32).view(1, 1, 1, 160)
    counts = torch.tensor([[[160]]], dtype=torch.int32)
    blocks = counts, (indices + 64) % 160, counts - 30, indices.flip(3), 64, 4
    request = Request(*tensors, None, mask_mod=lambda b, h, q, kv: kv < 100, blocks=blocks)
    results = torch.ops.ext.flex_attn(*request.traced(Arguments(counts.device)))
    assert_accurate(results, *tensors, mask_mod=lambda b, h, q, kv: (kv < 100) | (kv >= 120))


# Each names an instruction by parts of its text and of the source lines that lead to it.
_FORWARD_HARMLESS = {
    ("fence_barrier_init();",): "only other blocks of a cluster depend on it, and there are none",
    ("@p bar.sync", "if (!is_second_) await_turn();"): "its guard is false there",
}
_WITHOUT_SPARE_WEIGHTS = {
    ("wgmma_wait<0>();", "plain_step(", "!await_sums"): "that step has waited for the sums already",
}

# (architecture, workload, the kernel to break, the mutants that are harmless and why)
TARGETS = [
    ("sm90", banded_attention, "ext_flex_attn_sm90", _FORWARD_HARMLESS),
    (
        "sm90",
        attention_with_tables,
        "ext_flex_attn_sm90",
        _FORWARD_HARMLESS | _WITHOUT_SPARE_WEIGHTS,
    ),
    ("sm90", attention_with_tables, "ext_cover_mask", {}),
    ("sm90", attention_in_odd_blocks, "ext_expand_lists", {}),
]


@functools.cache
def _source_line(path, number):
    file = compiler.source_folder().joinpath(*Path(path).parts[-2:])
    return file.read_text().splitlines()[number - 1].strip() if file.exists() else ""


def _run(architecture, workload, seed=0, **options):
    torch.manual_seed(0)
    with simulate(architecture, seed, **options) as simulation:
        workload()
    return simulation.launches


def _orderings(launch):
    """(PTX line, statement, source lines) for each wait and each fence."""
    annotated = ptx.source_lines(kernels.ptx_with_source_lines(launch.source))
    for (line, statement, _), (_, same, chain) in zip(
        ptx.source_lines(launch.ptx), annotated, strict=True
    ):
        assert statement == same
        if _ORDERING.match(statement):
            yield line, statement, [_source_line(*place) for place in chain]


def _without(text, line, statement):
    """A wait ends at once, and a reduction gives the thread's own value."""
    operands = re.findall(r"[\w%]+", statement.split(None, 1)[-1])
    stand_in = "nanosleep.u32 0"
    if re.search("try_wait|ld.acquire", statement):
        stand_in = f"mov.b32 {operands[0]}, 0x7fffffff"
    elif ".red" in statement:
        stand_in = f"mov.pred {operands[0]}, {operands[-1]}"
    lines = text.splitlines()
    assert statement in lines[line - 1]
    lines[line - 1] = lines[line - 1].replace(statement, stand_in)
    return "\n".join(lines)


def _is_caught(architecture, workload, name, mutant, schedules):
    def edit(launched, text):
        return mutant if launched == name else text

    try:
        for seed, schedule in enumerate(schedules):
            _run(architecture, workload, seed, edit=edit, **schedule)
    except AssertionError:
        return True
    return False


def _matches(parts, texts):
    """A part that starts with ! must be absent."""
    return all(any(p.lstrip("!") in text for text in texts) != p.startswith("!") for p in parts)


@pytest.mark.parametrize("target", TARGETS, ids=lambda t: f"{t[1].__name__}-{t[2]}")
def test_every_wait_and_fence_is_needed(target):
    architecture, workload, name, harmless = target
    (launch,) = (each for each in _run(architecture, workload) if each.name == name)
    assert not _is_caught(*target[:3], launch.ptx, SCHEDULES)
    orderings, survivors, used = list(_orderings(launch)), [], set()
    assert orderings
    for line, statement, sources in orderings:
        if excuses := {parts for parts in harmless if _matches(parts, [statement, *sources])}:
            used |= excuses
        elif not _is_caught(*target[:3], _without(launch.ptx, line, statement), SCHEDULES):
            survivors.append(f"PTX line {line}, `{statement}`, from {sources}")
    assert not survivors, "\n".join(survivors)
    assert used == set(harmless), "a reason is left over"


def test_every_kernel_that_waits_is_a_target():
    targeted = "".join(
        launch.source.code
        for architecture, workload, name, _ in TARGETS
        for launch in _run(architecture, workload)
        if launch.name == name
    )
    for path, header in compiler.headers().items():
        for kernel in re.split(r"\n(?=struct )", header.decode()):
            if "void run(const Params&" in kernel and re.search("sync|wait", kernel):
                name = re.match(r"struct (\w+)", kernel)[1]
                namespace = path.partition("/")[0].replace("common", "")
                assert re.search(rf"{namespace}(::)?{name}\b", targeted), f"{name} of {path}"


SOURCE_MUTANTS = {
    "the diagonal": ("common/attention_inputs.cuh", "diagonal + 1)", "diagonal + 2)"),
    "the last key": ("common/apply_mods.cuh", "(i) >= visible[row]", "(i) > visible[row]"),
    "the last row": ("common/store_rows.cuh", "= position < length", "= position <= length"),
    "the swizzle bit": ("sm90/wgmma.cuh", "(1u << 30)", "(2u << 30)"),
    "a stride bit": ("sm90/wgmma.cuh", "(1024 >> 4)", "(1040 >> 4)"),
    "a panel bit": ("sm90/tile.cuh", "(kPanelBytes >> 4 << 16)", "(kPanelBytes >> 5 << 16)"),
}


@pytest.mark.parametrize("name", SOURCE_MUTANTS)
def test_a_changed_bound_or_descriptor_is_caught(name, monkeypatch):
    path, right, wrong = SOURCE_MUTANTS[name]
    header = compiler.headers()[path].decode()
    assert header.count(right) == 1
    changed = compiler.headers() | {path: header.replace(right, wrong).encode()}
    monkeypatch.setattr(compiler, "headers", lambda: changed)
    with pytest.raises(AssertionError):
        _run("sm90", causal_attention)
