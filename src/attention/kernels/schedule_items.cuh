// The first part of the schedule: from index tensors to a numbered list of one kernel's items.
//
// Items are numbered by request, then KV head, then tile, so neighbours read the same keys. Wide
// requests whose items are too long to be dealt whole are late: they come after all the others.
// Laid end to end, the items' costs make the line.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/schedule_memory.cuh"
#include "attention/kernels/schedule_requests.cuh"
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

  PW_INLINE ItemList(const ScheduleArgs& args, bool narrow, OwnRequests& requests,
                     const ScheduleMemory& memory, ScheduleScan& scan)
      : args_(args), plan_(narrow ? args.narrow : args.wide), memory_(memory), narrow_(narrow) {
    if (ptx::thread_index() == 0) {
      memory.line.set(0, 0);
      memory.longest_steps.set(0, 0);
    }
    find_share(requests, scan);
    if (narrow) {
      list_narrow_items(requests, scan);
    } else {
      number_wide_items(requests, scan);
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

  /// The item at this cost along the line, which is not before item `first`.
  [[nodiscard]] PW_INLINE int item_at(i64 point, int first) const {
    return memory_.line.last_entry(first, count, [&](i64 start) { return start <= point; });
  }

  [[nodiscard]] PW_INLINE int steps_of(int index) const { return memory_.items[index].steps; }

  /// The whole item, not split.
  [[nodiscard]] PW_INLINE WorkItem item(int index) const {
    return item_of_request(memory_.items[index].request, index);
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

  /// Finds this kernel's share of the SMs.
  PW_INLINE void find_share(OwnRequests& requests, ScheduleScan& scan) {
    float own_keys = 0;
    float other_keys = 0;
    requests.for_each([&](int, const Request& request) {
      const bool narrow = is_narrow(request);
      const float keys = estimate_keys(request, narrow);
      own_keys += narrow == narrow_ ? keys : 0.0F;
      other_keys += narrow == narrow_ ? 0.0F : keys;
    });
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

  /// The items of a request in the narrow kernel, which are alike.
  struct NarrowItems {
    int count;
    int steps;
  };

  [[nodiscard]] PW_INLINE NarrowItems narrow_items_of(const Request& request) const {
    if (request.query_len == 0 || !is_narrow(request)) return {};
    const int head_shift = head_shift_of(request);
    return {args_.kv_heads >> head_shift,
            count_steps(keys_of(request, 0, request.query_len - 1), head_shift)};
  }

  PW_INLINE void list_narrow_items(OwnRequests& requests, ScheduleScan& scan) {
    NarrowItems items{};
    int own_count = 0;
    i64 own_cost = 0;
    requests.for_each([&](int, const Request& request) {
      items = narrow_items_of(request);
      own_count += items.count;
      own_cost += items.count * cost_of(items.steps);
      longest_steps = greater(longest_steps, items.steps);
    });
    const Prefix<int> counts = scan.sum(own_count);
    const Prefix<i64> costs = scan.sum(own_cost);
    count = counts.total;
    total_cost = costs.total;

    int index = counts.before;
    i64 end = costs.before;
    requests.for_each([&](int b, const Request& request) {
      if (requests.are_several()) items = narrow_items_of(request);
      memory_.first_items.set(b, {{index, 0}});
      PW_NO_UNROLL
      for (int i = 0; i < items.count; ++i) {
        end += cost_of(items.steps);
        memory_.items.set(index, {b, items.steps});
        memory_.line.set(++index, end);
      }
    });
  }

  /// The number of a request's wide items: in the lower half if it is early, or else in the upper.
  [[nodiscard]] PW_INLINE u64 wide_items_of(const Request& request) const {
    if (is_narrow(request)) return 0;
    const KeyRange keys = keys_of(request, request.query_len - 1, request.query_len - 1);
    const bool late = keys.end - keys.begin > block_keys_ / 2;
    return static_cast<u64>(tiles_of(request, plan_) * args_.kv_heads) << (late ? 32 : 0);
  }

  PW_INLINE void number_wide_items(OwnRequests& requests, ScheduleScan& scan) {
    u64 own = 0;
    requests.for_each([&](int, const Request& request) { own += wide_items_of(request); });
    const Prefix<u64> counts = scan.sum(own);
    u64 before = counts.before;
    requests.for_each([&](int b, const Request& request) {
      memory_.first_items.set(b, {{static_cast<int>(before), static_cast<int>(before >> 32)}});
      before += wide_items_of(request);
    });
    early_count_ = static_cast<int>(counts.total);
    count = early_count_ + static_cast<int>(counts.total >> 32);
    ptx::sync_block();
  }

  /// Where a request starts among the early items or the late ones, whichever `index` is of.
  [[nodiscard]] PW_INLINE int first_item(Vector<int, 2> firsts, int index) const {
    return narrow_ || index < early_count_ ? firsts.at[0] : early_count_ + firsts.at[1];
  }

  [[nodiscard]] PW_INLINE WorkItem item_of_request(int b, int index) const {
    const Request request = memory_.requests[b];
    const auto local = static_cast<u32>(index - first_item(memory_.first_items[b], index));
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

  [[nodiscard]] PW_INLINE KeyRange keys_of_tile(const Request& request, int first_row) const {
    const int rows = lesser(plan_.tile_rows.value, rows_of(request) - first_row);
    return keys_of(request, args_.group.quotient(first_row),
                   args_.group.quotient(first_row + rows - 1));
  }

  [[nodiscard]] PW_INLINE int count_steps(KeyRange keys, int head_shift) const {
    const auto step_of = [&](int key) {
      return plan_.tile_keys.quotient(key) >> (plan_.step_shift - head_shift);
    };
    return keys.end > keys.begin ? step_of(keys.end - 1) + 1 - step_of(keys.begin) : 0;
  }

  /// A thread takes adjacent items, so it searches once for each request and not for each item.
  PW_INLINE void measure_wide_items(ScheduleScan& scan) {
    // An odd number keeps the threads of a warp on different banks.
    const ThreadRange own(count, ceil_div(count, kScheduleThreads) | 1);
    i64 own_cost = 0;
    PW_NO_UNROLL
    for (int index = own.begin; index < own.end;) {
      const int b = memory_.first_items.last_entry(
          0, args_.batch.requests,
          [&](Vector<int, 2> firsts) { return first_item(firsts, index) <= index; });
      const WorkItem item = item_of_request(b, index);
      const int tiles = tiles_of(item.request, plan_);
      const int end =
          lesser(first_item(memory_.first_items[b], index) + (tiles * args_.kv_heads), own.end);
      PW_NO_UNROLL
      for (int row = item.first_row; index < end; ++index) {
        const int steps = count_steps(keys_of_tile(item.request, row), 0);
        memory_.items.set(index, {b, steps});
        own_cost += cost_of(steps);
        longest_steps = greater(longest_steps, steps);
        row = (row > 0 ? row : tiles * plan_.tile_rows.value) - plan_.tile_rows.value;
      }
    }
    const Prefix<i64> costs = scan.sum(own_cost);
    total_cost = costs.total;
    i64 end = costs.before;
    PW_NO_UNROLL
    for (int index = own.begin; index < own.end; ++index) {
      end += cost_of(steps_of(index));
      memory_.line.set(index + 1, end);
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
