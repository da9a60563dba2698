// One warp's keys, on their way through its own ring in shared memory to its registers.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "indexer/kernels/keys.cuh"
#include "indexer/kernels/problem.h"
#include "indexer/kernels/queries.cuh"

namespace pagewarp::indexer {

/// From one of a warp's steps to its next.
inline constexpr int kKeyStride = kConfig.warpgroups * kStepKeys;

PW_INLINE void report(const Problem& problem, u32 fault) {
  if (problem.status != nullptr) ptx::atomic_or_global(problem.status, fault);
}

/// The page ids of a warp's steps. Each lane loads that of one step, up to 32 steps ahead.
class PageIds {
 public:
  PW_INLINE PageIds(const Problem& problem, int request, int first_key, int end_key)
      : problem_(problem), request_(request), end_key_(end_key), ids_(fetch(first_key)) {}

  /// For each step in turn, whose first key is `key`.
  PW_INLINE u32 next(int key) {
    const u32 id = ptx::shuffle(ids_, position_);
    if (++position_ == 32) {
      position_ = 0;
      ids_ = fetch(key + kKeyStride);
    }
    return id;
  }

 private:
  [[nodiscard]] PW_INLINE u32 fetch(int first_key) const {
    const int key = first_key + (lane_index() * kKeyStride);
    if (kConfig.form.ragged || key >= end_key_) return 0;
    return ptx::load_global(problem_.paged.page_of(request_, key));
  }

  const Problem& problem_;
  int request_;
  int end_key_;
  u32 ids_;
  int position_ = 0;
};

/// FP8 keys are staged as a Tile. MXFP4 keys lie as they do in memory.
class KeyStream {
 public:
  static constexpr int kStages = kConfig.stages;

  /// Asks for the first page ids.
  PW_INLINE KeyStream(const Problem& problem, int warp, int group, int first_key, int end_key)
      : problem_(problem),
        ids_(problem, group, first_key, end_key),
        next_key_(first_key),
        end_key_(end_key) {
    const int lane = lane_index();
    const ptx::SharedAddress data =
        ptx::shared_base() + kConfig.keys_at() + (warp * kStages * kConfig.stage_bytes());
    // ptxas 13.0 makes an illegal instruction of a copy with a policy if it finds a uniform term in
    // the target. The shuffles hide it.
    target_ =
        ptx::shuffle(kFp4 ? data + (lane * 16) : KeyTile{data}.chunk(lane >> 3, lane & 7), lane);
    const ptx::SharedAddress scales =
        ptx::shared_base() + kConfig.scales_at() + (warp * kStages * kStageScaleBytes);
    scale_target_ = ptx::shuffle(scales + (lane * kScaleBytes), lane);

    const Cache& cache = problem.paged.cache;
    const int offset = first_key & (cache.page_size() - 1);
    const int in_page = (offset * data_bytes(kFp4)) + (lane * 16);
    source_ = reinterpret_cast<u64>(cache.data) + in_page;
    to_scale_ = cache.scale_offset(offset + lane) - in_page;
  }

  /// Closes `kStages` groups of copies.
  PW_INLINE void fill() {
    PW_NO_UNROLL
    for (int i = 0; i < kStages; ++i) refill();
  }

  /// For the oldest stage.
  static PW_INLINE void wait() {
    ptx::wait_copies<kStages - 1>();
    ptx::sync_warp();
  }

  [[nodiscard]] PW_INLINE PackedKeys packed() const {
    return {target_, scale_byte(lane_index()), scale_byte(own_key() * kScaleBytes)};
  }

  PW_INLINE void read(Fp8Keys& keys) const {
    const KeyTile stage{target_ & ~1023U};
    const ptx::SharedAddress first = stage.chunk(lane_index() & 15, lane_index() >> 4);
    PW_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int tile = i / 4;
      const int step = i % 4;
      const ptx::SharedAddress rows = KeyTile::moved(first, 16 * tile, 2 * step);
      if constexpr (kConfig.widens()) {
        u32 words[4];
        ptx::load_matrices(words, rows);
        PW_UNROLL
        for (int j = 0; j < 4; ++j) {
          u32* wide = keys.tiles[tile][(2 * step) + (j / 2)];
          wide[j % 2] = widen_pair<Element::kE4M3, Element::kF16, 0>(words[j]);
          wide[2 + (j % 2)] = widen_pair<Element::kE4M3, Element::kF16, 1>(words[j]);
        }
      } else {
        ptx::load_matrices(keys.tiles[tile][step], rows);
      }
    }
    keys.scale = ptx::load_shared<float>(scale_byte(own_key() * kScaleBytes));
  }

  /// Gives the oldest stage to a later step.
  PW_INLINE void refill() {
    ptx::sync_warp();
    if (next_key_ < end_key_) {
      if constexpr (kConfig.form.ragged) {
        copy_ragged();
      } else {
        copy_paged();
      }
    }
    ptx::commit_copies();  // Also when empty, so that the wait can count groups.
    next_key_ += kKeyStride;
    const int move = stage_ == kStages - 1 ? 1 - kStages : 1;
    stage_ += move;
    target_ += move * kConfig.stage_bytes();
    scale_target_ += move * kStageScaleBytes;
  }

 private:
  using KeyTile = Tile<kWarpKeys, kChannels>;
  static constexpr int kCopyRows = 32 / kRowChunks;  ///< The keys that one instruction copies.

  static constexpr int kStageScaleBytes = kWarpKeys * kScaleBytes;

  /// Where this lane puts its 16 bytes of the `kCopyRows` keys from `row`.
  [[nodiscard]] PW_INLINE ptx::SharedAddress target(int row) const {
    return kFp4 ? target_ + (row * data_bytes(true)) : KeyTile::moved(target_, row, 0);
  }

  [[nodiscard]] PW_INLINE ptx::SharedAddress scale_byte(int index) const {
    return scale_target_ + (index - (lane_index() * kScaleBytes));
  }

  /// A cache is read once, so it is the first to leave L2.
  PW_INLINE void copy_page(const u8* source, bool valid) const {
    const u64 policy = ptx::streaming_policy();
    PW_UNROLL
    for (int row = 0; row < kWarpKeys; row += kCopyRows) {
      ptx::copy_async(target(row), source + (row * data_bytes(kFp4)), valid, policy);
    }
    if (kConfig.may_stream() && problem_.streams) {
      ptx::copy_async_word(scale_target_, source + to_scale_, valid, policy);
    } else {
      ptx::copy_async_word(scale_target_, source + to_scale_, valid);
    }
  }

  PW_INLINE void copy_paged() {
    const Cache& cache = problem_.paged.cache;
    const u32 id = ids_.next(next_key_);
    const bool valid = id < static_cast<u32>(cache.pages);
    const u64 source = source_ + (u64{id} * static_cast<u32>(cache.page_stride));
    copy_page(reinterpret_cast<const u8*>(source), valid);
    if (!valid) report(problem_, kBadPageId);
  }

  PW_INLINE void copy_ragged() const {
    const RaggedKeys& keys = problem_.ragged;
    const int first = next_key_ + (lane_index() / kRowChunks);
    const u8* source = keys.data + (first * keys.stride) + ((lane_index() % kRowChunks) * 16);
    PW_UNROLL
    for (int row = 0; row < kWarpKeys; row += kCopyRows) {
      ptx::copy_async(target(row), source + (row * keys.stride), first + row < end_key_);
    }
    const int key = next_key_ + lane_index();
    ptx::copy_async_word(scale_target_, keys.scales + key, key < end_key_);
  }

  const Problem& problem_;
  PageIds ids_;
  int stage_ = 0;
  int next_key_;
  int end_key_;
  // This lane's places in the oldest stage.
  ptx::SharedAddress target_;
  ptx::SharedAddress scale_target_;
  // Every step of a warp has the same place in its page.
  u64 source_;    ///< Of this lane's first 16 bytes, were they in page 0.
  u32 to_scale_;  ///< From there to its scale.
};

}  // namespace pagewarp::indexer
