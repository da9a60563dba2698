// Attention for wide query tiles on mma.sync and cp.async, for every GPU from sm_80 on.
//
// Each warp owns some of the tile's rows, and copies an equal share of each K and V tile. There is
// one buffer for each: V arrives while K is multiplied, and the next K while V is. Each of a
// step's two barriers says that one buffer has arrived, and that all warps have left the other.
#pragma once

#include "attention/kernels/fragment.cuh"
#include "attention/kernels/gather.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/warp_products.cuh"
#include "attention/kernels/wide_finish.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

constexpr int kFragments = kConfig.fragments;
constexpr int kWarpRows = 16 * kFragments;
constexpr int kWarpKeys = kTileKeys / kMathWarps;
static_assert(QueryTile::kBytes + KeyTile::kBytes + ValueTile::kBytes + Keys::kStagingBytes +
                  Values::kStagingBytes ==
              kConfig.shared_bytes());

/// The buffer of `Keys` or `Values`, and this warp's rows of it.
template <class AnySide>
class Buffer {
 public:
  static constexpr int kBytes = AnySide::OperandTile::kBytes + AnySide::kStagingBytes;
  typename AnySide::OperandTile tile;

  PW_INLINE Buffer(ptx::SharedAddress memory, int first_row)
      : tile{memory},
        landing_{memory + (AnySide::kStaged ? AnySide::OperandTile::kBytes : 0)},
        first_row_(first_row) {}

  PW_INLINE void start(const RunArgs& args, const Task& task, KeyPlace place) {
    rows_.start(args, place, task.first_head, landing_, first_row_);
  }

  /// Waits until every warp's rows of the tile are ready.
  PW_INLINE void finish(const Problem& problem, int first_key) const {
    ptx::commit_copies();
    ptx::wait_copies<0>();
    rows_.finish(problem, landing_, tile, first_row_, first_key + first_row_);
    ptx::sync_block();
  }

 private:
  typename AnySide::StoredTile landing_;
  int first_row_;
  RowsInFlight<AnySide, kWarpKeys> rows_;
};

PW_INLINE void attend(const RunArgs& args, const Task& task, Fragment (&fragments)[kFragments]) {
  const Problem& problem = args.problem;
  const int first_row = fragments[0].first_row;
  const int key_row = first_row / kWarpRows * kWarpKeys;
  const QueryTile queries{ptx::shared_base()};
  Buffer<Keys> keys(queries.base + QueryTile::kBytes, key_row);
  Buffer<Values> values(keys.tile.base + Buffer<Keys>::kBytes, key_row);

  // The last task's final barrier came after every read of Q and K.
  KeyPlace place = find_keys<kWarpKeys>(args, task, task.first_key(0) + key_row);
  copy_queries<kWarpRows>(problem, task, task.first_head, queries, first_row);
  keys.start(args, task, place);

  PW_NO_UNROLL
  for (int step = 0; step < task.steps.count;) {
    const int first_key = task.first_key(step);
    step = task.next_step(problem, step + 1);
    const bool has_next = step < task.steps.count;
    keys.finish(problem, first_key);
    values.start(args, task, place);
    if (has_next) place = find_keys<kWarpKeys>(args, task, task.first_key(step) + key_row);

    float scores[kFragments][kScoreCount];
    score_keys(scores, keys.tile, [&](u32(&operand)[4], int fragment, int dim_step) {
      ptx::load_matrices(operand, QueryTile::moved(operand_address(queries, first_row),
                                                   16 * fragment, 2 * dim_step));
    });
    u32 weights[kFragments][kKeySteps][4];
    weigh_keys(args, task, fragments, scores, first_key, weights);

    values.finish(problem, first_key);
    if (has_next) keys.start(args, task, place);
    add_values(fragments, weights, values.tile);
  }
}

PW_KERNEL(attention_wide_portable, kThreads, kConfig.blocks_per_sm, RunArgs) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int first_row = warp_index() * kWarpRows;
  for_each_task(args, [&](const Task& task) {
    Fragment fragments[kFragments];
    PW_UNROLL
    for (int f = 0; f < kFragments; ++f) {
      fragments[f].start(args, task, task.first_head, first_row + (16 * f));
    }
    if (task.steps.count > 0) attend(args, task, fragments);
    PW_UNROLL
    for (Fragment& fragment : fragments) finish_wide(args, task, fragment);
  });
}

}  // namespace pagewarp::attn
