"""Plans an expert layer's forward, in as few launches and passes as the GPU can."""

import dataclasses
import functools

import torch

from torchext.gemm import fast, m_grouped
from torchext.gemm.kernels.fp8_sm90 import Fp8GemmSm90, Fp8Tokens, QuantizeFp8Blocks
from torchext.gemm.kernels.grouped import Epilogue, Gathered, GroupedProblem
from torchext.gemm.kernels.grouped_sm90 import GroupedGemmSm90, takes_small_tiles
from torchext.gemm.kernels.mx import MxProblem
from torchext.moe import reference
from torchext.moe.args import (
    FUNCTIONS,
    CombineArgs,
    ForwardArgs,
    forward_results,
)
from torchext.moe.kernels.activation import Activate
from torchext.moe.kernels.expert_gemms import (
    ActivatedFp8GemmSm90,
    ActivatedGemmSm90,
    ActivatedGemmSm100,
)
from torchext.moe.kernels.routing import (
    FEW_CHOICES,
    MAX_SORTED_EXPERTS,
    CombineRows,
    GatherTokens,
    SortChoices,
    add_dispatch,
)
from torchext.runtime.kernel import first_kernel
from torchext.runtime.op import run_by_name
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome
from torchext.runtime.tensor_meta import TensorMeta, contiguous

_OP = "moe_forward"


class _Forward:
    """Adds the launches. Buffers are added as they turn out to be needed."""

    def __init__(self, plan: Plan, args: ForwardArgs[TensorMeta]) -> None:
        self.plan, self.args = plan, args
        self.results = [plan.buffer(each) for each in forward_results(args)]
        self.out, self.kept, self.offs, self.row_of, self.choice_of = self.results
        self.rows = self._matrix(args.x.shape[1])
        self.inputs = self._matrix(args.gate_up.shape[1])
        self.inner = self._matrix(args.activation(self.inputs).width)

    def _matrix(self, columns: int) -> TensorMeta:
        return contiguous((self.choice_of.shape[0], columns), self.args.x.dtype, self.plan.device)

    def _first(self, rows: TensorMeta, out: TensorMeta, is_gated: bool = False) -> MxProblem:
        gemm = self.args.first_gemm(rows, self.offs, applies_swiglu=is_gated)
        return m_grouped.describe(self.plan.gpu, gemm, out)

    def _second(self, inner: TensorMeta, out: TensorMeta) -> MxProblem:
        gemm = m_grouped.describe(self.plan.gpu, self.args.second_gemm(inner, self.offs), out)
        return dataclasses.replace(gemm, has_settled_offsets=True)

    def needs_steps(self) -> bool:
        """Whether it takes separate ops, which copy what they must and have every route."""
        x = self.args.x
        gemms = self._first(self.rows, self.inputs), self._second(self.inner, self.rows)
        return (
            0 in (*self.inputs.shape, x.shape[1])
            or self.offs.shape[0] > MAX_SORTED_EXPERTS
            or not x.has_aligned_rows()
            or x.broadcast_strides[0] >= 2**30
            or any(map(m_grouped.needed_copies, gemms))
            or (self.args.fast and not all(map(self._takes_fast_route, gemms)))
        )

    def _takes_fast_route(self, gemm: MxProblem) -> bool:
        args = self.args
        is_usual = args.x.dtype == torch.bfloat16 and args.has_swiglu_epilogue
        return is_usual and not gemm.args.format and fast.takes(fast.with_mx_tokens(gemm))

    def _add_fast_gemm(self, gemm: MxProblem, gathered: Gathered | None = None) -> None:
        plan = self.plan
        others = fast.add_for_16_bit_tokens(plan, gemm, gathered)
        if gathered:
            plan.launch(GatherTokens(plan.gpu, gathered, gemm.args.x, self.offs, filter=others))
        m_grouped.add_upcasting_gemm(plan, gemm, others)

    def add_launches(self) -> None:
        plan, first = self.plan, self._first(self.rows, self.inputs)
        second = self._second(self.inner, results := plan.buffer(self.rows))
        if all(map(Fp8GemmSm90.takes, (first, second))) and self._has_gate_beside_up():
            Fp8GemmSm90.add_to(plan, second, tokens=self._add_first_in_fp8(first))
        elif self.args.fast:
            rows, inner = plan.buffer(self.rows), plan.buffer(self.inner)
            self._add_fast_gemm(self._first(rows, inner, is_gated=True), gathered=self._add_sort())
            self._add_fast_gemm(self._second(inner, results))
        else:
            inner = plan.buffer(self.inner)
            (self._add_quantized_first if first.args.w_format else self._add_plain_first)(inner)
            m_grouped.add_gemm(plan, self._second(inner, results))
        plan.launch(
            CombineRows(CombineArgs(results, self.row_of, self.args.expert_weights), self.out)
        )

    def _has_gate_beside_up(self) -> bool:
        return self.args.layout != "split" and not self.args.keeps_inputs

    def _add_dispatch(self) -> TensorMeta:
        rows = self.plan.buffer(self.rows)
        add_dispatch(self.plan, self.args.dispatch(), [rows, *self.results[2:]])
        return rows

    def _add_sort(self) -> Gathered:
        SortChoices.add_to(self.plan, self.args.dispatch(), self.results[2:])
        return Gathered(self.args.x, self.choice_of)

    def _activation_inputs(self) -> TensorMeta:
        return self.kept if self.args.keeps_inputs else self.plan.buffer(self.inputs)

    def _add_first_in_fp8(self, first: MxProblem) -> Fp8Tokens:
        """Each token is quantised once, and the epilogue quantises what the second GEMM reads."""
        plan, args = self.plan, self.args
        choice_of, tokens = self._add_sort().choice_of, QuantizeFp8Blocks.add_to(plan, args.x)
        inner = Fp8Tokens.add_to(plan, *self.inner.shape)
        gemm = GroupedProblem(
            _OP,
            a=contiguous(self.rows.shape, tokens.data.dtype, plan.device),
            b=first.args.w,
            offs=self.offs,
            epilogue=Epilogue(self.out, args.gate_up_bias, args.constants),  # `out` is not used
            gathered=Gathered(tokens.data, choice_of),
        )
        plan.launch(
            ActivatedFp8GemmSm90(
                plan.gpu,
                gemm,
                token_scales=tokens.scales,
                weights=first.args.scaled_weights(),
                activation=args.activation(self.inputs),
                results=inner,
            )
        )
        return inner

    def _add_quantized_first(self, inner: TensorMeta) -> None:
        args, rows = self.args, self._add_dispatch()
        activated = self._first(rows, inner, is_gated=True)
        if args.has_swiglu_epilogue or (
            self._has_gate_beside_up() and m_grouped.upcasts_weights(activated)
        ):
            activated.epilogue = activated.epilogue._replace(
                function=FUNCTIONS[args.function], has_gate=args.layout != "ungated"
            )
            m_grouped.add_gemm(self.plan, activated)
        else:
            m_grouped.add_gemm(self.plan, self._first(rows, inputs := self._activation_inputs()))
            self.plan.launch(Activate(self.args.activation(inputs), inner))

    def _add_plain_first(self, inner: TensorMeta) -> None:
        plan, args = self.plan, self.args
        epilogue = Epilogue(
            inner, args.gate_up_bias, args.constants, split_gate=args.layout == "split"
        )
        gemm = GroupedProblem(_OP, self.rows, args.gate_up.transposed(), self.offs, epilogue)
        has_loader = plan.gpu.generation in GroupedGemmSm90.gpus and not takes_small_tiles(
            plan.gpu, gemm
        )
        if has_loader and gemm.a.shape[0] > FEW_CHOICES:
            gemm = gemm._replace(gathered=self._add_sort())
        else:
            gemm = gemm._replace(a=self._add_dispatch())
        if kernel := first_kernel([ActivatedGemmSm100, ActivatedGemmSm90], plan.gpu, gemm):
            plan.launch(kernel(plan.gpu, gemm, args.activation(self.kept), args.keeps_inputs))
        elif args.has_swiglu_epilogue:
            m_grouped.add_plain_gemm(plan, gemm)
        else:
            inputs = self._activation_inputs()
            m_grouped.add_plain_gemm(
                plan, gemm._replace(epilogue=Epilogue(inputs, args.gate_up_bias))
            )
            plan.launch(Activate(args.activation(inputs), inner))


def plan_forward(plan: Plan, args: ForwardArgs[TensorMeta]) -> Outcome:
    forward = _Forward(plan, args)
    if forward.needs_steps():
        return functools.partial(reference.forward, run=run_by_name)
    forward.add_launches()
    return forward.results
