// How one warp of the wide portable kernel brings its share of K or V tiles to shared memory.
//
// It takes eight rows at a time, four lanes to a row. Each lane finds its own row, so copying takes
// neither a shuffle nor a branch, and the compiler can put it among the products.
#pragma once

#include "attention/kernels/convert_rows.cuh"
#include "attention/kernels/gather.cuh"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

constexpr int kStages = kConfig.kv_stages;
constexpr int kWarpKeys = kTileKeys / kMathWarps;
constexpr int kRounds = kWarpKeys / 8;
static_assert(kStages <= 2 && kWarpKeys % 8 == 0);

/// Of eight. Adjacent quads are four rows apart, which the swizzle puts in different banks.
PW_INLINE int row_of_lane() { return (lane_index() >> 3) + (lane_index() & 4); }
PW_INLINE int lane_of_row(int row) { return (8 * (row & 3)) + (row & 4); }

/// The places of this lane's rows of a tile.
struct LanePlaces {
  KeyPlace rounds[kRounds];

  PW_INLINE LanePlaces(const RunArgs& args, const Task& task, int step, int first_row) {
    const int key = step < task.steps.count ? task.first_key(step) + first_row : kMaxKvLen;
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i)
      rounds[i] = KeyPlace::find(args, task, key + (8 * i) + row_of_lane());
  }

  [[nodiscard]] PW_INLINE bool has_bad_page(const RunArgs& args) const {
    bool bad = false;
    PW_UNROLL
    for (const KeyPlace& place : rounds) bad |= place.slot >= 0 && !place.in_cache(args);
    return bad;
  }
};

/// The stages of `Keys` or `Values`, and this warp's rows of them.
template <class AnySide>
class Stages {
 public:
  using StoredTile = typename AnySide::StoredTile;
  using OperandTile = typename AnySide::OperandTile;
  static constexpr int kBytes = (kStages * OperandTile::kBytes) + AnySide::kStagingBytes;

  PW_INLINE Stages(ptx::SharedAddress memory, int first_row)
      : memory_(memory), first_row_(first_row) {}

  [[nodiscard]] PW_INLINE OperandTile tile(int stage) const {
    return {memory_ + (stage * OperandTile::kBytes)};
  }

  /// Starts copying the rows. Missing ones become zeros.
  PW_INLINE void start(const RunArgs& args, int head, const LanePlaces& places, int stage) {
    PW_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const KeyPlace place = places.rounds[i];
      const bool readable = place.slot >= 0 && place.in_cache(args);
      const int page = readable ? place.page : 0;
      if constexpr (AnySide::kScaled) {
        const u8* entry = AnySide::scales(args.problem).entries.row(page, place.slot, head);
        scales_[i] = readable ? ptx::load_global(reinterpret_cast<const float*>(entry)) : 0.0F;
      }
      const ptx::SharedAddress first =
          landing(stage).chunk(first_row_ + row_of_lane(), lane_in_quad());
      copy_row(first + (8 * i * 128), AnySide::rows(args.problem).row(page, place.slot, head),
               readable);
    }
  }

  /// Call it once every lane has waited for its copies.
  PW_INLINE void finish(const Problem& problem, int first_key, int stage) const {
    if constexpr (AnySide::kConverted) {
      ptx::sync_warp();
      PW_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        const int row = first_row_ + (8 * i);
        const float scale =
            AnySide::kScaled ? ptx::shuffle(scales_[i], lane_of_row(lane_index())) : 0.0F;
        const RowFacts facts{scale * AnySide::scales(problem).value,
                             first_key + row + lane_index()};
        Converter<AnySide>::template run<8>(problem, TileRows(landing(stage), row), facts,
                                            tile(stage), row);
      }
    }
  }

 private:
  static constexpr int kRowBytes = AnySide::kDim * element_bytes(AnySide::kStored);

  [[nodiscard]] PW_INLINE StoredTile landing(int stage) const {
    return {tile(AnySide::kStaged ? kStages : stage).base};
  }

  /// This lane's part of a row, which is padded with zeros to a multiple of 64 bytes.
  static PW_INLINE void copy_row(ptx::SharedAddress first, const u8* row, bool readable) {
    const int lane_byte = 16 * lane_in_quad();
    PW_UNROLL
    for (int byte = 0; byte < kRowBytes; byte += 64) {
      const ptx::SharedAddress to = StoredTile::moved(first, 0, byte / 16);
      const u8* from = row + lane_byte + byte;
      const auto has = [&](int offset) {
        return readable && (byte + 64 <= kRowBytes || byte + lane_byte + offset < kRowBytes);
      };
      if constexpr (kRowBytes % 16 == 0) {
        ptx::copy_async(to, from, has(0));
      } else {
        ptx::copy_async_half(to, from, has(0));
        ptx::copy_async_half(to + 8, from + 8, has(8));
      }
    }
  }

  ptx::SharedAddress memory_;
  int first_row_;
  float scales_[kRounds]{};
};

}  // namespace pagewarp::attn
