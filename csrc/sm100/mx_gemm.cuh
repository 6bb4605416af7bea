// Grouped GEMMs of block-scaled operands on Blackwell (paired_gemm.cuh): MX, NVFP4, and FP8 weights
// beside MXFP8 tokens. The tensor cores apply the scales, which reach them as they are stored: a
// tile of the swizzle goes to shared memory in one copy, and to TMEM in another. A CTA needs the
// scales of its own left lines, and of all right ones.
//
// Two 4-bit operands stay packed, and go twice as fast. Beside an 8-bit operand, TMA gives each 16
// nibbles 16 bytes, but only from rows of whole 128s. So a last half step of those comes through a
// second map, as the upper half of the row's last 128.
//
// FP8 weights have their scales in fp32, so the tensor cores get ones. The epilogue applies a row's
// scale, and promoted_sums.cuh a block's.
//
// TMEM columns
//   0 to 255    the accumulator of even tiles
//   224 to 479  that of odd tiles
//   480 to 503  two slots for scales, each with four columns of left lines and eight of right
#pragma once

#include "quant/scaled_formats.cuh"
#include "sm100/promoted_sums.cuh"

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
  static constexpr bool kHasLeftScales = Left::kIsMx || kIsPacked, kPromotes = Left::kHasMantissas;
  static constexpr int kStageK = kIsPacked ? 256 : 128, kRightParts = kPromotes ? 2 : 1;
  // A step has four MMAs, and a tile of scales four blocks.
  static constexpr int kScaleSteps = kStageK / 128 * Right::kScaleWords,
                       kBlocksPerMma = kScaleSteps;
  static constexpr int kOddAcc = 224, kScaleColumn = 480, kScaleTileBytes = 512;

  struct Operand {
    TensorMap data, last_data, scales;  // the scales are one row for each tile
    u32 scale_tiles;                    // that there are
    u32 line_tiles, k_tiles;            // of a matrix, where the groups do not divide that side
  };

  struct Params {
    Operand left, right;
    GroupedProblem<Config> problem;
    ScalingEpilogue<Config> epilogue;
    const u8* step_scales;  // the left operand's, if they are promoted
  };

  struct Stage {
    PairOperand<false, 128> left;
    PairOperand<false, 32, 128 / kRightParts> right[kRightParts];
    u8 scales[kScaleSteps][3][kScaleTileBytes];
  };

  static EXT_DEVICE void run(const Params& params) {
    if constexpr (kPromotes) {
      PairedGemm<Config, MxGemm, PromotedSums<Config, MxGemm>>::take_roles(params);
    } else {
      PairedGemm<Config, MxGemm>::take_roles(params);
    }
  }

  static EXT_DEVICE void prepare(u32 tmem) {
    if constexpr (!kHasLeftScales) {
      if (const int warp = warp_index(); warp < 4) {
        u32 ones[16];
#pragma unroll
        for (u32& word : ones) word = 0x7f7f7f7f;
        store_row<16>(tmem + (warp << 21) + kScaleColumn, ones);
        await_stores();
        fence_before_barrier();
      }
      sync_cluster</*PublishesStores=*/true>();
    }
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

  // A left line's scale for the first step, and the distance to the next step's.
  static constexpr int kStepScaleStride = kScaleTileBytes / sizeof(float);
  static EXT_DEVICE const float* step_scales(const Params& params, const Tile& tile, int left) {
    const u32 line = tile.group.index * params.left.line_tiles * 128 + tile.left.first + left;
    return reinterpret_cast<const float*>(params.step_scales +
                                          mx::swizzled(line, 0, params.left.k_tiles));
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
           (is_loadable(tile) &&
            (!kHasLeftScales || has_scales(params.left, true, tile.left.first + left)) &&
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

  static EXT_DEVICE Tile part_of(const Tile& tile, int part) {
    return kRightParts == 1 ? tile : tile.part(128 * part, 128);
  }

  static EXT_DEVICE u32 load(const Params& params, Stage& stage, const Tile& tile, int step,
                             u32 full) {
    u32 bytes = load_data<Left>(stage.left, params.left, tile, tile.own_left(), step,
                                kKGrouped ? 0 : tile.group.index, full);
#pragma unroll
    for (int part = 0; part < kRightParts; ++part) {
      const Lines lines = part_of(tile, part).own_right();
      if (128 * part < tile.right.count)
        bytes += load_data<Right>(stage.right[part], params.right, tile, lines, step, 0, full);
    }
#pragma unroll
    for (int row = !kHasLeftScales; row < 3 && row <= right_scale_rows(tile); ++row) {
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

  static EXT_DEVICE constexpr u32 descriptor(u32 columns, int block) {
    if (kBlocksPerMma == 4) return nvfp4_mma_descriptor(columns);
    return kIsPacked ? packed_mma_descriptor(columns, block)
                     : scaled_mma_descriptor<Left, Right>(columns, block);
  }

  // Copies and MMAs run in order, so a slot of scales is free again without a wait.
  static EXT_DEVICE void multiply(const Stage& stage, const Tile& tile, int step, u32 tmem, u32 acc,
                                  int part = 0) {
    const int left_shift = 2 * is_shifted<Left>(tile, step),
              right_shift = 2 * is_shifted<Right>(tile, step);
    const int columns = part_of(tile, part).mma_n();
#pragma unroll
    for (int mma = 0; mma < 4; ++mma) {
      if (kStageK * step + kStageK / 4 * mma >= tile.k_size)
        break;  // the scales' padding may be NaN
      const int scale_tile = kBlocksPerMma * mma / 4, block = kBlocksPerMma * mma % 4;
      const u32 slot = tmem + kScaleColumn + 12 * (scale_tile % 2);
      if (block == 0 && part == 0) {
#pragma unroll
        for (int row = !kHasLeftScales; row < 3 && row <= right_scale_rows(tile); ++row)
          copy_scales_in_pair(slot + 4 * row, stage.scales[scale_tile][row]);
      }
      mma_block_scaled<kBlocksPerMma>(acc, stage.left.descriptor(mma + left_shift),
                                      stage.right[part].descriptor(mma + right_shift),
                                      for_pair(descriptor(columns, block)), slot,
                                      slot + 4 + 4 * part,
                                      /*accumulates=*/mma || (step && !kPromotes));
    }
  }
};

}  // namespace ext::sm100
