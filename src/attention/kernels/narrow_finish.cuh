// How a block ends a narrow task.
//
// If its rows are spread over several warps or blocks, there are few rows and maybe many parts, so
// all threads share the merging, span by span. Nothing hides its latency: every instruction counts.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/fragment.cuh"
#include "attention/kernels/merge.cuh"
#include "attention/kernels/narrow_products.cuh"
#include "attention/kernels/narrow_spans.cuh"
#include "attention/kernels/output.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// In place of a slot.
constexpr int kOutput = -1;

/// For a warp that has seen all the keys of its head.
PW_INLINE void finish_alone(const RunArgs& args, const Task& task, int head,
                            const Fragment& fragment) {
  const RowTotal totals[2] = {fragment.total(0), fragment.total(1)};
  if constexpr (kWidensInRegisters) {
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (fragment.row(half) >= task.rows) break;
      const RowResult result(args, task, task.place_of(args.problem, head, fragment.row(half)),
                             totals[half]);
      for_each_four(fragment, half, [&](int column, Vector<float, 4> sums) {
        write_columns(result, column, sums);
      });
    }
  } else {
    write_fragment(args, task, head, fragment, totals);
  }
}

PW_INLINE void store_warp_part(const Task& task, int warp, const Fragment& fragment) {
  PW_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (8 * half >= task.rows) break;
    const RowTotal total = fragment.total(half);
    if (fragment.row(half) >= task.rows) continue;
    const ptx::SharedAddress row =
        memory_of_warp(warp) + (fragment.row(half) * kPartialRowFloats * 4);
    if constexpr (kWidensInRegisters) {
      for_each_four(fragment, half, [&](int column, Vector<float, 4> sums) {
        ptx::store_shared(row + (4 * column), sums);
      });
    } else {
      PW_UNROLL
      for (int i = 2 * half; i < kValueDim / 2; i += 4) {
        ptx::store_shared(row + (4 * (column_of(i) + (2 * lane_in_quad()))),
                          Vector<float, 2>{{fragment.sums[i], fragment.sums[i + 1]}});
      }
    }
    if (lane_in_quad() == 0)
      ptx::store_shared(row + (4 * kValueDim), Vector<float, 2>{{total.reference, total.sum}});
  }
}

/// Adjacent slots that are merged together.
struct SlotGroup {
  int first;
  int count;
  int counter_slot;
  int target;  ///< A slot, or kOutput.

  /// Many pieces would take one block too long to read, so groups of them are merged first. An item
  /// has nearly two slots for each piece, and the groups' results go after the pieces' own.
  static PW_INLINE SlotGroup of_piece(const Task& task) {
    if (task.pieces <= kMostInOneLevel)
      return {task.first_slot, task.pieces, task.first_slot, kOutput};
    const int group = task.piece >> shift(task);
    const int first = group << shift(task);
    return {task.first_slot + first, lesser(1 << shift(task), task.pieces - first),
            task.first_slot + first, task.first_slot + task.pieces + group};
  }

  static PW_INLINE SlotGroup of_groups(const Task& task) {
    return {task.first_slot + task.pieces, ((task.pieces - 1) >> shift(task)) + 1,
            task.first_slot + 1, kOutput};
  }

 private:
  static PW_INLINE int shift(const Task& task) { return task.pieces <= 96 ? 3 : 4; }
};

/// The whole block calls each member.
class JointFinish {
 public:
  /// Made while the task's first keys are on their way, it does what it can by then.
  PW_INLINE JointFinish(const RunArgs& args, const Task& task) : args_(args), task_(task) {
    const SpanPlace place = SpanPlace::of(args.problem, task, ptx::thread_index());
    int words[] = {place.column, place.in_slot, static_cast<int>(place.part), place.row.token,
                   place.row.head};
    ptx::pin_registers(words);
    first_ = {place.index,
              words[0],
              words[1],
              static_cast<u32>(words[2]),
              {words[3], words[4], place.row.kv_head}};
    if (task.pieces == 1 || ptx::thread_index() != 0) return;
    // These addresses are then translated by the time that they are needed.
    ptx::prefetch_line(args.lists.counters + (task.first_slot * kCountersPerSlot));
    ptx::prefetch_line(slot_of(args, task.first_slot + task.piece));
    ptx::prefetch_line(args.problem.out.row(task.request.query_start, 0));
  }

  PW_INLINE void run(int warp, const Fragment& fragment) {
    store_warp_part(task_, warp, fragment);
    ptx::sync_block();
    if (warp * 32 < count_spans(task_)) {
      const bool split = task_.pieces > 1;
      deliver_each(split ? task_.first_slot + task_.piece : kOutput, [&](const SpanPlace& place) {
        return Span::of_warps(place, kMathWarps >> task_.head_shift);
      });
      if (split) merge_if_last(warp);
    }
    ptx::sync_block();  // The next task's copies overwrite the warps' parts.
  }

 private:
  PW_INLINE void deliver(int target, const SpanPlace& place, const Span& span) const {
    if (target == kOutput) {
      write_columns(RowResult(args_, task_, place.row, span.row_total()), place.column, span.sums);
    } else {
      span.store(args_, place, target);
    }
  }

  /// Delivers `merge(place)` for each of this thread's spans.
  template <class Merge>
  PW_INLINE void deliver_each(int target, Merge merge) const {
    if (first_.index >= count_spans(task_)) return;
    PW_NO_UNROLL
    for (SpanPlace place = first_;;
         place = SpanPlace::of(args_.problem, task_, place.index + kThreads)) {
      deliver(target, place, merge(place));
      if (place.index + kThreads >= count_spans(task_)) return;
    }
  }

  /// Every load and factor costs time, whether or not there is a piece for it.
  [[nodiscard]] PW_INLINE Span merge_group(const SlotGroup& group, const SpanPlace& place) const {
    constexpr int kMost = 16;
    static_assert(kMostInOneLevel <= 2 * kMost && kMaxBlocks <= 2 * kMost * 16);
    if (group.count <= 4) return Span::of_slots<4>(args_, place, group.first, group.count);
    if (group.count <= 8) return Span::of_slots<8>(args_, place, group.first, group.count);
    Span merged{};
    PW_NO_UNROLL
    for (int done = 0; done < group.count; done += kMost) {
      const Span more = Span::of_slots<kMost>(args_, place, group.first + done, group.count - done);
      merged = done == 0 ? more : Span::of({merged, more}, 2);
    }
    return merged;
  }

  /// Two pieces of many rows, as pouring leaves them. Several spans are in flight together.
  PW_INLINE void merge_pair() const {
    constexpr int kSpans = 4;
    const int last = count_spans(task_) - 1;
    PW_NO_UNROLL
    for (int first = first_.index; first <= last; first += kSpans * kThreads) {
      SpanPlace places[kSpans];
      Span parts[kSpans][2];
      PW_UNROLL
      for (int i = 0; i < kSpans; ++i) {
        const int index = first + (i * kThreads);
        places[i] = SpanPlace::of(args_.problem, task_, index <= last ? index : first);
        Span::load(args_, places[i], task_.first_slot, 2, parts[i]);
      }
      PW_UNROLL
      for (int i = 0; i < kSpans; ++i) {
        if (first + (i * kThreads) <= last) deliver(kOutput, places[i], Span::of(parts[i], 2));
      }
    }
  }

  /// A warp has the same spans in every piece, so it counts its arrival apart from the others.
  PW_INLINE void merge_if_last(int warp) const {
    static_assert(kMathWarps <= kCountersPerSlot);
    PW_NO_UNROLL
    for (SlotGroup group = SlotGroup::of_piece(task_);; group = SlotGroup::of_groups(task_)) {
      ptx::sync_warp();
      if (!ptx::any_lane(lane_index() == 0 &&
                         arrives_last(args_, group.counter_slot, warp, group.count)))
        return;
      ptx::sync_warp();
      if (task_.pieces == 2 && count_spans(task_) > kThreads) return merge_pair();
      deliver_each(group.target, [&](const SpanPlace& place) { return merge_group(group, place); });
      if (group.target == kOutput) return;
    }
  }

  const RunArgs& args_;
  const Task& task_;
  SpanPlace first_{};  ///< This thread's first span, if there are that many.
};

}  // namespace pagewarp::attn
