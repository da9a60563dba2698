// Ranking a few rounds of keys at once, one to a thread, by counting the lesser ones.
#pragma once

#include "attention/kernels/work.h"
#include "device/block_scan.cuh"
#include "device/types.h"

namespace pagewarp::attn {

/// A thread's place when the threads are laid out in rounds, with a seat in each for every block.
///
/// Seats a multiple of kClasses apart are a class. Each class is a fair sample of its round, so
/// interleaving their orders gives nearly the round's order, for a fraction of the work.
class Seat {
 public:
  static constexpr int kLargestValue = 0x7FFFFFFF / kMaxBlocks;

  /// The seat at `place`, in a layout of up to `most_rounds`.
  PW_INLINE Seat(int place, int blocks, int most_rounds) : width_(round_up(blocks, kGroup)) {
    PW_UNROLL
    for (int i = 1; i < most_rounds; ++i) {
      rounds += (i + 1) * width_ <= kScheduleThreads ? 1 : 0;
      round += i * width_ <= place ? 1 : 0;
    }
    number = place - (round * width_);
    exists = place < rounds * width_;
    taken = exists && number < blocks;
    const int within = place & (kGroup - 1);
    slot_ = place - within + (within % kClasses * 4) + (within / kClasses);
  }

  int rounds = 1;  ///< For which there are threads.
  int round = 0;
  int number;
  bool exists;
  bool taken;  ///< Whether it stands for a block, and is not padding.

  /// Stores and returns a key that orders by `value`, from 0 to kLargestValue, and then by seat.
  /// Padding comes last.
  [[nodiscard]] PW_INLINE int store_key(SharedArray<int> keys, int value) const {
    const int key = ((taken ? value : kLargestValue) * kMaxBlocks) + number;
    keys.set(slot_, key);
    return key;
  }

  /// The place of this seat's key in its round. Exact or not, each has a place of its own.
  [[nodiscard]] PW_INLINE int rank(SharedArray<int> keys, int key, bool exact) const {
    const int own_class = number & (kClasses - 1);
    return exact ? count_less<kClasses>(keys, 0, key)
                 : (count_less<1>(keys, own_class, key) * kClasses) + own_class;
  }

 private:
  static constexpr int kClasses = 4;
  static constexpr int kGroup = 4 * kClasses;  ///< Of seats, whose keys lie four to a class.

  /// Among the keys of `kCount` classes.
  template <int kCount>
  [[nodiscard]] PW_INLINE int count_less(SharedArray<int> keys, int first_class, int key) const {
    const SharedArray<Vector<int, 4>> fours{keys.address((round * width_) + (4 * first_class))};
    u32 less[4] = {};
    for (int first = 0; first < width_ / 4; first += kClasses) {
      PW_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const Vector<int, 4> four = fours[first + i];
        PW_UNROLL
        for (int j = 0; j < 4; ++j) less[j] += static_cast<u32>(four.at[j] - key) >> 31;
      }
    }
    return static_cast<int>(less[0] + less[1] + less[2] + less[3]);
  }

  int width_;
  int slot_;  ///< Of its key.
};

}  // namespace pagewarp::attn
