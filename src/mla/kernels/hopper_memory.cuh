// The shared memory of the Hopper kernel, through which its warpgroups meet.
#pragma once

#include "device/arriving_lanes.h"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "device/warp_arrival.cuh"
#include "mla/kernels/hopper_tasks.cuh"
#include "mla/kernels/problem.h"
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
/// Takes the place of that one in a task's last step. The score warps arrive with final factors.
constexpr int kFinishBarrier = 3;
constexpr int kBlockThreads = (kScoreWarps + kValueWarps) * 32;

using StageTile = Tile<kTileRows, (kLatentDim + kRopeDim) * 2>;
using Panel = Tile<kTileRows, 128>;
constexpr int kRopeChunk = kLatentDim / 8;

/// For descriptors, which have no room for the block's rank in its cluster.
template <class Rows>
PW_INLINE Rows without_rank(Rows rows) {
  return {rows.base & 0xFFFFFFU};
}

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

constexpr int kFactorBytes = 32 * sizeof(RowFactors);
constexpr int kStageWordBytes = 40;

// Offsets in shared memory, after the stages' tiles.
constexpr int kQueryRope = kStages * StageTile::kBytes;
constexpr int kQueryTail = kQueryRope + Panel::kBytes;
constexpr int kFactors = kQueryTail + Strip::kBytes;
constexpr int kTaskRecords = kFactors + (2 * kFactorBytes);
constexpr int kStageWords = kTaskRecords + Tasks::kBytes;
static_assert(kStageWords + (kStages * kStageWordBytes) <= 227 * 1024);

PW_INLINE Tasks block_tasks() { return Tasks(ptx::shared_base() + kTaskRecords); }

/// Load number n goes into stage n % kStages.
class Stage {
 public:
  /// For a constant from -2 * kStages up.
  static PW_INLINE Stage of_load(int number) {
    const auto shifted = static_cast<u32>(number + (2 * kStages));
    return {shifted % kStages, (shifted / kStages) & 1U};
  }

  [[nodiscard]] PW_INLINE Stage next() const {
    return index_ == kStages - 1 ? Stage{0, parity_ ^ 1U} : Stage{index_ + 1, parity_};
  }

  /// One thread calls this, before a block-wide barrier.
  static PW_INLINE void initialize() {
    for (int i = 0; i < kStages; ++i) {
      // Without widening, each thread's copies arrive by themselves.
      ptx::mbarrier_init(of_load(i).full(), kValueWarps * (kWidens ? kArrivingLanes : 33));
      ptx::mbarrier_init(of_load(i).weighed(), kScoreWarps * kArrivingLanes);
      ptx::mbarrier_init(of_load(i).used(), 1);
    }
  }

  [[nodiscard]] PW_INLINE StageTile tile() const {
    return {ptx::shared_base() + (index_ * StageTile::kBytes)};
  }

  /// The rotary channels, which the step's weights replace.
  [[nodiscard]] PW_INLINE Panel last_panel() const {
    return {tile().base + StageTile::kBytes - Panel::kBytes};
  }

  // The channels of the queries that registers have no room for.
  static PW_INLINE Panel query_rope() { return {ptx::shared_base() + kQueryRope}; }
  static PW_INLINE Strip query_tail() { return {ptx::shared_base() + kQueryTail}; }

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
    return ptx::shared_base() + kStageWords + (index_ * kStageWordBytes);
  }
  PW_INLINE void wait_until_full() const { ptx::mbarrier_wait(full(), parity_); }

  /// A score warp has done with the stage, and has left its weights and factors there.
  PW_INLINE void hand_over() const { arrive_as_warp(weighed()); }
  PW_INLINE void wait_until_weighed() const { ptx::mbarrier_wait(weighed(), parity_); }

  /// One thread calls this, once every value warp has done with the stage and its factors.
  PW_INLINE void mark_used() const { ptx::mbarrier_complete(used(), parity_); }
  PW_INLINE void wait_until_used() const { ptx::mbarrier_wait(used(), parity_); }

 private:
  PW_INLINE Stage(u32 index, u32 parity) : index_(index), parity_(parity) {}

  [[nodiscard]] PW_INLINE ptx::SharedAddress weighed() const { return full() + 8; }
  [[nodiscard]] PW_INLINE ptx::SharedAddress used() const { return full() + 16; }

  u32 index_;
  u32 parity_;
};

/// The row of the tile that half 0 or 1 of a thread's fragments is in.
constexpr int fragment_row(int thread, int half) {
  return ((thread & 96) >> 1) + ((thread & 31) >> 2) + (8 * half);
}

}  // namespace pagewarp::mla
