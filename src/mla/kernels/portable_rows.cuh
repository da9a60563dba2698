// One warp's share of the portable kernel's arithmetic: 16 rows, and a quarter of the channels.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/portable_keys.cuh"
#include "mla/kernels/task.cuh"

namespace pagewarp::mla::portable {

constexpr int kWarpRows = 16;
constexpr int kQuarters = 4;
constexpr int kWarpChannels = kLatentDim / kQuarters;
constexpr int kLatentDepths = kWarpChannels / 16;  ///< Products of depth 16; one more is rotary.
constexpr int kScores = kStageKeys / 2;            ///< In each lane.
static_assert(kConfig.tile_rows == kPortableTileRows);
static_assert(kPortableThreads / 32 == kQuarters * kPortableTileRows / kWarpRows);

/// The whole warp calls each member, and the four warps with the same rows call `attend` together.
class WarpRows {
 public:
  PW_INLINE WarpRows(const RunArgs& args, const Task& task, int warp)
      : args_(args), task_(task), warp_(warp), scale_(score_scale(args.problem)) {
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      limits_[half] = task.limit_of(args.problem, row(half));
      load_query(half);
    }
  }

  [[nodiscard]] PW_INLINE bool exist() const { return first_row() < task_.rows; }

  PW_INLINE void attend(Stage stage, int first_key) {
    float scores[kScores] = {};
    multiply_keys(stage.keys(), scores);
    add_other_quarters(scores);
    hide_keys(stage, first_key, scores);
    Softmax::Weights weights;
    softmax_.step(scores, {scale_, scale_}, weights).apply(sums_);
    add_values(stage.keys(), weights);
  }

  PW_INLINE void write() const {
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const RowTotal total = softmax_.total(half, scale_);
      const bool exists = row(half) < task_.rows;
      const bool writes_total = quarter() == 0 && lane_in_quad() == 0;
      const float factor = exists ? finish_row(args_, task_, row(half), total, writes_total) : 0;
      write_row(half, factor, exists);
    }
  }

 private:
  using Softmax = OnlineSoftmax<kConfig.type, kScores>;
  using Floats = Vector<float, 4>;

  [[nodiscard]] PW_INLINE int quarter() const { return warp_ % kQuarters; }
  [[nodiscard]] PW_INLINE int first_row() const { return warp_ / kQuarters * kWarpRows; }
  [[nodiscard]] PW_INLINE int row(int half) const {
    return first_row() + quad_index() + (8 * half);
  }

  PW_INLINE void load_query(int half) {
    const Problem& problem = args_.problem;
    const bool exists = row(half) < task_.rows;
    const RowPlace place = task_.place_of(problem, exists ? row(half) : 0);
    const auto load = [&](const attn::HeadRows& rows, int channel, u32(&registers)[4]) {
      PW_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int pair = (channel / 2) + (4 * i) + lane_in_quad();
        registers[half + (2 * i)] =
            exists && rows.data != nullptr
                ? ptx::load_global(reinterpret_cast<const u32*>(rows.row(place.token, place.head)) +
                                   pair)
                : 0;
      }
    };
    PW_UNROLL
    for (int depth = 0; depth < kLatentDepths; ++depth) {
      load(problem.q, (quarter() * kWarpChannels) + (16 * depth), queries_[depth]);
    }
    load(problem.q_rope, 16 * quarter(), queries_[kLatentDepths]);
  }

  PW_INLINE void multiply_keys(KeyTile keys, float (&scores)[kScores]) const {
    const int lane_key = (lane_index() & 7) + (8 * (lane_index() >> 4));
    const int lane_chunk = (lane_index() >> 3) & 1;
    const auto latent = keys.chunk(lane_key, (quarter() * kWarpChannels / 8) + lane_chunk);
    const auto rope = keys.chunk(lane_key, (kLatentDim / 8) + (2 * quarter()) + lane_chunk);
    PW_UNROLL
    for (int depth = 0; depth <= kLatentDepths; ++depth) {
      PW_UNROLL
      for (int key = 0; key < kStageKeys; key += 16) {
        u32 b[4];
        ptx::load_matrices(b, depth < kLatentDepths ? KeyTile::moved(latent, key, 2 * depth)
                                                    : KeyTile::moved(rope, key, 0));
        ptx::mma<kConfig.type>(&scores[key / 2], queries_[depth], b[0], b[1]);
        ptx::mma<kConfig.type>(&scores[(key / 2) + 4], queries_[depth], b[2], b[3]);
      }
    }
  }

  /// The sums are paired so that all four warps get the same bits.
  PW_INLINE void add_other_quarters(float (&scores)[kScores]) const {
    const auto place = [this](int other, int i) {
      return partial_scores() + (((warp_ ^ other) * kScores + i) * 128) + (16 * lane_index());
    };
    PW_UNROLL
    for (int i = 0; i < kScores; i += 4) {
      ptx::store_shared(place(0, i),
                        Floats{{scores[i], scores[i + 1], scores[i + 2], scores[i + 3]}});
    }
    ptx::sync_named(1 + (warp_ / kQuarters), 32 * kQuarters);
    PW_UNROLL
    for (int i = 0; i < kScores; i += 4) {
      const auto partner = ptx::load_shared<Floats>(place(1, i));
      const auto third = ptx::load_shared<Floats>(place(2, i));
      const auto fourth = ptx::load_shared<Floats>(place(3, i));
      PW_UNROLL
      for (int j = 0; j < 4; ++j) {
        scores[i + j] = (scores[i + j] + partner.at[j]) + (third.at[j] + fourth.at[j]);
      }
    }
  }

  PW_INLINE void hide_keys(Stage stage, int first_key, float (&scores)[kScores]) const {
    u32 seen[2];  // A bit for each key.
    if constexpr (kConfig.sparse) {
      seen[0] = seen[1] = ptx::lanes_where(ptx::load_shared<u8>(stage.flag(lane_index())) != 0);
    } else {
      PW_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int count = clamp(limits_[half], first_key, first_key + kStageKeys) - first_key;
        seen[half] = static_cast<u32>((u64{1} << count) - 1);
      }
    }
    if ((seen[0] & seen[1]) == ~0U) return;
    PW_UNROLL
    for (int i = 0; i < kScores; ++i) {
      const u32 bits = seen[half_of(i)] >> (2 * lane_in_quad());
      if (((bits >> column_of(i)) & 1) == 0) scores[i] = minus_infinity();
    }
  }

  PW_INLINE void add_values(KeyTile keys, const Softmax::Weights& weights) {
    const auto first =
        keys.chunk(lane_index() & 15, (quarter() * kWarpChannels / 8) + (lane_index() >> 4));
    PW_UNROLL
    for (int key = 0; key < kStageKeys; key += 16) {
      PW_UNROLL
      for (int channel = 0; channel < kWarpChannels; channel += 16) {
        u32 b[4];
        ptx::load_matrices_transposed(b, KeyTile::moved(first, key, channel / 8));
        ptx::mma<kConfig.type>(&sums_[channel / 2], weights[key / 16], b[0], b[1]);
        ptx::mma<kConfig.type>(&sums_[(channel / 2) + 4], weights[key / 16], b[2], b[3]);
      }
    }
  }

  PW_INLINE void write_row(int half, float factor, bool exists) const {
    auto* out = reinterpret_cast<Vector<u32, 4>*>(task_.result_of(args_, exists ? row(half) : 0)) +
                (quarter() * kWarpChannels / 8) + lane_in_quad();
    PW_UNROLL
    for (int channel = 0; channel < kWarpChannels; channel += 32) {
      Vector<u32, 4> pairs;
      PW_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int i = (channel / 2) + (4 * j) + (2 * half);
        pairs.at[j] = ptx::pack<kConfig.type>(sums_[i] * factor, sums_[i + 1] * factor);
      }
      quad_transpose(pairs);
      if (exists) ptx::store_global(out + (channel / 8), pairs);
    }
  }

  const RunArgs& args_;
  const Task& task_;
  int warp_;
  float scale_;
  int limits_[2];
  u32 queries_[kLatentDepths + 1][4];
  Softmax softmax_;
  float sums_[kWarpChannels / 2] = {};
};

}  // namespace pagewarp::mla::portable
