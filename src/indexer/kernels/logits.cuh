// logit[i, j] = scale[j] * sum over heads h of weights[i, h] * relu(q[i, h] . k[j])
//
// The work is cut into shares, and each share has several blocks. They read the lengths of the
// share's groups, a thread for each, lay the groups end to end, and take equal stretches. A block's
// part of one group is a piece.
//
// A block holds a piece's queries in shared memory. Each warp streams keys through a ring of its
// own, 32 a step, so the block meets only between pieces: once before the queries are replaced,
// and once after. With MXFP4 on Hopper, a warpgroup also votes on whether a step fits integers.
#pragma once

#include "device/block_scan.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "indexer/kernels/integer_fp4.cuh"
#include "indexer/kernels/key_stream.cuh"
#include "indexer/kernels/keys.cuh"
#include "indexer/kernels/output.cuh"
#include "indexer/kernels/problem.h"
#include "indexer/kernels/queries.cuh"
#include "indexer/kernels/score.cuh"

namespace pagewarp::indexer {

/// The query rows of a pass.
struct PassRows {
  const Problem& problem;
  u8* first_logits;
  int tokens;
  bool fit_integers;

  /// `key` is the column of this lane's `own_key`.
  template <Numbers kNumbers, class Keys>
  PW_INLINE void score_keys(Keys&& keys, int key) const {
    PW_NO_UNROLL
    for (int token = 0; token < tokens; ++token) {
      const Span span = row_spans()[token];
      u8* const logits = first_logits + (token * problem.logits_stride);
      const float logit = score<kNumbers>(keys, token);
      if (kConfig.form.ragged ? span.has(key) : key < span.end) {
        store_logit(problem, logits, key, logit);
      }
    }
  }
};

/// Whether the whole warpgroup can take integers. Keys that are not `wanted` may hold anything.
PW_INLINE bool vote_for_integers(const PassRows& rows, PackedKeys keys, int warp, bool wanted) {
  const bool fit = keys.own_scales().fit_integers();
  const bool vote = (fit || !wanted) && rows.fit_integers;
  const int barrier = 1 + (kConfig.warpgroups == 1 ? 0 : warp >> 2);
  // The second vote tells the compiler that no warp diverges, so it can use uniform registers.
  return ptx::any_lane(ptx::all_at_barrier(barrier, kStepKeys, vote));
}

/// FP8 keys free their stage at once. MXFP4 keys are read from it as they are widened.
PW_INLINE void run_step(const PassRows& rows, KeyStream& stream, int warp, int key, int end_key) {
  KeyStream::wait();
  if constexpr (kFp4) {
    const PackedKeys packed = stream.packed();
    if (kConfig.has_integers() && vote_for_integers(rows, packed, warp, key < end_key)) {
      constexpr Numbers kNumbers = kConfig.has_integers() ? Numbers::kIntegers : Numbers::kFloats;
      rows.score_keys<kNumbers>(Fp4Keys<kNumbers>(packed), key);
    } else {
      rows.score_keys<Numbers::kFloats>(Fp4Keys<Numbers::kFloats>(packed), key);
    }
    stream.refill();
  } else {
    Fp8Keys keys;
    stream.read(keys);
    stream.refill();
    rows.score_keys<Numbers::kFloats>(keys, key);
  }
}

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
  bool fit = start_queries(problem, first_row, tokens);
  stream.fill();
  if (thread < tokens) row_spans().set(thread, rows.bounded(asked));
  ptx::wait_copies<KeyStream::kStages>();
  if constexpr (kConfig.hopper) ptx::fence_async_proxy();
  if constexpr (kConfig.has_integers()) {
    fit = ptx::all_at_barrier(1 + kConfig.warpgroups, kThreads, fit);
  } else {
    ptx::sync_block();
  }

  u8* const first_logits = problem.logits + (first_row * problem.logits_stride);
  const PassRows pass{problem, first_logits, tokens, fit};
  const int place = ((warp & 3) * kWarpKeys) + own_key();
  PW_NO_UNROLL
  for (int step_key = piece.begin + ((warp >> 2) * kStepKeys); step_key < piece.end;
       step_key += kKeyStride) {
    run_step(pass, stream, warp, step_key + place, piece.end);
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
PW_INLINE Share find_share(const LogitsArgs& args, int index) {
  const Problem& problem = args.problem;
  const int groups = problem.rows.groups;
  if (problem.schedule == nullptr) {
    return {{index * args.share_groups, 0}, {lesser((index + 1) * args.share_groups, groups), 0}};
  }
  const auto bounded = [&](Boundary given) {
    return Boundary{clamp(given.group, 0, groups), clamp(given.step, 0, kMaxSteps)};
  };
  const int inner = problem.shares - 1;
  const Boundary begin = bounded(ptx::load_global(problem.schedule + index));
  const Boundary end = bounded(ptx::load_global(problem.schedule + index + 1));
  const int past_first = lesser(index, 1);  // A product, as a branch would put off the second load.
  return {{begin.group * past_first, begin.step * past_first},
          {greater(end.group, index == inner ? groups : 0), end.step}};
}

PW_INLINE int cost_of_keys(Span keys) {
  return cost_of(ceil_div(keys.end - keys.begin, kStepKeys));
}

/// A block's stretch of its share, in units of 2^-31.
struct Stretch {
  u32 begin;
  u32 end;

  /// The block's piece of a group's keys, given the cost of the groups before it and of all.
  [[nodiscard]] PW_INLINE Span cut(Span keys, Prefix<int> cost) const {
    const auto key_at = [&](u32 fraction) {
      const int reached = static_cast<int>((u64{fraction} * static_cast<u32>(cost.total)) >> 31);
      const int steps = steps_after(lesser(reached - cost.before, cost_of_keys(keys)));
      return lesser(keys.begin + (steps * kStepKeys), keys.end);
    };
    return {key_at(begin), key_at(end)};
  }
};

PW_INLINE SharedArray<Span> pieces() { return {ptx::shared_base() + kConfig.pieces_at()}; }

/// The first piece from `from` on that is not empty, or else `count` or more.
PW_INLINE int find_piece(int from, int count) {
  PW_NO_UNROLL
  for (; from < count; from += 32) {
    const int own = from + lane_index();
    const int found = ptx::first_lane(own < count && !pieces()[own].empty());
    if (found >= 0) return from + found;
  }
  return from;
}

/// Runs the block's pieces of the `count` groups from `first`, which are at most one a thread. A
/// lone group needs no scan, and so starts sooner.
PW_INLINE void run_groups(const Problem& problem, const Share& share, Stretch stretch, int first,
                          int count, BlockScan<kThreads>& scan) {
  const bool alone = count == 1;
  const Span keys = share.keys_of(problem.rows, first + (alone ? 0 : ptx::thread_index()));
  const int cost = cost_of_keys(keys);
  Span piece = stretch.cut(keys, alone ? Prefix<int>{0, cost} : scan.sum(cost));
  int i = piece.empty() ? 1 : 0;
  if (!alone) {
    pieces().set(ptx::thread_index(), piece);
    ptx::sync_block();
    i = find_piece(0, count);
  }
  PW_NO_UNROLL
  for (i = ptx::shuffle(i, 0); i < count; i = find_piece(i + 1, count)) {
    if (!alone) piece = pieces()[i];
    piece = {ptx::shuffle(piece.begin, 0), ptx::shuffle(piece.end, 0)};
    PW_NO_UNROLL
    for (int token = 0; token < problem.rows.tokens_of(first + i); token += kConfig.tokens) {
      run_pass(problem, first + i, token, piece);
    }
  }
}

/// Reads a word of every 32 bytes, which brings the arguments into the constant cache.
PW_INLINE u32 touch(const LogitsArgs& args) {
  u32 bits = args.stretch;
  PW_UNROLL
  for (u32 i = 0; i < sizeof(args) / 4; i += 8) bits |= reinterpret_cast<const u32*>(&args)[i];
  return bits;
}

PW_KERNEL(indexer_logits, kThreads, kConfig.blocks_per_sm, LogitsArgs) {
  const Problem& problem = args.problem;
  const int share_index = args.share_blocks.quotient(ptx::block_index());
  const u32 place = ptx::block_index() - (share_index * args.share_blocks.value);
  const u32 begin = place * args.stretch;
  const Stretch stretch{begin, lesser(begin + args.stretch, 1U << 31)};
  BlockScan<kThreads> scan(ptx::shared_base() + kConfig.scan_at());
  // It is never true. Without it, ptxas puts off reading the arguments until after the wait.
  // Five warpgroups have no register to spare for it.
  if (!kConfig.widens_by_tile() && (touch(args) | begin) == 0) return;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  PW_NO_UNROLL
  for (int done = 0, left = 1; left > 0; done += kThreads) {
    const Share share = find_share(args, share_index);  // Each time, as registers are short.
    const int first = share.begin.group + done;
    left = lesser(share.end.group + lesser(share.end.step, 1), problem.rows.groups) - first;
    if (left > 0) run_groups(problem, share, stretch, first, lesser(left, kThreads), scan);
    left -= kThreads;
  }
  if (problem.status != nullptr || problem.notes.lengths != nullptr) note_rows(problem);
  if (problem.fill) fill_rows(problem);
}

}  // namespace pagewarp::indexer
