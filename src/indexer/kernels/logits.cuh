// logit[i, j] = scale[j] * sum over heads h of weights[i, h] * relu(q[i, h] . k[j])
//
// The work is cut into shares, and each share has several blocks. They read the lengths of the
// share's groups, a thread for each, lay the groups end to end, and take equal stretches. A block's
// part of one group is a piece.
//
// A block holds a piece's queries in shared memory. Each warp streams keys through a ring of its
// own, 32 a step, so the block meets only between pieces: once before the queries are replaced,
// and once after.
#pragma once

#include "device/block_scan.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "indexer/kernels/key_stream.cuh"
#include "indexer/kernels/output.cuh"
#include "indexer/kernels/problem.h"
#include "indexer/kernels/queries.cuh"
#include "indexer/kernels/score.cuh"

namespace pagewarp::indexer {

/// Scores the keys of `piece`, which starts on a step, for the group's rows from `first_token`.
PW_INLINE void run_pass(const Problem& problem, int group, int first_token, Span piece) {
  const Rows& rows = problem.rows;
  const int warp = warp_index();
  const int thread = ptx::thread_index();
  const int first_row = (group * rows.tokens) + first_token;
  const int tokens =
      kConfig.tokens == 1 ? 1 : lesser(kConfig.tokens, rows.tokens_of(group) - first_token);

  KeyStream stream(problem, warp, group, piece.begin + (warp * kWarpKeys), piece.end);
  const Span asked = rows.asked(group, first_token + lesser(thread, tokens - 1), LoadGlobal{});
  ptx::sync_block();
  start_queries(problem, first_row, tokens);
  stream.fill();
  if (thread < tokens) row_spans().set(thread, rows.bounded(asked));
  ptx::wait_copies<KeyStream::kStages>();
  if constexpr (kConfig.hopper) ptx::fence_async_proxy();
  ptx::sync_block();

  u8* const first_logits = problem.logits + (first_row * problem.logits_stride);
  const int place = ((warp & 3) * kWarpKeys) + own_key();
  PW_NO_UNROLL
  for (int step_key = piece.begin + ((warp >> 2) * kStepKeys); step_key < piece.end;
       step_key += kKeyStride) {
    KeyFragments keys;
    stream.take(keys);
    const int key = step_key + place;
    u8* logits = first_logits;
    PW_NO_UNROLL
    for (int token = 0; token < tokens; ++token, logits += problem.logits_stride) {
      const Span span = row_spans()[token];
      const float logit = score(keys, token);
      if (span.has(key)) store_logit(problem, logits, key, logit);
    }
  }
}

inline constexpr int kMaxSteps = kMaxKeys / kStepKeys;

struct Share {
  Boundary begin;
  Boundary end;

  /// The keys of a group that lie in the share, from the start of a step.
  [[nodiscard]] PW_INLINE Span keys_of(const Rows& rows, int group) const {
    if (group > end.group || group >= rows.groups) return {0, 0};
    Span span = rows.of_group(group, LoadGlobal{});
    if (group == begin.group) span.begin = greater(span.begin, begin.step * kStepKeys);
    if (group == end.group) span.end = lesser(span.end, end.step * kStepKeys);
    return span.empty() ? Span{0, 0} : Span{span.begin & -kStepKeys, span.end};
  }
};

/// The first and the last boundary are fixed, so the shares cover everything whatever lies between.
PW_INLINE Boundary find_boundary(const LogitsArgs& args, int index) {
  const Problem& problem = args.problem;
  const int groups = problem.rows.groups;
  if (problem.schedule == nullptr) return {lesser(index * args.share_groups, groups), 0};
  const Boundary given = ptx::load_global(problem.schedule + index);
  if (index == 0) return {0, 0};
  if (index == problem.shares) return {groups, 0};
  return {clamp(given.group, 0, groups), clamp(given.step, 0, kMaxSteps)};
}

/// A block's stretch of its share, in units of 2^-32.
struct Stretch {
  u64 begin;
  u64 end;

  static PW_INLINE Stretch of(int block, int blocks) {
    const u64 unit = u64{~0U / static_cast<u32>(blocks)} + 1;
    return {block * unit, lesser((block + 1) * unit, u64{1} << 32)};
  }

  /// Each thread gives the keys of one group, and gets the block's piece of them.
  [[nodiscard]] PW_INLINE Span cut(Span keys, BlockScan<kThreads>& scan) const {
    const int own = cost_of(ceil_div(keys.end - keys.begin, kStepKeys));
    const Prefix<int> cost = scan.sum(own);
    const auto key_at = [&](u64 fraction) {
      const int spent = static_cast<int>((fraction * cost.total) >> 32) - cost.before;
      return lesser(keys.begin + (steps_after(lesser(spent, own)) * kStepKeys), keys.end);
    };
    return {key_at(begin), key_at(end)};
  }
};

/// Runs the pieces of the `count` groups from `first_group`.
PW_INLINE void run_pieces(const Problem& problem, SharedArray<Span> pieces, int first_group,
                          int count) {
  PW_NO_UNROLL
  for (int i = 0; i < count;) {
    const int found =
        ptx::first_lane(i + lane_index() < count && !pieces[i + lane_index()].empty());
    if (found < 0) {
      i += 32;
      continue;
    }
    i += found;
    const Span piece{ptx::shuffle(pieces[i].begin, 0), ptx::shuffle(pieces[i].end, 0)};
    const int group = first_group + i++;
    PW_NO_UNROLL
    for (int token = 0; token < problem.rows.tokens_of(group); token += kConfig.tokens) {
      run_pass(problem, group, token, piece);
    }
  }
}

PW_KERNEL(indexer_logits, kThreads, kConfig.blocks_per_sm, LogitsArgs) {
  const Problem& problem = args.problem;
  const int share_index = ptx::block_index() / args.share_blocks;
  const Stretch stretch = Stretch::of(ptx::block_index() % args.share_blocks, args.share_blocks);
  BlockScan<kThreads> scan(ptx::shared_base() + kConfig.scan_at());
  const SharedArray<Span> pieces{ptx::shared_base() + kConfig.pieces_at()};
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const Share share{find_boundary(args, share_index), find_boundary(args, share_index + 1)};
  const int end_group = lesser(share.end.group + (share.end.step > 0 ? 1 : 0), problem.rows.groups);
  PW_NO_UNROLL
  for (int first = share.begin.group; first < end_group; first += kThreads) {
    const Span keys = share.keys_of(problem.rows, first + ptx::thread_index());
    pieces.set(ptx::thread_index(), stretch.cut(keys, scan));
    ptx::sync_block();
    run_pieces(problem, pieces, first, lesser(kThreads, end_group - first));
  }
  if (problem.status != nullptr || problem.notes.lengths != nullptr) note_rows(problem);
  if (problem.fill) fill_rows(problem);
}

}  // namespace pagewarp::indexer
