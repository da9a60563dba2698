// The shared memory of the Hopper kernel, through which its warpgroups meet.
#pragma once

#include "device/block_scan.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/problem.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

constexpr int kTileRows = 64;
constexpr int kStages = 3;
constexpr int kScoreWarps = 4;
constexpr int kValueWarps = 8;
constexpr bool kWidens = is_fp8(kConfig.latent_type);
static_assert(kConfig.tile_rows == kTileRows && kStepKeys == kTileRows);

constexpr int kScoreBarrier = 1;
constexpr int kValueBarrier = 2;

using StageTile = Tile<kTileRows, (kLatentDim + kRopeDim) * 2>;
using Panel = Tile<kTileRows, 128>;
constexpr int kRopeChunk = kLatentDim / 8;

/// What a stage holds: a task's queries, or one of its steps. One with no rows ends the work.
struct alignas(16) Load {
  Task task;
  int step;  ///< For the queries, one before the task's first.
  int group;

  [[nodiscard]] PW_INLINE bool is_end() const { return task.rows == 0; }
  [[nodiscard]] PW_INLINE bool has_keys() const { return step >= task.first_step; }
  [[nodiscard]] PW_INLINE bool is_last() const { return step + 1 == task.end_step; }
};

/// One wgmma operand of 64 rows and 32 bytes, under the 32-byte swizzle.
struct Strip {
  static constexpr int kBytes = kTileRows * 32;

  ptx::SharedAddress base;  ///< A multiple of 256.

  [[nodiscard]] PW_INLINE ptx::SharedAddress chunk(int row, int index) const {
    return base + (row * 32) + (((index ^ (row >> 2)) & 1) << 4);
  }

  [[nodiscard]] PW_INLINE u64 descriptor() const {
    constexpr u64 kSwizzle32AndStride256 = u64{0xC0000010} << 32;
    return kSwizzle32AndStride256 | (1U << 16) | (base >> 4);
  }
};

/// For the two rows of a quad.
using RowFactors = Vector<float, 2>;

/// Load number n goes into stage n % kStages.
class Stage {
 public:
  static constexpr int kLoads = 8;  ///< Records kept, as they are made ahead of their stages.

  explicit PW_INLINE Stage(int load) : load_(load) {}

  /// One thread calls this, before a block-wide barrier.
  static PW_INLINE void initialize() {
    for (int i = 0; i < kStages; ++i) {
      // Without widening, each thread's copies arrive by themselves.
      ptx::mbarrier_init(Stage(i).full(), kValueWarps * (kWidens ? 1 : 33));
      ptx::mbarrier_init(Stage(i).weighed(), kScoreWarps);
      ptx::mbarrier_init(Stage(i).used(), 1);
    }
  }

  [[nodiscard]] PW_INLINE StageTile tile() const {
    return {ptx::shared_base() + (index() * StageTile::kBytes)};
  }

  /// The rotary channels, which the step's weights replace.
  [[nodiscard]] PW_INLINE Panel last_panel() const {
    return {tile().base + StageTile::kBytes - Panel::kBytes};
  }

  // The channels of the queries that registers have no room for.
  static PW_INLINE Panel query_rope() { return {ptx::shared_base() + kQueryRope}; }
  static PW_INLINE Strip query_tail() { return {ptx::shared_base() + kQueryTail}; }

  [[nodiscard]] PW_INLINE ptx::SharedAddress record() const {
    return ptx::shared_base() + kRecords + ((load_ & (kLoads - 1)) * sizeof(Load));
  }
  [[nodiscard]] PW_INLINE Load load() const { return ptx::load_shared<Load>(record()); }

  // This quad's factors for the sums so far, and for the final ones. Few steps have any, so there
  // is one place for each, which is free once the previous stage has been used.
  static PW_INLINE ptx::SharedAddress rescale_factors() {
    return ptx::shared_base() + kFactors + ((ptx::thread_index() & 124) * 2);
  }
  static PW_INLINE ptx::SharedAddress final_factors() { return rescale_factors() + kFactorBytes; }

  /// A byte that says whether this warp's rows have rescale factors.
  [[nodiscard]] PW_INLINE ptx::SharedAddress rescale_flag() const {
    return full() + 32 + ((ptx::thread_index() >> 5) & 3);
  }

  /// In sparse MLA, a bit for each key that exists.
  [[nodiscard]] PW_INLINE ptx::SharedAddress key_bits() const { return full() + 24; }

  /// The value warps arrive here once the stage is filled.
  [[nodiscard]] PW_INLINE ptx::SharedAddress full() const {
    return ptx::shared_base() + kBarriers + (index() * kBarrierBytes);
  }
  PW_INLINE void wait_until_full() const { ptx::mbarrier_wait(full(), parity()); }

  /// A score warp has done with the stage, and has left its weights and factors there.
  PW_INLINE void hand_over() const {
    if (lane_index() == 0) ptx::mbarrier_arrive(weighed());
  }
  PW_INLINE void wait_until_weighed() const { ptx::mbarrier_wait(weighed(), parity()); }

  /// One thread calls this, once every value warp has done with the stage and its factors.
  PW_INLINE void mark_used() const { ptx::mbarrier_arrive(used()); }
  PW_INLINE void wait_until_used() const { ptx::mbarrier_wait(used(), parity()); }

 private:
  static constexpr int kFactorBytes = 32 * sizeof(RowFactors);
  static constexpr int kBarrierBytes = 40;
  static constexpr int kQueryRope = kStages * StageTile::kBytes;
  static constexpr int kQueryTail = kQueryRope + Panel::kBytes;
  static constexpr int kFactors = kQueryTail + Strip::kBytes;
  static constexpr int kRecords = kFactors + (2 * kFactorBytes);
  static constexpr int kBarriers = kRecords + (kLoads * sizeof(Load));
  static_assert(kBarriers + (kStages * kBarrierBytes) <= 227 * 1024);

  [[nodiscard]] PW_INLINE u32 index() const { return load_ % kStages; }
  [[nodiscard]] PW_INLINE u32 parity() const { return (load_ / kStages) & 1U; }
  [[nodiscard]] PW_INLINE ptx::SharedAddress weighed() const { return full() + 8; }
  [[nodiscard]] PW_INLINE ptx::SharedAddress used() const { return full() + 16; }

  u32 load_;
};

/// The row of the tile that half 0 or 1 of this thread's fragments is in.
PW_INLINE int fragment_row(int half) {
  return ((ptx::thread_index() & 96) >> 1) + quad_index() + (8 * half);
}

}  // namespace pagewarp::mla
