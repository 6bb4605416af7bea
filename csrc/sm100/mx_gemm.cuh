// Grouped GEMMs of MX operands on Blackwell (paired_gemm.cuh). The tensor cores apply the scales,
// which reach them as they are stored: a tile of the swizzle goes to shared memory in one copy, and
// to TMEM in another. A CTA needs the scales of its own left lines, and of all right ones.
//
// Two MXFP4 operands stay packed, and go twice as fast. Beside an 8-bit operand, TMA gives each 16
// nibbles 16 bytes, but only from rows of whole 128s. So a last half step of those comes through a
// second map, as the upper half of the row's last 128.
//
// TMEM columns
//   0 to 255    the accumulator of even tiles
//   224 to 479  that of odd tiles
//   480 to 503  a step's scales. For each 128 of K, four columns of left lines and eight of right
#pragma once

#include "sm100/paired_gemm.cuh"

namespace ext::sm100 {

// Gives tiles whose group's units are the 128s of its size, since each has new tiles of scales.
template <class Config>
class MxScheduler {
  struct ScaleTiles {
    EXT_DEVICE u32 operator()(int, int size) const { return ceil_div(size, 128); }
  };

 public:
  EXT_DEVICE explicit MxScheduler(const GroupedSchedule& schedule)
      : tiles_(schedule), cursor_(schedule.groups, {}) {}

  EXT_DEVICE void claim() { tiles_.claim(); }

  // Only empty groups come out of order.
  EXT_DEVICE GroupedTile next() {
    GroupedTile tile = tiles_.next();
    if (tile.group.size()) tile.group = cursor_.with_index(tile.group.index);
    return tile;
  }

 private:
  PairScheduler<Config, /*TokenStep=*/128> tiles_;
  GroupCursor<ScaleTiles> cursor_;
};

template <class Config>
struct MxGemm {
  using Tile = PairTile<Config>;
  using Scheduler = MxScheduler<Config>;
  using Left = typename Config::Left;
  using Right = typename Config::Right;
  static constexpr bool kKGrouped = Config::kKGrouped, kIsPacked = Left::kBits + Right::kBits == 8;
  static constexpr int kStageK = kIsPacked ? 256 : 128, kScaleSteps = kStageK / 128;
  static constexpr int kOddAcc = 224, kScaleColumn = 480, kScaleTileBytes = 512;

  struct Operand {
    TensorMap data, last_data, scales;  // the scales are one row for each tile
    u32 scale_tiles;                    // that there are
    u32 line_tiles, k_tiles;            // of a matrix, where the groups do not divide that side
  };

  struct Params {
    Operand left, right;
    GroupedProblem<Config> problem;
  };

  struct Stage {
    PairOperand<false, 128> left;
    PairOperand<false, 32> right;
    u8 scales[kScaleSteps][3][kScaleTileBytes];
  };

  static EXT_DEVICE void run(const Params& params) {
    PairedGemm<Config, MxGemm>::take_roles(params);
  }

  struct ScaleRow {
    u32 first_tile, tiles;
  };

  // The scale tiles that have a line.
  static EXT_DEVICE ScaleRow scale_row(const Operand& operand, const Tile& tile, bool is_left,
                                       int line) {
    const Group& group = tile.group;
    if (kKGrouped) {
      const u32 tiles = ceil_div(group.size(), 128);
      return {group.first_unit * operand.line_tiles + line / 128 * tiles, tiles};
    }
    const u32 row = is_left ? group.index * operand.line_tiles + line / 128
                            : group.first_unit + (line - group.start) / 128;
    return {row * operand.k_tiles, operand.k_tiles};
  }

  // A group of K that does not start and end on a block has no scales.
  static EXT_DEVICE bool is_loadable(const Tile& tile) {
    return !kKGrouped || Config::kPadsGroups || (tile.group.start | tile.group.end) % 32 == 0;
  }

  static EXT_DEVICE bool is_known(const Params& params, const Tile& tile, int left, int right) {
    const auto has_scales = [&](const Operand& operand, bool is_left, int line) {
      const ScaleRow row = scale_row(operand, tile, is_left, line);
      return row.first_tile + row.tiles <= operand.scale_tiles;
    };
    return !tile.k_size ||
           (is_loadable(tile) && has_scales(params.left, true, tile.left.first + left) &&
            has_scales(params.right, false, tile.right.first + right));
  }

  template <class Format>
  static EXT_DEVICE bool is_shifted(const Tile& tile, int step) {
    return Format::kBits == 4 && !kIsPacked && tile.k_size - kStageK * step < kStageK;
  }

  // The barrier counts the bytes of padded nibbles as they are packed.
  template <class Format, class Target>
  static EXT_DEVICE u32 load_data(Target& target, const Operand& operand, const Tile& tile,
                                  Lines lines, int step, int matrix, u32 full) {
    const int start = !kKGrouped            ? 0
                      : Config::kPadsGroups ? 128 * tile.group.first_unit
                                            : tile.group.start;
    const bool shifted = is_shifted<Format>(tile, step);
    return kStageK * Format::kBits / 8 *
           target.load(shifted ? operand.last_data : operand.data, full, lines,
                       shifted ? 0 : start + 128 * step, matrix);
  }

  static EXT_DEVICE int right_scale_rows(const Tile& tile) {
    return tile.right.count > 128 ? 2 : 1;
  }

  static EXT_DEVICE u32 load(const Params& params, Stage& stage, const Tile& tile, int step,
                             u32 full) {
    u32 bytes = load_data<Left>(stage.left, params.left, tile, tile.own_left(), step,
                                kKGrouped ? 0 : tile.group.index, full);
    bytes += load_data<Right>(stage.right, params.right, tile, tile.own_right(), step, 0, full);
#pragma unroll
    for (int row = 0; row < 3 && row <= right_scale_rows(tile); ++row) {
      const Operand& operand = row ? params.right : params.left;
      const int line = row ? tile.right.first + 128 * (row - 1) : tile.own_left().first;
      const int first =
          scale_row(operand, tile, /*is_left=*/row == 0, line).first_tile + kScaleSteps * step;
#pragma unroll
      for (int i = 0; i < kScaleSteps; ++i, bytes += kScaleTileBytes) {
        tma_load_for_pair(shared_address(stage.scales[i][row]), operand.scales, full, 0, first + i,
                          0);
      }
    }
    return bytes;
  }

  static EXT_DEVICE void multiply(const Params&, const Stage& stage, const Tile& tile, int step,
                                  u32 tmem, u32 acc) {
    constexpr int kBlocksPerMma = kScaleSteps;
    const auto scale_columns = [&](int i, int row) {
      return tmem + kScaleColumn + 12 * i + 4 * row;
    };
#pragma unroll
    for (int row = 0; row < 3 && row <= right_scale_rows(tile); ++row) {
#pragma unroll
      for (int i = 0; i < kScaleSteps; ++i)
        copy_scales_in_pair(scale_columns(i, row), stage.scales[i][row]);
    }
    const int left_shift = 2 * is_shifted<Left>(tile, step),
              right_shift = 2 * is_shifted<Right>(tile, step);
#pragma unroll
    for (int mma = 0; mma < 4; ++mma) {
      const int block = kBlocksPerMma * mma;
      if (kStageK * step + 32 * block >= tile.k_size) break;  // the scales' padding may be NaN
      const u32 descriptor = kIsPacked ? packed_mma_descriptor(tile.mma_n(), block % 4)
                                       : scaled_mma_descriptor<Left, Right>(tile.mma_n(), block);
      mma_block_scaled<kIsPacked>(acc, stage.left.descriptor(mma + left_shift),
                                  stage.right.descriptor(mma + right_shift), for_pair(descriptor),
                                  scale_columns(block / 4, 0), scale_columns(block / 4, 1),
                                  step || mma);
    }
  }
};

}  // namespace ext::sm100
