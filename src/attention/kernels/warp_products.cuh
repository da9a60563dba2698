// The two products of attention on mma.sync, for one warp and `kFragments` groups of 16 rows.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/shapes.cuh"
#include "device/ptx/mma.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// Where this lane points ldmatrix for the A operand of the 16 rows from `first_row`.
template <class AnyTile>
PW_INLINE ptx::SharedAddress operand_address(AnyTile tile, int first_row) {
  return tile.chunk(first_row + (lane_index() & 15), lane_index() >> 4);
}

/// Loads 16 rows of queries as A operands.
template <class AnyTile>
PW_INLINE void load_operands(u32 (&operands)[kDimSteps][4], AnyTile tile, int first_row) {
  const ptx::SharedAddress first = operand_address(tile, first_row);
  PW_UNROLL
  for (int step = 0; step < kDimSteps; ++step) {
    ptx::load_matrices(operands[step], AnyTile::moved(first, 0, 2 * step));
  }
}

/// scores = Q K^T. `load_query(operand, fragment, step)` gives Q.
template <int kFragments, class LoadQuery>
PW_INLINE void score_keys(float (&scores)[kFragments][kScoreCount], KeyTile keys,
                          LoadQuery load_query) {
  const int lane = lane_index();
  const ptx::SharedAddress first = keys.chunk((lane & 7) + (8 * (lane >> 4)), (lane >> 3) & 1);
  PW_UNROLL
  for (int i = 0; i < kFragments * kScoreCount; ++i) scores[i / kScoreCount][i % kScoreCount] = 0;
  PW_UNROLL
  for (int step = 0; step < kDimSteps; ++step) {
    u32 queries[kFragments][4];
    PW_UNROLL
    for (int f = 0; f < kFragments; ++f) load_query(queries[f], f, step);
    PW_UNROLL
    for (int group = 0; group < kKeySteps; ++group) {
      u32 b[4];
      ptx::load_matrices(b, KeyTile::moved(first, 16 * group, 2 * step));
      PW_UNROLL
      for (int f = 0; f < kFragments; ++f) {
        ptx::mma<kScoreType>(&scores[f][8 * group], queries[f], b[0], b[1]);
        ptx::mma<kScoreType>(&scores[f][(8 * group) + 4], queries[f], b[2], b[3]);
      }
    }
  }
}

/// sums += weights V.
template <int kFragments>
PW_INLINE void add_values(Fragment (&fragments)[kFragments],
                          const u32 (&weights)[kFragments][kKeySteps][4], ValueTile values) {
  const ptx::SharedAddress first = values.chunk(lane_index() & 15, lane_index() >> 4);
  PW_UNROLL
  for (int step = 0; step < kKeySteps; ++step) {
    PW_UNROLL
    for (int group = 0; group < ceil_div(kValueDim, 16); ++group) {
      u32 b[4];
      ptx::load_matrices_transposed(b, ValueTile::moved(first, 16 * step, 2 * group));
      PW_UNROLL
      for (int f = 0; f < kFragments; ++f) {
        ptx::mma<kWeightType>(&fragments[f].sums[8 * group], weights[f][step], b[0], b[1]);
        ptx::mma<kWeightType>(&fragments[f].sums[(8 * group) + 4], weights[f][step], b[2], b[3]);
      }
    }
  }
}

}  // namespace pagewarp::attn
