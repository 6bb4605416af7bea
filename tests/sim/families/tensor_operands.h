// How tcgen05's MMAs and copies read their operands.
#pragma once

#include "families/shared_matrix.h"
#include "families/tensor_memory.h"

namespace sim {

constexpr int kMmaRows = 128;  // of each block

// A thread's MMAs and copies.
struct Queue {
  static Queue& of(Warp& warp, int lane);

  Event last;
  std::shared_ptr<Task> last_commit;
};

// One MMA or copy. That of a pair of blocks reaches into both, and `side` says which.
class Operation {
 public:
  Operation(Warp& warp, int lane, int sides);

  const u8* piece(int side, u32 address) const;

  // In every lane. Returns lane 0's first.
  u32* columns(int side, u32 address, int count, Use use) const;

 private:
  Warp& warp_;
  Clock known_;
  Event end_;
};

enum class Kind { kF16, kF8, kI8, kMxF8, kMxF4, kNvF4 };

class Element {
 public:
  Element(Kind kind, int code);

  // In 16 bytes.
  int in_piece() const { return bits == 16 ? 8 : is_packed_ ? 32 : 16; }
  float at(const u8* piece, int i) const;

  int bits;

 private:
  const float* values_;
  bool is_packed_;
};

SharedMatrix described(u64 bits, bool is_swizzled);

// Of one operand: [k][row of M or N].
using Values = float[64][256];

struct SharedOperand {
  u64 descriptor;
  Element type;
  bool is_transposed;

  // One side's `rows` rows become those from `first` on.
  void read(Values& values, const Operation& operation, int side, int first, int rows) const;
};

void read_cells(Values& values, const Operation& operation, u32 address, const Element& type);

// Of one block of K: [quadrant][row]. Each quadrant has its own copy, for its 32 rows of A.
using Scales = double[4][256];

struct ScaleOperand {
  u32 address;
  int rows, first_byte;
  bool is_e8m0;

  void read(Scales& scales, const Operation& operation, int side, int block) const;
};

}  // namespace sim
