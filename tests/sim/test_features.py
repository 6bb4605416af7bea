"""Each hardware feature on its own, and what the simulator reports about a broken kernel."""

import re

import pytest
import torch

from tests.sim import SimulationError, machine, probes, simulate
from tests.sim.driver import COMPLETIONS
from tests.sim.probes import scalar_forms

FILES = ("features.cu", "faults.cu")
FAULTS = {
    "waits_for_too_many_bytes": "deadlock: (?s:.*)waits for the mbarrier at shared address 33792",
    "skips_a_barrier_in_some_lanes": "deadlock: (?s:.*)waits for the lanes with mask",
    "reads_past_a_tensor": "out of bounds: .* reads 4 bytes at offset 32768 of an input of 32768",
    "writes_an_input": "out of bounds: .* writes 4 bytes at offset 0 of an input",
    "writes_past_shared_memory": "out of bounds: .* at shared address",
    "reads_an_unaligned_vector": "misaligned: .* no multiple of 16",
    "reads_before_a_load_ends": "unfinished write: .* which warp 0 writes at .*cp.async.bulk",
    "reads_before_cp_async_ends": "unfinished write: .* writes at .*cp.async.ca",
    "omits_a_barrier": "race: .* with no barrier between them",
    "overwrites_an_operand": "unfinished read: .* reads at .*wgmma",
    "reads_running_sums": "busy register: .* reads a register of .*wgmma",
    "omits_the_wgmma_fence": "missing wgmma fence",
    "omits_the_proxy_fence": "missing proxy fence",
    "refills_without_a_proxy_fence": "missing proxy fence: .* writes .* reads at .*ld.shared",
}


@pytest.mark.parametrize("completion", COMPLETIONS)
@pytest.mark.parametrize("name", probes.EXPECTED)
def test_feature(name, completion):
    words = probes.random_words(name)
    with simulate("sm90", completion=completion):
        out = probes.run(name, words)
    expected = probes.EXPECTED[name](words).flatten()
    assert torch.equal(out[: len(expected)], expected) and not out[len(expected) :].any()


@pytest.mark.parametrize("completion", COMPLETIONS)
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_with_its_warp_and_lines(name, completion):
    lines = probes.code("faults.cu").splitlines()
    start = lines.index(f"PROBE({name}) {{")
    line = next(i for i in range(start, len(lines)) if lines[i].endswith("// here"))
    with (
        simulate("sm90", 1, completion),
        pytest.raises(SimulationError, match=FAULTS[name]) as error,
    ):
        probes.run(name, probes.random_words(name), files=FILES)
    assert re.search(r"warp \d of block 0 at PTX line \d+ `", str(error.value))
    assert f"faults.cu:{line})" in str(error.value)


def test_unwritten_shared_memory_holds_nan():
    with simulate("sm90"):
        out = probes.run("reads_unwritten_shared_memory", probes.random_words(""), files=FILES)
    assert out[:128].view(torch.float32).isnan().all()


def test_every_scalar_form_runs_and_agrees_with_pytorch_on_a_sample():
    inputs = scalar_forms.random_inputs()
    with simulate("sm90"):
        out = scalar_forms.run(inputs)
    samples = {
        "mul.lo.s64": lambda a, b: a * b,
        "min.relu.s32": lambda a, b: torch.minimum(a.int(), b.int()).relu().long(),
        "max.relu.s32": lambda a, b: torch.maximum(a.int(), b.int()).relu().long(),
        "div.rn.f64": lambda a, b: (a.view(torch.float64) / b.view(torch.float64)).view(
            torch.int64
        ),
        "cvt.rn.f16.f32": lambda a, b: a.int().view(torch.float32).half().view(torch.uint16).long(),
    }
    for opcode, function in samples.items():
        i = [name for name, _ in scalar_forms.FORMS].index(opcode)
        assert not scalar_forms.differences(
            *scalar_forms.FORMS[i], out[i], function(*inputs[i, :2])
        ).any()


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("vadd.s32.s32.s32 %r0, %r1, %r1", "no family has it"),
        ("add.sat.s32 %r0, %r1, %r1", r"\.sat is not modelled"),
        ("cvt.rs.f16x2.f32 %r0, %r1, %r1", r"\.rs is not modelled"),
        ("mul.f32 %r0, %r1, %r1, %r1", "too many operands"),
        ("add.s32 %r0, %r1", "an operand is missing"),
        ("add.s32 %r0, [%r1], 1", "an operand is of a kind"),
        ("mov.u32 %r0, %clock", "%clock is not declared, or not modelled"),
        ("mov.u32 %r0, nowhere", "nowhere is not declared"),
        ("ld.global.v2.u32 {%r0, %r1, %r1}, [%r1]", "wrong number of registers"),
    ],
)
def test_an_unknown_form_is_refused_even_if_it_never_runs(statement, problem):
    text = f".entry kernel()\n{{\n.reg .b32 %r<2>;\nret;\n{statement};\n}}"
    with pytest.raises(SimulationError, match=f"unknown instruction: .*{problem}"):
        machine.run(text, "kernel", (1,), 32, 0, [], [], machine.Schedule())


def test_an_endless_loop_is_stopped():
    text = ".entry kernel()\n{\nagain: bra again;\n}"
    with pytest.raises(SimulationError, match="endless loop"):
        machine.run(text, "kernel", (1,), 32, 0, [], [], machine.Schedule(most_instructions=10**4))
