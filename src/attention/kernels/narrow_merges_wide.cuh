// The narrow kernel's last job: merging the wide items that the schedule has left to it.
//
// The last block to end such an item would have to read all of its pieces alone. Here, once the
// wide kernel has ended, block i does a share of the item that the wide kernel's block i had a
// piece of. A warp takes a strip at a time: eight columns of a fragment, as wide_finish.cuh stores
// them.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/merge.cuh"
#include "attention/kernels/output.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/convert.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

/// Two columns of each of a lane's two rows.
class Strip {
 public:
  static constexpr int kPerFragment = kValueDim / 8;

  /// `index` counts through the strips of one fragment before the next.
  PW_INLINE Strip(const WideResults& wide, const Task& task, int index)
      : fragment_(index / kPerFragment), strip_(index % kPerFragment) {
    const float* first = wide.partials + (i64{task.first_slot} * wide.slot_floats) +
                         (16 * fragment_ * partial_row_floats(kValueDim));
    PW_NO_UNROLL
    for (int done = 0; done < task.pieces; done += kInFlight) {
      take_in(first + (i64{done} * wide.slot_floats), wide.slot_floats, task.pieces - done);
    }
  }

  PW_INLINE void write(const RunArgs& args, const Task& task) const {
    const int column = (8 * strip_) + (2 * lane_in_quad());
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = (16 * fragment_) + (8 * half) + quad_index();
      if (row >= task.rows) break;
      const RowResult result(args, task, task.place_of(args.problem, task.first_head, row),
                             totals_[half]);
      if (column == 0) result.store_lse();
      store_pair(result, column, result.value(sums_[2 * half], column),
                 result.value(sums_[(2 * half) + 1], column + 1));
    }
  }

 private:
  using Four = Vector<float, 4>;
  static constexpr int kInFlight = 8;

  PW_INLINE void take_in(const float* first, int slot_floats, int count) {
    RowTotal totals[2][kInFlight];
    Four sums[kInFlight];
    PW_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const auto* fours =
          reinterpret_cast<const Four*>(first + (lesser(i, count - 1) * slot_floats));
      const Four both = ptx::load_global_fresh(fours + (8 * kSumCount) + (4 * quad_index()));
      totals[0][i] = {both.at[0], both.at[1]};
      totals[1][i] = {both.at[2], both.at[3]};
      sums[i] = ptx::load_global_fresh(fours + (32 * strip_) + lane_index());
    }
    const MergeFactors<kInFlight> factors[2] = {{totals_[0], totals[0], count},
                                                {totals_[1], totals[1], count}};
    PW_UNROLL
    for (int j = 0; j < 4; ++j)
      sums_[j] = factors[half_of(j)].add(sums_[j], [&](int i) { return sums[i].at[j]; });
  }

  template <Element kType = kOutType>
  static PW_INLINE void store_pair(const RowResult& result, int column, float low, float high) {
    if constexpr (kType == Element::kF32) {
      result.store(column, Vector<float, 2>{{low, high}});
    } else if constexpr (is_fp8(kType)) {
      result.store(column, static_cast<u16>(round_pair<kType>(low, high)));
    } else {
      result.store(column, round_pair<kType>(low, high));
    }
  }

  int fragment_;
  int strip_;
  RowTotal totals_[2] = {{minus_infinity(), 0}, {minus_infinity(), 0}};
  float sums_[4] = {};
};

/// The whole block calls it, if the workspace holds this plan's schedule.
PW_INLINE void merge_wide_items(const RunArgs& args, int warp) {
  const WideResults& wide = args.lists.wide;
  PW_NO_UNROLL
  for (int block = ptx::block_index(); block < wide.blocks; block += ptx::block_count()) {
    const BlockWork work = ptx::load_global(wide.work + block);
    if (work.range.count == 0 || work.first.merged_later == 0) continue;
    const Task task(args, work.first, 0, wide.tile_rows);
    const int strips = ceil_div(task.rows, 16) * Strip::kPerFragment;
    if (task.piece >= strips) continue;
    ptx::wait_for_previous_kernel();
    PW_NO_UNROLL
    for (int index = task.piece + (warp * task.pieces); index < strips;
         index += kMathWarps * task.pieces) {
      Strip(wide, task, index).write(args, task);
    }
  }
}

}  // namespace pagewarp::attn
