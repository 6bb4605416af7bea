"""Compiles each kernel once for all the tests, whichever process asks first."""

import dataclasses
import pickle
import re

import torch
from filelock import FileLock

from tests import sampling
from torchext.runtime import cache, compiler
from torchext.runtime import device as devices


def _key(source):
    return f"tests-{compiler.cache_key(source)}"


def compiled(source):
    sampling.require_drawn(source)
    key = _key(source)
    cache.folder().mkdir(parents=True, exist_ok=True)
    with FileLock(cache.folder() / f"{key}.lock"):
        if (stored := cache.read(key)) is None:
            stored = pickle.dumps(compiler.compile_kernel(source))
            cache.write(key, stored)
    return pickle.loads(stored)


def spilled_bytes(source):
    """Also asserts that ptxas has nothing else to say."""
    log = compiled(source).log
    assert not re.search(r"C75\d\d|warning", log), log
    return int(re.search(r"(\d+) bytes spill stores", log)[1])


def without_machine_code(source):
    """The same PTX in half the time."""
    return dataclasses.replace(source, target=source.target.replace("sm_", "compute_"))


def ptx(source):
    return compiled(source if cache.read(_key(source)) else without_machine_code(source)).ptx


def ptx_with_source_lines(source):
    return ptx(dataclasses.replace(source, line_info=True))


def target_of(device):
    """Of the GPU, real or simulated."""
    return devices.gpu_of(torch.empty(0, device=device).device).target
