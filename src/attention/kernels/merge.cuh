// What merging the partial results of split rows is made of.
//
// Each piece stores its rows in its slot. They are merged in the order of the pieces, so the bits
// do not depend on timing. The last piece to arrive does it, of all or of a `SlotGroup`, so nobody
// waits; or the narrow kernel does (narrow_merges_wide.cuh).
#pragma once

#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/softmax.cuh"
#include "device/types.h"

namespace pagewarp::attn {

/// What a row's running sums, and those of `kMost` more parts, are multiplied by to be added up.
template <int kMost>
struct MergeFactors {
  float kept;
  float of_part[kMost];

  /// Takes the first `count` parts into `total`. It has no branch, so their arithmetic overlaps.
  PW_INLINE MergeFactors(RowTotal& total, const RowTotal (&parts)[kMost], int count) {
    float top = total.reference;
    PW_UNROLL
    for (int i = 0; i < kMost; ++i) {
      of_part[i] = i < count ? parts[i].reference : minus_infinity();
      top = ptx::max(top, of_part[i]);
    }
    const float base = top == minus_infinity() ? 0.0F : top;
    kept = ptx::exp2(total.reference - base);
    total = {top, total.sum * kept};
    PW_UNROLL
    for (int i = 0; i < kMost; ++i) {
      of_part[i] = ptx::exp2(of_part[i] - base);
      total.sum = ptx::fma(parts[i].sum, of_part[i], total.sum);
    }
  }

  /// `part(i)` is part i's sum.
  template <class Part>
  [[nodiscard]] PW_INLINE float add(float sum, Part part) const {
    sum *= kept;
    PW_UNROLL
    for (int i = 0; i < kMost; ++i) sum = ptx::fma(part(i), of_part[i], sum);
    return sum;
  }
};

PW_INLINE float* slot_of(const RunArgs& args, int slot) {
  return args.lists.partials + (i64{slot} * args.lists.slot_floats);
}

/// Counts one of `count` arrivals at a slot's counter, after the stores and a barrier. True if it
/// was the last.
PW_INLINE bool arrives_last(const RunArgs& args, int slot, int counter, int count) {
  u32* address = args.lists.counters + (slot * kCountersPerSlot) + counter;
  const auto last = static_cast<u32>(count - 1);
  return ptx::count_arrival(address, last) == last;
}

/// The same for a task's piece, if all pieces are merged at once, and by this kernel.
PW_INLINE bool arrives_last(const RunArgs& args, const Task& task, int counter) {
  return task.merged_later == 0 && arrives_last(args, task.first_slot, counter, task.pieces);
}

}  // namespace pagewarp::attn
