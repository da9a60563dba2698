// From the sums of a warp's 16 rows of a slab to the output, or to a split's partial sums.
//
// Up to 64 columns at a time pass through the warp's own shared memory, from which each lane takes
// eight adjacent channels of a token.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/sum_bits.cuh"
#include "gemm/kernels/terms.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

/// A token and a channel, counted within a tile.
struct Place {
  int token;
  int channel;

  static PW_INLINE Place of(int row, int column) {
    return kTokenRows ? Place{row, column} : Place{column, row};
  }

  [[nodiscard]] PW_INLINE bool exists(const Problem& problem, const Work& work) const {
    return token < work.tokens.count && work.first_channel + channel < problem.channels;
  }
};

template <class Sum>
PW_INLINE void write_partial(const RunArgs& args, const Work& work, int first_row,
                             const Sum (&sums)[kColumns / 2]) {
  const Problem& problem = args.problem;
  u32* tile = args.partial_row(work.part, 0, kTileChannels);
  PW_UNROLL
  for (int i = 0; i < kColumns / 2; i += kTokenRows ? 2 : 1) {
    const Place place =
        Place::of(first_row + quad_index() + (8 * half_of(i)), column_of(i) + (2 * lane_in_quad()));
    if (!place.exists(problem, work)) continue;
    u32* target = tile + (place.token * kTileChannels) + place.channel;
    if constexpr (kTokenRows) {
      ptx::store_global(reinterpret_cast<Vector<u32, 2>*>(target),
                        Vector<u32, 2>{{bits_of_sum(sums[i]), bits_of_sum(sums[i + 1])}});
    } else {
      ptx::store_global(target, bits_of_sum(sums[i]));
    }
  }
}

/// A warp's 16 rows of the output, from `first_row` of the tile.
class StagedRows {
 public:
  PW_INLINE StagedRows(ptx::SharedAddress staging, int first_row)
      : staging_(staging), first_row_(first_row) {}

  /// `finish(column, pairs)` gives this thread's two pairs of the eight columns from there.
  template <class Finish>
  PW_INLINE void write(const Problem& problem, const Work& work, Finish finish) const {
    PW_UNROLL
    for (int first = 0; first < kColumns; first += 64) {
      if (kGated && first >= work.tokens.count) break;  // A gate is worth skipping.
      const int columns = lesser(kColumns - first, 64);
      PW_UNROLL
      for (int column = 0; column < columns; column += 16) {
        // Without this branch, ptxas would interleave so many gates that GELU spills.
        if (kGated && first + column >= work.tokens.count) break;
        u32 pairs[4];
        finish(first + column, &pairs[0]);
        finish(first + column + 8, &pairs[2]);
        stage(column, pairs);
      }
      ptx::sync_warp();
      copy_out(problem, work, first, columns);
      ptx::sync_warp();
    }
  }

 private:
  /// Of eight channels of a token, counted from the first that is staged.
  [[nodiscard]] PW_INLINE ptx::SharedAddress staged(int token, int chunk) const {
    if constexpr (kTokenRows) return Tile<16, 128>{staging_}.chunk(token, chunk);
    return staging_ + (token * 32) + (((chunk ^ (token >> 2)) & 1) * 16);
  }

  PW_INLINE void stage(int column, const u32 (&pairs)[4]) const {
    const int lane = lane_index();
    if constexpr (kTokenRows) {
      ptx::store_matrices(staged(lane & 15, (column / 8) + (lane >> 4)), pairs);
    } else {
      ptx::store_matrices_transposed(
          staged(column + (8 * (lane >> 4)) + (lane & 7), (lane >> 3) & 1), pairs);
    }
  }

  PW_INLINE void copy_out(const Problem& problem, const Work& work, int first_column,
                          int columns) const {
    constexpr int kLanes = kTokenRows ? 8 : 2;  // That share a token.
    const Place first = Place::of(first_row_, first_column);
    const int chunk = lane_index() % kLanes;
    const int token = lane_index() / kLanes;
    const int channel = first.channel + (8 * chunk);
    u8* out = problem.out + ((work.tokens.first + first.token + token) * problem.out_stride) +
              (2 * i64{work.first_channel + channel});
    PW_UNROLL
    for (int later = 0; later < (kTokenRows ? 16 : columns); later += 32 / kLanes) {
      const auto values = ptx::load_shared<Vector<u32, 4>>(staged(token + later, chunk));
      if ((!kTokenRows || 8 * chunk < columns) &&
          Place{first.token + token + later, channel}.exists(problem, work)) {
        ptx::store_global(reinterpret_cast<Vector<u32, 4>*>(out), values);
      }
      out += (32 / kLanes) * problem.out_stride;
    }
  }

  ptx::SharedAddress staging_;
  int first_row_;
};

template <class Sums>
PW_INLINE void write_bare(const Problem& problem, const Work& work, StagedRows rows,
                          const Sums& sums) {
  rows.write(problem, work, [&](int column, u32* pairs) {
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int i = (column / 2) + (2 * half);
      pairs[half] = ptx::pack<kConfig.form.out_type>(sums[i], sums[i + 1]);
    }
  });
}

class RowWriter {
 public:
  PW_INLINE RowWriter(TileTerms terms, ptx::SharedAddress staging, int first_row)
      : terms_(terms), rows_(staging, first_row) {
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + quad_index() + (8 * half);
      if constexpr (kTokenRows) {
        tokens_[half] = terms.tokens()[row];
      } else {
        channels_[half] = {terms.scales()[row], terms.biases()[row], terms.sums()[row]};
      }
    }
  }

  template <class Sum>
  PW_INLINE void write(const Problem& problem, const Work& work, const Sum (&sums)[kColumns / 2]) {
    rows_.write(problem, work,
                [&](int column, u32* pairs) { finish_eight(column, &sums[column / 2], pairs); });
  }

 private:
  /// Of eight columns, this thread has two in each of two rows.
  template <class Sum>
  PW_INLINE void finish_eight(int first_column, const Sum* sums, u32* pairs) {
    const int column = first_column + (2 * lane_in_quad());
    if constexpr (kTokenRows) {
      const auto scales = ptx::load_shared<Vector<float, 2>>(terms_.scales().address(column));
      const auto biases = ptx::load_shared<Vector<float, 2>>(terms_.biases().address(column));
      const auto totals = ptx::load_shared<Vector<int, 2>>(terms_.sums().address(column));
      PW_UNROLL
      for (int i = 0; i < 2; ++i) channels_[i] = {scales.at[i], biases.at[i], totals.at[i]};
    } else {
      const auto both = ptx::load_shared<Vector<TokenTerms, 2>>(terms_.tokens().address(column));
      tokens_[0] = both.at[0];
      tokens_[1] = both.at[1];
    }
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto value = [&](int i) {
        const Place place = Place::of(half, i);
        return finish(sums[(2 * half) + i], tokens_[place.token], channels_[place.channel]);
      };
      pairs[half] = ptx::pack<kConfig.form.out_type>(value(0), value(1));
    }
  }

  TileTerms terms_;
  StagedRows rows_;
  TokenTerms tokens_[2]{};
  ChannelTerms channels_[2]{};
};

}  // namespace pagewarp::gemm
