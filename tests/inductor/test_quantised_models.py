"""Models whose linear layers torchao has quantised to int8."""

from pydoc_data.topics import topics

import pytest
import torch

from tests import pretrained
from tests.conftest import HAS_HOPPER
from tests.inductor.test_integer_swaps import ops_of, rewritten
from tests.sim import simulate
from torchext.runtime.device import BLACKWELL

transformers = pytest.importorskip("transformers")
torchao = pytest.importorskip("torchao.quantization")


@pytest.fixture(autouse=True)
def as_on_cuda(monkeypatch):
    """On some CPUs torchao goes by way of uint8. This is what it does on a GPU."""
    monkeypatch.setattr(
        "torchao.kernel.intmm._int_scaled_matmul_cpu",
        lambda a, b, scales: torch._int_mm(a, b) * scales.expand(len(a), b.shape[1]),
    )


def quantised_linears(model, **options):
    config = torchao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False, **options)
    torchao.quantize_(model, config)
    return [module for module in model.modules() if isinstance(module, torch.nn.Linear)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_linear_becomes_one_op(dtype, dynamic):
    device = "cuda" if HAS_HOPPER else "cpu"
    (linear,) = quantised_linears(torch.nn.Linear(64, 32, device=device, dtype=dtype))
    module = rewritten(linear, torch.randn(2, 20, 64, device=device, dtype=dtype), dynamic=dynamic)
    (result,) = module.graph.output_node().args[0]
    assert ops_of(module) == ["i8_scaled_dot"] and "i8_scaled_dot" in result.args[0].name


@pytest.mark.only_on("sm90", *BLACKWELL)
@pytest.mark.parametrize("mapping", ["SYMMETRIC", "ASYMMETRIC"])
def test_a_linear_keeps_its_result(device, mapping, op_runs):
    linear = torch.nn.Linear(64, 32, device=device)
    quantised_linears(linear, act_mapping_type=torchao.MappingType[mapping])
    x = torch.randn(2, 20, 64, device=device)
    with torch.no_grad():
        found = torch.compile(linear, backend="ext", options={"ext.force": True})(x)
        assert (found - linear(x)).norm() < 1e-3 * found.norm() and len(op_runs) == 1


@pytest.mark.only_on("gpu")
def test_every_linear_of_a_llama_is_swapped():
    config = transformers.LlamaConfig(
        vocab_size=1000, hidden_size=1024, intermediate_size=2816, num_hidden_layers=2
    )
    model = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()
    tokens = torch.randint(1000, (2, 300), device="cuda")
    with torch.no_grad():
        unquantised = model(tokens).logits.float()
        linears, eager = quantised_linears(model), model(tokens).logits
        compiled = torch.compile(model, backend="ext", options={"ext.strict": True})
        ours = compiled(tokens, use_cache=False).logits
        with torch.profiler.profile() as profile:
            compiled(tokens, use_cache=False)
            torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert names.count("ext::i8_scaled_dot") == len(linears) == 15 and "aten::_int_mm" not in names
    assert (ours - unquantised).norm() <= 1.1 * (eager - unquantised).norm()


@pytest.mark.skipif(HAS_HOPPER, reason="needs a download, and tests the simulated kernels")
def test_smollm2_keeps_its_perplexity():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = pretrained.load(transformers.AutoModelForCausalLM, name, dtype=torch.float32).eval()
    text = " ".join(topics["execmodel"].split()[3:])
    tokens = pretrained.load(transformers.AutoTokenizer, name)(text, return_tensors="pt").input_ids
    tokens, linears = tokens[:, :128], quantised_linears(model.model)

    def perplexity():
        with torch.no_grad():
            return model(tokens, labels=tokens).loss.exp().item()

    unswapped = perplexity()
    for linear in linears:  # compiling the whole model would take minutes
        linear.forward = torch.compile(
            linear.forward, backend="ext", options={"ext.force": True}, dynamic=False
        )
    with simulate("sm90") as simulation:
        swapped = perplexity()
    print(f"perplexity {swapped:.3f}, and {unswapped:.3f} unswapped")
    assert len(simulation.launches) == len(linears) == 210
    assert unswapped < 100 and abs(swapped / unswapped - 1) < 0.01
