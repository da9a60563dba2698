// The two products of attention on mma.sync, for one warp and `kFragments` groups of 16 rows.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/task.cuh"
#include "device/ptx/mma.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// The A operand for dims 16 * step onwards of the 16 rows from `first_row`.
PW_INLINE void load_query_operand(u32 (&operand)[4], QueryTile tile, int first_row, int step) {
  const int lane = lane_index();
  ptx::load_matrices(operand, tile.chunk(first_row + (lane & 15), (2 * step) + (lane >> 4)));
}

/// scores = Q K^T. `load_query(operand, fragment, step)` gives Q.
template <int kFragments, class LoadQuery>
PW_INLINE void score_keys(float (&scores)[kFragments][kScoreCount], KeyTile keys,
                          LoadQuery load_query) {
  const int lane = lane_index();
  PW_UNROLL
  for (int i = 0; i < kFragments * kScoreCount; ++i) scores[i / kScoreCount][i % kScoreCount] = 0;
  PW_UNROLL
  for (int step = 0; step < kDimSteps; ++step) {
    u32 queries[kFragments][4];
    PW_UNROLL
    for (int f = 0; f < kFragments; ++f) load_query(queries[f], f, step);
    PW_UNROLL
    for (int group = 0; group < kKeySteps; ++group) {
      const int key = (16 * group) + (lane & 7) + (8 * (lane >> 4));
      u32 b[4];
      ptx::load_matrices(b, keys.chunk(key, (2 * step) + ((lane >> 3) & 1)));
      PW_UNROLL
      for (int f = 0; f < kFragments; ++f) {
        ptx::mma<kType>(&scores[f][8 * group], queries[f], b[0], b[1]);
        ptx::mma<kType>(&scores[f][(8 * group) + 4], queries[f], b[2], b[3]);
      }
    }
  }
}

/// Takes one step of the softmax, and leaves its weights as operands for `add_values`.
template <int kFragments>
PW_INLINE void weigh_keys(const RunArgs& args, Fragment (&fragments)[kFragments],
                          float (&scores)[kFragments][kScoreCount], int first_key,
                          u32 (&weights)[kFragments][kKeySteps][4]) {
  PW_UNROLL
  for (int f = 0; f < kFragments; ++f) {
    fragments[f].weigh(args, scores[f], first_key).apply(fragments[f].sums);
    pack_weights<kType>(weights[f], scores[f]);
  }
}

/// sums += weights V.
template <int kFragments>
PW_INLINE void add_values(Fragment (&fragments)[kFragments],
                          const u32 (&weights)[kFragments][kKeySteps][4], ValueTile values) {
  const int lane = lane_index();
  PW_UNROLL
  for (int step = 0; step < kKeySteps; ++step) {
    PW_UNROLL
    for (int group = 0; group < ceil_div(kValueDim, 16); ++group) {
      u32 b[4];
      ptx::load_matrices_transposed(
          b, values.chunk((16 * step) + (lane & 15), (2 * group) + (lane >> 4)));
      PW_UNROLL
      for (int f = 0; f < kFragments; ++f) {
        ptx::mma<kType>(&fragments[f].sums[8 * group], weights[f][step], b[0], b[1]);
        ptx::mma<kType>(&fragments[f].sums[(8 * group) + 4], weights[f][step], b[2], b[3]);
      }
    }
  }
}

}  // namespace pagewarp::attn
