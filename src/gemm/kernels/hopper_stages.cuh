// The rings through which the loading and the multiplying warps of the Hopper kernel meet.
#pragma once

#include "device/block_scan.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/ring.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/hopper_layout.h"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/terms.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

constexpr int kSlabs = kConfig.shape.slabs;
constexpr int kColumns = kConfig.shape.columns;
constexpr int kPanels = kConfig.shape.panels;
constexpr int kCluster = kConfig.shape.cluster;
constexpr bool kTokenRows = kConfig.shape.token_rows;
constexpr bool kGated = kConfig.form.fusion.gate != Gate::kNone;
constexpr bool kGathers = kConfig.form.fusion.gathers;
constexpr bool kGrouped = kConfig.form.grouped;
constexpr int kTileTokens = kConfig.shape.tile_tokens();
constexpr int kTileChannels = kConfig.shape.tile_channels();
constexpr int kPanelDepth = 128 / operand_bytes(kConfig.form.type);
constexpr HopperLayout kLayout{kConfig.shape, !kGrouped};

using TokenRows = Tile<kTileTokens, kPanels * 128>;

/// One step of a tile: the activations, then the weights in whatever form their format has.
struct Stage {
  static constexpr int kBytes = kConfig.shape.stage_bytes();

  ptx::SharedAddress base;

  [[nodiscard]] PW_INLINE TokenRows tokens() const { return {base}; }
  [[nodiscard]] PW_INLINE ptx::SharedAddress weights() const { return base + TokenRows::kBytes; }
};

/// What finishes the sums of a tile.
struct TileTerms {
  static constexpr int kBytes = kLayout.term_bytes();

  ptx::SharedAddress base;

  [[nodiscard]] PW_INLINE SharedArray<TokenTerms> tokens() const { return {base}; }

  // One array for each member of ChannelTerms.
  [[nodiscard]] PW_INLINE SharedArray<float> scales() const { return {base + (8 * kTileTokens)}; }
  [[nodiscard]] PW_INLINE SharedArray<float> biases() const {
    return {scales().address(kTileChannels)};
  }
  [[nodiscard]] PW_INLINE SharedArray<int> sums() const {
    return {biases().address(kTileChannels)};
  }
};

using StageRing = Ring<Stage, kConfig.shape.stages>;
using TermRing = Ring<TileTerms, kTermStages>;

PW_INLINE StageRing stage_ring() {
  constexpr int kBarriers = kLayout.barriers();
  return {ptx::shared_base(), ptx::shared_base() + kBarriers};
}

PW_INLINE TermRing term_ring() {
  constexpr int kTerms = kLayout.terms();
  constexpr int kBarriers = kLayout.term_barriers();
  return {ptx::shared_base() + kTerms, ptx::shared_base() + kBarriers};
}

/// A multiplying warp's view of the stages. It may take the next before it releases the last.
class Stages {
 public:
  PW_INLINE Stage take() {
    taken_.wait_until_full();
    if constexpr (kGathers) ptx::fence_async_proxy();  // The tokens came by cp.async.
    const Stage stage = taken_.tile();
    taken_.advance();
    return stage;
  }

  /// Releases the oldest that it holds, straight after a warp-wide instruction that ended the last
  /// read of it.
  PW_INLINE void release() { released_.release_in_cluster<kCluster>(); }

 private:
  StageRing taken_ = stage_ring();
  StageRing released_ = stage_ring();
};

/// Calls `visit(work)` for each of this block's tiles. Whole warps call it.
template <class Visit>
PW_INLINE void for_each_work(const RunArgs& args, Visit visit) {
  const int turns = ptx::shuffle(args.division.turns(kConfig, args.problem, LoadGlobal{}), 0);
  PW_NO_UNROLL
  for (int turn = ptx::block_index() / kCluster; turn < turns; turn += args.division.clusters) {
    visit(args.division.work(kConfig, args.problem, turn, ptx::block_index() % kCluster,
                             LoadGlobal{}));
  }
}

}  // namespace pagewarp::gemm
