"""What the kernels of csrc/sm100/paired_gemm.cuh share."""

from torchext.gemm.kernels.grouped import Epilogue, Schedule
from torchext.runtime.device import Gpu
from torchext.runtime.kernel import Config, Grid
from torchext.runtime.params import Struct
from torchext.runtime.sizes import minimum

TILE = 256  # rows and columns, of a pair
OPERAND_BYTES = 128 * 128  # of a CTA's stage
TOKEN_BOX = 32  # rows, so that a short tile loads little more than it needs
_MOST_STAGES = 6
_BARRIER_BYTES = 1024


def _stages(gpu: Gpu, stage_bytes: int) -> int:
    return min((gpu.shared_bytes - _BARRIER_BYTES) // stage_bytes, _MOST_STAGES)


def pair_config(gpu: Gpu, epilogue: Epilogue, stage_bytes: int) -> Config:
    return {
        "kStages": _stages(gpu, stage_bytes),
        "kWeightFactors": epilogue.weight_factors is not None,
        "kTokenFactors": epilogue.token_factors is not None,
    }


def scaling_epilogue(epilogue: Epilogue) -> Struct:
    return {"weight_factors": epilogue.weight_factors, "token_factors": epilogue.token_factors}


def pair_grid(gpu: Gpu, schedule: Schedule, stage_bytes: int) -> Grid:
    pairs = minimum(schedule.max_tiles, max(gpu.sms // 2, 1))
    shared_bytes = _stages(gpu, stage_bytes) * stage_bytes + _BARRIER_BYTES
    return Grid(ctas=2 * pairs, threads=320, shared_bytes=shared_bytes, cluster=2)
