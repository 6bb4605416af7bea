"""Plans `ragged_matmul`, for operands that the kernels can read in place."""

import torch

from torchext.mx import blackwell_plan, grouped_plan, rows_plan, tiles
from torchext.mx.formats import BLOCK, FORMATS, OF_DTYPE, padded_rows
from torchext.mx.problem import Ragged, ragged_result
from torchext.mx.routes import EVERY_GROUP, Folded, Route, factor_fields
from torchext.runtime import strided
from torchext.runtime.device import Gpu
from torchext.runtime.launch import Field, Plan, TensorMap, i32, i64
from torchext.runtime.planning import TYPE_NAMES, Config, Placed, PlanBuilder, pointer
from torchext.runtime.specs import ceil_div

# Mean rows of a group. With fewer, memory is the limit, and the fast route only adds launches.
_LEAST_FAST_TOKENS = 24


def plan(gpu: Gpu, call: Ragged) -> Plan:
    return _Planner(gpu, call).build()


class _Planner(PlanBuilder):
    def __init__(self, gpu: Gpu, call: Ragged) -> None:
        super().__init__(gpu, call.inputs())
        self.call, self.out = call, self.buffer(ragged_result(call))
        self.rows, self.depth = call.x.shape[0], call.depth
        self.experts, _, self.columns = call.w.shape
        self.weights = strided.transposed(self.inputs["w"])

    def build(self) -> Plan:
        if 0 in self.out.spec.shape:
            return self.plan
        strided.check_sizes(
            "ragged_matmul", {"E times N": self.experts * padded_rows(self.columns)}
        )
        call, tokens = self.call, self.inputs["x"]
        if blackwell_plan.applies(self.gpu, call):
            blackwell_plan.launch(self, call, self.out)
            return self.plan
        route = self.multiply_fast() if self.takes_fast_route() else EVERY_GROUP
        if call.x_scale:
            reorders = call.w_scale and self.tile(is_fast=False).needs_order
            width = ceil_div(self.depth, 128) * 128 if reorders else self.depth
            widened = self.workspace([self.rows, width], torch.bfloat16)
            weights = OF_DTYPE[call.w.dtype] if reorders else None
            rows_plan.launch_dequantize(self, self.walk(), tokens, widened, route, weights)
            tokens = widened
        if call.w_scale:
            self.multiply(self.split() if call.x.dtype == torch.float16 else tokens, route)
        else:
            grouped_plan.launch(self, tokens, self.inputs["w"], self.out, call.swiglu)
        return self.plan

    def takes_fast_route(self) -> bool:
        call, e4m3 = self.call, FORMATS["mxfp8"]
        formats = OF_DTYPE.get(call.x.dtype), OF_DTYPE.get(call.w.dtype)
        fits = formats in ((e4m3, e4m3), (e4m3, FORMATS["mxfp4"]))
        pays = self.rows >= _LEAST_FAST_TOKENS * self.experts
        return call.fast and fits and pays and self.gpu.architecture == "sm90"

    def tile(self, is_fast: bool) -> tiles.Tile:
        call, terms = self.call, 2 if self.call.x.dtype == torch.float16 else 1
        per_byte, is_ordered = OF_DTYPE[call.w.dtype].per_byte, call.x_scale is not None
        work = tiles.Work(self.rows / self.experts, per_byte, terms, is_ordered, is_fast)
        return tiles.choose(self.gpu, work)

    def walk(self) -> rows_plan.Walk:
        return rows_plan.Walk(
            (self.rows, self.depth // BLOCK),
            rows_plan.RAGGED,
            self.inputs["x_scale"],
            self.call.tiles_of_x(),
            self.inputs["offs"],
        )

    def split(self) -> Placed:
        x, terms = self.inputs["x"], self.workspace([2, self.rows, self.depth], torch.bfloat16)
        walk = rows_plan.Walk((self.rows, self.depth // BLOCK), rows_plan.PLAIN)
        field, blocks = walk.field(self.gpu, 8)
        parameter = (field, pointer(x), *i64(x.strides[0]), pointer(terms))
        rows_plan.launch_rows(self, "split_halves", "widen", {}, parameter, blocks)
        return terms

    def multiply_fast(self) -> Route:
        """Returns the groups that are left for the exact route."""
        call = self.call
        tokens = self.workspace([self.rows, ceil_div(self.depth, 128) * 128], torch.uint8)
        folded = Folded.of(self, self.rows, padded_rows(self.columns))
        # Weights that are folded already can go from shared memory straight to the tensor cores.
        has_many = self.rows >= tiles.MANY_TOKENS * self.experts
        skips = has_many and call.w.dtype == torch.float8_e4m3fn
        self.fold(tokens, folded, skips)
        if skips:
            operands = tokens, self.inputs["w"], self.out
            grouped_plan.launch(self, *operands, call.swiglu, folded.unharmed(), folded)
        self.multiply(tokens, folded.unharmed(has_unfolded_weights=skips), folded)
        return folded.damaged()

    def fold(self, tokens: Placed, folded: Folded, marks_unfolded: bool) -> None:
        weight_rows, x = self.experts * padded_rows(self.columns), self.inputs["x"]
        field, token_blocks = self.walk().field(self.gpu, self.depth // BLOCK)
        weight_blocks = ceil_div(weight_rows, 256)
        parameter = (
            field,
            pointer(x),
            *i64(x.strides[0]),
            *map(pointer, (self.inputs["x_scale"], tokens, folded.row_factors)),
            pointer(self.weights),
            *i64(*self.weights.strides[:2]),
            *map(pointer, (self.inputs["w_scale"], folded.column_factors, folded.marks)),
            *i32(self.columns, self.call.tiles_of_w(), weight_blocks),
        )
        config: Config = {
            "Format": OF_DTYPE[self.call.w.dtype].cpp_name,
            "kMarksUnfolded": marks_unfolded,
        }
        rows_plan.launch_rows(self, "fold", "fold", config, parameter, token_blocks + weight_blocks)

    def multiply(self, tokens: Placed, route: Route, folded: Folded | None = None) -> None:
        gpu, call, tokens = self.gpu, self.call, strided.as_stack(tokens)
        format, terms = OF_DTYPE[call.w.dtype], tokens.spec.shape[0]
        is_fast = folded is not None
        tile = self.tile(is_fast)
        order, most = grouped_plan.tile_order(
            self,
            self.rows,
            ceil_div(self.columns, tile.rows),
            tile.tokens,
            is_claimed=gpu.architecture == "sm90",
            route=route,
        )
        config, bias = grouped_plan.bias_fields(self.inputs.get("bias"))
        problem = (
            order,
            *i32(self.columns, self.depth),
            pointer(self.inputs["w_scale"]),
            *i32(call.tiles_of_w()),
            *bias,
            pointer(self.out),
            grouped_plan.swiglu_field(call.swiglu),
            *factor_fields(folded),
        )
        token_strides = [stride * tokens.spec.dtype.itemsize for stride in tokens.strides[:2]]
        parameter: Field
        if gpu.architecture == "sm90":
            parameter = (*self.tensor_maps(tile, tokens, token_strides), problem)
        else:
            weights = (pointer(self.weights), *i64(*self.weights.strides[:2]))
            parameter = (*weights, pointer(tokens), *i64(*token_strides), problem)
        self.launch(
            f"ext_mx_{'fast_' * is_fast}product_{gpu.architecture}",
            f"{gpu.architecture}/mx_product.cuh",
            f"{gpu.architecture}::MxProduct",
            "",
            config
            | tile.config
            | {
                "Format": format.cpp_name,
                "Out": TYPE_NAMES[self.out.spec.dtype],
                "kTokens": tile.tokens,
                "kTerms": terms,
                "kFast": is_fast,
                "kGated": call.swiglu is not None,
                "kAligned": self.columns % 4 == 0,
                "kSharedBytes": tile.shared_bytes,
            },
            parameter,
            min(most, tile.resident * gpu.multiprocessors),
            tile.threads,
            tile.shared_bytes,
            resident=tile.resident,
        )

    def tensor_maps(self, tile: tiles.Tile, tokens: Placed, strides: list[int]) -> list[Field]:
        expert_stride, row_stride, _ = self.weights.strides
        stage_bytes = 128 * int(tile.config["kChunks"]) // OF_DTYPE[self.call.w.dtype].per_byte
        weights = TensorMap(
            self.weights.slot,
            1,
            (*self.weights.spec.shape[::-1], 1),
            (row_stride, expert_stride, 0),
            (min(stage_bytes, 128), min(tile.rows, 128), 1, 1),
        )
        terms, rows, depth = tokens.spec.shape
        sizes = (depth * tokens.spec.dtype.itemsize, rows, terms, 1)
        boxes = ((128, count * tile.granule, 1, 1) for count in (1, 4))
        return [weights, *(TensorMap(tokens.slot, 1, sizes, (*strides[::-1], 0), b) for b in boxes)]
