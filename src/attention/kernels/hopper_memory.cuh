// The shared memory of the wide Hopper kernel: all that its loading and math warps have in common.
#pragma once

#include "attention/kernels/config.h"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ring.cuh"
#include "device/types.h"

namespace pagewarp::attn {

constexpr int kLoaderWarps = 4;
constexpr int kWarpsPerRing = kConfig.warps_per_ring();

using QueryRing = Ring<QueryTile, kConfig.query_stages>;
using KeyRing = Ring<KeyTile, kConfig.kv_stages>;
using ValueRing = Ring<ValueTile, kConfig.kv_stages>;

/// Where FP8 rows land. Each loading warp has its own rows of the tile, and its own barrier.
struct Staging {
  static constexpr int kBarrierBytes = kLoaderWarps * 8;
  ptx::SharedAddress tile;
  ptx::SharedAddress barriers;
};

class SharedMemory {
 public:
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  Staging key_staging;
  Staging value_staging;

  explicit PW_INLINE SharedMemory(ptx::SharedAddress base)
      : queries(base, base + kQueryBarriersAt),
        keys(base + kKeysAt, base + kKeyBarriersAt),
        values(base + kValuesAt, base + kValueBarriersAt),
        key_staging{base + kKeyStagingAt, base + kStagingBarriersAt},
        value_staging{base + kValueStagingAt, base + kStagingBarriersAt + Staging::kBarrierBytes},
        tasks_(base + kTasksAt) {}

  /// One thread calls this, before a block-wide barrier.
  PW_INLINE void initialize() const {
    queries.initialize(kWarpsPerRing, kMathWarps);
    keys.initialize(kWarpsPerRing, kMathWarps);
    values.initialize(kWarpsPerRing, kMathWarps);
    if constexpr (Values::kStaged) {
      for (int i = 0; i < 2 * kLoaderWarps; ++i)
        ptx::mbarrier_init(key_staging.barriers + (8 * i), 1);
    }
    ptx::fence_mbarrier_init();
  }

  /// Each stage of queries comes with its task, which spares the math warps from working it out.
  [[nodiscard]] PW_INLINE ptx::SharedAddress task() const {
    return tasks_ + (queries.stage() * static_cast<int>(sizeof(Task)));
  }

 private:
  static constexpr int kKeysAt = QueryRing::kTileBytes;
  static constexpr int kValuesAt = kKeysAt + KeyRing::kTileBytes;
  static constexpr int kKeyStagingAt = kValuesAt + ValueRing::kTileBytes;
  static constexpr int kValueStagingAt = kKeyStagingAt + Keys::kStagingBytes;
  static constexpr int kTasksAt = kValueStagingAt + Values::kStagingBytes;
  static constexpr int kQueryBarriersAt =
      kTasksAt + (kConfig.query_stages * static_cast<int>(sizeof(Task)));
  static constexpr int kKeyBarriersAt = kQueryBarriersAt + QueryRing::kBarrierBytes;
  static constexpr int kValueBarriersAt = kKeyBarriersAt + KeyRing::kBarrierBytes;
  static constexpr int kStagingBarriersAt = kValueBarriersAt + ValueRing::kBarrierBytes;
  static_assert(kStagingBarriersAt + (2 * Staging::kBarrierBytes) <= kConfig.shared_bytes());

  ptx::SharedAddress tasks_;
};

}  // namespace pagewarp::attn
