"""The grouped GEMM that upcasts MX weights in registers, on `mma.sync`."""

from collections.abc import Iterator

from torchext.gemm.examples import upcast_examples
from torchext.gemm.kernels.mx import MxGemm, MxProblem, Tile, pipeline_stages
from torchext.runtime.device import NOT_HOPPER
from torchext.runtime.kernel import Example
from torchext.runtime.params import I64, Struct


def make_tile(problem: MxProblem, tokens: int, ctas_per_sm: int) -> Tile:
    weight_bytes = 128 // problem.weight_format.per_byte
    stage = 128 * (weight_bytes + 2 * problem.token_parts * tokens) + problem.scale_bytes
    ctas_per_sm = max(1, min(ctas_per_sm, problem.gpu.shared_bytes // (3 * stage + 1024)))
    stages, shared_bytes = pipeline_stages(problem.gpu, stage, ctas_per_sm)
    return Tile(
        rows=128,
        tokens=tokens,
        threads=128,
        ctas_per_sm=ctas_per_sm,
        shared_bytes=shared_bytes,
        config={"kFragments": 2, "kStages": stages},
    )


class MxGemmSm80(MxGemm):
    name = "ext_mx_gemm_sm80"
    summary = "M-grouped GEMM that upcasts quantised weights to bf16"
    header, struct = "sm80/mx_gemm.cuh", "sm80::MxGemm"
    gpus = NOT_HOPPER
    is_dynamic = False

    @classmethod
    def choose_tile(cls, problem: MxProblem) -> Tile:
        if problem.has_few_tokens:
            return make_tile(problem, tokens=16, ctas_per_sm=4)
        return make_tile(problem, tokens=64 // problem.token_parts, ctas_per_sm=2)

    def params(self) -> Struct:
        weights = self.problem.weights
        return {
            "weights": weights,
            "expert_stride": I64(weights.strides[0]),
            "weight_stride": I64(weights.strides[1]),
            "tokens": self.tokens,
            "part_stride": I64(self.part_bytes),
            "token_stride": I64(self.token_bytes),
            "problem": self.problem_params(),
        }

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        return upcast_examples()
