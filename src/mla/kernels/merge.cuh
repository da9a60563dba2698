// Merges the pieces of split groups.
//
// Each boundary has a few blocks, which end at once if it splits nothing. A group of n pieces has
// n - 1 boundaries, and their warps share its rows, so all blocks read about the same amount.
// A span is 8 columns of a row. The more pieces there are, the more lanes share a span, so that
// all loads are in flight together. The order of the sums depends only on the number of pieces.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/schedule_args.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

constexpr int kSpanColumns = 8;
constexpr int kRowSpans = kLatentDim / kSpanColumns;
constexpr int kPiecesInFlight = 4;

/// The group that boundary `team` splits. It has no pieces if there is nothing to merge.
PW_INLINE Split load_split(const MergeArgs& args, int team) {
  const RunArgs& run = args.run;
  if constexpr (kConfig.sparse) {
    const Uniform& uniform = run.uniform;
    const Boundary boundary = uniform.boundary(team);
    if (boundary.step == 0) return {};
    const int first_step = boundary.group * uniform.group_steps.value;
    return Split::of(load_group(run, boundary.group), run.problem.heads.value,
                     run.team_size.value * kConfig.tile_rows, first_step / uniform.team_steps,
                     (first_step + uniform.group_steps.value - 1) / uniform.team_steps);
  }
  const u32 tag = ptx::load_global(&run.listed.header->schedule_tag);
  Split split = ptx::load_global(args.splits + team);
  if (tag != run.listed.plan_tag || split.query_end > run.problem.query_tokens) split.pieces = 0;
  return split;
}

/// A span's weighted sums over some of the keys.
struct SpanSums {
  RowTotal total{minus_infinity(), 0};
  float sums[kSpanColumns]{};

  static PW_INLINE SpanSums load(const Partials& partials, int partial_row, int column) {
    const auto* row = reinterpret_cast<const Vector<float, 4>*>(
        partials.rows + (i64{partial_row} * kLatentDim) + column);
    const Vector<float, 2> total = ptx::load_global(partials.totals + partial_row);
    const Vector<float, 4> halves[2] = {ptx::load_global(row), ptx::load_global(row + 1)};
    SpanSums span{.total = {total.at[0], total.at[1]}};
    PW_UNROLL
    for (int i = 0; i < kSpanColumns; ++i) span.sums[i] = halves[i / 4].at[i % 4];
    return span;
  }

  [[nodiscard]] PW_INLINE SpanSums of_lane_xor(int mask) const {
    SpanSums other{
        .total = {ptx::shuffle_xor(total.reference, mask), ptx::shuffle_xor(total.sum, mask)}};
    PW_UNROLL
    for (int i = 0; i < kSpanColumns; ++i) other.sums[i] = ptx::shuffle_xor(sums[i], mask);
    return other;
  }

  template <int kCount>
  PW_INLINE void add(const SpanSums (&others)[kCount]) {
    float top = total.reference;
    PW_UNROLL
    for (const SpanSums& other : others) top = ptx::max(top, other.total.reference);
    const auto weight_of = [&](const SpanSums& span) {
      return span.total.reference == top ? 1.0F : ptx::exp2(span.total.reference - top);
    };
    const float own = weight_of(*this);
    total = {top, total.sum * own};
    PW_UNROLL
    for (float& sum : sums) sum *= own;
    PW_UNROLL
    for (const SpanSums& other : others) {
      const float weight = weight_of(other);
      total.sum = ptx::fma(other.total.sum, weight, total.sum);
      PW_UNROLL
      for (int i = 0; i < kSpanColumns; ++i) sums[i] = ptx::fma(other.sums[i], weight, sums[i]);
    }
  }
};

/// Of pieces `first`, `first + stride` and so on. The whole warp calls it.
PW_INLINE SpanSums sum_pieces(const RunArgs& args, const Split& split, int row, int column,
                              int first, int stride) {
  const int slot_rows = args.team_size.value * kConfig.tile_rows;
  SpanSums merged;
  for (int done = 0; done < split.pieces; done += kPiecesInFlight * stride) {
    SpanSums loaded[kPiecesInFlight];
    PW_UNROLL
    for (int i = 0; i < kPiecesInFlight; ++i) {
      const int piece = done + first + (i * stride);
      if (piece >= split.pieces) continue;
      const int slot = slot_of_piece(split.first_team + piece, piece);
      loaded[i] = SpanSums::load(args.partials, (slot * slot_rows) + row, column);
    }
    ptx::sync_warp();  // Keeps the compiler from putting some loads after the first use of others.
    merged.add(loaded);
  }
  return merged;
}

PW_INLINE void write_span(const Problem& problem, const Split& split, int row, int column,
                          SpanSums span) {
  const int token = problem.heads.quotient(split.first_row + row);
  const RowPlace place{split.query_start + token,
                       split.first_row + row - (token * problem.heads.value)};
  const float factor = finish_row(problem, place, span.total, column == 0);
  PW_UNROLL
  for (float& sum : span.sums) sum *= factor;
  u8* out = problem.out.row(place.token, place.head) + (column * element_bytes(kConfig.type));
  ptx::store_global(reinterpret_cast<Stored<kConfig.type, kSpanColumns>*>(out),
                    from_floats<kConfig.type>(span.sums));
}

PW_KERNEL(mla_merge, kMergeThreads, 2, MergeArgs) {
  // The attention kernel has waited before it let this one start, so its inputs can be read.
  ptx::let_next_kernel_start();
  const RunArgs& run = args.run;
  const int team = 1 + run.team_size.quotient(ptx::block_index() / kMergeBlocksPerTile);
  const Split split = load_split(args, team);
  if (split.pieces == 0 && ptx::block_index() > 0) return;
  ptx::wait_for_previous_kernel();
  if (split.pieces == 0) return;

  int shift = 0;  // 2^shift lanes share a span.
  while (shift < 5 && (kPiecesInFlight << shift) < split.pieces) ++shift;
  const int warp_spans = 32 >> shift;
  const int way = lane_index() >> (5 - shift);

  // Neighbouring turns go to different blocks, which keeps all of them busy when there are few.
  const int team_blocks = run.team_size.value * kMergeBlocksPerTile;
  const int blocks = (split.pieces - 1) * team_blocks;
  const int block = ptx::block_index() - (split.first_team * team_blocks);
  for (int turn = block + (warp_index() * blocks); turn * warp_spans < split.rows * kRowSpans;
       turn += blocks * (kMergeThreads / 32)) {
    const int span = (turn * warp_spans) + (lane_index() & (warp_spans - 1));
    const int row = span / kRowSpans;
    const int column = span % kRowSpans * kSpanColumns;
    SpanSums merged = sum_pieces(run, split, row, column, way, 1 << shift);
    for (int mask = warp_spans; mask < 32; mask *= 2) merged.add({merged.of_lane_xor(mask)});
    if (way == 0) write_span(run.problem, split, row, column, merged);
  }
}

}  // namespace pagewarp::mla
