// lse = log(sum of exp(lse_i)), and out = sum of exp(lse_i - lse) * out_i, for each row.
//
// The lanes of a row all work out its weights, and each merges its own spans. A lane reads a span
// of every state before it writes that span, and the row's lse is written after a warp barrier,
// so a merge may be in place.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "merge/kernels/problem.h"

namespace pagewarp::merge {

constexpr int kStates = kConfig.states;
constexpr int kSpansPerRow = kConfig.dim / kSpan;
constexpr RowLanes kRow = kConfig.row_lanes();

/// A span as it is stored, in pieces of at most 16 bytes.
template <Element kType>
struct StoredSpan {
  static constexpr int kPieces = kType == Element::kF32 ? 2 : 1;
  static constexpr int kColumns = kSpan / kPieces;
  using Piece = Stored<kType, kColumns>;

  Piece pieces[kPieces];

  static PW_INLINE StoredSpan load(const u8* row, int span) {
    StoredSpan loaded;
    PW_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      loaded.pieces[i] =
          ptx::load_global(reinterpret_cast<const Piece*>(row) + (span * kPieces) + i);
    }
    return loaded;
  }

  static PW_INLINE void store(u8* row, int span, const float (&values)[kSpan]) {
    PW_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      float part[kColumns];
      PW_UNROLL
      for (int j = 0; j < kColumns; ++j) part[j] = values[(i * kColumns) + j];
      ptx::store_global(reinterpret_cast<Piece*>(row) + (span * kPieces) + i,
                        from_floats<kType>(part));
    }
  }

  PW_INLINE void widen(float (&values)[kSpan]) const {
    PW_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      float part[kColumns];
      to_floats<kType>(pieces[i], part);
      PW_UNROLL
      for (int j = 0; j < kColumns; ++j) values[(i * kColumns) + j] = part[j];
    }
  }
};

/// The same span of every state.
struct Spans {
  StoredSpan<kConfig.type> of[kStates];

  static PW_INLINE Spans load(const Problem& problem, int token, int head, int span) {
    Spans spans;
    PW_UNROLL
    for (int i = 0; i < kStates; ++i) {
      spans.of[i] = StoredSpan<kConfig.type>::load(problem.states[i].out.row(token, head), span);
    }
    return spans;
  }
};

struct Weights {
  float of[kStates];  ///< They include the normalisation and the output's scale.
  bool empty[kStates];
  float lse;
};

PW_INLINE Weights weigh(const Problem& problem, int token, int head) {
  const float out_scale = problem.out_scale.of(0, token, head, LoadGlobal{});
  float lses[kStates];
  float top = minus_infinity();
  PW_UNROLL
  for (int i = 0; i < kStates; ++i) {
    lses[i] =
        ptx::load_global(reinterpret_cast<const float*>(problem.states[i].lse.row(token, head)));
    if (kConfig.partial && !problem.coverage.has(i, token, LoadGlobal{}))
      lses[i] = minus_infinity();
    top = ptx::max(top, lses[i]);
  }

  const float to_base2 = problem.lse_base2 ? 1.0F : kLog2E;
  Weights weights;
  float sum = 0;
  PW_UNROLL
  for (int i = 0; i < kStates; ++i) {
    weights.empty[i] = lses[i] == minus_infinity();
    weights.of[i] = weights.empty[i] ? 0.0F : ptx::exp2((lses[i] - top) * to_base2);
    sum += weights.of[i];
  }
  const float factor = ptx::reciprocal(sum * out_scale);
  PW_UNROLL
  for (float& weight : weights.of) weight *= factor;
  weights.lse = ptx::fma(ptx::log2(sum), problem.lse_base2 ? 1.0F : kLn2, top);
  return weights;
}

PW_INLINE void merge_span(const Spans& spans, const Weights& weights, u8* out_row, int span) {
  float sums[kSpan] = {};
  PW_UNROLL
  for (int i = 0; i < kStates; ++i) {
    float values[kSpan];
    spans.of[i].widen(values);
    PW_UNROLL
    for (int j = 0; j < kSpan; ++j) {
      sums[j] = weights.empty[i] ? sums[j] : ptx::fma(weights.of[i], values[j], sums[j]);
    }
  }
  StoredSpan<kConfig.out_type>::store(out_row, span, sums);
}

PW_INLINE bool is_merged(const Coverage& coverage, int token) {
  const bool owned = coverage.has(kStates - 1, token, LoadGlobal{});
  if (coverage.is_scheduled(LoadGlobal{})) return owned;
  if (ptx::block_index() == 0 && ptx::thread_index() == 0) {
    ptx::store_global(&coverage.tags->refused, coverage.plan_tag);
  }
  return false;
}

PW_KERNEL(merge_states, RowLanes::kThreads, 1, Problem) {
  const int row = kRow.row_of(ptx::block_index(), ptx::thread_index());
  const int lane = kRow.lane_of(ptx::thread_index());
  const int token = args.heads.quotient(row);
  const int head = row - (token * args.heads.value);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  bool merged = false;
  float lse = 0;
  if (row < args.rows && lane < kSpansPerRow) {
    // No load depends on another, so a short row costs one trip to memory.
    const Spans first = Spans::load(args, token, head, lane);
    const Weights weights = weigh(args, token, head);
    merged = !kConfig.partial || is_merged(args.coverage, token);
    lse = weights.lse;
    if (merged) {
      u8* out_row = args.merged.out.row(token, head);
      merge_span(first, weights, out_row, lane);
      PW_NO_UNROLL
      for (int span = lane + kRow.lanes; kRow.steps > 1 && span < kSpansPerRow;
           span += kRow.lanes) {
        merge_span(Spans::load(args, token, head, span), weights, out_row, span);
      }
    }
  }
  ptx::sync_warp();
  if (merged && lane == 0 && args.merged.lse.data != nullptr) {
    ptx::store_global(reinterpret_cast<float*>(args.merged.lse.row(token, head)), lse);
  }
}

}  // namespace pagewarp::merge
