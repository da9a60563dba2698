// From dot products to the scores that softmax takes: scales, cap, bias, a variant, and masks.
// An option that the config lacks leaves neither an instruction nor a register behind.
#pragma once

#include "attention/kernels/features.h"
#include "attention/kernels/shapes.cuh"
#include "attention/kernels/task.cuh"
#include "attention/kernels/variant.cuh"
#include "attention/kernels/visibility.h"
#include "attention/kernels/work.h"
#include "device/ptx/math.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp::attn {

PW_INLINE Variant variant_of(const Problem& problem) { return {{problem.variant_arguments}}; }

/// How many of a tile's first keys come before the visible range's end, for a fragment's rows.
struct Reach {
  int all;
  int any;
};

/// For the two rows of a fragment that a thread has columns of. Whole warps call every member.
class Scoring {
 public:
  /// From what `apply` leaves to scores in base 2.
  float softmax_scale[2];

  PW_INLINE void start(const RunArgs& args, const Task& task, int kv_head, int first_row) {
    const Problem& problem = args.problem;
    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const RowPlace row = task.place_of(problem, kv_head, first_row + quad_index() + (8 * half));
      place_[half] = task.describe(row);
      visible_[half] = problem.visibility.keys_at(place_[half].position, task.request.kv_len);
      dot_scale_[half] = dot_scale(args, row) * (1 / (Queries::kShrink * Keys::kShrink));
      softmax_scale[half] = kScalesEarly ? kLog2E : unit(problem, half) * kLog2E;
      if constexpr (has_feature(kAlibi)) slope_[half] = alibi_slope(problem, row.head);
    }
  }

  PW_INLINE void apply(const Problem& problem, const Task& task, float (&scores)[kScoreCount],
                       int first_key) const {
    apply_options(problem, task, scores, first_key);
    apply_range(scores, first_key);
  }

  PW_INLINE void apply_options(const Problem& problem, const Task& task,
                               float (&scores)[kScoreCount], int first_key) const {
    const int lane_key = first_key + (2 * lane_in_quad());
    if constexpr (has_feature(kSoftCap)) cap(problem, scores);
    if constexpr (kScalesEarly) scale_and_bias(problem, scores, lane_key);
    if constexpr (has_feature(kVariant)) apply_variant(problem, scores, lane_key);
    if constexpr (has_feature(kAnyMask)) apply_masks(problem, task, scores, first_key);
  }

  /// Whether the causal test, the window or the request's end hides any of the tile from this lane.
  [[nodiscard]] PW_INLINE bool on_edge(int first_key) const {
    return first_key < greater(visible_[0].begin, visible_[1].begin) ||
           first_key + kTileKeys > lesser(visible_[0].end, visible_[1].end);
  }

  PW_INLINE void apply_range(float (&scores)[kScoreCount], int first_key) const {
    if (!ptx::any_lane(on_edge(first_key))) return;
    hide_after_range<0, kScoreCount>(scores, first_key);
    hide_before_range(scores, first_key);
  }

  [[nodiscard]] PW_INLINE Reach reach(int first_key) const {
    return {ptx::min_of_lanes(lesser(visible_[0].end, visible_[1].end)) - first_key,
            ptx::max_of_lanes(greater(visible_[0].end, visible_[1].end)) - first_key};
  }

  /// The same, but it leaves out any group of columns but the first that no row reaches.
  template <int kFirst = 0>
  PW_INLINE void apply_range(float (&scores)[kScoreCount], int first_key, Reach reach) const {
    constexpr int kEnd = lesser(kFirst + (kColumnGroup / 2), kScoreCount);
    if constexpr (kFirst == 0) hide_before_range(scores, first_key);
    if (2 * kEnd > reach.all) hide_after_range<kFirst, kEnd>(scores, first_key);
    if constexpr (kEnd < kScoreCount) {
      if (2 * kEnd < reach.any) apply_range<kEnd>(scores, first_key, reach);
    }
  }

 private:
  /// Otherwise the scale is left to the softmax, where it is free.
  static constexpr bool kScalesEarly = has_feature(kAlibi | kVariant);

  /// Hiding selects this, rather than adding it, as a hidden key may hold anything.
  static PW_INLINE float hidden() { return Variant::kSoftmax ? minus_infinity() : 0.0F; }

  static PW_INLINE float dot_scale(const RunArgs& args, RowPlace row) {
    if (!args.has_row_tensors) return args.dot_scale;
    const Problem& problem = args.problem;
    const float keys = Keys::kScaled ? 1.0F : problem.k_scale.of(0, 0, row.kv_head, LoadGlobal{});
    const float scale =
        problem.scale * problem.q_scale.of(0, row.token, row.head, LoadGlobal{}) * keys;
    // A row of zeros may come with a scale of 0, which would turn a hidden -inf into NaN.
    // Any other scale that is not positive shows as NaN.
    return scale >= 0 ? ptx::max(scale, kLeastScale) : ptx::float_from_bits(0x7FC00000);
  }

  static PW_INLINE float alibi_slope(const Problem& problem, int head) {
    if (problem.alibi_slopes != nullptr) return ptx::load_global(problem.alibi_slopes + head);
    return ptx::exp2(alibi_exponent(head, problem.kv_heads * problem.group.value));
  }

  /// What a value must be multiplied by to be a score, after `cap` if there is one.
  [[nodiscard]] PW_INLINE float unit(const Problem& problem, int half) const {
    return has_feature(kSoftCap) ? problem.soft_cap : dot_scale_[half];
  }

  PW_INLINE void cap(const Problem& problem, float (&scores)[kScoreCount]) const {
    const float inverse = ptx::reciprocal(problem.soft_cap);
    const float factor[2] = {dot_scale_[0] * inverse, dot_scale_[1] * inverse};
    PW_UNROLL
    for (int i = 0; i < kScoreCount; ++i) scores[i] = ptx::tanh(scores[i] * factor[half_of(i)]);
  }

  PW_INLINE void scale_and_bias(const Problem& problem, float (&scores)[kScoreCount],
                                int lane_key) const {
    PW_UNROLL
    for (int i = 0; i < kScoreCount; ++i) {
      const int half = half_of(i);
      float bias = 0;
      if constexpr (has_feature(kAlibi)) {
        const float first = slope_[half] * static_cast<float>(lane_key - place_[half].position);
        bias = ptx::fma(slope_[half], static_cast<float>(column_of(i)), first);
      }
      scores[i] = ptx::fma(scores[i], unit(problem, half), bias);
    }
  }

  PW_INLINE void apply_variant(const Problem& problem, float (&scores)[kScoreCount],
                               int lane_key) const {
    Variant variant = variant_of(problem);
    PW_UNROLL
    for (int i = 0; i < kScoreCount; ++i) {
      Place at = place_[half_of(i)];
      at.key = lane_key + column_of(i);
      const float score = variant.score(scores[i], at);
      scores[i] = variant.keep(at) ? score : hidden();
    }
  }

  /// Each lane of a quad reads the bits of 32 of its rows' keys.
  PW_INLINE void apply_masks(const Problem& problem, const Task& task, float (&scores)[kScoreCount],
                             int first_key) const {
    static_assert(kTileKeys <= 4 * 32);
    const Request& request = task.request;
    constexpr bool kOnlyTree = (kFeatures & kAnyMask) == kTreeMask;
    if (kOnlyTree && first_key + kTileKeys <= request.kv_len - request.query_len) return;

    PW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int offset = 32 * lane_in_quad();
      const u32 mine =
          offset < kTileKeys
              ? problem.masks.bits(kFeatures, request, task.request_index, place_[half].query,
                                   first_key + offset, LoadGlobal{})
              : 0;
      u32 bits = 0;
      PW_UNROLL
      for (int i = 0; i < kScoreCount; ++i) {
        if (half_of(i) != half) continue;
        if (column_of(i) % 32 == 0) {
          bits =
              ptx::shuffle(mine, (4 * quad_index()) + (column_of(i) / 32)) >> (2 * lane_in_quad());
        }
        if ((bits & (1U << (column_of(i) % 32))) == 0) scores[i] = hidden();
      }
    }
  }

  template <int kFirst, int kEnd>
  PW_INLINE void hide_after_range(float (&scores)[kScoreCount], int first_key) const {
    const int lane_key = first_key + (2 * lane_in_quad());
    PW_UNROLL
    for (int i = kFirst; i < kEnd; ++i) {
      if (column_of(i) >= visible_[half_of(i)].end - lane_key) scores[i] = hidden();
    }
  }

  PW_INLINE void hide_before_range(float (&scores)[kScoreCount], int first_key) const {
    const int lane_key = first_key + (2 * lane_in_quad());
    if (!ptx::any_lane(lane_key < greater(visible_[0].begin, visible_[1].begin))) return;
    PW_UNROLL
    for (int i = 0; i < kScoreCount; ++i) {
      if (column_of(i) < visible_[half_of(i)].begin - lane_key) scores[i] = hidden();
    }
  }

  Place place_[2];
  KeyRange visible_[2];
  float dot_scale_[2];
  float slope_[2];
};

}  // namespace pagewarp::attn
