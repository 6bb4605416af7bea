"""What the backend swaps on a GPU that we have not timed, before and after `tune`."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.inductor.test_integer_swaps import compiled, ops_of, rewritten
from tests.planning import B200, L4
from tests.sim import simulate
from torchext import cli
from torchext.cli import check, trials, tune
from torchext.cli.trials import AttentionShape, GemmShape
from torchext.inductor import decisions, post_grad, tuning
from torchext.inductor.settings import Settings
from torchext.runtime import torch_private

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_outcomes(isolate_cache_entries):
    isolate_cache_entries("tuning")


@pytest.fixture(autouse=True)
def small_trials(monkeypatch):
    monkeypatch.setattr(
        trials,
        "PREFILL_SHAPES",
        [AttentionShape(1, 2, 130, 130, causal) for causal in (False, True)],
    )
    monkeypatch.setattr(trials, "DECODING_SHAPES", [AttentionShape(1, 4, 1, 200, False)])
    monkeypatch.setattr(
        trials, "FEW_ROW_SHAPES", [GemmShape(32, 128, 128), GemmShape(128, 128, 128)]
    )
    monkeypatch.setattr(trials, "MANY_ROW_SHAPES", [GemmShape(256, 128, 128)])


def as_function(op):
    """Dynamo does not trace an op that it is given directly."""
    return lambda *args: op(*args)


def outcome_of(function, *inputs):
    """Returns the backend's one decision. Inductor stops after our pass."""

    def stop(graph):
        raise RuntimeError("decided")

    torch.compiler.reset()
    options = {"post_grad_custom_post_pass": stop}
    with (
        mock.patch.object(decisions, "Decision", wraps=decisions.Decision) as made,
        pytest.raises(Exception, match="decided"),
    ):
        torch.compile(as_function(function), backend="ext", options=options, fullgraph=True)(
            *inputs
        )
    (call,) = made.call_args_list
    return call.args[2]


def is_swapped(outcome):
    return isinstance(outcome, decisions.Swap)


@pytest.mark.parametrize("architecture", ["sm80", "sm90", "sm100"])
@pytest.mark.parametrize("force", [False, True])
def test_the_backend_keeps_pytorchs_kernels_where_ours_are_untimed(architecture, force):
    def model(q, a):
        return F.scaled_dot_product_attention(q, q, q), torch._int_mm(a, a.T)

    inputs = torch.randn(1, 1, 256, 64).bfloat16(), torch.ones(64, 64, dtype=torch.int8)
    with simulate(architecture):
        found = ops_of(rewritten(model, *inputs, options={"ext.strict": True, "ext.force": force}))
    assert {"flex_attn", "i8_dot"} & set(found) == (
        {"flex_attn", "i8_dot"} if force or architecture == "sm90" else set()
    )


def test_an_int_mm_that_pytorch_refuses_is_swapped_on_any_gpu():
    a, b = torch.ones(16, 64, dtype=torch.int8), torch.ones(64, 64, dtype=torch.int8)
    with simulate("sm80"):
        module = rewritten(lambda a, b: torch._int_mm(a, b), a, b, options={"ext.strict": True})
    assert ops_of(module) == ["i8_dot"]


@pytest.mark.parametrize("architecture", ["sm80", "sm100"])
def test_what_wins_by_construction_needs_no_tuning(architecture):
    def positions(q):
        return torch.arange(q.shape[2])[:, None], torch.arange(q.shape[2])

    def written_out(q):
        return (q @ q.mT).softmax(-1) @ q

    def causal_mask(q):
        return F.scaled_dot_product_attention(q, q, q, torch.ge(*positions(q)))

    def window(q):
        return F.scaled_dot_product_attention(q, q, q, torch.sub(*positions(q)).abs() < 100)

    def bias(q):
        return F.scaled_dot_product_attention(q, q, q, torch.sub(*positions(q)).to(q.dtype))

    q = torch.randn(1, 2, 1024, 64).bfloat16()
    with simulate(architecture):
        assert all(is_swapped(outcome_of(each, q)) for each in (written_out, causal_mask, window))
        assert "python -m torchext tune" in outcome_of(bias, q).remedy


def first_trials():
    """One of each workload, by its name."""
    return {each.workload: each for each in reversed(list(trials.trials(B200)))}


# PyTorch's flex_attention takes no CPU tensors that need a gradient.
WORKLOADS = [name for name in first_trials() if not name.startswith("flex_attention, training")]


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.one_in(9)
def test_a_trials_node_is_swapped_when_its_own_workload_has_won(workload):
    sides, others = first_trials()[workload].make(CPU), set(first_trials()) - {workload}
    with simulate("sm100") as simulation:
        assert "python -m torchext tune" in outcome_of(sides.pytorch, *sides.inputs).remedy
        tuning.write(simulation.gpu, dict.fromkeys(others, 2.0) | {workload: 0.9})
        assert f"0.90 times as fast as PyTorch's for {workload}" in str(
            outcome_of(sides.pytorch, *sides.inputs)
        )
        tuning.write(simulation.gpu, dict.fromkeys(others, 0.5) | {workload: 1.1})
        assert is_swapped(outcome_of(sides.pytorch, *sides.inputs))


@pytest.mark.parametrize(
    "workload", [name for name in WORKLOADS if "dim" not in name or "dim 64" in name]
)
@pytest.mark.one_in(4)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_both_sides_of_a_trial_agree(workload):
    """The swapped node stands in for the GEMMs that PyTorch lacks on a CPU."""
    for trial in (each for each in trials.trials(B200) if each.workload == workload):
        sides = trial.make(CPU)._replace(compiles_pytorch=False)
        if workload.startswith("_"):
            torch.compiler.reset()
            sides = sides._replace(pytorch=compiled(as_function(sides.pytorch)))
        tune._require_agreement(*tune._calls(sides))


def test_only_nodes_that_pytorch_has_a_kernel_for_are_tried():
    nodes = {each.workload.partition(",")[0] for each in trials.trials(L4)}
    assert nodes == {"SDPA", "SDPA with a bias", "flex_attention", "_int_mm"}


def tuned(monkeypatch, milliseconds, **options):
    """Runs the command for `_int_mm` alone, with a clock that gives these times in turn."""
    every, times = trials.trials, itertools.cycle(milliseconds)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(check, "examples", lambda gpu: [])
    monkeypatch.setattr(
        tune, "trials", lambda gpu: (each for each in every(gpu) if "_int_mm" in each.workload)
    )
    monkeypatch.setattr(tune, "do_bench", lambda call, **_: next(times))
    with simulate("sm80", **options) as simulation:
        return cli.main(["tune"]), simulation.gpu


def test_a_workload_counts_by_its_worst_shape(monkeypatch, capsys):
    code, gpu = tuned(monkeypatch, [*[3, 1] * 3, *[1, 2] * 3, *[3, 2] * 3])
    assert code == 0 and tuning.read(gpu) == {"_int_mm, few rows": 0.5, "_int_mm, many rows": 1.5}
    printed = " ".join(capsys.readouterr().out.split())
    assert "| 3/3 | _int_mm, many rows | 256 x 128 x 128 | 3000.0 | 2000.0 | 1.50 |" in printed
    assert "in 1 of 2 workloads" in printed and tuning.read(L4) == {}


def test_a_wrong_result_never_wins(monkeypatch, capsys):
    code, gpu = tuned(
        monkeypatch, [9, 1], edit=lambda name, ptx: ptx.replace(".s32.s8.s8", ".s32.u8.s8")
    )
    assert code == 1 and "The results differ" in capsys.readouterr().out
    assert set(tuning.read(gpu).values()) == {tuning.NOT_COMPARED}


def test_a_trial_that_pytorch_refuses_is_no_fault_of_ours(monkeypatch, capsys):
    monkeypatch.setattr(
        torch_private, "int_mm", mock.Mock(side_effect=RuntimeError("not supported"))
    )
    code, gpu = tuned(monkeypatch, [9, 1])
    assert code == 0 and "PyTorch raised: not supported" in capsys.readouterr().out
    assert not any(map(tuning.wins, tuning.read(gpu).values()))


def test_without_a_gpu_there_is_nothing_to_tune(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit):
        cli.main(["tune"])
    assert "PyTorch sees no GPU" in capsys.readouterr().err


def test_an_outcome_rules_on_hopper_too():
    a = torch.ones(64, 64, dtype=torch.int8)
    with simulate("sm90") as simulation:
        assert is_swapped(outcome_of(torch._int_mm, a, a.T))
        tuning.write(simulation.gpu, {"_int_mm, few rows": 0.5})
        assert not is_swapped(outcome_of(torch._int_mm, a, a.T))


def test_inductors_cache_tells_outcomes_apart():
    before = post_grad.PostGradPass(Settings(), None, [L4]).uuid()
    tuning.write(L4, {"_int_mm, few rows": 2.0})
    assert post_grad.PostGradPass(Settings(), None, [L4]).uuid() != before
