// The first half of the schedule: from index tensors to a list of groups and their costs.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/kept_requests.cuh"
#include "device/block_scan.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/schedule_args.h"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

using ScheduleScan = BlockScan<kScheduleThreads>;

/// The last index in [low, high] that `holds`, which is true of `low` and of a prefix of the rest.
template <class Predicate>
PW_INLINE int last_where(int low, int high, Predicate holds) {
  while (low < high) {
    const int middle = (low + high + 1) >> 1;
    if (holds(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

/// Every thread of the block makes one, and they all hold the same values.
class GroupList {
 public:
  static constexpr int kSharedStarts = 2048;
  static constexpr int kSharedBytes =
      (kSharedStarts * sizeof(i64)) + (kScheduleThreads * (sizeof(attn::Request) + sizeof(int)));

  int count = 0;
  i64 cost = 0;
  i64 distinct_steps = 0;  ///< Those of a request count once, however many groups it has.

  PW_INLINE GroupList(const ScheduleArgs& args, ScheduleScan& scan, ptx::SharedAddress scratch)
      : args_(args), scan_(scan), starts_{scratch} {
    for (int first = 0; first < args.batch.requests; first += kScheduleThreads) {
      const int index = first + ptx::thread_index();
      add_groups(attn::read_kept_request(args_.batch, index, scan_, claimed_tokens_, faults_));
    }
    if (ptx::thread_index() == 0) set_start(count, cost);
    ptx::sync_block();
    if (faults_ != 0) ptx::atomic_or_global(&args.lists.header->status.faults, faults_);
  }

  /// The cost of the groups before this one, which may be `count`.
  [[nodiscard]] PW_INLINE i64 start(int group) const {
    return group < kSharedStarts ? starts_[group] : ptx::load_global(args_.lists.starts + group);
  }

  [[nodiscard]] PW_INLINE i64 steps_before(int group) const {
    return (start(group) - (i64{group} * kPieceCost)) / kStepCost;
  }

  /// The steps of this group and all later ones.
  [[nodiscard]] PW_INLINE i64 steps_from(int group) const {
    return steps_before(count) - steps_before(group);
  }

 private:
  /// Each thread brings a request. One may have thousands of groups, so all threads share them.
  PW_INLINE void add_groups(const attn::Request& own) {
    const int rows = own.query_len * args_.heads.value;
    const Prefix<int> groups =
        scan_.sum(args_.group_rows.quotient(rows + args_.group_rows.value - 1));
    distinct_steps += scan_.sum(i64{rows > 0 ? ceil_div(own.kv_len, kStepKeys) : 0}).total;
    requests_.set(ptx::thread_index(), own);
    first_groups_.set(ptx::thread_index(), groups.before);
    ptx::sync_block();

    for (int first = 0; first < groups.total; first += kScheduleThreads) {
      const int index = first + ptx::thread_index();
      const bool exists = index < groups.total;
      const Prefix<i64> costs = scan_.sum(exists ? list_group(index) : i64{0});
      if (exists) set_start(count + index, cost + costs.before);
      cost += costs.total;
    }
    count += groups.total;
  }

  /// Writes group number `index` of the requests in shared memory, and returns its cost.
  PW_INLINE i64 list_group(int index) const {
    const int owner =
        last_where(0, kScheduleThreads - 1, [&](int i) { return first_groups_[i] <= index; });
    const attn::Request request = requests_[owner];
    const int first_row = (index - first_groups_[owner]) * args_.group_rows.value;
    ptx::store_global(args_.lists.groups + count + index, Group{request, first_row, 0});

    const int last_token = args_.heads.quotient(first_row + args_.group_rows.value - 1);
    const int hidden = args_.causal ? greater(request.query_len - 1 - last_token, 0) : 0;
    const int steps = ceil_div(greater(request.kv_len - hidden, 1), kStepKeys);
    return (i64{steps} * kStepCost) + kPieceCost;
  }

  PW_INLINE void set_start(int group, i64 start) const {
    if (group < kSharedStarts) {
      starts_.set(group, start);
    } else {
      ptx::store_global(args_.lists.starts + group, start);
    }
  }

  const ScheduleArgs& args_;
  ScheduleScan& scan_;
  u32 faults_ = 0;
  int claimed_tokens_ = 0;

  SharedArray<i64> starts_;
  SharedArray<attn::Request> requests_{starts_.address(kSharedStarts)};
  SharedArray<int> first_groups_{requests_.address(kScheduleThreads)};
};

}  // namespace pagewarp::mla
