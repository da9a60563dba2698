// A block's walk over its work items, each bounded by this run's tensors and options.
//
// This file and those that include it are specialised by `kConfig`, which the program defines
// first.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/problem.h"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/tile.cuh"
#include "device/types.h"

namespace pagewarp::attn {

constexpr Element kType = kConfig.type;
constexpr int kHeadDim = kConfig.head_dim;
constexpr int kValueDim = kConfig.value_dim;
constexpr int kMathWarps = kConfig.math_warps;
constexpr int kTileRows = kConfig.tile_rows();
constexpr int kTileKeys = kConfig.tile_keys;
constexpr int kThreads = kConfig.threads();

constexpr int kDimSteps = ceil_div(kHeadDim, 16);  ///< Instructions along a dot product.
constexpr int kKeySteps = kTileKeys / 16;          ///< Instructions along a tile's keys.
constexpr int kScoreCount = kTileKeys / 2;         ///< Floats that a thread holds of 16 rows.
constexpr int kSumCount = round_up(kValueDim, 32) / 2;

using QueryTile = Tile<kTileRows, kHeadDim * element_bytes(kType)>;
using KeyTile = Tile<kTileKeys, kHeadDim * element_bytes(kType)>;
using ValueTile = Tile<kTileKeys, kValueDim * element_bytes(kType)>;

PW_INLINE void report(const RunArgs& args, u32 faults) {
  ptx::atomic_or_global(&args.status->faults, faults);
}

/// A row's place in `q`, `out` and `lse`.
struct RowPlace {
  int token;
  int head;
};

struct Task : WorkItem {
  int rows;         ///< How many of the tile's rows exist; 0 if the request is out of bounds.
  StepRange steps;  ///< This piece's.

  PW_INLINE Task(const RunArgs& args, const WorkItem& item) : WorkItem(item) {
    const Problem& problem = args.problem;
    u32 faults = 0;
    request = problem.bound(request, faults);
    if (faults != 0 && ptx::thread_index() == 0) report(args, faults);
    rows = clamp((request.query_len * problem.group.value) - first_row, 0, kTileRows);

    const KeyRange keys =
        keys_of_rows(problem.visibility, request, problem.group, first_row, greater(rows, 1));
    const StepRange all = StepRange::covering(keys, step_keys());
    const auto begin =
        static_cast<int>(u64{share_begin} * static_cast<u32>(all.count) / kWholeShare);
    const auto end = static_cast<int>(u64{share_end} * static_cast<u32>(all.count) / kWholeShare);
    steps = {all.first + begin, rows > 0 ? end - begin : 0};
  }

  /// In the narrow kernel, the warps that share a head each take a tile of every step.
  [[nodiscard]] PW_INLINE int step_keys() const {
    return kConfig.kind == KernelKind::kNarrow ? (kTileKeys * kMathWarps) >> head_shift : kTileKeys;
  }

  /// The first key of the i-th step. Steps run backwards, so the masked one comes first.
  [[nodiscard]] PW_INLINE int first_key(int i) const {
    return (steps.first + steps.count - 1 - i) * step_keys();
  }

  [[nodiscard]] PW_INLINE RowPlace place_of(const Problem& problem, int kv_head, int row) const {
    const int token = problem.group.quotient(first_row + row);
    return {request.query_start + token,
            ((kv_head - token) * problem.group.value) + first_row + row};
  }

  /// The row's query, or null past the last row.
  [[nodiscard]] PW_INLINE const u8* query(const Problem& problem, int kv_head, int row) const {
    const RowPlace place = place_of(problem, kv_head, row);
    return row < rows ? problem.q.row(place.token, place.head) : nullptr;
  }
};

/// Calls `work(task)` for each task of this block that has rows.
template <class Work>
PW_INLINE void for_each_task(const RunArgs& args, Work work) {
  const BlockWork* mine = args.lists.blocks + ptx::block_index();
  const BlockWork list = ptx::load_global(mine);
  if (list.plan_tag != args.plan_tag) {
    if (ptx::thread_index() == 0) {
      ptx::store_global(args.status, PlanStatus{args.plan_tag, kNotScheduled});
    }
    return;
  }
  PW_NO_UNROLL
  for (int i = 0; i < list.count; ++i) {
    const WorkItem* item =
        i == 0 ? &mine->first : args.lists.items + list.position(ptx::block_index(), i);
    const Task task(args, ptx::load_global(item));
    if (task.rows > 0) work(task);
  }
}

}  // namespace pagewarp::attn
