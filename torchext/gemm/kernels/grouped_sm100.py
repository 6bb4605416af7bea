"""The grouped GEMM of 16-bit operands on Blackwell."""

from collections.abc import Iterator
from typing import Literal

from torchext.gemm.examples import grouped_examples, scaled_weights_example, sizes_for_pairs
from torchext.gemm.kernels import pairs
from torchext.gemm.kernels.grouped import GroupedGemm
from torchext.runtime.device import BLACKWELL
from torchext.runtime.kernel import Config, Example, Grid
from torchext.runtime.params import Struct, Value
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import TensorMeta

_STAGE_K, _STAGE_BYTES = 64, 2 * pairs.OPERAND_BYTES


class GroupedGemmSm100(GroupedGemm):
    name = "ext_grouped_gemm_sm100"
    summary = "M-grouped and K-grouped GEMM in bf16 or fp16"
    header, struct = "sm100/grouped_gemm.cuh", "sm100::GroupedGemm"
    gpus = BLACKWELL
    self_check = "grouped"
    tile_rows, tile_columns, is_dynamic = pairs.TILE, pairs.TILE, False

    def summed_size(self, k_size: int) -> int:
        passes = self.problem.parts_of_a * self.problem.parts_of_b
        return k_size if passes == 1 else passes * round_up(k_size, _STAGE_K)

    def source(self, name: Literal["a", "b"], operand: TensorMeta) -> Value:
        if (parts := self.problem.parts_of_a if name == "a" else self.problem.parts_of_b) > 1:
            matrices, rows, k_size = operand.shape
            operand = operand.view((parts * matrices, rows, k_size), (rows * k_size, k_size, 1))
        if self.a_is_transposed or (name == "b" and self.b_is_transposed):
            return self.tensor_map(name, operand, box_rows=64)
        return self.tensor_map(name, operand, box_rows=pairs.TOKEN_BOX if name == "a" else 128)

    def config(self) -> Config:
        problem = self.problem
        parts = {"kPartsOfA": problem.parts_of_a, "kPartsOfB": problem.parts_of_b}
        return (
            super().config() | pairs.pair_config(self.gpu, problem.epilogue, _STAGE_BYTES) | parts
        )

    def params(self) -> Struct:
        steps = ceil_div(self.problem.a.shape[1], _STAGE_K)
        return {**super().params(), "epilogue": self.epilogue_params(), "steps_of_a_pass": steps}

    def epilogue_params(self) -> Struct:
        return pairs.scaling_epilogue(self.problem.epilogue)

    def grid(self) -> Grid:
        return pairs.pair_grid(self.gpu, self.schedule, _STAGE_BYTES)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield from grouped_examples(sizes_for_pairs(sms))
        yield scaled_weights_example("int8")
        yield scaled_weights_example("fp8_block")
