// From a cut to a row's outputs: marks the picked keys, lists them in order, and writes them.
#pragma once

#include "device/block_scan.cuh"
#include "device/block_sums.cuh"
#include "device/held_keys.cuh"
#include "device/key_search.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/row_stream.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "topk/kernels/problem.h"
#include "topk/kernels/types.cuh"

namespace pagewarp::topk {

PW_INLINE int row_index(const Problem& problem) {
  return ptx::block_index() >> cluster_shift_of(problem);
}

PW_INLINE void report(const Problem& problem, u32 fault) {
  if (problem.status != nullptr) ptx::atomic_or_global(problem.status, fault);
}

/// Writes the outputs of the block's row from left to right. Every thread calls each member.
class Output {
 public:
  PW_INLINE Output(const Problem& problem, const Row& row, int first_pick, RowTransform transform)
      : problem_(problem),
        row_(row),
        pick_of_place_(first_pick - row.first),
        transform_(transform) {}

  /// Appends `count` picks, of which number i is at `place_of(i)` in the row.
  template <class PlaceOf>
  PW_INLINE void append(int count, PlaceOf place_of) {
    const int threads = threads_of(problem_);
    PW_NO_UNROLL
    for (int first = ptx::thread_index(); first < count; first += kBatch * threads) {
      Batch batch;
      PW_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int number = first + (i * threads) < count ? first + (i * threads) : first;
        batch.columns[i] = written_ + number;
        batch.places[i] = place_of(number);
      }
      write(batch);
    }
    written_ += count;
  }

  /// Leaves out picks that other blocks write.
  PW_INLINE void skip(int count) { written_ += count; }

  /// Fills the rest of a row that is shorter than k.
  PW_INLINE void pad() const {
    PW_NO_UNROLL
    for (int at = written_ + ptx::thread_index(); at < problem_.k; at += threads_of(problem_)) {
      if (problem_.wide_indices) {
        store<i64>(problem_.indices, at, -1);
      } else {
        store<int>(problem_.indices, at, -1);
      }
      if (problem_.raw_indices.data != nullptr) store<int>(problem_.raw_indices, at, -1);
      if (problem_.values.data != nullptr) store_value(at, Key::bits(Key::kLowest));
    }
  }

 private:
  static constexpr int kBatch = 4;

  /// Picks whose loads are in flight together. A batch that is not full repeats its first.
  struct Batch {
    int columns[kBatch];
    int places[kBatch];

    /// Calls `visit(i, column of the output)`.
    template <class Visit>
    PW_INLINE void for_each(Visit visit) const {
      PW_UNROLL
      for (int i = 0; i < kBatch; ++i) visit(i, columns[i]);
    }
  };

  template <class T>
  PW_INLINE void store(const Matrix& matrix, int at, T value) const {
    ptx::store_global(matrix.row<T>(row_index(problem_)) + at, value);
  }

  PW_INLINE void store_value(int at, u32 bits) const {
    if constexpr (Row::kBytes == 4) {
      store(problem_.values, at, bits);
    } else {
      store(problem_.values, at, static_cast<u16>(bits));
    }
  }

  [[nodiscard]] PW_INLINE int pick(const Batch& batch, int i) const {
    return batch.places[i] + pick_of_place_;
  }

  PW_INLINE void write(const Batch& batch) const {
    if (problem_.has_table) {
      write_slots(batch);
    } else {
      write_indices(batch, [&](int i) { return i64{pick(batch, i)} + transform_.shift; });
    }
    if (problem_.raw_indices.data != nullptr) {
      batch.for_each([&](int i, int at) { store(problem_.raw_indices, at, pick(batch, i)); });
    }
    if (problem_.values.data != nullptr) {
      u32 values[kBatch];  // Keys have lost the sign of zero and the payload of NaN.
      PW_UNROLL
      for (int i = 0; i < kBatch; ++i) values[i] = row_.load(batch.places[i]);
      batch.for_each([&](int i, int at) { store_value(at, values[i]); });
    }
  }

  PW_INLINE void write_slots(const Batch& batch) const {
    int pages[kBatch];
    PW_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      pages[i] = problem_.page_of(transform_, pick(batch, i), LoadGlobal{});
    }
    bool faulty = false;
    write_indices(batch, [&](int i) {
      const i64 slot = problem_.slot_of(pick(batch, i), pages[i]);
      faulty |= slot < 0;
      return slot;
    });
    if (faulty) report(problem_, attn::kBadPageId);
  }

  template <class IndexOf>
  PW_INLINE void write_indices(const Batch& batch, IndexOf index_of) const {
    if (problem_.wide_indices) {
      batch.for_each([&](int i, int at) { store(problem_.indices, at, index_of(i)); });
    } else {
      batch.for_each(
          [&](int i, int at) { store(problem_.indices, at, static_cast<int>(index_of(i))); });
    }
  }

  const Problem& problem_;
  Row row_;
  int pick_of_place_;
  RowTransform transform_;
  int written_ = 0;
};

/// Applies a cut to a list of keys in column order, which may come in several parts.
class Picker {
 public:
  /// A thread's keys that are above the cut, and those that are in it or above.
  struct Marks {
    u32 above;
    u32 reached;
  };

  static PW_INLINE Marks marks_of(const HeldKeys& held, const KeyCut& cut) {
    Marks marks{};
    held.for_each_index([&](int i) {
      if (held.keys[i] > cut.high) marks.above |= 1U << i;
      if (held.keys[i] >= cut.low) marks.reached |= 1U << i;
    });
    return marks;
  }

  PW_INLINE Picker(const KeyCut& cut, bool higher_ties)
      : cut_(cut), ties_to_skip_(higher_ties ? cut.count - cut.take : 0) {}

  /// Passes over a part with so many keys above the cut and in it. Returns how many are picked.
  PW_INLINE int skip(int above, int ties) {
    const int picked = ties_picked_of(ties);
    cut_.take -= picked;
    ties_to_skip_ = greater(ties_to_skip_ - ties, 0);
    return above + picked;
  }

  /// Lists the picked entries of the next part, and returns how many there are. Every thread calls
  /// it. It has block-wide barriers before and after it writes `entries`.
  PW_INLINE int list(const HeldKeys& held, BlockSums& sums, SharedArray<u16> entries) {
    const auto [above, reached] = marks_of(held, cut_);
    const Share share = share_of(above, reached, sums);
    ptx::SharedAddress next = entries.address(share.before);
    held.for_each_index([&](int i) {
      if ((share.picked >> i & 1) == 0) return;
      ptx::store_shared(next, static_cast<u16>(held.first_entry() + i));
      next += sizeof(u16);
    });
    ptx::sync_block();
    return share.total;
  }

  /// The same for a part of which each thread has a run.
  PW_INLINE int list(const Run& run, BlockSums& sums, SharedArray<u16> entries) {
    const Share share = share_of(run.reaching(cut_.high + 1), run.reaching(cut_.low), sums);
    int end = share.before + ptx::count_bits(share.picked);
    for_each_bit(share.picked, [&](int i) {
      entries.set(--end, static_cast<u16>((ptx::thread_index() * kRunPlaces) + i));
    });
    ptx::sync_block();
    return share.total;
  }

 private:
  /// A thread's picks in a part.
  struct Share {
    u32 picked;
    int before;
    int total;
  };

  /// The masks are of a thread's keys that are above the cut, and that are in it or above.
  PW_INLINE Share share_of(u32 above, u32 reached, BlockSums& sums) {
    const u32 ties = reached & ~above;
    const auto [before, total] = sums.scan(ptx::count_bits(above) + (ptx::count_bits(ties) << 16));
    const u32 picked = above | picked_ties(ties, before >> 16);
    const int picked_before = (before & 0xFFFF) + ties_picked_of(before >> 16);
    return {picked, picked_before, skip(total & 0xFFFF, total >> 16)};
  }

  /// How many of the part's first `ties` ties are picked.
  [[nodiscard]] PW_INLINE int ties_picked_of(int ties) const {
    return clamp(ties - ties_to_skip_, 0, cut_.take);
  }

  /// Of a thread's ties, which come after `before` others.
  [[nodiscard]] PW_INLINE u32 picked_ties(u32 ties, int before) const {
    const int own = ptx::count_bits(ties);
    const int count = ties_picked_of(before + own) - ties_picked_of(before);
    if (count == 0 || count == own) return count == 0 ? 0 : ties;
    const u32 rest = without_lowest(ties, ties_to_skip_ - before);
    return rest & ~without_lowest(rest, count);
  }

  static PW_INLINE u32 without_lowest(u32 bits, int count) {
    PW_NO_UNROLL
    for (int i = 0; i < count; ++i) bits &= bits - 1;
    return bits;
  }

  KeyCut cut_;
  int ties_to_skip_;
};

}  // namespace pagewarp::topk
