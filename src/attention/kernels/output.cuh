// Writing finished rows to `out` and `lse`.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/scoring.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// What turns the sums of a row that has seen all of its keys into its output.
class RowResult {
 public:
  PW_INLINE RowResult(const RunArgs& args, const Task& task, RowPlace row, RowTotal total)
      : problem_(args.problem), row_(row), factor_(args.value_scale), out_factor_(args.out_factor) {
    if (args.has_row_tensors) {
      factor_ = Values::kScaled ? 1.0F : problem_.v_scale.of(0, 0, row.kv_head, LoadGlobal{});
      out_factor_ = ptx::reciprocal(problem_.out_scale.of(0, row.token, row.head, LoadGlobal{}));
      if (problem_.sinks != nullptr) add_sink(total);
    }
    if constexpr (has_feature(kVariant)) {
      place_ = task.describe(row);
      if constexpr (Variant::kSoftmax) apply_variant(total);
    }
    if constexpr (Variant::kSoftmax) {
      factor_ = total.sum == 0 ? 0.0F : factor_ * ptx::reciprocal(total.sum);
      lse_ = (total.reference + ptx::log2(total.sum)) * kLn2;
    }
  }

  [[nodiscard]] PW_INLINE float value(float sum, int column) const {
    if constexpr (has_feature(kVariant)) {
      return variant_of(problem_).output(sum * factor_, column, lse_, place_) * out_factor_;
    }
    return sum * (factor_ * out_factor_);
  }

  PW_INLINE void store_lse() const {
    if (problem_.lse.data == nullptr) return;
    ptx::store_global(reinterpret_cast<float*>(problem_.lse.row(row_.token, row_.head)), lse_);
  }

  template <class T>
  PW_INLINE void store(int column, T values) const {
    u8* out = problem_.out.row(row_.token, row_.head) + (column * element_bytes(kOutType));
    ptx::store_global(reinterpret_cast<T*>(out), values);
  }

 private:
  PW_INLINE void add_sink(RowTotal& total) {
    const float sink = ptx::load_global(problem_.sinks + row_.head) * kLog2E;
    if (sink == minus_infinity()) return;
    const float reference = ptx::max(total.reference, sink);
    const float kept = ptx::exp2(total.reference - reference);
    total = {reference, ptx::fma(total.sum, kept, ptx::exp2(sink - reference))};
    factor_ *= kept;
  }

  PW_INLINE void apply_variant(RowTotal& total) {
    const float before = total.reference * kLn2;
    float max = before;
    variant_of(problem_).total(max, total.sum, place_);
    if (max == before) return;
    factor_ *= ptx::exp2((before - max) * kLog2E);
    total.reference = max * kLog2E;
  }

  const Problem& problem_;
  RowPlace row_;
  Place place_{};
  float factor_;
  float out_factor_;
  float lse_ = 0;
};

/// A quad writes its row's 32 columns from `first_column`, of which each lane has four pairs.
PW_INLINE void write_quad(const RowResult& result, bool exists, int first_column,
                          const float (&pairs)[4][2]) {
  if constexpr (kOutType == Element::kF32) {
    PW_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int column = first_column + (8 * j) + (2 * lane_in_quad());
      if (exists && column < kValueDim)
        result.store(column, Vector<float, 2>{{pairs[j][0], pairs[j][1]}});
    }
  } else {
    // The lanes trade pairs, so that each stores eight adjacent columns.
    Vector<u32, 4> words;
    PW_UNROLL
    for (int j = 0; j < 4; ++j) words.at[j] = round_pair<kOutType>(pairs[j][0], pairs[j][1]);
    quad_transpose(words);
    const int column = first_column + (8 * lane_in_quad());
    if (!exists || column >= kValueDim) return;
    if constexpr (is_fp8(kOutType)) {
      result.store(column, Vector<u32, 2>{{words.at[0] | (words.at[1] << 16),
                                           words.at[2] | (words.at[3] << 16)}});
    } else {
      result.store(column, words);
    }
  }
}

/// The whole warp writes a fragment that has seen all of its keys.
PW_INLINE void write_fragment(const RunArgs& args, const Task& task, int kv_head,
                              const Fragment& fragment) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (fragment.first_row + (8 * half) >= task.rows) break;
    const bool exists = fragment.row(half) < task.rows;
    const RowPlace row = task.place_of(args.problem, kv_head, fragment.row(half));
    const RowResult result(args, task, row, fragment.total(half));
    if (exists && lane_in_quad() == 0) result.store_lse();
    PW_UNROLL
    for (int group = 0; group < kSumCount / 16; ++group) {
      float pairs[4][2];
      PW_UNROLL
      for (int j = 0; j < 8; ++j) {
        const int i = (16 * group) + (4 * (j / 2)) + (2 * half) + (j % 2);
        pairs[j / 2][j % 2] = result.value(fragment.sums[i], column_of(i) + (2 * lane_in_quad()));
      }
      write_quad(result, exists, 32 * group, pairs);
    }
  }
}

/// One thread writes four finished columns of a row.
PW_INLINE void write_columns(const RunArgs& args, const Task& task, RowPlace row, int column,
                             RowTotal total, Vector<float, 4> sums) {
  const RowResult result(args, task, row, total);
  if (column == 0) result.store_lse();
  PW_UNROLL
  for (int i = 0; i < 4; ++i) sums.at[i] = result.value(sums.at[i], column + i);
  result.store(column, from_floats<kOutType>(sums.at));
}

}  // namespace pagewarp::attn
