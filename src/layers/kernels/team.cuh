// The threads that share a row, or a part of one.
#pragma once

#include "attention/kernels/problem.h"
#include "device/lane_reduce.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/span.cuh"
#include "device/types.h"
#include "layers/kernels/problem.h"
#include "layers/kernels/shape.h"

namespace pagewarp::layers {

constexpr Shape kShape = shape_of(kConfig);
constexpr int kSteps = kShape.steps;

/// The lanes that share a scale must hold just the columns of its group.
constexpr int kGroupLanes = kGroupColumns / kSpanColumns;
constexpr Weave kWeave{kConfig.lane_run(),
                       lesser(kShape.lanes, kConfig.scaling == Scaling::kGroup ? kGroupLanes : 32),
                       kConfig.run};

/// What one lane holds of a chunk.
using Values = SpanFloats[kSteps];

/// A lane counts columns from its own first one. A team that has no row takes part in everything,
/// on a row that has ended.
struct Team {
  int lane;
  int token;
  int head;
  int first;  ///< This lane's first column, from the start of the row.
  int end;

  explicit PW_INLINE Team(const Problem& args) {
    const auto block = static_cast<u32>(ptx::block_index());
    const auto thread = static_cast<u32>(ptx::thread_index());
    const auto part = static_cast<int>(block % kShape.parts);
    int row = static_cast<int>(block / kShape.parts);
    lane = static_cast<int>(thread);
    end = kConfig.width;
    if constexpr (kShape.teams() > 1) {
      row = (row * kShape.teams()) + static_cast<int>(thread / kShape.lanes);
      lane = static_cast<int>(thread % kShape.lanes);
      if (row >= args.rows) row = end = 0;
    }
    token = args.heads.quotient(row);
    head = row - (token * args.heads.value);
    first = (part * kShape.chunk_columns()) + kWeave.first(lane);
    end -= first;
  }

  [[nodiscard]] PW_INLINE u8* start_in(const attn::HeadRows& rows, Element type) const {
    return ptx::settled(rows.row(token, head) + (first * element_bytes(type)));
  }

  static constexpr int column(int turn, int step) {
    return ((turn * kSteps) + step) * kShape.lanes * kSpanColumns;
  }

  /// The `end` to give a span. If every span is whole, it is one that the compiler sees through.
  [[nodiscard]] PW_INLINE int end_for(int column) const {
    constexpr bool kAllWhole = kShape.teams() == 1 && kConfig.width % kShape.chunk_columns() == 0;
    return kAllWhole ? column + kWeave.column(kSpanColumns - 1) + 1 : end;
  }
};

/// Each has its own place in shared memory, and so needs only one barrier.
enum class Reduction : int { kMean, kVariance, kMagnitude };

/// Over a team, with the same bits in every lane. The whole block calls it.
template <Reduction kWhich, class Combine>
PW_INLINE float reduce_team(float value, Combine combine) {
  value = reduce_lanes<lesser(kShape.lanes, 32)>(value, combine);
  if constexpr (kShape.lanes <= 32) {
    return value;
  } else {
    constexpr int kWarps = kShape.lanes / 32;
    const ptx::SharedAddress partials =
        ptx::shared_base() + (static_cast<int>(kWhich) * Shape::kReductionBytes);
    const int thread = ptx::thread_index();
    if ((thread & 31) == 0) ptx::store_shared(partials + (thread >> 3), value);
    ptx::sync_block();
    float chains[4] = {};
    PW_UNROLL
    for (int warp = 0; warp < kWarps; warp += 4) {
      const auto four = ptx::load_shared<Vector<float, 4>>(partials + (4 * warp));
      PW_UNROLL
      for (int i = 0; i < lesser(4, kWarps - warp); ++i) {
        chains[i] = warp == 0 ? four.at[i] : combine(chains[i], four.at[i]);
      }
    }
    return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
  }
}

}  // namespace pagewarp::layers
