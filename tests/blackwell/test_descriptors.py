"""Our descriptors equal those that CUTLASS's headers compute on the host."""

import os
import subprocess
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

from torchext.runtime import compiler


def folder_of(distribution, header):
    found = next(f for f in metadata.files(distribution) if f.as_posix().endswith(f"/{header}"))
    return Path(found.locate()).parents[header.count("/")]


@pytest.mark.skipif(not find_spec("cutlass_library"), reason="needs nvidia-cutlass")
def test_against_cutlass(tmp_path):
    folders = (
        folder_of("nvidia-cutlass", "cute/tensor.hpp"),
        folder_of("triton", "cuda_runtime_api.h"),
        folder_of("nvidia-cuda-cccl", "cuda/std/utility"),
    )
    source, program = Path(__file__).with_name("cutlass_descriptors.cpp"), tmp_path / "program"
    flags = ["-std=c++17", "-w", *(f"-I{folder}" for folder in folders)]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
    lines = subprocess.check_output([program], text=True).splitlines()
    assertions = [line for line in lines if line.startswith("static_assert")]
    assert len(assertions) == 68
    header = '#include "sm100/descriptors.cuh"\nusing namespace ext;\nusing namespace sm100;\n'
    compiler.compile_kernel(
        compiler.KernelSource("same", header + "\n".join(assertions), "sm_100a")
    )
