// Writing finished rows to `out` and `lse`.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// Returns what the row's sums must be multiplied by, and stores its log-sum-exp if told to.
PW_INLINE float finish_row(const RunArgs& args, RowPlace place, RowTotal total, bool stores_lse) {
  constexpr float kLn2 = 0.69314718056F;
  const Problem& problem = args.problem;
  if (stores_lse && problem.lse.data != nullptr) {
    ptx::store_global(reinterpret_cast<float*>(problem.lse.row(place.token, place.head)),
                      (total.reference + ptx::log2(total.sum)) * kLn2);
  }
  return total.sum == 0 ? 0.0F : ptx::reciprocal(total.sum);
}

/// The whole warp writes a fragment that has seen all of its keys.
PW_INLINE void write_fragment(const RunArgs& args, const Task& task, int kv_head,
                              const Fragment& fragment) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (fragment.first_row + (8 * half) >= task.rows) break;
    const bool exists = fragment.row(half) < task.rows;
    const RowPlace place = task.place_of(args.problem, kv_head, fragment.row(half));
    const float factor =
        finish_row(args, place, fragment.total(half), exists && lane_in_quad() == 0);
    auto* chunks = reinterpret_cast<Vector<u32, 4>*>(args.problem.out.row(place.token, place.head));

    // A quad trades its pairs of 32 columns, so that each lane stores 16 adjacent bytes.
    PW_UNROLL
    for (int group = 0; group < kSumCount / 16; ++group) {
      Vector<u32, 4> words;
      PW_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int i = (group * 16) + (j * 4) + (half * 2);
        words.at[j] = ptx::pack<kType>(fragment.sums[i] * factor, fragment.sums[i + 1] * factor);
      }
      quad_transpose(words);
      const int chunk = (group * 4) + lane_in_quad();
      if (exists && chunk < kValueDim / 8) ptx::store_global(chunks + chunk, words);
    }
  }
}

/// One thread writes four finished columns of a row.
PW_INLINE void write_columns(const RunArgs& args, RowPlace place, int column, RowTotal total,
                             Vector<float, 4> sums) {
  const float factor = finish_row(args, place, total, column == 0);
  auto* row = reinterpret_cast<Vector<u32, 2>*>(args.problem.out.row(place.token, place.head));
  ptx::store_global(row + (column / 4),
                    Vector<u32, 2>{{ptx::pack<kType>(sums.at[0] * factor, sums.at[1] * factor),
                                    ptx::pack<kType>(sums.at[2] * factor, sums.at[3] * factor)}});
}

}  // namespace pagewarp::attn
