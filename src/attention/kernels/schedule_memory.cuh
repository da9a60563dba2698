// What a block of the schedule keeps in shared memory, and how it searches there.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/work.h"
#include "device/block_scan.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp::attn {

using ScheduleScan = BlockScan<kScheduleThreads>;

/// The last index in [first, end) of which `holds` is true, or else `first`. It must be true of all
/// before some index, and of none from there on.
template <class Holds>
PW_INLINE int last_where(int first, int end, Holds holds) {
  PW_NO_UNROLL
  for (int span = end - first; span > 1; span -= span >> 1) {
    if (holds(first + (span >> 1))) first += span >> 1;
  }
  return first;
}

/// An array of the workspace whose first `kNear` entries lie in shared memory instead. The schedule
/// is a chain of dependent reads, and each is ten times quicker there.
template <class T, int kNear>
struct Scratch {
  SharedArray<T> near;
  T* far;

  PW_INLINE T operator[](int i) const { return i < kNear ? near[i] : ptx::load_global(far + i); }

  PW_INLINE void set(int i, T value) const {
    if (i < kNear) {
      near.set(i, value);
    } else {
      ptx::store_global(far + i, value);
    }
  }

  /// As `last_where`, with a test of entries.
  template <class Holds>
  [[nodiscard]] PW_INLINE int last_entry(int first, int end, Holds holds) const {
    if (end <= kNear) return last_where(first, end, [&](int i) { return holds(near[i]); });
    return last_where(first, end, [&](int i) { return holds((*this)[i]); });
  }
};

/// This thread's part of `count` things, if each takes `each` adjacent ones.
struct ThreadRange {
  int begin;
  int end;

  PW_INLINE ThreadRange(int count, int each)
      : begin(ptx::thread_index() * each), end(lesser(begin + each, count)) {}
};

/// Several blocks work out the same plan, and each writes a part of its list.
struct ListPart {
  int index;
  int count;  ///< A power of two.

  [[nodiscard]] PW_INLINE bool has(int number) const { return (number & (count - 1)) == index; }
};

/// An item that is being dealt. A gap in a round is item -1, and costs nothing.
struct alignas(8) Offer {
  int item = -1;
  int cost = 0;
};

/// A place among the items' steps.
struct alignas(8) Cut {
  int item;
  int step;
};

/// A cut that divides an item.
struct Split {
  int item;
  u32 share;
  int first_slot;  ///< Of the item's, if it has segments.
};

class ScheduleMemory {
  static constexpr int kNearRequests = 1024;
  static constexpr int kNearItems = 2560;

  ptx::SharedAddress next_ = ptx::shared_base() + ScheduleScan::kSharedBytes;

  template <class T>
  PW_INLINE SharedArray<T> take(int count) {
    const SharedArray<T> array{next_};
    next_ = array.address(count);
    return array;
  }

 public:
  explicit PW_INLINE ScheduleMemory(const KernelPlan& plan)
      : requests{take<Request>(kNearRequests), plan.requests},
        first_items{take<Vector<int, 2>>(kNearRequests), plan.first_items},
        items{take<ListedItem>(kNearItems), plan.listed_items},
        line{take<i64>(kNearItems), plan.line} {}

  // One for each thread.
  SharedArray<Split> splits = take<Split>(kScheduleThreads);
  SharedArray<Cut> cuts = take<Cut>(kScheduleThreads);
  SharedArray<int> run_begins = take<int>(kScheduleThreads);
  SharedArray<int> first_blocks = take<int>(kScheduleThreads);
  SharedArray<int> item_keys = take<int>(kScheduleThreads);
  SharedArray<int> load_keys = take<int>(kScheduleThreads);
  SharedArray<Offer> offers = take<Offer>(kScheduleThreads);

  SharedArray<int> longest_steps = take<int>(1);
  SharedArray<int> fitting_rounds = take<int>(3);  ///< One, and padding.

  // As KernelPlan describes them.
  Scratch<Request, kNearRequests> requests;
  Scratch<Vector<int, 2>, kNearRequests> first_items;
  Scratch<ListedItem, kNearItems> items;
  Scratch<i64, kNearItems> line;
};

}  // namespace pagewarp::attn
