// The loading warpgroup of the wide Hopper kernel.
//
// With a 16-bit cache, two warps load K and two load Q and V, so that neither waits for the other.
// Widening an FP8 cache is more work than two warps can do in a step, so all four share each tile.
#pragma once

#include "attention/kernels/gather.cuh"
#include "attention/kernels/hopper_memory.cuh"
#include "attention/kernels/hopper_tiles.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// This warp's part in handing tasks and their queries to the math warps.
class QueryLoader {
 public:
  PW_INLINE QueryLoader(const SharedMemory& memory, int member)
      : memory_(memory), member_(member) {}

  PW_INLINE void load(const Problem& problem, const Task& task) {
    constexpr int kRows = kTileRows / kWarpsPerRing;
    announce(task);
    copy_queries<kRows>(problem, task, task.first_head, memory_.queries.tile(), member_ * kRows);
    ptx::commit_copies();
    ptx::wait_copies<0>();
    memory_.queries.publish();
  }

  /// A task without rows ends the math warps.
  PW_INLINE void close() {
    announce(Task{});
    memory_.queries.publish();
  }

 private:
  PW_INLINE void announce(const Task& task) const {
    memory_.queries.wait_until_empty();
    if (member_ != 0) return;  // All its lanes store the same, which costs no more than one.
    // As one assignment, the compiler would copy it a byte at a time.
    constexpr int kChunks = sizeof(Task) / 16;
    const union {
      Task task;
      Vector<u32, 4> chunks[kChunks];
    } both{task};
    PW_UNROLL
    for (int i = 0; i < kChunks; ++i) ptx::store_shared(memory_.task() + (16 * i), both.chunks[i]);
  }

  SharedMemory memory_;
  int member_;
};

/// Loads one side's tiles of a task, for a 16-bit cache.
template <class AnySide>
PW_INLINE void load_tiles(const HopperArgs& args, const Task& task, TileLoader<AnySide>& loader,
                          int member) {
  // Where boxes may be used. One that reaches past the live keys brings what the cache holds there.
  KeyRange boxed{0, 0};
  if (AnySide::kBoxes && args.box_keys > 0) {
    const auto whole = [&](int key) {
      return AnySide::kMayHoldGarbage || key % args.box_keys == 0;
    };
    boxed = {whole(task.live.begin) ? 0 : task.live.begin,
             whole(task.live.end) ? kMaxKvLen : task.live.end - kTileKeys + 1};
  }
  PW_NO_UNROLL
  for (int step = 0; step < task.steps.count; step = task.next_step(args.run.problem, step + 1)) {
    const int key = task.first_key(step);
    if (key >= boxed.begin && key < boxed.end) {
      loader.load(task, BoxPlaces(args, task, key, member), key);
    } else {
      loader.load(task, RowPlaces(args, task, key, member), key);
    }
  }
}

template <class KeyLoader, class ValueLoader>
PW_INLINE void load_in_pairs(const HopperArgs& args, QueryLoader queries, KeyLoader keys,
                             ValueLoader values, int warp) {
  const int member = warp % kWarpsPerRing;
  if (warp < kWarpsPerRing) {
    for_each_task(args.run, [&](const Task& task) { load_tiles(args, task, keys, member); });
    return;
  }
  for_each_task(args.run, [&](const Task& task) {
    queries.load(args.run.problem, task);
    load_tiles(args, task, values, member);
  });
  queries.close();
}

/// Loads a task from an FP8 cache. K runs one step ahead of V, as the math warps take them, and
/// each tile is staged a step before it is widened.
template <bool kByBoxes, class Places, class KeyLoader, class ValueLoader>
PW_INLINE void widen_tiles(const HopperArgs& args, const Task& task, QueryLoader& queries,
                           KeyLoader& keys, ValueLoader& values, int warp) {
  const int end = task.steps.count;
  const auto find = [&](int step) {
    return Places(args, task, step < end ? task.first_key(step) : kMaxKvLen, warp);
  };
  const auto close_group = [] {
    if constexpr (!kByBoxes) ptx::commit_copies();
  };

  Places places = find(0);
  if constexpr (Keys::kStaged) {
    if (end > 0) keys.stage(task, places);
  }
  queries.load(args.run.problem, task);

  PW_NO_UNROLL
  for (int key_step = 0, value_step = end; lesser(key_step, value_step) < end;) {
    const int next = task.next_step(args.run.problem, key_step + 1);
    const Places next_places = find(next);
    if (key_step < end) {
      if constexpr (Keys::kStaged) {
        keys.template deliver<kByBoxes>(task, task.first_key(key_step));
        if (next < end) keys.stage(task, next_places);
      } else {
        keys.load(task, places, task.first_key(key_step));
      }
    }
    close_group();
    if (value_step < end) values.template deliver<kByBoxes>(task, task.first_key(value_step));
    if (key_step < end) values.stage(task, places);
    close_group();
    value_step = key_step;
    key_step = next;
    places = next_places;
  }
}

template <class KeyLoader, class ValueLoader>
PW_INLINE void load_together(const HopperArgs& args, QueryLoader queries, KeyLoader keys,
                             ValueLoader values, int warp) {
  for_each_task(args.run, [&](const Task& task) {
    if (Keys::kBoxes && Values::kBoxes && args.box_keys > 0) {
      widen_tiles<true, BoxPlaces>(args, task, queries, keys, values, warp);
    } else {
      widen_tiles<false, RowPlaces>(args, task, queries, keys, values, warp);
    }
  });
  queries.close();
}

/// A template, so that only the way that suits the cache's type is compiled.
template <bool kWidens = Values::kStaged>
PW_INLINE void run_loader(const HopperArgs& args, const SharedMemory& memory, int warp) {
  const int member = warp % kWarpsPerRing;
  const QueryLoader queries(memory, member);
  const TileLoader<Keys> keys(args, memory.keys, memory.key_staging, member);
  const TileLoader<Values> values(args, memory.values, memory.value_staging, member);
  if constexpr (kWidens) {
    load_together(args, queries, keys, values, warp);
  } else {
    load_in_pairs(args, queries, keys, values, warp);
  }
}

}  // namespace pagewarp::attn
