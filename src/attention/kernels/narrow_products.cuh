// The narrow kernel's two products on an FP8 cache that is widened in registers.
//
// ldmatrix moves pairs of bytes, so a lane gets four adjacent channels where mma.sync expects two
// pairs eight apart. The queries are loaded in that order, and the sums are left in it.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/shapes.cuh"
#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/mma.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// Rows that are scaled or rotated are converted in shared memory instead.
constexpr bool kWidensInRegisters =
    Keys::kStaged && !Keys::kScaled && !Keys::kRotated && !Values::kScaled;

/// scores = Q K^T. `load_query(operand, step)` gives Q.
template <class AnySide, class LoadQuery>
PW_INLINE void score_stored_keys(Scores& scores, typename AnySide::StoredTile keys,
                                 LoadQuery load_query) {
  const int lane = lane_index();
  const ptx::SharedAddress first = keys.chunk((lane & 7) + (8 * (lane >> 4)), (lane >> 3) & 1);
  PW_UNROLL
  for (float& score : scores) score = 0;
  PW_UNROLL
  for (int step = 0; step < kDimSteps; step += 2) {
    u32 queries[2][4];
    load_query(queries[0], step);
    if (step + 1 < kDimSteps) load_query(queries[1], step + 1);
    PW_UNROLL
    for (int group = 0; group < kKeySteps; ++group) {
      u32 words[4];
      ptx::load_matrices(words, AnySide::StoredTile::moved(first, 16 * group, step));
      PW_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (step + (i % 2) == kDimSteps) continue;
        ptx::mma<kScoreType>(&scores[(8 * group) + (4 * (i / 2))], queries[i % 2],
                             widen_pair<AnySide::kStored, kScoreType, 0>(words[i]),
                             widen_pair<AnySide::kStored, kScoreType, 1>(words[i]));
      }
    }
  }
}

/// sums += weights V. Of each 16 columns, one product takes the even ones and one the odd.
template <class AnySide>
PW_INLINE void add_stored_values(Fragment& fragment, const Weights& weights,
                                 typename AnySide::StoredTile values) {
  constexpr Element kStored = AnySide::kStored;
  const ptx::SharedAddress first = values.chunk(lane_index() & 15, lane_index() >> 4);
  PW_UNROLL
  for (int step = 0; step < kKeySteps; ++step) {
    PW_UNROLL
    for (int group = 0; group < kSumCount / 8; group += 2) {
      u32 words[4];
      ptx::load_matrices_transposed(words, AnySide::StoredTile::moved(first, 16 * step, group));
      PW_UNROLL
      for (int i = 0; i < 2; ++i) {
        const u32 low = ptx::permute_bytes(words[2 * i], 0, 0x3120);
        const u32 high = ptx::permute_bytes(words[(2 * i) + 1], 0, 0x3120);
        float* sums = &fragment.sums[8 * (group + i)];
        ptx::mma<kWeightType>(sums, weights[step], widen_pair<kStored, kWeightType, 0>(low),
                              widen_pair<kStored, kWeightType, 0>(high));
        ptx::mma<kWeightType>(sums + 4, weights[step], widen_pair<kStored, kWeightType, 1>(low),
                              widen_pair<kStored, kWeightType, 1>(high));
      }
    }
  }
}

/// Calls `take(column, sums)` for each four adjacent columns that those leave a lane of a row.
template <class Take>
PW_INLINE void for_each_four(const Fragment& fragment, int half, Take take) {
  PW_UNROLL
  for (int group = 0; group < ceil_div(kValueDim, 16); ++group) {
    const int column = (16 * group) + (4 * lane_in_quad());
    const float* sums = &fragment.sums[(8 * group) + (2 * half)];
    if (column < kValueDim) take(column, Vector<float, 4>{{sums[0], sums[4], sums[1], sums[5]}});
  }
}

}  // namespace pagewarp::attn
