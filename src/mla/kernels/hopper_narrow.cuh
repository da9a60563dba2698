// The latent channels of an FP8 row, from global memory to their widened form in a stage.
//
// cp.async moves a line of 128 bytes as one request only if it lands in one line of shared memory.
// Rows need not start on a line, so eight lanes copy the five lines that the channels touch. They
// land in the row's panels 3 to 7, where widening reads each before it overwrites it. The row's
// scales and its offset in the first line wait in panel 0.
#pragma once

#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "mla/kernels/hopper_memory.cuh"
#include "mla/kernels/problem.h"
#include "mla/kernels/widen.cuh"

namespace pagewarp::mla {

/// The whole warp calls each member.
class NarrowRow {
 public:
  /// `column` is the lane's number among the row's eight.
  PW_INLINE NarrowRow(StageTile tile, int row, int column)
      : line_(tile.base + (row * 128)), swizzle_((row & 7) * 16), own_(column * 16) {}

  PW_INLINE void start_copies(const u8* latent, const u8* scales, bool exists) const {
    const u32 skipped = static_cast<u32>(reinterpret_cast<u64>(latent)) & 127U;
    const u8* from = ptx::settled(latent + static_cast<int>(own_ - skipped));
    PW_UNROLL
    for (int line = 0; line <= kGroups; ++line) {
      const bool inside = line == 0 ? own_ >= skipped : line < kGroups || own_ < skipped;
      ptx::copy_async(line_ + own_ + ((kFirstPanel + line) * Panel::kBytes), from + (line * 128),
                      exists && inside);
    }
    if (own_ != 0) return;
    if constexpr (kConfig.group_scales) ptx::copy_async(scales_address(), scales, exists);
    ptx::store_shared(scales_address() ^ 64, skipped);
  }

  PW_INLINE void widen_in_place(float common_scale) const {
    const u32 first = ptx::load_shared<u32>(scales_address() ^ 64) + own_;
    Vector<float, 4> scales{{1, 1, 1, 1}};
    if constexpr (kConfig.group_scales)
      scales = ptx::load_shared<Vector<float, 4>>(scales_address());
    const ptx::SharedAddress from =
        line_ + ((kFirstPanel + (first / 128)) * Panel::kBytes) + (first % 128);
    const Bytes bytes = ptx::load_shared<Bytes>(from);
    PW_UNROLL
    for (float& scale : scales.at) scale *= common_scale;
    if (kConfig.type == Element::kBF16 && !ptx::any_lane(!are_short_scales(scales))) {
      widen_groups(from, bytes, scales, [](auto... all) { return widen_short(all...); });
    } else {
      widen_groups(from, bytes, scales, [](const Bytes& both, bool upper, float scale) {
        return widen<kConfig.type>(
            {{upper ? both.at[2] : both.at[0], upper ? both.at[3] : both.at[1]}}, scale);
      });
    }
  }

 private:
  static constexpr int kGroups = kLatentDim / kScaleGroup;
  static constexpr int kFirstPanel = 3;

  /// The bytes of a group that become this lane's two chunks. A row's lanes meet every bank once.
  using Bytes = Vector<u32, 4>;

  [[nodiscard]] PW_INLINE ptx::SharedAddress scales_address() const { return line_ + swizzle_; }

  /// Lanes 4 to 7 write the group's second panel. They take their chunks in the other order, which
  /// keeps them off the banks of lanes 0 to 3.
  template <class Widen>
  PW_INLINE void widen_groups(ptx::SharedAddress from, Bytes next, const Vector<float, 4>& scales,
                              Widen widen) const {
    const u32 panel = own_ / 64;
    const ptx::SharedAddress to =
        line_ + (panel * Panel::kBytes) + ((((2 * own_) % 128) + (16 * panel)) ^ swizzle_);
    PW_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const Bytes bytes = next;
      if (group + 1 < kGroups) next = ptx::load_shared<Bytes>(from + ((group + 1) * Panel::kBytes));
      ptx::sync_warp();
      PW_UNROLL
      for (u32 i = 0; i < 2; ++i) {
        ptx::store_shared((to ^ (16 * i)) + (2 * group * Panel::kBytes),
                          widen(bytes, panel != i, scales.at[group]));
      }
    }
  }

  ptx::SharedAddress line_;  ///< The row in panel 0.
  u32 swizzle_;
  u32 own_;  ///< This lane's offset in a line.
};

}  // namespace pagewarp::mla
