// One warp's tiles of a narrow task, on their way through its own ring in shared memory.
#pragma once

#include "attention/kernels/gather.cuh"
#include "attention/kernels/narrow_products.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp::attn {

/// A warp has its ring, and then its queries unless they are in registers.
constexpr int kWarpBytes = kConfig.shared_bytes() / kMathWarps;

PW_INLINE ptx::SharedAddress memory_of_warp(int warp) {
  return ptx::shared_base() + (warp * kWarpBytes);
}

class KeyStream {
 public:
  static constexpr int kBytes = kWarpBytes - (kConfig.query_in_registers ? 0 : QueryTile::kBytes);
  static constexpr int kStages = kConfig.kv_stages;
  static constexpr int kStageBytes = Keys::StoredTile::kBytes + Values::StoredTile::kBytes;
  static constexpr int kRingBytes = kStages * kStageBytes;
  /// Whether an FP8 cache is widened into one more pair of tiles.
  static constexpr bool kStaged = Keys::kStaged && !kWidensInRegisters;

  PW_INLINE KeyStream(const RunArgs& args, const Task& task, ptx::SharedAddress memory, int head,
                      int key_offset)
      : args_(args),
        task_(task),
        memory_(memory),
        head_(head),
        key_offset_(key_offset),
        first_key_(task.first_key(0) + key_offset) {}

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

  /// Calls `work(keys, values, first_key)` with the addresses of each pair of tiles.
  template <class Work>
  PW_INLINE void for_each_tile(Work work) {
    PW_NO_UNROLL
    while (queue_[0].step < task_.steps.count) {
      const int first_key = first_key_ - (queue_[0].step * task_.step_keys());
      const ptx::SharedAddress stage = memory_ + stage_offset_;
      const ptx::SharedAddress stored_values = stage + Keys::StoredTile::kBytes;
      const ptx::SharedAddress keys = kStaged ? memory_ + kRingBytes : stage;
      const ptx::SharedAddress values = kStaged ? keys + KeyTile::kBytes : stored_values;
      ptx::wait_copies<kStages - 1>();
      ptx::sync_warp();
      if constexpr (!kWidensInRegisters) {
        queue_[0].keys.finish(args_.problem, {stage}, {keys}, 0, first_key);
        queue_[0].values.finish(args_.problem, {stored_values}, {values}, 0, first_key);
      }
      if constexpr (kStaged) refill(stage);
      work(keys, values, first_key);
      if constexpr (!kStaged) refill(stage);
    }
    ptx::wait_copies<0>();  // Of the queries, if there was no tile.
    ptx::sync_warp();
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

  /// `find_keys` without branches, as a task's first copies wait for it.
  [[nodiscard]] PW_INLINE Located locate(int from_step) const {
    const int step = task_.next_step(args_.problem, from_step, key_offset_);
    const int key =
        greater(first_key_ + lesser(lane_index(), kTileKeys - 1) - (step * task_.step_keys()), 0);
    const int end = step < task_.steps.count ? task_.live.end : 0;
    const int dead = ((key - task_.live.begin) | (end - 1 - key)) >> 31;  // All ones, or 0.
    const int index = args_.page_size.quotient(key);
    const bool listed = dead == 0 && task_.request.pages != nullptr;
    return {step,
            {listed ? ptx::load_global(task_.request.pages + static_cast<u32>(index)) : 0,
             static_cast<int>(static_cast<u32>(task_.request.kv_start) + key -
                              (index * args_.page_size.value)) |
                 dead}};
  }

  /// Bit i of `readable` is for row i. Each byte is read once, so it is the first to leave L2.
  template <class AnySide>
  PW_INLINE void start_rows(RowsInFlight<AnySide, kTileKeys>& in_flight, KeyPlace place,
                            u32 readable, ptx::SharedAddress memory) const {
    using Stored = typename AnySide::StoredTile;
    constexpr int kRowBytes = AnySide::kDim * element_bytes(AnySide::kStored);
    const u64 policy = ptx::streaming_policy();
    if constexpr (AnySide::kScaled || kRowBytes % 16 != 0) {
      in_flight.start(args_, place, head_, {memory}, 0, policy);
    } else {
      // The same copies in half the instructions. The address of a missing row is never read.
      const KvRows& rows = AnySide::rows(args_.problem);
      const auto times = [](int index, i64 stride) {
        return static_cast<u32>(index) * static_cast<u64>(stride);
      };
      const u64 own = reinterpret_cast<u64>(rows.data) + times(head_, rows.head_stride) +
                      times(place.slot, rows.slot_stride) + times(place.page, rows.page_stride);
      const int first_row = lane_index() >> 3;
      const int byte = 16 * (lane_index() & 7);
      const ptx::SharedAddress first = Stored{memory}.chunk(first_row, lane_index() & 7);
      PW_UNROLL
      for (int i = 0; i < kTileKeys; i += 4) {
        const u64 source = ptx::shuffle(own, first_row + i) + byte;
        const bool exists = ((readable >> first_row) & (1U << i)) != 0;
        PW_UNROLL
        for (int panel = 0; panel < Stored::kPanels; ++panel) {
          ptx::copy_async(Stored::moved(first, i, 8 * panel),
                          reinterpret_cast<const u8*>(source + (128 * panel)),
                          exists && (128 * panel) + byte < kRowBytes, policy);
        }
      }
    }
  }

  PW_INLINE void start_copies(Stage& stage, Located tile, ptx::SharedAddress memory) const {
    stage.step = tile.step;
    if (tile.step < task_.steps.count) {
      const u32 readable = ptx::lanes_where(tile.place.check(args_));
      start_rows(stage.keys, tile.place, readable, memory);
      start_rows(stage.values, tile.place, readable, memory + Keys::StoredTile::kBytes);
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
    if (tile.step < task_.steps.count) next_ = locate(tile.step + 1);
    start_copies(queue_[kStages - 1], tile, memory);
    stage_offset_ = stage_offset_ + kStageBytes == kRingBytes ? 0 : stage_offset_ + kStageBytes;
  }

  const RunArgs& args_;
  const Task& task_;
  ptx::SharedAddress memory_;
  int head_;
  int key_offset_;
  int first_key_;  ///< Of the tile of step 0.
  int stage_offset_ = 0;
  Stage queue_[kStages];  ///< The oldest first.
  Located next_;
};

}  // namespace pagewarp::attn
