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

class Loader {
 public:
  PW_INLINE Loader(const HopperArgs& args, const SharedMemory& memory, int warp)
      : args_(args.run),
        memory_(memory),
        warp_(warp),
        member_(warp % kWarpsPerRing),
        keys_(args, args.k_map, memory.keys, memory.key_staging, member_),
        values_(args, args.v_map, memory.values, memory.value_staging, member_) {}

  PW_INLINE void run() {
    if constexpr (kWarpsPerRing == kLoaderWarps) {
      for_each_task(args_, [&](const Task& task) { load_all(task); });
    } else if (warp_ < kWarpsPerRing) {
      for_each_task(args_, [&](const Task& task) { load_each(keys_, task); });
      return;
    } else {
      for_each_task(args_, [&](const Task& task) {
        load_queries(task);
        load_each(values_, task);
      });
    }
    announce(Task{});  // One without rows ends the math warps.
    memory_.queries.publish();
  }

 private:
  PW_INLINE void announce(const Task& task) const {
    memory_.queries.wait_until_empty();
    if (member_ == 0 && lane_index() == 0) ptx::store_shared(memory_.task(), task);
  }

  PW_INLINE void load_queries(const Task& task) {
    constexpr int kRows = kTileRows / kWarpsPerRing;
    announce(task);
    copy_queries<kRows>(args_.problem, task, task.first_head, memory_.queries.tile(),
                        member_ * kRows);
    ptx::commit_copies();
    ptx::wait_copies<0>();
    memory_.queries.publish();
  }

  template <class AnyLoader>
  PW_INLINE void load_each(AnyLoader& loader, const Task& task) const {
    PW_NO_UNROLL
    for (int step = 0; step < task.steps.count; step = task.next_step(args_.problem, step + 1)) {
      loader.prepare(task, task.first_key(step));
      loader.deliver(task);
    }
  }

  /// K runs one step ahead of V, as the math warps take them. A turn of the loop delivers what
  /// the turn before has prepared and staged, and looks up the next pages before it does.
  PW_INLINE void load_all(const Task& task) {
    const int end = task.steps.count;
    if (end > 0) keys_.prepare(task, task.first_key(0));
    keys_.stage(task, end > 0);
    load_queries(task);

    PW_NO_UNROLL
    for (int key_step = 0, value_step = end; lesser(key_step, value_step) < end;) {
      const int next = task.next_step(args_.problem, key_step + 1);
      if (!Keys::kStaged && key_step < end) keys_.deliver(task);
      if (next < end) keys_.prepare(task, task.first_key(next));
      if (key_step < end) values_.prepare(task, task.first_key(key_step));
      if (Keys::kStaged && key_step < end) keys_.deliver(task);
      keys_.stage(task, next < end);
      if (value_step < end) values_.deliver(task);
      values_.stage(task, key_step < end);
      value_step = key_step;
      key_step = next;
    }
  }

  const RunArgs& args_;
  SharedMemory memory_;
  int warp_;
  int member_;
  TileLoader<Keys> keys_;
  TileLoader<Values> values_;
};

}  // namespace pagewarp::attn
