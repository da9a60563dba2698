// Merges the pieces of split groups.
//
// Each team has a few blocks, which work on the first split group of which it has a piece, or else
// end at once. The warps of a group's blocks share its rows, so all read about the same amount.
// A span is 16 columns of a row. The more pieces there are, the more lanes share a span, so that
// many loads are in flight together. The order of the sums depends only on the number of pieces.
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

constexpr int kSpanColumns = 16;
constexpr int kRowSpans = kLatentDim / kSpanColumns;
constexpr int kPiecesInFlight = 4;
constexpr int kSpanBytes = 2 * kSpanColumns;
/// Four lanes still read a whole line together. Scattering loads further costs more than it hides.
constexpr int kMostShift = 3;

/// The group that this team's blocks merge. It has no pieces if there is nothing to merge.
PW_INLINE Split load_split(const MergeArgs& args, int team) {
  const RunArgs& run = args.run;
  if constexpr (kConfig.sparse) {
    const Uniform& uniform = run.uniform;
    const Boundary begin = uniform.boundary(team);
    const Boundary cut = begin.step > 0 ? begin : uniform.boundary(team + 1);
    if (cut.step == 0) return {};
    const int first_step = (cut.group - uniform.dealt_groups) * uniform.group_steps.value;
    const int first_team = first_step / uniform.team_steps;
    return Split::of(load_group(run, cut.group), run.problem.heads.value,
                     run.team_size.value * kConfig.tile_rows, first_team,
                     (first_step + uniform.group_steps.value - 1) / uniform.team_steps,
                     uniform.boundary(first_team).step == 0);
  }
  const u32 tag = ptx::load_global(&run.listed.header->schedule_tag);
  Split split = ptx::load_global(args.splits + team);
  if (tag != run.listed.plan_tag || split.query_end > run.problem.query_tokens) split.pieces = 0;
  return split;
}

/// A span of a partial result.
struct StoredSpan {
  Vector<float, 2> total{{minus_infinity(), 0}};
  Vector<u32, 4> means[2]{};

  static PW_INLINE StoredSpan load(const Partials& partials, int partial_row, int span) {
    const u8* from = partials.row(partial_row) + (kSpanBytes * span);
    return {ptx::load_global(partials.totals + partial_row),
            {ptx::load_global(reinterpret_cast<const Vector<u32, 4>*>(from)),
             ptx::load_global(reinterpret_cast<const Vector<u32, 4>*>(from + 16))}};
  }
};

/// A span's weighted sums over some of the keys.
struct SpanSums {
  RowTotal total{minus_infinity(), 0};
  float sums[2][8]{};

  PW_INLINE void add(const StoredSpan (&pieces)[kPiecesInFlight]) {
    float top = total.reference;
    PW_UNROLL
    for (const StoredSpan& piece : pieces) top = ptx::max(top, piece.total.at[0]);
    move_reference(top);
    PW_UNROLL
    for (const StoredSpan& piece : pieces) {
      const float weight = factor_from(piece.total.at[0], top) * piece.total.at[1];
      total.sum += weight;
      PW_UNROLL
      for (int half = 0; half < 2; ++half) {
        float means[8];
        to_floats<kConfig.type>(piece.means[half], means);
        PW_UNROLL
        for (int i = 0; i < 8; ++i) sums[half][i] = ptx::fma(means[i], weight, sums[half][i]);
      }
    }
  }

  /// Adds up the lanes whose indices differ only in the bits from `first_mask` up.
  PW_INLINE void add_lanes(int first_mask) {
    if (first_mask == 32) return;
    float top = total.reference;
    for (int mask = first_mask; mask < 32; mask *= 2)
      top = ptx::max(top, ptx::shuffle_xor(top, mask));
    move_reference(top);
    for (int mask = first_mask; mask < 32; mask *= 2) {
      total.sum += ptx::shuffle_xor(total.sum, mask);
      for_each_sum([mask](float& sum) { sum += ptx::shuffle_xor(sum, mask); });
    }
  }

  template <class Visit>
  PW_INLINE void for_each_sum(Visit visit) {
    PW_UNROLL
    for (int i = 0; i < kSpanColumns; ++i) visit(sums[i / 8][i % 8]);
  }

 private:
  static PW_INLINE float factor_from(float reference, float top) {
    return reference == top ? 1.0F : ptx::exp2(reference - top);
  }

  PW_INLINE void move_reference(float top) {
    const float factor = factor_from(total.reference, top);
    total = {top, total.sum * factor};
    for_each_sum([factor](float& sum) { sum *= factor; });
  }
};

/// Of pieces `first`, `first + stride` and so on. The whole warp calls it.
PW_INLINE SpanSums sum_pieces(const RunArgs& args, const Split& split, int row, int span, int first,
                              int stride) {
  const int slot_rows = args.team_size.value * kConfig.tile_rows;
  SpanSums merged;
  PW_NO_UNROLL
  for (int done = 0; done < split.pieces; done += kPiecesInFlight * stride) {
    StoredSpan loaded[kPiecesInFlight];
    PW_UNROLL
    for (int i = 0; i < kPiecesInFlight; ++i) {
      const int piece = done + first + (i * stride);
      if (piece >= split.pieces) continue;
      const int slot = slot_of_piece(split.first_team + piece, piece);
      loaded[i] = StoredSpan::load(args.partials, (slot * slot_rows) + row, span);
    }
    ptx::sync_warp();  // Keeps the compiler from putting some loads after the first use of others.
    merged.add(loaded);
  }
  return merged;
}

PW_INLINE void write_span(const Problem& problem, const Split& split, int row, int span,
                          SpanSums merged) {
  const int token = problem.heads.quotient(split.first_row + row);
  const RowPlace place{split.query_start + token,
                       split.first_row + row - (token * problem.heads.value)};
  const float factor = finish_row(problem, place, merged.total, span == 0);
  merged.for_each_sum([factor](float& sum) { sum *= factor; });
  u8* out = problem.out.row(place.token, place.head) + (kSpanBytes * span);
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    ptx::store_global(reinterpret_cast<Vector<u32, 4>*>(out + (16 * half)),
                      from_floats<kConfig.type>(merged.sums[half]));
  }
}

PW_KERNEL(mla_merge, kMergeThreads, 2, MergeArgs) {
  // The attention kernel has waited before it let this one start, so its inputs can be read.
  ptx::let_next_kernel_start();
  const RunArgs& run = args.run;
  const int team = run.team_size.quotient(ptx::block_index() / kMergeBlocksPerTile);
  const Split split = load_split(args, team);
  if (split.pieces == 0 && ptx::block_index() > 0) return;
  ptx::wait_for_previous_kernel();
  if (split.pieces == 0) return;

  int shift = 0;  // 2^shift lanes share a span.
  while (shift < kMostShift && (kPiecesInFlight << shift) < split.pieces) ++shift;
  const int warp_spans = 32 >> shift;
  const int way = lane_index() >> (5 - shift);

  // Neighbouring turns go to different blocks, which keeps all of them busy when there are few.
  const int team_blocks = run.team_size.value * kMergeBlocksPerTile;
  const int blocks = (split.first_team + split.pieces - split.first_merger) * team_blocks;
  const int block = ptx::block_index() - (split.first_merger * team_blocks);
  for (int turn = block + (warp_index() * blocks); turn * warp_spans < split.rows * kRowSpans;
       turn += blocks * (kMergeThreads / 32)) {
    const int span = (turn * warp_spans) + (lane_index() & (warp_spans - 1));
    const int row = span / kRowSpans;
    SpanSums merged = sum_pieces(run, split, row, span % kRowSpans, way, 1 << shift);
    merged.add_lanes(warp_spans);
    if (way == 0) write_span(run.problem, split, row, span % kRowSpans, merged);
  }
}

}  // namespace pagewarp::mla
