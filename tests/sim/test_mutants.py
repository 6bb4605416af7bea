"""Breaks each kernel on purpose. The simulator, or the accuracy rule, has to notice."""

import functools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests import kernels
from tests.attention.accuracy import assert_accurate, causal, random_qkv
from tests.sim import ptx, simulate
from tests.sim.machine import SimulationError
from tests.sim.mutation_targets import TARGETS
from torchext.attention import splitting
from torchext.runtime import compiler
from torchext.runtime.kernel import KERNELS

_ORDERING = re.compile(
    r"(?:@\S+\s+)?(?:mbarrier\.try_wait|bar(?:rier)?\.(?:cta\.)?(?:sync|red)|barrier\.cluster\.wait"
    r"|\S*wait_(?:group|all)|tcgen05\.wait|\S*fence|membar|ld\.acquire)"
)
SCHEDULES = [
    {"completion": "late", "starved": ()},
    {"completion": "immediate", "starved": (8, 9, 10, 11)},
    {"completion": "random", "starved": (0,)},
    {"completion": "immediate", "starved": (1,)},
    {"completion": "late", "starved": (4, 5, 6, 7)},
    {"completion": "immediate", "starved": tuple(range(4, 12))},
    {"completion": "immediate", "starved": (12, 13)},
]


@functools.cache
def _source_line(path, number):
    file = compiler.source_folder().joinpath(*Path(path).parts[-2:])
    return file.read_text().splitlines()[number - 1].strip() if file.exists() else ""


class WrongResult(Exception):
    pass


class Trial:
    """A target's calls, with the results that the op's reference gives."""

    def __init__(self, target):
        self.target = target
        self.cases = [(run, run()) for run in target.workload()]

    def check(self, case, seed=0, **options):
        run, expected = case
        with (
            simulate(self.target.generation, seed, sms=self.target.sms, **options) as simulation,
            mock.patch.object(splitting, "choose", return_value=None),  # one kernel for all cases
        ):
            found = run()
        for ours, right in zip(found, expected, strict=True):
            if not (ours - right).float().norm() <= 0.05 * right.float().norm() + 1e-3:
                raise WrongResult
        (launch,) = (each for each in simulation.launches if each.name == self.target.kernel)
        return launch

    def catches(self, mutant):
        def edit(name, text):
            return mutant if name == self.target.kernel else text

        try:
            for seed, schedule in enumerate(SCHEDULES):
                for case in self.cases:
                    self.check(case, seed, edit=edit, **schedule)
        except SimulationError as error:
            assert error.kind != "unknown instruction", f"no valid kernel: {error}"
            return True
        except WrongResult:
            return True
        return False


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


def _matches(parts, texts):
    return all(any(p.lstrip("!") in text for text in texts) != p.startswith("!") for p in parts)


@pytest.mark.parametrize(
    "target", TARGETS, ids=lambda t: f"{t.generation}-{t.kernel}-{t.workload.__name__}"
)
@pytest.mark.one_in(12)
def test_every_wait_and_fence_is_needed(target):
    trial = Trial(target)
    launch, *others = map(trial.check, trial.cases)
    assert all(other.ptx == launch.ptx for other in others) and not trial.catches(launch.ptx)
    orderings, survivors, used = list(_orderings(launch)), [], set()
    assert orderings
    for line, statement, sources in orderings:
        if excuses := {
            parts for parts in target.harmless if _matches(parts, [statement, *sources])
        }:
            used |= excuses
        elif not trial.catches(_without(launch.ptx, line, statement)):
            survivors.append(f"PTX line {line}, `{statement}`, from {sources}")
    assert not survivors, "\n".join(survivors)
    assert used == set(target.harmless), "a reason is left over"


def _waits(kernel):
    structs = re.split(r"\n(?=struct )", compiler.headers()[kernel.header].decode())
    name = kernel.struct.rpartition(":")[2]
    code = "".join(each for each in structs if re.match(rf"struct {name}\b", each))
    assert code
    return re.search("__syncthreads|wait|PairedGemm|TmemScores|SequenceSort", code)


def test_every_kernel_that_waits_is_a_target():
    targeted = {re.sub(r"_(d[qkv])+_", "_backward_", target.kernel) for target in TARGETS}
    assert {kernel.name for kernel in KERNELS if _waits(kernel)} - targeted == set()


SOURCE_MUTANTS = {
    "the diagonal": ("attention/sequence.cuh", "q + diagonal + 1)", "q + diagonal + 2)"),
    "the last key": ("attention/apply_mods.cuh", "column >= end[row]", "column > end[row]"),
    "the last row": ("attention/epilogue.cuh", "= position < rows.end;", "= position <= rows.end;"),
    "the swizzle bit": ("sm90/wgmma.cuh", "(1u << 30)", "(2u << 30)"),
    "a stride bit": ("sm90/wgmma.cuh", "(1024 >> 4)", "(1040 >> 4)"),
    "a panel bit": ("sm90/tile.cuh", "(kAtomBytes >> 4 << 16)", "(kAtomBytes >> 5 << 16)"),
}


@pytest.mark.parametrize("name", SOURCE_MUTANTS)
def test_a_changed_bound_or_descriptor_is_caught(name, monkeypatch):
    path, right, wrong = SOURCE_MUTANTS[name]
    header = compiler.headers()[path].decode()
    assert header.count(right) == 1
    changed = compiler.headers() | {path: header.replace(right, wrong).encode()}
    monkeypatch.setattr(compiler, "headers", lambda: changed)
    q, k, v = random_qkv("cpu", 300, 290, 128, batch=1, heads=1)
    try:
        with simulate("sm90"):
            results = torch.ops.ext.flex_attn(q, k, v, causal=True)
    except SimulationError as error:
        assert error.kind != "unknown instruction", f"no valid kernel: {error}"
    else:
        with pytest.raises(AssertionError):
            assert_accurate(results, q, k, v, mask_mod=causal)
