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
    ptx::store_global(reinterpret_cast<float*>(problem_.lse.row(row_.token, row_.head)),
                      problem_.lse_base2 ? lse_ * kLog2E : lse_);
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

/// The whole warp writes one of each thread's two rows. Nothing branches before the stores, so
/// the shuffles of all columns overlap.
PW_INLINE void write_half(const RowResult& result, const float (&sums)[kSumCount], int half,
                          bool exists) {
  const auto value = [&](int pair, int second) {
    const int i = (4 * pair) + (2 * half) + second;
    return result.value(sums[i], column_of(i) + (2 * lane_in_quad()));
  };
  if constexpr (kOutType == Element::kF32) {
    if (!exists) return;
    PW_UNROLL
    for (int pair = 0; pair < kValueDim / 8; ++pair) {
      result.store((8 * pair) + (2 * lane_in_quad()),
                   Vector<float, 2>{{value(pair, 0), value(pair, 1)}});
    }
  } else {
    // The lanes of a quad trade pairs, so that each has eight adjacent columns of every 32.
    Vector<u32, 4> words[kSumCount / 16];
    PW_UNROLL
    for (int pair = 0; pair < kSumCount / 4; ++pair) {
      words[pair / 4].at[pair % 4] = round_pair<kOutType>(value(pair, 0), value(pair, 1));
      if (pair % 4 == 3) quad_transpose(words[pair / 4]);
    }
    if (!exists) return;
    PW_UNROLL
    for (int group = 0; group < kSumCount / 16; ++group) {
      const int column = (32 * group) + (8 * lane_in_quad());
      const u32(&at)[4] = words[group].at;
      if (column >= kValueDim) break;
      if constexpr (is_fp8(kOutType)) {
        result.store(column, Vector<u32, 2>{{at[0] | (at[1] << 16), at[2] | (at[3] << 16)}});
      } else {
        result.store(column, words[group]);
      }
    }
  }
}

/// The whole warp writes a fragment that has seen all of its keys.
PW_INLINE void write_fragment(const RunArgs& args, const Task& task, int kv_head,
                              const Fragment& fragment, const RowTotal (&totals)[2]) {
  const auto result_of = [&](int half, RowTotal total) {
    return RowResult(args, task, task.place_of(args.problem, kv_head, fragment.row(half)), total);
  };
  const RowResult results[2] = {result_of(0, totals[0]), result_of(1, totals[1])};
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    const bool exists = fragment.row(half) < task.rows;
    write_half(results[half], fragment.sums, half, exists);
    if (exists && lane_in_quad() == 0) results[half].store_lse();
  }
}

/// One thread writes four finished columns of a row.
PW_INLINE void write_columns(const RowResult& result, int column, Vector<float, 4> sums) {
  if (column == 0) result.store_lse();
  PW_UNROLL
  for (int i = 0; i < 4; ++i) sums.at[i] = result.value(sums.at[i], column + i);
  result.store(column, from_floats<kOutType>(sums.at));
}

}  // namespace pagewarp::attn
