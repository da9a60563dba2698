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
#include "attention/kernels/narrow_stream.cuh"
#include "attention/kernels/output.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/warp_products.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

constexpr int kWarpBytes = KeyStream::kBytes;
static_assert(kMathWarps * kWarpBytes == kConfig.shared_bytes());
// A warp's idle ring holds its partial result, and after that one word for the whole block.
constexpr int kPartialBytes = kNarrowRows * kPartialRowFloats * 4;
static_assert(kPartialBytes + 4 <= kWarpBytes);

PW_INLINE ptx::SharedAddress memory_of_warp(int warp) {
  return ptx::shared_base() + (warp * kWarpBytes);
}

/// Reads the task's queries into A operands: straight, unless they must be converted.
PW_INLINE void load_queries(const Problem& problem, const Task& task, int warp, int head,
                            u32 (&operands)[kDimSteps][4]) {
  if constexpr (Queries::kConverted) {
    const QueryTile tile{memory_of_warp(warp)};
    copy_queries<kNarrowRows>(problem, task, head, tile, 0);
    ptx::sync_warp();
    load_operands(operands, tile, 0);
    ptx::sync_warp();
    return;
  }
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
  KeyStream stream(args, task, memory_of_warp(warp), head, (warp >> task.head_shift) * kTileKeys);
  stream.start([&] { load_queries(args.problem, task, warp, head, queries); });
  fragment[0].start(args, task, head, 0);
  stream.for_each_tile([&](KeyTile keys, ValueTile values, int first_key) {
    float scores[1][kScoreCount];
    score_keys(scores, keys, [&](u32(&operand)[4], int /*fragment*/, int dim_step) {
      PW_UNROLL
      for (int i = 0; i < 4; ++i) operand[i] = queries[dim_step][i];
    });
    u32 weights[1][kKeySteps][4];
    weigh_keys(args, task, fragment, scores, first_key, weights);
    add_values(fragment, weights, values);
  });
  ptx::sync_warp();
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
      write_columns(args, task, rows.place_of(args.problem, row), column, merged.row_total(),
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
