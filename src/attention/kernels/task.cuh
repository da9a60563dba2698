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
#include "device/warp.cuh"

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
  ptx::atomic_or_global(&args.header->status.faults, faults);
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

/// Calls `work(task)` for each task of this block that has rows. Whole warps call it.
template <class Work>
PW_INLINE void for_each_task(const RunArgs& args, Work work) {
  const int block = ptx::block_index();
  const BlockWork* mine = args.lists.blocks + block;
  WarpRecord<WorkItem> item(&mine->first);
  const ItemRange range = WarpRecord<ItemRange>(&mine->range).get();
  const bool scheduled = ptx::load_global(&args.header->schedule_tag) == args.plan_tag;
  if (!scheduled && ptx::thread_index() == 0) {
    ptx::store_global(&args.header->status, PlanStatus{args.plan_tag, kNotScheduled});
  }
  // The first item is unpacked outside the loop, or its load would be put off until here.
  WorkItem current = item.get();
  const int count = scheduled ? range.count : 0;
  PW_NO_UNROLL
  for (int next = 1; next <= count; ++next) {
    const Task task(args, current);
    item = WarpRecord<WorkItem>(args.lists.items + range.position(block, lesser(next, count - 1)));
    if (task.rows > 0) work(task);
    current = item.get();
  }
}

}  // namespace pagewarp::attn
