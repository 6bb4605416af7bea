"""`import torchext` needs nothing of PyTorch's compiler."""

import subprocess
import sys

WITHOUT_DYNAMO = """
import sys, torch, torchext
assert not {"torch._dynamo", "torch._inductor", "torchext.inductor"} & set(sys.modules)
"""
WITHOUT_A_PRIVATE_NAME = """
import torch, torch._dispatch.python as private
del private.enable_python_dispatcher
import torchext
q = torch.ones(1, 1, 4, 8)
assert torch.equal(torchext.flex_attention(q, q, q, lambda s, b, h, i, j: s + i), q)
try:
    torchext.explain
except ImportError as error:
    assert "enable_python_dispatcher" in str(error)
else:
    raise AssertionError("the backend no longer needs that name")
"""


def test_it_does_not_load_dynamo():
    subprocess.run([sys.executable, "-c", WITHOUT_DYNAMO], check=True)


def test_it_survives_the_loss_of_a_name_that_only_compiling_needs():
    subprocess.run([sys.executable, "-c", WITHOUT_A_PRIVATE_NAME], check=True)
