// An operand of an integer product, as TMA reads it.
#pragma once

#include "common/strided.cuh"
#include "sm90/ptx.cuh"

namespace ext::sm90 {

// The map's dimensions are K, rows, limbs and batches.
template <int BatchDims>
struct IntegerSource {
  TensorMap map;
  BatchStrides<BatchDims> batch_steps;
  int box_rows, leaves_l2_first;
};

}  // namespace ext::sm90
