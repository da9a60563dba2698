// The first half of the schedule: from index tensors to a numbered list of one kernel's items.
//
// Items are numbered by request, then KV head, then tile, so neighbours read the same keys. Wide
// requests whose items are too long to be dealt whole come after all the others.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/kept_requests.cuh"
#include "attention/kernels/work.h"
#include "device/block_scan.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

using ScheduleScan = BlockScan<kScheduleThreads>;

/// Every thread of the block holds the same values, and calls each method that takes `scan`.
class ItemList {
 public:
  int count = 0;
  i64 total_cost = 0;
  int longest_steps = 0;
  int blocks = 0;  ///< How many of the kernel's blocks may take work.

  PW_INLINE ItemList(const ScheduleArgs& args, bool narrow, ScheduleScan& scan)
      : args_(args), plan_(narrow ? args.narrow : args.wide), narrow_(narrow) {
    read_requests(scan);
    number_items(scan);
    measure_items(scan);
  }

  [[nodiscard]] PW_INLINE i64 cost_of(int steps) const {
    return (i64{steps} * CostModel::kStepCost) + plan_.cost.item;
  }

  [[nodiscard]] PW_INLINE int steps_of(int index) const {
    return ptx::load_global(plan_.item_summary + index).at[1];
  }

  /// The whole item, not split.
  [[nodiscard]] PW_INLINE WorkItem item(int index) const {
    return item_of_entry(ptx::load_global(plan_.item_summary + index).at[0], index);
  }

 private:
  /// A share grows by this much when some blocks are spared.
  static constexpr float kShareSlack = 1.15F;

  [[nodiscard]] PW_INLINE int rows_of(const Request& request) const {
    return request.query_len * args_.group.value;
  }

  [[nodiscard]] PW_INLINE bool is_narrow(const Request& request) const {
    return rows_of(request) <= args_.narrow.max_request_rows;
  }

  /// The keys that any of the queries first..last (inclusive) is expected to see.
  [[nodiscard]] PW_INLINE KeyRange keys_of(const Request& request, int first, int last) const {
    const int offset = request.kv_len - request.query_len;
    return args_.hint.keys_of_any(first + offset, last + offset, request.kv_len);
  }

  /// Close to the keys of all a request's items, as visible keys grow about evenly with the row.
  [[nodiscard]] PW_INLINE i64 estimate_keys(const Request& request, int tile_rows,
                                            int per_item) const {
    const KeyRange keys = keys_of(request, request.query_len / 2, request.query_len / 2);
    const i64 tiles = i64{ceil_div(rows_of(request), tile_rows)} * args_.kv_heads;
    return tiles * (greater(keys.end - keys.begin, 0) + per_item);
  }

  /// Stores each request with sound bounds, and finds this kernel's share of the SMs.
  PW_INLINE void read_requests(ScheduleScan& scan) {
    u32 faults = 0;
    int claimed_tokens = 0;
    i64 narrow_keys = 0;
    i64 wide_keys = 0;
    for (int first = 0; first < args_.batch.requests; first += kScheduleThreads) {
      const int b = first + ptx::thread_index();
      const bool exists = b < args_.batch.requests;
      Request request = read_kept_request(args_.batch, b, scan, claimed_tokens, faults);
      if (is_narrow(request)) {
        narrow_keys += estimate_keys(request, args_.narrow.tile_rows, 1);
      } else {
        // Starting a wide item, and filling up its last tile, cost about a step and a half.
        wide_keys += estimate_keys(request, args_.wide.tile_rows, 3 * args_.wide.step_keys / 2);
      }
      if (is_narrow(request) != narrow_) request.query_len = 0;
      if (exists) ptx::store_global(plan_.requests + b, request);
    }
    narrow_keys = scan.sum(narrow_keys).total;
    if (args_.wide.blocks > 0) wide_keys = scan.sum(wide_keys).total;
    // Only block 0 sets up the status, so only it may add to it.
    if (faults != 0 && ptx::block_index() == 0) {
      ptx::atomic_or_global(&args_.header->status.faults, faults);
    }

    blocks = plan_.blocks;
    if (args_.shared_sms > 0 && narrow_keys > 0 && wide_keys > 0) {
      blocks = share_sms(narrow_keys, wide_keys) * plan_.blocks_per_sm;
    }
    const float block_keys =
        static_cast<float>(narrow_ ? narrow_keys : wide_keys) / static_cast<float>(blocks);
    block_keys_ = static_cast<int>(lesser(block_keys * kShareSlack, float{kMaxKvLen}));
  }

  /// The kernels run side by side, one bound by arithmetic and one by memory, and end together.
  [[nodiscard]] PW_INLINE int share_sms(i64 narrow_keys, i64 wide_keys) const {
    const auto time = [](i64 keys, const KernelPlan& plan) {
      return static_cast<float>(keys) * static_cast<float>(plan.cost.step_time) /
             static_cast<float>(plan.step_keys);
    };
    const float narrow = time(narrow_keys, args_.narrow);
    const float wide = time(wide_keys, args_.wide);
    const int sms = args_.shared_sms;
    // With memory that busy, the wide kernel's loads would queue; it is quicker to go in turn.
    if (narrow > 3 * wide) return sms;
    // Rounding down would delay the smaller share the most, so it is the one that rounds up.
    const float exact = static_cast<float>(sms) * lesser(narrow, wide) / (narrow + wide);
    const int smaller = lesser(static_cast<int>(exact) + 1, sms - 1);
    return narrow_ == (narrow < wide) ? smaller : sms - smaller;
  }

  /// Adjacent heads in one block read longer runs of memory, but make the item longer. So a
  /// request takes as many as leave its items within one block's share.
  [[nodiscard]] PW_INLINE int head_shift_of(const Request& request) const {
    const KeyRange keys = keys_of(request, 0, request.query_len - 1);
    int shift = plan_.max_head_shift;
    while (shift > 0 && keys.end - keys.begin > block_keys_ >> shift) --shift;
    return shift;
  }

  /// Each request has an entry in `first_items`. In the wide kernel's it has two, an early and a
  /// late one, of which one has no items.
  [[nodiscard]] PW_INLINE int entries() const { return args_.batch.requests * (narrow_ ? 1 : 2); }

  [[nodiscard]] PW_INLINE int request_of_entry(int entry) const {
    return entry < args_.batch.requests ? entry : entry - args_.batch.requests;
  }

  PW_INLINE void number_items(ScheduleScan& scan) {
    for (int first = 0; first < entries(); first += kScheduleThreads) {
      const int entry = first + ptx::thread_index();
      const bool exists = entry < entries();
      const Request request =
          exists ? ptx::load_global(plan_.requests + request_of_entry(entry)) : Request{};
      const KeyRange keys = keys_of(request, request.query_len - 1, request.query_len - 1);
      const bool late = !narrow_ && keys.end - keys.begin > block_keys_ / 2;
      const int tiles =
          late == (entry >= args_.batch.requests) ? ceil_div(rows_of(request), plan_.tile_rows) : 0;
      const Prefix<int> items = scan.sum(tiles * (args_.kv_heads >> head_shift_of(request)));
      if (exists) ptx::store_global(plan_.first_items + entry, count + items.before);
      count += items.total;
    }
    ptx::sync_block();
  }

  /// The last entry whose first item is not after `index`.
  [[nodiscard]] PW_INLINE int entry_of(int index) const {
    int low = 0;
    for (int span = entries(); span > 1; span -= span / 2) {
      if (ptx::load_global(plan_.first_items + low + (span / 2)) <= index) low += span / 2;
    }
    return low;
  }

  [[nodiscard]] PW_INLINE WorkItem item_of_entry(int entry, int index) const {
    const int b = request_of_entry(entry);
    const Request request = ptx::load_global(plan_.requests + b);
    const int local = index - ptx::load_global(plan_.first_items + entry);
    const int tiles = ceil_div(rows_of(request), plan_.tile_rows);
    const int head_shift = head_shift_of(request);
    // Later rows see more keys. They come first, so that a list ends in short items.
    return {.request = request,
            .request_index = b,
            .first_row = (tiles - 1 - (local % tiles)) * plan_.tile_rows,
            .first_head = (local / tiles) << head_shift,
            .head_shift = head_shift,
            .share_begin = 0,
            .share_end = kWholeShare,
            .pieces = 1,
            .piece = 0,
            .first_slot = 0};
  }

  PW_INLINE void measure_items(ScheduleScan& scan) {
    if (count == 0) return;
    for (int index = ptx::thread_index(); index < count; index += kScheduleThreads) {
      const int entry = entry_of(index);
      const WorkItem item = item_of_entry(entry, index);
      const int rows = lesser(plan_.tile_rows, rows_of(item.request) - item.first_row);
      const KeyRange keys = keys_of(item.request, args_.group.quotient(item.first_row),
                                    args_.group.quotient(item.first_row + rows - 1));
      const int steps = StepRange::covering(keys, plan_.step_keys >> item.head_shift).count;
      ptx::store_global(plan_.item_summary + index, Vector<int, 2>{{entry, steps}});
      total_cost += cost_of(steps);
      longest_steps = greater(longest_steps, steps);
    }
    total_cost = scan.sum(total_cost).total;
    longest_steps = scan.max(longest_steps).total;
  }

  const ScheduleArgs& args_;
  const KernelPlan& plan_;
  bool narrow_;
  int block_keys_ = 0;  ///< About how many keys of one head each block gets.
};

}  // namespace pagewarp::attn
