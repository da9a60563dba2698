// Attention for requests of up to 16 rows a KV head: decode and short verification.
//
// Memory is the limit, so each warp streams keys through a ring of its own with cp.async, and
// meets no other warp until the task ends. A task has 2^head_shift adjacent KV heads; warps that
// have the same head take its tiles in turn, and merge through shared memory at the end.
// mma.sync is fast enough for this, so the kernel serves every architecture.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/gather.cuh"
#include "attention/kernels/merge.cuh"
#include "attention/kernels/output.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/warp_products.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

constexpr int kStages = kConfig.key_stages;
constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;
constexpr int kWarpBytes = kStages * kStageBytes;
static_assert(kMathWarps * kWarpBytes == kConfig.shared_bytes());
// A warp's idle ring holds its partial result, and after that one word for the whole block.
constexpr int kPartialBytes = kNarrowRows * kPartialRowFloats * 4;
static_assert(kPartialBytes + 4 <= kWarpBytes);

PW_INLINE ptx::SharedAddress memory_of_warp(int warp) {
  return ptx::shared_base() + (warp * kWarpBytes);
}

/// One warp's tiles of a task, on their way from global to shared memory.
class KeyStream {
 public:
  PW_INLINE KeyStream(const RunArgs& args, const Task& task, int warp, int head)
      : args_(args),
        task_(task),
        memory_(memory_of_warp(warp)),
        head_(head),
        key_offset_((warp >> task.head_shift) * kTileKeys) {}

  /// Fills the ring. `meanwhile` runs while the page ids are on their way.
  template <class Work>
  PW_INLINE void start(Work meanwhile) {
    KeyPlaces<kTileKeys> first[kStages];
    PW_UNROLL
    for (int step = 0; step < kStages; ++step) first[step] = find(step);
    next_ = find(kStages);
    meanwhile();
    PW_UNROLL
    for (int step = 0; step < kStages; ++step) {
      start_copies(step, first[step], memory_ + (step * kStageBytes));
    }
  }

  [[nodiscard]] PW_INLINE int first_key(int step) const {
    return task_.first_key(step) + key_offset_;
  }

  PW_INLINE void wait() const {
    ptx::wait_copies<kStages - 1>();
    ptx::sync_warp();
  }

  [[nodiscard]] PW_INLINE KeyTile keys() const { return {memory_ + stage_offset_}; }
  [[nodiscard]] PW_INLINE ValueTile values() const { return {keys().base + KeyTile::kBytes}; }

  /// Ends `step`, and gives its stage to a later one.
  PW_INLINE void advance(int step) {
    ptx::sync_warp();
    // Loads return in order, so page ids asked for after these copies would have to wait for them.
    const KeyPlaces<kTileKeys> places = next_;
    next_ = find(step + kStages + 1);
    start_copies(step + kStages, places, keys().base);
    stage_offset_ = stage_offset_ + kStageBytes == kWarpBytes ? 0 : stage_offset_ + kStageBytes;
  }

 private:
  [[nodiscard]] PW_INLINE KeyPlaces<kTileKeys> find(int step) const {
    return {args_, task_.request, step < task_.steps.count ? first_key(step) : kMaxKvLen};
  }

  PW_INLINE void start_copies(int step, const KeyPlaces<kTileKeys>& places,
                              ptx::SharedAddress stage) const {
    if (step < task_.steps.count) {
      const ValueTile values{stage + KeyTile::kBytes};
      places.copy(args_, args_.problem.k, head_, KeyTile{stage}, 0, ptx::streaming_policy());
      places.copy(args_, args_.problem.v, head_, values, 0, ptx::streaming_policy());
    }
    ptx::commit_copies();  // Also when empty, so that `wait` can count groups.
  }

  const RunArgs& args_;
  const Task& task_;
  ptx::SharedAddress memory_;
  int head_;
  int key_offset_;
  int stage_offset_ = 0;
  KeyPlaces<kTileKeys> next_;
};

/// Reads the task's queries straight into A operands.
PW_INLINE void load_queries(const Problem& problem, const Task& task, int head,
                            u32 (&operands)[kDimSteps][4]) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    const auto* row =
        reinterpret_cast<const u32*>(task.query(problem, head, quad_index() + (8 * half)));
    PW_UNROLL
    for (int chunk = 0; chunk < 2 * kDimSteps; ++chunk) {
      const bool exists = row != nullptr && chunk < kHeadDim / 8;
      operands[chunk / 2][(2 * (chunk % 2)) + half] =
          exists ? ptx::load_global(row + (4 * chunk) + lane_in_quad()) : 0;
    }
  }
}

PW_INLINE void attend(const RunArgs& args, const Task& task, int warp, int head,
                      Fragment (&fragment)[1]) {
  u32 queries[kDimSteps][4];
  KeyStream stream(args, task, warp, head);
  stream.start([&] { load_queries(args.problem, task, head, queries); });
  PW_NO_UNROLL
  for (int step = 0; step < task.steps.count; ++step) {
    stream.wait();
    float scores[1][kScoreCount];
    score_keys(scores, stream.keys(), [&](u32(&operand)[4], int /*fragment*/, int dim_step) {
      PW_UNROLL
      for (int i = 0; i < 4; ++i) operand[i] = queries[dim_step][i];
    });
    u32 weights[1][kKeySteps][4];
    weigh_keys(args, fragment, scores, stream.first_key(step), weights);
    add_values(fragment, weights, stream.values());
    stream.advance(step);
  }
}

/// A task's rows, counted through all the rows of one head before the next.
class BlockRows {
 public:
  explicit PW_INLINE BlockRows(const Task& task)
      : task_(task), inverse_(ptx::reciprocal(static_cast<float>(task.rows))) {}

  [[nodiscard]] PW_INLINE int spans() const {
    return (task_.rows << task_.head_shift) * kSpansPerRow;
  }

  /// row / rows, which for such small numbers is quickest in floating point.
  [[nodiscard]] PW_INLINE int head_of(int row) const {
    return static_cast<int>((static_cast<float>(row) + 0.5F) * inverse_);
  }

  [[nodiscard]] PW_INLINE int row_in_head(int row) const {
    return row - (head_of(row) * task_.rows);
  }

  [[nodiscard]] PW_INLINE RowPlace place_of(const Problem& problem, int row) const {
    return task_.place_of(problem, task_.first_head + head_of(row), row_in_head(row));
  }

 private:
  const Task& task_;
  float inverse_;
};

/// Merges the warps of each head, into the output or into this piece's slot.
PW_INLINE void merge_warps(const RunArgs& args, const Task& task, const BlockRows& rows) {
  const int sharers = kMathWarps >> task.head_shift;
  PW_NO_UNROLL
  for (int span = ptx::thread_index(); span < rows.spans(); span += kThreads) {
    const int row = span / kSpansPerRow;
    const int column = span % kSpansPerRow * 4;
    const ptx::SharedAddress first =
        memory_of_warp(rows.head_of(row)) + (rows.row_in_head(row) * kPartialRowFloats * 4);
    Span parts[kMathWarps];
    PW_UNROLL
    for (int i = 0; i < kMathWarps; ++i) {
      const ptx::SharedAddress source =
          first + (lesser(i, sharers - 1) * (kWarpBytes << task.head_shift));
      parts[i] = {ptx::load_shared<Vector<float, 2>>(source + (kValueDim * 4)),
                  ptx::load_shared<Vector<float, 4>>(source + (column * 4))};
    }
    Span merged = Span::empty();
    merged.merge(parts, sharers);
    if (task.pieces == 1) {
      write_columns(args, rows.place_of(args.problem, row), column, merged.row_total(),
                    merged.sums);
      continue;
    }
    float* target = slot_of(args, task, task.piece) + (row * kPartialRowFloats);
    ptx::store_global(reinterpret_cast<Vector<float, 4>*>(target + column), merged.sums);
    if (column == 0) {
      ptx::store_global(reinterpret_cast<Vector<float, 2>*>(target + kValueDim), merged.total);
    }
  }
}

/// The whole block ends a task whose rows are spread over several warps or blocks.
PW_INLINE void finish_together(const RunArgs& args, const Task& task, int warp,
                               const Fragment& fragment) {
  store_partial(task, fragment, [&](int offset, Vector<float, 2> pair) {
    ptx::store_shared(memory_of_warp(warp) + (offset * 4), pair);
  });
  ptx::sync_block();
  const BlockRows rows(task);
  merge_warps(args, task, rows);
  ptx::sync_block();
  if (task.pieces == 1) return;

  const ptx::SharedAddress verdict = memory_of_warp(0) + kPartialBytes;
  if (ptx::thread_index() == 0) ptx::store_shared(verdict, arrives_last(args, task, 0) ? 1 : 0);
  ptx::sync_block();
  const bool last = ptx::load_shared<int>(verdict) != 0;
  ptx::sync_block();  // The next task's copies overwrite the verdict.
  if (!last) return;

  merge_slots<1, 16>(args, task, ptx::thread_index(), kThreads, rows.spans(),
                     [&](int row) { return rows.place_of(args.problem, row); });
}

PW_KERNEL(attention_narrow, kThreads, kConfig.blocks_per_sm, RunArgs) {
  // The wide kernel has waited before it let this one start, and they write different rows.
  if (!args.follows_wide) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int warp = warp_index();
  for_each_task(args, [&](const Task& task) {
    const int heads = 1 << task.head_shift;
    const int head = task.first_head + (warp & (heads - 1));
    Fragment fragment[1];
    fragment[0].start(args, task, 0);
    attend(args, task, warp, head, fragment);
    if (heads == kMathWarps && task.pieces == 1) {
      write_fragment(args, task, head, fragment[0]);
    } else {
      finish_together(args, task, warp, fragment[0]);
    }
  });

  // Whoever waits for this kernel must thereby wait for the wide one too.
  if (args.follows_wide && ptx::block_index() == 0) ptx::wait_for_previous_kernel();
}

}  // namespace pagewarp::attn
