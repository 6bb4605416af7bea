// mma.sync, in the shapes m16n8k16 (16-bit operands) and m16n8k32 (8-bit ones).
#include "families/product.h"

namespace sim {
namespace {

Action mma(Decoder& d) {
  d.require({"aligned", "row", "col"});
  d.instruction.aligned = true;
  const Product::Types types(d);
  d.type({types.sums.name});
  d.require({types.depth() == 16 ? "m16n8k16" : "m16n8k32"});
  const std::vector<Reg> results = d.outs(4), a = d.ins(4), b = d.ins(2), previous = d.ins(4);
  return [=](Warp& warp, Lanes) {
    Product product(types, 8);
    product.load_a(warp, a);
    for (int i = 0; i < 2; ++i) {
      for (int lane = 0; lane < 32; ++lane) {
        product.unpack(warp[b[i]][lane], 16 * i + lane % 4 * 4, types.b_values,
                       [&](int k, float value) { product.b[k][lane / 4] = value; });
      }
    }
    product.finish(warp, results, previous.data());
  };
}

const Family kMma = {{"mma.sync", mma}};

}  // namespace
}  // namespace sim
