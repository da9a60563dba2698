// A block's walk over its work items, each bounded by this run's tensors and options.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/problem.h"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/variant.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

PW_INLINE void report(const RunArgs& args, u32 faults) {
  ptx::atomic_or_global(&args.header->status.faults, faults);
}

/// A row's place in `q`, `out` and `lse`.
struct RowPlace {
  int token;
  int head;
  int kv_head;
};

/// Whole warps make a task and call `next_step`; all of them get the same answers.
struct alignas(16) Task : WorkItem {
  int rows;  ///< How many of the tile's rows exist; 0 if the request is out of bounds.
  QueryPositions positions;
  KeyRange live;      ///< Keys outside this may hold anything, and so may their page ids.
  bool ends_item;     ///< False if another segment follows.
  bool shares_slots;  ///< Whether other blocks have pieces of the item.
  StepRange steps;    ///< This piece's. In a wide kernel, the first is never a hidden one.

  Task() = default;

  /// With segments, it is number `segment` of the item's, and `piece` and `pieces` count segments.
  PW_INLINE Task(const RunArgs& args, const WorkItem& item, int segment, int tile_rows = kTileRows)
      : WorkItem(item), earlier_items_{} {
    const Problem& problem = args.problem;
    u32 faults = 0;
    request = problem.bound(kFeatures, request, request_index, LoadGlobal{}, faults);
    if (faults != 0 && ptx::thread_index() == 0) report(args, faults);
    rows = clamp((request.query_len * problem.group.value) - first_row, 0, tile_rows);
    if (rows == 0) request.kv_len = 0;
    positions = problem.positions_of(request, request_index, LoadGlobal{});
    first_token_ = problem.group.quotient(first_row);
    last_token_ = problem.group.quotient(first_row + greater(rows, 1) - 1);

    live = {0, request.kv_len};
    const StepRange all = StepRange::covering(find_keys(problem), step_keys());
    steps = own_share(all);
    ends_item = true;
    shares_slots = pieces > 1;
    if constexpr (kConfig.segmented) narrow_to_segment(all, segment);
    if constexpr (kConfig.kind != KernelKind::kNarrow) steps.count -= next_step(problem, 0);
  }

  /// Whether a narrow task, which has its request's last token, has no range of keys to find.
  static PW_INLINE bool reads_every_key(const Problem& problem) {
    return !has_feature(kItemMask) && problem.visibility.window_left == kNoWindow &&
           problem.positions.first_query == nullptr && problem.positions.queries == nullptr;
  }

  /// `plain` is what `reads_every_key` returns.
  static PW_INLINE Task of_narrow(const RunArgs& args, const WorkItem& item, bool plain) {
    u32 faults = 0;
    (void)args.problem.bound(kFeatures, item.request, item.request_index, LoadGlobal{}, faults);
    return plain && faults == 0 ? Task(args.problem, item) : Task(args, item, 0);
  }

  /// In the narrow kernel, the warps that share a head each take a tile of every step.
  [[nodiscard]] PW_INLINE int step_keys() const {
    if constexpr (kConfig.kind != KernelKind::kNarrow) return kTileKeys;
    return kTileKeys << (log2_of(kMathWarps) - head_shift);
  }

  /// The first key of the i-th step. Steps run backwards, so the masked one comes first.
  [[nodiscard]] PW_INLINE int first_key(int i) const {
    return (steps.first + steps.count - 1 - i) * step_keys();
  }

  /// The first step from `step` on whose tile, `key_offset` keys in, no mask hides from every row.
  /// It is at least `steps.count` if there is none.
  [[nodiscard]] PW_INLINE int next_step(const Problem& problem, int step,
                                        int key_offset = 0) const {
    if constexpr (has_feature(kItemMask | kBlockMask)) {
      for (; step < steps.count; step += 32) {
        const int mine = step + lane_index();
        const int lane =
            ptx::first_lane(mine < steps.count && !hides(problem, first_key(mine) + key_offset));
        if (lane >= 0) return step + lane;
      }
      return steps.count;
    } else {
      return step;
    }
  }

  /// The request's token that a row of the tile belongs to; the last one for rows past the end.
  [[nodiscard]] PW_INLINE int token_of(const Problem& problem, int row) const {
    return problem.group.quotient(first_row + lesser(row, rows - 1));
  }

  /// Rows past the end have the last row's place.
  [[nodiscard]] PW_INLINE RowPlace place_of(const Problem& problem, int kv_head, int row) const {
    const int token = token_of(problem, row);
    const int head = ((kv_head - token) * problem.group.value) + first_row + lesser(row, rows - 1);
    return {request.query_start + token, head, kv_head};
  }

  /// The row's query, or null past the last row.
  [[nodiscard]] PW_INLINE const u8* query(const Problem& problem, int kv_head, int row) const {
    const RowPlace place = place_of(problem, kv_head, row);
    return row < rows ? problem.q.row(place.token, place.head) : nullptr;
  }

  /// A row as a user's variant sees it.
  [[nodiscard]] PW_INLINE Place describe(RowPlace place) const {
    const int token = place.token - request.query_start;
    return {.request = request_index,
            .query = token,
            .key = -1,
            .position = positions.of(token, LoadGlobal{}),
            .query_head = place.head,
            .kv_head = place.kv_head,
            .query_len = request.query_len,
            .kv_len = request.kv_len};
  }

 private:
  /// A piece has the segments whose boundaries are nearest to its own.
  PW_INLINE void narrow_to_segment(StepRange all, int segment) {
    static_assert(!kConfig.segmented || kSegmentKeys % kTileKeys == 0);
    constexpr int kSegmentSteps = kSegmentKeys / kTileKeys;
    const int all_end = all.first + all.count;
    const int first = all.first / kSegmentSteps;
    const int count = greater(ceil_div(all_end, kSegmentSteps) - first, 1);
    const auto nearest = [&](int step) {
      return clamp(((step + (kSegmentSteps / 2)) / kSegmentSteps) - first, 0, count);
    };
    const int end = share_end == kWholeShare ? count : nearest(steps.first + steps.count);
    piece = (share_begin == 0 ? 0 : nearest(steps.first)) + segment;
    pieces = count;
    ends_item = rows == 0 || piece + 1 >= end;
    if (piece >= end) rows = 0;
    steps.first = greater(all.first, (first + piece) * kSegmentSteps);
    steps.count =
        rows == 0 ? 0 : lesser(all_end, (first + piece + 1) * kSegmentSteps) - steps.first;
  }

  /// The least `value(token)` over the tile's tokens.
  template <class Value>
  [[nodiscard]] PW_INLINE int least_over_tokens(Value value) const {
    int least = value(last_token_);
    PW_NO_UNROLL
    for (int token = first_token_ + lane_index(); token < last_token_; token += 32) {
      least = lesser(least, value(token));
    }
    return warp_min(least);
  }

  /// The usual decode, whose request is in bounds and has all its rows in the tile.
  PW_INLINE Task(const Problem& problem, const WorkItem& item)
      : WorkItem(item),
        rows(request.query_len * problem.group.value),
        positions{nullptr, request.kv_len > 0 ? request.kv_len - request.query_len : 0},
        live{0, request.kv_len},
        ends_item(true),
        shares_slots(pieces > 1),
        steps(own_share({0, static_cast<int>(ceil_div<u32>(request.kv_len, step_keys()))})),
        first_token_(0),
        last_token_(request.query_len - 1),
        earlier_items_{} {}

  [[nodiscard]] PW_INLINE StepRange own_share(StepRange all) const {
    const auto count = static_cast<u32>(all.count);
    const auto begin = static_cast<int>(u64{share_begin} * count / kWholeShare);
    return {all.first + begin, static_cast<int>(u64{share_end} * count / kWholeShare) - begin};
  }

  /// Returns a range that covers every visible key, and notes what may be skipped within it.
  PW_INLINE KeyRange find_keys(const Problem& problem) {
    const auto position = [&](int token) { return positions.of(token, LoadGlobal{}); };
    int lowest = position(first_token_);
    int highest = position(last_token_);
    int lowest_of_request = position(0);
    if (positions.listed != nullptr) {
      lowest_of_request = lowest = least_over_tokens(position);
      highest = -least_over_tokens([&](int token) { return -position(token); });
    }
    live = {problem.visibility.keys_at(lowest_of_request, request.kv_len).begin, request.kv_len};
    KeyRange keys = problem.visibility.keys_of_any(lowest, highest, request.kv_len);

    if (has_feature(kItemMask) && request.kv_len > 0) {
      const ItemMaskTensors& items = problem.masks.items;
      const auto item = [&](int token) {
        return items.item(request, request_index, token, LoadGlobal{});
      };
      earlier_items_ = {items.prefix(request, request_index, LoadGlobal{}),
                        least_over_tokens([&](int token) { return item(token).begin; })};
      keys.end = lesser(keys.end, item(last_token_).end);
    }
    return keys;
  }

  [[nodiscard]] PW_INLINE bool hides(const Problem& problem, int first_key) const {
    const KeyRange keys{first_key, lesser(first_key + kTileKeys, request.kv_len)};
    if (has_feature(kItemMask) && keys.begin >= earlier_items_.begin &&
        keys.end <= earlier_items_.end) {
      return true;
    }
    return has_feature(kBlockMask) &&
           !problem.masks.blocks.any(request_index, first_token_, last_token_, keys, LoadGlobal{});
  }

  int first_token_;
  int last_token_;
  KeyRange earlier_items_;  ///< Between an item mask's prefix and the tile's first item.
};

/// Whether the workspace holds this plan's schedule. If not, a run's first kernel reports it.
PW_INLINE bool is_scheduled(const RunArgs& args) {
  const bool scheduled = ptx::load_global(&args.header->schedule_tag) == args.plan_tag;
  if (!scheduled && !args.follows_wide && ptx::thread_index() == 0) {
    ptx::store_global(&args.header->status, PlanStatus{args.plan_tag, kNotScheduled});
  }
  return scheduled;
}

/// Calls `work(task)` for each task of a wide kernel's block that has rows. Whole warps call it.
template <class Work>
PW_INLINE void for_each_task(const RunArgs& args, Work work) {
  const int block = ptx::block_index();
  const BlockWork* mine = args.lists.blocks + block;
  WarpRecord<WorkItem> item(&mine->first);
  WarpRecord<ItemRange> packed_range(&mine->range);
  if (!is_scheduled(args)) packed_range.zero();
  PW_NO_UNROLL
  for (int done = 0, segment = 0;;) {
    // Both are unpacked before the test, or the first item's load would be put off until after it.
    const ItemRange range = packed_range.get();
    const WorkItem current = item.get();
    if (done >= range.count) return;
    const Task task(args, current, segment);
    segment = task.ends_item ? 0 : segment + 1;
    if (task.ends_item) {
      ++done;
      item = WarpRecord<WorkItem>(args.lists.items +
                                  range.position(block, lesser(done, range.count - 1)));
    }
    if (task.rows > 0) work(task);
  }
}

}  // namespace pagewarp::attn
