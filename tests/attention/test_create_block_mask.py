import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import causal
from tests.attention.test_block_masks import uneven
from torchext.runtime.device import BLACKWELL


def assert_same(ours, theirs):
    assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
    for name, expected in vars(theirs).items():
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(getattr(ours, name), expected, rtol=0, atol=0, msg=name)
        else:
            assert getattr(ours, name) == expected, name


@pytest.mark.only_on("sm80")
@pytest.mark.parametrize("name", catalogue.MASK_MODS)
def test_every_mask(kernel_device, name, op_runs):
    arguments = (
        catalogue.make("mask", name, kernel_device)["mask_mod"],
        *catalogue.SHAPE,
        kernel_device,
        64,
    )
    assert_same(torchext.create_block_mask(*arguments), create_block_mask(*arguments))
    assert len(op_runs) == 1


@pytest.mark.parametrize("block", [128, 300, (256, 64), (7, 20)])
def test_sizes(device, block):
    for sizes in [(2, 2, 700, 777), (None, None, 1, 1), (None, 3, 256, 1280), (2, None, 600, 5)]:
        for mod in (uneven, causal, lambda b, h, q, kv: q.new_ones((), dtype=torch.bool)):
            arguments = mod, *sizes, device, block
            assert_same(torchext.create_block_mask(*arguments), create_block_mask(*arguments))


def test_inside_compile():
    build = torch.compile(torchext.create_block_mask, backend="eager", fullgraph=True)
    arguments = causal, None, None, 300, 300, "cpu"
    assert_same(build(*arguments), create_block_mask(*arguments))


def test_a_bad_block_size():
    with pytest.raises(ValueError, match=r"from 1 to .* \(128, 0\)"):
        torchext.create_block_mask(causal, None, None, 8, 8, "cpu", (128, 0))


@pytest.mark.only_on("sm90", *BLACKWELL)
def test_a_mask_that_no_program_expresses_warns_and_takes_pytorchs(kernel_device):
    arguments = lambda b, h, q, kv: (q - kv).float().sinh() > 0, 1, 1, 300, 300, kernel_device
    with pytest.warns(match="`sinh` is not supported.*Using PyTorch's create_block_mask"):
        assert_same(torchext.create_block_mask(*arguments), create_block_mask(*arguments))
