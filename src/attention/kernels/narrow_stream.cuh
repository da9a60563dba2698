// One warp's tiles of a narrow task, on their way through its own ring in shared memory.
#pragma once

#include "attention/kernels/gather.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp::attn {

class KeyStream {
 public:
  static constexpr int kStages = kConfig.kv_stages;
  static constexpr int kStageBytes = Keys::StoredTile::kBytes + Values::StoredTile::kBytes;
  static constexpr int kRingBytes = kStages * kStageBytes;
  /// An FP8 cache is widened into one more pair of tiles.
  static constexpr bool kStaged = Keys::kStaged;
  static constexpr int kBytes = kRingBytes + (kStaged ? KeyTile::kBytes + ValueTile::kBytes : 0);

  PW_INLINE KeyStream(const RunArgs& args, const Task& task, ptx::SharedAddress memory, int head,
                      int key_offset)
      : args_(args), task_(task), memory_(memory), head_(head), key_offset_(key_offset) {}

  /// Fills the ring. `meanwhile` runs while the page ids are on their way, and may use its memory.
  template <class Work>
  PW_INLINE void start(Work meanwhile) {
    Located first[kStages];
    PW_UNROLL
    for (int i = 0; i < kStages; ++i) first[i] = locate(i == 0 ? 0 : first[i - 1].step + 1);
    next_ = locate(first[kStages - 1].step + 1);
    meanwhile();
    PW_UNROLL
    for (int i = 0; i < kStages; ++i)
      start_copies(queue_[i], first[i], memory_ + (i * kStageBytes));
  }

  /// Calls `work(keys, values, first_key)` for each tile.
  template <class Work>
  PW_INLINE void for_each_tile(Work work) {
    PW_NO_UNROLL
    while (queue_[0].step < task_.steps.count) {
      const int first_key = task_.first_key(queue_[0].step) + key_offset_;
      const ptx::SharedAddress stage = memory_ + stage_offset_;
      const KeyTile keys{kStaged ? memory_ + kRingBytes : stage};
      const ValueTile values{keys.base + KeyTile::kBytes};
      ptx::wait_copies<kStages - 1>();
      ptx::sync_warp();
      queue_[0].keys.finish(args_.problem, {stage}, keys, 0, first_key);
      queue_[0].values.finish(args_.problem, {stage + Keys::StoredTile::kBytes}, values, 0,
                              first_key);
      if constexpr (kStaged) refill(stage);
      work(keys, values, first_key);
      if constexpr (!kStaged) refill(stage);
    }
  }

 private:
  struct Located {
    int step;
    KeyPlace place;
  };

  struct Stage {
    int step;
    RowsInFlight<Keys, kTileKeys> keys;
    RowsInFlight<Values, kTileKeys> values;
  };

  [[nodiscard]] PW_INLINE Located locate(int from_step) const {
    const int step = task_.next_step(args_.problem, from_step, key_offset_);
    const int key = step < task_.steps.count ? task_.first_key(step) + key_offset_ : kMaxKvLen;
    return {step, find_keys<kTileKeys>(args_, task_, key)};
  }

  /// Each byte is read once, so it is the first to leave L2.
  PW_INLINE void start_copies(Stage& stage, Located tile, ptx::SharedAddress memory) const {
    stage.step = tile.step;
    if (tile.step < task_.steps.count) {
      const u64 policy = ptx::streaming_policy();
      stage.keys.start(args_, tile.place, head_, {memory}, 0, policy);
      stage.values.start(args_, tile.place, head_, {memory + Keys::StoredTile::kBytes}, 0, policy);
    }
    ptx::commit_copies();  // Also when empty, so that the wait can count groups.
  }

  /// Gives the oldest stage to a later tile.
  PW_INLINE void refill(ptx::SharedAddress memory) {
    ptx::sync_warp();
    PW_UNROLL
    for (int i = 1; i < kStages; ++i) queue_[i - 1] = queue_[i];
    // Loads return in order, so page ids asked for after these copies would have to wait for them.
    const Located tile = next_;
    next_ = locate(tile.step + 1);
    start_copies(queue_[kStages - 1], tile, memory);
    stage_offset_ = stage_offset_ + kStageBytes == kRingBytes ? 0 : stage_offset_ + kStageBytes;
  }

  const RunArgs& args_;
  const Task& task_;
  ptx::SharedAddress memory_;
  int head_;
  int key_offset_;
  int stage_offset_ = 0;
  Stage queue_[kStages];  ///< The oldest first.
  Located next_;
};

}  // namespace pagewarp::attn
