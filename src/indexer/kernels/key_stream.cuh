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
#include "indexer/kernels/problem.h"
#include "indexer/kernels/queries.cuh"
#include "indexer/kernels/widen_fp4.cuh"

namespace pagewarp::indexer {

inline constexpr int kDepthSteps = kConfig.query_bytes() / 32;

/// From one of a warp's steps to its next.
inline constexpr int kKeyStride = kConfig.warpgroups * kStepKeys;

/// Of a warp's 32 keys, the one whose logit this lane ends with.
PW_INLINE int own_key() { return (8 * lane_in_quad()) + quad_index(); }

/// A warp's 32 keys as the A operands of two tiles of 16 rows.
struct KeyFragments {
  u32 a[2][kDepthSteps][4];
  float scale;  ///< Of `own_key`.
};

PW_INLINE void report(const Problem& problem, u32 fault) {
  if (problem.status != nullptr) ptx::atomic_or_global(problem.status, fault);
}

/// The page ids of a warp's steps. Each lane loads that of one step, 32 steps or more ahead.
class PageIds {
 public:
  PW_INLINE PageIds(const Problem& problem, int request, int first_key, int end_key)
      : problem_(problem), request_(request), end_key_(end_key), later_(fetch(first_key)) {}

  /// For each step in turn, whose first key is `key`. A page outside the cache gives -1.
  PW_INLINE int next(int key) {
    if (position_ == 0) {
      ids_ = later_;
      if (ids_ < 0 || ids_ >= problem_.paged.cache.pages) {
        if (key + (lane_index() * kKeyStride) < end_key_) report(problem_, kBadPageId);
        ids_ = -1;
      }
      later_ = fetch(key + (32 * kKeyStride));
    }
    const int id = ptx::shuffle(ids_, position_);
    position_ = (position_ + 1) & 31;
    return id;
  }

 private:
  [[nodiscard]] PW_INLINE int fetch(int first_key) const {
    const int key = first_key + (lane_index() * kKeyStride);
    if (kConfig.form.ragged || key >= end_key_) return -1;
    return ptx::load_global(problem_.paged.page_of(request_, key));
  }

  const Problem& problem_;
  int request_;
  int end_key_;
  int later_;
  int ids_ = -1;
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
        first_stage_(warp * kStages),
        next_key_(first_key),
        end_key_(end_key) {
    const Cache& cache = problem.paged.cache;
    const int offset = first_key & (cache.page_size() - 1);
    in_page_ = (offset * data_bytes(kFp4)) + (lane_index() * 16);
    to_scale_ = cache.scale_offset(offset + lane_index()) - in_page_;
  }

  /// Closes `kStages` groups of copies.
  PW_INLINE void fill() {
    PW_NO_UNROLL
    for (int i = 0; i < kStages; ++i) refill();
  }

  /// Takes the oldest stage, and gives it to a later step.
  PW_INLINE void take(KeyFragments& keys) {
    ptx::wait_copies<kStages - 1>();
    ptx::sync_warp();
    if constexpr (kFp4) {
      take_fp4(keys);
    } else {
      take_fp8(keys);
    }
  }

 private:
  using KeyTile = Tile<kWarpKeys, kChannels>;
  static constexpr int kCopyRows = 32 / kRowChunks;  ///< The keys that one instruction copies.

  [[nodiscard]] PW_INLINE ptx::SharedAddress data() const {
    return ptx::shared_base() + kConfig.keys_at() +
           ((first_stage_ + stage_) * kConfig.stage_bytes());
  }

  [[nodiscard]] PW_INLINE ptx::SharedAddress scales() const {
    return ptx::shared_base() + kConfig.scales_at() +
           ((first_stage_ + stage_) * kWarpKeys * kScaleBytes);
  }

  /// Where this lane puts its 16 bytes of the `kCopyRows` keys from `row`.
  [[nodiscard]] PW_INLINE ptx::SharedAddress target(int row) const {
    if (kFp4) return data() + (row * data_bytes(true)) + (lane_index() * 16);
    return KeyTile::moved(KeyTile{data()}.chunk(lane_index() >> 3, lane_index() & 7), row, 0);
  }

  /// A cache is read once, so it is the first to leave L2.
  PW_INLINE void copy_paged() {
    const Cache& cache = problem_.paged.cache;
    const int id = ids_.next(next_key_);
    const u8* source =
        cache.data + in_page_ + (u64{static_cast<u32>(greater(id, 0))} * cache.page_stride);
    const u64 policy = ptx::streaming_policy();
    PW_UNROLL
    for (int row = 0; row < kWarpKeys; row += kCopyRows) {
      ptx::copy_async(target(row), source + (row * data_bytes(kFp4)), id >= 0, policy);
    }
    ptx::copy_async_word(scales() + (lane_index() * kScaleBytes), source + to_scale_, id >= 0);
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
    ptx::copy_async_word(scales() + (lane_index() * kScaleBytes), keys.scales + key,
                         key < end_key_);
  }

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
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
  }

  /// Lane t of a quad reads scale block t of each of the quad's four keys.
  PW_INLINE void take_fp4(KeyFragments& keys) {
    Vector<u32, 4> codes[4];
    u32 exponents[4];
    PW_UNROLL
    for (int i = 0; i < 4; ++i) {
      codes[i] = ptx::load_shared<Vector<u32, 4>>(target(8 * i));
      exponents[i] = ptx::load_shared<u8>(scales() + (32 * i) + lane_index());
    }
    refill();
    u32 pairs[4][kBlockPairs];
    widen_fp4(codes, exponents, pairs);
    PW_UNROLL
    for (int i = 0; i < 4; ++i) {
      PW_UNROLL
      for (int pair = 0; pair < 2 * kDepthSteps; ++pair) {
        keys.a[i / 2][pair / 2][(2 * (pair % 2)) + (i % 2)] = pairs[i][pair];
      }
    }
    keys.scale = 1;
  }

  PW_INLINE void take_fp8(KeyFragments& keys) {
    const ptx::SharedAddress first = KeyTile{data()}.chunk(lane_index() & 15, lane_index() >> 4);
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
          u32* wide = keys.a[tile][(2 * step) + (j / 2)];
          wide[j % 2] = widen_pair<Element::kE4M3, Element::kF16, 0>(words[j]);
          wide[2 + (j % 2)] = widen_pair<Element::kE4M3, Element::kF16, 1>(words[j]);
        }
      } else {
        ptx::load_matrices(keys.a[tile][step], rows);
      }
    }
    keys.scale = ptx::load_shared<float>(scales() + (own_key() * kScaleBytes));
    refill();
  }

  const Problem& problem_;
  PageIds ids_;
  int first_stage_;
  int stage_ = 0;
  int next_key_;
  int end_key_;
  // Every step of a warp has the same place in its page.
  u32 in_page_;   ///< From the start of a page to this lane's first 16 bytes,
  u32 to_scale_;  ///< and from there to its scale.
};

}  // namespace pagewarp::indexer
