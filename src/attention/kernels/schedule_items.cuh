// The first part of the schedule: from index tensors to a numbered list of one kernel's items.
//
// Items are numbered by request, then KV head, then tile, so neighbours read the same keys. Wide
// requests whose items are too long to be dealt whole are late: they come after all the others.
// Laid end to end, the items' costs make the line.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/kept_requests.cuh"
#include "attention/kernels/schedule_memory.cuh"
#include "attention/kernels/work.h"
#include "device/block_scan.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// For estimates, which need not be exact.
template <class A, class B>
PW_INLINE float ratio(A a, B b) {
  return static_cast<float>(a) * ptx::reciprocal(static_cast<float>(b));
}

/// Every thread of the block holds the same values, and calls each method that takes `scan`.
class ItemList {
 public:
  int count = 0;
  i64 total_cost = 0;
  int longest_steps = 0;
  int blocks = 0;  ///< How many of the kernel's blocks may take work.
  u32 faults = 0;  ///< Of the requests that this thread has read.

  PW_INLINE ItemList(const ScheduleArgs& args, bool narrow, const ScheduleMemory& memory,
                     ScheduleScan& scan)
      : args_(args), plan_(narrow ? args.narrow : args.wide), memory_(memory), narrow_(narrow) {
    if (ptx::thread_index() == 0) {
      memory.line.set(0, 0);
      memory.longest_steps.set(0, 0);
    }
    read_requests(scan);
    if (narrow) {
      list_narrow_items(scan);
    } else {
      number_wide_items(scan);
      measure_wide_items(scan);
    }
    longest_steps = ptx::max_of_lanes(longest_steps);
    if (lane_index() == 0) ptx::atomic_max_shared(memory.longest_steps.base, longest_steps);
    ptx::sync_block();
    longest_steps = memory.longest_steps[0];
  }

  [[nodiscard]] PW_INLINE i64 cost_of(int steps) const {
    return (i64{steps} * CostModel::kStepCost) + plan_.cost.item;
  }

  /// The cost of all earlier items. `index` may be `count`.
  [[nodiscard]] PW_INLINE i64 start_of(int index) const { return memory_.line[index]; }

  [[nodiscard]] PW_INLINE int steps_of(int index) const {
    const u64 cost = start_of(index + 1) - start_of(index) - plan_.cost.item;
    return static_cast<int>(cost / CostModel::kStepCost);
  }

  /// The whole item, not split.
  [[nodiscard]] PW_INLINE WorkItem item(int index) const {
    return item_of_request(memory_.item_requests[index], index);
  }

 private:
  /// A share grows by this much when some blocks are spared.
  static constexpr float kShareSlack = 1.15F;

  [[nodiscard]] PW_INLINE int rows_of(const Request& request) const {
    return request.query_len * args_.group.value;
  }

  [[nodiscard]] PW_INLINE int tiles_of(const Request& request, const KernelPlan& plan) const {
    return plan.tile_rows.quotient(rows_of(request) + plan.tile_rows.value - 1);
  }

  /// The keys that any of the queries first..last (inclusive) is expected to see.
  [[nodiscard]] PW_INLINE KeyRange keys_of(const Request& request, int first, int last) const {
    const int offset = request.kv_len - request.query_len;
    return args_.hint.keys_of_any(first + offset, last + offset, request.kv_len);
  }

  /// Close to the keys of all a request's items, as visible keys grow about evenly with the row.
  [[nodiscard]] PW_INLINE float estimate_keys(const Request& request, bool narrow) const {
    const KeyRange keys = keys_of(request, request.query_len / 2, request.query_len / 2);
    // Starting a wide item, and filling up its last tile, cost about a step and a half.
    const int per_item = narrow ? 1 : 3 * args_.wide.tile_keys.value / 2;
    const int tiles = narrow ? lesser(request.query_len, 1) : tiles_of(request, args_.wide);
    return static_cast<float>(tiles * args_.kv_heads) *
           static_cast<float>(greater(keys.end - keys.begin, 0) + per_item);
  }

  /// Stores each request with sound bounds, and finds this kernel's share of the SMs.
  PW_INLINE void read_requests(ScheduleScan& scan) {
    int claimed_tokens = 0;
    float own_keys = 0;
    float other_keys = 0;
    PW_NO_UNROLL
    for (int first = 0; first < args_.batch.requests; first += kScheduleThreads) {
      const int b = first + ptx::thread_index();
      Request request = read_kept_request(args_.batch, b, scan, claimed_tokens, faults);
      const bool narrow = rows_of(request) <= args_.narrow.max_request_rows;
      const float keys = estimate_keys(request, narrow);
      own_keys += narrow == narrow_ ? keys : 0.0F;
      other_keys += narrow == narrow_ ? 0.0F : keys;
      if (narrow != narrow_) request.query_len = 0;
      if (b < args_.batch.requests) memory_.requests.set(b, request);
    }
    own_keys = scan.sum(own_keys).total;
    blocks = plan_.blocks;
    if (args_.shared_sms > 0 && own_keys > 0) {
      other_keys = scan.sum(other_keys).total;
      if (other_keys > 0) blocks = share_sms(own_keys, other_keys) * plan_.blocks_per_sm;
    }
    block_keys_ = static_cast<int>(lesser(ratio(own_keys * kShareSlack, blocks), float{kMaxKvLen}));
  }

  /// The kernels run side by side, one bound by arithmetic and one by memory, and end together.
  [[nodiscard]] PW_INLINE int share_sms(float own_keys, float other_keys) const {
    const auto time = [](float keys, const KernelPlan& plan) {
      return keys * ratio(plan.cost.step_time, plan.tile_keys.value << plan.step_shift);
    };
    const float narrow = time(narrow_ ? own_keys : other_keys, args_.narrow);
    const float wide = time(narrow_ ? other_keys : own_keys, args_.wide);
    const int sms = args_.shared_sms;
    // With memory that busy, the wide kernel's loads would queue; it is quicker to go in turn.
    if (narrow > 3 * wide) return sms;
    // Rounding down would delay the smaller share the most, so it is the one that rounds up.
    const float exact = static_cast<float>(sms) * ratio(lesser(narrow, wide), narrow + wide);
    const int smaller = lesser(static_cast<int>(exact) + 1, sms - 1);
    return narrow_ == (narrow < wide) ? smaller : sms - smaller;
  }

  /// Adjacent heads in one block read longer runs of memory, but make the item longer. So a
  /// request takes as many as leave its items within one block's share.
  [[nodiscard]] PW_INLINE int head_shift_of(const Request& request) const {
    const KeyRange keys = keys_of(request, 0, request.query_len - 1);
    const int length = greater(keys.end - keys.begin, 1);
    const int shift = clamp(ptx::leading_zeros(length) - ptx::leading_zeros(block_keys_), 0,
                            plan_.max_head_shift);
    return shift > 0 && length > block_keys_ >> shift ? shift - 1 : shift;
  }

  /// A narrow request's items are alike, so its own thread lists them all.
  PW_INLINE void list_narrow_items(ScheduleScan& scan) {
    PW_NO_UNROLL
    for (int first = 0; first < args_.batch.requests; first += kScheduleThreads) {
      const int b = first + ptx::thread_index();
      int own = 0;
      int steps = 0;
      if (b < args_.batch.requests) {
        const Request request = memory_.requests[b];
        const int head_shift = head_shift_of(request);
        own = request.query_len > 0 ? args_.kv_heads >> head_shift : 0;
        steps = own > 0 ? count_steps(keys_of(request, 0, request.query_len - 1), head_shift) : 0;
      }
      longest_steps = greater(longest_steps, steps);
      const Prefix<int> items = scan.sum(own);
      const Prefix<i64> costs = scan.sum(own * cost_of(steps));
      const int index = count + items.before;
      if (own > 0) memory_.first_items.set(b, {{index, 0}});
      PW_NO_UNROLL
      for (int i = 0; i < own; ++i) {
        memory_.item_requests.set(index + i, b);
        memory_.line.set(index + i + 1, total_cost + costs.before + ((i + 1) * cost_of(steps)));
      }
      count += items.total;
      total_cost += costs.total;
    }
  }

  PW_INLINE void number_wide_items(ScheduleScan& scan) {
    u64 counts = 0;  // Of early items in the lower half, and of late ones in the upper.
    PW_NO_UNROLL
    for (int first = 0; first < args_.batch.requests; first += kScheduleThreads) {
      const int b = first + ptx::thread_index();
      const bool exists = b < args_.batch.requests;
      const Request request = exists ? memory_.requests[b] : Request{};
      const KeyRange keys = keys_of(request, request.query_len - 1, request.query_len - 1);
      const bool late = keys.end - keys.begin > block_keys_ / 2;
      const u32 own = tiles_of(request, plan_) * args_.kv_heads;
      const Prefix<u64> items = scan.sum(u64{own} << (late ? 32 : 0));
      const u64 before = counts + items.before;
      if (exists) {
        memory_.first_items.set(b, {{static_cast<int>(before), static_cast<int>(before >> 32)}});
      }
      counts += items.total;
    }
    early_count_ = static_cast<int>(counts);
    count = early_count_ + static_cast<int>(counts >> 32);
    ptx::sync_block();
  }

  /// Where request `b` starts among the early items or the late ones, whichever `index` is of.
  [[nodiscard]] PW_INLINE int first_item(int b, int index) const {
    const Vector<int, 2> first = memory_.first_items[b];
    return narrow_ || index < early_count_ ? first.at[0] : early_count_ + first.at[1];
  }

  [[nodiscard]] PW_INLINE WorkItem item_of_request(int b, int index) const {
    const Request request = memory_.requests[b];
    const auto local = static_cast<u32>(index - first_item(b, index));
    const u32 tiles = narrow_ ? 1 : tiles_of(request, plan_);
    const u32 heads_before = local / tiles;
    const int head_shift = narrow_ ? head_shift_of(request) : 0;
    // Later rows see more keys. They come first, so that a list ends in short items.
    const auto tile = static_cast<int>(((heads_before + 1) * tiles) - 1 - local);
    return {.request = request,
            .request_index = b,
            .first_row = tile * plan_.tile_rows.value,
            .first_head = static_cast<int>(heads_before << head_shift),
            .head_shift = head_shift,
            .share_begin = 0,
            .share_end = kWholeShare,
            .pieces = 1,
            .piece = 0,
            .first_slot = 0,
            .merged_later = 0};
  }

  [[nodiscard]] PW_INLINE KeyRange keys_of(const WorkItem& item) const {
    const int rows = lesser(plan_.tile_rows.value, rows_of(item.request) - item.first_row);
    return keys_of(item.request, args_.group.quotient(item.first_row),
                   args_.group.quotient(item.first_row + rows - 1));
  }

  [[nodiscard]] PW_INLINE int count_steps(KeyRange keys, int head_shift) const {
    const auto step_of = [&](int key) {
      return plan_.tile_keys.quotient(key) >> (plan_.step_shift - head_shift);
    };
    return keys.end > keys.begin ? step_of(keys.end - 1) + 1 - step_of(keys.begin) : 0;
  }

  PW_INLINE void measure_wide_items(ScheduleScan& scan) {
    PW_NO_UNROLL
    for (int first = 0; first < count; first += kScheduleThreads) {
      const int index = first + ptx::thread_index();
      int steps = 0;
      if (index < count) {
        const int b = last_where(0, args_.batch.requests,
                                 [&](int other) { return first_item(other, index) <= index; });
        memory_.item_requests.set(index, b);
        steps = count_steps(keys_of(item_of_request(b, index)), 0);
      }
      longest_steps = greater(longest_steps, steps);
      const Prefix<i64> costs = scan.sum(index < count ? cost_of(steps) : 0);
      if (index < count) memory_.line.set(index + 1, total_cost + costs.before + cost_of(steps));
      total_cost += costs.total;
    }
  }

  const ScheduleArgs& args_;
  const KernelPlan& plan_;
  const ScheduleMemory& memory_;
  bool narrow_;
  int block_keys_ = 0;  ///< About how many keys of one head each block gets.
  int early_count_ = 0;
};

}  // namespace pagewarp::attn
