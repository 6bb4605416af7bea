"""A program that holds our ops is saved, and runs in a process that has only imported torchext."""

import subprocess
import sys

import torch

import torchext
from tests.conftest import NATIVE

SCRIPT = """
import sys, torch, torchext
inputs, expected = torch.load(sys.argv[2])
assert torch.equal(torch.export.load(sys.argv[1]).module()(*inputs), expected)
"""


class EveryFamily(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(torch.rand(2) / 9)
        self.register_buffer("weights", torch.randint(-9, 9, (64, 64), dtype=torch.int8))
        self.experts = torch.nn.Parameter(torch.randn(2, 64, 32).bfloat16())

    def forward(self, x, offs):
        def alibi(score, b, h, q, kv):
            return score + self.slopes[h] * (kv - q)

        x = torchext.flex_attention(x, x, x, alibi, mask_mod=lambda b, h, q, kv: q - kv < 9)
        data, scale = torch.ops.ext.i8_quantize(x[0, 1])
        x = torch.ops.ext.i8_scaled_dot(data, self.weights, scale, self.slopes[0])
        return torchext.mx_grouped_mm(x, self.experts, offs)


def test_an_exported_program_runs_at_another_length(tmp_path):
    device = "cuda" if NATIVE else "cpu"

    def inputs(length):
        offs = torch.tensor([7, length], dtype=torch.int32)
        return torch.randn(1, 2, length, 64).to(device, torch.bfloat16), offs.to(device)

    model, files = EveryFamily().to(device), (tmp_path / "program.pt2", tmp_path / "data.pt")
    shapes = {"x": {2: torch.export.Dim("length")}, "offs": None}
    exported = torch.export.export(model, inputs(40), dynamic_shapes=shapes)
    ops = {
        str(node.target).split(".")[1]
        for node in exported.graph.nodes
        if "ext." in str(node.target)
    }
    assert ops == {"flex_attn", "i8_quantize", "i8_scaled_dot", "mx_quantized_product"}
    torch.export.save(exported, files[0])
    torch.save((given := inputs(150), model(*given)), files[1])
    subprocess.run([sys.executable, "-c", SCRIPT, *files], check=True)


PACKAGE_SCRIPT = """
import sys, torch, torchext
inputs, expected = torch.load(sys.argv[2])
torch.testing.assert_close(torch._inductor.aoti_load_package(sys.argv[1])(*inputs), expected)
"""


def test_an_aotinductor_package_runs_in_a_new_process(tmp_path):
    device, files = "cuda" if NATIVE else "cpu", (tmp_path / "package.pt2", tmp_path / "data.pt")
    x, offs = torch.randn(1, 2, 40, 64).bfloat16(), torch.tensor([7, 40], dtype=torch.int32)
    model, inputs = EveryFamily().to(device), (x.to(device), offs.to(device))
    with torch.no_grad():
        exported = torch.export.export(model, inputs)
        torch._inductor.aoti_compile_and_package(exported, package_path=str(files[0]))
        torch.save((inputs, model(*inputs)), files[1])
    subprocess.run([sys.executable, "-c", PACKAGE_SCRIPT, *files], check=True)
