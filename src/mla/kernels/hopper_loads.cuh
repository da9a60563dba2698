// The sequence of loads that a block's stages see. Each value warp follows it by itself.
#pragma once

#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "mla/kernels/hopper_tasks.cuh"
#include "mla/kernels/task.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

/// What a load is, in a byte. Those before the first are nothing at all.
struct LoadKind {
  enum : u32 {
    kQueries = 1,
    kKeys = 2,
    kEnd = 4,    ///< Nothing to load: the block has no more tasks.
    kFirst = 8,  ///< Of a task's steps.
    kLast = 16,
  };

  u32 bits;

  [[nodiscard]] PW_INLINE bool is(u32 any) const { return (bits & any) != 0; }
};

/// The kinds of four successive loads.
class KindQueue {
 public:
  /// Steps that neither start nor end their task.
  static PW_INLINE KindQueue steady() { return KindQueue(LoadKind::kKeys * 0x01010101U); }

  KindQueue() = default;

  /// 0 is the oldest.
  PW_INLINE LoadKind operator[](int i) const { return {(bytes_ >> (8 * i)) & 0xFFU}; }
  [[nodiscard]] PW_INLINE bool is_steady() const { return bytes_ == steady().bytes_; }
  PW_INLINE void push(LoadKind kind) { bytes_ = (bytes_ >> 8) | (kind.bits << 24); }

 private:
  explicit PW_INLINE KindQueue(u32 bytes) : bytes_(bytes) {}

  u32 bytes_ = 0;
};

/// A place in the sequence, which starts before the first load. The whole warp calls each member.
struct Load {
  int task = -1;  ///< Its number in the block.
  int first_key = 0;
  // These are the task's.
  int last_step_key = 0;
  int kv_len = 0;
  const int* pages = nullptr;

  /// How many keys from `first_key` on are before the task's `kv_len`. It may be negative.
  [[nodiscard]] PW_INLINE int keys_left() const { return kv_len - first_key; }

  /// Moves on from a load of this kind, and returns the kind of the next.
  PW_INLINE LoadKind advance(const Tasks& tasks, LoadKind kind) {
    if (kind.is(LoadKind::kQueries | LoadKind::kKeys) && !kind.is(LoadKind::kLast)) {
      first_key += kStepKeys;
      return {LoadKind::kKeys | (kind.is(LoadKind::kQueries) ? LoadKind::kFirst : 0U) |
              (first_key == last_step_key ? LoadKind::kLast : 0U)};
    }
    return kind.is(LoadKind::kEnd) ? kind : enter(tasks[++task]);
  }

 private:
  /// The shuffles let the compiler keep the fields in uniform registers.
  PW_INLINE LoadKind enter(const Task& next) {
    first_key = ptx::shuffle((next.first_step - 1) * kStepKeys, 0);
    last_step_key = ptx::shuffle((next.end_step - 1) * kStepKeys, 0);
    kv_len = ptx::shuffle(next.kv_len, 0);
    pages = reinterpret_cast<const int*>(ptx::shuffle(reinterpret_cast<u64>(next.pages), 0));
    return {last_step_key < 0 ? LoadKind::kEnd : LoadKind::kQueries};
  }
};

}  // namespace pagewarp::mla
