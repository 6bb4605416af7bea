"""`attn_implementation="ext"` gives eager's result in every model type, or says why it cannot."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch

from tests.integrations import small_models
from torchext.integrations.hugging_face import attention_layers

# Each reads or edits its mask, passes a keyword of its own, or has its own attention.
UNUSUAL = [
    ("doge", "forward"),
    ("gemma4_text", "generate"),
    ("inkling2_text", "forward"),
    ("deepseek_v32", "forward"),
    ("deepseek_v4", "generate"),
    ("beit", "forward"),
    ("t5gemma2", "forward"),
    ("mpnet", "forward"),
    ("git", "forward"),
    ("gpt_neo", "generate"),
    ("bridgetower", "forward"),
]
SDPA_DIFFERS_FROM_EAGER = {"diffusion_gemma", "sam3", "sam3_lite_text"}  # badly conditioned


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Some default configs name a backbone or a kernel on the hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def agree(found, expected):
    pairs = (
        [t.nan_to_num(torch.nan, 0, 0) for t in pair] for pair in zip(found, expected, strict=True)
    )
    return all((ours - right).norm() <= 1e-3 * right.norm() for ours, right in pairs)


def outcome(small, expected, cache):
    """For both routes: "right", or the error that names a remedy."""
    for has_kernel in (True, False):
        with (
            mock.patch.object(attention_layers, "has_kernel", return_value=has_kernel),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("error", ".*does not know the keyword")
            warnings.filterwarnings("ignore", ".*computes attention itself|.*sliding_window")
            try:
                found = small.run(small.build("ext"), cache)
            except ValueError as error:
                assert 'attn_implementation="eager"' in str(error)
                return str(error)
        # A padded query sees no key, and differs as with SDPA. A recurrent layer passes that on.
        if not agree(found, expected):
            has_padded_queries = small.use == "generate" and "attention_mask" in small.inputs
            assert has_padded_queries or small.config["model_type"] in SDPA_DIFFERS_FROM_EAGER
            assert agree(found, small.run(small.build("sdpa"), cache))
    return "right"


def outcomes(kind, use):
    found = []
    for padded in (False, True):
        if (built := small_models.find(kind, use, padded)) is None:
            break
        small, eager, expected = built
        found.append(outcome(small, expected, cache=None))
        in_static_cache = None
        if use == "generate" and padded:
            with contextlib.suppress(Exception):  # not every model takes one
                in_static_cache = small.run(eager, "static")
        if in_static_cache:
            found.append(outcome(small, in_static_cache, "static"))
        if "input_ids" not in small.inputs:
            break
    return found


@pytest.mark.parametrize(("kind", "use"), UNUSUAL)
def test_an_unusual_model_is_right(kind, use):
    if (kind, use) not in small_models.CASES:
        pytest.skip("this transformers lacks it")
    assert set(outcomes(kind, use)) == {"right"}


@pytest.mark.parametrize(("kind", "use"), small_models.CASES)
@pytest.mark.one_in(90)
def test_any_model_is_right_or_names_a_remedy(kind, use):
    if not outcomes(kind, use):
        pytest.skip("it does not run at a small size")
