"""Records a release's interface, and files that it saved: `python record.py FOLDER`.

Run it where `torchext` is that release, with the oldest PyTorch at hand.
"""

import inspect
import json
import sys
from pathlib import Path

import torch

import torchext

FUNCTIONS = ["create_block_mask", "explain", "flex_attention", "mx_fold", "mx_grouped_mm"]
METHODS = ["__init__", "forward", "from_float", "from_gpt_oss"]


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return {
        each.name: {"kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": each.default})
        for each in found
    }


def interface():
    names = [n[5:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("ext::")]
    functions = {name: getattr(torchext, name) for name in FUNCTIONS}
    functions |= {f"MXExperts.{name}": getattr(torchext.MXExperts, name) for name in METHODS}
    return {
        "names": sorted(torchext.__all__),
        "schemas": {n: str(getattr(torch.ops.ext, n).default._schema) for n in sorted(names)},
        "signatures": {name: parameters(each) for name, each in functions.items()},
    }


def experts(format):
    gate_up, down, bias = torch.randn(2, 64, 32), torch.randn(2, 32, 32), torch.randn(2, 32)
    return torchext.MXExperts.from_float(gate_up, down, format, down_bias=bias)


class EveryFamily(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(torch.rand(2) / 9)
        self.register_buffer("weights", torch.randint(-9, 9, (32, 32), dtype=torch.int8))
        self.matrices = torch.nn.Parameter(torch.randn(2, 32, 32).bfloat16())
        self.experts = experts("mxfp4")

    def forward(self, x, ids, gates):
        def capped_alibi(score, b, h, q, kv):
            return 20 * torch.tanh(score / 20) + self.slopes[h] * (kv - q)

        x = torchext.flex_attention(x, x, x, capped_alibi, mask_mod=lambda b, h, q, kv: q - kv < 9)
        data, scale = torch.ops.ext.i8_quantize(x[0, 1])
        x = torch.ops.ext.i8_scaled_dot(data, self.weights, scale, self.slopes[0])
        x = torchext.mx_grouped_mm(x, self.matrices, torch.tensor([7, 20], dtype=torch.int32))
        return self.experts(x, ids, gates)


@torch.no_grad()
def record(folder):
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    x, routing = (
        torch.randn(1, 2, 20, 32).bfloat16(),
        (torch.randint(2, (20, 2)), torch.rand(20, 2)),
    )
    model = EveryFamily()
    program = torch.export.export(model, (x, *routing))
    for node in program.graph.nodes:  # these name files of the machine
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program.pt2")
    layers = {format: experts(format) for format in ("mxfp4", "mxfp8", "mxfp8_e5m2")}
    torch.save(layers["mxfp4"], folder / "module.pt")
    scales, offs = torch.randint(255, (130, 5), dtype=torch.uint8), torch.tensor([3, 130]).int()
    tensors = {
        "inputs": (x, *routing),
        "program": model(x, *routing),
        "state_dicts": {format: each.state_dict() for format, each in layers.items()},
        "experts": {format: each(x[0, 0], *routing) for format, each in layers.items()},
        "swizzles": [
            (args, torch.ops.ext.swizzle_scales(*args))
            for args in ((scales,), (scales, offs), (scales.view(2, 65, 5),))
        ],
    }
    torch.save(tensors, folder / "tensors.pt")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
