"""What the kernels of csrc/sm100/paired_gemm.cuh share."""

from torchext.gemm.kernels.grouped import Schedule
from torchext.runtime.device import Gpu
from torchext.runtime.kernel import Grid
from torchext.runtime.sizes import minimum

TILE = 256  # rows and columns, of a pair
STAGES = 6
OPERAND_BYTES = 128 * 128  # of a CTA's stage
TOKEN_BOX = 32  # rows, so that a short tile loads little more than it needs


def pair_grid(gpu: Gpu, schedule: Schedule, stage_bytes: int) -> Grid:
    pairs = minimum(schedule.max_tiles, max(gpu.sms // 2, 1))
    return Grid(ctas=2 * pairs, threads=320, shared_bytes=STAGES * stage_bytes + 1024, cluster=2)
