// Brings cached rows into the portable kernel's stages, in the queries' type.
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/portable_shape.h"
#include "mla/kernels/task.cuh"
#include "mla/kernels/widen.cuh"

namespace pagewarp::mla::portable {

constexpr int kStageKeys = kPortableStageKeys;
constexpr int kLatentPanels = kLatentDim / 64;

/// The rotary channels are its last panel.
using KeyTile = Tile<kStageKeys, 2 * (kLatentDim + kRopeDim)>;
static_assert(KeyTile::kBytes == kPortableStageBytes && kPortableThreads == 8 * kStageKeys);

PW_INLINE ptx::SharedAddress partial_scores() { return ptx::shared_base() + (2 * KeyTile::kBytes); }

struct Stage {
  int index;

  [[nodiscard]] PW_INLINE Stage other() const { return {index ^ 1}; }

  [[nodiscard]] PW_INLINE KeyTile keys() const {
    return {ptx::shared_base() + (index * KeyTile::kBytes)};
  }

  /// Only in sparse MLA: a byte that is 1 if the key exists.
  [[nodiscard]] PW_INLINE ptx::SharedAddress flag(int key) const {
    return partial_scores() + kPortableScoreBytes + (index * kStageKeys) + key;
  }
};

/// A thread's eight channels in each of `kPanels` panels, on their way to a stage. Those of 16 bits
/// go by cp.async, and FP8 waits in registers.
template <Element kType, int kPanels>
class Channels {
 public:
  /// A row that does not exist gives zeros.
  PW_INLINE void start(ptx::SharedAddress target, const u8* row, bool exists) {
    const auto* source = reinterpret_cast<const Eight*>(row) + (ptx::thread_index() & 7);
    PW_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      if constexpr (is_fp8(kType)) {
        held_[panel] = exists ? ptx::load_global(source + (8 * panel)) : Eight{};
      } else {
        ptx::copy_async(KeyTile::moved(target, 0, 8 * panel), source + (8 * panel), exists);
      }
    }
  }

  /// `scales` has one for each two panels.
  PW_INLINE void finish([[maybe_unused]] ptx::SharedAddress target,
                        [[maybe_unused]] const float* scales) const {
    if constexpr (is_fp8(kType)) {
      PW_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::store_shared(KeyTile::moved(target, 0, 8 * panel),
                          widen<kConfig.type>(held_[panel], scales[panel / 2]));
      }
    }
  }

 private:
  using Eight = Stored<kType, 8>;
  Eight held_[kPanels]{};
};

/// Walks a task's keys, a stage at a time, with eight threads to a key. Each key's entry of the
/// page table is read a stage before its row.
class KeyLoader {
 public:
  PW_INLINE KeyLoader(const RunArgs& args, const Task& task, int first_key, int end_key)
      : args_(args),
        pages_(task.pages),
        key_(first_key + key_in_stage()),
        end_key_(end_key),
        latent_scale_(args.problem.cache.latent_scale.get(LoadGlobal{})),
        rope_scale_(args.problem.cache.rope_scale.get(LoadGlobal{})) {
    read_entry();
  }

  /// Starts on the next keys. No warp may still be reading the stage.
  PW_INLINE void start(Stage stage) {
    const Cache& cache = args_.problem.cache;
    const KeyPlace place = place_of_key(args_, key_, key_ < end_key_, entry_);
    const int page = place.exists ? place.page : 0;
    const int slot = place.exists ? place.slot : 0;
    latent_.start(target(stage, 0), cache.latent.row(page, slot), place.exists);
    rope_.start(target(stage, kLatentPanels), cache.rope.row(page, slot),
                place.exists && cache.rope.data != nullptr);
    ptx::commit_copies();
    if constexpr (kConfig.group_scales) {
      const auto* scales = reinterpret_cast<const Scales*>(cache.scales.row(page, slot));
      group_scales_ = place.exists ? ptx::load_global(scales) : Scales{};
    }
    if (kConfig.sparse && (ptx::thread_index() & 7) == 0) {
      ptx::store_shared(stage.flag(key_in_stage()), static_cast<u8>(place.exists));
    }
    key_ += kStageKeys;
    read_entry();
  }

  /// The stage is whole once every thread has called this.
  PW_INLINE void finish(Stage stage) const {
    Scales scales = group_scales_;
    PW_UNROLL
    for (float& scale : scales.at) scale *= latent_scale_;
    latent_.finish(target(stage, 0), scales.at);
    rope_.finish(target(stage, kLatentPanels), &rope_scale_);
    ptx::wait_copies<0>();
  }

 private:
  using Scales = Vector<float, kLatentDim / kScaleGroup>;

  static PW_INLINE int key_in_stage() { return ptx::thread_index() >> 3; }

  static PW_INLINE ptx::SharedAddress target(Stage stage, int panel) {
    return stage.keys().chunk(key_in_stage(), (8 * panel) + (ptx::thread_index() & 7));
  }

  PW_INLINE void read_entry() {
    if (key_ < end_key_) entry_ = load_entry(args_.problem.cache, pages_, key_);
  }

  const RunArgs& args_;
  const int* pages_;
  int key_;
  int end_key_;
  int entry_ = 0;
  float latent_scale_;
  float rope_scale_;
  Scales group_scales_{{1, 1, 1, 1}};
  Channels<kConfig.latent_type, kLatentPanels> latent_;
  Channels<kConfig.rope_type, 1> rope_;
};

}  // namespace pagewarp::mla::portable
