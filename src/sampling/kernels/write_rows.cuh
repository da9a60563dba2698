// A block writes a slice of a filtered row. Each thread reads its scores first, so it may overwrite
// them.
#pragma once

#include "device/ptx/thread.cuh"
#include "sampling/kernels/row.cuh"
#include "sampling/kernels/shapes.h"

namespace pagewarp::sampling {

/// What a score becomes.
class Filter {
 public:
  PW_INLINE Filter(const Problem& problem, int row)
      : cut_(ptx::load_global(problem.cuts + row)),
        weights_(cut_.top, scale_of(kLogits ? problem.temperature.of(kGlobal, row) : 1.0F)),
        logits_out_(problem.logits_out) {}

  [[nodiscard]] PW_INLINE float of(int column, float score) const {
    const bool drops = cut_.only_column >= 0 ? column != cut_.only_column : score < cut_.cut;
    if (logits_out_) return drops ? minus_infinity() : score;
    return drops ? 0 : weights_.of(score) * cut_.factor;
  }

 private:
  RowCut cut_;
  Weights weights_;
  bool logits_out_;
};

PW_INLINE bool writes_float32(const Problem& problem) {
  return kScoreBytes == 4 || problem.float32_out;
}

/// Each thread takes fours of adjacent scores.
PW_INLINE void write_fours(const Problem& problem, int row, int first) {
  int columns[kSliceLoads];
  PW_UNROLL
  for (int i = 0; i < kSliceLoads; ++i)
    columns[i] = first + (4 * ((i * kSliceThreads) + ptx::thread_index()));
  Four scores[kSliceLoads];
  Row(problem, row).load<false>(columns, scores);
  const Filter filter(problem, row);
  PW_UNROLL
  for (int i = 0; i < kSliceLoads; ++i) {
    Four values;
    PW_UNROLL
    for (int j = 0; j < 4; ++j) values.at[j] = filter.of(columns[i] + j, scores[i].at[j]);
    if (columns[i] >= problem.vocabulary) continue;
    if (writes_float32(problem)) {
      ptx::store_global(problem.out.at<Four>(row) + (columns[i] / 4), values);
    } else if constexpr (kScoreBytes == 2) {
      ptx::store_global(problem.out.at<Vector<u32, 2>>(row) + (columns[i] / 4),
                        {{ptx::pack<kConfig.type>(values.at[0], values.at[1]),
                          ptx::pack<kConfig.type>(values.at[2], values.at[3])}});
    }
  }
}

/// Adjacent threads take adjacent scores, so that a warp fills whole sectors at any alignment.
PW_INLINE void write_singly(const Problem& problem, int row, int first) {
  constexpr int kCount = kSlice / kSliceThreads;
  const auto column_of = [&](int i) { return first + (i * kSliceThreads) + ptx::thread_index(); };
  const Row source(problem, row);
  float scores[kCount];
  PW_UNROLL
  for (int i = 0; i < kCount; ++i)
    scores[i] = column_of(i) < problem.vocabulary ? source.load_one(column_of(i)) : 0;
  const Filter filter(problem, row);
  PW_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const float value = filter.of(column_of(i), scores[i]);
    if (column_of(i) >= problem.vocabulary) continue;
    if (writes_float32(problem)) {
      ptx::store_global(problem.out.at<float>(row) + column_of(i), value);
    } else if constexpr (kScoreBytes == 2) {
      ptx::store_global(problem.out.at<u16>(row) + column_of(i),
                        static_cast<u16>(ptx::pack<kConfig.type>(value, 0)));
    }
  }
}

PW_KERNEL(sampling_write_rows, kSliceThreads, 4, Problem) {
  // The survey read the last slices last, so L2 is likeliest to hold those.
  const int block = ptx::block_count() - 1 - ptx::block_index();
  const int row = args.slices.quotient(block);
  const int first = (block - (row * args.slices.value)) * kSlice;
  const bool aligned =
      holds_vectors(args.out.at<u8>(row), args.vocabulary, writes_float32(args) ? 4 : 2);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  aligned ? write_fours(args, row, first) : write_singly(args, row, first);
}

}  // namespace pagewarp::sampling
