// ldmatrix, stmatrix and movmatrix, on 8 x 8 matrices of 16-bit values. Lanes 8i to 8i + 7 name the
// rows of matrix i. Lane l holds columns 2 (l % 4) and the next, of row l / 4.
#include "core/decoder.h"

namespace sim {
namespace {

u16* halves(Warp& warp, Reg reg, int lane) { return reinterpret_cast<u16*>(&warp[reg][lane]); }

template <bool Stores>
Action move_matrices(Decoder& d) {
  d.require({"sync", "aligned", "m8n8", "b16"});
  d.instruction.aligned = true;
  const bool transposes = d.take("trans");
  const int count = d.take_one({"x1", "x2", "x4"})[1] - '0';
  const Space space = d.space();
  std::vector<Reg> registers = Stores ? std::vector<Reg>() : d.outs(count);
  const Address address = d.address();
  if (Stores) registers = d.ins(count);
  return [=](Warp& warp, Lanes) {
    u16* rows[32];
    for (int lane = 0; lane < 8 * count; ++lane) {
      const Use use = Stores ? Use::kWrite : Use::kRead;
      rows[lane] =
          reinterpret_cast<u16*>(warp.memory(space, address.of(warp, lane), 16, use, lane));
    }
    for (int matrix = 0; matrix < count; ++matrix) {
      for (int i = 0; i < 64; ++i) {
        u16& held = halves(warp, registers[matrix], i / 2)[i % 2];
        u16& stored =
            transposes ? rows[8 * matrix + i % 8][i / 8] : rows[8 * matrix + i / 8][i % 8];
        Stores ? stored = held : held = stored;
      }
    }
  };
}

Action transpose(Decoder& d) {
  d.require({"sync", "aligned", "m8n8", "trans", "b16"});
  d.instruction.aligned = true;
  const Reg out = d.out(), in = d.in();
  return [=](Warp& warp, Lanes) {
    u16 transposed[64];
    for (int i = 0; i < 64; ++i) transposed[i % 8 * 8 + i / 8] = halves(warp, in, i / 2)[i % 2];
    for (int i = 0; i < 64; ++i) halves(warp, out, i / 2)[i % 2] = transposed[i];
  };
}

const Family kMatrixMoves = {{"ldmatrix", move_matrices<false>},
                             {"stmatrix", move_matrices<true>},
                             {"movmatrix", transpose}};

}  // namespace
}  // namespace sim
